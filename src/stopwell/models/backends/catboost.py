"""The CatBoost backend.

CatBoost has no call that adds one round. A fit that continues from a model in memory is exact, but has a fixed cost,
so rounds are trained ahead in blocks. A block has the learning rate of its first round.
"""

import tempfile
from collections import deque
from itertools import groupby
from pathlib import Path

import catboost
import numpy as np
import pandas as pd
from scipy import sparse

from stopwell.core.system_resources import count_cores
from stopwell.features.base import Features, Inputs
from stopwell.metrics.weights import RowWeights
from stopwell.models.backends.base import ModelSpec
from stopwell.models.backends.trees import (
    Booster,
    TreeBackend,
    build_monotone_constraints,
    count_classes,
    get_booster_loss,
)
from stopwell.models.catboost import CatBoost
from stopwell.models.trees import TreeFamily

OBJECTIVES = {
    "squared": "RMSE",
    "absolute": "MAE",
    "poisson": "Poisson",
    "tweedie": "Tweedie:variance_power=1.5",
    "binary": "Logloss",
    "cross_entropy": "MultiClass",
}
MIN_BLOCK_ROUNDS = 10
BLOCK_FRACTION = 1 / 16
"""A block's length as a fraction of the rounds before it. A cooldown then has about three learning rates."""
VOLATILE_METADATA = ("model_guid", "train_finish_time")
"""These would make equal models differ as files."""


def _build_tree_parameters(family: CatBoost) -> dict[str, object]:
    return {
        "depth": family.depth,
        "l2_leaf_reg": family.l2,
        # CatBoost derives the defaults of these from the length of a fit, which here is that of a block.
        "max_ctr_complexity": family.max_combination,
        "boosting_type": "Plain",
        "leaf_estimation_iterations": 1,
        "boost_from_average": False,
        "allow_const_label": True,
        "allow_writing_files": False,
        "logging_level": "Silent",
        "thread_count": count_cores(),
        **family.canonical_args,
    }


def _build_parameters(spec: ModelSpec) -> dict[str, object]:
    task = spec.features.task
    parameters = {
        "loss_function": OBJECTIVES[get_booster_loss(task)],
        "custom_metric": ["Accuracy:hints=skip_train~false"] if task.TRAIN_METRICS else [],
        "random_seed": spec.seed,
        **_build_tree_parameters(spec.get_family(CatBoost)),
    }
    if count_classes(task) > 2:
        parameters["classes_count"] = count_classes(task)
    if constraints := build_monotone_constraints(spec):
        parameters["monotone_constraints"] = constraints
        parameters["model_shrink_rate"] = 0  # Its default under constraints would rescale the earlier rounds.
    return parameters


def create_pool(
    features: Features, batch: Inputs, labels: np.ndarray | None = None, weights: RowWeights = None
) -> catboost.Pool:
    """Return the rows of `batch` as a `Pool`. It takes category codes only as integers, and so from a DataFrame."""
    categorical_indices = features.categorical_indices
    if categorical_indices:
        batch = _to_sparse_frame(batch) if sparse.issparse(batch) else pd.DataFrame(batch)
        for index in categorical_indices:
            batch[index] = batch[index].to_numpy().astype(np.int32)
    return catboost.Pool(batch, labels, categorical_indices, weight=weights, thread_count=count_cores())


def _to_sparse_frame(matrix: sparse.csr_matrix) -> pd.DataFrame:
    # `DataFrame.sparse.from_spmatrix` would fill the absent entries with NaN.
    columns = (pd.arrays.SparseArray(column.toarray().ravel(), fill_value=0) for column in matrix.T.tocsr())
    return pd.DataFrame(dict(enumerate(columns)))


class CatBoostBooster(Booster):
    model: catboost.CatBoost

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._learning_rates: list[float] = []
        """The rate of each round that `model` has trained."""
        self._pending_metrics: deque[list[float]] = deque()
        """The training metrics of each of those rounds beyond `round_count`."""

    @classmethod
    def check_args(cls, family: TreeFamily, inputs: np.ndarray, labels: np.ndarray) -> None:
        assert isinstance(family, CatBoost)
        catboost.CatBoost(_build_tree_parameters(family) | {"iterations": 1, "thread_count": 1}).fit(inputs, labels)

    def set_training_data(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> None:
        class_count = count_classes(self.spec.features.task)
        absent_classes = np.setdiff1d(np.arange(class_count), labels) if class_count > 1 else np.array([])
        if len(absent_classes):  # A row of weight 0 keeps CatBoost from giving such a class a logit of -inf.
            inputs = inputs[np.append(np.arange(len(labels)), np.zeros_like(absent_classes))]
            weights = np.append(np.ones(len(labels)) if weights is None else weights, np.zeros(len(absent_classes)))
            labels = np.append(labels, absent_classes)
        self._pool = create_pool(self.spec.features, inputs, labels, weights)

        # The rounds in use are trained again. A truncated model would predict the training rows from encodings that
        # include their own labels, and continuing from one can crash CatBoost.
        restored_rates = self._learning_rates[: self.round_count]
        self._learning_rates = []
        for learning_rate, rounds in groupby(restored_rates):
            self._train_block(len(list(rounds)), learning_rate)
        self._pending_metrics.clear()

    def train_round(self, learning_rate: float) -> list[float]:
        if not self._pending_metrics:
            self._train_block(max(MIN_BLOCK_ROUNDS, int(BLOCK_FRACTION * self.round_count)), learning_rate)
        self.round_count += 1
        return self._pending_metrics.popleft()

    def _train_block(self, block_rounds: int, learning_rate: float) -> None:
        parameters = _build_parameters(self.spec) | {"iterations": block_rounds, "learning_rate": learning_rate}
        initial_model = self.model if self._learning_rates else None
        self.model = catboost.CatBoost(parameters).fit(self._pool, init_model=initial_model)
        self._learning_rates += [learning_rate] * block_rounds

        curves = self.model.get_evals_result()["learn"]
        losses = np.array(curves[parameters["loss_function"]])
        if self.spec.features.task.loss_name == "squared":
            losses **= 2
        accuracies = [values for name, values in curves.items() if name.startswith("Accuracy")]
        self._pending_metrics.extend(np.column_stack([losses, *accuracies[-1:]])[-block_rounds:].tolist())

    def predict_rounds(self, matrix: Inputs, start_round: int, end_round: int) -> np.ndarray:
        return self.model.predict(matrix, "RawFormulaVal", start_round, end_round, thread_count=count_cores())

    def serialize(self) -> bytes:
        model = self.model.copy()
        model.shrink(self.round_count)
        metadata = model.get_metadata()
        for key in set(VOLATILE_METADATA).intersection(metadata):
            del metadata[key]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.cbm")
            model.save_model(path)
            return path.read_bytes()

    def deserialize(self, content: bytes) -> None:
        self.model = catboost.CatBoost().load_model(blob=content)
        self.round_count = self.model.tree_count_

    def count_trees(self) -> int:
        return self.round_count

    def count_leaves(self) -> int:
        return int(self.model.get_tree_leaf_counts()[: self.round_count].sum())


class CatBoostBackend(TreeBackend):
    BOOSTER_CLASS = CatBoostBooster
    LIBRARY_ERRORS = (catboost.CatBoostError,)

    def prepare_matrix(self, batch: Inputs) -> catboost.Pool:
        return create_pool(self.spec.features, batch)
