"""What an estimator reads and accepts, and the settings that each fit gives it."""

import inspect
from collections.abc import Iterator

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, TargetTags, get_tags

from stopwell.core.system_resources import count_cores

COLUMN_PARAMETERS = (
    "cat_features",
    "categorical_feature",
    "categorical_features",
    "categorical_mask",
    "feature_weights",
    "ignored_features",
    "interaction_constraints",
    "interaction_cst",
    "monotone_constraints",
    "monotonic_cst",
    "text_features",
)
"""Parameters that refer to the columns of the table. In an encoded matrix they would refer to other values."""
COLUMN_FREE_VALUES = ("auto", "from_dtype", "pairwise", "no_interactions")
SEED_PARAMETERS = ("random_state", "random_seed", "seed")
WRAPPED_PARAMETERS = ("estimator", "regressor")
SEED_MODULUS = 2**31


def get_library(component: object) -> str:
    """Return the top-level module that defines the class of `component`."""
    return type(component).__module__.partition(".")[0]


def iterate_components(value: object) -> Iterator[BaseEstimator]:
    """Yield `value` if it is an estimator or a transformer, and then each one that is nested in its parameters."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_components(item)
    elif hasattr(value, "get_params") and not inspect.isclass(value):
        yield value
        yield from iterate_components(list(value.get_params(deep=False).values()))


def read_tags(estimator: BaseEstimator) -> Tags:
    """Return the tags of `estimator`, or the defaults if it does not inherit from `BaseEstimator`."""
    try:
        return get_tags(estimator)
    except AttributeError:
        return Tags(getattr(estimator, "_estimator_type", None), TargetTags(required=True))


def is_classifier(estimator: BaseEstimator) -> bool | None:
    """Return whether `estimator` is a classifier and not a regressor, or None if nothing says which it is."""
    estimator_type = read_tags(estimator).estimator_type
    if estimator_type in ("classifier", "regressor"):
        return estimator_type == "classifier"
    return True if hasattr(estimator, "predict_proba") else None


def needs_all_targets(estimator: BaseEstimator) -> bool:
    """Return whether `estimator` takes only a matrix of several targets, as a chain does."""
    return not read_tags(get_final_step(estimator)).target_tags.single_output


def get_final_step(estimator: BaseEstimator) -> BaseEstimator:
    return get_final_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def _encodes_columns(component: BaseEstimator) -> bool:
    """Return whether `component` is a step that selects columns or encodes strings. The user's own step may."""
    if not hasattr(component, "transform") or hasattr(component, "predict"):
        return False
    input_tags = read_tags(component).input_tags
    is_user_code = get_library(component) != "sklearn" or hasattr(component, "func")
    return isinstance(component, ColumnTransformer) or input_tags.categorical or input_tags.string or is_user_code


def has_column_encoder(estimator: BaseEstimator) -> bool:
    return any(map(_encodes_columns, iterate_components(estimator)))


def needs_frame(estimator: BaseEstimator) -> bool:
    """Return whether `estimator` encodes a table's columns itself, or has a parameter that refers to them."""
    for component in iterate_components(estimator):
        parameters = component.get_params(deep=False)
        for name in COLUMN_PARAMETERS:
            value = parameters.get(name)
            if value is not None and not (isinstance(value, str) and value in COLUMN_FREE_VALUES):
                return True
    return has_column_encoder(estimator)


def reads_texts(estimator: BaseEstimator) -> bool:
    """Return whether the first step of `estimator` takes a sequence of strings, as a text vectorizer does."""
    for component in iterate_components(estimator):
        if isinstance(component, ColumnTransformer):
            return False
        if hasattr(component, "build_analyzer"):
            return True
    return False


def find_weight_parameter(estimator: BaseEstimator) -> str | None:
    """Return the keyword of `estimator.fit` that brings row weights to the final model, or None if none does."""
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        keyword = find_weight_parameter(final_step)
        return keyword and f"{step_name}__{keyword}"
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters:
        return "sample_weight"
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    for name in WRAPPED_PARAMETERS:
        if hasattr(wrapped := getattr(estimator, name, None), "fit"):
            return find_weight_parameter(wrapped)
    members = [member for _, member in getattr(estimator, "estimators", ()) if member != "drop"]
    keywords = set(map(find_weight_parameter, members))
    return "sample_weight" if keywords == {"sample_weight"} else None


def configure_estimator(estimator: BaseEstimator, seed: int) -> None:
    """Seed every component of `estimator`, and keep the boosting libraries from printing and from writing files.

    A seed that the user set is offset by `seed`. Seed 0 then reproduces the user's model, and other seeds differ.
    """
    for component in {id(component): component for component in iterate_components(estimator)}.values():
        parameters = component.get_params(deep=False)
        seeds = {
            name: parameters[name] for name in SEED_PARAMETERS if isinstance(parameters.get(name), int | np.integer)
        }
        updates: dict[str, object] = {name: (int(value) + seed) % SEED_MODULUS for name, value in seeds.items()}
        library = get_library(component)
        # CatBoost's `get_params` omits the parameters that are not set.
        if not seeds and (library == "catboost" or "random_state" in parameters):
            updates["random_state"] = seed
        if library == "catboost":
            updates |= {"allow_writing_files": False, "thread_count": parameters.get("thread_count", count_cores())}
            if parameters.keys().isdisjoint(("verbose", "silent", "logging_level")):
                updates["logging_level"] = "Silent"
        elif library == "lightgbm":
            updates["n_jobs"] = parameters["n_jobs"] or count_cores()
            if parameters.keys().isdisjoint(("verbose", "verbosity")):
                updates["verbosity"] = -1
        if updates:
            component.set_params(**updates)
