"""The default policy, on a model with one weight and a scripted loss curve."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from stopwell import Patience, StopwellError, Target
from stopwell.metrics.calibration import fit_temperature
from stopwell.metrics.classification import compute_log_probabilities
from stopwell.stopping.auto import AutoStopper, create_auto_monitor
from stopwell.stopping.plateau import Plateau
from stopwell.stopping.stopper import Budget
from stopwell.stopping.validation import assess_validation


class ScalarWeights:
    live = 0.0
    average = 0.0

    def get(self):
        return {"w": self.live}

    def set(self, snapshot):
        self.live = snapshot["w"]

    def get_average(self):
        return {"w": self.average}

    def set_average(self, snapshot):
        self.average = snapshot["w"]

    def update_average(self, ema_rate):
        self.average += ema_rate * (self.live - self.average)


class TreeWeights(ScalarWeights):
    """As in boosting, the weight counts the rounds and there is no average. A round adds three trees."""

    get_average = ScalarWeights.get

    def count_trees(self):
        return 3 * int(self.live)


class ScriptedRun:
    """A run whose weight counts the steps, and whose loss is `curve` of the weight that is validated."""

    def __init__(self, curve, *rules, steps_per_epoch=100, effort=1, give_back=False, weights=None, **budget):
        self.weights = weights or ScalarWeights()
        self.rates = []
        self.stopper = AutoStopper(
            self.weights,
            create_auto_monitor(rules, "valid_loss"),
            lambda: curve(self.weights.live),
            steps_per_epoch,
            Budget(**budget),
            Plateau(effort),
            update_batch_norm=lambda: None,
            give_back=give_back,
        )

    def fit(self, on_step=lambda: None):
        while not self.stopper.stopped:
            self.rates.append(self.stopper.get_rate_factors(1)[0])
            self.weights.live += 1
            on_step()
            self.stopper.process_steps(1)
        return self.stopper.finish()


def compute_decaying_loss(step):
    return 1 + math.exp(-step / 300)


def compute_overfitting_loss(step):
    return 1 + ((step - 500) / 500) ** 2


def is_plateau(values, standard_error=0.0):
    plateau = Plateau()
    state = {"first": 3.0}
    for index, value in enumerate(values):
        state = plateau.update(state, round(1000 * 1.125**index), value)
    return plateau.is_reached(state, 1, standard_error, steps_per_epoch=100)


def test_plateau_cools_the_rate_to_zero_and_keeps_the_result():
    run = ScriptedRun(compute_decaying_loss)
    outcome = run.fit()
    assert outcome.stop_reason == "plateau"
    assert run.rates[0] == 1
    assert np.all(np.diff(run.rates) <= 0)
    assert 0 < run.rates[-1] < 0.01
    assert run.weights.live == outcome.best_step == outcome.stopped_step
    assert outcome.best_value < 1.01


def test_worse_cooldown_restores_the_averaged_best_weights():
    run = ScriptedRun(compute_overfitting_loss)
    outcome = run.fit()
    assert run.weights.live < outcome.best_step < outcome.stopped_step < 1000
    assert run.weights.live == pytest.approx(500, abs=35)


def test_effort_trades_time_for_accuracy():
    low, default, high = (ScriptedRun(compute_decaying_loss, effort=effort).fit() for effort in (0.05, 1, 5))
    assert low.stopped_step < default.stopped_step < high.stopped_step
    assert low.best_value > default.best_value > high.best_value


def test_slow_start_is_not_a_plateau():
    assert ScriptedRun(lambda step: max(1, 2.3 - 1e-4 * step)).fit().best_value == 1


def test_large_dataset_stops_within_an_epoch():
    assert ScriptedRun(compute_decaying_loss, steps_per_epoch=50_000).fit().stopped_epoch < 1


def test_tiny_dataset_trains_for_the_minimum_steps():
    assert ScriptedRun(lambda step: 1.0, steps_per_epoch=1).fit().stopped_epoch > 100


def test_gain_within_noise_is_a_plateau():
    assert is_plateau(np.linspace(1.05, 1, 6), standard_error=0.5)
    assert not is_plateau(np.linspace(1.05, 1, 6), standard_error=0.01)


def test_noisy_checks_and_outliers_are_not_a_plateau():
    assert is_plateau([1.0] * 6, standard_error=0.02)
    assert not is_plateau([1.0, 1.03, 0.97, 1.03, 0.97, 1.01], standard_error=0.02)
    assert not is_plateau([1.3, 1.25, 0.98, 1.15, 1.1, 1.05, 1.0])


def test_power_law_stops_at_the_minimum_gain_per_epoch():
    runs = [ScriptedRun(lambda step: step**-0.1 + (step < 30), effort=effort) for effort in (0.25, 1)]
    # The loss falls by 10% per unit of the logarithm of the step, which is 0.2% per epoch after about 45 epochs.
    assert [run.fit().stopped_epoch for run in runs] == pytest.approx([1.2 * 11, 1.2 * 45], rel=0.25)


def test_cooled_weights_within_noise_of_the_best_are_kept():
    outcome = ScriptedRun(lambda step: 1.0 - 0.003 * (30 < step < 50)).fit()
    assert outcome.best_step == outcome.stopped_step
    assert (outcome.selection, outcome.optimum_value) == ("within_noise", 0.997)
    assert "with valid_loss 1, which is within noise of the best, 0.997 at epoch 0.4." in outcome.explanation


def test_check_interval_is_at_least_the_check_cost():
    check_steps = []

    def record_check(weight):
        check_steps.append(run.stopper.step)
        return 1.0

    run = ScriptedRun(record_check)
    run.stopper.check_cost = 300
    run.fit()
    assert check_steps[:-1] == [300, 600, 900, 1200]


def test_cooldown_on_valid_reports_the_check_before_it():
    run = ScriptedRun(compute_decaying_loss, give_back=True)
    trained_on_valid = []
    outcome = run.fit(lambda: trained_on_valid.append(run.stopper.is_training_on_valid))
    assert trained_on_valid.index(True) == outcome.best_step == pytest.approx(outcome.stopped_step / 1.2, abs=1)
    assert run.weights.live == outcome.stopped_step
    assert outcome.best_value == compute_decaying_loss(run.stopper.best["w"]) > compute_decaying_loss(run.weights.live)
    assert outcome.cooldown.trained_on_valid


def test_budget_cooldown_does_not_train_on_valid():
    run = ScriptedRun(compute_decaying_loss, give_back=True, max_steps=300)
    assert run.fit().best_step == 300
    assert run.stopper.final is None


def test_diverged_cooldown_on_valid_is_discarded():
    def compute_loss(step):
        return math.nan if run.stopper.is_training_on_valid else compute_decaying_loss(step)

    run = ScriptedRun(compute_loss, give_back=True)
    assert run.fit().best_value == compute_decaying_loss(run.weights.live)


def test_overfitted_run_cools_down_from_its_best_weights():
    run = ScriptedRun(compute_overfitting_loss, give_back=True)
    cooldown_weights = []

    def record_weight():
        if run.stopper.is_training_on_valid:
            cooldown_weights.append(run.weights.live - 1)

    run.fit(record_weight)
    assert cooldown_weights[0] == run.stopper.best["w"] == pytest.approx(500, abs=35)


@given(max_steps=st.integers(1, 400), steps_per_epoch=st.integers(1, 90))
def test_cooldown_ends_exactly_at_max_steps(max_steps, steps_per_epoch):
    run = ScriptedRun(lambda step: -step, steps_per_epoch=steps_per_epoch, max_steps=max_steps)
    outcome = run.fit()
    assert (outcome.stop_reason, outcome.stopped_step, outcome.best_step) == ("max_steps", max_steps, max_steps)
    assert run.rates[-1] <= 6.001 / max_steps


def test_cooldown_ends_within_max_minutes(monkeypatch):
    seconds = 0.0
    monkeypatch.setattr("stopwell.stopping.stopper.monotonic", lambda: seconds)

    def advance_clock(duration):
        nonlocal seconds
        seconds += duration

    def compute_loss(step):
        advance_clock(1)
        return -step

    run = ScriptedRun(compute_loss, max_minutes=2)
    outcome = run.fit(lambda: advance_clock(0.05))
    assert outcome.stop_reason == "max_minutes"
    assert 110 < seconds <= 120
    assert run.rates[-1] < 0.01
    assert outcome.cooldown.start_step == pytest.approx(run.rates.count(1), abs=1)


@given(
    optimum=st.integers(30, 900),
    rise=st.sampled_from([0, 0.003, 1]),
    give_back=st.booleans(),
    max_steps=st.none() | st.integers(1, 900),
)
def test_outcome_describes_the_shipped_weights(optimum, rise, give_back, max_steps):
    def compute_loss(step):
        return 1 + (1 if step < optimum else rise) * ((step - optimum) / optimum) ** 2

    run = ScriptedRun(compute_loss, give_back=give_back, max_steps=max_steps)
    validated_weights = {}
    rollbacks = []

    def validate():
        validated_weights[run.stopper.step] = run.weights.live
        return compute_loss(run.weights.live)

    run.stopper.validate = validate
    outcome = run.fit(lambda: rollbacks.append(run.stopper.step + 1 - run.weights.live))
    cooldown = outcome.cooldown
    assert outcome.best_value == compute_loss(validated_weights[outcome.best_step])
    assert (outcome.selection == "best") == (outcome.best_value == outcome.optimum_value)
    assert outcome.is_averaged == (outcome.best_step < outcome.stopped_step)
    assert set(run.rates[: cooldown.start_step + 1]) == {1}
    assert all(rate < 1 for rate in run.rates[cooldown.start_step + 1 :])
    assert cooldown.end_step == len(run.rates)
    assert (cooldown.rollback_step is None) == (rollbacks[-1] == 0)
    if cooldown.rollback_step is not None:
        assert cooldown.start_step - rollbacks[-1] == pytest.approx(validated_weights[cooldown.rollback_step])
    if not cooldown.is_kept:
        assert run.weights.live == validated_weights[outcome.shipped_steps]


def test_boosting_explanation_names_the_rollback_and_shipped_trees():
    def compute_loss(round_count):
        return 0.5 if run.stopper.is_training_on_valid else 1 + abs(round_count - 40) / 100

    run = ScriptedRun(compute_loss, steps_per_epoch=1, give_back=True, weights=TreeWeights())
    outcome = run.fit()
    assert (outcome.shipped_steps, outcome.tree_count, outcome.is_averaged) == (72, 216, False)
    assert outcome.explanation == (
        "Stopped at round 192 because valid_loss was worse at round 160 than at its best; "
        "training went back to round 40 and cooled for 32 rounds on train and valid together; "
        "kept the 216 trees after the cooldown. Validation scores are those of round 40, with valid_loss 1."
    )


@pytest.mark.parametrize("budget", ["max_epochs", "max_steps"])
def test_boosting_budget_is_explained_in_rounds(budget):
    run = ScriptedRun(compute_decaying_loss, steps_per_epoch=1, weights=TreeWeights(), **{budget: 50})
    assert run.fit().explanation.startswith("Stopped at round 50 because the budget of 50 rounds was used up;")


def test_state_keeps_its_stored_names():
    state = ScriptedRun(compute_decaying_loss).stopper.state_dict()
    assert state["judging"] == "AutoStopper(diverged) on min valid_loss"
    assert state["pace"].keys() == {
        *("step", "checked_step", "temperature", "gain", "plateau_at", "check_cost"),
        *("rollback_to", "timed_cooldown_step", "unaveraged_step"),
    }


def test_state_of_release_0_2_resumes_to_the_same_outcome():
    uninterrupted = ScriptedRun(compute_overfitting_loss, give_back=True)
    states = []
    outcome = uninterrupted.fit(
        lambda: states.append((uninterrupted.stopper.state_dict(), uninterrupted.weights.live - 1))
    )
    state, weight = states[-5]
    del state["standing"]["optimum"]
    for name in ("rollback_to", "timed_cooldown_step", "unaveraged_step"):
        del state["pace"][name]
    resumed = ScriptedRun(compute_overfitting_loss, give_back=True)
    resumed.stopper.load_state_dict(state)
    resumed.weights.live = weight
    assert outcome.cooldown.rollback_step
    assert resumed.fit() == outcome


def test_target_stops_the_run():
    assert ScriptedRun(compute_decaying_loss, Target(1.5)).fit().stop_reason == "target"


def test_divergence_stops_the_run():
    run = ScriptedRun(lambda step: compute_decaying_loss(step) if step < 200 else math.nan)
    assert run.fit().stop_reason == "diverged"
    assert run.weights.live < 200


def test_classic_rule_is_refused():
    with pytest.raises(StopwellError, match="does not accept the rule Patience"):
        ScriptedRun(compute_decaying_loss, Patience())


@given(fraction=st.floats(0.01, 0.99), give_back=st.booleans())
def test_resume_at_any_step_gives_the_same_outcome(fraction, give_back):
    uninterrupted = ScriptedRun(compute_decaying_loss, effort=0.02, give_back=give_back)
    states = []
    outcome = uninterrupted.fit(lambda: states.append(uninterrupted.stopper.state_dict()))
    resumed = ScriptedRun(compute_decaying_loss, effort=0.02, give_back=give_back)
    resumed.stopper.load_state_dict(states[int(fraction * len(states))])
    resumed.weights.live = resumed.stopper.step
    assert resumed.fit() == outcome
    assert resumed.weights.live == uninterrupted.weights.live
    assert resumed.rates == uninterrupted.rates[-len(resumed.rates) :]


@given(seed=st.integers(0, 999), scale=st.floats(0.1, 20), class_count=st.integers(2, 12))
def test_temperature_minimises_the_loss(seed, scale, class_count):
    random = np.random.default_rng(seed)
    labels = random.integers(class_count, size=300)
    one_hot = np.eye(class_count)[labels]
    logits = scale * (random.normal(size=(300, class_count)) + 1.5 * one_hot)
    targets = one_hot * (1 - 1 / 302) + 1 / 302 / class_count

    def compute_loss(temperature):
        return -(targets * compute_log_probabilities(logits / temperature)).sum(axis=1).mean()

    assert compute_loss(fit_temperature(logits, labels)) <= minimize_scalar(compute_loss, bounds=(0.02, 50)).fun + 1e-5


def test_perfect_validation_accuracy_keeps_the_calibrated_loss_above_zero():
    labels = np.arange(20) % 2
    assert 0.01 < assess_validation((30 * np.eye(2)[labels], labels), calibrate=True).metrics["valid_loss"] < 0.05


def test_regression_outputs_are_refused_as_logits():
    with pytest.raises(StopwellError, match="as a number"):
        assess_validation((np.array([[0.3], [1.2]]), np.array([0.25, 1.5])), calibrate=True)
