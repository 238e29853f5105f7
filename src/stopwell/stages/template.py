"""A study's dvc.yaml. Every study has the same stages; each depends on its code through a plan that `check` writes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML

from stopwell.core import layout
from stopwell.core.code_hash import PACKAGE_DIRECTORY
from stopwell.core.directories import has_linked_directory
from stopwell.core.files import JsonObject, write_text
from stopwell.core.yaml_locations import format_inline_yaml
from stopwell.records.results import CONFUSION_FILE, CURVES_FILE, METRICS_FILE, PAIRING_FILE
from stopwell.records.run import RECORD_FILE
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths

HEADER = "# Written by `python -m stopwell.template`. To add or change experiments, edit params.yaml.\n"
CHECK_STAGE_LINE = "\n  check:\n"
ALWAYS_CHANGED_LINE = "    always_changed: true  # while raw/ or custom/ holds a link to a folder\n"
EXTERNAL_DEPENDENCIES = re.compile(
    r"(?m)^    - raw\n((?:    - .*\n)*?)(?=    - (?:requirements.txt|\S*src/stopwell)\n)"
)
"""In the dependencies of `check`, those between raw/ and Stopwell's code or pins, which come last."""


def _format_paths(*paths: Path) -> list[str]:
    return [path.as_posix() for path in paths]


def _build_uncached_output(path: Path, **options: str) -> JsonObject:
    """Return the entry of an output that git holds in place of DVC's cache."""
    return {path.as_posix(): {"cache": False, **options}}


def build_pipeline(repository_prefix: str | None, external_files: Sequence[str] = ()) -> JsonObject:
    """Return the content of dvc.yaml.

    `repository_prefix` is the path from the study to Stopwell's repository, empty or ending in a slash. It is None for
    a study that uses the installed package. `external_files` are the data files that lie outside the study.
    """
    paths = RELATIVE_PATHS
    key = "${key}"
    dataset = "${item.dataset}"
    results_directory = paths.get_results_directory(key)
    source_directory = paths.get_source_file(key, "train").parent

    def build_stage(name: str, section: str | None, dependencies: list[Path], **entries: object) -> JsonObject:
        """With a `section` of params.yaml, DVC runs the stage once for each of its keys."""
        if repository_prefix is None:
            command = f"stopwell stage {name}"
            package_files = [layout.REQUIREMENTS.name]
        else:
            command = f"python {repository_prefix}pipeline/{name}.py"
            package_files = [f"{repository_prefix}src/stopwell", f"{repository_prefix}{layout.CONSTRAINTS}"]
        code_files = package_files if name == "check" else _format_paths(paths.get_code_plan_file(name, key))
        stage = {
            "cmd": f"{command} {key}" if section else command,
            "deps": [*_format_paths(*dependencies), *code_files],
            **entries,
        }
        return {"foreach": f"${{{section}}}", "do": stage} if section else stage

    def list_split_files(name: str) -> list[Path]:
        return [paths.get_split_file(name, split) for split in ("train", "valid", "test")]

    def list_prediction_outputs(predictions_file: Path) -> list[str | JsonObject]:
        cached_files = _format_paths(predictions_file, predictions_file.with_suffix(".csv"))
        return [*cached_files, _build_uncached_output(results_directory / PAIRING_FILE)]

    # Plot templates go by name, from .dvc/plots, since DVC resolves a path against the directory of its command.
    # Each entry is built anew, since YAML would write a shared object as an anchor.
    def build_confusion_plot() -> JsonObject:
        file = results_directory / CONFUSION_FILE
        return _build_uncached_output(file, template="stopwell-confusion", x="predicted", y="rows")

    curves_file = results_directory / CURVES_FILE
    curves_plot = _build_uncached_output(curves_file, template="stopwell-curves", x="epoch", y="valid_loss")
    stages = {
        # `persist` keeps it out of the run cache, which may pair params with plans that were made just before an edit.
        "check": build_stage(
            "check",
            None,
            [layout.CUSTOM, layout.RAW, *map(Path, external_files)],
            params=[{str(layout.PARAMS): None}],
            outs=[{layout.PLANS.name: {"persist": True}}, {layout.ENCODERS.name: {"cache": False, "persist": True}}],
        ),
        "fetch": build_stage(
            "fetch", "datasets", [paths.get_plan_file("fetch", key)], outs=_format_paths(source_directory)
        ),
        "split": build_stage(
            "split",
            "datasets",
            [paths.get_plan_file("split", key), source_directory],
            outs=[*_format_paths(*list_split_files(key)), _build_uncached_output(paths.get_summary_file(key))],
        ),
        "train": build_stage(
            "train",
            "experiments",
            [paths.get_plan_file("train", key), *paths.get_train_valid_files(dataset)],
            outs=_format_paths(paths.get_model_directory(key)),
        ),
        "evaluate": build_stage(
            "evaluate",
            "experiments",
            [paths.get_model_directory(key), *list_split_files(dataset), paths.get_summary_file(dataset)],
            outs=list_prediction_outputs(paths.get_predictions_file(key)),
            metrics=[_build_uncached_output(results_directory / METRICS_FILE)],
            plots=[curves_plot, build_confusion_plot()],
        ),
        # It depends on the record, so that dvc.lock says which model a submission came from.
        "submit": build_stage(
            "submit",
            "experiments",
            [
                paths.get_predictions_file(key),
                paths.get_model_directory(key) / RECORD_FILE,
                paths.get_split_file(dataset, "test"),
                paths.get_source_details_file(dataset),
            ],
            outs=_format_paths(paths.get_submission_file(key)),
        ),
        # It depends on all models, since a stage cannot vary the number of its dependencies. It trains nothing.
        "blend": build_stage(
            "blend",
            "blends",
            [
                paths.get_plan_file("blend", key),
                paths.models_directory,
                paths.predictions_directory,
                *list_split_files(dataset),
                paths.get_summary_file(dataset),
                paths.get_source_details_file(dataset),
            ],
            outs=[
                *_format_paths(paths.get_blend_directory(key), paths.get_submission_file(key)),
                *list_prediction_outputs(paths.get_blend_predictions_file(key)),
            ],
            metrics=[_build_uncached_output(results_directory / METRICS_FILE)],
            plots=[build_confusion_plot()],
        ),
        "report": build_stage(
            "report",
            None,
            [
                paths.get_plan_file("report", "study"),
                paths.results_directory,
                paths.models_directory,
                paths.predictions_directory,
                paths.submissions_directory,
            ],
            outs=[_build_uncached_output(layout.REPORT), _build_uncached_output(layout.HTML_REPORT)],
        ),
    }
    return {"vars": [{"blends": {}}], "stages": stages}  # DVC merges `vars` with params.yaml, which may have no blends.


