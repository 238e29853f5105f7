"""The callbacks for LightGBM's, XGBoost's and CatBoost's own training loops."""

import json
import pickle
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.base import clone
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score

import stopwell
from stopwell import CatBoostStopping, LightGBMStopping, Patience, StopwellError, XGBoostStopping
from stopwell.comparison.verdicts import compare_results
from stopwell.records.pairing import Pairing

RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.normal(size=(600, 4))
SIGNAL = 2 * INPUTS[:, 0] + RANDOM.normal(size=600)
LABELS = {"binary": (SIGNAL > 0).astype(int), "classes": np.digitize(SIGNAL, [-1, 1]), "number": SIGNAL.round()}
TRAIN = slice(300)
VALID = slice(300, None)
CATBOOST_OPTIONS = {"depth": 4, "thread_count": 1, "logging_level": "Silent", "allow_writing_files": False}


def fit_lightgbm(task, labels, callback, round_count, **options):
    objective = {"binary": "binary", "classes": "multiclass", "number": "l2"}[task]
    parameters = {"objective": objective, "learning_rate": 0.4, "verbosity": -1, "num_threads": 1, **options}
    parameters["num_class"] = 3 if task == "classes" else 1
    train = lightgbm.Dataset(INPUTS[TRAIN], labels[TRAIN])
    valid_sets = [train, lightgbm.Dataset(INPUTS[VALID], labels[VALID])]
    return lightgbm.train(parameters, train, round_count, valid_sets, callbacks=[callback]).predict(INPUTS[VALID])


def fit_xgboost(task, labels, callback, round_count, **options):
    objective = {"binary": "binary:logistic", "classes": "multi:softprob", "number": "reg:squarederror"}[task]
    parameters = {"objective": objective, "nthread": 1, "num_class": 3 if task == "classes" else 0, **options}
    train, valid = (xgboost.DMatrix(INPUTS[rows], labels[rows]) for rows in (TRAIN, VALID))
    evals = [(valid, "held"), (train, "fitted")]
    model = xgboost.train(parameters, train, round_count, evals=evals, callbacks=[callback], verbose_eval=False)
    return model.predict(valid)


def fit_catboost(task, labels, callback, round_count, **options):
    objective = {"binary": "Logloss", "classes": "MultiClass", "number": "RMSE"}[task]
    parameters = {"loss_function": objective, "iterations": round_count, "learning_rate": 0.5, "use_best_model": False}
    model = catboost.CatBoost(parameters | CATBOOST_OPTIONS | options)
    train, valid = (catboost.Pool(INPUTS[rows], labels[rows]) for rows in (TRAIN, VALID))
    model.fit(train, eval_set=valid, callbacks=[callback])
    return model.predict(valid, "RawFormulaVal" if task == "number" else "Probability")


def predict_valid(model, task):
    return model.predict(INPUTS[VALID]) if task == "number" else model.predict_proba(INPUTS[VALID])


def fit_lightgbm_estimator(task, labels, callback, round_count):
    model_class = lightgbm.LGBMRegressor if task == "number" else lightgbm.LGBMClassifier
    model = model_class(n_estimators=round_count, learning_rate=0.4, verbosity=-1, n_jobs=1)
    model.fit(INPUTS[TRAIN], labels[TRAIN], eval_X=INPUTS[VALID], eval_y=labels[VALID], callbacks=[callback])
    assert {len(curve) for curve in model.evals_result_["valid_0"].values()} == {callback.outcome.stopped_epoch}
    return predict_valid(model, task)


def fit_xgboost_estimator(task, labels, callback, round_count):
    model_class = xgboost.XGBRegressor if task == "number" else xgboost.XGBClassifier
    model = model_class(n_estimators=round_count, n_jobs=1, callbacks=[callback])
    model.fit(INPUTS[TRAIN], labels[TRAIN], eval_set=[(INPUTS[VALID], labels[VALID])], verbose=False)
    assert clone(model).get_params()["callbacks"]
    return predict_valid(pickle.loads(pickle.dumps(model)), task)


def fit_catboost_estimator(task, labels, callback, round_count):
    model_class = catboost.CatBoostRegressor if task == "number" else catboost.CatBoostClassifier
    if task != "number":
        labels = np.array(["ant", "bee", "cow"])[labels]
    model = model_class(iterations=round_count, learning_rate=0.5, **CATBOOST_OPTIONS)
    model.fit(INPUTS[TRAIN], labels[TRAIN], eval_set=(INPUTS[VALID], labels[VALID]), callbacks=[callback])
    return predict_valid(model, task)


