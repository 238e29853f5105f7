"""Real signals, servers and stores: no fault fails a run, and MLflow catches up."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from mlflow import MlflowClient

from helpers import (
    COMMAND_TIMEOUT_SECONDS,
    Project,
    find_free_port,
    init_study,
    make_passenger_table,
    run_cli,
    start_server,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tracking")]

PARAMS = """\
datasets:
  d: {train: raw/study/train.csv, target: Kept}
experiments:
  trees: {dataset: d, framework: lightgbm, model: boosting, seeds: 2}
  net:
    dataset: d
    framework: torch
    model: mlp
    network: {hidden: [8]}
    stopping: {policy: classic, max_epochs: 30}
    callbacks: ["pausing:PauseCallback"]
"""
PAUSE_CALLBACK = '''\
import pathlib, time

class PauseCallback:
    """If the file `pause` exists, waits long enough for a checkpoint, and later until the file is deleted."""

    def on_epoch_begin(self, state):
        if state.epoch == 10 and pathlib.Path("pause").exists():
            time.sleep(2.2)
        while state.epoch == 20 and pathlib.Path("pause").exists():
            pathlib.Path("paused").touch()
            time.sleep(0.05)
'''


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tracking")
    study = init_study(make_passenger_table(200), directory)
    (study.path / "params.yaml").write_text(PARAMS)
    (study.path / "custom/pausing.py").write_text(PAUSE_CALLBACK)
    study.repro()
    study.commit()
    return study


@pytest.fixture
def study(trained, tmp_path):
    """A copy, whose store still points at the original."""
    return Project(shutil.copytree(trained.path, tmp_path / "copy"))


def read_model_files(study):
    return {file.name: file.read_bytes() for file in (study.path / "models/net").iterdir()}


def is_completely_logged(study, client, run):
    curve = study.read_json("models/net/record.json")["members"][0]["curve"]
    logged = client.get_metric_history(run.info.run_id, "curve/valid_loss")
    points = sorted((metric.step, metric.value) for metric in logged)
    return run.info.status == "FINISHED" and points == [(point["step"], point["valid_loss"]) for point in curve]


@contextmanager
def start_paused(study, *command, **variables):
    """Yield the process of `command` once its training has paused at epoch 20."""
    (study.path / "pause").touch()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=study.path, env=os.environ | variables, **options) as process:
        try:
            wait_until((study.path / "paused").exists)
            yield process
        finally:
            for name in ("pause", "paused"):
                (study.path / name).unlink(missing_ok=True)


def test_members_are_child_runs_of_one_run(trained):
    (parent,) = trained.find_runs("trees")
    metrics = trained.read_json("results/trees/metrics.json")
    children = [run.data for seed in (0, 1) for run in trained.find_runs(f"trees seed {seed}")]
    assert [child.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 2
    assert parent.data.metrics["valid_loss"] == pytest.approx(metrics["valid"]["loss"], abs=1e-6)
    assert parent.data.metrics["spread_valid_loss"] == metrics["spread"]["valid"]["loss"]
    assert all({"curve/valid_loss", "member_valid_loss"} <= child.metrics.keys() for child in children)
    assert not any("valid_loss" in child.metrics for child in children)
    (model,) = trained.create_client().search_logged_models([parent.info.experiment_id], "name = 'trees'")
    model_seconds = [metric.value for metric in model.metrics if metric.key == "train_seconds"]
    assert model_seconds == [pytest.approx(sum(child.metrics["train_seconds"] for child in children))]


@pytest.mark.extended
def test_run_is_marked_after_each_signal_and_resumes_as_the_same_run(trained, study):
    study.create_client().delete_run(study.find_runs("net")[0].info.run_id)
    for signal_number, cause in (
        (signal.SIGINT, "Ctrl-C"),
        (signal.SIGTERM, "SIGTERM"),
        (signal.SIGKILL, "was killed"),
    ):
        with start_paused(study, "dvc", "repro", "-fs", "train@net") as process:
            wait_until(lambda: [run.info.status for run in study.find_runs("net")] == ["RUNNING"])
            os.killpg(process.pid, signal_number)
            assert "Traceback" not in process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)[0]
        (run,) = study.find_runs("net")
        assert run.info.status == "KILLED"
        assert cause in run.data.tags["stopwell.cause"]
        assert "curve/valid_loss" in run.data.metrics
    assert not (study.path / "models/net/record.json").exists()
    study.repro("-fs", "train@net")
    assert "Resuming from the checkpoint" in study.output
    (resumed,) = study.find_runs("net")
    assert resumed.info.run_id == run.info.run_id
    assert is_completely_logged(study, study.create_client(), resumed)
    assert read_model_files(study) == read_model_files(trained)


def test_files_that_a_killed_dvc_left_incomplete_are_repaired(study):
    complete_lock = (study.path / "dvc.lock").read_bytes()
    with start_paused(study, "dvc", "repro", "-fs", "train@net", STOPWELL_TRACKING="off") as process:
        (study.path / "dvc.lock").write_bytes(complete_lock.rpartition(b"d5: ")[0])
        (study.path / ".dvc/tmp/rwlock").write_text("")
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: (study.path / "dvc.lock").read_bytes() == complete_lock)
    assert study.repro("check", STOPWELL_TRACKING="off") == set()


def test_moved_project_writes_artifacts_only_to_its_new_directory(trained, study):
    before = sorted(trained.path.rglob("*"))
    shutil.rmtree(next(study.path.glob("mlruns/*/*/artifacts/submission")))
    assert "1 needed mending" in study.run("stopwell", "sync")
    for name in ("net", "trees"):
        (run,) = study.find_runs(name)
        assert Path(run.info.artifact_uri).is_relative_to(study.path)
        assert study.create_client().list_artifacts(run.info.run_id, "submission")
    assert sorted(trained.path.rglob("*")) == before


def test_sync_keeps_the_users_edits_and_adds_nothing_twice(study):
    (run,) = study.find_runs("net")
    client = study.create_client()
    edits = {"mlflow.note.content": "My notes", "stop_reason": "my word", "mine": "yes"}
    for key, value in edits.items():
        client.set_tag(run.info.run_id, key, value)
    study.run("stopwell", "sync")
    assert "none needed mending" in study.run("stopwell", "sync")
    (synced,) = study.find_runs("net")
    assert edits.items() <= synced.data.tags.items()
    assert is_completely_logged(study, client, synced)


def test_concurrent_first_runs_leave_a_consistent_store(study):
    (study.path / "mlflow.db").unlink()
    shutil.rmtree(study.path / "mlruns")
    commands = [["stage", "train", "trees"], ["stage", "evaluate", "net"], ["sync"]]
    processes = [
        subprocess.Popen(["stopwell", *arguments], cwd=study.path, stderr=subprocess.PIPE) for arguments in commands
    ]
    for process in processes:
        _, stderr = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)
        assert stderr == b""
        assert process.returncode == 0
    (net,) = study.find_runs("net")
    (trees,) = study.find_runs("trees")
    assert is_completely_logged(study, study.create_client(), net)
    assert trees.info.status == "FINISHED"
    assert len(study.create_client().search_logged_models([net.info.experiment_id])) == 2


def test_unreachable_server_fails_no_stage_and_leaks_no_password(study):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        for port in (silent_server.getsockname()[1], find_free_port()):
            uri = f"http://me:hunter2%21@127.0.0.1:{port}"
            output = study.run("stopwell", "stage", "train", "trees", MLFLOW_TRACKING_URI=uri)
            assert "stopwell sync" in output
            assert "hunter2" not in output
    assert "hunter2" not in study.run("stopwell", "sync", fails=True, MLFLOW_TRACKING_URI=uri)


@pytest.mark.extended
def test_server_that_stalls_during_training_catches_up_on_sync(trained, study, tmp_path):
    port = find_free_port()
    command = ["mlflow", "server", "--port", port, "--workers", "1"]
    with start_server(command, port, tmp_path) as (uri, server):
        client = MlflowClient(uri)
        with start_paused(study, "stopwell", "stage", "train", "net", MLFLOW_TRACKING_URI=uri) as process:
            wait_until(lambda: client.search_runs(["1"]))
            os.killpg(server.pid, signal.SIGSTOP)
            (study.path / "pause").unlink()
            assert "stopwell sync" in process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)[0]
        assert process.returncode == 0
        assert read_model_files(study) == read_model_files(trained)
        os.killpg(server.pid, signal.SIGCONT)
        study.run("stopwell", "sync", MLFLOW_TRACKING_URI=uri)
        (run,) = client.search_runs(["1"], "attributes.run_name = 'net'")
        assert is_completely_logged(study, client, run)
        assert "test_accuracy" in run.data.metrics


@pytest.mark.extended
def test_printed_address_opens_the_current_leaderboard(study, browser):
    study.edit("params.yaml", "seeds: 2", "seeds: 2, network: {leaves: 3}")
    study.repro()
    study.run("git", "checkout", "params.yaml")
    study.repro()
    discarded, current = study.find_runs("trees")
    (net,) = study.find_runs("net")
    assert [run.data.tags["current"] for run in (discarded, current, net)] == ["false", "true", "true"]
    assert discarded.data.tags["differs"] == "network.leaves 3 (now 16)"
    assert {run.data.metrics["rank"] for run in (current, net)} == {1, 2}
    assert "curve/valid_loss" in current.data.metrics
    assert len([tag for tag in current.data.tags if tag.startswith("stopwell.")]) <= 5
    model = study.create_client().get_logged_model(current.data.tags["model_uri"].rpartition("/")[2])
    model_metrics = {metric.key: metric.value for metric in model.metrics}
    assert model_metrics["valid_accuracy"] == current.data.metrics["valid_accuracy"]

    port = find_free_port()
    with start_server(["stopwell", "ui", "--port", port], port, study.path / "results") as (uri, _), chdir(study.path):
        (run,) = MlflowClient(uri).search_runs(["1"], "attributes.run_name = 'net'")
        assert Path(run.info.artifact_uri).is_relative_to(study.path)
        with pytest.raises(SystemExit, match="not free"):
            run_cli("ui", "--port", port)
        page = browser.new_page(viewport={"width": 2000, "height": 900})
        expected_names = [*(["trees", "net"] if net.data.metrics["rank"] == 2 else ["net", "trees"]), "trees"]
        page.goto(study.run("stopwell", "ui", MLFLOW_TRACKING_URI=uri).split()[-1])
        assert read_leaderboard(page) == expected_names
        page.reload()
        assert read_leaderboard(page) == expected_names
        page.get_by_role("link", name="net", exact=True).first.click()
        page.get_by_text("To reproduce it").wait_for(timeout=60_000)
        page.go_back()
        assert read_leaderboard(page) == expected_names


def read_leaderboard(page):
    """Return the names in the table of runs, once it shows the leaderboard's columns."""
    page.get_by_text("network.leaves 3").wait_for(timeout=60_000)
    headers = {text.strip() for text in page.locator(".ag-header-cell").all_inner_texts()}
    assert {"rank", "valid_accuracy", "test_accuracy", "best_epoch", "stopped_epoch"} <= headers
    return page.locator(".ag-pinned-left-cols-container a[href*='/runs/']").all_inner_texts()
