"""Calls to git."""

import glob
import subprocess
from pathlib import Path

from stopwell.core.errors import StopwellError


def _call_git(directory: Path, arguments: tuple[str, ...], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *arguments], cwd=directory, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise StopwellError("git is not installed, and DVC needs it.") from None


def run_command(directory: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    """Return git's standard output, or raise `StopwellError` with its standard error."""
    process = _call_git(directory, arguments, stdin)
    if process.returncode:
        raise StopwellError(f"git {arguments[0]} failed: {process.stderr.decode(errors='replace').strip()}")
    return process.stdout


def is_successful(directory: Path, *arguments: str) -> bool:
    return not _call_git(directory, arguments).returncode


def try_run(directory: Path, *arguments: str) -> str | None:
    """Return git's stripped output, or None if it fails or prints nothing."""
    process = _call_git(directory, arguments)
    if process.returncode:
        return None
    return process.stdout.decode(errors="replace").strip() or None


def find_repository_root(directory: Path) -> Path | None:
    """Return the root of the git repository that contains `directory`, or None."""
    root = try_run(directory, "rev-parse", "--show-toplevel")
    return Path(root).resolve() if root else None


def exclude_paths(directory: Path, patterns: list[str]) -> None:
    """Add those `patterns` under `directory` that git does not yet ignore to info/exclude, which is not committed."""
    exclude_file = try_run(directory, "rev-parse", "--git-path", "info/exclude")
    if not exclude_file:
        return
    prefix = glob.escape(try_run(directory, "rev-parse", "--show-prefix") or "")
    ignored = (try_run(directory, "check-ignore", "--no-index", *patterns) or "").splitlines()
    add_lines(directory / exclude_file, [f"/{prefix}{pattern}" for pattern in patterns if pattern not in ignored])


def add_lines(path: Path, lines: list[str]) -> None:
    """Append those `lines` that the pattern file at `path` lacks."""
    existing_lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    missing_lines = [line for line in lines if line not in existing_lines]
    if not missing_lines:
        return
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8", newline="\n") as file:
        if existing_lines:
            file.write("\n")
        file.writelines(f"{line}\n" for line in missing_lines)
