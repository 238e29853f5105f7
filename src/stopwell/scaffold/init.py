"""`stopwell init`: write a study, set up git and DVC, and put the data under DVC. Nothing is overwritten."""

import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from stopwell.core import git, layout
from stopwell.core.errors import SettingError, StopwellError, rewrite_setting_names
from stopwell.core.files import JsonObject
from stopwell.core.names import NAME
from stopwell.core.settings import format_validation_error
from stopwell.core.yaml_locations import format_inline_yaml
from stopwell.data.readers.containers import split_archive_path
from stopwell.data.settings import Dataset, ReadOptions, list_file_settings
from stopwell.records.study_paths import RELATIVE_PATHS
from stopwell.scaffold.params_generator import GeneratedParams, format_time_limit, infer_params
from stopwell.scaffold.project_files import (
    TEMPLATE_DIRECTORY,
    WORKFLOW,
    build_requirement_files,
    read_template,
    render_workflow,
)
from stopwell.stages import template
from stopwell.study.discovery import is_study
from stopwell.study.params import list_external_files

STUDY_FILES = (
    layout.PARAMS,
    "dvc.yaml",
    "dvc.lock",
    layout.REQUIREMENTS,
    layout.REPORT,
    layout.HTML_REPORT,
    layout.BEST_SUBMISSION,
)
OUTPUT_DIRECTORIES = (layout.PLANS, "models", "predictions", "results", "submissions")
WORKFLOW_REQUIREMENTS_DIRECTORY = Path(".github/stopwell")
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
DVC_PROJECT_FILES = {
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
}
TRACKING_INSTRUCTIONS = """
Put this around the training in your script:
  with stopwell.track("net", params=params) as run:
      ...
      run.score("valid", ids=ids, labels=labels, logits=logits)
Run it and commit results/. After a change, run it again, and then `stopwell diff`.
For a study beside it, name the data with --train."""
FLAGS = {key: f"--{key.replace('_', '-')}" for key in (*Dataset.model_fields, *ReadOptions.model_fields, "time_limit")}
"""The command-line flag of each setting."""


@dataclass
class DataCopy:
    destination: Path
    """Relative to the study."""
    files: set[PurePosixPath] = field(default_factory=set)
    """The files that the dataset reads, if the source is a directory. Its other files are not copied."""


def create_study(
    directory: Path,
    user_settings: JsonObject,
    dataset_name: str | None,
    quick: bool = False,
    time_limit: float | None = None,
) -> None:
    """Write a study in `directory`, and print what was inferred.

    `user_settings` is the dataset's section of params.yaml. If it is empty, write the quick study or, in an existing
    project, only the files that tracked scripts need. `dataset_name` defaults to the name of `directory`.
    """
    if user_settings and "train" not in user_settings:
        raise StopwellError("name the training data with --train, or give no option for the quick study.")
    if dataset_name and not NAME.fullmatch(dataset_name):
        raise StopwellError(
            f"--name must start with a letter and have up to 64 letters, digits, '-' and '_', got {dataset_name!r}."
        )
    dataset_name = dataset_name or derive_dataset_name(directory.resolve().name)
    if _is_existing_project(directory):
        if not user_settings and time_limit is not None:
            raise StopwellError("--time-limit is a study's setting, so name its training data with --train.")
        if not user_settings:
            _add_tracking_files(directory)
            return
        print(f"{directory} already has files with a study's file names, so the study goes in a subdirectory.")
        directory /= "study"
    _check_no_conflicts(directory, dataset_name)

    if user_settings:
        with translate_setting_errors(FLAGS):
            params = infer_params(user_settings, quick, time_limit)
        check_outside_data(params, directory)
        file_settings, copies = plan_copies(params, dataset_name, directory)
        params_text = params.render_yaml(dataset_name, file_settings)
        findings = [*params.findings, params.duration_sentence]
    else:
        file_settings = {}
        copies = {}
        with translate_setting_errors(FLAGS):
            params_text = format_time_limit(time_limit) + read_template("quick.yaml")
        findings = ["No data was named, so this is the quick study."]

    first_new_directory = next((path for path in reversed((directory, *directory.parents)) if not path.exists()), None)
    try:
        write_study_files(directory, params_text, copies, file_settings)
        _set_up_git_and_dvc(directory.resolve(), layout.RAW / dataset_name if copies else None)
    except BaseException:
        if first_new_directory:
            shutil.rmtree(first_new_directory, ignore_errors=True)
        raise
    print(*findings, sep="\n")
    cd_command = "" if directory.resolve() == Path.cwd() else f"cd {shlex.quote(str(directory))} && "
    print(f"\nWrote {directory / layout.PARAMS}. Check it, then run:\n  {cd_command}dvc repro")


