"""A convolutional network, for images."""

import math
from typing import TYPE_CHECKING

from pydantic import Field

from stopwell.core.settings import Count, Fraction
from stopwell.models.family import ExperimentSettings, Section, Sections
from stopwell.models.layers import Conv, Dropout, Flatten, Layer, MaxPool
from stopwell.models.network import FeedforwardFamily
from stopwell.models.settings import DECAYING_OPTIMIZERS

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import ModelSpec

MIN_LARGE_IMAGE_SIZE = 16
"""The height and width, in pixels, from which the stem has a stride of 2, and bf16 is faster."""
MIN_MUON_ROWS = 5000
"""Fewer rows need small batches, beside which the orthogonalisation takes much of a step."""


class Cnn(FeedforwardFamily):
    MODALITIES = ("image",)

    hidden: list[Count] = [128]
    batch_norm: bool = True
    stem: int = Field(default=32, ge=0)
    """The filters of a first 5×5 convolution, which halves images of 16 pixels or more. 0 for none."""
    blocks: list[list[Count]] = [[32], [64, 64]]
    """The filters of each block's 3×3 convolutions, if any. A block ends in 2×2 max pooling."""
    block_dropout: Fraction = 0.0

    def get_input_shape(self, feature_shape: tuple[int, ...]) -> tuple[int, ...]:
        return feature_shape

    def is_faster_in_bf16(self, feature_shape: tuple[int, ...]) -> bool:
        return min(feature_shape[:2]) >= MIN_LARGE_IMAGE_SIZE

    def list_layers(self, spec: ModelSpec) -> list[Layer]:
        height, width, channel_count = spec.features.shape
        layers: list[Layer] = []
        if self.stem:
            stride = 2 if min(height, width) >= MIN_LARGE_IMAGE_SIZE else 1
            layers += self._list_conv_layers(channel_count, self.stem, kernel_size=5, stride=stride)
            channel_count = self.stem
            height = math.ceil(height / stride)
            width = math.ceil(width / stride)
        for block in self.blocks:
            for filter_count in block:
                layers += self._list_conv_layers(channel_count, filter_count, kernel_size=3, stride=1)
                channel_count = filter_count
            if min(height, width) > 1:
                layers.append(MaxPool())
                height //= 2
                width //= 2
            if self.block_dropout:
                layers.append(Dropout(self.block_dropout))
        return [*layers, Flatten(), *self._list_dense_layers(height * width * channel_count, spec)]

    def _list_conv_layers(self, input_channels: int, filter_count: int, kernel_size: int, stride: int) -> list[Layer]:
        convolution = Conv(input_channels, filter_count, kernel_size, stride, self._has_bias)
        return [convolution, *self._list_activation_layers(filter_count, is_spatial=True)]

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        training: Section = {"learning_rate": 0.005}
        if len(train) >= MIN_MUON_ROWS and "optimizer" not in experiment.training.model_fields_set:
            training = {"optimizer": "muon", "learning_rate": 0.01, "batch_size": 256}
        if experiment.training.optimizer in DECAYING_OPTIMIZERS:
            training["weight_decay"] = 0.05
        return {
            "training": {**training, **train.task.TRAINING_DEFAULTS},
            "augment": {"rotate": 10, "zoom": 0.1, "shift": 0.08},
        }
