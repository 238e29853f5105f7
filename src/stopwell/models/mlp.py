"""A multilayer perceptron, for any modality."""

import math
from typing import TYPE_CHECKING

from pydantic import Field

from stopwell.core.settings import Count
from stopwell.features.settings import NETWORK_TABLE_DEFAULTS, infer_text_settings
from stopwell.models.family import ExperimentSettings, Section, Sections, get_effort_default, reads_history
from stopwell.models.layers import EnsembleInputScale, EnsembleOutputMean, Layer, Periodic
from stopwell.models.network import FeedforwardFamily

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import ModelSpec

SMALL_TABLE_ROWS = range(400, 2000)
"""The row counts at which numbers get both encodings. With fewer rows, a bin would hold too few."""
MAX_EMBEDDED_COLUMNS = 100
"""With more columns, the periodic embeddings would take most of the training time."""


class Mlp(FeedforwardFamily):
    hidden: list[Count] = [256, 256]
    waves: int = Field(default=0, ge=0, le=128)
    """The number of frequencies in each number's periodic embedding."""
    members: int = Field(default=1, ge=1, le=64)
    """The number of ensemble members, which share all weights but the input scales and the output layer."""

    @property
    def min_batch_size(self) -> int:
        return self.members

    def list_layers(self, spec: ModelSpec) -> list[Layer]:
        features = spec.features
        input_size = math.prod(features.shape)
        if features.is_sparse:
            return self._list_dense_layers(input_size, spec)

        layers: list[Layer] = []
        if self.waves and features.numeric_count:
            layers.append(Periodic(features.numeric_count, self.waves))
            input_size += features.numeric_count * Periodic.EMBEDDING_SIZE
        if self.members == 1:
            return layers + self._list_dense_layers(input_size, spec)
        return [
            *layers,
            EnsembleInputScale(input_size, self.members),
            *self._list_dense_layers(input_size, spec, self.members),
            EnsembleOutputMean(features.task.outputs, self.members),
        ]

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        if reads_history(experiment, train):
            return self._get_forecast_defaults(experiment, train)
        getters = {
            "image": self._get_image_defaults,
            "text": self._get_text_defaults,
            "table": self._get_table_defaults,
        }
        return getters[train.schema.modality_name](experiment, train)

    def _get_forecast_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        training: Section = {"batch_size": 512 if len(train) > 10_000 else 128}
        if "optimizer" not in experiment.training.model_fields_set:
            training |= {"optimizer": "muon", "learning_rate": 0.01}
        return {
            "table": {**NETWORK_TABLE_DEFAULTS, "integer_categories": False},
            "network": {"hidden": [64, 64], "activation": "silu"},
            "training": training,
            "stopping": get_effort_default(experiment, 0.5),
        }

    def _get_image_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        training: Section = {**train.task.TRAINING_DEFAULTS}
        if experiment.encoder:
            return {"network": {"hidden": [256], "dropout": 0.5}, "training": training}
        return {"training": training, "augment": {"rotate": 8, "zoom": 0.08, "shift": 0.05}}

    def _get_text_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        short_text_settings = infer_text_settings(train)
        if not short_text_settings:
            return {"network": {"hidden": [128], "dropout": 0.5}, "training": {"batch_size": 256}}
        return {
            "text": {**short_text_settings},
            "network": {"hidden": [64], "dropout": 0.5},
            "training": {"learning_rate": 0.005, "batch_size": 256, **train.task.TRAINING_DEFAULTS},
        }

    def _get_table_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        row_count = len(train)
        is_narrow = len(train.schema.columns) <= MAX_EMBEDDED_COLUMNS and not experiment.encoder
        is_large = row_count > 100_000
        has_many_terms = "text" in train.schema.columns.values() and row_count > 2000
        is_ensemble = is_narrow and not is_large and not has_many_terms and train.task.outputs <= 32

        # Several targets or labels take more units and more epochs to learn.
        width = 144 if train.task.is_multi_output else 96
        ensemble_effort = 4 if train.task.is_multi_output else 2
        depth = len(self.dropout) if len(self.dropout) > 1 else 3
        network: Section = {
            "hidden": [width] * depth,
            "activation": "silu",
            "waves": 8 if is_narrow else 0,
            "members": 8 if is_ensemble else 1,
        }
        if not is_ensemble and not (is_large and is_narrow):
            network["dropout"] = 0.2

        # Thousands of terms make the rows sparse, and sparse rows take the piecewise-linear encoding instead of
        # periodic embeddings. Small tables take both, which lowers their validation loss (benchmarks.tables.defaults).
        if has_many_terms or not is_narrow:
            bin_count = min(32, row_count // 100)
        else:
            bin_count = 8 if row_count in SMALL_TABLE_ROWS else 0

        return {
            "table": {**NETWORK_TABLE_DEFAULTS, "bins": bin_count},
            "text": {"min_texts": 3, "max_words": 10_000},
            "network": network,
            "training": {"batch_size": 1024 if is_large else 256, "learning_rate": 0.005},
            "stopping": get_effort_default(experiment, ensemble_effort if is_ensemble else 1),
        }
