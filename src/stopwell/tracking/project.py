"""Identify a project in an MLflow store that other projects may share.

The id is in a committed file, so clones, shallow clones and renamed directories agree on it. A project that is made
from a template inherits that file. It is told apart by its git remote or, if it has none, gets a new id.
"""

import hashlib
import re
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from stopwell.core import git, layout
from stopwell.core.errors import StopwellError
from stopwell.core.files import write_text
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.tags import PROJECT_TAG, REMOTE_TAG

NETWORK_REMOTE = re.compile(r"(?:(?!file:)[\w+.-]+://[^/]+/|[^/:\\]{2,}:(?!//))(.+)")
"""A URL, or `host:path` as for scp. The group is the path, which excludes any login."""
MAX_CLONE_CHAIN_LENGTH = 10


@dataclass(frozen=True)
class Project:
    id: str
    remote_hash: str | None

    @property
    def tags(self) -> dict[str, str]:
        return {PROJECT_TAG: self.id} | ({REMOTE_TAG: self.remote_hash} if self.remote_hash else {})

    def matches(self, tags: Mapping[str, str]) -> bool:
        """Return whether `tags` have this project's id. The remotes must be equal too, where both are known."""
        remote_hashes = {self.remote_hash, tags.get(REMOTE_TAG)} - {None}
        return tags.get(PROJECT_TAG) == self.id and len(remote_hashes) <= 1


def load_project(root: Path) -> Project:
    """Return the identity of the project at `root`, and write its id file if it has none of its own."""
    id_file = root / layout.PROJECT_ID
    git_directory = _find_git_directory(root)
    repositories, remote = _resolve_remotes(root) if git_directory else ([root], None)
    remote_hash = _hash_text(remote) if remote else None
    with FileLock(StudyPaths(root).locks_directory / "project"):
        project_id = _read_id(id_file)
        is_clone = bool(remote) or len(repositories) > 1
        if project_id and git_directory and not is_clone and _is_copied_id(git_directory, project_id):
            project_id = None
        if not project_id:
            project_id = _create_id(root, repositories[1:], remote)
            write_text(id_file, f"{project_id}\n")
            print(f"Wrote {id_file}, which identifies this project in MLflow. Commit it.", file=sys.stderr)
            if git_directory:
                _mark_id_owner(git_directory, project_id)
    return Project(project_id, remote_hash)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _read_id(id_file: Path) -> str | None:
    if not id_file.exists():
        return None
    project_id = id_file.read_text(encoding="utf-8-sig").strip()
    if not re.fullmatch(r"[\w-]{1,64}", project_id, re.ASCII):
        raise StopwellError(f"{id_file} must hold one id of up to 64 letters, digits, '-' and '_'.")
    return project_id


def _create_id(root: Path, source_repositories: list[Path], remote: str | None) -> str:
    """Clones that were made before an id was committed must agree on it, so it is random only as a last resort."""
    if not remote and not source_repositories:
        return uuid.uuid4().hex
    prefix = git.try_run(root, "rev-parse", "--show-prefix") or ""
    for repository in source_repositories:
        if project_id := _read_id(repository / prefix / layout.PROJECT_ID):
            return project_id
    return _hash_text(f"{remote}/{prefix}") if remote else uuid.uuid4().hex


def _find_git_directory(root: Path) -> Path | None:
    try:
        path = git.try_run(root, "rev-parse", "--git-common-dir")
    except StopwellError:  # Git is not installed.
        return None
    return (root / path).resolve() if path else None


def _resolve_remotes(root: Path) -> tuple[list[Path], str | None]:
    """Return `root` with the local working trees that it was cloned from, and the remote of the last of them.

    The remote is normalized to its path, so that SSH, HTTPS and a host alias give the same value.
    """
    repositories = [root]
    while len(repositories) < MAX_CLONE_CHAIN_LENGTH:
        names = (git.try_run(repositories[-1], "remote") or "").split()
        if not names:
            break
        url = git.try_run(repositories[-1], "remote", "get-url", "origin" if "origin" in names else names[0]) or ""
        if match := NETWORK_REMOTE.fullmatch(url):
            return repositories, match[1].strip("/").removesuffix(".git").lower()
        path = (repositories[-1] / (unquote(url.removeprefix("file://")) if url.startswith("file:") else url)).resolve()
        if path.is_dir() and git.try_run(path, "rev-parse", "--is-bare-repository") == "true":
            return repositories, str(path)
        repositories.append(path.parent if path.name == ".git" else path)
        if not path.is_dir():
            break
    return repositories, None


def _mark_id_owner(git_directory: Path, project_id: str) -> None:
    write_text(git_directory / "stopwell" / project_id, str(git_directory))


def _is_copied_id(git_directory: Path, project_id: str) -> bool:
    """Return whether a repository without a remote got `project_id` by copying another project's files.

    The repository that created the id has a marker with its own path. If nothing is left at that path, it has moved.
    """
    marker = Path("stopwell", project_id)
    if not (git_directory / marker).exists():
        return True
    owner_directory = Path((git_directory / marker).read_text(encoding="utf-8"))
    if owner_directory == git_directory:
        return False
    if (owner_directory / marker).exists():
        return True
    _mark_id_owner(git_directory, project_id)
    return False
