"""Members and trials on local processes and on a real two-node Ray cluster."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster import kill_node, start_cluster
from helpers import (
    COMMAND_TIMEOUT_SECONDS,
    PATHS,
    TEXT_ENCODER,
    Project,
    find_free_port,
    init_study,
    make_passenger_table,
    wait_until,
)
from stopwell import Model, StopwellError
from stopwell.records.trials import read_trials
from stopwell.stages import check, fetch, split
from stopwell.training.checkpoints import MIN_INTERVAL_SECONDS
from stopwell.training.workers.resources import Resources

pytestmark = pytest.mark.xdist_group("workers")

PARAMS = """\
datasets:
  d: {train: raw/study/train.csv, target: Kept}
experiments:
  net:
    dataset: d
    framework: torch
    model: mlp
    folds: 2
    stopping: {policy: classic, max_epochs: 12}
    callbacks: [{use: "mine:WorkerProbe", args: {directory: PROBE_DIRECTORY}}]
sweeps:
  net: {search: grid, prune: false, space: {network.dropout: [0.1, 0.3]}}
"""
PROBE_CODE = f'''\
import json, os, pathlib, time
import stopwell, torch

class WorkerProbe:
    """Records the worker's environment at epoch 8, and pauses there while the file `pause` exists."""

    def __init__(self, directory):
        self.directory = pathlib.Path(directory)

    def on_epoch_begin(self, state):
        pause_file = self.directory / "pause"
        if state.epoch == 4 and pause_file.exists():
            time.sleep({MIN_INTERVAL_SECONDS})  # so that a checkpoint is due after this epoch
        if state.epoch != 8:
            return
        environment = dict(
            code=[stopwell.__file__, __file__, os.getcwd()],
            threads=torch.get_num_threads(),
            gpu=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        temporary_file = self.directory.with_name(str(os.getpid()) + ".json")
        temporary_file.write_text(json.dumps(environment))
        temporary_file.replace(self.directory / temporary_file.name)
        while pause_file.exists():
            time.sleep(0.05)
'''


@pytest.fixture(scope="module")
def single_worker_study(tmp_path_factory):
    """A study that one worker has trained and swept."""
    directory = tmp_path_factory.mktemp("workers")
    study = init_study(make_passenger_table(200), directory)
    (directory / "probes").mkdir()
    (study.path / "params.yaml").write_text(PARAMS.replace("PROBE_DIRECTORY", str(directory / "probes")))
    (study.path / "custom/mine.py").write_text(PROBE_CODE)
    study.repro("train@net", STOPWELL_TRACKING="off")
    study.run("stopwell", "sweep", "net", STOPWELL_TRACKING="off")
    return study


@pytest.fixture
def study(single_worker_study, tmp_path):
    """A copy of `single_worker_study` without its model and its sweep."""
    ignore = shutil.ignore_patterns("net", ".stopwell")
    study = Project(shutil.copytree(single_worker_study.path, tmp_path / "copy", ignore=ignore))
    study.probe_directory = single_worker_study.path.with_name("probes")
    study.pause_file = study.probe_directory / "pause"
    clear_probes(study)
    yield study
    study.pause_file.unlink(missing_ok=True)


def read_probes(study):
    """Return the environment that each worker recorded, by process id."""
    return {int(file.stem): json.loads(file.read_text()) for file in study.probe_directory.glob("*.json")}


def clear_probes(study):
    for file in study.probe_directory.iterdir():
        file.unlink()


def read_model_files(study):
    directory = study.path / "models/net"
    model_files = {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}
    assert model_files
    return model_files


def read_trial_results(study):
    (directory,) = study.path.glob(".stopwell/sweeps/*")
    results = [(trial.values, trial.state, trial.valid, trial.curves) for trial in read_trials(directory)]
    assert len(results) == 3  # The grid and the present settings.
    return results


def start_paused(study, *command, **variables):
    """Start `command` and wait until its two workers pause at epoch 8. Return its process and theirs."""
    study.pause_file.touch()
    process = subprocess.Popen(
        ["stopwell", *command],
        cwd=study.path,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )

    def are_workers_paused():
        assert process.poll() is None, process.stdout.read()
        return len(read_probes(study)) == 2

    wait_until(are_workers_paused)
    return process, [psutil.Process(pid) for pid in read_probes(study)]


def wait_for_output(process):
    return process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)[0]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.extended
def test_killed_worker_resumes_to_the_same_model(single_worker_study, study):
    process, workers = start_paused(study, "stage", "train", "net", OMP_NUM_THREADS="2")
    workers[0].kill()
    study.pause_file.unlink()
    output = wait_for_output(process)
    assert process.returncode == 0, output
    assert "a worker was lost" in output
    assert "Resuming from" in output
    assert {probe["threads"] for probe in read_probes(study).values()} == {1}
    assert read_model_files(study) == read_model_files(single_worker_study)
    for fold, member in enumerate(study.read_json("models/net/record.json")["members"], start=1):
        (run,) = study.find_runs(f"net fold {fold}")
        history = study.create_client().get_metric_history(run.info.run_id, "curve/valid_loss")
        assert sorted(metric.value for metric in history) == sorted(point["valid_loss"] for point in member["curve"])


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_with_their_driver(study, signal_number):
    process, workers = start_paused(study, "stage", "train", "net", STOPWELL_WORKERS="2", STOPWELL_TRACKING="off")
    process.send_signal(signal_number)
    process.wait(COMMAND_TIMEOUT_SECONDS)
    wait_until(lambda: not any(is_alive(worker) for worker in workers))
    assert "Traceback" not in wait_for_output(process)


@pytest.mark.slow
@pytest.mark.extended
def test_ray_results_match_local_results_despite_a_lost_node(single_worker_study, study):
    with start_cluster("--num-cpus=1", "--num-cpus=1 --num-gpus=1") as (variables, nodes):
        variables |= {"STOPWELL_TRACKING": "off"}
        uv_run = ("uv", "run", "--no-project", "--python", sys.executable)
        study.run(*uv_run, "stopwell", "stage", "train", "net", **variables, STOPWELL_GPUS="1")
        assert read_model_files(study) == read_model_files(single_worker_study)
        probes = read_probes(study)
        assert len(probes) == 2  # each job with a GPU gets a new process
        for probe in probes.values():
            assert (probe["gpu"], probe["threads"]) == ("0", 1)
            assert all(Path(path).is_relative_to(variables["RAY_TMPDIR"]) for path in probe["code"])
        clear_probes(study)

        code = (
            "from stopwell.study import plans; plans.get_library_versions = lambda _: {'torch': '1.0'}; "
            "from stopwell import cli; cli.main()"
        )
        output = study.run("python", "-c", code, "sweep", "net", "--gpus", 1, fails=True, **variables)
        assert "but this machine has" in output
        shutil.rmtree(study.path / ".stopwell")

        process, workers = start_paused(study, "sweep", "net", "--ray", variables.pop("STOPWELL_RAY"), **variables)
        assert sum(nodes[1].pid in [parent.pid for parent in worker.parents()] for worker in workers) == 1
        assert {probe["gpu"] for probe in read_probes(study).values()} == {""}
        kill_node(nodes[1])
        study.pause_file.unlink()
        output = wait_for_output(process)
        assert process.returncode == 0, output
        assert "a worker was lost" in output
        assert read_trial_results(study) == read_trial_results(single_worker_study)


@pytest.mark.slow
@pytest.mark.extended
def test_local_encoder_is_sent_to_a_ray_worker(study_directory, encoders):
    shutil.copytree(encoders[TEXT_ENCODER], "raw/encoder")
    Path("raw/t.csv").write_text("text,label\n" + "soup and bread,food\ngolf and tennis,sport\n" * 20)
    Path("custom/.gitkeep").touch()
    Path("params.yaml").write_text(
        "datasets: {d: {train: raw/t.csv, target: label, types: {text: text}}}\n"
        "experiments: {e: {dataset: d, model: pretrained, encoder: raw/encoder}}"
    )
    check.run(PATHS)
    fetch.run("d", PATHS)
    split.run("d", PATHS)
    with start_cluster("--num-cpus=1") as (variables, _):
        Project(study_directory).run("stopwell", "stage", "train", "e", STOPWELL_TRACKING="off", **variables)
    assert Model("models/e").predict(["soup and bread", "golf and tennis"]).tolist() == ["food", "sport"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STOPWELL_WORKERS": "many"}, "STOPWELL_WORKERS: this must be a valid integer"),
        ({"STOPWELL_GPUS": "1"}, "only Ray allocates GPUs"),
        ({"STOPWELL_RAY": "head"}, "give it as HOST:PORT"),
        ({"STOPWELL_RAY": f"127.0.0.1:{find_free_port()}"}, "no Ray cluster answers"),
    ],
    ids=["workers", "gpus", "address", "down"],
)
def test_invalid_resources_are_refused(study, variables, message):
    assert message in study.run("stopwell", "stage", "train", "net", fails=True, STOPWELL_TRACKING="off", **variables)


@given(st.integers(1, 50), st.lists(st.integers(1, 32), min_size=1, max_size=4))
def test_workers_get_the_most_threads_that_fit_their_nodes(job_count, core_counts):
    worker_count, thread_count = Resources().allocate_on_nodes(job_count, [{"CPU": cores} for cores in core_counts])
    assert worker_count == min(job_count, sum(core_counts))
    assert sum(cores // thread_count for cores in core_counts) >= worker_count
    assert sum(cores // (thread_count + 1) for cores in core_counts) < worker_count


def test_gpus_limit_the_worker_count():
    assert Resources(gpus=0.5).allocate_on_nodes(40, [{"CPU": 16, "GPU": 2}, {"CPU": 64}]) == (4, 4)
    with pytest.raises(StopwellError, match="no node has"):
        Resources(gpus=1).allocate_on_nodes(40, [{"CPU": 16}])
