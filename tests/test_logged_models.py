"""A logged model predicts where only its own requirements are installed, and holds none of the project's files."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import distributions, packages_distributions
from pathlib import Path

import pytest
from mlflow.entities import LoggedModel
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import COMMAND_TIMEOUT_SECONDS
from stopwell.core.code_hash import PACKAGE_DIRECTORY, find_reachable_code
from stopwell.records.run import Record
from stopwell.study.code_dependencies import DISTRIBUTIONS
from stopwell.tracking.models import package_model
from stopwell.tracking.requirements import SUPPORT_MODULES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*An input example was not provided")]

SAMPLES = Path(__file__).with_name("formats") / "2"
MODELS = ["boosting", "margin", "mlp", "cnn", "rnn", "custom-torch", "mlp-tensorflow", "fine-tuned", "photos"]
PREDICT = """
import json, re, sys
from importlib.machinery import PathFinder

installed, hidden_modules, cases = json.load(sys.stdin)
find_spec = PathFinder.find_spec
find_distributions = PathFinder.find_distributions

def find_visible_spec(name, path=None, target=None):
    spec = find_spec(name, path, target)
    return None if name in hidden_modules and spec and ".zip" not in str(spec.origin) else spec

def find_visible_distributions(*arguments):
    return (item for item in find_distributions(*arguments) if re.sub("[_.]", "-", item.name.lower()) in installed)

PathFinder.find_spec = find_visible_spec
PathFinder.find_distributions = find_visible_distributions
import mlflow.pyfunc, pandas
for directory, rows in cases:
    print(len(mlflow.pyfunc.load_model(directory).predict(pandas.DataFrame(rows) if isinstance(rows, dict) else rows)))
"""


def save_package(model_directory, destination):
    model = LoggedModel("0", "m-0", "model", str(destination), 0, 0)
    with package_model(model, model_directory, Record.load(model_directory)) as directory:
        return shutil.copytree(directory, destination)


def resolve_distributions(lines):
    """Return the names of the installed distributions that pip would install for these requirements."""
    pending = [Requirement(line) for line in lines]
    visited = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                needs = [Requirement(line) for item in distributions(name=name) for line in item.requires or ()]
                pending += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in visited}


@pytest.mark.extended
def test_model_of_each_family_predicts_with_only_its_requirements(tmp_path):
    """Every other installed module is hidden from the import system. Models with equal requirements share a process."""
    inputs = json.loads((SAMPLES / "inputs.json").read_text())
    expected = json.loads((SAMPLES / "predictions.json").read_text())
    groups = defaultdict(list)
    for name in MODELS:
        package = save_package(SAMPLES / "study/models" / name, tmp_path / name)
        groups[(package / "requirements.txt").read_text()].append(name)
    providers = packages_distributions()
    for requirements, names in groups.items():
        installed = resolve_distributions(requirements.split())
        hidden = [module for module in providers if installed.isdisjoint(map(canonicalize_name, providers[module]))]
        assert {"dvc", "stopwell"} <= set(hidden)
        cases = [(name, inputs[expected[f"models/{name}"]["dataset"]]) for name in names]
        request = json.dumps([sorted(installed), hidden, cases])
        output = subprocess.check_output(
            [sys.executable, "-c", PREDICT], input=request, cwd=tmp_path, text=True, timeout=COMMAND_TIMEOUT_SECONDS
        )
        assert output.split() == [str(len(expected[f"models/{name}"]["predictions"])) for name in names]


def test_support_modules_are_those_that_the_prediction_code_imports():
    def is_followed(file):
        # The package's __init__.py names every adapter, and so every framework.
        return file.is_relative_to(PACKAGE_DIRECTORY) and file != PACKAGE_DIRECTORY / "__init__.py"

    imported = find_reachable_code(["stopwell.inference.model"], PACKAGE_DIRECTORY.parent, is_followed).libraries
    assert imported - DISTRIBUTIONS.keys() - sys.stdlib_module_names == set(SUPPORT_MODULES)


def test_requirements_include_the_imports_of_the_users_code(tmp_path):
    model_directory = shutil.copytree(SAMPLES / "study/models/custom-torch", tmp_path / "model")
    (model_directory / "custom/extra.py").write_text("import json, yaml, tabulate\nimport mine\n")
    requirements = (save_package(model_directory, tmp_path / "package") / "requirements.txt").read_text().split()
    assert {"pyyaml", "tabulate"} <= {canonicalize_name(Requirement(line).name) for line in requirements}


def test_projects_uv_files_are_not_packaged(study_directory):
    Path("pyproject.toml").write_text("[project]\nname = 'mine'\n")
    Path("uv.lock").write_text("version = 1\n")
    package = save_package(SAMPLES / "study/models/boosting", study_directory / "package")
    assert not {"pyproject.toml", "uv.lock"} & {file.name for file in package.iterdir()}
