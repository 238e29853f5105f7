"""`Patience` behaves identically in replay, in both backends and in every adapter, also after a resume."""

import io
import json
import logging
from functools import cache

import keras
import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import SHARED, LoopHarness, arrays_equal
from stopwell import KerasStopping, LightningStopping, Patience, TorchStopping, replay
from stopwell.stopping.monitor import Monitor
from stopwell.stopping.stopper import Budget, StepDrivenStopper
from stopwell.training.loop import Loop

LOCAL_CASES = [
    {"fault": "infinity is the best", "curve": [3, "-inf", 2, 4, 4], "rule": {"patience": 2}, "stopped": 5, "best": 3},
    {"fault": "the end is kept", "curve": [2, 3, 1, 5], "rule": {"patience": 9}, "stopped": 4, "best": 3},
    {
        "fault": "a gain short of the baseline resets the count",
        "curve": [9, 8, 7, 8, 1],
        "rule": {"patience": 3, "baseline": 5},
        "stopped": 4,
        "best": 3,
    },
    {
        "fault": "a relative delta is read as absolute",
        "curve": [200, 210, 215, 300],
        "mode": "max",
        "rule": {"patience": 2, "min_delta": 0.1, "relative": True},
        "stopped": 3,
        "best": 3,
    },
]
SHARED_CASES_FILE = SHARED / "stopping-cases.json"
SHARED_CASES = json.loads(SHARED_CASES_FILE.read_text()) if SHARED_CASES_FILE.exists() else []
CASES = [pytest.param(case, id=case["fault"]) for case in LOCAL_CASES + SHARED_CASES]
if not SHARED_CASES_FILE.exists():
    CASES.append(pytest.param(None, marks=pytest.mark.skip(reason="the further cases beside the checkout are absent")))


@pytest.fixture(params=CASES)
def case(request):
    raw_case = request.param
    curve = [float(value) for value in raw_case["curve"]]
    return raw_case | {"curve": curve, "rule": Patience(**raw_case["rule"]), "mode": raw_case.get("mode", "min")}


def assert_expected_epochs(case, outcome):
    assert (outcome.stopped_epoch, outcome.best_epoch) == (case["stopped"], case["best"])


def test_replay_matches_the_case(case):
    assert_expected_epochs(case, replay(case["curve"], case["rule"], mode=case["mode"]))


@pytest.mark.slow
def test_pipeline_loop_matches_the_case(case, framework):
    harness = get_cached_harness(framework)
    weights = {}
    states = []

    def fit_and_check(state=None):
        def validate():
            weights[stopper.step] = harness.backend.export_weights()
            return {"score": case["curve"][stopper.step - 1], "valid_loss": 0, "valid_accuracy": 0}

        monitor = Monitor([case["rule"]], "score", case["mode"])
        stopper = StepDrivenStopper(harness.backend.weights, monitor, validate, 1, Budget(len(case["curve"])))
        if state:
            stopper.load_state_dict(state)
        loop = Loop(harness.backend, harness.batches, stopper)
        for _ in loop.run():
            if state is None:
                states.append(stopper.state_dict())
        assert_expected_epochs(case, loop.outcome)
        assert arrays_equal(harness.backend.export_weights(), weights[case["best"]])

    fit_and_check()
    uninterrupted_weights = dict(weights)
    assert not arrays_equal(weights[1], weights[2])
    for state in states:
        weights.update(uninterrupted_weights)
        fit_and_check(state)


@cache
def get_cached_harness(framework):
    return LoopHarness(framework, network={"hidden": [4]})


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_torch_stopping_matches_the_case(case):
    model = torch.nn.Linear(1, 1)
    states = []

    def fit_and_check(stopper, initial_epoch):
        with stopper:
            for epoch, value in list(enumerate(case["curve"], 1))[initial_epoch:]:
                torch.nn.init.constant_(model.bias, epoch)
                should_stop = stopper.check(score=torch.tensor(value, dtype=torch.float64))
                states.append(save_and_load(stopper.state_dict()))
                if should_stop:
                    break
        assert_expected_epochs(case, stopper.outcome)
        assert model.bias.item() == case["best"]

    def create_stopper():
        return TorchStopping(model, case["rule"], monitor="score", mode=case["mode"])

    reused = create_stopper()
    fit_and_check(reused, 0)
    for completed_epochs, state in enumerate(list(states), 1):
        resumed = create_stopper()
        resumed.load_state_dict(state)
        fit_and_check(resumed, completed_epochs)
    fit_and_check(reused, 0)


