"""The real stages on the user's own tables, models, transformers and metrics."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import PATHS, count_rows, make_passenger_table, run_stages
from stopwell import Model, StopwellError
from stopwell.core.files import read_json
from stopwell.stages import check

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("study_directory")]

TREES = "framework: lightgbm, model: boosting"
MLP = "model: mlp, network: {hidden: [16]}, training: {learning_rate: 0.02}, stopping: {max_steps: 150}"


def run_study(train, dataset="target: Kept", experiment=TREES, **files):
    """Run the stages on these tables, and return the submission as text and the metrics."""
    for name, table in {"train": train, **files}.items():
        table.to_csv(f"raw/{name}.csv", index=False)
        dataset = f"{name}: raw/{name}.csv, {dataset}"
    run_stages(f"datasets: {{d: {{{dataset}, valid: 0.25}}}}\nexperiments: {{e: {{dataset: d, {experiment}}}}}")
    return pd.read_csv("submission.csv", dtype=str, keep_default_na=False), read_json(Path("results/e/metrics.json"))


@pytest.mark.parametrize("experiment", [TREES, f"framework: torch, {MLP}", f"framework: tensorflow, {MLP}"])
def test_submission_follows_the_sample_order(experiment, capsys):
    train = make_passenger_table(400).assign(Rescued=lambda table: table["Kept"])
    truth = make_passenger_table(100, seed=1)
    train["Kept"] = train["Kept"].astype(object).mask(train.index < 3)
    test = truth.drop(columns="Kept").iloc[:, ::-1].rename(columns=str.upper)
    test.loc[:2, "DECK"] = "never seen"
    sample = truth[["Ticket"]].assign(Kept=False)[::-1]
    submission, metrics = run_study(train, "seed: 0", experiment, test=test, sample=sample)
    assert list(submission) == ["Ticket", "Kept"]
    assert submission["Ticket"].tolist() == sample["Ticket"].tolist()
    assert (submission["Kept"] == truth["Kept"][::-1].astype(str).to_numpy()).mean() > 0.8
    assert list(Model("models/e").schema.columns) == ["Fare", "Deck", "Alone", "Booked", "Age"]
    assert "test" not in metrics
    assert "without a label, left out: 3" in capsys.readouterr().out


def test_sample_with_class_columns_gets_probabilities():
    train = make_passenger_table(300)
    test = make_passenger_table(40, seed=1)
    sample = test[["Ticket"]].assign(Deck_upper=0.3, Deck_lower=0.3, Deck_stern=0.4)
    submission, _ = run_study(train, "target: Deck", test=test.drop(columns="Deck"), sample=sample)
    assert list(submission) == list(sample)
    assert submission.iloc[:, 1:].astype(float).to_numpy() == pytest.approx(
        Model("models/e").probabilities(test)[:, [2, 0, 1]], rel=1e-6
    )


def test_mismatched_sample_is_refused_before_training():
    test = make_passenger_table(40, seed=1)
    with pytest.raises(StopwellError, match="not among the test rows"):
        run_study(make_passenger_table(99), test=test, sample=make_passenger_table(40, seed=2)[["Ticket", "Kept"]])
    assert not Path("models").exists()


def test_labels_keep_leading_zeros():
    table = make_passenger_table(200).assign(Kept=lambda table: np.where(table["Kept"], "007", "07"))
    assert set(run_study(table)[0]["Kept"]) == {"007", "07"}


@pytest.mark.parametrize("experiment", [TREES, f"framework: torch, {MLP}", f"framework: tensorflow, {MLP}"])
def test_skewed_target_is_learned_in_log_space(experiment):
    table = make_passenger_table(400).assign(Price=lambda table: 1000 * np.exp(table["Fare"] / 15))
    submission, metrics = run_study(table, "target: Price", experiment)
    assert Model("models/e").schema.metric == "rmsle"
    assert metrics["test"]["rmsle"] < 0.4
    assert submission["Price"].astype(float).median() == pytest.approx(table["Price"].median(), rel=0.5)


def test_rare_class_is_weighted_and_thresholded():
    table = make_passenger_table(2000)
    table["Kept"] = np.random.default_rng(1).random(2000) < 0.3 * (table["Fare"] > 75)
    submission, metrics = run_study(table)
    model = Model("models/e")
    assert model.task.class_weights[1] > 3 * model.task.class_weights[0]
    assert model.probabilities(table)[:, 1].mean() == pytest.approx(table["Kept"].mean(), abs=0.02)
    assert (submission["Kept"] == "True").any()
    assert metrics["test"]["f1"] > 0.4  # of True; the best possible is about 0.46


def test_target_leakage_is_reported_before_training(capsys):
    run_study(make_passenger_table(200).assign(Boat=lambda table: np.where(table["Kept"], "boat", "none at all")))
    before_training = re.split("epoch|round", capsys.readouterr().out)[0]
    assert before_training.count("target leakage") == before_training.count("Boat alone predicts") == 1


@pytest.mark.parametrize("metric", ["auc", "f1", "mae", "mine:cost"])
def test_each_metric_can_drive_stopping(metric):
    Path("custom/mine.py").write_text(
        "def cost(labels, probabilities):\n    return abs(labels - probabilities[:, 1]).mean()\n"
    )
    name = metric.removeprefix("mine:")
    dataset = f"target: {'Fare' if name == 'mae' else 'Kept'}, metric: '{metric}'"
    if ":" in metric:
        dataset += ", metric_mode: min"
    _, metrics = run_study(
        make_passenger_table(300), dataset, f"{TREES}, stopping: {{monitor: valid_{name}, patience: 5}}"
    )
    values = pd.read_csv("results/e/curves.csv")[f"valid_{name}"]
    assert metrics["valid"][name] == pytest.approx(values.max() if name in ("auc", "f1") else values.min(), rel=1e-4)


NETWORKS = {
    "torch": """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, inputs, outputs, width):
        super().__init__(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))
