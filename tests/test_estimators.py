"""Any scikit-learn-compatible estimator as an experiment's model."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.datasets import dump_svmlight_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils import shuffle

from helpers import PATHS, REPOSITORY, load_splits, make_passenger_table, run_stages
from stopwell import Model, StopwellError
from stopwell.comparison.verdicts import compare_results
from stopwell.core.files import read_json
from stopwell.data.rows import Rows
from stopwell.features.skops_storage import load_fitted
from stopwell.models.estimators.args import build_estimator, describe_estimator
from stopwell.records.pairing import Pairing
from stopwell.stages import check
from stopwell.tracking.requirements import list_requirements
from stopwell.training.settings import Experiment
from task_tables import build_loop, make_rows

FOREST = "sklearn.ensemble:RandomForestClassifier"
REGRESSION_FOREST = "sklearn.ensemble:RandomForestRegressor"
SMALL_FOREST = {"n_estimators": 10, "min_samples_leaf": 3}
NEIGHBORS = "sklearn.neighbors:KNeighborsClassifier"
LOGISTIC = {"use": "sklearn.linear_model:LogisticRegression"}
USER_CODE = """
import numpy as np
from sklearn.datasets import dump_svmlight_file
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import dump_svmlight_file
from sklearn.compose import make_column_transformer
from sklearn.datasets import dump_svmlight_file
from sklearn.impute import SimpleImputer
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.datasets import dump_svmlight_file
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from xgboost import XGBClassifier


def add_month(table):
    return table.assign(Month=table["Booked"].dt.month)


def build_pipeline(depth):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["Deck"]), (SimpleImputer(), ["Fare", "Age", "Month"])
    )
    return make_pipeline(FunctionTransformer(add_month), columns, XGBClassifier(max_depth=depth, n_estimators=10))


def build_with_lambda():
    return make_pipeline(FunctionTransformer(lambda table: table), XGBClassifier())


class Forgetful(ClassifierMixin, BaseEstimator):
    def fit(self, inputs, labels, **options):
        self.rule_ = lambda rows: np.zeros(len(rows))
        return self

    def predict(self, inputs):
        return self.rule_(inputs)
