"""A study runs from any working directory, and what it stores does not depend on where it lies."""

import pytest

from helpers import Project, make_passenger_table, run_stages
from stopwell import Model, StopwellError
from stopwell.diff.review import NEW, UNCHANGED, review_changes
from stopwell.records.study_paths import StudyPaths
from stopwell.stages import template

PARAMS = """\
datasets:
  d: {train: raw/train.csv, target: Kept, metric: "scores:count_errors", metric_mode: min, metric_reads: labels}
experiments:
  short: {dataset: d, framework: lightgbm, model: boosting, stopping: {max_steps: 10}}
  long: {dataset: d, framework: lightgbm, model: boosting, stopping: {max_steps: 20}}
blends:
  both: {dataset: d, of: [short, long]}
"""


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """A study in a git repository, while the working directory is an empty one outside it."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("STOPWELL_WORKERS", "1")
    paths = StudyPaths(tmp_path / "project/study")
    monkeypatch.syspath_prepend(paths.custom_directory)
    template.write_pipeline(paths.directory)
    (paths.custom_directory / "scores.py").write_text("def count_errors(y, p):\n    return float((y != p).sum())\n")
    make_passenger_table(150).to_csv(paths.raw_directory / "train.csv", index=False)
    Project(paths.directory.parent).run("git", "init", "-q", "-b", "main")
    return paths


def test_study_runs_diffs_and_predicts_from_another_directory(paths, tmp_path):
    project = Project(paths.workspace_root)
    project.commit()
    run_stages(PARAMS, paths)
    assert {change.verdict for change in review_changes("HEAD", [], paths).changes} == {NEW}
    project.commit()
    assert {change.verdict for change in review_changes("HEAD", [], paths).changes} == {UNCHANGED}

    assert len(Model(paths.find_model_directory("both")).predict(make_passenger_table(7, seed=1))) == 7
    assert paths.best_submission_file.read_bytes() == paths.get_submission_file("both").read_bytes()
    stored_files = [file for file in paths.directory.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    assert [file for file in stored_files if bytes(tmp_path) in file.read_bytes()] == []
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_data_error_names_the_file_relative_to_the_study(paths):
    (paths.raw_directory / "train.csv").write_text("")
    with pytest.raises(StopwellError, match=r"^raw/train\.csv: "):
        run_stages(PARAMS, paths)
