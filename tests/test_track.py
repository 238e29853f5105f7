"""`stopwell.track` in a user's own repository."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score, root_mean_squared_error

from helpers import (
    COMMAND_TIMEOUT_SECONDS,
    MARKUP_TEXT,
    count_rows,
    find_free_port,
    make_passenger_table,
    run_cli,
    wait_until,
)
from stopwell import StopwellError, track
from stopwell.evaluation.user_predictions import read_user_predictions
from stopwell.scaffold.project_files import WORKFLOW

RANDOM = np.random.default_rng(0)
IDS = np.array([f"row {index}" for index in range(600)])
LABELS = RANDOM.integers(3, size=600)


def make_logits(margin, seed=0):
    return margin * np.eye(3)[LABELS] + np.random.default_rng(seed).normal(size=(600, 3))


def track_classifier(margin=3.0, seed=0, rows=slice(None), name="net", **options):
    with track(name, {"margin": margin}, seed, **options) as run:
        for step in range(5):
            run.log(step, valid_loss=1 / (step + 1))
        run.score("valid", ids=IDS[rows], labels=LABELS[rows], logits=make_logits(margin, seed)[rows])


def read_diff_entry(*options):
    (entry,) = json.loads(run_cli("diff", "--json", *options))["experiments"]
    return entry


def test_rows_pair_by_id_in_any_order_and_in_any_subset(repository):
    track_classifier()
    repository.commit()
    track_classifier(rows=RANDOM.permutation(600))
    assert repository.run("git", "status", "--porcelain") == ""
    track_classifier(1.0, rows=RANDOM.permutation(600)[:400], metric="macro F1")
    entry = read_diff_entry()
    assert entry["verdict"] == "worse"
    assert entry["paired_rows"] == pytest.approx(400, abs=40)
    assert entry["metric"] == "f1"


def test_renamed_run_is_compared_with_the_one_that_it_replaces(repository):
    track_classifier()
    track_classifier(1.0, name="baseline")
    repository.commit()
    shutil.rmtree("results")
    track_classifier(1.0, name="linear")
    track_classifier(2.0, name="resnet")
    entries = json.loads(run_cli("diff", "--json"))["experiments"]
    verdicts = {(entry["earlier"], entry["experiment"]): entry["verdict"] for entry in entries}
    assert verdicts == {("net", "resnet"): "worse", ("baseline", "linear"): "unchanged"}


def test_fixed_and_broken_rows_agree_with_the_mean_over_seeds(repository):
    track_classifier(1.5)
    repository.commit()
    track_classifier(1.5, seed=1)
    entry = read_diff_entry()
    moves = entry["moves"]
    assert moves["fixed"] - moves["broken"] == pytest.approx(600 * entry["difference"], abs=1)
    assert moves["broken"] > 20


def test_script_sets_the_tolerance_and_accept_overrides_an_inconclusive_verdict(repository):
    def score_run(wrong_count, **options):
        with track("net", **options) as run:
            run.score("valid", ids=IDS, labels=LABELS, predictions=(LABELS + (np.arange(600) < wrong_count)) % 3)

    score_run(60)
    repository.commit()
    score_run(63)
    assert read_diff_entry("--check")["verdict"] == "within noise"
    score_run(63, tolerance=0.005)
    with pytest.raises(SystemExit, match="net is inconclusive"):
        run_cli("diff", "--check")
    assert "To settle it" in run_cli("diff", "--check", "--accept")
    with pytest.raises(StopwellError, match="tolerance must be a fraction"):
        score_run(60, tolerance=10)


def test_rows_without_ids_are_unpaired_and_replaced_seeds_are_named(repository, capsys):
    def score_run(margin, seed):
        with track("net", {"margin": margin}, seed) as run:
            run.score("valid", labels=LABELS, logits=make_logits(margin, seed))

    score_run(3, seed=0)
    score_run(3, seed=1)
    repository.commit()
    score_run(1, seed=2)
    assert "other params, so it replaces the results of 2 other seeds" in capsys.readouterr().out
    entry = read_diff_entry()
    assert entry["verdict"] == "worse"
    assert entry["paired_rows"] == 0


@pytest.mark.parametrize(
    ("low", "high", "noise", "expected"),
    [(50_000, 900_000, 2000, "rmse"), (50_000, 900_000, 300_000, "rmse"), (18, 90, 4, None), (0, 30, 1, None)],
)
def test_rounded_numbers_are_never_scored_as_classes(low, high, noise, expected):
    random = np.random.default_rng(0)
    labels = random.integers(low, high, 2000)
    predictions = (labels + random.normal(0, noise, 2000)).round()
    if expected:
        assert expected in read_user_predictions(None, None, labels, predictions=predictions).values
    else:
        with pytest.raises(StopwellError, match="could be classes or rounded numbers"):
            read_user_predictions(None, None, labels, predictions=predictions)


@pytest.mark.parametrize(("class_count", "accuracy"), [(10, 0.1), (77, 0.9), (1000, 0.3)])
def test_class_indices_are_scored_as_classes(class_count, accuracy):
    random = np.random.default_rng(0)
    labels, random_labels = random.integers(class_count, size=(2, 1500))
    predictions = np.where(random.random(1500) < accuracy, labels, random_labels)
    values = read_user_predictions(None, None, labels, predictions=predictions).values
    assert values["accuracy"] == pytest.approx(np.mean(labels == predictions), abs=1e-5)


@pytest.mark.parametrize("first_label", [0, 1])
def test_labels_without_the_outer_classes_are_inferred_or_refused(first_label):
    labels = np.arange(200) % 4 + 1
    assert read_user_predictions(None, None, labels, logits=np.eye(5)[labels - first_label]).values["accuracy"] == 1
    with pytest.raises(StopwellError, match="from 0 or from 1"):
        read_user_predictions(None, None, labels, logits=RANDOM.normal(size=(200, 5)))


def test_seeds_pool_until_the_params_or_the_rows_change(repository):
    for seed in (1, 0, 1):
        track_classifier(seed=seed)
        shutil.rmtree(".stopwell")
    metrics = repository.read_json("results/net/metrics.json")
    accuracies = [(make_logits(3, seed).argmax(1) == LABELS).mean() for seed in (0, 1)]
    assert metrics["seeds"] == 2
    assert metrics["valid"]["accuracy"] == pytest.approx(np.mean(accuracies), abs=1e-6)
    assert pd.read_csv("results/net/curves.csv")["seed"].tolist() == [0] * 5 + [1] * 5
    for change in ({"margin": 2.0}, {"margin": 2.0, "seed": 1, "rows": slice(300)}):
        track_classifier(**{"seed": 2} | change)
        assert "seeds" not in repository.read_json("results/net/metrics.json")


def test_losses_alone_give_a_verdict_and_a_run_without_rows_must_be_accepted(repository):
    def track_language_model(mean_loss):
        with track("net", metric="perplexity") as run:
            run.log(1, val_loss=mean_loss)
            if mean_loss:
                return run.score("valid", ids=IDS, losses=mean_loss + RANDOM.normal(size=600))

    assert track_language_model(2)["perplexity"] == pytest.approx(np.e**2, rel=0.1)
    repository.commit()
    track_language_model(1.5)
    assert read_diff_entry("--check")["verdict"] == "better"
    track_language_model(0)
    with pytest.raises(SystemExit, match="not comparable"):
        run_cli("diff", "--check")
    assert "run.score" in run_cli("diff", "--check", "--accept")


@given(st.integers(0, 999), st.sampled_from([[0, 1], [False, True], ["no", "yes"], [3, 7], [0.0, 1.0]]))
def test_each_output_form_matches_scikit_learn(seed, names):
    random = np.random.default_rng(seed)
    probabilities = random.random(50)
    class_indices = np.append([0, 1], random.integers(2, size=48))
    labels = np.array(names)[class_indices]
    predictions = np.array(names)[(probabilities > 0.5).astype(int)]
    expected = {
        "accuracy": accuracy_score(labels, predictions),
        "f1": f1_score(labels, predictions, average="binary" if names[1] == 1 else "macro"),
    }
    logits = np.log([1 - probabilities, probabilities]).T
    for output in ({"probabilities": probabilities}, {"logits": logits}, {"predictions": predictions}):
        scores = read_user_predictions(None, range(50), pd.Series(labels), **output).values
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
        if "predictions" in output:
            assert "auc" not in scores
        else:
            assert scores["auc"] == pytest.approx(roc_auc_score(class_indices, probabilities), abs=1e-5)
    scores = read_user_predictions(None, None, class_indices, predictions=probabilities).values
    assert scores["rmse"] == pytest.approx(root_mean_squared_error(class_indices, probabilities), abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.log(0, loss="low"), "one number"),
        (lambda run: run.log(0.5, loss=1), "integer step"),
        (lambda run: run.log(0, loss=np.ones(2)), "one number"),
        (lambda run: run.score("train", losses=[1, 2]), "unknown split"),
        (lambda run: run.score("valid", ids=[1, 1.0], losses=[1, 2]), "names two rows"),
        (lambda run: run.score("valid", ids=[1, 2, 3], losses=[1, 2]), "each of 2 rows"),
        (lambda run: run.score("valid", losses=[1, np.nan]), "row 2"),
        (lambda run: run.score("valid", logits=make_logits(1)), "need their labels"),
        (lambda run: run.score("valid", labels=LABELS, probabilities=make_logits(1)), "Are they logits"),
        (lambda run: run.score("valid", labels=LABELS.clip(0, 1) + 5, logits=make_logits(1)), "classes="),
        (lambda run: run.score("valid", labels=LABELS), "exactly one"),
        (lambda run: run.keep("absent"), "does not exist"),
        (lambda run: run.keep("."), "holds the run itself"),
    ],
)
def test_invalid_call_is_refused_and_leaves_the_previous_results(repository, call, message):
    track_classifier()
    previous_results = repository.read_files("results/net/*")
    with pytest.raises(StopwellError, match=message), track("net") as run:
        call(run)
    assert repository.read_files("results/net/*") == previous_results


@pytest.mark.parametrize(("name", "message"), [("other", "no tracked script wrote"), ("../up", "cannot name")])
def test_name_cannot_point_at_other_files(repository, name, message):
    Path("results/other").mkdir(parents=True)
    Path("results/other/metrics.json").write_text("{}")
    with pytest.raises(StopwellError, match=message):
        track_classifier(name=name)


def test_params_and_names_are_redacted_and_escaped(repository):
    params = argparse.Namespace(seed=3, api_key="hunter22", rate=np.float32(0.5), dtype=int, note=MARKUP_TEXT)
    with track("net", params) as run:
        run.log(0, **{"=cmd()": 1})
    script = repository.read_json("results/net/script.json")
    assert script["params"] == {"api_key": "***", "rate": 0.5, "dtype": "int", "note": MARKUP_TEXT}
    assert list(script["seeds"]) == ["3"]
    assert "'=cmd()" in Path("results/net/curves.csv").read_text()
    assert "Report: report.html" in run_cli("report")
    assert "<img src=x" not in Path("report.html").read_text()


def test_diff_and_report_redact_a_secret_in_results_of_an_earlier_release(repository):
    def score_run(loss):
        with track("net", {"wandb_key": "x-1"}) as run:
            run.score("valid", losses=[1.0, loss])

    score_run(2.0)
    repository.edit("results/net/script.json", "***", "made-up-secret")
    run_cli("report")
    assert "made-up-secret" not in Path("report.html").read_text()
    repository.commit()
    score_run(3.0)
    assert "made-up-secret" not in run_cli("diff") + run_cli("diff", "--json") + run_cli("diff", "--md")


def test_edited_notebook_cell_counts_as_other_code(repository):
    cell = "for seed in seeds:\n    with track('net', seed=seed) as run: run.score('valid', losses=[1.0, 2.0 + seed])"
    for cells, seeds, seed_count in ((["width = 1"], [0, 1], 2), (["width = 1", "width = 2"], [2], 1)):
        exec(cell, {"In": [*cells, cell], "get_ipython": None, "track": track, "seeds": seeds})
        assert len(repository.read_json("results/net/script.json")["seeds"]) == seed_count


SCRIPT = """
import os, pathlib, sys, time, torch, stopwell
model = torch.nn.Linear(1, 1)
with stopwell.track("net", {"layers": {"width": 3}}) as run, stopwell.TorchStopping(model) as stopper:
    if sys.argv[1] == "beside":
        import mlflow
        mlflow.log_metric("user_metric", 1)
    for step, loss in enumerate([3.0, 1.0, 2.0]):
        stopper.check(val_loss=loss, valid_loss=loss)
        run.log(step, mine=10 * loss)
        time.sleep(0.05)
    for step in range(3000):
        run.log(step, long=step)
    pathlib.Path("notes.txt").write_text("kept")
    run.keep("notes.txt")
    if sys.argv[1] == "crash":
        raise RuntimeError("out of memory")
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), 9)
    run.score("valid", losses=[0.5, 1.5])