"""


def fit_scores(model, train, valid, args=None, inputs="auto", **experiment_settings):
    """Return the uncalibrated scores for `valid`."""
    loop = build_loop(model, train, valid, network={"args": args or {}, "inputs": inputs}, **experiment_settings)
    list(loop.run())
    return loop.batches.features.task.compute_scores(loop.backend.predict(loop.valid.inputs))


def fit_instance_scores(estimator, train, valid):
    description = describe_estimator(estimator)
    return fit_scores(description["model"], train, valid, description["network"]["args"])


def make_table_pipeline(final_step):
    columns = [("site", OneHotEncoder(handle_unknown="ignore"), ["site"]), ("size", SimpleImputer(), ["size"])]
    return make_pipeline(ColumnTransformer(columns), final_step)


@pytest.fixture
def user_code(study_directory):
    Path("custom/mine.py").write_text(USER_CODE)
    make_passenger_table(240).assign(Weight=1 + np.arange(240) % 3).to_csv("raw/t.csv", index=False)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("task_name", "model", "args"),
    [
        *((name, FOREST, SMALL_FOREST) for name in ("binary", "classes", "labels", "grades")),
        *((name, REGRESSION_FOREST, SMALL_FOREST) for name in ("number", "counts", "targets", "grades")),
        ("counts", "sklearn.linear_model:PoissonRegressor", {"alpha": 0.01}),
        ("classes", "sklearn.svm:LinearSVC", {}),
        ("classes", "sklearn.multiclass:OutputCodeClassifier", {"estimator": LOGISTIC, "code_size": 5}),
        ("labels", "sklearn.multioutput:MultiOutputClassifier", {"estimator": {"use": NEIGHBORS}}),
        ("binary", "sklearn.ensemble:StackingClassifier", {"estimators": [["linear", LOGISTIC]], "cv": 2}),
        ("classes", "xgboost:XGBClassifier", {"n_estimators": 10}),
        ("classes", "lightgbm:LGBMClassifier", {"n_estimators": 20}),
        ("binary", "catboost:CatBoostClassifier", {"iterations": 10, "cat_features": ["site"]}),
        ("number", "xgboost:XGBRegressor", {"n_estimators": 10, "monotone_constraints": {"size": 1}}),
        ("number", "sklearn.ensemble:HistGradientBoostingRegressor", {"max_iter": 20, "monotonic_cst": {"size": 1}}),
    ],
)
def test_estimator_learns_each_task_that_it_can_serve(tmp_path, monkeypatch, task_name, model, args):
    monkeypatch.chdir(tmp_path)
    train = make_rows(task_name)
    valid = make_rows(task_name, seed=1)
    valid.inputs.loc[:3, "site"] = ["unseen", None, "", "unseen"]
    scores = fit_scores(model, train, valid, args)
    task = train.task.fit(train.labels)
    distance = task.compute_label_distances(valid.labels, task.decide(scores, None))
    chance_distance = task.compute_label_distances(valid.labels, task.decide(scores[::-1], None))
    assert np.nanmean(distance) < 0.85 * np.nanmean(chance_distance)
    assert list(tmp_path.iterdir()) == []


@settings(max_examples=4, derandomize=True, deadline=None)
@given(seed=st.integers(0, 100), scale=st.sampled_from([1e-3, 1, 1e5]))
def test_pipeline_predicts_what_it_does_outside_stopwell(seed, scale):
    train = make_rows("number", seed)
    weights = np.random.default_rng(seed).random(len(train))
    train = replace(train, labels=scale * (train.labels + 9), weights=weights / weights.mean())
    valid = make_rows("number", seed + 1)
    pipeline = make_table_pipeline(Ridge(alpha=30))
    scores = fit_instance_scores(pipeline, train, replace(valid, weights=train.weights))
    pipeline.fit(train.inputs, train.labels, ridge__sample_weight=train.weights)
    assert scores[:, 0] == pytest.approx(pipeline.predict(valid.inputs), rel=1e-4)


@pytest.mark.parametrize("balance", [False, True])
def test_forest_keeps_its_own_seed_and_probabilities(balance):
    train = make_rows("classes")
    train = replace(train, schema=replace(train.schema, balance=balance))
    valid = make_rows("classes", seed=1)
    pipeline = make_table_pipeline(RandomForestClassifier(10, random_state=7))
    probabilities = softmax(fit_instance_scores(pipeline, train, valid), axis=1)
    expected = pipeline.fit(train.inputs, train.labels).predict_proba(valid.inputs)
    assert probabilities[:, [0, 1, 3]] == pytest.approx(expected, abs=0.003)


def test_text_pipeline_reads_the_texts():
    splits = load_splits("topics")
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    scores = fit_instance_scores(pipeline, splits["train"], splits["valid"])
    assert np.mean(scores.argmax(axis=1) == splits["valid"].labels) > 0.95


def test_sparse_rows_are_made_dense_for_an_estimator_that_needs_it():
    splits = load_splits("topics")
    scores = fit_scores("sklearn.naive_bayes:GaussianNB", splits["train"], splits["valid"], text={"min_texts": 1})
    assert np.mean(scores.argmax(axis=1) == splits["valid"].labels) > 0.5


@pytest.mark.parametrize("args", [SMALL_FOREST, SMALL_FOREST | {"random_state": 42}])
def test_each_seed_gives_its_own_reproducible_model(args):
    rows = make_rows("binary")
    first, repeated, other = (fit_scores(FOREST, rows, rows, args, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_class_weight_parameter_keeps_its_integer_keys():
    description = describe_estimator(LogisticRegression(class_weight={0: 1, 1: 5}))
    network = Experiment(dataset="d", **json.loads(json.dumps(description))).network
    assert build_estimator(network).class_weight == {0: 1, 1: 5}


def test_class_weights_shift_the_predictions():
    rows = make_rows("binary")
    plain, weighted = (
        fit_scores(LOGISTIC["use"], rows, rows, training={"class_weights": weights}).argmax(axis=1).mean()
        for weights in ({}, {"yes": 20})
    )
    assert weighted > plain + 0.1


@pytest.mark.parametrize(
    ("task_name", "model", "options", "message"),
    [
        ("number", FOREST, {}, "is a classifier, but Label is a number"),
        ("binary", REGRESSION_FOREST, {}, "is a regressor"),
        ("number", "sklearn.linear_model:MultiTaskLasso", {}, "needs several targets"),
        ("targets", "sklearn.linear_model:MultiTaskLasso", {}, "no label may be missing"),
        ("binary", FOREST, {"args": {"class_weight": {"yes": 3}}}, "Set `class_weights` under training"),
        ("binary", FOREST, {"inputs": "table", "table": {"dates": True}}, "reads the table itself"),
        ("binary", LOGISTIC["use"], {"inputs": "table"}, r"could not be fitted(.|\n)*inputs: encoded"),
    ],
)
def test_estimator_that_does_not_suit_the_data_is_refused(task_name, model, options, message):
    rows = make_rows(task_name)
    with pytest.raises(StopwellError, match=message):
        fit_scores(model, rows, rows, **options)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (f"model: '{FOREST}', network: {{args: {{n_estimator: 5}}}}", "args.n_estimator: .*mean 'n_estimators'"),
        (f"model: '{FOREST}', network: {{args: {{max_depth: -1}}}}", "'max_depth' parameter of RandomForestClassifier"),
        (f"model: '{FOREST}', network: {{args: {{bootstrap: false, oob_score: true}}}}", "cannot be fitted"),
        ("model: 'xgboost:XGBClassifier', network: {args: {max_dept: 2}}", 'does not use the parameters "max_dept"'),
        ("model: 'xgboost:XGBClassifier', network: {args: {early_stopping_rounds: 2}}", "`model: xgboost`"),
        ("model: 'lightgbm:LGBMClassifier', network: {args: {num_leafs: 2}}", "unknown parameter 'num_leafs'"),
        ("model: 'sklearn.cluster:KMeans'", "neither a classifier nor a regressor"),
        ("model: 'sklearn.preprocessing:StandardScaler'", "needs the methods fit, predict"),
        (f"model: '{NEIGHBORS}'", "KNeighborsClassifier takes no sample_weight"),
        ("model: 'mine:build_with_lambda'", "set `framework: sklearn`"),
        ("model: 'mine:build_with_lambda', framework: sklearn", "cannot be stored without pickle: mine.<lambda>"),
        ("model: 'mine:Forgetful', framework: sklearn", "Forgetful takes no sample_weight"),
    ],
)
def test_check_refuses_by_name(user_code, experiment, message):
    PATHS.params_file.write_text(
        "datasets: {d: {train: raw/t.csv, target: Kept, weight: Weight}}\n"
        f"experiments: {{e: {{dataset: d, {experiment}}}}}"
    )
    with pytest.raises(StopwellError, match=rf"experiments\.e\.(.|\n)*{message}"):
        check.run(PATHS)


def test_check_refuses_fitted_state_that_cannot_be_stored(user_code):
    PATHS.params_file.write_text(
        "datasets: {d: {train: raw/t.csv, target: Kept}}\n"
        "experiments: {e: {dataset: d, model: 'mine:Forgetful', framework: sklearn}}"
    )
    with pytest.raises(StopwellError, match="mine:Forgetful holds what cannot be stored"):
        check.run(PATHS)


def test_described_estimator_is_built_again():
    columns = ColumnTransformer(
        [("numbers", SimpleImputer(), make_column_selector(dtype_include=np.number))], remainder="passthrough"
    )
    search = GridSearchCV(Ridge(), {"alpha": np.array([1.0, 2.0])}, cv=KFold(3, shuffle=True))
    description = describe_estimator(make_pipeline(columns, SelectKBest(f_regression, k=2), search))
    rebuilt = build_estimator(Experiment(dataset="d", **json.loads(json.dumps(description))).network)
    assert describe_estimator(rebuilt) == description
    assert rebuilt[1].score_func is f_regression
    assert (rebuilt[2].param_grid, rebuilt[2].cv.n_splits) == ({"alpha": [1.0, 2.0]}, 3)
    with pytest.raises(StopwellError, match=r"steps\[0\]\[1\]\.func is <lambda>"):
        describe_estimator(make_pipeline(FunctionTransformer(lambda table: table), Ridge()))


@pytest.mark.parametrize(
    ("module", "name"), [("os", "makedirs"), ("sklearn.datasets._base", "makedirs"), ("logging", "FileHandler")]
)
def test_stored_estimator_cannot_name_a_function_to_call(tmp_path, module, name):
    marker = tmp_path / "marker"
    with ZipFile(io.BytesIO(skops.io.dumps((str(marker),)))) as archive:
        arguments = json.loads(archive.read("schema.json"))
    schema = arguments | {"__module__": module, "__class__": name, "__loader__": "ConstructorFromReduceNode"}
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        archive.writestr("schema.json", json.dumps(schema | {"content": arguments, "__id__": 1}))
    with pytest.raises(StopwellError, match=f"{module}.{name}"):
        load_fitted(content.getvalue(), "mine:Model", "model")
    assert not marker.exists()


def test_stored_pipeline_cannot_hold_a_function_that_reads_files():
    with pytest.raises(StopwellError, match=r"numpy\.load"):
        load_fitted(skops.io.dumps(FunctionTransformer(np.load)), "mine:Model", "model")
    with pytest.raises(StopwellError, match="dump_svmlight_file"):
        load_fitted(skops.io.dumps(FunctionTransformer(dump_svmlight_file)), "mine:Columns", "transformer")
    content = skops.io.dumps(FunctionTransformer(shuffle))
    assert load_fitted(content, "mine:Columns", "transformer").func is shuffle
    with pytest.raises(StopwellError, match="shuffle"):
        load_fitted(content, "mine:Model", "model")


@pytest.mark.slow
def test_estimators_join_folds_blends_verdicts_and_serving(user_code, tmp_path):
    run_stages(f"""
        datasets: {{d: {{train: raw/t.csv, target: Kept, weight: Weight}}}}
        experiments:
          forest: {{dataset: d, model: '{FOREST}', network: {{args: {{n_estimators: 10}}}}, folds: 2, refit: true}}
          pipeline:
            {{dataset: d, framework: sklearn, model: 'mine:build_pipeline', network: {{args: {{depth: 2}}}}, folds: 2}}
          xgboost: {{dataset: d, model: xgboost, stopping: {{max_steps: 30}}, folds: 2}}
        blends: {{all: {{dataset: d, of: [forest, pipeline, xgboost]}}}}""")
    test = Rows.load(Path("data/d/test.arrow"))
    Path("custom/mine.py").unlink()
    for directory in ("models/forest", "models/pipeline", "blends/all"):
        model = Model(directory)
        reported = read_json(Path("results", model.folder.name, "metrics.json"))["test"]["accuracy"]
        decisions = model.decide(model.predict_scores(test.inputs))
        assert np.average(decisions == test.labels, weights=test.weights) == pytest.approx(reported, abs=1e-5)
        assert reported > 0.75
    assert len(model.predict(pd.read_csv("raw/t.csv")[:1])) == 1
    pairings = [Pairing.read(Path("results", name, "pairing.json")) for name in ("forest", "xgboost")]
    assert compare_results(*pairings).alignment.is_paired

    for name, has_xgboost in (("forest", False), ("pipeline", True), ("xgboost", True)):
        record = Model(f"models/{name}").record
        requirements = list_requirements([record], [Path("models", name, "custom")], PATHS)
        assert any(library.startswith("xgboost") for library in record.libraries) == has_xgboost
        assert any(line.startswith("xgboost") for line in requirements) == has_xgboost

    record_file = Path("models/forest/record.json")
    record = read_json(record_file)
    record["settings"]["model"] = "os:makedirs"
    record["settings"]["network"] = {"args": {"name": str(tmp_path / "marker")}}
    record_file.write_text(json.dumps(record))
    Model("models/forest").predict(test.inputs)
    assert not (tmp_path / "marker").exists()


def test_documented_args_are_those_that_each_family_accepts():
    page = (REPOSITORY / "docs/estimators.md").read_text()
    for model in ("boosting", "xgboost", "catboost"):
        names = Experiment(dataset="d", model=model).network.LIBRARY_ARGS
        assert f"| `{model}` | `{'`, `'.join(names)}` |" in page
