"""Recognize the runs that Stopwell 0.2 and earlier logged, which have no project tags, and tag them once."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run

from stopwell.core import git
from stopwell.core.errors import StopwellError
from stopwell.core.files import read_json
from stopwell.records.run import RECORD_FILE
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths
from stopwell.records.trials import SWEEP_FILE
from stopwell.tracking.tags import COMMIT_TAG, DATASET_TAG, KEY_TAG, NAME_TAG, SCRIPTS_TAG, SOURCE_TAG, STUDY_TAG

STAGE_PREFIXES = ("train@", "blend@")
SWEEP_PREFIX = "stopwell sweep "


def adopt_legacy_runs(
    client: MlflowClient, runs: list[Run], root: Path, is_local: bool, owner_tags: Mapping[str, str]
) -> None:
    """Tag those of `runs` that the project at `root` logged, and give their experiments `owner_tags`.

    If the store `is_local`, all of them are the project's. In a shared store, a run is the project's if its commit is
    in the repository or, where it was logged before the first commit, if the project holds its record.
    """
    if not runs:
        return
    names_by_key = _read_record_names(root, runs)
    commits = set() if is_local else _find_commits(root, {run.data.tags.get(COMMIT_TAG, "") for run in runs})
    experiment_tags = defaultdict[str, dict[str, str]](dict)
    for run in runs:
        tags = run.data.tags
        has_evidence = tags[COMMIT_TAG] in commits if COMMIT_TAG in tags else tags[KEY_TAG] in names_by_key
        if not is_local and not has_evidence:
            continue
        source = tags.get(SOURCE_TAG, "")
        name = names_by_key.get(tags[KEY_TAG], run.info.run_name)
        subject_tags = experiment_tags[run.info.experiment_id]
        if source.startswith(STAGE_PREFIXES):
            name = source.partition("@")[2]
            if "dataset" in run.data.params:
                subject_tags[DATASET_TAG] = run.data.params["dataset"]
        elif not source.startswith(SWEEP_PREFIX):
            subject_tags[SCRIPTS_TAG] = "true"
        if NAME_TAG not in tags:
            client.set_tag(run.info.run_id, NAME_TAG, name)
    # The owner comes last, so that an interrupted adoption is repeated.
    for experiment_id, subject_tags in experiment_tags.items():
        for key, value in (subject_tags | dict(owner_tags)).items():
            client.set_experiment_tag(experiment_id, key, value)


def _read_record_names(root: Path, runs: list[Run]) -> dict[str, str]:
    """Return the name in each record of the project, by its key."""
    paths = StudyPaths(root)
    files = [*paths.script_runs_directory.glob(f"*/*/{RECORD_FILE}"), *paths.sweeps_directory.glob(f"*/{SWEEP_FILE}")]
    for study in {run.data.tags.get(STUDY_TAG, ".") for run in runs}:
        for models_directory in (RELATIVE_PATHS.models_directory, RELATIVE_PATHS.blends_directory):
            files += (root / study / models_directory).glob(f"*/{RECORD_FILE}")
    names = {}
    for file in files:
        with suppress(StopwellError, KeyError):
            record = read_json(file)
            names[record["key"]] = record["experiment"]
    return names


def _find_commits(root: Path, commits: set[str]) -> set[str]:
    """Return those of `commits` that the repository at `root` holds."""
    with suppress(StopwellError):
        request = "".join(f"{commit}\n" for commit in commits if commit.isalnum()).encode()
        lines = git.run_command(root, "cat-file", "--batch-check", stdin=request).decode().splitlines()
        return {line.split()[0] for line in lines if line.split()[1] == "commit"}
    return set()
