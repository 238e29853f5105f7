"""The directory that `fit` writes: it is created, resumed, or rewritten for other arguments without losing a file."""

import hashlib
import json
import shutil
from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Self

from stopwell.core import git, layout
from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject, check_version, hash_files, read_json, write_json
from stopwell.data.readers.containers import split_archive_path
from stopwell.data.settings import list_file_settings, replace_file_settings
from stopwell.records.study_paths import StudyPaths
from stopwell.scaffold.init import OUTPUT_DIRECTORIES, derive_dataset_name
from stopwell.scaffold.params_generator import GeneratedParams
from stopwell.study.discovery import is_study
from stopwell.study.raw_params import read_params

DEFAULT_PARENT = Path("stopwell-studies")
FIT_FILE = "fit.json"
FIT_FORMAT = 1
ARCHIVE_DIRECTORY = Path(".stopwell/fits")
COPIED_TO_ARCHIVE = (layout.PARAMS, layout.PIPELINE, layout.LOCK, layout.ENCODERS, layout.REQUIREMENTS, layout.CUSTOM)
MOVED_TO_ARCHIVE = (*OUTPUT_DIRECTORIES, "blends", "data", layout.REPORT, layout.HTML_REPORT, layout.BEST_SUBMISSION)


@dataclass(frozen=True)
class FitRecord:
    """What `fit` last wrote into a study. It holds no row and no absolute path, so it is committed."""

    dataset_name: str
    fingerprint: str | None = None
    """The hash of the data and the arguments. It is None while the study's files are being written."""
    params: JsonObject | None = None
    """params.yaml as it was generated. Where the file now differs, the user has edited it."""

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        if not (directory / FIT_FILE).is_file():
            return None
        content = read_json(directory / FIT_FILE)
        check_version(content.pop("format", FIT_FORMAT), FIT_FORMAT)
        return cls(**content)

    def write(self, directory: Path) -> None:
        write_json(directory / FIT_FILE, {"format": FIT_FORMAT, **asdict(self)})


def compute_fingerprint(params: GeneratedParams, arguments: JsonObject) -> str:
    """Return a hash of `arguments` and of the content of the files that `params` reads, wherever they are."""
    files = {}
    for key, path in list_file_settings(params.settings).items():
        source, member = split_archive_path(Path(path))
        names = sorted(params.used_files.get(key, ())) if source.is_dir() else []
        content_hash = hash_files([source / name for name in names] if source.is_dir() else [source])
        files[key] = [str(member), *map(str, names), content_hash]
    # Mappings may mix numbers and strings as keys, which cannot be sorted until JSON has made strings of both.
    normalized = json.loads(json.dumps(replace_file_settings(arguments, files)))
    return hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).hexdigest()


def create_default_directory(target: object, fingerprint: str) -> tuple[Path, str]:
    """Return the directory for the study with `fingerprint`, and its dataset's name. Git ignores its parent."""
    dataset_name = derive_dataset_name(target[0] if isinstance(target, list) else str(target))
    git.add_lines(DEFAULT_PARENT / ".gitignore", ["*"])
    return (DEFAULT_PARENT / f"{dataset_name}-{fingerprint[:8]}").resolve(), dataset_name


def check_directory(directory: Path) -> None:
    """Raise unless `directory` is new, empty or written by `fit`."""
    if directory.exists() and not directory.is_dir():
        raise StopwellError(f"`directory` {directory} is a file.")
    if (directory / FIT_FILE).is_file() or not directory.exists():
        return
    if is_study(directory):
        raise StopwellError(
            f"`directory` {directory} holds a study that fit() did not write. Open it with stopwell.Study(directory), "
            "or name another directory."
        )
    if any(path.name not in (".stopwell", ".ipynb_checkpoints", ".DS_Store") for path in directory.iterdir()):
        raise StopwellError(f"`directory` {directory} holds other files. Name a new or empty directory.")


def archive_study(paths: StudyPaths, dataset_name: str) -> Path | None:
    """Move the study's data and outputs into a new directory that `Study` can open, and return it if there were any."""
    raw_paths = (layout.RAW / dataset_name, layout.RAW / f"{dataset_name}.dvc")
    moved_paths = [Path(path) for path in (*raw_paths, *MOVED_TO_ARCHIVE) if (paths.directory / path).exists()]
    if not moved_paths:
        return None
    candidates = (paths.directory / ARCHIVE_DIRECTORY / str(number) for number in count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    (archive / layout.RAW).mkdir(parents=True)
    for path in COPIED_TO_ARCHIVE:
        if (paths.directory / path).exists():
            (paths.directory / path).copy(archive / path, follow_symlinks=False)
    for path in moved_paths:
        shutil.move(paths.directory / path, archive / path)
    return archive


def _apply_edits(original: JsonObject, edited: JsonObject, target: JsonObject) -> None:
    """Change `target` in place as `original` was changed into `edited`."""
    for key in original.keys() - edited.keys():
        target.pop(key, None)
    for key, value in edited.items():
        if key in original and original[key] == value:
            continue
        if all(isinstance(section.get(key), dict) for section in (original, edited, target)):
            _apply_edits(original[key], value, target[key])
        else:
            target[key] = value


def merge_params(
    generated: JsonObject,
    previous: FitRecord,
    paths: StudyPaths,
    stated_keys: Collection[str],
    columns: Collection[str],
) -> tuple[JsonObject, JsonObject]:
    """Return `generated` with the previous fit's split, and the same with the user's edits of params.yaml too.

    Neither is inherited by another target or task. `stated_keys` are the keywords of this call, which override both.
    `columns` are those of the training rows, if they are known.
    """
    if previous.params is None or not paths.params_file.exists():
        return generated, generated
    name = previous.dataset_name
    previous_dataset = previous.params["datasets"][name]
    baseline = deepcopy(generated)
    dataset = baseline["datasets"][name]
    if any(dataset[key] != previous_dataset[key] for key in ("target", "task")):
        return generated, generated
    # With the same seed and key, each row stays in its split, so `stopwell diff` can pair the results.
    if "seed" not in stated_keys and dataset.get("seed", 0) != previous_dataset.get("seed", 0):
        dataset["seed"] = previous_dataset.get("seed", 0)
    previous_key = previous_dataset.get("key")
    if "key" in dataset and "key" not in stated_keys and previous_key and set(previous_key) <= set(columns):
        dataset["key"] = previous_key

    merged = deepcopy(baseline)
    _apply_edits(previous.params, read_params(paths.params_file) or {}, merged)
    if name not in merged.get("datasets", {}):
        raise StopwellError(
            f"{paths.params_file} no longer has the dataset {name}. Restore it, or name a new `directory`."
        )
    merged["datasets"][name] |= {key: dataset[key] for key in stated_keys if key in dataset}
    if "time_limit" in baseline:
        merged["time_limit"] = baseline["time_limit"]
    return baseline, merged