@cache
def get_keras_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def fit_keras(curve, stopper, initial_epoch=0, on_epoch_end=None):
    """Log `curve` in a fit that sets the bias to the epoch. Return the epoch count and the final bias."""
    model = get_keras_model()

    def log_score(epoch, logs):
        logs["score"] = curve[epoch]
        model.layers[0].bias.assign([epoch + 1.0])

    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=log_score),
        stopper,
        keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end),
    ]
    data = np.ones((1, 1), np.float32)
    history = model.fit(data, data, initial_epoch=initial_epoch, epochs=len(curve), verbose=0, callbacks=callbacks)
    return len(history.epoch), model.layers[0].bias.numpy()[0]


@pytest.mark.slow
def test_keras_stopping_matches_the_case(case, tmp_path):
    def create_stopper():
        return KerasStopping(case["rule"], monitor="score", mode=case["mode"])

    reused = create_stopper()
    for _ in range(2):
        epochs_and_bias = fit_keras(
            case["curve"], reused, on_epoch_end=lambda epoch, _: reused.save(tmp_path / f"{epoch + 1}")
        )
        assert epochs_and_bias == (case["stopped"], case["best"])
        assert_expected_epochs(case, reused.outcome)
    for completed_epochs in range(1, case["stopped"] + 1):
        resumed = create_stopper()
        resumed.load(tmp_path / f"{completed_epochs}")
        assert fit_keras(case["curve"], resumed, initial_epoch=completed_epochs)[1] == case["best"]
        assert_expected_epochs(case, resumed.outcome)


class ScriptedModule(lightning.LightningModule):
    def __init__(self, curve):
        super().__init__()
        self.curve = curve
        self.marker = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        torch.nn.init.constant_(self.marker, self.current_epoch + 1)
        return self.marker.sum()

    def validation_step(self, batch):
        self.log("score", self.curve[self.current_epoch], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_stopping_matches_the_case(case, tmp_path):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    loader = torch.utils.data.DataLoader([0.0, 1.0])

    def fit_and_check(stopper, directory_name, checkpoint_path=None):
        module = ScriptedModule(case["curve"])
        checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / directory_name, "{epoch}", save_top_k=-1
        )
        trainer_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=len(case["curve"]),
            callbacks=[stopper, checkpoint_callback],
            accelerator="cpu",
            **trainer_options,
        )
        trainer.fit(module, loader, loader, ckpt_path=checkpoint_path)
        assert_expected_epochs(case, stopper.outcome)
        assert module.marker.item() == case["best"]
        assert trainer.global_step == len(loader) * case["stopped"]

    def create_stopper():
        return LightningStopping(case["rule"], monitor="score", mode=case["mode"])

    reused = create_stopper()
    fit_and_check(reused, "initial")
    fit_and_check(reused, "second")
    for epoch in range(case["stopped"]):
        fit_and_check(create_stopper(), "resumed", tmp_path / "initial" / f"epoch={epoch}.ckpt")


# Keras compares in float32, which represents eighths exactly.
EIGHTHS = st.integers(-24, 24).map(lambda count: count / 8)


@pytest.mark.slow
@given(
    curve=st.lists(EIGHTHS, min_size=1, max_size=14),
    patience=st.integers(1, 5),
    min_delta=st.integers(0, 6).map(lambda count: count / 8),
    mode=st.sampled_from(["min", "max"]),
    baseline=st.none() | EIGHTHS,
)
def test_stops_on_the_same_epoch_as_keras(curve, patience, min_delta, mode, baseline):
    keras_callback = keras.callbacks.EarlyStopping("score", min_delta, patience, mode=mode, baseline=baseline)
    outcome = replay(curve, Patience(patience, min_delta, baseline=baseline), mode=mode)
    assert outcome.stopped_epoch == fit_keras(curve, keras_callback)[0]
