"""Keep submission.csv a copy of the chosen model's submission, so that no report names another."""

import filecmp
import shutil
from pathlib import Path

from stopwell.core.files import write_atomically
from stopwell.records.study_paths import StudyPaths


def _has_same_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def is_published(name: str, paths: StudyPaths) -> bool:
    """Return whether submission.csv holds the predictions of the experiment or blend `name`."""
    return _has_same_content(paths.get_submission_file(name), paths.best_submission_file)


def is_outdated(name: str, paths: StudyPaths) -> bool:
    """Return whether submission.csv and the submission of `name` both exist, and differ."""
    has_both_files = paths.get_submission_file(name).exists() and paths.best_submission_file.exists()
    return has_both_files and not is_published(name, paths)


def is_replaceable(paths: StudyPaths) -> bool:
    """Return whether submission.csv is absent or a copy, so that overwriting it loses nothing."""
    submissions = paths.submissions_directory.glob("*.csv")
    return not paths.best_submission_file.exists() or any(is_published(path.stem, paths) for path in submissions)


def publish_submission(name: str, paths: StudyPaths) -> None:
    """Copy the submission of `name` to submission.csv."""
    with write_atomically(paths.best_submission_file) as temporary:
        shutil.copyfile(paths.get_submission_file(name), temporary)
    filecmp.clear_cache()
