"""A stage depends on the code that it runs, so that an edit reruns just the stages that it can change."""

import shutil
import sys

import pytest
from ruamel.yaml import YAML

from helpers import REPOSITORY, Project, make_passenger_table, run_stages
from stopwell.core.code_hash import PACKAGE_DIRECTORY, Code
from stopwell.records.study_paths import StudyPaths
from stopwell.stages import template
from stopwell.study.code_dependencies import find_module_code, list_libraries, list_stage_modules
from stopwell.study.code_lock import CodeLock
from stopwell.training.settings import Experiment

pytestmark = pytest.mark.xdist_group("dependencies")
PARAMS = """\
datasets: {d: {train: raw/train.csv, target: Kept}}
experiments:
  lightgbm: {dataset: d, framework: lightgbm, model: boosting, stopping: {max_steps: 5}}
  torch: {dataset: d, framework: torch, model: mlp, stopping: {max_steps: 5}}
blends: {b: {dataset: d, of: [lightgbm, torch]}}
"""
TRACE_SCRIPT = """\
import importlib, sys
from stopwell.records.study_paths import StudyPaths

stage = importlib.import_module(f"stopwell.stages.{sys.argv[1]}")
called_files = set()

def record_call(code, _):
    if "stopwell" not in code.co_filename:
        return sys.monitoring.DISABLE
    is_function = code.co_flags & 1
    if is_function and not any(frame.f_code.co_name == "<module>" for frame in iterate_frames()):
        called_files.add(code.co_filename)
        return sys.monitoring.DISABLE

def iterate_frames():
    frame = sys._getframe(1)
    while (frame := frame.f_back) and frame.f_globals["__name__"] != "__main__":
        yield frame

sys.monitoring.use_tool_id(3, "trace")
sys.monitoring.register_callback(3, sys.monitoring.events.PY_START, record_call)
sys.monitoring.set_events(3, sys.monitoring.events.PY_START)
stage.run(*sys.argv[2:], StudyPaths.from_current_directory())
print("\\n", *called_files, *sys.modules)
"""
UNHASHED = {
    "fetch": {"core/errors.py", "core/yaml_locations.py"},
    "split": {"core/yaml_locations.py"},
    "train": {
        "core/system_resources.py",
        "core/yaml_locations.py",
        "models/__init__.py",
        "models/frameworks.py",
        "study/code_dependencies.py",
        "study/code_lock.py",
        "study/overlap.py",
        "study/plans.py",
        "tracking/client.py",
        "training/progress.py",
        "training/workers/base.py",
        "training/workers/factory.py",
        "training/workers/resources.py",
        "training/workers/timeouts.py",
    },
    "evaluate": {"models/__init__.py", "models/frameworks.py", "tracking/client.py"},
}
"""The files that a stage may run although an edit of them reruns nothing."""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    paths = StudyPaths(tmp_path_factory.mktemp("dependencies"))
    paths.raw_directory.mkdir()
    make_passenger_table(100).to_csv(paths.raw_directory / "train.csv", index=False)
    run_stages(PARAMS, paths)
    return Project(paths.directory)


def find_stage_code(stage, *experiments):
    return find_module_code(list_stage_modules(stage, *experiments))


def list_package_files(files):
    """Return those of `files` that lie in the package, relative to it."""
    prefix = f"{PACKAGE_DIRECTORY}/"
    return {str(file).removeprefix(prefix) for file in files if str(file).startswith(prefix)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["fetch d", "split d", "train lightgbm", "train torch", "evaluate lightgbm", "submit torch", "blend b"]
)
def test_stage_runs_only_hashed_code_and_its_own_framework(study, command):
    stage, name = command.split()
    output = study.run(sys.executable, "-c", TRACE_SCRIPT, stage, name, STOPWELL_TRACKING="off")
    files_and_modules = output.splitlines()[-1].split()
    hashed_files = list_package_files(find_stage_code(stage).files)
    expected_frameworks = set()
    if stage in ("train", "evaluate"):
        experiment = Experiment(dataset="d", framework=name, model="mlp" if name == "torch" else "boosting")
        hashed_files |= list_package_files(find_stage_code("train", experiment).files)
        expected_frameworks = {name}
    called_files = list_package_files(files_and_modules)
    assert f"stages/{stage}.py" in called_files
    assert called_files - hashed_files <= UNHASHED.get(stage, set())
    assert {"torch", "tensorflow", "keras", "lightgbm", "mlflow"} & set(files_and_modules) == expected_frameworks