NATIVE_LOOPS = {
    "lightgbm": (LightGBMStopping, fit_lightgbm),
    "xgboost": (XGBoostStopping, fit_xgboost),
    "catboost": (CatBoostStopping, fit_catboost),
}
LOOPS = NATIVE_LOOPS | {
    "lightgbm estimator": (LightGBMStopping, fit_lightgbm_estimator),
    "xgboost estimator": (XGBoostStopping, fit_xgboost_estimator),
    "catboost estimator": (CatBoostStopping, fit_catboost_estimator),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOPWELL_TRACKING", "off")
    Path(".dvc").mkdir()


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("loop_name", LOOPS)
def test_tracked_loop_keeps_the_best_round_and_reports_its_scores(project, loop_name, task):
    callback_class, fit = LOOPS[loop_name]
    callback = callback_class(Patience(4))
    with stopwell.track("trees"):
        predictions = fit(task, LABELS[task], callback, 200)

    outcome = callback.outcome
    curves = pd.read_csv("results/trees/curves.csv")
    assert (outcome.stop_reason, outcome.stopped_epoch) == ("patience", outcome.best_epoch + 4)
    assert len(curves) == outcome.stopped_epoch
    assert curves["valid_loss"].argmin() + 1 == outcome.best_epoch
    compute_loss = mean_squared_error if task == "number" else log_loss
    expected_loss = compute_loss(LABELS[task][VALID], predictions)
    assert curves["valid_loss"].min() == pytest.approx(expected_loss, rel=1e-4)

    pairing = Pairing.read(Path("results/trees/pairing.json"))
    if task == "number":
        expected = ("rmse", pytest.approx(expected_loss**0.5, rel=1e-4))
    else:
        decisions = predictions.argmax(axis=1) if predictions.ndim > 1 else predictions > 0.5
        expected = ("accuracy", pytest.approx(np.mean(decisions == LABELS[task][VALID]), rel=1e-4))
    assert (pairing.metric, pairing.metrics[pairing.metric].seeds[0].score) == expected


@pytest.mark.parametrize("loop_name", NATIVE_LOOPS)
def test_shorter_training_gets_a_paired_verdict(project, loop_name):
    callback_class, fit = NATIVE_LOOPS[loop_name]
    callback = callback_class()
    for name, round_count in (("long", 20), ("short", 1)):
        with stopwell.track(name):
            fit("number", LABELS["number"], callback, round_count)
        assert (callback.outcome.stop_reason, callback.outcome.stopped_epoch) == ("max_epochs", round_count)
    comparison = compare_results(*(Pairing.read(Path("results", name, "pairing.json")) for name in ("long", "short")))
    assert comparison.verdict == "worse"
    assert json.loads(Path("results/short/metrics.json").read_text())["best_epoch"] == 1


@pytest.mark.parametrize(
    ("loop_name", "monitor", "options"),
    [
        ("lightgbm", "auc", {"metric": ["binary_logloss", "auc"]}),
        ("xgboost", None, {"eval_metric": ["logloss", "auc"]}),
        ("catboost", None, {"eval_metric": "AUC", "grow_policy": "Lossguide", "use_best_model": True}),
        ("catboost", "AUC", {"custom_metric": ["AUC"], "metric_period": 2}),
    ],
)
def test_monitored_metric_is_maximized_without_a_tracked_run(loop_name, monitor, options):
    callback_class, fit = NATIVE_LOOPS[loop_name]
    callback = callback_class(Patience(5), monitor=monitor)
    predictions = fit("binary", LABELS["binary"], callback, 100, **options).reshape(300, -1)[:, -1]
    assert callback.outcome.monitor == "valid_auc"
    assert callback.outcome.best_value == pytest.approx(roc_auc_score(LABELS["binary"][VALID], predictions))
    assert callback.outcome.best_value > 0.9


@pytest.mark.parametrize(
    ("loop_name", "arguments", "options", "message"),
    [
        ("lightgbm", {}, {"boosting": "dart"}, "dart rescales"),
        ("lightgbm", {}, {"early_stopping_round": 5}, "own early stopping"),
        ("lightgbm", {}, {"metric": "None"}, "valid_sets"),
        ("lightgbm", {"monitor": "auk"}, {"metric": "auc"}, "Did you mean 'auc'"),
        ("xgboost", {}, {"rate_drop": 0.1}, "dropout"),
        ("xgboost", {"dataset": "fitted"}, {}, "unknown validation set"),
        ("catboost", {}, {"grow_policy": "Lossguide"}, "use_best_model=True"),
        ("catboost", {"monitor": "AUC"}, {"custom_metric": ["AUC"], "use_best_model": True}, "use_best_model=False"),
    ],
)
def test_setup_that_would_keep_the_wrong_round_is_refused(loop_name, arguments, options, message):
    callback_class, fit = NATIVE_LOOPS[loop_name]
    with pytest.raises(StopwellError, match=message):
        fit("binary", LABELS["binary"], callback_class(**arguments), 5, **options)


def test_several_validation_sets_need_a_choice():
    eval_set = [(INPUTS[rows], SIGNAL[rows]) for rows in (slice(300, 450), slice(450, None))]

    def fit(callback):
        model = xgboost.XGBRegressor(n_estimators=20, n_jobs=1, callbacks=[callback])
        return model.fit(INPUTS[TRAIN], SIGNAL[TRAIN], eval_set=eval_set, verbose=False)

    with pytest.raises(StopwellError, match="validation_0, validation_1"):
        fit(XGBoostStopping())
    model = fit(XGBoostStopping(dataset="validation_0"))
    assert model.best_iteration == np.argmin(model.evals_result()["validation_0"]["rmse"])


def test_catboost_counts_the_rounds_of_an_initial_model():
    arguments = {"X": INPUTS[TRAIN], "y": SIGNAL[TRAIN], "eval_set": (INPUTS[VALID], SIGNAL[VALID])}
    initial_model = catboost.CatBoostRegressor(iterations=3, learning_rate=0.1, **CATBOOST_OPTIONS).fit(**arguments)
    callback = CatBoostStopping(Patience(3))
    model = catboost.CatBoostRegressor(iterations=100, learning_rate=0.5, **CATBOOST_OPTIONS)
    model.fit(**arguments, init_model=initial_model, callbacks=[callback], use_best_model=False)
    expected = mean_squared_error(SIGNAL[VALID], model.predict(INPUTS[VALID])) ** 0.5
    assert callback.outcome.best_value == pytest.approx(expected)
    assert callback.outcome.best_epoch == model.tree_count_
