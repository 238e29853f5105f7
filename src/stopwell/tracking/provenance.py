"""Where a run came from, and how to reproduce it."""

import os
import shlex
from collections.abc import Mapping

from stopwell.core import git
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.tags import COMMIT_TAG, SOURCE_TAG, STUDY_TAG


def read_provenance_tags(source: str, paths: StudyPaths) -> dict[str, str]:
    """Return the tags of a new run. `source` is the stage, the command or the script that creates it."""
    root = paths.project_root
    branch = git.try_run(root, "branch", "--show-current")
    tags = {
        # The UI shows the commit only beside a source.
        SOURCE_TAG: source,
        "mlflow.source.type": "LOCAL",
        COMMIT_TAG: os.environ.get("DVC_EXP_BASELINE_REV") or git.try_run(root, "rev-parse", "--verify", "-q", "HEAD"),
        "mlflow.source.git.branch": branch,
        "branch": branch,
        "dvc_experiment": os.environ.get("DVC_EXP_NAME"),
        STUDY_TAG: paths.path_in_project,
    }
    return {key: value for key, value in tags.items() if value}


def format_reproduction_steps(tags: Mapping[str, str], stage: str) -> str:
    """Return, as Markdown, the commands that run `stage` as it was when the run with these `tags` was logged."""
    study = tags.get(STUDY_TAG, ".")
    commit = tags.get(COMMIT_TAG)
    experiment = tags.get("dvc_experiment")
    steps = []
    if commit:
        comment = "" if experiment else "  # and set any parameter above that was not committed"
        steps.append(f"git checkout {commit[:12]}{comment}")
    if experiment:
        steps.append(f"dvc exp apply {shlex.quote(experiment)}")
    steps.append(f"dvc repro {shlex.quote(stage if study == '.' else f'{study}/dvc.yaml:{stage}')}")
    return "To reproduce it:\n\n" + "\n".join(f"    {step}" for step in steps)
