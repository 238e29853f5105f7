"""Find the studies and the tracked scripts of a repository."""

from pathlib import Path

from stopwell.core import git, layout
from stopwell.records.results import SCRIPT_FILE
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths

SCRIPT_PATTERN = (RELATIVE_PATHS.get_results_directory("*") / SCRIPT_FILE).as_posix()
TEMPLATE_MARKER = b"stopwell.template"
"""The first line of every study's dvc.yaml contains it."""


def _list_git_files(root: Path, pattern: str) -> list[Path]:
    """Return the files that match the glob `pattern` and that git does not ignore."""
    options = ("-z", "--cached", "--others", "--exclude-standard")
    listing = git.run_command(root, "ls-files", *options, "--", f":(glob){pattern}")
    files = {root / name for name in listing.decode().split("\0") if name}
    return sorted(filter(Path.is_file, files), key=lambda file: file.parent)


def is_study(directory: Path) -> bool:
    paths = StudyPaths(directory)
    has_files = paths.params_file.is_file() and paths.pipeline_file.is_file()
    return has_files and TEMPLATE_MARKER in paths.pipeline_file.read_bytes()


def find_studies(root: Path) -> list[Path]:
    return [file.parent for file in _list_git_files(root, f"**/{layout.PIPELINE}") if is_study(file.parent)]


def find_result_directories(root: Path) -> list[Path]:
    """Return the studies under `root`, and the directories whose `results/` holds those of a tracked script."""
    script_files = [*_list_git_files(root, f"**/{SCRIPT_PATTERN}"), *root.glob(SCRIPT_PATTERN)]
    return sorted({*find_studies(root), *(file.parents[2] for file in script_files)})


def find_result_directories_at(root: Path, commit: str) -> list[str]:
    """Return the directories of `find_result_directories` at `commit`, as POSIX paths relative to `root`."""

    def grep_files(text: str, pattern: str) -> list[Path]:
        listing = git.try_run(root, "grep", "-lzF", text, commit, "--", f":(glob)**/{pattern}") or ""
        return [Path(name.partition(":")[2]) for name in listing.split("\0") if name]

    directories = [file.parent for file in grep_files(TEMPLATE_MARKER.decode(), layout.PIPELINE.name)]
    directories += [file.parents[2] for file in grep_files("code_hash", SCRIPT_PATTERN)]
    return [directory.as_posix() for directory in directories]
