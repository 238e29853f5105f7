"""`stopwell promote`: register a model in MLflow under an alias, unless it is worse than the one that holds it."""

import re

from stopwell.core import user_code
from stopwell.core.errors import StopwellError
from stopwell.records.run import list_trained_names
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.promotion_gate import check_promotion
from stopwell.tracking.server import translate_mlflow_errors
from stopwell.tracking.sync import list_current_parts


def promote_model(experiment: str, name: str | None, alias: str, force: bool, paths: StudyPaths) -> str:
    """Give the model of `experiment` the `alias` in the registered model `name`, and return the message to print.

    By default `name` is that of the dataset. With `force`, the model is promoted even if it fails the gate.
    """
    parts = list_current_parts(experiment, paths) if experiment in list_trained_names(paths) else []
    if "evaluation" not in parts:
        raise StopwellError(f"{experiment} has no evaluated model here. Run `dvc repro`, and name one of the study's.")
    _check_alias(alias)
    user_code.make_importable(paths.custom_directory)
    with translate_mlflow_errors():
        from stopwell.tracking.mirrors.experiments import ExperimentMirror
        from stopwell.tracking.registry import open_registered_model, register_version
        from stopwell.tracking.store import Store

        store = Store(paths)
        with ExperimentMirror.load(store, experiment, paths, parts) as mirror:
            mirror.complete()
        assert mirror.run
        model_name = name or mirror.record.settings["dataset"]
        uri = f"models:/{model_name}@{alias}"
        aliases = open_registered_model(store, model_name, is_named_by_user=bool(name)).aliases
        verdict = ""
        if alias in aliases:
            current_version = store.client.get_model_version(model_name, aliases[alias])
            if current_version.run_id == mirror.run.id:
                return f"{experiment} is {uri} already."
            verdict = check_promotion(store.client, current_version, experiment, force, paths)
        version = register_version(mirror.run, model_name, mirror.record, paths)
        store.client.set_registered_model_alias(model_name, alias, version)
    return f"{experiment} is now version {version} of {model_name}. {verdict}".rstrip() + f"\nLoad it as {uri}"


def _check_alias(alias: str) -> None:
    if not re.fullmatch(r"[\w-]+", alias, re.ASCII) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise StopwellError(
            f"an alias holds letters, digits, '-' and '_', and is neither `latest` nor a version; got {alias!r}."
        )