"""


@pytest.mark.slow
@pytest.mark.extended
def test_mlflow_shows_finished_killed_and_crashed_runs(repository):
    Path("train.py").write_text(SCRIPT)
    repository.run(sys.executable, "train.py", "beside", STOPWELL_TRACKING="on")
    repository.commit()
    subprocess.run(
        [sys.executable, "train.py", "kill"],
        env=os.environ | {"STOPWELL_TRACKING": "on"},
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    wait_until(lambda: [run.info.status for run in repository.find_runs("net")] == ["FAILED", "FINISHED"])
    variables = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{find_free_port()}", "STOPWELL_TRACKING": "on"}
    assert "stopwell sync" in repository.run(sys.executable, "train.py", "crash", fails=True, **variables)
    assert "1 needed mending" in repository.run("stopwell", "sync")
    assert repository.run("git", "status", "--porcelain") == ""

    client = repository.create_client()
    crashed, killed, finished = repository.find_runs("net")
    assert "out of memory" in crashed.data.tags["stopwell.cause"]
    assert crashed.info.status == "FAILED"
    for run in (crashed, killed, finished):
        assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "curve/long")) == [
            *range(3000)
        ]
        assert "notes.txt" in [file.path for file in client.list_artifacts(run.info.run_id)]
    metrics = {key: finished.data.metrics[key] for key in ("valid_loss", "mine", "best_epoch", "stopped_epoch", "rank")}
    assert metrics == {"valid_loss": 1, "mine": 10, "best_epoch": 2, "stopped_epoch": 3, "rank": 1}
    assert (finished.data.params["layers.width"], finished.data.tags["current"]) == ("3", "true")
    assert [run.data.metrics for run in client.search_runs(["0"])] == [{"user_metric": 1}]


@pytest.mark.slow
def test_init_in_a_project_uses_its_tracked_data_without_a_copy(repository):
    make_passenger_table(200).to_csv("rows.csv", index=False)
    Path("params.yaml").write_text("experiments: {mine: {rate: 1}}\n")
    Path("dvc.yaml").write_text("stages: {}\n")
    repository.run("sh", "-ec", "dvc init -q && dvc add -q rows.csv")
    yaml_files = repository.read_files("*.yaml")
    assert str(WORKFLOW) in run_cli("init", ".")
    assert 'working-directory: ".github/stopwell"' in WORKFLOW.read_text()
    run_cli("init", ".", "--train", "rows.csv", "--target", "Kept", "--name", "d")
    assert repository.read_files("*.yaml") == yaml_files
    assert list(Path("study").rglob("*.csv")) == []
    for row_count in (200, 150):
        make_passenger_table(row_count).to_csv("rows.csv", index=False)
        repository.run("dvc", "repro", "split@d", cwd="study")
        assert count_rows("train", "valid", "test", study=Path("study")) == row_count


@pytest.mark.slow
def test_script_that_exits_in_another_directory_writes_to_its_repository(repository, tmp_path_factory):
    Path("train.py").write_text(
        "import stopwell\nwith stopwell.track('net') as run:\n    run.log(0, loss=1)\n    exit()\n1 / 0"
    )
    repository.run(sys.executable, Path("train.py").resolve(), cwd=tmp_path_factory.mktemp("elsewhere"))
    assert list(repository.read_json("results/net/script.json")["files"]) == ["train.py"]
