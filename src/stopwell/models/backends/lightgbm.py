"""The LightGBM backend."""

import sys

import lightgbm
import numpy as np

from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.metrics.weights import RowWeights
from stopwell.models.backends.base import ModelSpec, Steps
from stopwell.models.backends.trees import (
    Booster,
    TreeBackend,
    build_monotone_constraints,
    count_classes,
    get_booster_loss,
)
from stopwell.models.boosting import Boosting
from stopwell.models.trees import TreeFamily

OBJECTIVES = {
    "squared": ("regression", ["l2"]),
    "absolute": ("regression_l1", ["l1"]),
    "poisson": ("poisson", ["poisson"]),
    "tweedie": ("tweedie", ["tweedie"]),
    "binary": ("binary", ["binary_logloss", "binary_error"]),
    "cross_entropy": ("multiclass", ["multi_logloss", "multi_error"]),
}
"""For each loss, LightGBM's objective and its training metrics."""
DEFAULT_CATEGORY_SMOOTHING = 10


def _avoid_openmp_clash() -> None:
    """Limit LightGBM to one thread where PyTorch is loaded on macOS.

    Each brings its own OpenMP runtime there, and a worker thread of one crashes in the other (pytorch/pytorch#191933).
    Unlike the parameter `num_threads`, this limit also covers the parsing of a stored model.
    """
    if sys.platform == "darwin" and "torch" in sys.modules:
        lightgbm.basic._LIB.LGBM_SetMaxThreads(1)


def _build_tree_parameters(family: Boosting) -> dict[str, object]:
    return {
        "num_leaves": family.leaves,
        "min_data_in_leaf": family.min_leaf_rows,
        "min_data_per_group": family.min_leaf_rows,
        # LightGBM also takes this as the fewest rows that a category needs in a node to be split on.
        "cat_smooth": min(DEFAULT_CATEGORY_SMOOTHING, family.min_leaf_rows),
        "feature_fraction": family.column_share,
        "bagging_fraction": family.row_share,
        "bagging_freq": 1,
        "extra_trees": family.random_splits,
        "lambda_l2": family.l2,
        "feature_pre_filter": False,
        "min_data_in_bin": 1,
        # Otherwise LightGBM times two histogram layouts and takes the faster, and they round differently.
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
        **family.canonical_args,
    }


def _build_parameters(spec: ModelSpec, row_count: int) -> dict[str, object]:
    task = spec.features.task
    class_count = count_classes(task)
    objective, metrics = OBJECTIVES[get_booster_loss(task)]
    parameters = {
        "objective": objective,
        "metric": metrics[: 1 + len(task.TRAIN_METRICS)],
        "num_class": class_count if class_count > 2 else 1,
        "seed": spec.seed,
        # Fine thresholds do not help a class of few rows, and cost time for every class.
        "max_bin": min(255, max(31, 4 * row_count // class_count)),
        **_build_tree_parameters(spec.get_family(Boosting)),
    }
    if constraints := build_monotone_constraints(spec):
        parameters["monotone_constraints"] = constraints
    return parameters


class LightGbmBooster(Booster):
    model: lightgbm.Booster

    @classmethod
    def check_args(cls, family: TreeFamily, inputs: np.ndarray, labels: np.ndarray) -> None:
        assert isinstance(family, Boosting)
        lightgbm.train(_build_tree_parameters(family) | {"num_threads": 1}, lightgbm.Dataset(inputs, labels), 1)

    def set_training_data(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> None:
        parameters = _build_parameters(self.spec, len(labels))
        categorical_indices = self.spec.features.categorical_indices
        dataset = lightgbm.Dataset(
            inputs, labels, weight=weights, categorical_feature=categorical_indices, params=parameters
        )
        if not self.round_count:
            self.model = lightgbm.Booster(parameters, dataset)
            return
        initial_model = lightgbm.Booster(model_str=self.serialize().decode())
        # The only call that continues from a model also trains a round, which adds trees if it finds a split.
        self.model = lightgbm.train(parameters, dataset, 1, init_model=initial_model, keep_training_booster=True)
        if self.model.current_iteration() > self.round_count:
            self.model.rollback_one_iter()

    def train_round(self, learning_rate: float) -> list[float]:
        if learning_rate != self.model.params.get("learning_rate"):
            # A reset also reseeds the random thresholds, so with one seed every round would draw the same ones.
            entropy = [self.model.params["seed"], self.round_count]
            extra_seed = int(np.random.default_rng(entropy).integers(2**30))
            self.model.reset_parameter({"learning_rate": learning_rate, "extra_seed": extra_seed})
        self.model.update()
        self.round_count = self.model.current_iteration()
        loss, *error_rates = (result[2] for result in self.model.eval_train())
        return [loss, *(1 - error_rate for error_rate in error_rates)]

    def predict_rounds(self, matrix: Inputs, start_round: int, end_round: int) -> np.ndarray:
        return np.asarray(self.model.predict(matrix, start_round, end_round - start_round, raw_score=True))

    def serialize(self) -> bytes:
        return self.model.model_to_string(self.round_count).encode()

    def deserialize(self, content: bytes) -> None:
        self.model = lightgbm.Booster(model_str=content.decode())
        self.round_count = self.model.current_iteration()

    def count_trees(self) -> int:
        return self.round_count * self.model.num_model_per_iteration()

    def count_leaves(self) -> int:
        split_count = int(self.model.feature_importance(iteration=self.round_count).sum())
        return split_count + self.count_trees()


class LightGbmBackend(TreeBackend):
    BOOSTER_CLASS = LightGbmBooster
    LIBRARY_ERRORS = (lightgbm.basic.LightGBMError, TypeError)

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        _avoid_openmp_clash()
        return super().train(steps)

    def predict(self, inputs: Inputs, warp: np.ndarray | None = None) -> np.ndarray:
        _avoid_openmp_clash()
        return super().predict(inputs)

    def load_weights(self, arrays: Arrays) -> None:
        _avoid_openmp_clash()
        super().load_weights(arrays)
