"""Rows that lack some of several labels are kept, and the missing labels count nowhere."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from helpers import count_rows, run_cli, run_experiment
from stopwell import StopwellError
from stopwell.data.loader import load_dataset
from stopwell.data.settings import Dataset
from stopwell.metrics.classification import compute_confusion_matrix
from stopwell.records.schema import Schema
from stopwell.tasks import create_task


def make_problem(name, seed):
    """Return a fitted task, scores, labels and the mask of the labels that are present."""
    random = np.random.default_rng(seed)
    scores = random.normal(size=(120, 3))
    values = scores + random.normal(size=(120, 3))
    is_present = random.random((120, 3)) < 0.6
    is_present[np.arange(120), np.arange(120) % 3] = True
    if name == "multilabel":
        labels = np.where(is_present, values > 0, -1).astype(np.int8)
    else:
        labels = np.where(is_present, values, np.nan)
    schema = Schema(name, targets=[*"abc"], metric="f1" if name == "multilabel" else "rmse")
    return create_task(schema).fit(labels), scores, labels, is_present


@pytest.mark.parametrize("name", ["multilabel", "regressions"])
@settings(max_examples=10)
@given(seed=st.integers(0, 999))
def test_score_of_a_missing_label_has_no_effect(name, seed):
    task, scores, labels, is_present = make_problem(name, seed)

    def compute_results(outputs):
        offsets = task.fit_decision_offsets(outputs, labels)
        decisions = task.decide(outputs, offsets)
        values = task.compute_metrics(outputs, labels, offsets, "valid_auc")
        blend_loss = task.make_blend_objective([outputs, outputs / 2], labels)(np.array([0.5, 0.5]))
        numbers = [*values.values(), *(offsets or []), blend_loss, task.fit_temperature(outputs, labels)]
        return np.hstack(
            [numbers, task.compute_row_losses(outputs, labels), task.compute_row_errors(decisions, labels)]
        )

    assert compute_results(np.where(is_present, scores, 9)) == pytest.approx(compute_results(scores))
    assert np.array_equal(np.isnan(task.encode_labels(labels)), ~is_present)


@settings(max_examples=10)
@given(seed=st.integers(0, 999))
def test_each_target_is_scored_on_its_labeled_rows(seed):
    references = {
        "multilabel": {"f1": lambda actual, scores: metrics.f1_score(actual, scores > 0), "auc": metrics.roc_auc_score},
        "regressions": {"rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score},
    }
    for name, functions in references.items():
        task, scores, labels, is_present = make_problem(name, seed)
        values = task.compute_metrics(scores, labels, None, "valid_auc")
        for metric, function in functions.items():
            expected = [function(labels[rows, index], scores[rows, index]) for index, rows in enumerate(is_present.T)]
            assert values[metric] == pytest.approx(np.mean(expected))


@given(seed=st.integers(0, 999))
def test_confusion_pairs_missed_with_spurious_labels(seed):
    task, scores, labels, _ = make_problem("multilabel", seed)
    decisions = task.decide(scores, None)
    expected = np.zeros((4, 4), int)
    for predicted, actual in zip(decisions, labels, strict=True):
        missed = np.flatnonzero((actual == 1) & (predicted == 0)).tolist()
        spurious = np.flatnonzero((actual == 0) & (predicted == 1)).tolist()
        if missed or spurious:
            expected[np.ix_(missed or [3], spurious or [3])] += 1
        expected[:3, :3] += np.diag((actual == 1) & (predicted == 1))
    assert np.array_equal(compute_confusion_matrix(*task.get_confusion_indices(decisions, labels)[:2], 4), expected)


def load_flags(target, test=None, **dataset):
    columns = {"ticked": ["x", "", "", "?"], "answered": ["1", "0", "", "1"]}
    pd.DataFrame({name: cells * 5 for name, cells in columns.items()}).assign(a=range(20)).to_csv("t.csv", index=False)
    if test is not None:
        pd.DataFrame(test).to_csv("u.csv", index=False)
    return load_dataset(Dataset(train="t.csv", test=test and "u.csv", target=target, **dataset)).parts


def test_empty_cell_is_zero_only_in_a_tick_column(study_directory):
    parts = load_flags(["ticked", "answered"], {"a": [30, 31], "ticked": ["", "x"], "answered": ["1", ""]})
    assert parts["train"].labels[:4].tolist() == [[1, 1], [0, 0], [0, -1], [-1, 1]]
    assert parts["test"].labels.tolist() == [[0, 1], [1, -1]]


def test_absent_tick_column_is_unlabeled(study_directory):
    assert not load_flags(["ticked", "answered"], {"a": [30, 31]})["test"].labeled_mask.any()
    labels = load_flags(["ticked", "answered"], {"a": [30, 31], "answered": [1, 0]})["test"].labels
    assert labels.tolist() == [[-1, 1], [-1, 0]]


def test_total_and_dash_rows_are_dropped(study_directory):
    rows = [f"r{index},{index / 3},{tags}" for index, tags in enumerate(["a", "b", "c", "a|b", "a|c", "b|c", ""] * 3)]
    Path("t.csv").write_text("\n".join(["id,size,tags", ",-,", *rows, "Total,70,"]))
    assert len(load_dataset(Dataset(train="t.csv", target="tags")).parts["train"]) == len(rows)


def test_single_tick_column_needs_a_label_map(study_directory):
    with pytest.raises(StopwellError, match=r"only x and empty cells.*`label_map`"):
        load_flags("ticked")
    train = load_flags("ticked", label_map={"": "no"})["train"]
    assert train.task.format_labels(train.labels[:4]) == ["x", "no", "no", "x"]


@pytest.mark.parametrize("metric", ["f1", "r2"])
@pytest.mark.slow
def test_partly_labeled_file_runs_through_every_stage(study_directory, metric):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(400, 3)).round(3), columns=[*"abc"])
    targets = (table > 0).astype(int) if metric == "f1" else 2 * table
    targets = targets.mask(random.random((400, 3)) < 0.45).add_prefix("y")
    table.join(targets).to_csv("raw/t.csv", index=False)
    params = f"datasets: {{d: {{train: raw/t.csv, target: [ya, yb, yc], metric: {metric}}}}}"
    submission, results = run_experiment(params, "model: linear, folds: 2")
    assert count_rows("train", "valid", "test") == targets.notna().any(axis=1).sum()
    assert results["test"][metric] > 0.9
    assert submission.notna().all(axis=None)
    assert pd.read_csv("predictions/e.csv")["actual ya"].isna().mean() == pytest.approx(0.4, abs=0.1)
    assert "nan" not in run_cli("explain", "e").split()
