"""The metric registry: its names, and the consistency of its entries."""

import pytest

from stopwell.core.errors import SettingError
from stopwell.metrics.registry import ALIASES, METRICS, get_metric, infer_direction, resolve_metric_alias


def test_aliases_are_unique():
    aliases = [alias for metric in METRICS.values() for alias in (*metric.aliases, *metric.macro_aliases)]
    assert len(aliases) == len(ALIASES)
    assert not set(aliases) & set(METRICS)


@pytest.mark.parametrize(
    ("name", "expected"), [("ROC AUC", "auc"), ("Log-Loss", "loss"), ("balanced_accuracy", "recall"), ("cost", "cost")]
)
def test_alias_resolves_to_the_canonical_name(name, expected):
    assert resolve_metric_alias(name) == expected


@pytest.mark.parametrize("name", METRICS)
def test_inferred_direction_matches_the_registry(name):
    assert infer_direction(f"valid_{name}") == METRICS[name].direction


@pytest.mark.parametrize("name", ["cost", "neg_loss", "accuracy_loss"])
def test_unclear_direction_needs_a_mode(name):
    with pytest.raises(SettingError, match="mode 'min' or 'max'"):
        infer_direction(name)
    assert infer_direction(name, "max") == "max"


def test_user_metric_is_unbounded():
    assert get_metric("cost").bounds == (float("-inf"), float("inf"))
