"""The cooldown trains the shipped weights on the validation rows, without biasing any reported score."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import PATHS, run_stages
from stopwell import Model
from stopwell.core.files import read_arrays, read_json
from stopwell.data.rows import Rows
from stopwell.explainability.context import ExplanationContext

pytestmark = pytest.mark.slow

PARAMS = """\
datasets: {{d: {{train: raw/noise.csv, target: y, valid: 0.3}}}}
experiments:
  e: {{dataset: d, {}}}
"""
MLP = "framework: torch, model: mlp"
BOOSTING = "framework: lightgbm, model: boosting"


@pytest.fixture(autouse=True)
def noisy_table(study_directory, monkeypatch):
    monkeypatch.setenv("STOPWELL_TRACKING", "off")
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(400, 12))).add_prefix("x")
    table["y"] = np.where(table["x0"] + random.normal(size=400) > 0, "yes", "no")
    table.to_csv("raw/noise.csv", index=False)


def load_split(name):
    return Rows.load(PATHS.get_split_file("d", name))


@pytest.mark.parametrize("model", [MLP, BOOSTING])
def test_validation_scores_come_from_the_weights_before_the_cooldown(model):
    run_stages(PARAMS.format(model))
    valid = load_split("valid")
    metrics = read_json(Path("results/e/metrics.json"))
    reported_loss = metrics["valid"]["loss"]
    shipped_model = Model("models/e")
    shipped_scores = shipped_model.predict_scores(valid.inputs)
    reported_scores = Model("models/e", as_scored=True).predict_scores(valid.inputs)
    assert metrics["valid_is_of"] == "the weights before the cooldown"
    assert valid.task.compute_row_losses(reported_scores, valid.labels).mean() == pytest.approx(reported_loss, abs=1e-5)
    assert valid.task.compute_row_losses(shipped_scores, valid.labels).mean() < 0.95 * reported_loss
    explained_scores = ExplanationContext.load("e", PATHS).predict_scores(valid.inputs, np.arange(len(valid)))
    assert explained_scores == pytest.approx(reported_scores, abs=1e-5)
    stored_predictions, _ = read_arrays(PATHS.get_predictions_file("e"))
    assert shipped_model.predict_scores(load_split("test").inputs) == pytest.approx(stored_predictions["test"])


@pytest.mark.parametrize("setting", ["folds: 2", "stopping: {give_back: false}", "stopping: {patience: 2}"])
def test_setting_disables_the_cooldown_on_validation(setting):
    run_stages(PARAMS.format(f"{BOOSTING}, {setting}"))
    assert "valid_is_of" not in read_json(Path("results/e/metrics.json"))
    assert not list(PATHS.get_model_directory("e").glob("scored-*"))


def test_boosting_without_a_split_predicts_the_prior():
    run_stages(PARAMS.format(f"{BOOSTING}, network: {{min_leaf_rows: 1000}}"))
    assert Model("models/e").probabilities(load_split("valid").inputs) == pytest.approx(0.5, abs=0.1)
