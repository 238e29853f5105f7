"""Gradient-boosted symmetric trees in CatBoost, which target-encodes categories and their combinations itself."""

from typing import TYPE_CHECKING

from pydantic import Field

from stopwell.core.settings import NonNegative
from stopwell.models import trees
from stopwell.models.family import ExperimentSettings, Sections, get_effort_default

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

MAX_CATEGORIES = 1_000_000


class CatBoost(trees.TreeFamily):
    FRAMEWORKS = ("catboost",)
    TRAINING_DEFAULTS = {"learning_rate": 0.1}
    # A cooldown on train + validation repeats validation rows, whose copies would leak into the target encodings.
    TRAINS_ON_VALID = False
    LIBRARY_ARGS = (
        "bagging_temperature",
        "boosting_type",
        "bootstrap_type",
        "border_count",
        "combinations_ctr",
        "feature_border_type",
        "leaf_estimation_backtracking",
        "leaf_estimation_iterations",
        "leaf_estimation_method",
        "model_size_reg",
        "mvs_reg",
        "nan_mode",
        "one_hot_max_size",
        "random_strength",
        "rsm",
        "sampling_frequency",
        "score_function",
        "simple_ctr",
        "subsample",
    )
    ARG_ALIASES = {
        "colsample_bylevel": "rsm",
        "max_bin": "border_count",
    }
    RESERVED_ARGS = {
        "`network.depth`": ("depth", "max_depth"),
        "`network.l2`": ("l2_leaf_reg", "reg_lambda"),
        "`network.max_combination`": ("max_ctr_complexity",),
        trees.MONOTONE_KEY: ("monotone_constraints",),
        trees.LEARNING_RATE_KEY: ("eta", "learning_rate"),
        trees.ROUND_COUNT_KEY: ("iterations", "n_estimators", "num_boost_round", "num_trees"),
        trees.EARLY_STOPPING_KEY: ("early_stopping_rounds", "eval_metric", "od_type", "od_wait", "use_best_model"),
        trees.SEED_KEY: ("random_seed", "random_state"),
        trees.OBJECTIVE_KEY: ("loss_function", "objective", "classes_count"),
        trees.CLASS_WEIGHTS_KEY: ("auto_class_weights", "class_weights", "scale_pos_weight"),
        trees.CATEGORIES_KEY: ("cat_features", "text_features"),
    }

    depth: int = Field(default=6, ge=1, le=16)
    l2: NonNegative = 3.0
    max_combination: int = Field(default=4, ge=1, le=8)
    """The maximum number of categorical columns that are crossed into one. With 1, rounds are several times faster."""

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        return {
            "stopping": get_effort_default(experiment, 3 if train.modality.is_tabular else 1),
            "table": {"dates": True, "max_categories": MAX_CATEGORIES, "integer_categories": not self.monotone},
            "text": {"min_texts": 5, "max_words": 2000},
        }
