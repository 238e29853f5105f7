"""Sweeps: resuming, failing trials, pruning, sampling, and writing the winner into params.yaml."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from helpers import init_study, make_passenger_table, run_cli, wait_until
from stopwell import StopwellError
from stopwell.core import layout
from stopwell.core.nested_keys import override_values
from stopwell.records.trials import FINISHED, Trial, read_trials
from stopwell.study.params import load_study
from stopwell.study.sweep import Sweep
from stopwell.sweeps.params_editor import write_values
from stopwell.sweeps.pruning import is_curve_lagging, is_member_mean_lagging
from stopwell.sweeps.search import TrialSampler
from stopwell.training.settings import Experiment

PARAMS = """\
# My study
datasets:
  d: {train: raw/study/train.csv, target: Kept, metric: log_loss, valid: 0.3}

experiments:
  net:  # the one to tune
    dataset: d
    framework: torch
    model: mlp
    callbacks: [{use: "mine:FaultInjector", args: {fault: none}}]
    training:
      learning_rate: 1.0e-5  # far too low
    stopping: {max_steps: 200}

# Searches
sweeps:
  net:
    trials: 10
    space:
      training.learning_rate: {low: 1e-5, high: 0.03, log: true}
      network.hidden: [[8], [16, 16]]
"""
FAULT_INJECTOR = """\
import os, pathlib, time

class FaultInjector:
    def __init__(self, fault):
        self.fault = fault

    def on_train_begin(self, state):
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        if self.fault == "raise" and not os.path.exists("repaired"):
            raise KeyError("injected")
        if self.fault == "die":
            os._exit(1)
        while os.path.exists("pause") and len(pathlib.Path("pids").read_text().split()) > 5:
            time.sleep(0.05)