def write_pipeline(study_directory: Path, external_files: Sequence[str] = ()) -> None:
    """Write dvc.yaml into `study_directory`, and create the directories that its first stage depends on."""
    paths = StudyPaths(study_directory)
    repository_prefix = None
    if not paths.requirements_file.exists():
        repository_path = Path(os.path.relpath(PACKAGE_DIRECTORY.parents[1], study_directory)).as_posix()
        repository_prefix = "" if repository_path == "." else f"{repository_path}/"
    for directory in (paths.custom_directory, paths.raw_directory):
        directory.mkdir(parents=True, exist_ok=True)
        if not any(directory.iterdir()):
            (directory / ".gitkeep").touch()
    with paths.pipeline_file.open("w", encoding="utf-8", newline="\n") as file:
        file.write(HEADER)
        YAML().dump(build_pipeline(repository_prefix, external_files), file)


def update_external_dependencies(external_files: list[str], paths: StudyPaths) -> None:
    """Make `check` depend on exactly these `external_files`, which params.yaml names outside the study."""
    if not paths.pipeline_file.exists():
        return
    text = paths.pipeline_file.read_text(encoding="utf-8")
    match = EXTERNAL_DEPENDENCIES.search(text)
    if match and (YAML().load(match[1]) or []) != external_files:
        lines = "".join(f"    - {format_inline_yaml(path)}\n" for path in external_files)
        write_text(paths.pipeline_file, text[: match.start(1)] + lines + text[match.end(1) :])


def update_always_changed(paths: StudyPaths) -> None:
    """Make `check` run every time while raw/ or custom/ holds a symlink to a directory, which DVC does not follow."""
    if not paths.pipeline_file.exists():
        return
    text = paths.pipeline_file.read_text(encoding="utf-8")
    has_link = any(map(has_linked_directory, (paths.raw_directory, paths.custom_directory)))
    if has_link and ALWAYS_CHANGED_LINE not in text:
        write_text(paths.pipeline_file, text.replace(CHECK_STAGE_LINE, CHECK_STAGE_LINE + ALWAYS_CHANGED_LINE))
    elif not has_link and ALWAYS_CHANGED_LINE in text:
        write_text(paths.pipeline_file, text.replace(ALWAYS_CHANGED_LINE, ""))
