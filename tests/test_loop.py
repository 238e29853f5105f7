"""The training loop: its stops, callbacks, batches, schedules and progress line."""

import math

import numpy as np
import pytest

from helpers import LoopHarness, arrays_equal
from stopwell import Callback, StopwellError
from stopwell.metrics.scoring import compute_classification_metrics
from stopwell.models.settings import Training
from stopwell.training.batches import compute_learning_rates
from stopwell.training.callbacks import HOOKS
from stopwell.training.progress import Progress, format_status

SMALL_MLP = {"source": "digits", "network": {"hidden": [32]}}


class HookRecorder:
    def __init__(self):
        self.calls = []


for hook in HOOKS:
    setattr(HookRecorder, hook, lambda self, state, hook=hook: self.calls.append((hook, state.epoch, state.step)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stopping", "reason"),
    [
        ({"give_back": False}, "plateau"),
        ({"patience": 2}, "patience"),
        ({"patience": 50, "max_epochs": 12}, "max_epochs"),
        ({"monitor": "valid_accuracy", "target": 0.9}, "target"),
    ],
)
def test_best_weights_are_restored_for_every_stop_reason(framework, stopping, reason):
    network = {"hidden": [32], "batch_norm": True}
    harness = LoopHarness(framework, "digits", network=network, training={"learning_rate": 0.05}, stopping=stopping)
    loop = harness.fit()
    logits = harness.backend.predict(harness.valid.inputs) / loop.stopper.temperature
    restored_metrics = compute_classification_metrics(logits, harness.valid.labels)
    monitor = stopping.get("monitor", "valid_loss")
    values = [point[monitor] for point in loop.curve]
    assert loop.outcome.stop_reason == reason
    assert restored_metrics[monitor.removeprefix("valid_")] == loop.outcome.best_value
    expected_values = [max(values) if monitor == "valid_accuracy" else min(values)]
    if reason == "plateau":  # the last check is preferred if it is within noise of the best
        expected_values.append(values[-1])
    assert loop.outcome.best_value in expected_values
    assert (loop.stopper.temperature == 1) == ("patience" in stopping)


def test_checks_run_every_n_steps_and_at_the_end():
    loop = LoopHarness("torch", **SMALL_MLP, stopping={"patience": 9, "check_every": 7, "max_steps": 20}).fit()
    assert [(point["step"], point["epoch"]) for point in loop.curve] == [(7, 0.78), (14, 1.56), (20, 2.22)]


def test_max_minutes_ends_the_run():
    loop = LoopHarness("torch", **SMALL_MLP, stopping={"max_minutes": 0.002, "effort": 99}).fit()
    assert loop.outcome.stop_reason == "max_minutes"


@pytest.mark.slow
def test_default_policy_trains_for_min_epochs():
    loop = LoopHarness("torch", stopping={"min_epochs": 600}, network={"hidden": [8]}).fit()
    assert loop.outcome.stopped_epoch >= 600


@pytest.mark.slow
@pytest.mark.parametrize("stopping", [{}, {"patience": 2}, {"policy": "classic", "max_epochs": 50}])
def test_diverged_run_keeps_its_last_finite_weights(framework, stopping):
    harness = LoopHarness(framework, stopping=stopping | {"check_every": 5}, network={"hidden": [8]})

    class NanInjector(Callback):
        def on_check(self, state):
            harness.batches.inputs.dense[0] = math.nan

    outcome = harness.fit(NanInjector()).outcome
    assert (outcome.stop_reason, outcome.best_step) == ("diverged", 5)
    assert "diverged" in outcome.explanation
    assert all(np.isfinite(array).all() for array in harness.backend.export_weights().values())


def test_run_without_a_finite_check_fails():
    training = {"optimizer": "sgd", "learning_rate": 1e30}
    with pytest.raises(StopwellError, match="no weights to keep"):
        LoopHarness("torch", training=training, stopping={"monitor": "valid_accuracy"}).fit()


def test_hooks_run_in_order():
    recorder = HookRecorder()
    LoopHarness("torch", training={"batch_size": 48}, stopping={"patience": 5, "max_epochs": 1}).fit(recorder)
    assert recorder.calls == [
        ("on_train_begin", 0, 0),
        ("on_epoch_begin", 1, 0),
        ("on_batch_begin", 1, 0),
        ("on_batch_end", 1, 1),
        ("on_batch_begin", 1, 1),
        ("on_batch_end", 1, 2),
        ("on_check", 1, 2),
        ("on_epoch_end", 1, 2),
        ("on_train_end", 1, 2),
    ]


@pytest.mark.slow
def test_read_only_callback_changes_no_weight(framework):
    def fit_loop(*callbacks):
        network = {"hidden": [16], "dropout": 0.2, "batch_norm": True}
        return LoopHarness(framework, "digits", network=network, stopping={"max_epochs": 5}).fit(*callbacks)

    expected = fit_loop()
    actual = fit_loop(HookRecorder())
    assert actual.curve == expected.curve
    assert arrays_equal(actual.backend.export_weights(), expected.backend.export_weights())


@pytest.mark.parametrize("stopping", [{}, {"patience": 5}])
def test_callback_can_stop_the_run(stopping):
    accuracies = []
    train_losses = []

    class StopAtAccuracy(Callback):
        def on_epoch_end(self, state):
            accuracies.append(state.valid_accuracy)
            train_losses.append(state.train_loss)
            if state.valid_accuracy > 0.85:
                state.stop("it was good enough")

    harness = LoopHarness("torch", **SMALL_MLP, stopping=stopping)
    outcome = harness.fit(StopAtAccuracy()).outcome
    assert (outcome.stop_reason, outcome.stopped_epoch) == ("callback", len(accuracies))
    assert "because it was good enough" in outcome.explanation
    assert accuracies[-2] <= 0.85 < accuracies[-1] == harness.compute_accuracy()
    assert train_losses[-1] < train_losses[0]


def test_each_epoch_shuffles_all_rows():
    batches = LoopHarness("torch", training={"batch_size": 40}).batches
    first, second = (batches.build_steps(first_step, np.ones(3), np.zeros(3)).inputs for first_step in (0, 3))
    assert set(map(bytes, first)) == set(map(bytes, second)) == set(map(bytes, batches.inputs.dense))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.8536, 0.5, 0.1464]),
        ({"schedule": "exponential", "decay": 0.5}, [1, 1, 0.5, 0.5]),
        ({"warmup_steps": 3}, [0.25, 0.5, 0.75, 1]),
    ],
)
def test_schedules_follow_their_formulas(settings, expected):
    rates = compute_learning_rates(Training(learning_rate=1, **settings), np.arange(4), steps_per_epoch=2, last_step=4)
    assert rates == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_redrawn_only_on_a_terminal(capsys, is_terminal):
    loop = LoopHarness("torch", stopping={"patience": 3, "max_epochs": 30}).loop
    progress = Progress(quiet_seconds=0)
    progress.is_terminal = is_terminal
    for _ in filter(None, loop.run()):
        progress.show_status("iris", format_status(loop.stopper))
    output = capsys.readouterr().out
    assert all(word in output for word in ("valid_loss", "best", "patience left 3"))
    assert ("\r" in output, "\x1b" in output, "\n" in output) == (is_terminal, is_terminal, not is_terminal)


@pytest.mark.parametrize(
    ("framework", "model", "unit"), [("lightgbm", "boosting", "round"), ("sklearn", "linear", "regularisation step")]
)
def test_messages_count_in_the_unit_of_the_model_family(framework, model, unit):
    loop = LoopHarness(framework, model=model, stopping={"max_steps": 2}).fit()
    assert format_status(loop.stopper).startswith(f"{unit} 2  valid_loss")
    assert loop.outcome.explanation.startswith(f"Stopped at {unit} 2 because the budget of 2 {unit}s was used up;")
    assert "epoch" not in loop.outcome.explanation
