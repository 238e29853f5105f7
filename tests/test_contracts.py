"""One contract each for tasks, column types and model families. The examples in docs/architecture.md must meet it."""

import json
import re
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import REPOSITORY, TEXT_ENCODER, make_passenger_table, make_png, run_stages
from stopwell import Model, StopwellError
from stopwell.core.code_hash import import_object
from stopwell.core.files import read_json
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, parse_column
from stopwell.data.columns.image import make_image_table
from stopwell.data.parsing import ValueFormat
from stopwell.data.rows import Rows
from stopwell.features.factory import fit_features
from stopwell.features.settings import FeatureConfig
from stopwell.metrics.registry import METRICS
from stopwell.models import FAMILIES, USER_NETWORK_FAMILY
from stopwell.records.schema import Schema
from stopwell.tasks import TASKS, create_task, get_task_class

EXAMPLES = types.ModuleType("examples_in_docs")
for block in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/architecture.md").read_text(), re.DOTALL):
    exec(block, vars(EXAMPLES))

TARGETS_BY_TASK = {
    "classification": "Kept",
    "regression": "Fare",
    "percentage": "Fare",
    "counts": "Visits",
    "ordinal": "Stars",
    "regressions": "[Fare, Visits]",
    "multilabel": "[Kept, Dear]",
}
CLASS_LABELS = np.arange(60) % 3
NUMERIC_LABELS = np.arange(60.0) % 7
STORED_TASK_EXAMPLES = {
    "classification": (CLASS_LABELS, {"classes": [*"abc"]}, ["counts"]),
    "ordinal": (CLASS_LABELS, {"classes": [*"abc"]}, ["counts"]),
    "multilabel": (np.eye(3, dtype=np.int8)[CLASS_LABELS], {"targets": [*"abc"]}, []),
    "regression": (NUMERIC_LABELS, {}, ["centre", "spread"]),
    "percentage": (NUMERIC_LABELS, {}, ["centre", "spread"]),
    "counts": (NUMERIC_LABELS, {}, ["centre", "spread"]),
    "forecast": (NUMERIC_LABELS, {}, ["centre", "spread"]),
    "losses": (NUMERIC_LABELS, {}, ["centre", "spread"]),
    "regressions": (np.column_stack([NUMERIC_LABELS, CLASS_LABELS]), {"targets": [*"ab"]}, ["scales"]),
}
"""The labels, the fields of the schema, and the keys that stored models hold."""
STORED_TASK_NAMES = [*TASKS, "losses", "percentage"]

CELLS_BY_TYPE = {
    "number": ["1.5", "2,000.25", "-3"],
    "boolean": ["yes", "No", "yes"],
    "date": ["2024-01-13", "2024-02-14", "2025-03-15"],
    "time": ["03:07:14", "1:15 pm", "23:59"],
    "long": [str(2**60 + 1), str(2**60 + 2), "7"],
    "category": ["red", "green", "red"],
    "text": ["one small word", "two large words here", "and one more word"],
    "photo": [make_png((shade, 0, 0)) for shade in (0, 90, 200)],
    "grade": ["poor", "good", "fair"],
    "image": make_image_table(np.arange(12, dtype=np.uint8).reshape(3, 2, 2, 1)).iloc[:, 0],
}

FAMILY_PATHS = FAMILIES | {
    "ridge": f"{EXAMPLES.__name__}:Ridge",
    "fine_tuned": "stopwell.models.pretrained:FineTuned",
    "user_network": USER_NETWORK_FAMILY,
}
FORECASTERS = ("seasonal-naive", "chronos")
"""They need a panel, which test_forecast_study.py gives them."""
MODEL_SETTINGS = {
    "pretrained": "model: pretrained, encoder: {encoder}, stopping: {{max_steps: 50}}",
    "fine_tuned": "model: pretrained, encoder: {encoder}, network: {{tune: 1}}, stopping: {{max_steps: 2}}",
    "user_network": "model: 'nets:build_{framework}', training: {{learning_rate: 0.1}}, stopping: {{max_steps: 50}}",
}
DEFAULT_MODEL_SETTINGS = "model: {name}, stopping: {{max_steps: 50}}"
USER_NETWORKS = """
def build_torch(inputs, outputs):
    import torch

    return torch.nn.Linear(inputs, outputs)


def build_tensorflow(outputs):
    import keras

    return keras.Sequential([keras.layers.Dense(outputs)])
"""