""",
    "tensorflow": """
import keras

def Net(outputs, width):
    return keras.Sequential([keras.layers.Dense(width, "tanh"), keras.layers.Dense(outputs)])
""",
}


def test_user_network_trains_and_is_a_dependency(framework):
    Path("custom/nets.py").write_text(NETWORKS[framework])
    Path("custom/other.py").write_text("")
    settings = (
        "model: 'nets:Net', network: {args: {width: 8}}, stopping: {max_steps: 200}, training: {learning_rate: 0.02}"
    )
    _, metrics = run_study(make_passenger_table(400), experiment=f"framework: {framework}, {settings}")
    assert metrics["test"]["accuracy"] > 0.8
    plans = [Path("plans/train/e.json").read_text()]
    for name in ("other", "nets"):
        Path(f"custom/{name}.py").write_text(NETWORKS[framework] + "EDITED = True\n")
        check.run(PATHS)
        plans.append(Path("plans/train/e.json").read_text())
    assert plans[0] == plans[1] != plans[2]
    with pytest.raises(StopwellError, match="as this model was trained with"):
        Model("models/e", code="custom")


def test_transformer_is_fitted_on_training_rows_and_stored():
    Path("custom/steps.py").write_text(
        "class CenterFare:\n"
        "    def fit(self, table, labels):\n"
        "        self.row_count = len(table)\n"
        "        self.median = float(table['Fare'].median())\n"
        "    def transform(self, table):\n"
        "        return table[['Deck']].assign(CenterFare=table['Fare'] - self.median)\n"
    )
    _, metrics = run_study(make_passenger_table(400), experiment=f"{TREES}, transformer: 'steps:CenterFare'")
    features = Model("models/e").features
    assert features.preprocessor.transformer.row_count == count_rows("train")
    assert list(features.preprocessor.columns) == ["Deck", "CenterFare"]
    assert metrics["test"]["accuracy"] > 0.8


def test_seeds_are_averaged_in_metrics_and_submission():
    table = make_passenger_table(300)
    test = make_passenger_table(50, seed=1)
    losses = []
    probabilities = []
    for seed in (4, 5, 6):
        losses.append(run_study(table, experiment=f"{TREES}, seed: {seed}", test=test)[1]["valid"]["loss"])
        probabilities.append(Model("models/e").probabilities(test))
    submission, metrics = run_study(table, experiment=f"{TREES}, seed: 4, seeds: 3", test=test)
    assert metrics["valid"]["loss"] == pytest.approx(np.mean(losses), abs=2e-6)
    assert metrics["spread"]["valid"]["loss"] == pytest.approx(np.std(losses, ddof=1), abs=2e-6)
    assert Model("models/e").probabilities(test) == pytest.approx(np.mean(probabilities, axis=0))
    assert submission["Kept"].tolist() == (np.mean(probabilities, axis=0)[:, 1] > 0.5).astype(str).tolist()
