import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import PATHS, count_rows, init_study, make_passenger_table, run_cli, run_stages
from stopwell import Model, StopwellError
from stopwell.core import layout
from stopwell.core.files import read_arrays, read_json
from stopwell.data.rows import Rows
from stopwell.evaluation.blending import BlendWeights, cross_fit_blend
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.records.schema import Schema
from stopwell.study.params import load_study
from stopwell.tasks import create_task

PARAMS = """\
datasets:
  d: {train: raw/study/train.csv, target: Kept}
experiments:
  trees: {dataset: d, framework: lightgbm, model: boosting, folds: 2}
  stumps: {dataset: d, framework: lightgbm, model: boosting, folds: 2, network: {leaves: 2}}
blends:
  both: {dataset: d, of: [trees, stumps]}
"""
NUMBERS = create_task(Schema("regression", metric="rmse"))
CLASSES = create_task(Schema("classification", classes=["a", "b"]), counts=[1, 1])


def make_part_predictions(task, parts, labels):
    return ValidationPredictions(task, labels, [(scores, task.decide(scores, None)) for scores in parts])


def test_weights_follow_inverse_variance_and_drop_a_useless_part():
    random = np.random.default_rng(0)
    labels = random.normal(size=20_000)
    parts = [(labels + random.normal(0, spread, len(labels)))[:, None] for spread in (1, 2, 9)]
    shares = BlendWeights.fit(make_part_predictions(NUMBERS, parts, labels)).weights
    assert (shares[:2], shares[2]) == (pytest.approx([0.8, 0.2], abs=0.01), 0)


def test_blend_follows_the_metric_where_the_likelihood_misleads():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=4000)
    timid, calibrated = (
        scale * (shift * (2 * labels - 1) + random.normal(size=4000)) for scale, shift in ((0.001, 3), (2, 1))
    )
    parts = [np.column_stack([0 * logits, logits]) for logits in (timid, calibrated)]
    assert BlendWeights.fit(make_part_predictions(CLASSES.replace_metric("loss"), parts, labels)).weights[1] > 0.9
    assert (cross_fit_blend(make_part_predictions(CLASSES, parts, labels)).argmax(axis=1) == labels).mean() > 0.99


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(2, 60), st.booleans())
@pytest.mark.slow
def test_label_does_not_affect_its_cross_fitted_score(seed, count, rows, classes):
    random, target = np.random.default_rng(seed), CLASSES.replace_metric("loss") if classes else NUMBERS
    parts, labels = list(random.normal(size=(count, rows, target.outputs))), random.integers(2, size=rows)
    before = cross_fit_blend(make_part_predictions(target, parts, labels))
    labels[0] = 1 - labels[0]
    assert before[0].tolist() == cross_fit_blend(make_part_predictions(target, parts, labels))[0].tolist()
    assert sum(BlendWeights.fit(make_part_predictions(target, parts, labels)).weights) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_cross_fitting_has_no_optimistic_bias():
    fitted, honest, task = [], [], CLASSES.replace_metric("loss")
    for seed in range(5):
        random = np.random.default_rng(seed)
        parts, labels = list(3 * random.normal(size=(4, 60, 2))), random.integers(2, size=60)
        fitted.append(
            task.compute_row_losses(
                BlendWeights.fit(rows := make_part_predictions(task, parts, labels)).blend_scores(task, parts), labels
            ).mean()
        )
        honest.append(task.compute_row_losses(cross_fit_blend(rows), labels).mean())
    assert np.mean(fitted) < np.log(2) <= np.mean(honest)


@pytest.mark.parametrize("target", ["Kept", "Fare, metric: rmsle"])
@pytest.mark.slow
def test_blend_predicts_its_submission_without_its_parts(study_directory, target):
    make_passenger_table(300).to_csv("raw/train.csv", index=False)
    run_stages(f"""
        datasets: {{d: {{train: raw/train.csv, target: {target}}}}}
        experiments:
          a: {{dataset: d, framework: lightgbm, model: boosting, folds: 2}}
          b: {{dataset: d, framework: torch, model: mlp, stopping: {{max_steps: 40}}, refit: true}}
          c: {{dataset: d, framework: tensorflow, model: mlp, stopping: {{max_steps: 40}}}}
        blends: {{all: {{dataset: d, of: [a, b, c]}}}}""")
    shutil.rmtree("models")
    arrays, test = read_arrays(PATHS.get_blend_predictions_file("all"))[0], Rows.load(PATHS.get_split_file("d", "test"))
    assert Model("blends/all").predict_scores(test.inputs) == pytest.approx(arrays["test"])
    assert len(arrays["valid"]) == count_rows("valid")
    assert read_json(Path("results/all/metrics.json"))["valid_is_of"] == "the model before the refit"
    assert "blend of 3" in layout.HTML_REPORT.read_text()
    assert len(run_cli("predict", "all", "raw/train.csv").splitlines()) == 301
    with pytest.raises(SystemExit, match="a blend has no curve"):
        run_cli("replay", "all")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[trees, stumps]", "[trees, stump]", "7: blends.both.of.1: .*Did you mean 'stumps'"),
        ("[trees, stumps]", "[trees, trees]", "each once"),
        ("[trees, stumps]", "[trees]", "two experiments or more"),
        ("both:", "Trees:", "name is taken"),
        (
            "experiments:\n  trees: {dataset: d",
            "  e: {source: iris}\nexperiments:\n  trees: {dataset: e",
            "trained on e",
        ),
        ("blends:\n", "", "belongs under `blends`"),
    ],
)
def test_a_faulty_blend_is_refused(study_directory, old, new, message):
    layout.PARAMS.write_text(PARAMS.replace(old, new))
    with pytest.raises(StopwellError, match=message):
        load_study(layout.PARAMS)


@pytest.mark.slow
@pytest.mark.extended
def test_blend_runs_through_dvc_mlflow_and_diff(tmp_path):
    study = init_study(table := make_passenger_table(300), tmp_path)
    (study.path / "params.yaml").write_text(PARAMS)
    study.repro()
    study.commit()
    metrics, (run,), (trees,) = (
        study.read_json("results/both/metrics.json"),
        study.find_runs("both"),
        study.find_runs("trees"),
    )
    assert len(pd.read_csv(study.path / "blends/both.csv")) == count_rows("train", "valid", study=study.path)
    assert (run.data.metrics["valid_loss"], run.data.metrics["weight_trees"]) == (
        metrics["valid"]["loss"],
        metrics["weights"]["trees"],
    )
    assert trees.data.metrics["valid_loss"] == study.read_json("results/trees/metrics.json")["valid"]["loss"]
    assert study.find_runs("trees fold 2")[0].data.tags["mlflow.parentRunId"] == trees.info.run_id
    assert "none needed mending" in study.run("stopwell", "sync")
    loaded = f"mlflow.pyfunc.load_model({run.data.tags['model_uri']!r})"
    served = f"import mlflow, pandas; print(*{loaded}.predict(pandas.read_csv('../train.csv')))"
    answers = study.run("python", "-c", served).splitlines()[-1].split()
    assert answers == Model(study.path / "blends/both").predict(table).astype(str).tolist()

    study.edit("params.yaml", "leaves: 2", "leaves: 3")
    assert "blend@both" not in study.repro("submit@stumps", STOPWELL_TRACKING="off")
    assert "its part stumps changed" in study.run("stopwell", "diff", "--check", fails=True)
    assert study.repro(STOPWELL_TRACKING="off") == {"blend@both", "report"}
    assert "weight of stumps" in study.run("stopwell", "diff", "--check", "--md")
