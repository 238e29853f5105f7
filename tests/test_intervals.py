"""Intervals and committed evidence, on simulated models whose true difference is known."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from simulated_results import make_classifier_pairing, make_predictions
from stopwell.comparison.verdicts import BETTER, WORSE, ComparisonOptions, compare_results
from stopwell.evaluation.blocks import MIN_BLOCK_ROWS, find_edges
from stopwell.evaluation.evidence import RunDetails, build_pairing
from stopwell.evaluation.intervals import Estimate, VarianceTerm, estimate_from_jackknife
from stopwell.evaluation.run_variance import estimate_check_deviations
from stopwell.metrics.classification import compute_log_losses
from stopwell.records.pairing import Pairing
from stopwell.records.run import Member


def measure_detection_rate(drop=0.0, seed_count=1, seed_spread=0.0, groups=None):
    """Return the fraction of 30 comparisons that find a significant difference."""
    random = np.random.default_rng(0)

    def make_side(accuracy):
        draws = random.random((seed_count, 1000))[:, np.arange(1000) if groups is None else groups]
        correct = [seed < accuracy + random.normal(0, seed_spread) for seed in draws]
        return make_classifier_pairing(correct, groups=groups)

    return np.mean(
        [compare_results(make_side(0.8), make_side(0.8 - drop)).verdict in (BETTER, WORSE) for _ in range(30)]
    )


@pytest.mark.slow
def test_equal_models_seldom_differ_and_unequal_ones_nearly_always():
    assert measure_detection_rate() < 0.07
    assert measure_detection_rate(drop=0.09) > 0.95


@pytest.mark.slow
def test_several_seeds_cover_the_variance_between_them():
    assert measure_detection_rate(seed_count=3, seed_spread=0.04) < 0.15 < measure_detection_rate(seed_spread=0.04)


@pytest.mark.slow
def test_rows_of_one_group_are_not_independent_evidence():
    assert measure_detection_rate(groups=np.arange(1000) // 20) < 0.11


def test_jackknife_of_few_rows_is_the_paired_t_test():
    logits, labels = np.random.default_rng(0).normal(size=(2, 40, 2)), np.arange(40) % 2
    predictions = make_predictions(list(logits), labels, metric="loss")
    before, after = map(predictions.compute_jackknife, predictions.members)
    expected = stats.ttest_rel(compute_log_losses(logits[1], labels), compute_log_losses(logits[0], labels))
    estimate = estimate_from_jackknife(after - before, "loss", 40)
    assert estimate.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert estimate.p_value == pytest.approx(expected.pvalue)


@given(
    st.floats(-5, 5),
    st.floats(0.01, 2),
    st.floats(0.01, 2),
    st.integers(1, 9),
    st.sampled_from([0.05, 0.005]),
)
def test_p_value_agrees_with_the_interval(value, row_variance, seed_variance, seed_count, level):
    estimate = Estimate(value, (VarianceTerm(row_variance, 49), VarianceTerm(seed_variance, seed_count)), level)
    assert (estimate.p_value < level) == (not estimate.interval[0] <= 0 <= estimate.interval[1])


@pytest.mark.parametrize("metric", ["loss", "accuracy", "f1", "auc", "rmse", "mae", "r2"])
@pytest.mark.parametrize("row_count", [3000, 120_000])
@pytest.mark.slow
def test_committed_blocks_give_the_standard_error_of_the_rows(metric, row_count):
    random = np.random.default_rng(1)
    is_regression = metric in ("rmse", "mae", "r2")
    labels = random.normal(size=row_count) if is_regression else random.integers(2, size=row_count)
    signal = labels[:, None] if is_regression else np.eye(2)[labels]
    sides = [make_predictions([signal + 0.7 * random.normal(size=signal.shape)], labels) for _ in range(2)]
    options = ComparisonOptions(metric=metric, has_run_variance=False)
    estimate = compare_results(*map(build_pairing, sides), options).estimate
    rows = make_predictions([side.members[0][0] for side in sides], labels, metric=metric)
    before, after = map(rows.compute_jackknife, rows.members)
    expected = estimate_from_jackknife(after - before, metric, row_count)
    assert estimate.value == pytest.approx(expected.value, abs=1e-7)
    assert estimate.standard_error == pytest.approx(expected.standard_error, rel=0.4)


def test_check_deviation_ignores_a_steady_trend():
    def estimate_deviation(values):
        return estimate_check_deviations([Member(seed=0, curve=[{"valid_f1": value} for value in values])])["f1"]

    assert estimate_deviation([0.1, 0.5, 0.7, 0.8]) == 0
    assert estimate_deviation([0.8, 0.82] * 4 + [0.8]) == pytest.approx(0.01414, abs=1e-4)


@pytest.mark.parametrize(("deviation", "expected"), [(0, "better"), (0.01, "within noise")])
def test_noisy_checks_widen_the_interval_of_a_lone_run(deviation, expected):
    details = [RunDetails({"accuracy": deviation})]
    sides = [make_classifier_pairing([np.arange(1000) < count], details) for count in (800, 815)]
    assert compare_results(*sides).verdict == expected


@given(st.integers(2, 3000), st.integers(1, 500), st.sampled_from([1, 86_400_000_000]), st.integers(0, 99))
def test_every_block_has_enough_rows(row_count, value_count, unit, seed):
    positions = unit * (np.random.default_rng(seed).integers(value_count, size=row_count) ** 2 - 100)
    edges = find_edges(positions, 64)
    row_counts = np.bincount(np.searchsorted(edges, positions, "right") - 1)
    assert len(row_counts) == len(edges) - 1 <= 90
    assert row_counts.min() >= min(MIN_BLOCK_ROWS, row_count)


@pytest.mark.parametrize(("class_count", "row_count"), [(2, 300), (77, 8000)])
def test_committed_evidence_is_small_and_has_no_entry_per_row(tmp_path, class_count, row_count):
    random = np.random.default_rng(0)
    labels = random.integers(class_count, size=row_count)
    pairing = build_pairing(make_predictions([random.normal(size=(row_count, class_count))], labels))
    pairing.write(tmp_path / "pairing.json")
    text = (tmp_path / "pairing.json").read_text()
    assert len(text) < 8000
    assert "sample" not in json.loads(text)
    assert min(pairing.blocks.row_counts) >= MIN_BLOCK_ROWS
    assert len(pairing.sketches["labels"]) <= row_count / 16
    assert Pairing.read(tmp_path / "pairing.json") == pairing
