"""What the LightGBM backend must do beyond LightGBM's defaults."""

import ctypes
import sys
from types import ModuleType

import lightgbm
import numpy as np
import pandas as pd
import pytest

from helpers import LoopHarness
from stopwell.data.rows import Rows
from stopwell.records.schema import Schema
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment


def build_loop(splits, **settings):
    experiment = Experiment(dataset="d", model="boosting", **settings).resolve_defaults(splits[0])
    return make_loop(experiment, TrainingData(splits).prepare_subset(experiment.feature_config, "train")[0])


def make_site_rows(site_count, rows_per_site, seed):
    """Return rows whose site alone decides the class."""
    random = np.random.default_rng(seed)
    sites = random.permutation(np.arange(site_count).repeat(rows_per_site))
    table = pd.DataFrame({"site": [f"site-{site}" for site in sites], "noise": random.random(len(sites))})
    schema = Schema("classification", {"site": "category", "noise": "number"}, ["no", "yes"], metric="accuracy")
    return Rows(schema, table, (sites % 2).astype(np.int32))


@pytest.mark.parametrize(("site_count", "rows_per_site"), [(18, 7), (10, 4), (20, 10), (60, 6), (150, 5)])
def test_rare_categories_are_learnt(site_count, rows_per_site):
    loop = build_loop([make_site_rows(site_count, rows_per_site, seed) for seed in (0, 1)], stopping={"max_steps": 100})
    list(loop.run())
    assert np.mean(loop.backend.predict(loop.valid.inputs).argmax(axis=1) == loop.valid.labels) > 0.95


def test_random_thresholds_vary_while_the_rate_changes():
    values = np.random.default_rng(0).uniform(size=(500, 1))
    rows = Rows(Schema("regression", {"x": "number"}, metric="rmse"), pd.DataFrame({"x": values[:, 0]}), values[:, 0])
    loop = build_loop([rows, rows], network={"random_splits": True})
    loop.backend.train(loop.batches.build_steps(0, np.linspace(0.02, 0.01, 40), np.zeros(40)))
    booster = lightgbm.Booster(model_str=loop.backend.export_weights()["trees"].tobytes().decode())
    assert len({tree["tree_structure"]["threshold"] for tree in booster.dump_model()["tree_info"]}) > 25


def get_thread_limit():
    limit = ctypes.c_int()
    lightgbm.basic._LIB.LGBM_GetMaxThreads(ctypes.byref(limit))
    return limit.value


@pytest.mark.parametrize("method_name", ["train", "load_weights", "predict"])
@pytest.mark.parametrize(
    ("platform", "has_torch", "expected"), [("darwin", True, 1), ("darwin", False, -1), ("linux", True, -1)]
)
def test_lightgbm_uses_one_thread_with_pytorch_on_macos(
    monkeypatch, request, method_name, platform, has_torch, expected
):
    harness = LoopHarness("lightgbm", model="boosting")
    harness.train_steps(0, 2)
    arguments = {
        "train": harness.build_steps(2, 1),
        "load_weights": harness.backend.export_weights(),
        "predict": harness.valid.inputs,
    }
    lightgbm.basic._LIB.LGBM_SetMaxThreads(-1)
    request.addfinalizer(lambda: lightgbm.basic._LIB.LGBM_SetMaxThreads(-1))
    fake_sys = ModuleType("sys")
    fake_sys.platform = platform
    fake_sys.modules = {"torch": sys} if has_torch else {}
    monkeypatch.setattr("stopwell.models.backends.lightgbm.sys", fake_sys)

    getattr(harness.backend, method_name)(arguments[method_name])
    assert get_thread_limit() == expected
