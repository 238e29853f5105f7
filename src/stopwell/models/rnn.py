"""A recurrent network that reads an image as a sequence of pixel rows."""

import math
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from stopwell.core.settings import Count
from stopwell.models.family import ExperimentSettings, Sections
from stopwell.models.layers import Dense, Layer, Recurrent
from stopwell.models.network import LayeredFamily

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import ModelSpec


class Rnn(LayeredFamily):
    MODALITIES = ("image",)
    TRAINING_DEFAULTS = {"clip_norm": 1.0}  # gradients through many time steps occasionally explode

    hidden: list[Count] = Field(default=[96], min_length=1)
    cell: Literal["plain", "gru", "lstm"] = "lstm"

    def get_input_shape(self, feature_shape: tuple[int, ...]) -> tuple[int, ...]:
        return feature_shape[0], math.prod(feature_shape[1:])

    def list_layers(self, spec: ModelSpec) -> list[Layer]:
        layers: list[Layer] = []
        _, input_size = self.get_input_shape(spec.features.shape)
        for index, hidden_size in enumerate(self.hidden):
            layers.append(Recurrent(input_size, hidden_size, self.cell, is_last=index == len(self.hidden) - 1))
            layers += self._list_dropout_layers(index)
            input_size = hidden_size
        return [*layers, Dense(input_size, spec.features.task.outputs)]

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        return {"training": {"learning_rate": 0.01, **train.task.TRAINING_DEFAULTS}, "network": {"hidden": [64]}}
