"""Every change to what an experiment reads is detected, and a stored model keeps what it was trained with."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import mlflow
import pytest
from mlflow.pyfunc import scoring_server

from helpers import PATHS, Project, count_rows, make_passenger_table, run_cli, run_experiment, wait_until
from stopwell import Model
from stopwell.core import user_code

NETWORK_SOURCE = """\
import json
from pathlib import Path

from torch import nn

class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        width = json.loads(Path(__file__).with_name("net.json").read_text()) * json.load(open("custom/more/scale.json"))
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)

    def forward(self, rows):
        from parts.bend import bend
        return self.last(bend(self.first(rows)))
"""
USER_NETWORK_SETTINGS = "framework: torch, model: 'mine:Net', stopping: {max_steps: 30}"


def write_network_files(directory):
    files = {
        "mine.py": NETWORK_SOURCE,
        "net.json": "4",
        "more/scale.json": "2",
        "parts/bend.py": "from torch import tanh as bend",
    }
    for name, text in (files | {"README.md": "", "unused.py": ""}).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("name", "changes_hash"),
    [
        ("net.json", True),
        ("more/scale.json", True),
        ("parts/bend.py", True),
        ("README.md", False),
        ("unused.py", False),
    ],
)
def test_model_hash_covers_only_files_that_the_code_may_use(study_directory, name, changes_hash):
    write_network_files(study_directory / "custom")
    before = user_code.hash_model_files(["mine:Net"], PATHS.custom_directory)
    (study_directory / "custom" / name).write_text("print(3)")
    assert (user_code.hash_model_files(["mine:Net"], PATHS.custom_directory) != before) == changes_hash


@pytest.mark.slow
def test_stored_model_keeps_its_code_and_data_files(study_directory, tmp_path_factory):
    write_network_files(study_directory / "custom")
    rows = make_passenger_table(99)
    rows.to_csv("raw/t.csv", index=False)
    run_experiment("datasets: {d: {train: raw/t.csv, target: Kept}}", USER_NETWORK_SETTINGS)
    before = Model("models/e").probabilities(rows)
    for name, text in (("net.json", "5"), ("more/scale.json", "3"), ("parts/bend.py", "bend = abs")):
        Path("custom", name).write_text(text)
    assert (Model("models/e").probabilities(rows) == before).all()
    with chdir(tmp_path_factory.mktemp("elsewhere")):
        assert (Model(shutil.copytree(study_directory / "models/e", "copy")).probabilities(rows) == before).all()


@pytest.fixture
def study(tmp_path):
    make_passenger_table(200).to_csv(tmp_path / "train.csv", index=False)
    run_cli("init", tmp_path / "a%20b #1?" / "d", "--train", tmp_path / "train.csv", "--target", "Kept")
    study = Project(tmp_path / "a%20b #1?" / "d")
    datasets = (study.path / "params.yaml").read_text().partition("\nexperiments:")[0]
    experiment = "dataset: d, framework: lightgbm, model: boosting, seed: 0, stopping: {max_steps: 20}"
    (study.path / "params.yaml").write_text(f"{datasets}\nexperiments:\n  e: {{{experiment}}}\n")
    return study


@pytest.mark.slow
@pytest.mark.extended
def test_two_versions_of_a_network_serve_side_by_side(study, tmp_path):
    write_network_files(study.path / "custom")
    study.edit("params.yaml", "framework: lightgbm, model: boosting", "framework: torch, model: 'mine:Net'")
    rows = make_passenger_table(9, 1)
    expected = []
    for name, text in (("net.json", "4"), ("parts/bend.py", "bend = abs")):
        (study.path / "custom" / name).write_text(text)
        assert "train@e" in study.repro("train@e")
        expected.append(Model(study.path / "models/e").probabilities(rows))
    assert {path.name for path in study.path.parents[1].iterdir()} == {"train.csv", study.path.parent.name}
    logged = sorted(study.path.glob("mlruns/**/MLmodel"), key=os.path.getmtime)
    copies = (shutil.copytree(path.parent, tmp_path / str(index)) for index, path in enumerate(logged))
    models = [mlflow.pyfunc.load_model(str(copy)) for copy in copies]
    for model, probabilities in [*zip(models, expected, strict=True)] * 2:
        assert model.predict(rows, {"probabilities": True}).to_numpy() == pytest.approx(probabilities)
    records = json.loads(rows.to_json(orient="records", date_format="iso"))
    for inputs in (records, {name: [row[name] for row in records] for name in records[0]}):
        response = scoring_server.invocations(json.dumps({"inputs": inputs}), "application/json", models[1], None)
        assert json.loads(response.response)["predictions"] == (expected[1][:, 1] > 0.5).tolist()


@pytest.mark.slow
def test_params_edit_during_check_is_trained_by_the_next_run(study):
    edit = "sed -i s/seed..0/seed:\\ 5/ params.yaml"
    study.edit(
        "dvc.yaml", "cmd: stopwell stage check", f"cmd: stopwell stage check && (grep -q seed..5 params.yaml || {edit})"
    )
    study.repro("train@e", STOPWELL_TRACKING="off")
    wait_until(lambda: not list(study.path.glob(".stopwell/locks/*.read")))
    assert study.repro("train@e", STOPWELL_TRACKING="off") == {"check", "train@e"}
    assert study.read_json("models/e/record.json")["settings"]["seed"] == 5
    assert not study.repro("train@e")


@pytest.mark.slow
def test_data_edit_behind_a_symlink_is_read_by_the_next_run(study, tmp_path):
    linked_directory = tmp_path / "elsewhere"
    linked_directory.mkdir()
    (linked_directory / "again").symlink_to(linked_directory)
    (study.path / "raw/big").symlink_to(linked_directory)
    study.edit("params.yaml", "raw/d/train.csv", "raw/big/train.csv")
    for row_count in (100, 150):
        make_passenger_table(row_count).to_csv(linked_directory / "train.csv", index=False)
        study.repro("split@d")
        assert count_rows("train", "valid", "test", study=study.path) == row_count