@pytest.fixture(autouse=True)
def registered_examples(monkeypatch):
    monkeypatch.setitem(sys.modules, EXAMPLES.__name__, EXAMPLES)
    monkeypatch.setitem(TASKS, "percentage", EXAMPLES.Percentage)
    monkeypatch.setitem(FAMILIES, "ridge", FAMILY_PATHS["ridge"])
    monkeypatch.setitem(COLUMN_TYPES, "grade", EXAMPLES.Grade())
    COLUMN_TYPES["category"] = COLUMN_TYPES.pop("category")  # it matches any text, so it must come after `grade`


def make_fitted_task(name, metric="loss"):
    """Return the task, its labels, and the scores of random outputs."""
    labels, schema_fields, _ = STORED_TASK_EXAMPLES[name]
    task = create_task(Schema(name, metric=metric, **schema_fields)).fit(labels)
    outputs = np.random.default_rng(0).normal(size=(len(labels), task.outputs))
    return task, labels, task.compute_scores(outputs)


@pytest.mark.parametrize("name", STORED_TASK_NAMES)
def test_task_is_restored_from_its_stored_keys(name):
    task, _, _ = make_fitted_task(name)
    state = json.loads(json.dumps(task.fitted_state))
    assert list(state) == STORED_TASK_EXAMPLES[name][2]
    assert create_task(task.schema, **state) == task


@pytest.mark.parametrize("name", STORED_TASK_NAMES)
def test_task_scores_a_subset_like_the_same_rows_alone(name):
    rows = np.arange(60) % 4 > 0
    weights = np.linspace(0.5, 2, 60)
    for metric in get_task_class(name).METRICS:
        task, labels, scores = make_fitted_task(name, metric)
        score_rows = task.make_metric_scorer(scores, task.decide(scores, None), labels, weights)
        expected = task.compute_metrics(scores[rows], labels[rows], None, weights=weights[rows])[metric]
        assert score_rows(rows) == pytest.approx(expected), metric
        lower_bound, upper_bound = METRICS[metric].bounds
        assert lower_bound <= expected <= upper_bound, metric


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*TASKS, "percentage"} - {"forecast"}))  # test_forecast_study.py has that
def test_task_submits_a_blend_that_scores_what_is_reported(study_directory, name):
    table = make_passenger_table(300)
    fares = table["Fare"]
    table = table.assign(
        Twice=2 * fares + table["Age"].fillna(0) / 9, Visits=fares // 9, Stars=fares // 20, Dear=fares > 70
    )
    table.to_csv("raw/t.csv", index=False)
    run_stages(f"""
        datasets: {{d: {{train: raw/t.csv, target: {TARGETS_BY_TASK[name]}, task: {name}}}}}
        experiments:
          a: {{dataset: d, framework: lightgbm, model: boosting, stopping: {{max_steps: 60}}}}
          b: {{dataset: d, model: linear}}
        blends: {{both: {{dataset: d, of: [a, b]}}}}""")
    model = Model("blends/both")
    task = model.task
    test = Rows.load(Path("data/d/test.arrow"))
    scores = model.predict_scores(test.inputs)
    decisions = model.decide(scores)
    values = task.compute_metrics(scores, test.labels, model.record.offsets)

    assert type(task) is TASKS[name]
    assert scores.shape == (len(test), len(task.classes) or task.outputs)
    assert read_json(Path("results/both/metrics.json"))["test"] == pytest.approx(values, rel=1e-4)
    assert set(task.METRICS) >= {metric for metric in values if not metric.startswith("rmse_")}
    score_rows = task.make_metric_scorer(scores, decisions, test.labels)
    assert score_rows(slice(None)) == pytest.approx(values[task.schema.metric])
    assert pd.read_csv("submissions/both.csv", dtype=str).iloc[:, 1:].to_dict("list") == task.format_columns(decisions)
    chance_distance = task.compute_label_distances(test.labels, decisions[::-1]).mean()
    assert task.compute_label_distances(test.labels, decisions).mean() < chance_distance / 2
    assert task.combine_scores([scores, scores]) == pytest.approx(task.combine_scores([scores, scores], [0.9, 0.1]))


