"""Log a model so that it loads and serves anywhere: with its preprocessing, Stopwell's code and the user's."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import mlflow
from mlflow.entities import LoggedModel, LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema

from stopwell.core import layout, user_code
from stopwell.core.code_hash import PACKAGE_DIRECTORY
from stopwell.records.run import Record, get_part_directory
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.model_state import find_model
from stopwell.tracking.requirements import list_requirements
from stopwell.tracking.runs import TrackedRun
from stopwell.tracking.tags import MODEL_TAG
from stopwell.training.settings import Experiment

LOADER = "stopwell_loader"


def log_model(run: TrackedRun, model_directory: Path, record: Record) -> None:
    """Give `run` its one logged model, or upload that model's files again if they are missing.

    MLflow's `log_model` is avoided: it needs an active run, whose exit overwrites the run's status and end time.
    """
    client = run.client
    model = find_model(run)
    if model is None:
        tags = {key: value for key, value in run.tags.items() if key.startswith("mlflow.source.")}
        model = client.create_logged_model(run.experiment_id, record.experiment, run.id, tags, run.params)
        client.log_outputs(run.id, [LoggedModelOutput(model.model_id, 0)])
        run.update(tags={MODEL_TAG: model.model_uri})
    elif model.status == "READY" and any(
        file.path == "MLmodel" for file in client.list_logged_model_artifacts(model.model_id)
    ):
        return
    # It has no input schema: MLflow would refuse rows by position, texts alone, or a column in another case.
    with package_model(model, model_directory, record) as package_directory:
        client.log_model_artifacts(model.model_id, str(package_directory))
    client.finalize_logged_model(model.model_id, "READY")
    run.is_changed = True


@contextmanager
def package_model(
    model: LoggedModel,
    model_directory: Path,
    record: Record,
    inputs: Schema | None = None,
    outputs: Schema | None = None,
) -> Iterator[Path]:
    """Yield a temporary directory with the files of `model`, whose signature has these `inputs` and `outputs`."""
    with tempfile.TemporaryDirectory() as temporary:
        code_directory = Path(temporary, "code")
        part_directories = [get_part_directory(model_directory, name) for name in record.weights] or [model_directory]
        paths = StudyPaths(model_directory.parent.parent)
        _copy_code(part_directories, code_directory, paths)
        user_code_directories = [directory / layout.CUSTOM for directory in (code_directory, *part_directories)]
        mlflow.pyfunc.save_model(
            Path(temporary, "model"),
            loader_module=LOADER,
            data_path=str(model_directory),
            code_paths=[str(path) for path in code_directory.iterdir()],
            mlflow_model=Model(
                model.artifact_location, model.source_run_id, model_uuid=model.model_id, model_id=model.model_id
            ),
            # Inferring them takes seconds.
            pip_requirements=list_requirements(map(Record.load, part_directories), user_code_directories, paths),
            # MLflow copies the uv.lock of this directory, by default the project's, and prefers it to the requirements.
            uv_project_path=code_directory,
            signature=ModelSignature(inputs, outputs, ParamSchema([ParamSpec("probabilities", "boolean", False)])),
        )
        yield Path(temporary, "model")


@cache
def _zip_package() -> bytes:
    """Return Stopwell's code as one file, since a server takes a request for each."""
    content = io.BytesIO()
    with ZipFile(content, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
            archive.write(file, file.relative_to(PACKAGE_DIRECTORY.parent))
    return content.getvalue()


def _copy_code(part_directories: list[Path], code_directory: Path, paths: StudyPaths) -> None:
    code_directory.mkdir()
    (code_directory / "stopwell.zip").write_bytes(_zip_package())
    shutil.copyfile(Path(__file__).with_name("pyfunc.py"), code_directory / f"{LOADER}.py")
    # A model of format 1 holds no copy of the user's code, so it gets the study's.
    names = []
    for directory in part_directories:
        if not (directory / layout.CUSTOM).exists():
            names += Experiment.model_validate(Record.load(directory).settings).model_code
    for file in user_code.list_model_files(names, paths.custom_directory):
        destination = code_directory / file.relative_to(paths.directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
