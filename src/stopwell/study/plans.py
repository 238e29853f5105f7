"""What each stage depends on: its settings, and the hashes of the data and the code that they name."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

import yaml

from stopwell.core import layout, user_code
from stopwell.core.code_hash import PACKAGE_DIRECTORY, get_library_versions
from stopwell.core.directories import list_files
from stopwell.core.files import JsonObject, hash_files
from stopwell.data.readers.containers import split_archive_path
from stopwell.data.settings import SPLIT_KEYS, Dataset
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths
from stopwell.study.code_lock import CodeDigest, CodeLock
from stopwell.study.encoders import apply_encoder_pins
from stopwell.study.params import StudySettings
from stopwell.training.settings import Experiment

type Plan = Mapping[str, object]


class FetchPlan(TypedDict):
    dataset: JsonObject
    """The fields of `Dataset` that affect reading."""
    hashes: dict[str, str]
    """The hash of each file or directory, by the key that names it."""


class TrainPlan(TypedDict):
    settings: JsonObject
    """Only the fields of `Experiment` that params.yaml sets, since the defaults depend on the data."""
    dataset: JsonObject
    custom_code_hash: str | None
    model_code_hash: str | None
    time_limit: NotRequired[float]


class CodePlan(TypedDict):
    code_hash: str
    pins: list[str]
    """The requirement lines of the libraries that the stage uses."""


class RunHashes(TypedDict):
    """The fields of `RunIdentity` that do not come from params.yaml."""

    experiment: str
    data_hash: str
    code_hash: str
    libraries: dict[str, str]


def _hash_data(path: Path) -> str:
    """Return the hash of the file, the directory or the enclosing archive at `path`."""
    container, _ = split_archive_path(path)
    if container.is_file():
        return hash_files([container])
    files = list_files(container)
    names = "\n".join(file.relative_to(container).as_posix() for file in files)
    return hashlib.sha256(f"{names}\n{hash_files(files)}".encode(errors="surrogateescape")).hexdigest()


def build_fetch_plan(dataset: Dataset, paths: StudyPaths) -> FetchPlan:
    excluded_keys = set(SPLIT_KEYS)
    if "test" not in dataset.files:  # It is then the fraction that the split stage holds out.
        excluded_keys.add("test")
    hashes = {key: _hash_data(paths.directory / path) for key, path in dataset.files.items()}
    return {"dataset": dataset.model_dump(exclude_defaults=True, exclude=excluded_keys), "hashes": hashes}


def _hash_data_pointers(dataset: Dataset, study_directory: Path) -> dict[str, list[str]]:
    """Return the hashes in the .dvc files that track the dataset's files. Git holds these where it lacks the data."""
    pointers = {}
    for path in map(Path, dataset.files.values()):
        for pointer in (Path(f"{tracked}.dvc") for tracked in (path, *path.parents) if tracked.name not in ("", "..")):
            if (study_directory / pointer).is_file():
                outputs = yaml.safe_load((study_directory / pointer).read_bytes()).get("outs", ())
                pointers[pointer.as_posix()] = [output.get("md5") for output in outputs]
    return pointers


def _build_split_plan(dataset: Dataset, paths: StudyPaths) -> JsonObject:
    plan = dataset.model_dump(exclude_defaults=True)
    if pointers := _hash_data_pointers(dataset, paths.directory):
        plan["data_pointers"] = pointers
    return plan


def _list_user_code(experiment: Experiment, dataset: Dataset) -> list[user_code.ImportSpec | str]:
    training_specs = [*experiment.callbacks, *experiment.training.user_code_specs.values()]
    uses: list[user_code.ImportSpec | str] = [*experiment.model_code, *(spec.use for spec in training_specs)]
    if dataset.user_metric:
        uses.append(dataset.user_metric)
    return uses


def build_train_plan(experiment: Experiment, dataset: Dataset, code_directory: Path) -> TrainPlan:
    dataset_settings = dataset.model_dump(exclude_defaults=True, exclude=set() if dataset.user_metric else {"metric"})
    return {
        "settings": experiment.model_dump(exclude_unset=True),
        "dataset": dataset_settings | {"valid": dataset.valid, "seed": dataset.seed},
        "custom_code_hash": user_code.hash_dependencies(_list_user_code(experiment, dataset), code_directory),
        "model_code_hash": user_code.hash_model_files(experiment.model_code, code_directory),
    }