def derive_dataset_name(text: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", text.lower())
    return re.sub(r"^[^a-z]+", "", slug).strip("-")[:64] or "data"


def _is_existing_project(directory: Path) -> bool:
    """Return whether `directory` is in a git repository, is not a study, and uses some of a study's file names."""
    study_names = [layout.PARAMS, "dvc.yaml", layout.REQUIREMENTS, "results", "models"]
    return (
        not is_study(directory)
        and any((directory / str(name)).exists() for name in study_names)
        and bool(git.find_repository_root(directory))
    )


def _add_tracking_files(directory: Path) -> None:
    """Add what tracked scripts need: the workflow, its requirements, and .gitignore entries for MLflow's store."""
    git_root = git.find_repository_root(directory) or directory
    workflow = render_workflow(WORKFLOW_REQUIREMENTS_DIRECTORY.as_posix(), PYTHON_VERSION, installed=True)
    files = {WORKFLOW: workflow.encode()}
    if not (git_root / WORKFLOW).exists():
        files |= {
            WORKFLOW_REQUIREMENTS_DIRECTORY / name: content for name, content in build_requirement_files().items()
        }
    added_paths = [str(path) for path in files if not (git_root / path).exists()]
    for path, content in files.items():
        _write_if_missing(git_root / path, content)
    patterns = (*layout.GITIGNORE_PATTERNS, layout.HTML_REPORT.name)
    git.add_lines(directory / ".gitignore", [f"/{pattern}" for pattern in patterns])
    print(f"Nothing of yours was changed. Added: {', '.join([*added_paths, 'any lines that .gitignore lacked'])}.")
    if git.is_successful(directory, "check-ignore", "-q", f"{RELATIVE_PATHS.get_results_directory('net')}/"):
        print("Git ignores results/ here, and `stopwell diff` needs it committed. Remove it from .gitignore.")
    print(TRACKING_INSTRUCTIONS)


def _check_no_conflicts(directory: Path, dataset_name: str) -> None:
    """Raise `StopwellError` if `directory` has a file that `init`, or later the pipeline, would overwrite."""
    if directory.exists() and not directory.is_dir():
        raise StopwellError(f"{directory} is a file. Name a directory.")
    data_paths = [layout.RAW / dataset_name, layout.RAW / f"{dataset_name}.dvc", Path("data", dataset_name)]
    paths = map(str, [*STUDY_FILES, *data_paths, *OUTPUT_DIRECTORIES])
    if conflicts := [path for path in paths if (directory / path).exists()]:
        raise StopwellError(
            f"{directory} already holds {', '.join(conflicts)}, and init overwrites nothing. Name a new directory, "
            f"or add a dataset to an existing study in its {layout.PARAMS}."
        )


@contextmanager
def translate_setting_errors(spellings: Mapping[str, str]) -> Iterator[None]:
    """Raise an invalid setting in the block as a `StopwellError` that names it by its entry in `spellings`."""
    with rewrite_setting_names(spellings):
        try:
            yield
            return
        except ValidationError as error:
            key_path, message = format_validation_error(error.errors()[0])
        except SettingError as error:
            key_path = error.path
            message = str(error)
        key = next((key for key in reversed(key_path) if key in spellings and key != "read"), None)
        name = spellings.get(str(key), "")
        raise StopwellError(message if message.startswith(f"{name} ") or not name else f"{name}: {message}")


def _is_tracked_by_dvc(data_path: Path, directory: Path) -> bool:
    """Return whether a DVC project that encloses the study's `directory` already tracks `data_path`."""
    dvc_root = next((path for path in directory.resolve().parents if (path / ".dvc").is_dir()), None)
    if dvc_root is None or not data_path.is_relative_to(dvc_root) or data_path.is_relative_to(directory.resolve()):
        return False
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    with suppress(DvcException), Repo(str(dvc_root)) as repository:
        return any(data_path.is_relative_to(output.fs_path) for output in repository.index.outs)
    return False


def check_outside_data(params: GeneratedParams, directory: Path) -> None:
    """Raise `StopwellError` if the study's `directory` is inside the directory of its training or test rows."""
    for key in ("train", "test"):
        if isinstance(params.settings.get(key), str):
            path, _ = split_archive_path(Path(params.settings[key]))
            if directory.resolve().is_relative_to(path.resolve()):
                raise StopwellError(
                    f"the study {directory} would be inside its own data, {path}. Name another directory."
                )


def plan_copies(
    params: GeneratedParams, dataset_name: str, directory: Path | None = None
) -> tuple[dict[str, str], dict[Path, DataCopy]]:
    """Return each file setting's path relative to the study, and what to copy from each source path.

    With the study's `directory`, a source that an enclosing DVC project tracks is not copied.
    """
    file_settings: dict[str, str] = {}
    copies: dict[Path, DataCopy] = {}
    for key, stated_path in list_file_settings(params.settings).items():
        path, archive_member = split_archive_path(Path(stated_path))
        source = path.resolve()
        # DVC would interpolate a ${...} in a path, so such a source is copied under another name.
        if directory and "$" not in str(source) and _is_tracked_by_dvc(source, directory):
            relative_path = os.path.relpath(path.absolute(), directory.absolute())
            file_settings[key] = Path(relative_path, archive_member).as_posix()
            continue
        if source not in copies:
            file_name = Path(os.path.abspath(path)).name or key  # noqa: PTH100
            destination = layout.RAW / dataset_name / file_name.replace("$", "_")
            if any(destination == copy.destination for copy in copies.values()):
                destination = destination.with_name(f"{key}-{destination.name}")
            copies[source] = DataCopy(destination)
        copies[source].files.update(params.used_files.get(key, ()))
        file_settings[key] = (copies[source].destination / archive_member).as_posix()
    return file_settings, copies


def _copy_data(source: Path, destination: Path, files: Iterable[PurePosixPath]) -> None:
    if source.is_dir():
        destination.mkdir(parents=True, exist_ok=True)
        for file in files:
            (destination / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, destination / file)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)


