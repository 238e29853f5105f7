"""Gradient-boosted trees in XGBoost, for tables and texts."""

from typing import TYPE_CHECKING

from pydantic import Field

from stopwell.core.settings import NonNegative
from stopwell.features.settings import HIGH_CARDINALITY
from stopwell.models import trees
from stopwell.models.family import ExperimentSettings, Sections, get_effort_default

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

LARGE_ROW_COUNT = 100_000


class XgBoost(trees.TreeFamily):
    FRAMEWORKS = ("xgboost",)
    TRAINING_DEFAULTS = {"learning_rate": 0.1}
    LIBRARY_ARGS = (
        "alpha",
        "colsample_bylevel",
        "colsample_bynode",
        "gamma",
        "grow_policy",
        "max_bin",
        "max_cat_threshold",
        "max_cat_to_onehot",
        "max_delta_step",
        "max_leaves",
        "min_child_weight",
    )
    ARG_ALIASES = {"reg_alpha": "alpha", "min_split_loss": "gamma"}
    RESERVED_ARGS = {
        "`network.depth`": ("max_depth",),
        "`network.column_share`": ("colsample_bytree",),
        "`network.row_share`": ("subsample",),
        "`network.l2`": ("lambda", "reg_lambda"),
        trees.MONOTONE_KEY: ("monotone_constraints",),
        trees.LEARNING_RATE_KEY: ("eta", "learning_rate"),
        trees.ROUND_COUNT_KEY: ("n_estimators", "num_boost_round"),
        trees.EARLY_STOPPING_KEY: ("early_stopping_rounds", "eval_metric"),
        trees.SEED_KEY: ("seed", "random_state"),
        trees.OBJECTIVE_KEY: ("objective", "num_class"),
        trees.CLASS_WEIGHTS_KEY: ("scale_pos_weight",),
        trees.CATEGORIES_KEY: ("enable_categorical", "feature_types"),
    }

    depth: int = Field(default=6, ge=1, le=30)
    column_share: float = Field(default=0.8, gt=0, le=1)
    """The fraction of the columns that is sampled for each tree."""
    row_share: float = Field(default=0.8, gt=0, le=1)
    """The fraction of the rows that is sampled for each tree."""
    l2: NonNegative = 1.0

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        is_small = train.modality.is_tabular and len(train) <= LARGE_ROW_COUNT
        return {
            "training": {"learning_rate": 0.05 if is_small else 0.1},
            "stopping": get_effort_default(experiment, 3 if is_small else 1),
            "table": {"dates": True, "statistics": HIGH_CARDINALITY, "integer_categories": not self.monotone},
            "text": {"min_texts": 5, "max_words": 5000},
        }
