"""`stopwell diff` and its workflow, on a study that `stopwell init` wrote, with real branches."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from markdown_it import MarkdownIt
from ruamel.yaml import YAML

from helpers import MARKUP_TEXT, REPOSITORY, Project, make_passenger_table, run_cli
from stopwell.scaffold.project_files import WORKFLOW, render_workflow

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("review")]

PARAMS = """\
datasets:
  d: {train: raw/study/train.csv, target: Kept, valid: 0.4, seed: 0}
experiments:
  first: {dataset: d, framework: lightgbm, model: boosting, seed: 0}

  # Lines apart, so that git merges the two.
  second: {dataset: d, framework: lightgbm, model: boosting, seeds: 2}
"""
CRIPPLED = "seed: 0, stopping: {max_steps: 2, check_every: 1}, training: {learning_rate: 0.001}}"
OFF = {"STOPWELL_TRACKING": "off"}


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    """main, with `worse`, which cripples the first experiment, and `reseeded`, which reseeds the second."""
    directory = tmp_path_factory.mktemp("review")
    table = make_passenger_table(1000)
    table.assign(Kept=table["Kept"].map({True: MARKUP_TEXT, False: "lost"})).to_csv(
        directory / "train.csv", index=False
    )
    run_cli("init", directory / "study", "--train", directory / "train.csv", "--target", "Kept")
    study = Project(directory / "study")
    (study.path / "params.yaml").write_text(PARAMS)
    study.repro(**OFF)
    study.commit()
    for branch, edit in (
        ("worse", ("boosting, seed: 0}", f"boosting, {CRIPPLED}")),
        ("reseeded", ("seeds: 2", "seeds: 2, seed: 9")),
    ):
        study.run("git", "checkout", "-qb", branch, "main")
        study.edit("params.yaml", *edit)
        study.repro(**OFF)
        study.commit()
    return study


@pytest.fixture
def clone(branches, tmp_path):
    """With what git holds and nothing else."""
    branches.run("git", "clone", "-q", "-b", "main", ".", tmp_path / "clone")
    with chdir(tmp_path / "clone"):
        yield Project(tmp_path / "clone")


def test_regression_is_worse_and_fails_the_check(clone):
    clone.run("git", "checkout", "-q", "worse")
    verdict, *lines = run_cli("diff").splitlines()
    assert verdict.startswith("Worse: 1 worse, 1 unchanged, against main")
    for words in ("stopping.max_steps", "max_steps", "one seed a side"):
        assert words in "\n".join(lines)
    first, second = json.loads(run_cli("diff", "--json"))["experiments"]
    assert first["interval"][0] < first["difference"] < first["interval"][1] < 0
    assert first["difference"] == pytest.approx(
        first["after"]["valid"]["accuracy"] - first["before"]["valid"]["accuracy"], abs=1e-5
    )
    assert first["moves"] is None
    assert second["verdict"] == "unchanged"
    with pytest.raises(SystemExit, match="first is worse"):
        run_cli("diff", "--check")
    clone.run("git", "checkout", "-q", "main")
    assert run_cli("diff", "worse", "--check").startswith("Better")


def test_another_seed_is_within_noise(clone):
    clone.run("git", "checkout", "-q", "reseeded")
    report = run_cli("diff", "--check")
    assert report.startswith("Within noise")
    assert "spread between seeds: 2 before, 2 after" in report
    assert "could have shown a change of about" in report


def test_flips_are_counted_from_the_dvc_cache(branches, clone):
    clone.run("git", "checkout", "-q", "worse")
    (clone.path / ".dvc/cache").symlink_to(branches.path / ".dvc/cache")
    first, _ = json.loads(run_cli("diff", "--json"))["experiments"]
    assert first["difference"] == pytest.approx(
        (first["moves"]["fixed"] - first["moves"]["broken"]) / first["moves"]["rows"]
    )
    assert "lost (+" in run_cli("diff")


def test_changed_data_or_dvc_file_is_stale(branches, clone):
    shutil.copytree(branches.path / "raw/study", "raw/study")
    assert run_cli("diff", "--check").startswith("No change")
    make_passenger_table(900).to_csv("raw/study/train.csv", index=False)
    assert "its data changed" in run_cli("diff")
    shutil.rmtree("raw/study")
    (pointer,) = clone.path.glob("raw/*.dvc")
    clone.edit(pointer, "md5: ", "md5: 0")
    with pytest.raises(SystemExit, match="first is stale"):
        run_cli("diff", "--check")


def test_labels_stay_text_in_the_comment(branches, clone):
    (clone.path / ".dvc/cache").symlink_to(branches.path / ".dvc/cache")
    clone.run("git", "checkout", "-q", "worse")
    clone.edit("params.yaml", "target: Kept", f"target: Kept, ignore: [{json.dumps(MARKUP_TEXT)}]")
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(run_cli("diff", "--md"))
    inline = [child for token in tokens for child in token.children or ()]
    texts = "".join(child.content for child in inline if child.type == "text").replace("\u200b", "")
    assert texts.count(MARKUP_TEXT) >= 2
    assert {child.content for child in inline if child.type == "html_inline"} <= {"<sub>", "</sub>"}
    assert not {"link_open", "image", "em_open", "code_inline"} & {child.type for child in inline}
    assert [token.info for token in tokens if token.type == "fence"] == ["mermaid"]


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("params.yaml", "seeds: 2", "seeds: 3", "its params"),
        ("params.yaml", "valid: 0.4", "valid: 0.3", "its params"),
        ("requirements.txt", "numpy==", "numpy>=", "or the libraries of its"),
        ("results/first/metrics.json", '"accuracy": 0.', '"accuracy": 0.99', "not what the run wrote"),
    ],
)
def test_stale_results_fail_the_check(clone, name, old, new, reason):
    assert run_cli("diff", "--check").startswith("No change")
    clone.edit(name, old, new)
    assert reason in run_cli("diff")
    with pytest.raises(SystemExit, match="is stale"):
        run_cli("diff", "--check")


def test_every_study_is_gated_unless_some_are_named(clone):
    shutil.copytree(clone.path, "other", ignore=shutil.ignore_patterns(".*", "other"))
    clone.edit("other/params.yaml", "seeds: 2", "seeds: 3")
    clone.edit("params.yaml", "  first:", "  # first:")
    with pytest.raises(SystemExit, match="other: second is stale"):
        run_cli("diff", "--check")
    report = run_cli("diff", "--check", "--study", ".")
    assert all(words in report for words in ("Removed: first", "New: other: first", "Stale, but not checked"))
    clone.commit()
    assert run_cli("diff", "--check").startswith("No change")
    for name in ("metrics", "pairing"):
        worse = clone.run("git", "show", f"origin/worse:results/first/{name}.json")
        (clone.path / f"other/results/first/{name}.json").write_text(worse)
    assert "other: first: worse" in run_cli("diff")
    assert not json.loads(run_cli("diff", "--json"))["passes"]


def test_shallow_clone_gets_the_fetch_command(branches, tmp_path):
    branches.run("git", "clone", "-q", "--depth", "1", "-b", "worse", branches.path.as_uri(), tmp_path)
    with chdir(tmp_path):
        with pytest.raises(SystemExit, match="no revision main here"):
            run_cli("diff", "main")
        with pytest.raises(SystemExit, match="shallow") as caught:
            run_cli("diff")
        Project(tmp_path).run("sh", "-c", str(caught.value).splitlines()[-1])
        assert run_cli("diff").startswith("Worse")


def test_documented_merge_retrains_nothing(branches):
    branches.run("git", "checkout", "-qb", "merged", "worse")
    branches.run("git", "merge", "reseeded", fails=True)
    recipe = (REPOSITORY / "docs/review.md").read_text().partition("# after a conflict in dvc.lock or results/\n")[2]
    output = branches.run("sh", "-ec", recipe.partition("```")[0], **OFF)
    assert "Running stage 'train" not in output
    assert branches.run("git", "status", "--porcelain") == ""
    for branch, name in (("worse", "first"), ("reseeded", "second")):
        assert branches.run("git", "diff", branch, "--", f"results/{name}") == ""
    assert "stale" not in branches.run("stopwell", "diff").lower()


class Comments(BaseHTTPRequestHandler):
    """GitHub's API for the comments of a pull request."""

    def handle_request(self):
        comments = self.server.comments
        if self.command != "GET":
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.command == "POST":
                comments.append({"id": len(comments), "user": {"type": "Bot"}})
            comments[-1 if self.command == "POST" else int(self.path.rpartition("/")[2])].update(body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(comments if self.path.endswith("&page=1") else []).encode())

    do_GET = do_POST = do_PATCH = handle_request

    def log_message(self, *_):
        pass