@pytest.mark.parametrize("name", [*COLUMN_TYPES, "grade"])
def test_column_type_is_inferred_parsed_stored_encoded_and_formatted(tmp_path, name):
    column_type = COLUMN_TYPES[name]
    column = pd.Series(CELLS_BY_TYPE[name], name="x")
    assert infer_column_type(column, ValueFormat()).value == name
    values = parse_column(pd.concat([column] * 2, ignore_index=True), name, ValueFormat())
    pd.testing.assert_series_equal(parse_column(values, name, ValueFormat()), values)
    assert not column_type.is_constant(values)
    hashes = column_type.compute_hashes(values)
    assert hashes[0] == hashes[3] != hashes[1]
    schema = Schema("regression", {"x": name}, metric="rmse", image_shape=[2, 2, 1])
    assert column_type.format_value(values[:1], schema) != column_type.format_value(values[1:2], schema)

    Rows(schema, values.to_frame(), np.arange(6.0)).save(tmp_path / "rows")
    stored_rows = Rows.load(tmp_path / "rows")
    if column_type.encoding == "photos":  # only an encoder can read them
        pd.testing.assert_series_equal(stored_rows.inputs["x"], values)
        return
    features, inputs = fit_features(stored_rows, FeatureConfig())
    encoded = features.get_batch(inputs, slice(3))
    assert np.array_equal(features.get_batch(features.transform(column.to_frame()), slice(3)), encoded)
    assert not np.array_equal(encoded[0], encoded[1])
    if column_type.encoding in ("numbers", "pixels"):
        with pytest.raises(StopwellError, match="x "):
            parse_column(pd.Series(["no such value"], name="x"), name, ValueFormat())


def prepare_dataset(family):
    """Return the settings of a small dataset that `family` can learn, and write its file if it has one."""
    if not family.NEEDS_ENCODER:
        return "source: iris" if "table" in family.MODALITIES else "source: digits"
    topics = {"fruit": "a ripe apple and a sweet banana", "sport": "the team scored a late goal"}
    rows = [(f"{text} on day {day}", topic) for day in range(40) for topic, text in topics.items()]
    pd.DataFrame(rows, columns=["text", "topic"]).to_csv("raw/t.csv", index=False)
    return "train: raw/t.csv, target: topic, types: {text: text}"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILY_PATHS if name not in FORECASTERS])
def test_family_learns_and_reloads_on_each_framework(study_directory, request, name):
    family = import_object(FAMILY_PATHS[name])
    if family.NEEDS_ENCODER:
        request.getfixturevalue("encoders")
    Path("custom/nets.py").write_text(USER_NETWORKS)
    params = f"datasets: {{d: {{{prepare_dataset(family)}, valid: 0.2}}}}\nexperiments:\n"
    template = MODEL_SETTINGS.get(name, DEFAULT_MODEL_SETTINGS)
    for framework in family.FRAMEWORKS:
        settings = template.format(name=name, framework=framework, encoder=TEXT_ENCODER)
        params += f"  {framework}: {{dataset: d, framework: {framework}, {settings}}}\n"
    run_stages(params)

    valid = Rows.load(Path("data/d/valid.arrow"))
    for framework in family.FRAMEWORKS:
        model = Model(f"models/{framework}")
        reported = read_json(Path(f"results/{framework}/metrics.json"))["valid"]
        assert reported["accuracy"] > 0.7
        recomputed = model.task.compute_metrics(model.predict_scores(valid.inputs), valid.labels, None)
        assert recomputed == pytest.approx(reported, abs=1e-5)
        assert type(model.parts[0].experiment.network) is family
