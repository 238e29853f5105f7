"""`stopwell init`, and the study that it writes: through real DVC, and its model through real MLflow."""

from functools import partial

import pandas as pd
import pytest
import requests

from helpers import (
    REPOSITORY,
    WAIT_TIMEOUT_SECONDS,
    Project,
    find_free_port,
    init_study,
    make_passenger_table,
    run_cli,
    start_server,
)
from stopwell.scaffold.project_files import TEMPLATE_DIRECTORY
from stopwell.study.params import load_study

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("init")]


@pytest.fixture(scope="module")
def data_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    files = {name: directory / f"{name}.csv" for name in ("train", "test", "sample")}
    test_table = make_passenger_table(50, seed=1)
    make_passenger_table(300).to_csv(files["train"], index=False)
    test_table.drop(columns="Kept").to_csv(files["test"], index=False)
    test_table[["Ticket"]].assign(Kept=False).to_csv(files["sample"], index=False)
    return files


def format_file_options(files):
    return [argument for name, path in files.items() for argument in (f"--{name}", path)]


@pytest.fixture(scope="module")
def study(data_files, tmp_path_factory):
    study = Project(tmp_path_factory.mktemp("init") / "my study")
    study.init_output = run_cli("init", study.path, *format_file_options(data_files), "--quick")
    study.repro()
    study.commit()
    return study


def test_init_prints_the_inferred_settings(study):
    for phrase in ("Target: Kept, 2 classes", "Dates: Booked", "submission's key: Ticket"):
        assert phrase in study.init_output


def test_init_and_repro_write_a_submission(study, data_files):
    submission = pd.read_csv(study.path / "submission.csv")
    assert submission["Ticket"].tolist() == pd.read_csv(data_files["sample"])["Ticket"].tolist()
    assert (submission["Kept"] == make_passenger_table(50, seed=1)["Kept"]).mean() > 0.8


def test_git_tracks_results_but_no_data(study):
    tracked = study.run("git", "ls-files").split()
    assert {"raw/my-study.dvc", "results/mlp/pairing.json", ".github/workflows/stopwell.yml"} <= set(tracked)
    assert not [name for name in tracked if name.endswith(("train.csv", ".html", ".arrow", ".db"))]


def test_changed_pin_invalidates_only_dependent_experiments(study):
    study.edit("requirements.txt", "torch==", "torch>=")
    assert "The check fails: mlp is stale." in study.run("stopwell", "diff", "HEAD", "--check", fails=True)
    study.run("git", "checkout", "requirements.txt")


def test_served_model_matches_the_submission(study, data_files, tmp_path):
    model_uri = study.find_runs("mlp")[0].data.tags["model_uri"]
    port = find_free_port()
    command = ["mlflow", "models", "serve", "-m", model_uri, "--port", port, "--env-manager", "local"]
    with start_server(command, port, tmp_path, MLFLOW_TRACKING_URI=f"sqlite:///{study.path}/mlflow.db") as (uri, _):
        post = partial(requests.post, f"{uri}/invocations", timeout=WAIT_TIMEOUT_SECONDS)
        response = post(data_files["test"].read_bytes(), headers={"Content-Type": "text/csv"})
        error_response = post(json={"dataframe_records": [{"Fare": 3}]})
    assert response.json()["predictions"] == pd.read_csv(study.path / "submissions/mlp.csv")["Kept"].tolist()
    assert error_response.status_code == 400
    assert "the rows lack Deck" in error_response.text


def test_init_does_not_overwrite_a_study(study, data_files):
    with pytest.raises(SystemExit, match="overwrites nothing"):
        run_cli("init", study.path, *format_file_options(data_files))
    assert study.run("git", "status", "--porcelain") == ""


def test_failed_init_leaves_no_files(data_files, tmp_path):
    with pytest.raises(SystemExit, match="--target: say which column to predict"):
        run_cli("init", tmp_path / "new", "--train", data_files["train"])
    assert not list(tmp_path.iterdir())


def test_init_without_data_adds_the_quick_study_to_a_repository(tmp_path):
    Project(tmp_path).run("git", "init", "-q")
    (tmp_path / "ml").mkdir()
    (tmp_path / "ml/.gitignore").write_text("user-pattern")
    run_cli("init", tmp_path / "ml")
    expected = {
        name: experiment.model_copy(update={"framework": "torch"})
        for name, experiment in load_study(REPOSITORY / "params.yaml").experiments.items()
    }
    assert load_study(tmp_path / "ml/params.yaml").experiments == expected
    assert (tmp_path / "ml/.gitignore").read_text().startswith("user-pattern\n")
    assert not (tmp_path / "ml/.git").exists()
    assert 'working-directory: "ml"' in (tmp_path / ".github/workflows/stopwell.yml").read_text()
    assert Project(tmp_path / "ml").repro("check") == {"check"}
    for plot in TEMPLATE_DIRECTORY.glob("*.json"):
        assert plot.read_bytes() == (REPOSITORY / ".dvc/plots" / plot.name).read_bytes()


def test_clone_pulls_raw_data_and_runs_a_temporary_experiment(tmp_path):
    study = init_study(make_passenger_table(60), tmp_path)
    clone = Project(tmp_path / "clone")
    study.run("dvc", "remote", "add", "-d", "team", tmp_path / "remote")
    study.commit()
    study.run("dvc", "push")
    study.run("git", "clone", "-q", ".", clone.path)
    clone.run("dvc", "pull", "--allow-missing")
    assert (clone.path / "raw/study/train.csv").read_bytes() == (tmp_path / "train.csv").read_bytes()
    assert "Ran experiment" in clone.run("dvc", "exp", "run", "--temp", "check")
