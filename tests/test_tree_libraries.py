"""LightGBM, XGBoost and CatBoost behind one backend: the contract that they share, `args` and `monotone`."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from stopwell import StopwellError
from stopwell.models.frameworks import check_installed
from stopwell.training.settings import Experiment
from task_tables import SCHEMA_FIELDS, build_loop, make_rows

MODELS = ["boosting", "xgboost", "catboost"]
OPTIONAL_MODELS = MODELS[1:]


def train_rounds(loop, *round_counts):
    """Train in one call for each of `round_counts`, and return the outputs for the validation rows."""
    for round_count in round_counts:
        first_round = int(loop.backend.get()["counts"][0])
        loop.backend.train(loop.batches.build_steps(first_round, np.full(round_count, 0.2), np.zeros(round_count)))
        outputs = loop.backend.predict(loop.valid.inputs)
    return outputs


@pytest.mark.parametrize("task_name", SCHEMA_FIELDS)
@pytest.mark.parametrize("model", OPTIONAL_MODELS)
def test_task_is_learnt_and_the_stored_trees_predict_the_same(model, task_name):
    loop = build_loop(
        model,
        make_rows(task_name),
        make_rows(task_name, seed=1),
        network={"depth": 3},
        training={"learning_rate": 0.2},
        stopping={"max_steps": 35, "check_every": 3},
    )
    list(loop.run())
    assert loop.outcome.best_value < loop.curve[0]["valid_loss"]
    assert loop.curve[-1]["train_loss"] < loop.curve[0]["train_loss"]

    spec = replace(loop.backend.spec, seed=None)
    reloaded = type(loop.backend)(spec)
    reloaded.load_weights(loop.backend.export_weights())
    assert reloaded.predict(loop.valid.inputs) == pytest.approx(loop.backend.predict(loop.valid.inputs), abs=1e-4)
    assert reloaded.summarize_layers() == loop.backend.summarize_layers()


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=4, derandomize=True, deadline=None)
@given(first_count=st.integers(1, 24))
def test_trees_depend_on_the_seed_and_not_on_the_grouping_of_rounds(model, first_count):
    rows = make_rows("binary")
    expected = train_rounds(build_loop(model, rows), 25)
    assert train_rounds(build_loop(model, rows), first_count, 25 - first_count) == pytest.approx(expected, abs=1e-4)
    assert train_rounds(build_loop(model, rows, seed=first_count), 25) != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_training_continues_from_restored_rounds(model):
    loop = build_loop(model, make_rows("number"))
    restored_outputs = train_rounds(loop, 5)
    snapshot = loop.backend.get()
    train_rounds(loop, 12)
    loop.backend.set(snapshot)
    loop.backend.train(loop.batches.build_steps(17, np.zeros(3), np.zeros(3)))
    assert loop.backend.count_trees() == 8
    assert loop.backend.predict(loop.valid.inputs) == pytest.approx(restored_outputs, abs=1e-4)


@pytest.mark.parametrize("model", OPTIONAL_MODELS)
def test_rows_of_weight_zero_teach_nothing(model):
    rows = make_rows("binary")
    is_corrupted = np.arange(len(rows)) % 3 > 0
    corrupted = replace(rows, labels=np.where(is_corrupted, 1 - rows.labels, rows.labels), weights=1.0 - is_corrupted)
    outputs = train_rounds(build_loop(model, corrupted, rows), 20)
    assert np.mean(outputs.argmax(axis=1) == rows.labels) > 0.75


@pytest.mark.slow
def test_catboost_blocks_equal_one_fit_and_keep_no_timestamp():
    import catboost

    from stopwell.models.backends.catboost import create_pool

    loops = [build_loop("catboost", make_rows("binary"), network={"max_combination": 2}) for _ in range(2)]
    outputs, _ = (train_rounds(loop, 30) for loop in loops)
    first, second = (loop.backend.export_weights()["trees"].tobytes() for loop in loops)
    assert first == second

    loop = loops[0]
    pool = create_pool(loop.batches.features, loop.batches.inputs, loop.batches.labels)
    parameters = loop.backend._boosters[0].model.get_params() | {"iterations": 30}
    assert catboost.CatBoost(parameters).fit(pool).predict(pool) == pytest.approx(outputs[:, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("task_name", "with_text", "positive", "sign"),
    [("number", False, None, 1), ("number", True, None, 1), ("binary", False, "yes", 1), ("binary", False, "no", -1)],
)
@pytest.mark.parametrize("model", MODELS)
def test_monotone_column_moves_the_prediction_one_way(model, task_name, with_text, positive, sign):
    rows = make_rows(task_name, with_text=with_text)
    rows = replace(rows, schema=replace(rows.schema, positive=positive))
    sizes = np.arange(-10, 10) / 10
    grid = rows.take(np.arange(30).repeat(len(sizes)))
    grid = replace(grid, inputs=grid.inputs.assign(size=np.tile(sizes, 30)))

    def measure_steps(**network):
        outputs = train_rounds(build_loop(model, rows, grid, network=network), 20)
        return np.diff(outputs[:, -1].reshape(30, -1))

    constrained_steps = measure_steps(monotone={"size": "increasing" if sign > 0 else "decreasing"})
    assert constrained_steps.min() > -1e-6
    assert constrained_steps.max() > 0.1
    assert measure_steps().min() < -0.01


@pytest.mark.parametrize(
    ("task_name", "column", "message"),
    [
        ("number", "sise", "Did you mean 'size'"),
        ("number", "site", "reads site as a category"),
        ("classes", "size", "4 unordered classes"),
        ("median", "size", "metric `mae`"),
    ],
)
def test_monotone_constraint_that_cannot_hold_is_refused(task_name, column, message):
    with pytest.raises(StopwellError, match=message):
        train_rounds(build_loop("boosting", make_rows(task_name), network={"monotone": {column: "increasing"}}), 1)


@pytest.mark.parametrize(
    ("model", "args"), [("boosting", {"reg_alpha": 1e6}), ("xgboost", {"gamma": 1e6}), ("catboost", {"max_bin": 1})]
)
def test_args_reach_the_library(model, args):
    rows = make_rows("number")
    default_outputs = train_rounds(build_loop(model, rows), 10)
    outputs = train_rounds(build_loop(model, rows, network={"args": args}), 10)
    assert len(np.unique(outputs)) < len(np.unique(default_outputs)) / 2


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        ("boosting", {"max_dept": 3}, "Did you mean 'max_depth'"),
        ("boosting", {"num_leaves": 3}, "network.leaves"),
        ("boosting", {"monotone_constraints": [1]}, "network.monotone"),
        ("boosting", {"lambda_l1": 1, "reg_alpha": 2}, "alias of lambda_l1"),
        ("boosting", {"monotone_penalty": 1}, "only with `monotone`"),
        ("boosting", {"boosting": "dart"}, "unknown parameter"),
        ("xgboost", {"n_estimators": 3}, "stopping.max_steps"),
        ("catboost", {"learning_rate": 0.1}, "training.learning_rate"),
    ],
)
def test_misspelt_or_conflicting_arg_is_refused(model, args, message):
    with pytest.raises(ValidationError, match=message):
        Experiment(dataset="d", model=model, network={"args": args})


@pytest.mark.parametrize("model", MODELS)
def test_check_refuses_a_value_that_the_library_rejects(model):
    def check_max_bin(max_bin):
        Experiment(dataset="d", model=model, network={"args": {"max_bin": max_bin}}).network.check_code(Path(), False)

    check_max_bin(16)
    with pytest.raises(StopwellError, match="rejects these"):
        check_max_bin("many")


@pytest.mark.parametrize("framework", OPTIONAL_MODELS)
def test_missing_library_names_its_extra(monkeypatch, framework):
    monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(StopwellError, match=rf"pip install 'stopwell\[{framework}\]'"):
        check_installed(framework)


def test_catboost_never_cools_down_on_the_validation_rows():
    assert not build_loop("catboost", make_rows("binary"), defaults="plain").stopper.give_back
    with pytest.raises(ValidationError, match="refit: true"):
        Experiment(dataset="d", model="catboost", stopping={"give_back": True})
