"""The base of the backends of boosted trees. A step is a round, and a snapshot is the number of rounds in use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.core.files import Arrays
from stopwell.features.base import Features, Inputs
from stopwell.metrics.weights import RowWeights, select_weights
from stopwell.models.backends.base import LayerSummary, ModelSpec, Steps
from stopwell.models.missing_labels import select_labeled_rows
from stopwell.models.trees import TreeFamily
from stopwell.stopping.stopper import Snapshot
from stopwell.tasks import Task

MIN_LEARNING_RATE = 1e-6
"""LightGBM and CatBoost reject 0."""


def count_classes(task: Task) -> int:
    """Return the number of classes in one column of labels, or 1 if a column is not a class index."""
    return task.outputs if task.loss_name == "cross_entropy" else 1


def get_booster_loss(task: Task) -> str:
    """Return the loss of one booster. For two classes it is "binary", which needs one tree a round."""
    return "binary" if count_classes(task) == 2 else task.loss_name


def build_monotone_constraints(spec: ModelSpec) -> list[int]:
    """Return -1, 0 or 1 for each value of an input row, or an empty list if the family has no `monotone`."""
    directions = spec.get_family(TreeFamily).monotone
    if not directions:
        return []
    features = spec.features
    schema = features.schema
    # The output of a binary booster is the logit of the second class, which need not be the positive one.
    is_reversed = count_classes(features.task) == 2 and schema.positive == schema.classes[0]
    constraints = [0] * features.shape[0]
    for column, direction in directions.items():
        constraints[_find_numeric_index(features, column)] = 1 if (direction == "increasing") != is_reversed else -1
    return constraints


def _find_numeric_index(features: Features, column: str) -> int:
    """Return the index in an input row of the number `column`, which no other value may depend on."""
    source_columns = features.source_columns
    indices = [index for index, names in enumerate(source_columns) if column in names]
    if not indices:
        choices = dict.fromkeys(name for names in source_columns for name in names)
        raise SettingError(format_unknown_choice("numeric column", column, choices), "network", "monotone", column)
    if len(indices) > 1 or indices[0] in features.categorical_indices:
        raise SettingError(
            f"the model reads {column} as a category or through derived features, which a constraint cannot cover. "
            "Give it the type `number` under the dataset's `types`, and derive no features from it under `table`.",
            "network",
            "monotone",
            column,
        )
    return indices[0]


class Booster(ABC):
    """The trees for one column of labels: a number, a binary label, or a class."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.round_count = 0
        """The number of rounds in use. After the best weights are restored, the library's model holds more."""
        self.clear_prediction_cache()

    @classmethod
    @abstractmethod
    def check_args(cls, family: TreeFamily, inputs: np.ndarray, labels: np.ndarray) -> None:
        """Train one round of regression on `inputs` and `labels`, so that the library validates `family.args`."""

    @abstractmethod
    def set_training_data(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> None:
        """Prepare to train on `inputs` and `labels`, continuing from the rounds in use."""

    @abstractmethod
    def train_round(self, learning_rate: float) -> list[float]:
        """Add a round to `round_count`, and return the training loss and the task's `TRAIN_METRICS`."""

    @abstractmethod
    def predict_rounds(self, matrix: Inputs, start_round: int, end_round: int) -> np.ndarray:
        """Return the sum of the outputs of a range of rounds. It includes the intercept if `start_round` is 0."""

    @abstractmethod
    def serialize(self) -> bytes:
        """Return the rounds in use, in the library's own format."""

    @abstractmethod
    def deserialize(self, content: bytes) -> None:
        """Load the result of `serialize`, and set `round_count`."""

    @abstractmethod
    def count_trees(self) -> int: ...

    @abstractmethod
    def count_leaves(self) -> int: ...

    def clear_prediction_cache(self) -> None:
        self._cached_round_count = 0
        self._cached_outputs: np.ndarray | float = 0.0

    def predict(self, matrix: Inputs, row_count: int) -> np.ndarray:
        """Return the raw scores of `matrix`, which must be the previous call's unless the cache was cleared.

        Only the new rounds are added to the cached scores. Otherwise validating after every round takes quadratic time.
        """
        if self._cached_round_count > self.round_count:
            self.clear_prediction_cache()
        if self.round_count > self._cached_round_count or not self._cached_round_count:
            new_outputs = self.predict_rounds(matrix, self._cached_round_count, self.round_count)
            self._cached_outputs = self._cached_outputs + np.asarray(new_outputs, float).reshape(row_count, -1)
            self._cached_round_count = self.round_count
        return np.asarray(self._cached_outputs)


class TreeBackend:
    """Also implements the stopper's `Weights` protocol. An ensemble of trees keeps no moving average."""

    BOOSTER_CLASS: ClassVar[type[Booster]]
    LIBRARY_ERRORS: ClassVar[tuple[type[Exception], ...]]
    """What the library raises for an invalid parameter."""

    precision = "fp64"
    device = "cpu"

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.weights = self
        task = spec.features.task
        self._boosters = [self.BOOSTER_CLASS(spec) for _ in range(task.outputs if task.is_multi_output else 1)]
        self._training_inputs: Inputs | None = None
        self._trained_round_counts: list[int] = []
        self._predicted_inputs: Inputs | None = None
        self._predicted_matrix: Inputs | None = None

    @classmethod
    def check_args(cls, family: TreeFamily) -> None:
        """Raise `SettingError` if the library rejects a value in `family.args`."""
        inputs = np.random.default_rng(0).random((100, 2))
        try:
            cls.BOOSTER_CLASS.check_args(family, inputs, inputs[:, 0])
        except cls.LIBRARY_ERRORS as error:
            reason = str(error).partition("Stack trace")[0].strip()
            raise SettingError(f"{family.FRAMEWORKS[0]} rejects these: {reason}", "network", "args") from None

    def prepare_matrix(self, batch: Inputs) -> Inputs:
        """Return a `batch` of the features in the form that `Booster.predict_rounds` takes."""
        return batch

    def get(self) -> Snapshot:
        return {"counts": np.array([booster.round_count for booster in self._boosters])}

    def set(self, snapshot: Snapshot) -> None:
        for booster, round_count in zip(self._boosters, snapshot["counts"].tolist(), strict=True):
            booster.round_count = round_count

    get_average = get

    def set_average(self, snapshot: Snapshot) -> None: ...

    def update_average(self, ema_rate: float) -> None: ...

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        task = self.spec.features.task
        label_columns = steps.labels[0].reshape(steps.labels.shape[1], -1).T
        for index, (booster, column) in enumerate(zip(self._boosters, label_columns, strict=True)):
            if steps.inputs is not self._training_inputs or booster.round_count != self._trained_round_counts[index]:
                inputs, labels, weights = select_labeled_rows(
                    steps.inputs, np.ascontiguousarray(column), select_weights(steps.weights, 0), task.loss_name
                )
                booster.clear_prediction_cache()
                booster.set_training_data(inputs, labels, weights)
        self._training_inputs = steps.inputs

        rates = np.maximum(steps.learning_rates, MIN_LEARNING_RATE).tolist()
        metrics = np.mean([[booster.train_round(rate) for rate in rates] for booster in self._boosters], axis=0)
        self._trained_round_counts = [booster.round_count for booster in self._boosters]
        return dict(zip(("loss", *task.TRAIN_METRICS), metrics.T, strict=True))

    def predict(self, inputs: Inputs, warp: np.ndarray | None = None) -> np.ndarray:
        if inputs is not self._predicted_inputs:
            self._predicted_matrix = self.prepare_matrix(self.spec.features.get_batch(inputs, slice(None)))
            self._predicted_inputs = inputs
            for booster in self._boosters:
                booster.clear_prediction_cache()
        outputs = np.hstack([booster.predict(self._predicted_matrix, len(inputs)) for booster in self._boosters])
        if outputs.shape[1] == self.spec.features.task.outputs:
            return outputs
        return np.hstack([0 * outputs, outputs])  # Of two classes, a booster gives only the second's logit.

    def update_batch_norm(self, batches: Iterable[Inputs]) -> None: ...

    @property
    def _boosters_by_array_name(self) -> dict[str, Booster]:
        return {f"trees.{index}" if index else "trees": booster for index, booster in enumerate(self._boosters)}

    def export_weights(self) -> Arrays:
        return {
            name: np.frombuffer(booster.serialize(), np.uint8) for name, booster in self._boosters_by_array_name.items()
        }

    def load_weights(self, arrays: Arrays) -> None:
        for name, booster in self._boosters_by_array_name.items():
            booster.deserialize(arrays[name].tobytes())
            booster.clear_prediction_cache()

    def count_trees(self) -> int:
        return sum(booster.count_trees() for booster in self._boosters)

    def summarize_layers(self) -> list[LayerSummary]:
        leaf_count = sum(booster.count_leaves() for booster in self._boosters)
        return [LayerSummary(f"{self.count_trees():,} trees", (self.spec.features.task.outputs,), leaf_count)]
