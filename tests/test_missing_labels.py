"""Every backend, and the target encoding, leaves a missing label out of its loss."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import TEXT_ENCODER, run_experiment
from stopwell.data.rows import Rows
from stopwell.features.target_encoding import TargetEncoder
from stopwell.records.schema import Schema
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment

TASKS = ["regressions", "multilabel"]
FULL_BATCH_FAMILIES = [("lightgbm", "boosting"), ("sklearn", "linear")]
FAMILIES = [("torch", "mlp"), pytest.param("tensorflow", "mlp", marks=pytest.mark.slow), *FULL_BATCH_FAMILIES]
NETWORKS = {"mlp": {"hidden": [16]}, "linear": {"l2": 1.0}, "boosting": {"min_leaf_rows": 3, "column_share": 1.0}}
USER_LOSSES = {"torch": "torch.nn:MSELoss", "tensorflow": "keras.losses:MeanSquaredError"}


def make_rows(task, row_count, seed):
    """Return rows whose two targets follow the columns `a` and `b`."""
    values = np.random.default_rng(seed).normal(size=(row_count, 2))
    labels = values if task == "regressions" else (values > 0).astype(np.float32)
    metric = "rmse" if task == "regressions" else "f1"
    schema = Schema(task, {"a": "number", "b": "number"}, targets=["first", "second"], metric=metric)
    return Rows(schema, pd.DataFrame(values, columns=["a", "b"]), labels)


def build_loop(task, framework, model, **settings):
    experiment = Experiment(dataset="d", framework=framework, model=model, **settings)
    data = TrainingData([make_rows(task, 600, seed=0), make_rows(task, 200, seed=1)])
    return make_loop(experiment, data.prepare_subset(experiment.feature_config, "train")[0])


def train_steps(loop, step_count, rate):
    return loop.backend.train(loop.batches.build_steps(0, np.full(step_count, rate), np.zeros(step_count)))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("framework", "model"), FAMILIES)
def test_backend_learns_a_target_with_most_labels_missing(task, framework, model):
    loop = build_loop(task, framework, model, network=NETWORKS[model])
    loop.batches.labels[np.arange(600) % 4 > 0, 1] = np.nan
    train_steps(loop, 1 if model == "linear" else 120, 0.1 if model == "boosting" else 0.02)

    outputs = loop.backend.predict(loop.valid.inputs)
    expected = loop.batches.features.task.encode_labels(loop.valid.labels)
    if task == "regressions":
        assert np.abs(outputs - expected).mean(axis=0).max() < 0.15
    else:
        assert ((outputs > 0) == expected).mean(axis=0).min() > 0.93


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("framework", "model"), FULL_BATCH_FAMILIES)
def test_target_without_any_label_gets_a_constant_output(task, framework, model):
    loop = build_loop(task, framework, model)
    loop.batches.labels[:, 1] = np.nan
    train_steps(loop, 2, 0.1)
    outputs = loop.backend.predict(loop.valid.inputs)
    assert np.ptp(outputs[:, 0]) > 0
    assert np.ptp(outputs[:, 1]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("has_user_loss", [False, True])
def test_network_loss_is_the_mean_over_the_labels_present(framework, has_user_loss):
    training = {"loss": USER_LOSSES[framework]} if has_user_loss else {}
    loop = build_loop("regressions", framework, "mlp", network={"hidden": []}, training=training)
    loop.batches.labels[np.random.default_rng(0).random((600, 2)) < 0.4] = np.nan
    steps = loop.batches.build_steps(0, np.zeros(1), np.zeros(1))
    expected = np.nanmean((loop.backend.forward([steps.inputs]) - steps.labels[0]) ** 2)
    assert loop.backend.train(steps)["loss"][0] == pytest.approx(expected, rel=1e-5)

    unlabeled_steps = replace(steps, labels=np.full_like(steps.labels, np.nan))
    assert loop.backend.train(unlabeled_steps)["loss"][0] == 0


@given(seed=st.integers(0, 2**16), missing_fraction=st.sampled_from([0.0, 0.2, 0.5, 0.9]))
def test_target_encoding_equals_that_of_the_labeled_rows_alone(seed, missing_fraction):
    random = np.random.default_rng(seed)
    rows = make_rows("regressions", 80, seed)
    column = pd.Series(np.resize(list("uvwx"), 80), name="category", dtype="str")
    is_labeled = (random.random(80) >= missing_fraction) | (np.arange(80) < 8)
    targets = rows.labels.copy()
    targets[~is_labeled, 1] = np.nan

    encoder, out_of_fold = TargetEncoder.fit(column, rows, targets)
    indices = np.flatnonzero(is_labeled)
    reference, _ = TargetEncoder.fit(column[is_labeled], rows.take(indices), targets[is_labeled])
    table = pd.DataFrame({"category": list("uvwx")}, dtype="str")
    assert np.isfinite(out_of_fold).all()
    assert encoder.transform(table)[1] == pytest.approx(reference.transform(table)[1], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("target_type", [float, bool])
def test_fine_tuning_learns_from_partly_labeled_rows(study_directory, encoders, target_type):
    random = np.random.default_rng(0)
    flags = random.integers(2, size=(120, 2))
    texts = [f"{('soup', 'tennis')[first]} on a {('rainy', 'sunny')[second]} day" for first, second in flags]
    values = flags + random.normal(0, 0.02, flags.shape) if target_type is float else flags
    labels = pd.DataFrame(values, columns=["first", "second"])
    labels.iloc[::3, 0] = np.nan
    labels.iloc[1::3, 1] = np.nan
    labels.assign(text=[f"{text} {index}" for index, text in enumerate(texts)]).to_csv("raw/t.csv", index=False)
    _, metrics = run_experiment(
        "datasets: {d: {train: raw/t.csv, target: [first, second], types: {text: text}}}",
        f"model: pretrained, encoder: {TEXT_ENCODER}, network: {{tune: 1}}, stopping: {{max_steps: 3}}",
    )
    assert metrics["valid"]["r2" if target_type is float else "f1"] > 0.9
