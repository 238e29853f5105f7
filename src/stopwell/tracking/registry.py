"""Add a run's model to MLflow's model registry."""

import json

from mlflow import MlflowException
from mlflow.entities import ViewType
from mlflow.entities.model_registry import RegisteredModel
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from stopwell.core.errors import StopwellError
from stopwell.data.modalities import get_modality
from stopwell.inference.model import Model
from stopwell.records.results import PAIRING_FILE
from stopwell.records.run import Record
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.model_state import find_model, get_scores
from stopwell.tracking.models import package_model
from stopwell.tracking.runs import TrackedRun
from stopwell.tracking.store import Store
from stopwell.tracking.tags import NAME_TAG, PAIRING_TAG, PROJECT_TAG

LABEL_TYPES = {"whole": "long", "truth": "boolean", "text": "string"}


def open_registered_model(store: Store, name: str, is_named_by_user: bool) -> RegisteredModel:
    """Return the registered model `name`, which is created if it is missing. Raise if the project may not change it."""
    try:
        model = store.client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            raise
        return store.client.create_registered_model(name, store.owner_tags)
    _check_owner(store, model, is_named_by_user)
    return model


def _check_owner(store: Store, model: RegisteredModel, is_named_by_user: bool) -> None:
    """Raise unless `model` is this project's, or is no project's and the user has named it."""
    if store.is_owner(model.tags):
        return
    if PROJECT_TAG in model.tags:
        raise StopwellError(f"the registered model {model.name} belongs to another project. Choose another --name.")
    if not is_named_by_user and not _has_only_project_versions(store, model):
        raise StopwellError(
            f"this project did not create the registered model {model.name}. "
            "Choose another --name, or pass that name to add a version to it."
        )


def _has_only_project_versions(store: Store, model: RegisteredModel) -> bool:
    """Stopwell 0.2 did not tag registered models, so they are recognized by the runs of their latest versions."""
    experiment_ids = {experiment.experiment_id for experiment in store.list_experiments(ViewType.ALL)}
    run_ids = [version.run_id for version in model.latest_versions or ()]
    if not run_ids or not all(run_ids):
        return False
    runs = map(store.client.get_run, run_ids)
    return all(run.info.experiment_id in experiment_ids and NAME_TAG in run.data.tags for run in runs)


def register_version(run: TrackedRun, name: str, record: Record, paths: StudyPaths) -> str:
    """Register the model of `run` under `name`, with a signature that names its columns, and return the version.

    MLflow enforces a signature, which the run's logged model must not have. So the version's files are an artifact of
    the run, and the logged model links to the version.
    """
    client = run.client
    logged_model = find_model(run)
    assert logged_model
    model_directory = paths.find_model_directory(record.experiment)
    artifact_directory = f"promoted/{logged_model.model_id}"
    with package_model(logged_model, model_directory, record, *_build_schemas(Model(model_directory))) as directory:
        client.log_artifacts(run.id, str(directory), f"{artifact_directory}/model")
    # The gate needs this copy, since a later evaluation replaces the run's own artifacts.
    client.log_artifact(run.id, str(paths.get_results_directory(record.experiment) / PAIRING_FILE), artifact_directory)
    tags = {key: f"{value:.6g}" for key, value in get_scores(run).items()}
    tags |= {"experiment": record.experiment, PAIRING_TAG: f"{artifact_directory}/{PAIRING_FILE}"}
    source = f"{client.get_run(run.id).info.artifact_uri}/{artifact_directory}/model"
    version = str(client.create_model_version(name, source, run.id, tags).version)
    versions = [*json.loads(logged_model.tags.get(MLFLOW_MODEL_VERSIONS, "[]")), {"name": name, "version": version}]
    client.set_logged_model_tags(logged_model.model_id, {MLFLOW_MODEL_VERSIONS: json.dumps(versions)})
    return version


def _build_schemas(model: Model) -> tuple[Schema | None, Schema]:
    """Return the input and the output schema of `model`.

    Inputs have any type, since the model parses cells itself and MLflow would refuse integers with a missing value.
    """
    schema = model.schema
    inputs = None
    if get_modality(schema).is_tabular:
        inputs = Schema([ColSpec(AnyType(), column) for column in schema.columns])
    output_type = LABEL_TYPES.get(schema.label_type, "double") if model.classes else "double"
    return inputs, Schema([ColSpec(output_type, column) for column in schema.target_columns])
