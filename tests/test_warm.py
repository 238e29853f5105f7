"""The stages of one `dvc repro` share a fork server, which changes nothing but their start-up time."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from helpers import COMMAND_TIMEOUT_SECONDS, init_study, make_passenger_table, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("warm")]

PARAMS = """\
datasets:
  d: {train: raw/study/train.csv, target: Kept}
experiments:
  trees: {dataset: d, framework: lightgbm, model: boosting, folds: 2, callbacks: ["mine:PoolCallback"]}
  net: {dataset: d, framework: torch, model: mlp, folds: 2, stopping: {max_steps: 60}}
  lone: {dataset: d, framework: torch, model: mlp, stopping: {max_steps: 60}, callbacks: ["mine:PoolCallback"]}
"""
CALLBACK_SOURCE = '''\
import multiprocessing, os, pathlib, time

LOG = open("log", "a")

class PoolCallback:
    """Starts a process, as a DataLoader does."""

    def on_train_begin(self, state):
        with multiprocessing.Pool(1) as pool:
            print(*pool.map(abs, [-1]), file=LOG, flush=bool(multiprocessing.parent_process()))
        while os.path.exists("pause"):
            pathlib.Path("paused").write_text(str(os.getpid()))
            time.sleep(0.05)
'''
OUTPUTS = ("models/**/*.*", "results/*/*", "submissions/*", "report.html", "dvc.lock")
THREAD_VARIABLES = {"OMP_NUM_THREADS": "2"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = init_study(make_passenger_table(200), tmp_path_factory.mktemp("warm"))
    (study.path / "params.yaml").write_text(PARAMS)
    (study.path / "custom/mine.py").write_text(CALLBACK_SOURCE)
    study.repro(**THREAD_VARIABLES)
    return study


def list_processes_in(directory):
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(directory):
                processes.append(process)
    return processes


@pytest.mark.extended
def test_fork_server_output_matches_cold_start(study):
    expected = study.read_files(*OUTPUTS)
    assert (study.path / "log").read_text().split() == ["1"] * 3
    assert [run.info.status for name in ("trees", "net", "lone") for run in study.find_runs(name)] == ["FINISHED"] * 3
    study.repro("--force", STOPWELL_WARM="off", STOPWELL_TRACKING="off", **THREAD_VARIABLES)
    assert study.read_files(*OUTPUTS) == expected


def test_rerun_loads_edited_code_and_leaves_no_process(study):
    study.edit("custom/mine.py", "[-1]", "[-2]")
    # Without a pipe, which would make this wait for every process that inherited it.
    command = ["dvc", "repro", "-q"]
    subprocess.run(command, cwd=study.path, check=True, stderr=subprocess.DEVNULL, timeout=COMMAND_TIMEOUT_SECONDS)
    assert not [process for process in list_processes_in(study.path) if "stopwell.tracking.worker" in process.cmdline()]
    assert (study.path / "log").read_text().split()[-3:] == ["2"] * 3
    assert "valid_loss" in study.find_runs("trees")[0].data.metrics
    wait_until(lambda: not list_processes_in(study.path))


@pytest.mark.parametrize("target", ["all", "dvc", "shell", "stage", "warm"])
def test_kill_ends_every_process_and_fails_the_run(study, target):
    (study.path / "pause").touch()
    command = ["dvc", "repro", "-fs", "train@lone"]
    environment = os.environ | {"SHELL": "/bin/sh"}  # This shell may remain the stage's parent.
    dvc = subprocess.Popen(command, cwd=study.path, env=environment, start_new_session=True)
    try:
        wait_until(lambda: (study.path / "paused").exists() and (study.path / "paused").read_text())
        child = psutil.Process(dvc.pid).children()[0]
        stage = child.children()[0] if child.name() == "sh" else child
        (server,) = (process for process in stage.children() if "stopwell.stages.warm" in process.cmdline())
        pids = {"all": -dvc.pid, "dvc": dvc.pid, "shell": child.pid, "stage": stage.pid, "warm": server.pid}
        os.kill(pids[target], signal.SIGKILL)
        dvc.wait(COMMAND_TIMEOUT_SECONDS)
    finally:
        dvc.kill()
    wait_until(lambda: not list_processes_in(study.path))
    assert dvc.returncode
    for name in ("pause", "paused"):
        (study.path / name).unlink()
