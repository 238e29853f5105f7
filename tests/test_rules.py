"""The classic stopping rules, through `replay` and `Monitor`."""

import json
import math
import subprocess
import sys
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from stopwell import GL, PQ, UP, Divergence, Patience, StopwellError, Target, TimeLimit, replay
from stopwell.metrics.registry import infer_direction
from stopwell.stopping.monitor import Monitor, MonitorState
from stopwell.stopping.settings import Stopping
from stopwell.tasks import TASK_METRICS

NAN = math.nan
RULES = [
    Patience(2, 0.1),
    Patience(1, 0.1, True, 3, 0.5),
    Target(0.1),
    Divergence(5),
    TimeLimit(0.1),
    GL(),
    PQ(1, 2),
    UP(2, 2),
]
CURVES = st.lists(
    st.floats(-9, 9, allow_subnormal=False) | st.sampled_from([NAN, math.inf, -math.inf, 0.0]), max_size=12
).map(lambda values: [1.0, *values])


def replay_curve(curve, *rules, mode="min"):
    checks = range(1, len(curve) + 1)
    return replay(curve, *rules, mode=mode, train_losses=[1 / check for check in checks], seconds=checks)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@given(curve=CURVES)
def test_best_is_the_earliest_finite_optimum(rule, curve):
    outcome = replay_curve(curve, rule)
    observed_values = curve[: outcome.stopped_epoch]
    assert outcome.best_value == min(filter(math.isfinite, observed_values))
    assert outcome.best_epoch == observed_values.index(outcome.best_value) + 1


@pytest.mark.parametrize("rule", RULES, ids=repr)
@given(curve=CURVES)
def test_state_survives_json_after_every_check(rule, curve):
    saved_state = asdict(Monitor([rule]).state)
    for check, value in enumerate(curve, 1):
        monitor = Monitor([rule], "the value", "min")
        monitor.state = MonitorState(**json.loads(json.dumps(saved_state)))
        monitor.record_check({"the value": value, "train_loss": 1 / check}, seconds=check)
        saved_state = asdict(monitor.state)
        if monitor.stopped:
            break
    assert monitor.get_outcome() == replay_curve(curve, rule)


@pytest.mark.parametrize("rule", [Patience(2, 0.1), Patience(2, 0.1, True), GL(), PQ(1, 2), UP(1, 2)], ids=repr)
@given(curve=CURVES)
def test_max_mode_mirrors_min_mode(rule, curve):
    minimised = replay_curve(curve, rule)
    maximised = replay_curve([-value for value in curve], rule, mode="max")
    assert (minimised.stopped_epoch, minimised.best_epoch) == (maximised.stopped_epoch, maximised.best_epoch)


@given(curve=CURVES)
def test_combined_rules_stop_at_the_first_trigger(curve):
    assert replay_curve(curve, *RULES).stopped_epoch == min(replay_curve(curve, rule).stopped_epoch for rule in RULES)


@pytest.mark.parametrize(
    ("rule", "curve", "stopped_epoch", "reason"),
    [
        (Target(0.5), [0.9, 0.5, 0.1], 2, "target"),
        (Divergence(), [1, 50, NAN, 0.1], 3, "diverged"),
        (Divergence(10), [1, 50, 0.1], 2, "diverged"),
        (Patience(2), [1, NAN, NAN, 0.1], 3, "diverged"),
        (Patience(9), [1, 0.5, NAN], 3, "diverged"),
        (TimeLimit(0.05), [4, 3, 2, 1], 3, "max_minutes"),
        (GL(5), [1, 1.04, 1.06, 0.1], 3, "gl"),
        (UP(2, 2), [9, 1, 9, 2, 0.5, 1.5, 0.5, 2, 0.5, 3, 0.1], 10, "up"),
        (Patience(5), [3, 2, 1], 3, "max_epochs"),
    ],
)
def test_rule_triggers_at_the_expected_check(rule, curve, stopped_epoch, reason):
    outcome = replay_curve(curve, rule)
    assert (outcome.stopped_epoch, outcome.stop_reason) == (stopped_epoch, reason)


def test_pq_waits_while_the_training_loss_falls():
    # Generalisation loss is 10 at each strip's end; progress is 500 in the first strip and 5 in the second.
    curve = [1, 1.1, 1, 1.1, 1, 1.1]
    train_losses = [2, 1, 1.01, 1, 1, 1]
    assert replay(curve, PQ(1.9, 2), mode="min", train_losses=train_losses).stopped_epoch == 4
    assert replay(curve, PQ(2.1, 2), mode="min", train_losses=train_losses).stopped_epoch == 6


def test_explanation_names_the_cause_and_the_best_epoch():
    assert replay([1.0, 0.8, 0.9, 0.9, 0.9], Patience(2), monitor="valid_loss").explanation == (
        "Stopped at epoch 4 because valid_loss had not improved for 2 checks; "
        "kept the weights of epoch 2, with valid_loss 0.8."
    )


@pytest.mark.parametrize(
    ("name", "mode"), [("val_loss", "min"), ("valid/RMSE", "min"), ("val_acc", "max"), ("valid_f1", "max")]
)
def test_direction_is_inferred_from_common_names(name, mode):
    assert infer_direction(name) == mode


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Patience(-1), "patience must be an integer of at least 0, got -1"),
        (lambda: Patience(2.5), "must be an integer"),
        (lambda: Patience(2, min_delta=NAN), "min_delta"),
        (lambda: TimeLimit(0), "above 0"),
        (lambda: replay([1], Patience()), "fall or rise"),
        (lambda: replay([1], monitor="neg_log_loss"), "fall or rise"),
        (lambda: replay([1], mode="lowest"), "min, max"),
        (lambda: replay([1], 3, mode="min"), "expected a stopping rule"),
        (lambda: replay([], mode="min"), "never checked"),
        (lambda: replay([NAN, NAN], mode="min"), "no weights to keep"),
        (lambda: replay([1], PQ(), mode="min"), "training loss"),
        (lambda: replay([1], TimeLimit(1), mode="min"), "seconds"),
        (lambda: replay([1, 2], mode="min", epochs=[1]), "2 values but 1 epochs"),
        (lambda: Monitor([], "val_los", "min").record_check({"val_loss": 1}), "Did you mean 'val_loss'"),
    ],
)
def test_invalid_arguments_are_refused(invalid_call, message):
    with pytest.raises(StopwellError, match=message):
        invalid_call()


@pytest.mark.slow
def test_rules_import_no_framework():
    code = "import sys; from stopwell import Patience, Callback, replay; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120)
    modules = process.stdout.split()
    assert not {"torch", "tensorflow", "keras", "lightning", "mlflow"} & set(modules)


@pytest.mark.parametrize("metric", TASK_METRICS)
def test_mode_opposite_to_the_metric_direction_is_refused(metric):
    with pytest.raises(ValidationError, match="worst weights"):
        Stopping(monitor=f"valid_{metric}", mode={"min": "max", "max": "min"}[infer_direction(metric)])
