"""Add a caller's estimators to params.yaml, as experiments that are validated like the study's others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Protocol

from stopwell.api.arguments import convert_to_plain_value
from stopwell.core.errors import StopwellError, format_unknown_choice, prefix_errors
from stopwell.core.files import JsonObject
from stopwell.core.names import NAME, NAME_RULE
from stopwell.models.estimators.args import describe_estimator
from stopwell.records.study_paths import StudyPaths
from stopwell.study.params import load_study
from stopwell.study.secrets import check_no_secrets
from stopwell.sweeps.params_editor import parse_params, rewrite_params, write_params_text

SHARED_KEYS = ("seed", "folds", "refit")
"""A new experiment takes these from the dataset's first one, so that both are scored on the same rows."""


class SupportsParams(Protocol):
    def get_params(self, deep: bool = ...) -> dict[str, object]: ...


type Estimator = SupportsParams | str | Mapping[str, object]
"""A scikit-learn-compatible instance, a value of the key `model`, or an experiment's keys."""


def _describe_experiment(estimator: Estimator) -> JsonObject:
    if isinstance(estimator, str):
        return {"model": estimator}
    if isinstance(estimator, Mapping):
        return {key: convert_to_plain_value(value) for key, value in estimator.items()}
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise StopwellError(f"expected an estimator instance, a model's name or a dict of settings, got {estimator!r}.")
    return describe_estimator(estimator)


def describe_estimators(estimators: Mapping[str, Estimator]) -> dict[str, JsonObject]:
    """Return the settings of an experiment for each of `estimators`, by name."""
    if not isinstance(estimators, Mapping):
        raise StopwellError(f"`estimators` must map a name to each estimator, got {type(estimators).__name__}.")
    experiments = {}
    for name, estimator in estimators.items():
        with prefix_errors(f"estimators[{name!r}]"):
            if not (isinstance(name, str) and NAME.fullmatch(name)):
                raise StopwellError(NAME_RULE)
            experiments[name] = _describe_experiment(estimator)
    return experiments


def _insert_experiments(params: JsonObject, experiments: dict[str, JsonObject], dataset: str | None) -> JsonObject:
    datasets = list(params["datasets"])
    if dataset is None and len(datasets) > 1:
        raise StopwellError(f"the study has several datasets, so name one as `dataset`: {', '.join(datasets)}.")
    dataset = dataset or datasets[0]
    if dataset not in datasets:
        raise StopwellError(format_unknown_choice("dataset", dataset, datasets))
    first: JsonObject = next(
        (settings for settings in params["experiments"].values() if settings["dataset"] == dataset), {}
    )
    shared_settings = {key: first[key] for key in SHARED_KEYS if key in first}
    extended = deepcopy(params)
    for name, settings in experiments.items():
        extended["experiments"][name] = {"dataset": dataset, **shared_settings, **settings}
    return extended


@contextmanager
def add_experiments(experiments: dict[str, JsonObject], dataset: str | None, paths: StudyPaths) -> Iterator[None]:
    """Write `experiments` on `dataset` into params.yaml, replacing any of the same name. The block runs them.

    If they are invalid or the block fails, params.yaml is restored, so that the rest of the study still runs. After an
    interrupt they stay, and so can resume.
    """
    if not experiments:
        yield
        return
    load_study(paths.params_file)
    original_text = paths.params_file.read_bytes().decode()
    text = rewrite_params(original_text, _insert_experiments(parse_params(original_text), experiments, dataset))
    write_params_text(paths.params_file, text)
    try:
        check_no_secrets(paths.params_file)
        load_study(paths.params_file)
        yield
    except StopwellError:
        if paths.params_file.read_bytes().decode() == text:
            write_params_text(paths.params_file, original_text)
        raise
