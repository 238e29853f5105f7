"""What reruns when, on a tiny study. The `study` fixture restores it after each test."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from helpers import Project, RepositoryCopy
from stopwell.data.rows import Rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tiny study")]

PARAMS = """\
datasets:
  digits: {source: digits, rows: 400}
experiments:
  first:
    dataset: digits
    framework: torch
    model: mlp
    seed: 1
    network: {hidden: [16], dropout: 0.1}
    callbacks: [{use: "callbacks:StopAtAccuracy", args: {accuracy: 0.8}}]
  second:
    dataset: digits
    framework: tensorflow
    model: cnn
    network: {stem: 8, blocks: [], hidden: [16], dropout: 0.1}
    augment: {shift: 0.05}
    stopping: {max_steps: 80}
"""
OUTPUTS = ("models/*/*", "results/*/*", "submissions/*", "submission.csv", "report.md", "dvc.lock")
NEW_STATEMENT = "\nEDITED = True\n"


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    clone = RepositoryCopy(tmp_path_factory.mktemp("tiny"), PARAMS)
    clone.repro()
    clone.commit()
    ignored_names = ("submission.csv", "report.md", "report.html")
    clone.ignored_files = {name: (clone.path / name).read_bytes() for name in ignored_names}
    return clone


@pytest.fixture
def study(trained_study):
    yield trained_study
    trained_study.run("git", "checkout", "-q", ".")
    trained_study.run("dvc", "checkout", "--force")
    for name, content in trained_study.ignored_files.items():
        (trained_study.path / name).write_bytes(content)


def list_outdated_trainings(study):
    study.repro("check")
    return {stage for stage in json.loads(study.run("dvc", "status", "--json")) if stage.startswith("train@")}


def test_best_validation_score_is_submitted(study):
    best = max(
        ["first", "second"], key=lambda name: study.read_json(f"results/{name}/metrics.json")["valid"]["accuracy"]
    )
    assert study.ignored_files["submission.csv"] == (study.path / f"submissions/{best}.csv").read_bytes()
    assert study.read_json("results/first/metrics.json")["stop_reason"] == "callback"


def test_fresh_clone_regenerates_report_and_submission(study, tmp_path):
    study.run("git", "clone", "-q", ".", str(tmp_path))
    shutil.copytree(study.path / ".dvc/cache", tmp_path / ".dvc/cache")
    study.run("dvc", "checkout", cwd=tmp_path)
    assert study.repro(cwd=tmp_path) == {"report"}
    assert "test_accuracy" in Project(tmp_path).find_runs("second")[0].data.metrics
    assert "ranked by validation" in study.output
    assert (tmp_path / "submission.csv").read_bytes() == study.ignored_files["submission.csv"]


def test_params_edit_retrains_one_experiment_and_revert_restores_it(study):
    before = study.read_files(*OUTPUTS)
    run_count = len(study.find_runs("first"))
    study.edit("params.yaml", "seed: 1", "seed: 2")
    assert study.repro() == {"check", "train@first", "evaluate@first", "submit@first", "report"}
    assert study.read_files(*OUTPUTS) != before
    study.edit("params.yaml", "seed: 2", "seed: 1")
    assert "train@first" not in study.repro()
    assert study.read_files(*OUTPUTS) == before
    assert len(study.find_runs("first")) == run_count + 1


@pytest.mark.extended
def test_forced_rerun_is_byte_identical(study):
    before = study.read_files(*OUTPUTS)
    run_count = len(study.find_runs("second"))
    assert {"train@first", "train@second"} <= study.repro("--force")
    assert study.read_files(*OUTPUTS) == before
    assert len(study.find_runs("second")) == run_count


@pytest.mark.extended
def test_code_edit_retrains_only_the_experiments_that_run_it(study):
    study.edit("src/stopwell/reporting/leaderboard.py", "}, ranked by", "}, sorted by")
    for name in ("tracking/runs.py", "training/progress.py", "models/backends/lightgbm.py", "models/rnn.py"):
        study.append_text(f"src/stopwell/{name}", NEW_STATEMENT)
    study.append_text("src/stopwell/training/loop.py", '\n"""A docstring."""  # and a comment\n')
    study.edit("custom/callbacks.py", "class Stop", "# A comment\nclass Stop")
    assert study.repro() == {"check", "report"}
    assert "sorted by" in study.output

    study.append_text("src/stopwell/models/backends/tensorflow.py", NEW_STATEMENT)
    assert list_outdated_trainings(study) == {"train@second"}

    study.append_text("src/stopwell/stopping/plateau.py", NEW_STATEMENT)
    output = study.run("stopwell", "diff", "--check", fails=True)
    assert "the code or the libraries of its train stage changed" in output
    assert list_outdated_trainings(study) == {"train@first", "train@second"}


def test_callback_edit_retrains_only_the_experiments_that_use_it(study):
    study.edit("custom/callbacks.py", "> self.accuracy", "> 0")
    assert study.repro("check") == {"check"}
    outdated = json.loads(study.run("dvc", "status", "--json"))
    assert "train@first" in outdated
    assert "train@second" not in outdated


def test_shuffled_test_labels_change_no_weight(study):
    before = study.read_files("models/first/*")
    path = study.path / "data/digits/test.arrow"
    rows = Rows.load(path)
    replace(rows, labels=np.random.default_rng(0).permutation(rows.labels)).save(path)
    assert study.repro("--force", "--single-item", "train@first") == {"train@first"}
    assert study.read_files("models/first/*") == before


def test_invalid_param_fails_before_training(study):
    study.edit("params.yaml", "max_steps", "max_stepps")
    output = study.run("dvc", "repro", fails=True)
    assert "params.yaml:17: experiments.second.stopping.max_stepps: unknown key" in output
    assert "Traceback" not in output
    assert output.count("Running stage") == 1


@pytest.mark.extended
def test_queued_experiment_runs_queued_code_and_logs_to_project_store(study):
    study.edit("src/stopwell/stopping/monitor.py", 'f"Stopped at ', 'f"Queued until ')
    study.run("dvc", "exp", "run", "--queue", "-n", "trial", "-S", "experiments.first.seed=7", "submit@first")
    study.edit("src/stopwell/stopping/monitor.py", "Queued until ", "Edited later ")
    study.run("dvc", "exp", "run", "--run-all")
    assert "results/first/metrics.json" in json.loads(study.run("dvc", "metrics", "diff", "--json", "HEAD", "trial"))
    run = study.find_runs("first")[0]
    assert (run.data.params["seed"], run.data.tags["dvc_experiment"]) == ("7", "trial")
    assert run.data.tags["mlflow.note.content"].startswith("Queued until epoch")
    assert study.create_client().list_artifacts(run.info.run_id, "evaluation")


def test_failed_training_is_logged_with_its_cause(study):
    study.edit("params.yaml", "seed: 1", "training: {optimizer: sgd, learning_rate: 1.0e+38}")
    assert "Try a lower learning rate" in study.run("dvc", "repro", "train@first", fails=True)
    run = study.find_runs("first")[0]
    assert run.info.status == "FAILED"
    assert "diverged" in run.data.tags["mlflow.note.content"]
