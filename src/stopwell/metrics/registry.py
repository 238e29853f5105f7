"""The properties of each built-in metric, and the rules for metric names."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.metrics import classification, regression

type Direction = Literal["min", "max"]


@dataclass(frozen=True)
class Metric:
    """The defaults describe a metric of which nothing is known, such as a user's function."""

    direction: Direction | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    count_function: Callable[[classification.ClassCounts, int | None], np.ndarray] | None = None
    """The metric from the class counts and the index of the positive class, if those determine it."""
    row_function: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """Each row's error from the predicted and actual numbers, if the metric is their mean or its root."""
    is_root_of_mean: bool = False
    is_rate: bool = False
    """Whether it counts discrete decisions, so that it moves in steps of about one row."""
    needs_probabilities: bool = False
    """Whether a classifier is scored by its probabilities, so that tuning its decision has no effect."""
    uses_positive_class: bool = False
    is_likelihood: bool = False
    """Whether the maximum-likelihood weights of a blend also optimize this metric."""
    needs_history: bool = False
    """Whether it depends on each series' past, so that a file of new rows cannot be scored by it."""
    is_percentage: bool = False
    is_acronym: bool = False
    aliases: tuple[str, ...] = ()
    macro_aliases: tuple[str, ...] = ()
    """Aliases that request the mean over the classes, even if one of two classes is the positive class."""


UNIT_INTERVAL = (0, 1)
NON_NEGATIVE = (0, math.inf)

METRICS = {
    # The formula of `loss` is the task's. It has no bounds, because a user's loss may be negative.
    "loss": Metric(
        "min", needs_probabilities=True, is_likelihood=True, aliases=("log_loss", "logloss", "cross_entropy")
    ),
    "accuracy": Metric("max", UNIT_INTERVAL, classification.compute_accuracy, is_rate=True, is_percentage=True),
    "precision": Metric(
        "max",
        UNIT_INTERVAL,
        classification.compute_precision,
        is_rate=True,
        uses_positive_class=True,
        macro_aliases=("macro_precision",),
    ),
    "recall": Metric(
        "max",
        UNIT_INTERVAL,
        classification.compute_recall,
        is_rate=True,
        uses_positive_class=True,
        macro_aliases=("macro_recall", "balanced_accuracy"),
    ),
    "f1": Metric(
        "max",
        UNIT_INTERVAL,
        classification.compute_f1,
        is_rate=True,
        uses_positive_class=True,
        is_acronym=True,
        macro_aliases=("macro_f1", "f1_macro"),
    ),
    "micro_f1": Metric("max", UNIT_INTERVAL, classification.compute_micro_f1, is_rate=True, aliases=("f1_micro",)),
    "auc": Metric("max", UNIT_INTERVAL, needs_probabilities=True, is_acronym=True, aliases=("roc_auc",)),
    "qwk": Metric(
        "max", (-1, 1), is_rate=True, is_acronym=True, aliases=("kappa", "quadratic_weighted_kappa", "quadratic_kappa")
    ),
    "rmse": Metric(
        "min",
        NON_NEGATIVE,
        row_function=regression.compute_squared_errors,
        is_root_of_mean=True,
        is_likelihood=True,
        is_acronym=True,
        aliases=("mcrmse",),
    ),
    "mae": Metric(
        "min", NON_NEGATIVE, row_function=regression.compute_absolute_errors, is_likelihood=True, is_acronym=True
    ),
    "r2": Metric("max", (-math.inf, 1), is_likelihood=True, is_acronym=True),
    "rmsle": Metric(
        "min",
        NON_NEGATIVE,
        row_function=regression.compute_squared_log_errors,
        is_root_of_mean=True,
        is_likelihood=True,
        is_acronym=True,
    ),
    "poisson": Metric(
        "min",
        NON_NEGATIVE,
        row_function=regression.compute_poisson_deviances,
        is_likelihood=True,
        aliases=("poisson_deviance",),
    ),
    "tweedie": Metric(
        "min",
        NON_NEGATIVE,
        row_function=regression.compute_tweedie_deviances,
        is_likelihood=True,
        aliases=("tweedie_deviance",),
    ),
    "wape": Metric("min", NON_NEGATIVE, is_likelihood=True, is_acronym=True, aliases=("wmape",)),
    "mase": Metric("min", NON_NEGATIVE, is_likelihood=True, is_acronym=True, needs_history=True),
    "perplexity": Metric("min", NON_NEGATIVE),
}
UNKNOWN_METRIC = Metric()