def write_study_files(
    directory: Path, params_text: str, copies: dict[Path, DataCopy], file_settings: dict[str, str]
) -> None:
    for source, copy in copies.items():
        _copy_data(source, directory / copy.destination, copy.files)
    contents = {
        str(layout.PARAMS): params_text.encode(),
        "README.md": read_template("README.md").encode(),
        **build_requirement_files(),
    }
    for name, content in contents.items():
        _write_if_missing(directory / name, content)
    for name in ("gitignore", "dvcignore", "gitattributes"):
        git.add_lines(directory / f".{name}", read_template(name).splitlines())
    template.write_pipeline(directory, list_external_files(file_settings.values(), directory))


def _write_if_missing(path: Path, content: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _set_up_git(directory: Path) -> Path:
    """Return the root of the repository for the absolute `directory`, which becomes one unless it can join one."""
    git_root = git.find_repository_root(directory)
    # A directory that the enclosing repository ignores needs a separate repository.
    if git_root is None or git.is_successful(directory, "check-ignore", "-q", str(layout.PARAMS)):
        git_root = directory
        git.run_command(git_root, "init", "-q", "-b", "main")
    return git_root


def _write_workflow(directory: Path, git_root: Path) -> None:
    workflow = render_workflow(directory.relative_to(git_root).as_posix(), PYTHON_VERSION, installed=True)
    _write_if_missing(git_root / WORKFLOW, workflow.encode())


def _write_plot_templates(dvc_root: Path) -> None:
    for plot_template in TEMPLATE_DIRECTORY.glob("*.json"):
        _write_if_missing(dvc_root / ".dvc/plots" / plot_template.name, plot_template.read_bytes())


def _write_dvc_project(directory: Path) -> None:
    """Write the files that `dvc init` does. Unlike that command, this stages nothing in git."""
    for name, content in DVC_PROJECT_FILES.items():
        _write_if_missing(directory / name, content.encode())


def set_up_standalone_project(directory: Path, dataset_name: str) -> None:
    """Make the absolute `directory` a DVC project of its own. Nothing outside it changes, nor does git's index.

    The next `dvc repro` hashes and caches the dataset's files, as `dvc add` would, without another start of DVC.
    """
    pointer = f"outs:\n- hash: md5\n  path: {format_inline_yaml(dataset_name)}\n"
    _write_if_missing(directory / layout.RAW / f"{dataset_name}.dvc", pointer.encode())
    if _set_up_git(directory) == directory:
        _write_workflow(directory, directory)
    _write_dvc_project(directory)
    _write_plot_templates(directory)


def _set_up_git_and_dvc(directory: Path, data_path: Path | None) -> None:
    """Join or create a git repository and a DVC project for the absolute `directory`, and track its `data_path`."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.ERROR)
    git_root = _set_up_git(directory)
    _write_workflow(directory, git_root)
    ancestors = [path for path in (directory, *directory.parents) if path.is_relative_to(git_root)]
    dvc_root = next((path for path in ancestors if (path / ".dvc").is_dir()), None)
    if dvc_root is None:
        dvc_root = directory
        _write_dvc_project(dvc_root)
    elif dvc_root != directory:
        git.add_lines(dvc_root / ".gitignore", [f"/{pattern}" for pattern in layout.GITIGNORE_PATTERNS])
    _write_plot_templates(dvc_root)
    if not data_path:
        return
    try:
        with Repo(str(dvc_root)) as repository:
            repository.add(str(directory / data_path))
    except DvcException as error:
        raise StopwellError(f"DVC could not set up the study: {error}") from None