"""
MLP = Experiment(dataset="d", framework="torch", model="mlp")


@pytest.fixture
def study(tmp_path):
    study = init_study(make_passenger_table(400), tmp_path)
    (study.path / "params.yaml").write_text(PARAMS)
    (study.path / "custom/mine.py").write_text(FAULT_INJECTOR)
    return study


def read_study_trials(study):
    (directory,) = study.path.glob(".stopwell/sweeps/*")
    return read_trials(directory)


def make_curve(*values, interval=1):
    return [{"epoch": interval * epoch, "valid_loss": value} for epoch, value in enumerate(values, start=1)]


@pytest.mark.slow
@pytest.mark.extended
def test_killed_sweep_resumes_identically_and_dvc_reproduces_its_winner(study):
    pid_file = study.path / "pids"
    (study.path / "pause").touch()
    with subprocess.Popen(["stopwell", "sweep", "net"], cwd=study.path, start_new_session=True) as process:
        try:
            wait_until(lambda: pid_file.exists() and len(pid_file.read_text().split()) > 5)
            assert "another process" in study.run("stopwell", "sweep", "net", fails=True)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    (study.path / "pause").unlink()
    assert "Resuming, with 5 done" in study.run("stopwell", "sweep", "net")
    trials = read_study_trials(study)
    pids = pid_file.read_text().split()
    assert len(trials) == 10
    assert len(pids) == 11
    assert len(set(pids)) == 2
    assert {trial.state for trial in trials} == {"finished", "pruned"}
    assert (study.path / "params.yaml").read_text() == PARAMS

    (parent,) = study.find_runs("net sweep")
    client = study.create_client()
    for trial in trials:
        (run,) = study.find_runs(f"net trial {trial.number}")
        assert (run.data.tags["mlflow.parentRunId"], run.info.status) == (parent.info.run_id, "FINISHED")
        assert run.data.tags["trial_state"] == trial.state
        assert float(run.data.params["training.learning_rate"]) == trial.values["training.learning_rate"]
        assert len(client.get_metric_history(run.info.run_id, "curve/valid_loss")) == len(trial.curves[0])
        assert not any("test" in key for key in run.data.metrics)

    for file in study.path.glob(".stopwell/sweeps/*/trial-*"):
        file.unlink()
    study.run("stopwell", "sweep", "net", STOPWELL_TRACKING="off")
    for repeated, trial in zip(read_study_trials(study), trials, strict=True):
        assert repeated.values == trial.values
        assert repeated.curves == trial.curves

    output = study.run("stopwell", "sweep", "net", "--write", STOPWELL_TRACKING="off")
    assert "a gain" in output
    assert len(pid_file.read_text().split()) == 21
    assert all(comment in (study.path / "params.yaml").read_text() for comment in ("# My study", "# far too low"))
    study.repro("evaluate@net", STOPWELL_TRACKING="off")
    assert study.read_json("results/net/metrics.json")["valid"]["loss"] == parent.data.metrics["valid_loss"]
    assert "No trial beat the present" in study.run("stopwell", "sweep", "net", STOPWELL_TRACKING="off")
    (study.path / "mlflow.db").unlink()
    study.run("stopwell", "sync")
    assert study.find_runs("net sweep")[0].data.metrics["valid_loss"] == parent.data.metrics["valid_loss"]


@pytest.mark.slow
@pytest.mark.extended
def test_failing_trials_do_not_end_a_sweep_that_never_opens_the_test_split(study):
    callbacks = ", ".join(
        f"[{{use: 'mine:FaultInjector', args: {{fault: {fault}}}}}]" for fault in ("raise", "die", "none")
    )
    grid = f"    search: grid\n    space: {{callbacks: [{callbacks}]}}\n"
    study.edit("params.yaml", PARAMS[PARAMS.index("    trials") :], grid)
    study.edit("params.yaml", "torch\n    model: mlp", "lightgbm\n    model: boosting\n    folds: 2")
    program = "import sys; from stopwell import cli; from stopwell.data import rows; open_table = rows._open\n"
    program += "rows._open = lambda path: sys.exit('peeked') if 'test' in path.name else open_table(path)\ncli.main()"
    output = study.run("python", "-c", program, "sweep", "net", "--workers", 2)
    assert "1 finished, 2 failed" in output
    assert "Failed: KeyError: 'injected'" in output
    assert "its worker died 3 times" in output
    assert [study.find_runs(f"net trial {n}")[0].info.status for n in (1, 2, 3)] == ["FINISHED", "FAILED", "FAILED"]
    (study.path / "repaired").touch()
    assert "2 finished, 1 failed" in study.run("stopwell", "sweep", "net", "--retry", STOPWELL_TRACKING="off")


def test_curve_must_be_in_the_best_third_at_each_rung():
    finished = [make_curve(*[value] * 16) for value in (1, 2, 3, 4)]

    def is_lagging(curve, finished=finished, pruned=(), sign=1):
        return is_curve_lagging(curve, finished, list(pruned), "valid_loss", sign)

    assert not is_lagging(make_curve(9))  # the first rung is at epoch 2
    assert not is_lagging(make_curve(9, 9), finished[:2])  # too few to compare with
    assert is_lagging(make_curve(9, 2.1))
    assert not is_lagging(make_curve(9, 2.1), sign=-1)
    assert not is_lagging(make_curve(1.9, 9))  # its best so far counts
    assert not is_lagging(make_curve(2.8, 1, interval=4 / 3))  # between checks
    assert is_lagging(make_curve(2.1, interval=50))  # they ended better, and sooner
    assert is_lagging(make_curve(None, float("nan")))
    # Those that were pruned count as far as they came, or the threshold would rise until no slow starter passed.
    assert not is_lagging(make_curve(9, 2.5), pruned=[make_curve(9, 9)] * 3)
    assert is_lagging(make_curve(9, 9, 9, 2.5), pruned=[make_curve(9, 9)] * 3)


def test_folds_are_compared_by_their_mean_after_one_two_and_four():
    others = [[make_curve(9, value)] * 5 for value in (1, 2, 3)] + [[make_curve(7)]] * 2

    def is_lagging(*values):
        return is_member_mean_lagging(list(map(make_curve, values)), others, "valid_loss", 1)

    assert [is_lagging(3), is_lagging(3.1), is_lagging(3, 1), is_lagging(3, 1.1)] == [False, True, False, True]
    assert [is_lagging(1, 1, 9), is_lagging(1, 1, 9, 1)] == [False, True]


def sample_trials(sweep, count, score=lambda values: 0.0):
    sampler = TrialSampler(sweep, MLP, "loss", 1)
    trials = []
    while len(trials) < count and (values := sampler.sample_values(trials)):
        trials.append(Trial(number=len(trials) + 1, values=values, state=FINISHED, valid={"loss": score(values)}))
    return [trial.values for trial in trials]


@settings(max_examples=12)
@given(st.sampled_from(["grid", "optuna"]), st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_finite_space_is_covered_once(search, first, second, seed):
    sweep = Sweep(space={"a": list(range(first)), "b": [[n] for n in range(second)]}, search=search, seed=seed)
    values = sample_trials(sweep, 99)
    assert len(values) == len(set(map(repr, values))) == sweep.trial_count == first * second


@pytest.mark.slow
def test_optuna_converges_and_ranges_keep_the_type_of_their_setting():
    space = {"training": {"weight_decay": {"low": 0, "high": 1}, "batch_size": {"low": 8, "high": 64, "log": True}}}
    values = sample_trials(Sweep(space=space), 40, lambda values: abs(values["training.weight_decay"] - 0.3))
    errors = [abs(sample["training.weight_decay"] - 0.3) for sample in values]
    assert np.median(errors[20:]) < np.median(errors[:10]) / 2
    assert all(isinstance(sample["training.batch_size"], int) for sample in values)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("training.learning_rate", "training.learning_rat", "20: .*Did you mean 'learning_rate'"),
        ("low: 1e-5", "low: 0", "20: .*log scale must start above 0"),
        ("low: 1e-5", "low: 1", "must be below high"),
        ("low: 1e-5", "low: small", "must be a number"),
        ("low: 1e-5, ", "", "'low' is missing"),
        ("[[8], [16, 16]]", "[8, 16]", "21: .*expected a list"),
        ("[[8], [16, 16]]", "8", "give a list of choices"),
        ("network.hidden: [[8], [16, 16]]", "training.momentum: [0.9]", "only with optimizer: sgd"),
        ("network.hidden", "seed", "only pick out luck"),
        ("network.hidden", "training", "searched as a whole"),
        ("trials: 10", "search: grid", "a grid takes a list"),
        ("trials: 10", "trials: 5000", "less than or equal to 1000"),
        ("sweeps:\n  net", "sweeps:\n  nett", "Did you mean 'net'"),
    ],
)
def test_invalid_space_is_refused_with_its_line(study_directory, old, new, message):
    layout.PARAMS.write_text(PARAMS.replace(old, new))
    with pytest.raises(StopwellError, match=message):
        load_study(layout.PARAMS)


def test_experiment_without_a_sweep_gets_a_valid_example(study_directory):
    layout.PARAMS.write_text(PARAMS.partition("# Searches")[0])
    with pytest.raises(SystemExit, match="Add one, such as") as raised:
        run_cli("sweep", "net")
    layout.PARAMS.write_text(layout.PARAMS.read_text() + str(raised.value).partition("\n\n")[2])
    assert load_study(layout.PARAMS).sweeps["net"].trial_count == 40


LAYOUTS = [
    PARAMS,
    PARAMS.replace("\n", "\r\n"),
    PARAMS.replace("  ", "    "),
    f"# Above\n---\n{PARAMS}",
    PARAMS.replace("{train:", "{ train:").replace("valid: 0.3}", "valid: 0.3, rows: null }"),
    "experiments:\n  net: {dataset: d, training: {batch_size: 8}}  # mine\n\n  # next\n  other: {dataset: d}\n",
    "experiments:\n  net:\n    network:\n      hidden:\n        - 4\n        - 4\n\n  # next\n  other: {dataset: d}\n",
    "experiments:\n  other:\n    training: &t {batch_size: 8}  # shared\n  net:\n    training: *t\n    dataset: d\n",
]
VALUES = {"training.learning_rate": 2.5e-05, "network.hidden": [16, 16], "stopping.effort": 2, "model": "cnn"}


def list_comments(text):
    return [line.partition("#")[2] for line in text.splitlines(keepends=True) if "#" in line]


@pytest.mark.parametrize("text", LAYOUTS, ids=range(len(LAYOUTS)))
@given(st.sets(st.sampled_from(list(VALUES)), min_size=1))
def test_writing_keeps_comments_and_other_experiments(tmp_path_factory, text, keys):
    path = tmp_path_factory.mktemp("params") / "params.yaml"
    path.write_bytes(text.encode())
    values = {key: VALUES[key] for key in sorted(keys)}
    write_values(path, "net", values)
    written = path.read_bytes().decode()
    before = YAML(typ="safe").load(text)
    after = YAML(typ="safe").load(written)
    assert after["experiments"].pop("net") == override_values(before["experiments"].pop("net"), values)
    assert after == before
    assert list_comments(written) == list_comments(text)
    assert written.startswith(text[: text.index("net:")])
    assert written.endswith(text[max(text.rfind("# Searches"), text.rfind("# next"), 0) or len(text) :])


def test_writing_is_refused_where_it_would_change_another_experiment(study_directory):
    text = "experiments:\n  net: &base {dataset: d}\n  other: {<<: *base, seed: 1}\n"
    Path("params.yaml").write_text(text)
    with pytest.raises(StopwellError, match="Copy the values by hand"):
        write_values(Path("params.yaml"), "net", {"model": "cnn"})
    assert Path("params.yaml").read_text() == text
