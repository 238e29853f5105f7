"""Gradient-boosted trees, for tables and texts."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from stopwell.core.errors import SettingError
from stopwell.core.settings import Count, NonNegative
from stopwell.features.settings import HIGH_CARDINALITY
from stopwell.models import trees
from stopwell.models.family import ExperimentSettings, Section, Sections, get_effort_default, reads_history

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

MANY_CLASSES = 20
MEDIUM_ROW_COUNT = 20_000
LARGE_ROW_COUNT = 100_000


class Boosting(trees.TreeFamily):
    FRAMEWORKS = ("lightgbm",)
    LIBRARY_ARGS = (
        "bagging_freq",
        "boost_from_average",
        "cat_l2",
        "cat_smooth",
        "cegb_penalty_split",
        "cegb_tradeoff",
        "feature_fraction_bynode",
        "lambda_l1",
        "linear_lambda",
        "linear_tree",
        "max_bin",
        "max_cat_threshold",
        "max_cat_to_onehot",
        "max_delta_step",
        "max_depth",
        "min_data_in_bin",
        "min_data_per_group",
        "min_gain_to_split",
        "min_sum_hessian_in_leaf",
        "monotone_constraints_method",
        "monotone_penalty",
        "path_smooth",
        "poisson_max_delta_step",
        "tweedie_variance_power",
        "use_missing",
        "zero_as_missing",
    )
    ARG_ALIASES = {
        "colsample_bynode": "feature_fraction_bynode",
        "min_child_weight": "min_sum_hessian_in_leaf",
        "min_split_gain": "min_gain_to_split",
        "reg_alpha": "lambda_l1",
        "subsample_freq": "bagging_freq",
    }
    RESERVED_ARGS = {
        "`network.leaves`": ("num_leaves", "max_leaves"),
        "`network.min_leaf_rows`": ("min_data_in_leaf", "min_child_samples", "min_samples_leaf", "min_data"),
        "`network.column_share`": ("feature_fraction", "colsample_bytree"),
        "`network.row_share`": ("bagging_fraction", "subsample"),
        "`network.l2`": ("lambda_l2", "reg_lambda", "lambda"),
        "`network.random_splits`": ("extra_trees",),
        trees.MONOTONE_KEY: ("monotone_constraints", "monotone_constraint", "monotonic_cst", "mc"),
        trees.LEARNING_RATE_KEY: ("learning_rate", "eta", "shrinkage_rate"),
        trees.ROUND_COUNT_KEY: ("num_iterations", "n_estimators", "num_boost_round", "num_trees"),
        trees.EARLY_STOPPING_KEY: ("early_stopping_round", "early_stopping_rounds", "metric"),
        trees.SEED_KEY: ("seed", "random_seed", "random_state"),
        trees.OBJECTIVE_KEY: ("objective", "num_class"),
        trees.CLASS_WEIGHTS_KEY: ("class_weight", "is_unbalance", "scale_pos_weight"),
        trees.CATEGORIES_KEY: ("categorical_feature",),
    }

    leaves: int = Field(default=31, ge=2, le=4096)
    min_leaf_rows: Count = 20
    column_share: float = Field(default=0.5, gt=0, le=1)
    """The fraction of the columns that is sampled for each tree."""
    row_share: float = Field(default=0.8, gt=0, le=1)
    """The fraction of the rows that is sampled for each tree."""
    l2: NonNegative = 1.0
    random_splits: bool = False
    """Whether to try only one random threshold per column. Such trees are smoother, and make different errors."""

    @model_validator(mode="after")
    def _check_monotone_args(self) -> Self:
        for name in ("monotone_constraints_method", "monotone_penalty"):
            if name in self.args and not self.monotone:
                raise SettingError("this has an effect only with `monotone`.", "args", name)
        for name in ("linear_tree", "zero_as_missing"):
            if self.args.get(name) and self.monotone:
                raise SettingError("this breaks the constraints of `monotone`.", "args", name)
        return self

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        if reads_history(experiment, train):  # Lags are many, and strongly correlated.
            return {
                "network": {"leaves": 31, "min_leaf_rows": min(50, max(2, len(train) // 100)), "column_share": 0.4},
                "training": {"learning_rate": 0.1},
                "stopping": get_effort_default(experiment, 0.5),
                "table": {"dates": True, "statistics": HIGH_CARDINALITY},
            }
        row_count = len(train)
        column_count = len(train.schema.columns)
        class_count = train.task.outputs if train.task.loss_name == "cross_entropy" else 1
        is_large = row_count > LARGE_ROW_COUNT
        is_narrow = train.modality.is_tabular and column_count <= 100 and not is_large
        has_many_small_classes = class_count >= MANY_CLASSES and row_count < 50 * class_count

        network = self._get_tree_defaults(row_count, is_narrow)
        if has_many_small_classes:
            # Each class has a tree, which would find a column that separates its few rows by chance.
            network["column_share"] = round(min(0.5, column_count**-0.5), 3)
        return {
            "network": network,
            "training": {"learning_rate": 0.1 if is_large or has_many_small_classes else 0.05},
            "stopping": get_effort_default(experiment, 3 if is_narrow and not has_many_small_classes else 1),
            "table": {"dates": True, "statistics": HIGH_CARDINALITY, "integer_categories": not self.monotone},
            "text": {"min_texts": 5, "max_words": 5000},
        }

    def _get_tree_defaults(self, row_count: int, is_narrow: bool) -> Section:
        if row_count > LARGE_ROW_COUNT:
            leaf_count = 63
        elif row_count > MEDIUM_ROW_COUNT or self.random_splits:
            leaf_count = 31
        else:
            leaf_count = 16
        min_leaf_rows = 20 if row_count > MEDIUM_ROW_COUNT else min(10, max(2, row_count // 100))

        defaults: Section = {"leaves": leaf_count, "min_leaf_rows": min_leaf_rows}
        if self.random_splits:  # Random thresholds need less subsampling, and smaller leaves to fit detail.
            defaults["min_leaf_rows"] = min_leaf_rows // 2 + 1
            defaults["column_share"] = 1.0 if is_narrow else 0.5
            defaults["row_share"] = 0.9
        elif is_narrow:
            defaults["column_share"] = 0.8
        return defaults
