"""The root study, run once through real DVC and MLflow."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from helpers import RepositoryCopy
from stopwell import Model
from stopwell.data.rows import Rows
from stopwell.metrics.scoring import compute_classification_metrics

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("quick study")]
EXPERIMENTS = {"rnn": "digits", "cnn": "digits", "mlp": "digits", "iris": "iris"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    clone = RepositoryCopy(tmp_path_factory.mktemp("quick"))
    clone.repro()
    clone.first_output = clone.output
    clone.head = clone.run("git", "rev-parse", "HEAD").strip()
    clone.commit()
    return clone


def test_every_experiment_stops_early_and_the_cnn_is_accurate(study):
    metrics = {name: study.read_json(f"results/{name}/metrics.json") for name in EXPERIMENTS}
    assert {result["stop_reason"] for result in metrics.values()} == {"plateau", "patience"}
    assert metrics["cnn"]["test"]["accuracy"] > 0.98
    assert set(metrics["iris"]["valid"]) == {"loss", "accuracy", "precision", "recall", "f1"}


def test_output_has_the_ranking_and_no_warnings(study):
    report = (study.path / "report.md").read_text()
    ranked = [line.split()[1] for line in report.partition("## iris")[0].splitlines() if "% |" in line]
    accuracies = [study.read_json(f"results/{name}/metrics.json")["valid"]["accuracy"] for name in ranked]
    assert len(ranked) == 3
    assert accuracies == sorted(accuracies, reverse=True)
    assert report in study.first_output
    assert "stopwell ui" in study.first_output
    assert not any(noise in study.first_output.lower() for noise in ("warning", "\x1b", "traceback"))


def test_second_repro_runs_nothing(study):
    assert study.repro() == set()
    assert study.run("git", "status", "--porcelain") == ""


@pytest.mark.parametrize(("name", "dataset"), EXPERIMENTS.items())
def test_mlflow_run_holds_training_evaluation_and_submission(study, name, dataset):
    (run,) = study.find_runs(name)
    client = study.create_client()
    record = study.read_json(f"models/{name}/record.json")
    results = study.read_json(f"results/{name}/metrics.json")
    logged = run.data.metrics
    tags = run.data.tags
    curve = record["members"][0]["curve"]
    assert (run.info.status, client.get_experiment(run.info.experiment_id).name) == ("FINISHED", dataset)
    assert (run.data.params["training.optimizer"], run.data.params["data.valid"]) == ("adamw", "0.2")
    assert (tags["mlflow.source.git.commit"], tags["data_hash"]) == (study.head, record["data_hash"])
    assert tags["stop_reason"] == results["stop_reason"]
    assert tags["mlflow.note.content"].partition("\n")[0] in study.first_output
    assert tags["mlflow.note.content"].endswith(f"dvc repro submit@{name}")
    assert (tags["branch"], run.inputs.dataset_inputs[0].dataset.name) == ("main", dataset)
    assert (logged["stopped_epoch"], logged["best_epoch"]) == (results["stopped_epoch"], results["best_epoch"])
    # The left side was measured during training; the right by the reloaded model, from raw rows.
    assert logged["valid_loss"] == pytest.approx(results["valid"]["loss"], abs=1e-6)
    assert logged["test_accuracy"] == results["test"]["accuracy"]
    for metric in ("train_loss", "valid_loss", "learning_rate"):
        history = client.get_metric_history(run.info.run_id, f"curve/{metric}")
        assert sorted((entry.step, entry.value) for entry in history) == [
            (point["step"], point[metric]) for point in curve
        ]
    assert {item.path for item in client.list_artifacts(run.info.run_id)} == {
        "summary.txt",
        "evaluation",
        "submission",
        "figures",
    }
    assert run.info.artifact_uri.startswith(str(study.path / "mlruns"))


@pytest.mark.parametrize(("name", "header"), [("rnn", "ImageId"), ("iris", "Id")])
def test_submission_matches_model_predictions(study, name, header):
    rows = Rows.load(study.path / f"data/{EXPERIMENTS[name]}/test.arrow")
    model = Model(study.path / "models" / name)
    submission = pd.read_csv(study.path / f"submissions/{name}.csv")
    assert list(submission) == [header, "Label"]
    assert submission[header].tolist() == list(range(1, len(rows) + 1))
    assert submission["Label"].tolist() == model.predict(rows.inputs).tolist()
    loss = study.read_json(f"results/{name}/metrics.json")["test"]["loss"]
    metrics = compute_classification_metrics(np.log(model.probabilities(rows.inputs)), rows.labels)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)


def test_logged_model_loads_with_its_bundled_code(study):
    uri = study.find_runs("iris")[0].data.tags["model_uri"]
    code = (
        f"import mlflow; model = mlflow.pyfunc.load_model({uri!r}); import stopwell\n"
        "print(stopwell.__file__, *model.predict([[5.0, 3.4, 1.5, 0.2], [7.2, 3.2, 6.3, 2.3]]))"
    )
    package_file, *labels = study.run(sys.executable, "-c", code).split()[-3:]
    assert labels == ["setosa", "virginica"]
    assert package_file.startswith(str(study.path / "mlruns"))


def test_replay_gives_the_same_table_for_every_source(study):
    sources = ["mlp", "models/mlp", "results/mlp/curves.csv", study.find_runs("mlp")[0].info.run_id]
    (table,) = {study.run("stopwell", "replay", source) for source in sources}
    results = study.read_json("results/mlp/metrics.json")
    assert f"patience 10 {results['stopped_epoch']} {results['best_epoch']} " in " ".join(table.split())


def test_diffs_work_on_a_clone_with_no_remote_or_cache(study, tmp_path):
    study.run("git", "clone", "-q", ".", str(tmp_path / "clone"))
    clone_directory = tmp_path / "clone"
    shutil.copytree(clone_directory / "results/rnn", clone_directory / "results/mlp", dirs_exist_ok=True)
    study.edit(clone_directory / "params.yaml", "patience: 10", "patience: 4")
    metrics = json.loads(study.run("dvc", "metrics", "diff", "--json", cwd=clone_directory))
    assert list(metrics) == ["results/mlp/metrics.json"]
    assert "experiments.mlp.stopping.patience" in study.run("dvc", "params", "diff", cwd=clone_directory)
    plots = study.run(
        "dvc", "plots", "diff", "-o", str(clone_directory / "dvc_plots"), cwd=clone_directory / "pipeline"
    )
    assert "WARNING" not in plots
    page = (clone_directory / "dvc_plots/index.html").read_text()
    assert all(
        word in page for word in ("results/mlp/curves.csv", "results/mlp/confusion.csv", '"HEAD"', '"workspace"')
    )


def test_both_frameworks_log_the_same_keys(study):
    torch, tensorflow = (study.find_runs(name)[0].data for name in ("rnn", "mlp"))
    assert torch.metrics.keys() == tensorflow.metrics.keys()
    assert all(key.startswith("network.") for key in torch.params.keys() ^ tensorflow.params.keys())
