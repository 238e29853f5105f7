"""A submission has the requested form and the labels' type, and it scores what the metrics report."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics
from sklearn.datasets import load_digits, load_iris

from helpers import generate_params, make_passenger_table, parse_dataset_settings, run_experiment
from stopwell import Model
from stopwell.data.loader import load_dataset
from stopwell.data.settings import Dataset
from stopwell.records.run import Record
from stopwell.tasks.positive import infer_positive_class

pytestmark = pytest.mark.usefixtures("study_directory")


@pytest.mark.parametrize(
    ("column", "target", "positive", "other"),
    [
        ("is_fraud", "is_fraud", "fraud", "legit"),
        ("isFraud", "y", "fraudulent", "genuine"),
        ("p_legit", "is_fraud", "legit", "fraud"),
        ("not_spam", "kind", "ham", "spam"),
        ("churn", "churn", "churn", "no churn"),
        ("target", "target", "1", "0"),
        ("target", "target", "1", "-1"),
        ("no_show", "no_show", "Yes", "No"),
        ("day_0", "day_0", "1", "0"),
        ("prob_0", "y", "0", "1"),
        ("not_fraud", "fraud", "False", "True"),
        ("result", "result", "positive", "negative"),
        ("y", "y", "smoker", "non-smoker"),
    ],
)
def test_column_name_implies_the_positive_class(column, target, positive, other):
    assert infer_positive_class([positive, other], column, target) == positive
    assert infer_positive_class([other, positive], column, target) == positive


@pytest.mark.parametrize("classes", [["cat", "dog"], ["1", "2"], ["normal", "unusual"], ["B", "M"]])
def test_neutral_names_imply_no_positive_class(classes):
    assert infer_positive_class(classes, "target", "target") is None


def make_fraud_table(row_count, seed, names=("fraud", "legit")):
    table = make_passenger_table(row_count, seed).drop(columns="Kept")
    is_fraud = table["Fare"] + np.random.default_rng(seed).normal(0, 12, row_count) > 85
    return table.assign(is_fraud=np.where(is_fraud, *names))


@pytest.mark.slow
def test_probability_and_metrics_refer_to_the_positive_class(study_directory):
    train = make_fraud_table(900, 0)
    test = make_fraud_table(300, 1)
    params = generate_params(study_directory, train, test=test, sample=test[["Ticket"]].assign(is_fraud=0.5))
    submission, metrics = run_experiment(params)
    actual = test["is_fraud"] == "fraud"
    predicted = Model("models/e").predict(test) == "fraud"
    assert parse_dataset_settings(params)["positive"] == "fraud"
    expected = {
        name: getattr(sklearn_metrics, f"{name}_score")(actual, predicted) for name in ("precision", "recall", "f1")
    }
    expected |= {"auc": sklearn_metrics.roc_auc_score(actual, submission["is_fraud"])}
    expected |= {"loss": sklearn_metrics.log_loss(actual, submission["is_fraud"])}
    assert {name: metrics["test"][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert expected["auc"] > 0.85
    assert "those of the class fraud" in Path("report.html").read_text()


def test_ambiguous_positive_class_must_be_set(study_directory):
    train = make_fraud_table(200, 0, "AB")
    test = make_fraud_table(50, 1, "AB")
    files = {"test": test, "sample": test[["Ticket"]].assign(is_fraud=0.5)}
    with pytest.raises(SystemExit, match=r"'A' or of 'B'.*--positive"):
        generate_params(study_directory, train, **files)
    params = generate_params(study_directory, train, "--positive", "a", **files)
    assert parse_dataset_settings(params)["positive"] == "A"
    with pytest.raises(SystemExit, match="unknown class 'C'"):
        generate_params(study_directory, train, "--positive", "C", **files)


@pytest.mark.slow
def test_submission_keeps_full_precision(study_directory):
    train, test = (
        make_passenger_table(300, seed).assign(Kept=lambda rows: 1.7e12 + 40 * rows["Fare"]) for seed in (0, 1)
    )
    submission, metrics = run_experiment(generate_params(study_directory, train, "--target", "Kept", test=test))
    assert sklearn_metrics.root_mean_squared_error(test["Kept"], submission["Kept"]) == pytest.approx(
        metrics["test"]["rmse"]
    )
    assert metrics["test"]["rmse"] < 100


@pytest.mark.parametrize(
    ("labels", "extension"),
    [([0, 1], "csv"), ([True, False], "csv"), ([0.5, 1.5], "csv"), (["a", "b"], "csv")]
    + [(labels, "parquet") for labels in ([-1, 2**60 + 1], [True, False], ["0", "1"])],
)
@pytest.mark.slow
def test_predictions_have_the_type_of_the_labels(labels, extension):
    table = make_passenger_table(200).assign(Kept=lambda rows: np.where(rows["Fare"] > 50, *labels))
    getattr(table, f"to_{extension}")(f"raw/t.{extension}", index=False)
    run_experiment(f"datasets: {{d: {{train: raw/t.{extension}, target: Kept}}}}")
    predicted = Model("models/e").predict(table)
    assert {type(label) for label in predicted.tolist()} == {type(labels[0])}
    assert (predicted == table["Kept"]).mean() > 0.95


RANDOM = np.random.default_rng(0)
FEATURES = pd.DataFrame(RANDOM.normal(size=(600, 3)), columns=list("abc"))
LATENT = FEATURES["a"] + FEATURES["b"] / 2 + RANDOM.normal(0, 0.5, 600)
CLUSTERS = RANDOM.choice(6, 600, p=[0.3, 0.05, 0.25, 0.1, 0.2, 0.1])


@pytest.mark.parametrize(
    ("inputs", "name", "labels", "task"),
    [
        (FEATURES, "y", RANDOM.poisson(np.exp(1 + FEATURES["a"] / 2)), "regression"),
        (FEATURES, "y", RANDOM.poisson(0.6, 600), "regression"),
        (FEATURES, "y", pd.qcut(LATENT, 5, labels=False) + 1, "regression"),
        (FEATURES, "y", pd.qcut(LATENT, 30, labels=False), "regression"),
        (FEATURES, "stars", RANDOM.integers(1, 4, 600), "regression"),
        (FEATURES, "class", pd.qcut(LATENT, 5, labels=False), "classification"),
        (FEATURES + 3 * RANDOM.normal(size=(6, 3))[CLUSTERS], "y", CLUSTERS, "classification"),
        (load_iris(as_frame=True).data, "y", load_iris().target, "classification"),
        (pd.DataFrame(load_digits().data).add_prefix("v"), "y", load_digits().target, "classification"),
    ],
)
def test_ordered_integers_are_not_classes(inputs, name, labels, task):
    inputs.assign(**{name: labels}).to_csv("t.csv", index=False)
    assert load_dataset(Dataset(train="t.csv", target=name)).parts["train"].schema.task == task


@pytest.mark.slow
def test_user_metric_can_score_decoded_labels(study_directory):
    Path("custom/costs.py").write_text(
        "def cost(actual, predicted):\n    return ((actual != predicted) * (1 + 9 * (actual == 'fraud'))).mean()\n"
    )
    test = make_fraud_table(300, 1)
    params = generate_params(study_directory, make_fraud_table(900, 0), "--target", "is_fraud", test=test)
    metric_settings = "metric: 'costs:cost'\n    metric_mode: min\n    metric_reads: labels"
    submission, metrics = run_experiment(params.replace("metric: f1", metric_settings))
    actual = test["is_fraud"]
    predicted = submission["is_fraud"]
    assert metrics["test"]["cost"] == pytest.approx(
        ((actual != predicted) * (1 + 9 * (actual == "fraud"))).mean(), abs=1e-6
    )
    assert (predicted == "fraud").sum() > 1.3 * (actual == "fraud").sum()  # since a miss costs ten false alarms


@pytest.mark.parametrize("template", ["{},{}", "{} {}", "{}|{}", "[{}, {}]"])
def test_list_of_numbers_is_multilabel_unless_it_parses_as_one(study_directory, template):
    pairs = np.random.default_rng(0).choice([3, 8, 20], (200, 2))
    labels = [template.format(first, second) if first != second else first for first, second in pairs]
    table = make_passenger_table(200).assign(Kept=labels)
    options = ["--target", "Kept"]
    if template == "{},{}":
        with pytest.raises(SystemExit, match=r"Kept could be 'regression' .* or 'multilabel' .*--task"):
            generate_params(study_directory, table, *options)
        options += ["--task", "multi-label"]
    assert "any of 3 labels (20, 3, 8)" in generate_params(study_directory, table, *options)


def test_two_word_classes_are_not_multilabel(study_directory):
    table = make_passenger_table(200).assign(Kept=np.resize(["good", "very good", "bad", "very bad", "not bad"], 200))
    params = generate_params(study_directory, table, "--target", "Kept")
    assert parse_dataset_settings(params)["task"] == "classification"


@pytest.mark.slow
def test_default_augmentation_is_dropped_if_it_hurts_validation():
    labels = np.arange(300) % 6
    # With this seed the augmented run errs on validation. Without such errors, no run is compared with it.
    images = np.random.default_rng(1).integers(40, size=(300, 16, 16), dtype=np.uint8)
    images[np.arange(300), :, 5 + labels] = 255
    np.savez("raw/bars.npz", x=images, y=labels)
    cnn = "framework: torch, model: cnn, network: {stem: 8, blocks: [[8]]}, stopping: {max_steps: 150}"
    params = "datasets: {d: {train: raw/bars.npz, valid: 0.25}}"
    assert run_experiment(params, cnn)[1]["test"]["accuracy"] >= 0.98
    assert not Record.load(Path("models/e")).settings["augment"]["shift"]
    assert run_experiment(params, f"{cnn}, augment: {{shift: 0.2}}")[1]["test"]["accuracy"] < 0.9


@pytest.mark.slow
def test_training_stops_while_the_loss_approaches_zero(study_directory):
    labels = np.arange(300) % 30
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(30, 40))[labels] + random.normal(0, 0.3, (300, 40))).add_prefix("m")
    metrics = run_experiment(generate_params(study_directory, table.assign(kind=labels), "--target", "kind"))[1]
    assert metrics["test"]["accuracy"] > 0.95
    assert metrics["stopped_epoch"] < 800