def test_experiment_depends_only_on_its_family_backend_and_libraries():
    code = find_stage_code("train", Experiment(dataset="d", framework="lightgbm", model="boosting"))
    dependencies = [*list_package_files(code.files), *list_libraries(code)]
    unrelated = ("torch", "tensorflow", "keras", "mlp", "cnn", "rnn", "network", "reporting", "tracking", "delimited")
    assert [name for name in dependencies if any(word in name for word in unrelated)] == []
    assert "lightgbm" in dependencies


def test_installed_package_hash_excludes_other_libraries(tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "stopwell")
    (tmp_path / "numpy.py").write_text("")
    assert (
        CodeLock(StudyPaths(tmp_path), tmp_path / "stopwell").get_digest("split").hash == find_stage_code("split").hash
    )


def test_code_lock_replaces_parsing_only_for_the_sources_that_it_was_written_for(tmp_path, monkeypatch):
    paths = StudyPaths(tmp_path)
    package_directory = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "stopwell")
    lock = CodeLock(paths, package_directory)
    digest = lock.get_digest("split")
    lock.save()
    with monkeypatch.context() as patch:
        patch.delattr("stopwell.study.code_lock.find_module_code")
        assert CodeLock(paths, package_directory).get_digest("split") == digest
    with (package_directory / "stages/split.py").open("a") as file:
        file.write("LIMIT = 1\n")
    assert CodeLock(paths, package_directory).get_digest("split") != digest


@pytest.mark.parametrize("content", ["", "<<<<<<< HEAD", "[]", "{}", '{"format": 99}'])
def test_damaged_code_lock_changes_no_digest(tmp_path, content):
    paths = StudyPaths(tmp_path)
    paths.code_lock_file.write_text(content)
    assert CodeLock(paths).get_digest("split").hash == find_stage_code("split").hash


@pytest.mark.parametrize(
    ("edited", "has_equal_hash"),
    [
        ('def f(x):\n    """Says."""\n    # why\n    return (x + 0,\n            "a")\n', True),
        ("def f(x):\n    return x + 0.0, 'a'\n", False),
        ("def f(x):\n    return x + False, 'a'\n", False),
        ("def f(x):\n    return x - 0, 'a'\n", False),
        ("def f(x):\n    return x + 0, 'b'\n", False),
        ("def f(*, x):\n    return x + 0, 'a'\n", False),
    ],
)
def test_code_hash_ignores_comments_docstrings_and_formatting(tmp_path, edited, has_equal_hash):
    (tmp_path / "a.py").write_text("def f(x):\n    return x + 0, 'a'\n")
    (tmp_path / "b.py").write_text(edited)
    assert (Code([tmp_path / "a.py"], set()).hash == Code([tmp_path / "b.py"], set()).hash) == has_equal_hash


def test_train_does_not_depend_on_the_test_split():
    dependencies = template.build_pipeline("")["stages"]["train"]["do"]["deps"]
    assert [path.rpartition("/")[2] for path in dependencies if path.startswith("data/")] == [
        "train.arrow",
        "valid.arrow",
    ]


@pytest.mark.parametrize("file", [REPOSITORY / "dvc.yaml", *REPOSITORY.glob("studies/*/dvc.yaml")])
def test_every_dvc_yaml_comes_from_the_template(file):
    assert YAML(typ="safe").load(file) == template.build_pipeline("" if file.parent == REPOSITORY else "../../")
