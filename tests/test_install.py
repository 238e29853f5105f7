"""Stopwell as users install it: outside the checkout, with no constraints and no TensorFlow."""

import shutil
from pathlib import Path

import pytest

from helpers import REPOSITORY, Project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]
FIRST_RUN = "stopwell init study && cd study && dvc repro"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = Project(tmp_path_factory.mktemp("source"))
    shutil.copytree(REPOSITORY / "src", source.path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source.path)
    source.run("git", "init", "-q")
    source.commit()
    return source


def install_and_run(directory, python, requirement, stage=""):
    """Install `requirement` in a new environment, run the quick study, and return it with its environment variables."""
    user = Project(directory)
    user.run("uv", "venv", "--no-project", "--python", python, "env")
    user.run("uv", "pip", "install", "--python", "env", requirement)
    variables = {"PATH": f"{directory}/env/bin:{Path(shutil.which('git')).parent}:/bin", "PYTHONDONTWRITEBYTECODE": ""}
    output = user.run("sh", "-c", f"{FIRST_RUN} {stage}", **variables)
    study = Project(directory / "study")
    assert "warning" not in output.lower()
    expected_count = 1 if stage else 4
    assert len(list(study.path.glob("submissions/*.csv"))) == expected_count
    assert len(list(study.path.glob("mlruns/*/models/*"))) == expected_count
    assert study.read_json("results/iris/metrics.json")["test"]["accuracy"] > 0.9
    assert "tensorflow" not in (study.path / "requirements.txt").read_text()
    return study, variables


def test_wheel_runs_on_python_3_15_and_names_the_tensorflow_extra(source, tmp_path):
    source.run("uv", "build", "--wheel", "--out-dir", tmp_path)
    study, variables = install_and_run(tmp_path, "3.15", next(tmp_path.glob("*.whl")))
    study.edit("params.yaml", "framework: torch\n    model: mlp", "framework: tensorflow\n    model: mlp")
    output = study.run("dvc", "repro", fails=True, **variables)
    assert "experiments.mlp.framework: this needs tensorflow" in output
    assert "pip install 'stopwell[tensorflow]'" in output
    assert output.count("Running stage") == 1
    stored = REPOSITORY / "tests/formats/1/trained/tensorflow"
    row = "10,upper,True,2024-01-13,30,a note"
    assert "stopwell[tensorflow]" in study.run("stopwell", "predict", stored, row, fails=True, **variables)


@pytest.mark.extended
def test_git_install_runs_on_python_3_14_and_pins_its_commit(source, tmp_path):
    study, _ = install_and_run(tmp_path, "3.14", f"git+{source.path.as_uri()}", "submit@iris")
    commit = source.run("git", "rev-parse", "HEAD").strip()
    assert f"stopwell @ git+{source.path.as_uri()}@{commit}" in (study.path / "requirements.txt").read_text()
