"""A project's identity is the same in all its clones, and differs between projects that came from one template."""

import shutil
import subprocess

import pytest

from helpers import COMMAND_TIMEOUT_SECONDS
from stopwell import StopwellError
from stopwell.tracking.project import load_project


def run_git(directory, *arguments):
    subprocess.run(
        ["git", *map(str, arguments)], cwd=directory, check=True, capture_output=True, timeout=COMMAND_TIMEOUT_SECONDS
    )


def commit_all(directory):
    run_git(directory, "add", "-A", ":!.stopwell")
    run_git(directory, "commit", "--allow-empty", "-m", "Change")


def clone_repository(source, name, remote=None):
    run_git(source.parent, "clone", "--depth", 1, source.as_uri(), name)
    if remote:
        run_git(source.parent / name, "remote", "set-url", "origin", remote)
    return source.parent / name


def is_same_project(first, second):
    return load_project(first).matches(load_project(second).tags)


@pytest.fixture
def original(tmp_path):
    """A repository without a remote, whose id was created before its first commit."""
    run_git(tmp_path, "init", "original")
    load_project(tmp_path / "original")
    commit_all(tmp_path / "original")
    commit_all(tmp_path / "original")
    return tmp_path / "original"


def test_identity_survives_a_rename_and_a_first_remote(original):
    tags = load_project(original).tags
    renamed = original.rename(original.with_name("renamed"))
    assert load_project(renamed).matches(tags)
    run_git(renamed, "remote", "add", "origin", "https://example.com/team/churn.git")
    assert load_project(renamed).matches(tags)


def test_shallow_clone_and_worktree_are_the_same_project(original):
    run_git(original, "worktree", "add", "../worktree")
    assert is_same_project(original, clone_repository(original, "shallow"))
    assert is_same_project(original, original.with_name("worktree"))


def test_clone_through_a_bare_repository_is_the_same_project(original):
    tags = load_project(original).tags
    run_git(original.parent, "clone", "--bare", original, "hub.git")
    assert load_project(clone_repository(original.with_name("hub.git"), "teammate")).matches(tags)


@pytest.mark.parametrize("has_committed_id", [True, False])
def test_spellings_of_one_remote_are_the_same_project(original, has_committed_id):
    if not has_committed_id:
        (original / ".stopwell-id").unlink()
        commit_all(original)
    remotes = ["git@example.com:Team/churn.git", "https://me:dummy-value@example.com/team/churn/", "work:team/churn"]
    projects = [load_project(clone_repository(original, f"clone{index}", url)) for index, url in enumerate(remotes)]
    assert len(set(projects)) == 1


def test_template_clones_with_their_own_remotes_differ(original):
    first, second = (clone_repository(original, name, f"https://example.com/team/{name}") for name in ("a", "b"))
    assert not is_same_project(first, second)


@pytest.mark.parametrize("method", ["files", "directory", "clone"])
def test_copy_without_a_remote_gets_a_lasting_id_of_its_own(original, method):
    copy = original.with_name("copy")
    if method == "clone":
        run_git(clone_repository(original, "copy"), "remote", "remove", "origin")
    else:
        shutil.copytree(original, copy, ignore=shutil.ignore_patterns(".git") if method == "files" else None)
        run_git(copy, "init")
    assert not is_same_project(original, copy)
    assert load_project(copy) == load_project(copy)


def test_export_without_git_keeps_the_id(original):
    export = shutil.copytree(original, original.with_name("export"), ignore=shutil.ignore_patterns(".git"))
    assert is_same_project(original, export)


def test_id_file_with_a_merge_conflict_is_refused(original):
    (original / ".stopwell-id").write_text("<<<<<<< HEAD\na\n=======\nb\n>>>>>>> other\n")
    with pytest.raises(StopwellError, match="must hold one id"):
        load_project(original)
