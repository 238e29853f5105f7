"""The git revision that a change is compared with."""

import shlex
from pathlib import Path

from stopwell.core import git
from stopwell.core.errors import StopwellError

MAIN_BRANCHES = (("main", "origin/main"), ("master", "origin/master"), ("origin/HEAD",))


def _resolve_commit(root: Path, name: str) -> str | None:
    return git.try_run(root, "rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}")


def resolve_base(root: Path, revision: str | None) -> tuple[str, str]:
    """Return the commit of `revision`, by default the merge base with the main branch, and a label for it."""
    is_shallow = git.try_run(root, "rev-parse", "--is-shallow-repository") == "true"
    fetch_command = f"git fetch {'--unshallow ' if is_shallow else ''}origin '+refs/heads/*:refs/remotes/origin/*'"
    fetch_hint = f"This clone is shallow. Run:\n  {fetch_command}" if is_shallow else f"Run:\n  {fetch_command}"
    if not _resolve_commit(root, "HEAD"):
        raise StopwellError(
            "there is no commit to compare with yet. Run:\n  git add . && git commit -m 'Add the study'"
        )
    if revision:
        if commit := _resolve_commit(root, revision) or _resolve_commit(root, f"origin/{revision}"):
            return commit, revision
        hint = fetch_hint if git.try_run(root, "remote") else "To list the revisions, run:\n  git log --oneline --all"
        raise StopwellError(f"git knows no revision {shlex.quote(revision)} here. {hint}")
    for names in MAIN_BRANCHES:
        branches = [name for name in names if _resolve_commit(root, name)]
        if not branches:
            continue
        if commit := git.try_run(root, "merge-base", "HEAD", *branches):
            return commit, branches[0]
        raise StopwellError(f"HEAD shares no commit with {branches[-1]} here. {fetch_hint}")
    hint = fetch_hint if git.try_run(root, "remote") else "Name a revision, as in:\n  stopwell diff HEAD"
    raise StopwellError(f"there is no main branch here to compare with. {hint}")