def build_settings_plans(study: StudySettings, paths: StudyPaths) -> dict[Path, Plan]:
    """Return, by relative path, the plans that follow from params.yaml and custom/. Those of fetch need the data."""
    plans: dict[Path, Plan] = {}
    limit_plan = {"time_limit": study.time_limit} if study.time_limit else {}
    for name, dataset in study.datasets.items():
        plans[RELATIVE_PATHS.get_plan_file("split", name)] = _build_split_plan(dataset, paths)
    for name, experiment in study.experiments.items():
        dataset = study.datasets[experiment.dataset]
        train_plan = build_train_plan(apply_encoder_pins(experiment, paths), dataset, paths.custom_directory)
        plans[RELATIVE_PATHS.get_plan_file("train", name)] = {**train_plan, **limit_plan}
    for name, blend in study.blends.items():
        plans[RELATIVE_PATHS.get_plan_file("blend", name)] = {"settings": blend.model_dump()}
    plans[RELATIVE_PATHS.get_plan_file("report", "study")] = {
        "experiments": list(study.experiments),
        "blends": list(study.blends),
        "submit": [dataset.submit for dataset in study.datasets.values()],
        **limit_plan,
    }
    return plans


def _read_requirements(file: Path) -> list[str]:
    if not file.exists():
        return []
    return [line.partition(" #")[0].strip() for line in file.read_text(encoding="utf-8").splitlines()]


def _build_code_plan(digest: CodeDigest, requirements: list[str], has_user_code: bool = False) -> CodePlan:
    """With `has_user_code`, the stage may need any of `requirements`."""
    pattern = r"(?!#|.*stopwell)." if has_user_code else rf"(?i)({'|'.join(digest.libraries)})(?![\w-])"
    return {"code_hash": digest.hash, "pins": sorted(line for line in requirements if re.match(pattern, line))}


def build_code_plans(
    study: StudySettings, paths: StudyPaths, repository_root: Path, cache_file: Path | None = None
) -> tuple[dict[Path, Plan], CodeLock]:
    """Return, by relative path, the plans of the stages' code and libraries, and the lock that has their digests.

    A study without a requirements.txt lies in Stopwell's own repository, and runs the code at `repository_root`.
    """
    constraints_file = repository_root / layout.CONSTRAINTS
    if not paths.requirements_file.exists() and constraints_file.exists():
        requirements = _read_requirements(constraints_file)
        lock = CodeLock(paths, repository_root / "src/stopwell", cache_file)
    else:
        requirements = _read_requirements(paths.requirements_file)
        lock = CodeLock(paths, PACKAGE_DIRECTORY, cache_file)
    plans: dict[Path, Plan] = {}
    for stage in layout.STAGES:
        if stage not in ("check", "train"):
            plans[RELATIVE_PATHS.get_code_plan_file(stage)] = _build_code_plan(lock.get_digest(stage), requirements)
    for name, experiment in study.experiments.items():
        has_user_code = bool(_list_user_code(experiment, study.datasets[experiment.dataset]))
        plan = _build_code_plan(lock.get_digest("train", experiment), requirements, has_user_code)
        plans[RELATIVE_PATHS.get_code_plan_file("train", name)] = plan
    return plans, lock


def compute_run_identity(name: str, experiments: list[Experiment], paths: StudyPaths) -> RunHashes:
    """Return the hashes of the data and the code of a run that trains `experiments`, which share one dataset."""
    digest = CodeLock(paths).get_digest("train", *experiments)
    libraries = set(digest.libraries)
    for experiment in experiments:
        libraries.update(experiment.network.list_libraries(paths.custom_directory))
    return {
        "experiment": name,
        "data_hash": hash_files(paths.get_train_valid_files(experiments[0].dataset)),
        "code_hash": digest.hash,
        "libraries": get_library_versions(sorted(libraries)),
    }
