"""The gate fails closed: on simulated results, no collapse passes, and no worse prediction earns a pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulated_results import make_classifier_pairing, make_predictions, make_regressor_pairing
from stopwell.comparison.messages import describe_findings, describe_rows
from stopwell.comparison.verdicts import PASSING_VERDICTS, ComparisonOptions, compare_results
from stopwell.evaluation.evidence import RunDetails, build_pairing

DAY = 86_400_000_000


def draw_correctness(*accuracies, row_count=1000, seed=0):
    random = np.random.default_rng([seed, *(round(1000 * accuracy) for accuracy in accuracies)])
    return [random.random(row_count) < accuracy for accuracy in accuracies]


def explain_verdict(before, after, **options):
    comparison = compare_results(before, after, ComparisonOptions(**options))
    sentences = describe_findings(comparison, after) + describe_rows(comparison, before, after) + comparison.remarks
    return comparison.verdict, " ".join(sentences)


@pytest.mark.parametrize("accuracies", [(0.5, 0.5, 0.85), (0.95, 0.95, 0.5), (0.95,) * 9 + (0.5,), (0.95, 0.6)])
def test_collapsed_seeds_fail(accuracies):
    before = make_classifier_pairing(draw_correctness(0.95, 0.95, 0.95))
    assert (
        compare_results(before, make_classifier_pairing(draw_correctness(*accuracies))).verdict not in PASSING_VERDICTS
    )


def test_collapse_in_two_groups_is_inconclusive_and_says_what_settles_it():
    groups = np.arange(1000) // 500
    before = make_classifier_pairing(draw_correctness(0.88), groups=groups)
    after = make_classifier_pairing([np.where(groups, *draw_correctness(0.35, 0.6))], groups=groups)
    verdict, text = explain_verdict(before, after)
    assert verdict == "inconclusive"
    assert "all of the gain over a constant" in text
    assert "hold out more groups" in text


@pytest.mark.parametrize(("scale", "broken_count", "expected"), [(0.5, 0, "within noise"), (0.1, 4, "inconclusive")])
def test_log_loss_confirms_a_fall_that_few_rows_cannot(scale, broken_count, expected):
    labels = np.arange(60) % 2
    margins = np.where(np.arange(60) < 48, 1.5, -0.5)
    before = build_pairing(make_predictions([make_scores("accuracy", labels, margins)], labels))
    margins = scale * np.where(np.arange(60) < broken_count, -margins, margins)
    after = build_pairing(make_predictions([make_scores("accuracy", labels, margins)], labels))
    assert compare_results(before, after).verdict == expected


def test_small_loss_that_four_groups_share_is_within_noise():
    labels, errors = np.random.default_rng(0).normal(size=(2, 400)) * [[3], [1]]
    groups = np.arange(400) // 100
    before, after = (make_regressor_pairing(labels, [errors * scale], groups=groups) for scale in (1, 1.02))
    assert compare_results(before, after).verdict == "within noise"


def test_tolerance_sets_which_unconfirmed_loss_is_material():
    (correct,) = draw_correctness(0.9, row_count=200)
    before, after = (make_classifier_pairing([side]) for side in (correct, correct & (np.arange(200) > 2)))
    assert [explain_verdict(before, after, tolerance=value)[0] for value in (None, 0.01)] == [
        "within noise",
        "inconclusive",
    ]


def test_model_without_a_gain_does_not_fail_on_noise():
    sides = [make_classifier_pairing(draw_correctness(0.5, seed=seed)) for seed in range(12)]
    assert sum(compare_results(sides[0], side).verdict not in PASSING_VERDICTS for side in sides[1:]) <= 1


def test_target_on_a_small_scale_counts_on_its_own():
    random = np.random.default_rng(0)
    labels = random.normal(size=(400, 2)) * [50_000, 0.01]
    errors = random.normal(size=(400, 2)) * [20_000, 0.0005]
    before = make_regressor_pairing(labels, [errors])
    verdict, text = explain_verdict(before, make_regressor_pairing(labels, [errors * [0.8, 20]]))
    assert verdict == "worse"
    assert text.startswith("For c1, valid rmse goes from")


def test_one_label_of_many_counts_on_its_own():
    random = np.random.default_rng(0)
    labels = (random.random((1500, 30)) < 0.1).astype(np.int8)
    scores = 5.0 * labels - 4 + random.normal(size=labels.shape)
    before = build_pairing(make_predictions([scores], labels, metric="auc"))
    scores = scores + 0.3 * labels
    scores[:, 7] = -2.2
    verdict, text = explain_verdict(before, build_pairing(make_predictions([scores], labels, metric="auc")))
    assert (verdict, text[:7]) == ("worse", "For c7,")


def make_period_pairing(first_day, last_day, error_scale=1.0, corrupt_from=None):
    ids = np.arange(20 * first_day, 20 * last_day)
    labels, errors = np.random.default_rng(0).normal(size=(2, 4000))[:, ids] * [[10], [error_scale]]
    if corrupt_from:
        errors = np.where(ids >= 20 * corrupt_from, 8 * errors, errors)
    return make_regressor_pairing(labels, [errors], ids=ids, times=(19_000 + ids // 20) * DAY)


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ((105, 165), "within noise"),
        ((160, 190), "within noise"),
        ((105, 165, 0.8), "better"),
        ((105, 165, 1.2), "worse"),
        ((105, 165, 1.0, 160), "inconclusive"),
        ((160, 190, 1.0, 160), "inconclusive"),
    ],
)
def test_retrain_is_judged_on_the_shared_period_and_on_the_newest_rows(period, expected):
    verdict, text = explain_verdict(make_period_pairing(100, 160), make_period_pairing(*period))
    assert verdict == expected
    assert ("check the newest rows" in text) == (expected == "inconclusive")


def test_weights_that_diverged_after_they_were_scored_fail():
    correct = draw_correctness(0.9)
    before, after = (make_classifier_pairing(correct, [RunDetails({}, {"accuracy": score})]) for score in (0.93, 0.5))
    verdict, text = explain_verdict(before, after)
    assert (verdict, text[:21]) == ("inconclusive", "The weights that ship")


def test_disjoint_rows_are_unpaired():
    sides = [make_classifier_pairing(draw_correctness(0.9, seed=n), ids=np.arange(1000) + 1000 * n) for n in (0, 1)]
    assert not compare_results(*sides).alignment.is_paired
    verdict, text = explain_verdict(*sides)
    assert verdict == "within noise"
    assert text.endswith("the comparison is unpaired: 1,000 before and 1,000 after.")


def test_rows_that_only_the_candidate_held_out_count():
    (correct,) = draw_correctness(0.9)
    after = make_classifier_pairing([np.append(correct, draw_correctness(0.5, row_count=200))])
    comparison = compare_results(make_classifier_pairing([correct]), after)
    assert (comparison.verdict, comparison.alignment.is_paired) == ("worse", True)
    assert comparison.alignment.shared_row_count == pytest.approx(1000, abs=60)


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0.003, "within noise"), (0.01, "within noise"), (0.5, "not comparable")]
)
def test_changed_labels_are_not_a_change_of_the_model(fraction, expected):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=8000)
    scores = [2 * np.eye(2)[labels] + random.normal(size=(8000, 2))]
    sides = [
        build_pairing(make_predictions(scores, side)) for side in (labels, labels ^ (random.random(8000) < fraction))
    ]
    assert [compare_results(*pair).verdict for pair in (sides, sides[::-1])] == [expected] * 2


def test_other_units_are_not_a_gain():
    labels, errors = np.random.default_rng(0).normal(size=(2, 500))
    before = make_regressor_pairing(1000 * labels, [1000 * errors])
    for ids in (np.arange(500), np.arange(500) + 300):
        assert compare_results(before, make_regressor_pairing(labels, [errors], ids=ids)).verdict == "not comparable"


def make_scores(metric, labels, margins):
    """Larger margins are better predictions of each row."""
    if metric in ("rmse", "mae"):
        return (labels + np.exp(-margins))[:, None]
    return np.eye(2)[labels] * margins[:, None]


@pytest.mark.slow
@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    metric=st.sampled_from(["accuracy", "loss", "rmse", "mae", "f1", "auc"]),
    seed_counts=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    layout=st.sampled_from(["rows", "groups", "folds", "times", "other rows", "few rows"]),
)
def test_worse_predictions_never_turn_a_failure_into_a_pass(seed, metric, seed_counts, layout):
    random = np.random.default_rng(seed)
    row_count = 40 if layout == "few rows" else 160
    labels = 20 * random.normal(size=row_count) if metric in ("rmse", "mae") else np.arange(row_count) % 2
    row_arrays = {layout: np.arange(row_count) * 4 // row_count} if layout in ("groups", "folds", "times") else {}
    difficulty = random.normal(1.5, 1, row_count)

    def build_evidence(seed_margins, id_offset=0):
        scores = [make_scores(metric, labels, margins) for margins in seed_margins]
        predictions = make_predictions(scores, labels, metric, np.arange(row_count) + id_offset, **row_arrays)
        return build_pairing(predictions)

    before = build_evidence(
        difficulty + 0.1 * random.normal(size=(seed_counts[0], row_count)), 30 * (layout == "other rows")
    )
    margins = difficulty - random.uniform(0, 0.5) + 0.1 * random.normal(size=(seed_counts[1], row_count))
    passes = []
    for _ in range(4):
        passes.append(compare_results(before, build_evidence(margins)).verdict in PASSING_VERDICTS)
        start, length = random.integers(row_count), random.choice([1, 10, row_count])
        margins[random.integers(seed_counts[1]), start : start + length] -= random.exponential(1)
    assert passes == sorted(passes, reverse=True)


@given(st.integers(0, 10**6), st.floats(0.7, 0.9), st.integers(1, 5), st.integers(1, 30))
def test_shown_interval_decides(seed, accuracy, comparison_count, trial_count):
    sides = [make_classifier_pairing(draw_correctness(value, seed=seed, row_count=300)) for value in (0.8, accuracy)]
    comparison = compare_results(*sides, ComparisonOptions(None, comparison_count, trial_count))
    low, high = comparison.estimate.interval
    assert (comparison.verdict == "better", comparison.verdict == "worse") == (low > 0, high < 0)


def test_result_without_its_main_metric_fails():
    pairing = make_classifier_pairing(draw_correctness(0.9))
    predictions = make_predictions([np.full((1000, 2), np.nan)], np.arange(1000) % 2, "loss")
    assert compare_results(pairing, build_pairing(predictions)).verdict == "not comparable"
