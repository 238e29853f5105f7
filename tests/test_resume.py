"""An interrupted run resumes from its checkpoint, and writes the same model as an uninterrupted one."""

import errno
import itertools
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from helpers import PATHS, run_stages
from stopwell.core.files import read_json
from stopwell.stages import check, train
from stopwell.study.code_lock import CodeDigest, CodeLock
from stopwell.training.checkpoints import Checkpoints, CheckpointTimer
from stopwell.training.loop import Loop

PARAMS = """\
datasets: {{digits: {{source: digits, rows: 300}}}}
experiments:
  e: {{dataset: digits, framework: {}, {}}}
"""
CNN = "model: cnn, network: {stem: 4, blocks: [], hidden: [8], dropout: 0.2}, stopping: {max_steps: 60}"
SMALL_MLP = "model: mlp, network: {hidden: [8]}, stopping: {patience: 3, max_epochs: 12}"
EPOCH_COUNTER_CODE = """\
class EpochCounter:
    epoch_count = 0

    def on_epoch_end(self, state):
        self.epoch_count += 1
        if self.epoch_count == 4:
            state.stop()
"""


@pytest.fixture(autouse=True)
def checkpoint_every_step(study_directory, monkeypatch):
    monkeypatch.setattr(CheckpointTimer, "is_due", True)
    monkeypatch.setattr("stopwell.training.loop.SECONDS_PER_CALL", 0)
    monkeypatch.setenv("STOPWELL_TRACKING", "off")


def read_model_files():
    return {file.name: file.read_bytes() for file in PATHS.get_model_directory("e").iterdir()}


def read_first_member():
    return read_json(PATHS.get_model_directory("e") / "record.json")["members"][0]


def list_checkpoint_files():
    return sorted(Path(".stopwell/checkpoints").glob("*/*"))


def train_until_interrupted(step_count):
    """Run the train stage, and raise `KeyboardInterrupt` in it after `step_count` more steps."""
    train_steps = Loop.train_steps
    call_counter = itertools.count()

    def train_steps_or_interrupt(loop):
        if next(call_counter) == step_count:
            raise KeyboardInterrupt
        return train_steps(loop)

    with mock.patch.object(Loop, "train_steps", train_steps_or_interrupt), pytest.raises(KeyboardInterrupt):
        train.run("e", PATHS)


@pytest.mark.slow
def test_resume_during_the_cooldown_on_valid_gives_the_same_model(framework):
    run_stages(PARAMS.format(framework, "model: mlp, network: {hidden: [8], dropout: 0.2}, stopping: {effort: 0.01}"))
    expected_files = read_model_files()
    member = read_first_member()
    assert member["scored_weights"] in expected_files
    for step_count in (member["curve"][-1]["step"], 9):
        train_until_interrupted(step_count)
    train.run("e", PATHS)
    assert read_model_files() == expected_files


@pytest.mark.slow
def test_repeated_resumes_give_the_same_model(framework, capsys):
    run_stages(PARAMS.format(framework, CNN))
    expected_files = read_model_files()
    assert read_first_member()["cooldown_epoch"] < 55 / 3  # so the last resume is inside the cooldown
    for step_count in (7, 20, 28):
        train_until_interrupted(step_count)
    train.run("e", PATHS)
    assert [line for line in capsys.readouterr().out.splitlines() if "Resuming" in line] == [
        f"Resuming from the checkpoint of step {step}." for step in (7, 27, 55)
    ]
    assert read_model_files() == expected_files
    assert not list_checkpoint_files()


@pytest.mark.slow
def test_resume_skips_finished_members_and_restores_callback_state():
    Path("custom/mine.py").write_text(EPOCH_COUNTER_CODE)
    run_stages(PARAMS.format("torch", f"{SMALL_MLP}, seeds: 2, augment: {{}}, callbacks: ['mine:EpochCounter']"))
    expected_files = read_model_files()
    steps_per_member = read_first_member()["outcome"]["stopped_step"]
    train_until_interrupted(steps_per_member + 7)
    train_steps = Loop.train_steps
    resumed_steps = []

    def record_step(loop):
        resumed_steps.append((loop.batches.experiment.seed, loop.stopper.step))
        return train_steps(loop)

    with mock.patch.object(Loop, "train_steps", record_step):
        train.run("e", PATHS)
    assert resumed_steps == [(1, step) for step in range(7, 12)]
    assert read_model_files() == expected_files


@pytest.mark.slow
def test_damaged_checkpoint_is_reported_and_skipped(capsys):
    run_stages(PARAMS.format("torch", SMALL_MLP))
    expected_files = read_model_files()
    train_until_interrupted(9)
    older, latest = list_checkpoint_files()
    latest.write_bytes(latest.read_bytes()[:-40] + bytes(40))
    train.run("e", PATHS)
    output = capsys.readouterr()
    assert f"{latest.name} is damaged" in output.err
    assert f"checkpoint of step {int(older.stem[2:])}." in output.out
    assert read_model_files() == expected_files


@pytest.mark.slow
@pytest.mark.parametrize("change", ["params", "data", "code"])
def test_checkpoint_of_another_run_is_neither_used_nor_deleted(change, capsys, monkeypatch):
    params = PARAMS.format("torch", SMALL_MLP)
    run_stages(params)
    train_until_interrupted(5)
    interrupted_files = list_checkpoint_files()
    if change == "params":
        PATHS.params_file.write_text(params.replace("patience: 3", "patience: 4"))
        check.run(PATHS)
    elif change == "data":
        PATHS.get_split_file("digits", "valid").write_bytes(PATHS.get_split_file("digits", "test").read_bytes())
    else:
        monkeypatch.setattr(CodeLock, "get_digest", lambda *_: CodeDigest(hash="other", libraries=[]))
    train.run("e", PATHS)
    assert "Resuming" not in capsys.readouterr().out
    assert list_checkpoint_files() == interrupted_files != []


def test_finished_run_removes_expired_and_retained_checkpoints():
    state = ({"weights": np.zeros(1)}, {})
    expired = Checkpoints("e", "expired", PATHS)
    expired.save(0, 1, state)
    os.utime(expired.directory, (0, 0))
    recent = Checkpoints("e", "recent", PATHS)
    recent.save(0, 1, state)
    with Checkpoints("e", "retained", PATHS) as retained:
        retained.save(0, 1, state)
        retained.keep = True
    assert len(list_checkpoint_files()) == 3
    with Checkpoints("e", "final", PATHS):
        pass
    assert [file.parent.resolve() for file in list_checkpoint_files()] == [recent.directory]


@pytest.mark.slow
def test_full_disk_loses_no_checkpoint_and_writes_no_record(capsys):
    run_stages(PARAMS.format("torch", SMALL_MLP))
    expected_files = read_model_files()
    (PATHS.get_model_directory("e") / "record.json").unlink()
    replace = Path.replace
    write_counter = itertools.count()

    def replace_until_disk_is_full(temporary_path, path):
        if next(write_counter) > 10:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(temporary_path, path)

    with mock.patch.object(Path, "replace", replace_until_disk_is_full), pytest.raises(OSError, match="No space"):
        train.run("e", PATHS)
    assert set(read_model_files()) == set(expected_files) - {"record.json"}
    train.run("e", PATHS)
    assert "checkpoint of step 11." in capsys.readouterr().out
    assert read_model_files() == expected_files
