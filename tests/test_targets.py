"""Several numbers, several labels, ordered classes and counts, each against scikit-learn and through every command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from helpers import generate_params, make_passenger_table, parse_dataset_settings, run_cli, run_experiment, run_stages
from stopwell import Model, StopwellError
from stopwell.comparison.verdicts import ComparisonOptions, compare_results
from stopwell.core.files import read_json
from stopwell.records.pairing import Pairing
from stopwell.records.schema import Schema
from stopwell.tasks import create_task

GRADES = ["low", "middling", "high"]
BOOSTING = "model: boosting, training: {learning_rate: 0.2}, stopping: {max_steps: 50}"


def make_table(row_count=400, seed=0):
    rows = make_passenger_table(row_count, seed)
    random = np.random.default_rng(seed)
    flags = pd.DataFrame({"dear": rows["Fare"] > 60, "aloft": rows["Deck"] == "upper", "single": rows["Alone"]})
    return rows.drop(columns="Kept").assign(
        **flags.astype(int),
        Tags=flags.apply(lambda row: " ".join(flags.columns[row]), axis=1),
        Heat=(rows["Fare"] + random.normal(size=row_count)).round(2),
        Cold=(900 * flags["aloft"] + 20 * random.normal(size=row_count)).round(1),
        Grade=pd.cut(rows["Fare"] + 5 * random.normal(size=row_count), [-99, 35, 65, 999], labels=GRADES).astype(str),
        Claims=random.poisson(np.exp(rows["Fare"] / 30 - 2)),
    )


def make_target_table(*targets, **options):
    return make_table(**options)[["Ticket", "Fare", "Deck", "Alone", *targets]]


@pytest.mark.slow
def test_sample_submission_sets_the_targets_and_their_order(study_directory):
    test = make_target_table("Heat", "Cold", row_count=90, seed=1)
    sample = test[["Cold", "Ticket", "Heat"]].assign(Cold=0, Heat=0)[["Ticket", "Cold", "Heat"]]
    params = generate_params(
        study_directory, make_target_table("Heat", "Cold"), test=test.drop(columns=["Heat", "Cold"]), sample=sample
    )
    assert parse_dataset_settings(params)["target"] == ["Cold", "Heat"]
    submission, results = run_experiment(params, BOOSTING)
    assert list(submission) == list(sample)
    assert (submission[["Heat", "Cold"]] - test[["Heat", "Cold"]]).abs().mean().lt([4, 40]).all()
    assert results["valid"]["rmse"] == pytest.approx(
        (results["valid"]["rmse_heat"] + results["valid"]["rmse_cold"]) / 2
    )
    assert Model("models/e").predict(test) == pytest.approx(submission[["Cold", "Heat"]].to_numpy())


@pytest.mark.parametrize("separator", [" ", ", ", ";", "|"])
@pytest.mark.slow
def test_label_lists_and_flag_columns_give_the_same_predictions(study_directory, separator):
    train = make_target_table("Tags").assign(Tags=lambda rows: rows["Tags"].str.replace(" ", separator))
    train.loc[::7, "Tags"] = train["Tags"].str.upper()
    params = generate_params(study_directory, train, "--target", "Tags")
    list_submission, results = run_experiment(params, BOOSTING)
    assert parse_dataset_settings(params)["task"] == "multilabel"
    assert results["test"]["f1"] == pytest.approx(1, abs=0.02)
    assert len(read_json(Path("models/e/record.json"))["offsets"]) == 3
    flags = ["aloft", "dear", "single"]
    flag_submission, _ = run_experiment(
        generate_params(study_directory, make_target_table(*flags), *(f"--target={name}" for name in flags)), BOOSTING
    )
    assert (
        list_submission["Tags"].str.get_dummies(separator.strip() or " ").to_dict() == flag_submission[flags].to_dict()
    )


@pytest.mark.slow
def test_fractions_in_the_sample_request_label_probabilities(study_directory):
    test = make_target_table("dear", row_count=50, seed=1)
    sample = test[["Ticket"]].assign(single=0.5, dear=0.5, aloft=0.5)
    params = generate_params(
        study_directory, make_target_table("Tags"), "--target", "Tags", test=test.drop(columns="dear"), sample=sample
    )
    assert metrics.roc_auc_score(test["dear"], run_experiment(params, BOOSTING)[0]["dear"]) > 0.98


@pytest.mark.slow
def test_ordinal_words_need_an_order_and_are_scored_by_kappa(study_directory):
    with pytest.raises(SystemExit, match="--order: name the classes high, low, middling from the lowest"):
        generate_params(study_directory, make_target_table("Grade"), "--target", "Grade", "--metric", "kappa")
    test = make_target_table("Grade", row_count=150, seed=1)
    submission, results = run_experiment(
        generate_params(
            study_directory, make_target_table("Grade"), "--target", "Grade", "--order", *GRADES, test=test
        ),
        BOOSTING,
    )
    kappa = metrics.cohen_kappa_score(test["Grade"], submission["Grade"], labels=GRADES, weights="quadratic")
    assert results["test"]["qwk"] == pytest.approx(kappa, abs=1e-5)
    assert kappa > 0.85


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("[Fare, Deck]", "Deck holds classes"),
        ("[Fare, Fare]", "each once"),
        ("[Fare, Heat], task: counts", "has one target"),
        ("Cold, task: counts", r"Cold is -[\d.]+ in line"),
        ("Grade, order: [low, high]", "lacks 'middling'"),
        ("Tags, balance: true", "a threshold of its own"),
    ],
)
def test_unsuitable_target_is_refused(study_directory, target, message):
    make_table().to_csv("raw/t.csv", index=False)
    with pytest.raises(StopwellError, match=message):
        run_experiment(f"datasets: {{d: {{train: raw/t.csv, target: {target}}}}}")


COLUMNS_BY_TARGET = {
    "[Heat, Cold]": ["Heat", "Cold"],
    "Tags": ["Tags"],
    "Grade, order: [low, middling, high]": ["Grade"],
    "Claims, metric: poisson": ["Claims"],
    "Claims, metric: tweedie": ["Claims"],
}


@pytest.mark.parametrize("target", COLUMNS_BY_TARGET)
@pytest.mark.slow
def test_task_works_in_both_frameworks_and_every_command(study_directory, target):
    make_target_table(*COLUMNS_BY_TARGET[target]).to_csv("raw/t.csv", index=False)
    network = "model: mlp, network: {hidden: [16]}, training: {learning_rate: 0.03}"
    run_stages(f"""
        datasets: {{d: {{train: raw/t.csv, target: {target}, valid: 0.4}}}}
        experiments:
          good: {{dataset: d, {network}, stopping: {{max_steps: 80}}}}
          keras: {{dataset: d, framework: tensorflow, {network}, stopping: {{max_steps: 80}}}}
          poor: {{dataset: d, model: boosting, stopping: {{max_steps: 1}}, network: {{leaves: 2}}}}""")
    losses = {
        name: read_json(Path(f"results/{name}/metrics.json"))["valid"]["loss"] for name in ("good", "keras", "poor")
    }
    assert max(losses["good"], losses["keras"]) < 0.85 * losses["poor"]
    good, poor = (Pairing.read(Path(f"results/{name}/pairing.json")) for name in ("good", "poor"))
    for metric in (None, "loss"):
        assert compare_results(good, poor, ComparisonOptions(metric=metric)).verdict in ("worse", "inconclusive")
    assert run_cli("predict", "good", "raw/t.csv").partition("\n")[0].split(",")[1:] == COLUMNS_BY_TARGET[target]
    output = run_cli("score", "good", "poor", "raw/t.csv")
    assert "trained or stopped on, left out" in output
    assert "poor is worse" in output or "poor is inconclusive" in output
    assert "Fare" in run_cli("explain", "good")
    assert "Fare = " in run_cli("explain", "good", "--row", "50,upper,True")


def assert_metrics_match(task_name, labels, scores, weights, references, **schema_fields):
    """`references` has a scikit-learn function, its second argument and its options, by metric."""
    task = create_task(Schema(task_name, metric=next(iter(references)), **schema_fields))
    values = task.compute_metrics(scores, labels, None, weights=weights)
    for metric, (function, predictions, options) in references.items():
        assert values[metric] == pytest.approx(function(labels, predictions, sample_weight=weights, **options)), metric


@settings(max_examples=20)
@given(st.integers(0, 999), st.booleans())
def test_metrics_match_scikit_learn(seed, is_weighted):
    random = np.random.default_rng(seed)
    scores = random.normal(size=(60, 3)).round(1)
    counts = random.poisson(2, 60).astype(float)
    flags = (random.random((60, 3)) < 0.4).astype(np.int8)
    weights = random.random(60) if is_weighted else None

    references = {
        "auc": (metrics.roc_auc_score, scores, {}),
        "f1": (metrics.f1_score, scores > 0, {"average": "macro"}),
        "micro_f1": (metrics.f1_score, scores > 0, {"average": "micro"}),
        "accuracy": (metrics.accuracy_score, scores > 0, {}),
    }
    assert_metrics_match("multilabel", flags, scores, weights, references, targets=[*"abc"])

    references = {
        "qwk": (metrics.cohen_kappa_score, scores.argmax(axis=1), {"weights": "quadratic"}),
        "f1": (metrics.f1_score, scores.argmax(axis=1), {"average": "macro"}),
    }
    assert_metrics_match("ordinal", np.arange(60) % 3, scores, weights, references, classes=[*"abc"])

    means = np.exp(scores[:, 0])
    references = {
        "poisson": (metrics.mean_tweedie_deviance, means, {"power": 1}),
        "tweedie": (metrics.mean_tweedie_deviance, means, {"power": 1.5}),
        "r2": (metrics.r2_score, means, {}),
    }
    assert_metrics_match("counts", counts, means[:, None], weights, references)

    references = {
        "rmse": (metrics.root_mean_squared_error, scores, {}),
        "mae": (metrics.mean_absolute_error, scores, {}),
    }
    assert_metrics_match("regressions", flags.astype(float), scores, weights, references, targets=[*"abc"])
