"""Later experiments train on idle cores, which changes no result."""

import os
from pathlib import Path
from unittest import mock

import pytest

from helpers import PATHS, make_passenger_table, wait_until
from stopwell.stages import check, fetch, split, train
from stopwell.stages.lookahead import Lookahead
from stopwell.study.overlap import list_overlapping_experiments

PARAMS = """
datasets: {d: {train: raw/t.csv, target: Kept}}
experiments:
  first: {dataset: d, model: linear, folds: 2}
  lone: {dataset: d, model: linear}
  timed: {dataset: d, model: linear, folds: 2, stopping: {max_minutes: 1}}
  custom: {dataset: d, model: linear, folds: 2, callbacks: ["mine:Callback"]}
  trees: {dataset: d, model: boosting, folds: 3, stopping: {max_steps: 20}}
  last: {dataset: d, model: linear, folds: 2}
"""


@pytest.fixture(autouse=True)
def split_study(study_directory, monkeypatch):
    monkeypatch.setenv("STOPWELL_TRACKING", "off")
    make_passenger_table(120).to_csv("raw/t.csv", index=False)
    Path("custom/mine.py").write_text("class Callback:\n    def on_check(self, state): ...\n")
    PATHS.params_file.write_text(PARAMS)
    check.run(PATHS)
    fetch.run("d", PATHS)
    split.run("d", PATHS)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "2"}, ["trees"]),
        ({"OMP_NUM_THREADS": "16"}, ["trees", "last"]),
        ({"OMP_NUM_THREADS": "16", "STOPWELL_WORKERS": "2"}, []),
    ],
)
def test_enough_experiments_without_a_clock_or_user_code_overlap(variables, expected):
    with mock.patch.dict(os.environ, variables):
        assert list(list_overlapping_experiments("first", PATHS)) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_stage_restores_what_the_lookahead_trained(monkeypatch):
    def read_model():
        return {path: path.read_bytes() for path in Path("models/trees").rglob("*.*")}

    train.run("trees", PATHS)
    expected = read_model()
    monkeypatch.setattr("stopwell.stages.lookahead.measure_idle_cores", lambda seconds: 1)
    lookahead = Lookahead(PATHS)
    lookahead.start_after("custom")
    try:
        wait_until(lambda: len(list(PATHS.checkpoints_directory.glob("trees-*/*-finished.safetensors"))) == 3)
    finally:
        lookahead.kill()
    monkeypatch.delattr("stopwell.training.run.train_member")
    train.run("trees", PATHS)
    assert read_model() == expected
