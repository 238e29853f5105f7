"""The XGBoost backend."""

import numpy as np
import xgboost
from scipy import sparse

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
from stopwell.models.trees import TreeFamily
from stopwell.models.xgboost import XgBoost

OBJECTIVES = {
    "squared": ("reg:squarederror", ["rmse"]),
    "absolute": ("reg:absoluteerror", ["mae"]),
    "poisson": ("count:poisson", ["poisson-nloglik"]),
    "tweedie": ("reg:tweedie", ["tweedie-nloglik@1.5"]),
    "binary": ("binary:logistic", ["logloss", "error"]),
    "cross_entropy": ("multi:softprob", ["mlogloss", "merror"]),
}
"""For each loss, XGBoost's objective and its training metrics."""
DEFAULT_MAX_BIN = 256


def _build_tree_parameters(family: XgBoost) -> dict[str, object]:
    return {
        "tree_method": "hist",
        "max_depth": family.depth,
        "max_bin": DEFAULT_MAX_BIN,
        "colsample_bytree": family.column_share,
        "subsample": family.row_share,
        "lambda": family.l2,
        # A new learning rate configures the booster again, which must not repeat the previous round's samples.
        "seed_per_iteration": True,
        **family.canonical_args,
    }


def _build_parameters(spec: ModelSpec) -> dict[str, object]:
    task = spec.features.task
    objective, metrics = OBJECTIVES[get_booster_loss(task)]
    parameters = {
        "objective": objective,
        "eval_metric": metrics[: 1 + len(task.TRAIN_METRICS)],
        "seed": spec.seed,
        **_build_tree_parameters(spec.get_family(XgBoost)),
    }
    if count_classes(task) > 2:
        parameters["num_class"] = count_classes(task)
    if constraints := build_monotone_constraints(spec):
        parameters["monotone_constraints"] = tuple(constraints)
    return parameters


def _store_zeros(features: Features, batch: Inputs) -> Inputs:
    """Return `batch` with explicit zeros in a table's columns, since XGBoost reads an absent entry as missing."""
    column_count = len(features.source_columns)
    if not sparse.issparse(batch) or not column_count:
        return batch
    row_count = batch.shape[0]
    values = batch[:, :column_count].toarray().ravel()
    column_indices = np.tile(np.arange(column_count), row_count)
    row_offsets = np.arange(row_count + 1) * column_count
    table = sparse.csr_matrix((values, column_indices, row_offsets), (row_count, column_count))
    return sparse.hstack([table, batch[:, column_count:]], "csr")


class XgBoostBooster(Booster):
    model: xgboost.Booster

    @classmethod
    def check_args(cls, family: TreeFamily, inputs: np.ndarray, labels: np.ndarray) -> None:
        assert isinstance(family, XgBoost)
        parameters = _build_tree_parameters(family) | {"nthread": 1}
        xgboost.train(parameters, xgboost.DMatrix(inputs, labels, nthread=1), 1)

    def set_training_data(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> None:
        parameters = _build_parameters(self.spec)
        categorical_indices = set(self.spec.features.categorical_indices)
        self._dataset = xgboost.QuantileDMatrix(
            _store_zeros(self.spec.features, inputs),
            labels,
            weight=weights,
            feature_types=["c" if index in categorical_indices else "q" for index in range(inputs.shape[1])],
            enable_categorical=True,
            max_bin=parameters["max_bin"],
        )
        initial_model = bytearray(self.serialize()) if self.round_count else None
        self.model = xgboost.Booster(parameters, [self._dataset], initial_model)
        self._learning_rate = 0.0

    def train_round(self, learning_rate: float) -> list[float]:
        if learning_rate != self._learning_rate:
            self.model.set_param("eta", learning_rate)
            self._learning_rate = learning_rate
        self.model.update(self._dataset, self.round_count)
        self.round_count += 1
        _, *results = self.model.eval(self._dataset).split()  # "[0] eval-logloss:0.69 eval-error:0.5"
        loss, *error_rates = (float(result.rpartition(":")[2]) for result in results)
        if self.spec.features.task.loss_name == "squared":
            loss **= 2
        return [loss, *(1 - error_rate for error_rate in error_rates)]

    def predict_rounds(self, matrix: Inputs, start_round: int, end_round: int) -> np.ndarray:
        # XGBoost adds its intercept to any range of rounds, unless a margin replaces it.
        base_margin = np.zeros((matrix.shape[0], self._trees_per_round), np.float32) if start_round else None
        return self.model.inplace_predict(
            matrix, iteration_range=(start_round, end_round), predict_type="margin", base_margin=base_margin
        )

    def serialize(self) -> bytes:
        return bytes(self.model[: self.round_count].save_raw("ubj"))

    def deserialize(self, content: bytes) -> None:
        self.model = xgboost.Booster(model_file=bytearray(content))
        self.round_count = self.model.num_boosted_rounds()

    @property
    def _trees_per_round(self) -> int:
        class_count = count_classes(self.spec.features.task)
        return class_count if class_count > 2 else 1

    def count_trees(self) -> int:
        return self.round_count * self._trees_per_round

    def count_leaves(self) -> int:
        split_counts = self.model[: self.round_count].get_score(importance_type="weight")
        return int(np.sum(list(split_counts.values()))) + self.count_trees()


class XgBoostBackend(TreeBackend):
    BOOSTER_CLASS = XgBoostBooster
    LIBRARY_ERRORS = (xgboost.core.XGBoostError, TypeError)

    precision = "fp32"

    def prepare_matrix(self, batch: Inputs) -> Inputs:
        return _store_zeros(self.spec.features, batch)
