"""An experiment's custom loss, custom optimiser and class weights."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import LoopHarness, arrays_equal, make_passenger_table, run_stages
from stopwell import Model, StopwellError
from stopwell.records.run import Record

pytestmark = pytest.mark.slow

PINBALL_CODE = """
def compute_pinball_loss(first, second, quantile, labels_first=False):
    errors = first - second if labels_first else second - first
    return (abs(errors) + (2 * quantile - 1) * errors) / 2
"""
OPTIMIZERS = {"torch": "torch.optim:NAdam", "tensorflow": "keras.optimizers:Nadam"}
CROSS_ENTROPIES = {
    "torch": "torch.nn:CrossEntropyLoss",
    "tensorflow": {"use": "keras.losses:SparseCategoricalCrossentropy", "args": {"from_logits": True}},
}


def train_and_predict(table, experiment):
    table.to_csv("raw/t.csv", index=False)
    run_stages(f"datasets: {{d: {{train: raw/t.csv, target: y}}}}\nexperiments: {{e: {{dataset: d, {experiment}}}}}")
    return Model("models/e").predict(table)


def test_quantile_loss_is_trained_and_monitored(study_directory, framework):
    Path("custom/mine.py").write_text(PINBALL_CODE)
    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    loss = f"{{use: 'mine:compute_pinball_loss', args: {{quantile: 0.9, labels_first: {framework != 'torch'}}}}}"
    settings = f"training: {{loss: {loss}, optimizer: '{OPTIMIZERS[framework]}'}}, stopping: {{max_steps: 300}}"
    predicted = train_and_predict(
        pd.DataFrame({"x": x, "y": x + noise}), f"framework: {framework}, model: mlp, {settings}"
    )
    assert np.mean(x + noise < predicted) == pytest.approx(0.9, abs=0.04)
    assert "valid_own_loss" in Record.load(Path("models/e")).outcomes[0].explanation


@pytest.mark.parametrize("model", ["torch, model: mlp", "lightgbm, model: boosting"])
def test_class_weights_shift_the_decision(study_directory, model):
    table = make_passenger_table(900)[["Age", "Deck", "Kept"]].rename(columns={"Kept": "y"})
    assert train_and_predict(table, f"framework: {model}, training: {{class_weights: {{'true': 9}}}}").mean() > 0.95
    with pytest.raises(StopwellError, match="class_weights: unknown class 'maybe'"):
        train_and_predict(table, f"framework: {model}, training: {{class_weights: {{maybe: 9}}}}")


def test_mean_reduced_user_loss_is_weighted_like_the_builtin_loss(framework):
    training = {"class_weights": {"setosa": 5}}
    builtin_losses = LoopHarness(framework, training=training).train_steps(0, 3)
    user_losses = LoopHarness(framework, training=training | {"loss": CROSS_ENTROPIES[framework]}).train_steps(0, 3)
    assert user_losses == pytest.approx(builtin_losses, rel=1e-4)


def test_user_optimizer_resumes_exactly(framework):
    uninterrupted, resumed = (LoopHarness(framework, training={"optimizer": OPTIMIZERS[framework]}) for _ in range(2))
    uninterrupted.train_steps(0, 3)
    resumed.backend.set_state({name: array.copy() for name, array in uninterrupted.backend.get_state().items()})
    assert np.array_equal(uninterrupted.train_steps(3, 3), resumed.train_steps(3, 3))
    assert arrays_equal(uninterrupted.backend.export_weights(), resumed.backend.export_weights())