@pytest.mark.extended
def test_workflow_updates_one_comment_without_a_framework(clone, tmp_path):
    jobs = YAML(typ="safe").load(clone.path / WORKFLOW)["jobs"]
    (install, compare), (post,) = ([step["run"] for step in job["steps"] if "run" in step] for job in jobs.values())
    assert "${{" not in install + compare + post
    clone.run(sys.executable, "-m", "venv", tmp_path / "runner")
    runner = {"PATH": f"{tmp_path}/runner/bin:/usr/bin:/bin", "RUNNER_TEMP": str(tmp_path)}
    runner |= {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary"), "GITHUB_OUTPUT": str(tmp_path / "output")}
    clone.run("bash", "-ec", install, **runner)
    assert not [*tmp_path.glob("runner/lib/*/*/torch"), *tmp_path.glob("runner/lib/*/*/tensorflow")]
    with HTTPServer(("127.0.0.1", 0), Comments) as github:
        github.comments = [{"id": 0, "user": {"type": "User"}, "body": "<!-- stopwell diff -->\nA quote of it"}]
        threading.Thread(target=github.serve_forever, args=(0.01,), daemon=True).start()
        api = {"GITHUB_API_URL": f"http://127.0.0.1:{github.server_port}", "GITHUB_REPOSITORY": "a/b"}
        for branch, verdict in (("worse", "### Worse"), ("reseeded", "### Within noise")):
            clone.run("git", "checkout", "-q", "--detach", "main")
            clone.run("git", "merge", "-q", "--no-ff", "-m", "Merge", f"origin/{branch}")
            clone.run("bash", "-ec", compare, fails=branch == "worse", **runner)
            report = (tmp_path / "output").read_text().split()[-1].removeprefix("report=")
            clone.run(sys.executable, "-c", post, REPORT=report, TOKEN="token", NUMBER="1", **api)
            assert [verdict in comment["body"] for comment in github.comments] == [False, True]
            assert verdict in (tmp_path / "summary").read_text()
        github.shutdown()


def test_repository_workflow_matches_the_template():
    assert (REPOSITORY / WORKFLOW).read_text() == render_workflow(".", "3.14", installed=False)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_both_workflows_pass_actionlint(branches):
    subprocess.run(["actionlint", REPOSITORY / WORKFLOW, branches.path / WORKFLOW], check=True, timeout=120)
