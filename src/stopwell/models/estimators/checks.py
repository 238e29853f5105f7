"""Refuse an estimator that cannot train or be stored, before any time is spent on it."""

import re
import sys
import warnings

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.core.user_code import ImportSpec
from stopwell.features.skops_storage import load_fitted, serialize_fitted
from stopwell.models import ESTIMATOR_LIBRARIES
from stopwell.models.estimators.args import CLASS_WEIGHT_PARAMETERS, build_estimator
from stopwell.models.estimators.traits import (
    configure_estimator,
    find_weight_parameter,
    get_final_step,
    get_library,
    is_classifier,
    iterate_components,
    needs_all_targets,
    read_tags,
)
from stopwell.tasks import Task

BOOSTING_MODELS = {"lightgbm": "boosting", "xgboost": "xgboost", "catboost": "catboost"}
PROBE_SHAPE = (60, 8)
LENGTH_PARAMETERS = ("n_estimators", "max_iter", "iterations")
"""The parameters that a probe fit lowers, to be quick."""
DATA_DEPENDENT_ERROR = re.compile(
    r"sample|feature|column|class|component|neighbo|split|shape|dimension|size|length|target|label|constraint|dtype",
    re.IGNORECASE,
)
"""An error of a probe fit with such a word may come from the probe's data, and so proves nothing."""


def check_estimator(spec: ImportSpec, has_row_weights: bool) -> None:
    """Raise `SettingError` for what would fail on any data: a parameter, row weights, or storage."""
    estimator = build_estimator(spec)
    if read_tags(estimator).estimator_type not in ("classifier", "regressor", None):
        raise SettingError(f"{spec.use} is neither a classifier nor a regressor.", "model")
    if isinstance(get_final_step(estimator), FixedThresholdClassifier | TunedThresholdClassifierCV):
        raise SettingError(
            f"the threshold of {spec.use} would be ignored, since decisions follow from probabilities. "
            "Name its inner estimator. With the dataset's `balance`, the threshold is tuned for its `metric`.",
            "model",
        )
    if has_row_weights:
        get_weight_parameter(spec, estimator)
    for component in iterate_components(estimator):
        _check_parameters(component)
    load_fitted(serialize_fitted(estimator, spec.use, "model"), spec.use, "model")
    _probe_final_model(spec, estimator)


def get_weight_parameter(spec: ImportSpec, estimator: BaseEstimator) -> str:
    """Return the keyword of `estimator.fit` for row weights, or raise `SettingError` if it has none."""
    keyword = find_weight_parameter(estimator)
    if keyword is None:
        raise SettingError(
            f"{spec.use} takes no sample_weight in fit, so it would ignore the dataset's `weight` or the "
            "experiment's `class_weights`. Remove those, or choose another estimator.",
            "model",
        )
    return keyword


def _check_parameters(component: BaseEstimator) -> None:
    if hasattr(component, "_parameter_constraints") and hasattr(component, "_validate_params"):
        try:
            component._validate_params()  # which scikit-learn otherwise calls only in `fit`
        except ValueError as error:
            raise SettingError(str(error), "network", "args") from None
    library = get_library(component)
    parameters = component.get_params(deep=False)
    if library in BOOSTING_MODELS and any(map(parameters.get, ("early_stopping_round", "early_stopping_rounds"))):
        raise SettingError(
            f"{type(component).__name__} is given no validation set, so it cannot stop early. "
            f"`model: {BOOSTING_MODELS[library]}` does.",
            "network",
            "args",
        )
    if library == "lightgbm":  # which ignores an unknown parameter
        aliases = sys.modules["lightgbm"].basic._ConfigAliases._get_all_param_aliases()
        known_names = {*type(component)().get_params(), *(name for names in aliases.values() for name in names)}
        for name in parameters.keys() - known_names:
            message = format_unknown_choice("parameter", name, sorted(known_names)).partition(" Choose from")[0]
            raise SettingError(message, "network", "args")


def _probe_final_model(spec: ImportSpec, estimator: BaseEstimator) -> None:
    """Fit the last step of `estimator` on a few random rows, and store it."""
    estimator = get_final_step(estimator)
    components = list(iterate_components(estimator))
    if any(hasattr(component, "param_grid") or hasattr(component, "param_distributions") for component in components):
        return  # A search fits many models, whose length its grid may set.
    configure_estimator(estimator, seed=0)
    for component in components:
        parameters = component.get_params(deep=False)
        lengths = {name: 2 for name in LENGTH_PARAMETERS if name in parameters}
        if get_library(component) == "catboost" and not lengths:
            lengths["iterations"] = 2
        if lengths:
            component.set_params(**lengths)

    inputs = np.random.default_rng(0).random(PROBE_SHAPE)
    labels: np.ndarray = np.arange(len(inputs)) % 2 if is_classifier(estimator) else inputs[:, 0]
    if needs_all_targets(estimator):
        labels = np.column_stack([labels, labels[::-1]])
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            estimator.fit(inputs, labels)
        except Exception as error:
            reason = str(error).partition("Stack trace")[0].strip()
            is_library_code = all(get_library(component) in ESTIMATOR_LIBRARIES for component in components)
            if is_library_code and not DATA_DEPENDENT_ERROR.search(reason):
                raise SettingError(f"{spec.use} cannot be fitted: {reason}", "model") from None
            return
    for warning in caught_warnings:
        if unused := re.search(r"Parameters: \{(.*)\} are not used", str(warning.message)):
            raise SettingError(f"XGBoost does not use the parameters {unused[1].strip()}.", "network", "args")
    load_fitted(serialize_fitted(estimator, spec.use, "model"), spec.use, "model")


def needs_classifier(task: Task) -> bool:
    return task.loss_name in ("cross_entropy", "binary")


def check_task(spec: ImportSpec, task: Task) -> None:
    """Raise `SettingError` unless the estimator of `spec` can predict the target of `task`."""
    estimator = build_estimator(spec)
    # Ordered classes are learnt by a classifier, or by a regressor as their ranks.
    mismatches = {True: not task.classes, False: needs_classifier(task), None: False}
    if mismatches[is_classifier(estimator)]:
        actual, expected = ("classifier", "regressor") if is_classifier(estimator) else ("regressor", "classifier")
        raise SettingError(
            f"{spec.use} is a {actual}, but {task.schema.target} is {task.description}. "
            f"Choose a {expected}, or set the dataset's `task`.",
            "model",
        )
    if needs_all_targets(estimator) and not task.is_multi_output:
        raise SettingError(f"{spec.use} needs several targets, but {task.schema.target} is the only one.", "model")
    class_indices = [str(index) for index in range(len(task.classes))]
    if task.is_multi_output or task.classes in (class_indices, ["False", "True"]):
        return
    for component in iterate_components(estimator):
        parameters = component.get_params(deep=False)
        if any(isinstance(parameters.get(name), dict) for name in CLASS_WEIGHT_PARAMETERS):
            raise SettingError(
                f"{type(component).__name__} has weights by label, but it is given the index of each class. "
                "Set `class_weights` under training instead.",
                "model",
            )