DECISION_METRICS = ("accuracy", "precision", "recall", "f1")
"""Those that every classifier reports from its class counts."""
BASIC_CLASSIFICATION_METRICS = ("loss", *DECISION_METRICS)
CLASSIFICATION_METRICS = (*BASIC_CLASSIFICATION_METRICS, "auc")
REGRESSION_METRICS = ("loss", "rmse", "mae", "r2", "rmsle")

MACRO_ALIASES = {alias: name for name, metric in METRICS.items() for alias in metric.macro_aliases}
ALIASES = {alias: name for name, metric in METRICS.items() for alias in metric.aliases} | MACRO_ALIASES

FRAMEWORK_DIRECTIONS: dict[str, Direction] = {
    "error": "min",
    "mse": "min",
    "mape": "min",
    "crossentropy": "min",
    "acc": "max",
    "auroc": "max",
    "iou": "max",
}
"""Metrics that frameworks log. Early stopping can monitor them, but Stopwell does not compute them."""
DIRECTIONS = {name: metric.direction for name, metric in METRICS.items() if metric.direction} | FRAMEWORK_DIRECTIONS


def get_metric(name: str) -> Metric:
    """Return the built-in metric `name`, or `UNKNOWN_METRIC` for any other name."""
    return METRICS.get(name, UNKNOWN_METRIC)


def is_user_metric(metric: str) -> bool:
    """Return whether `metric` has the form `module:function`."""
    return ":" in metric


def get_reported_name(metric: str) -> str:
    """Return the key of `metric` in results. A user's function gets a prefix if a common metric has its name."""
    name = metric.rpartition(":")[2]
    if is_user_metric(metric) and name in (*CLASSIFICATION_METRICS, *REGRESSION_METRICS):
        return f"own_{name}"
    return name


def normalize_metric_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def resolve_metric_alias(name: str) -> str:
    """Return the canonical form of `name`, such as `auc` for `ROC AUC`."""
    normalized = normalize_metric_name(name)
    return ALIASES.get(normalized, normalized)


def get_known_direction(metric: str) -> Direction | None:
    """Return the direction of `metric` if, without its split prefix, it is exactly the name of a standard metric.

    Unlike `infer_direction`, this never goes by one word of a longer name, such as the `loss` in `loss_avoided`.
    """
    return DIRECTIONS.get(resolve_metric_alias(re.sub(r"(?i)^(train|valid|val|eval|test)[_/]", "", metric)))


def infer_direction(metric: str, mode: str | None = None) -> Direction:
    """Return `mode` if it is set, and else the direction that the words in the name `metric` agree on."""
    if mode is not None:
        if mode not in ("min", "max"):
            raise SettingError(format_unknown_choice("mode", mode, ["min", "max"]), "mode")
        return "min" if mode == "min" else "max"
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    directions = {DIRECTIONS[word] for word in words if word in DIRECTIONS}
    if len(directions) != 1 or words & {"neg", "negative"}:
        raise SettingError(f"say whether {metric!r} should fall or rise, with mode 'min' or 'max'.", "monitor")
    return directions.pop()


def get_loss_sign(mode: str) -> int:
    """Return the factor, 1 or -1, that makes lower values better for a metric with the direction `mode`."""
    return 1 if mode == "min" else -1
