"""Files that each released format version stored still load, and give the outputs that they gave then.

tests/formats/N is a sample of format N. Never edit a sample to make a test pass: add a migration instead.
"""

import io
import json
import runpy
import shutil
import sys
import tarfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from helpers import SHARED, run_cli
from stopwell import Model, StopwellError
from stopwell.comparison.format2_rows import load_sample
from stopwell.comparison.verdicts import compare_results
from stopwell.core.files import decode_array
from stopwell.data.rows import Rows
from stopwell.records.pairing import Pairing
from stopwell.records.results import Metrics, ScriptSummary, SearchSummary
from stopwell.records.run import Record
from stopwell.records.sample_submission import SourceDetails
from stopwell.records.scripts import ScriptRecord
from stopwell.records.trials import SweepRecord, Trial
from stopwell.study.params import load_study
from stopwell.study.revisions import Revision

FORMAT_1 = Path(__file__).with_name("formats") / "1"
FORMAT_2 = Path(__file__).with_name("formats") / "2"
STUDY_2 = FORMAT_2 / "study"

RECORD_CLASSES = {
    "models/*/record.json": Record,
    "blends/*/record.json": Record,
    "data/*/source/details.json": SourceDetails,
    "results/*/metrics.json": Metrics,
    "results/*/search.json": SearchSummary,
    "results/*/script.json.stored": ScriptSummary,
    ".stopwell/runs/*/*/record.json": ScriptRecord,
    ".stopwell/sweeps/*/sweep.json": SweepRecord,
    ".stopwell/sweeps/*/trial-*.json": Trial,
}


def read_json(path):
    return json.loads(path.read_text())


PREDICTIONS_2 = read_json(FORMAT_2 / "predictions.json")
OUTCOMES_2 = read_json(FORMAT_2 / "outcomes.json")


def assert_predictions_match(model, rows, predictions, probabilities, tolerance=1e-5):
    actual = model.predict(rows)
    if not model.classes:
        assert actual == pytest.approx(np.array(predictions), rel=tolerance)
        return
    # Compared as JSON, since True == 1 == 1.0 would hide a change of label type.
    assert json.dumps(actual.tolist()) == json.dumps(predictions)
    assert model.probabilities(rows) == pytest.approx(np.array(probabilities), abs=tolerance)


def count_leaf_values(content):
    """Count the scalars in nested dicts and lists, whatever their keys."""
    if isinstance(content, dict):
        content = list(content.values())
    if isinstance(content, list | tuple):
        return Counter(value for item in content for value in count_leaf_values(item).elements())
    return Counter([content])


@pytest.fixture
def project(repository, monkeypatch):
    """A copy of the format 2 study in a git repository, which is the current directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(STUDY_2, repository.path, dirs_exist_ok=True)
    # With their real names, DVC and `stopwell diff` would take these files for part of Stopwell's own repository.
    for file in list(repository.path.rglob("*.stored")):
        file.rename(file.with_suffix(""))
    yield repository
    sys.modules.pop("mine", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "tensorflow", "lightgbm", "blend", "own", "cnn"])
def test_format_1_model_reproduces_its_predictions(name):
    if name in ("blend", "own"):
        rows = pd.read_csv(FORMAT_1 / "rows.csv")
    else:
        rows = Rows.load(FORMAT_1 / ("images.arrow" if name == "cnn" else "test.arrow")).inputs
    expected = read_json(FORMAT_1 / "answers.json")[name]
    model = Model(FORMAT_1 / "trained" / name)
    assert_predictions_match(model, rows, expected["answers"], expected.get("probabilities"))


def test_format_1_params_and_results_load():
    assert len(load_study(FORMAT_1 / "params.yaml").experiments) == 3
    result = Revision.from_directory(FORMAT_1).results["lightgbm"]
    assert decode_array(result.pairing.sample["right"]).mean() == pytest.approx(
        result.metrics.ensemble["valid"]["accuracy"], abs=1e-6
    )
    assert compare_results(result.pairing, result.pairing).estimate.value == 0
    assert len(result.curves) > 1


@pytest.mark.slow
@pytest.mark.parametrize("directory", PREDICTIONS_2)
def test_format_2_model_reproduces_its_predictions(tmp_path, directory):
    expected = PREDICTIONS_2[directory]
    rows = read_json(FORMAT_2 / "inputs.json")[expected["dataset"]]
    if isinstance(rows, dict):
        rows = pd.DataFrame(rows)
    # Outside the study, so that the model can use only its own copies of the encoders and of custom/.
    model_directory = shutil.copytree(STUDY_2 / directory, tmp_path / "model")
    # Embeddings are rounded to half precision, and another CPU may round the other way. One without bf16
    # also runs the fine-tuned encoder in fp32.
    tolerance = 5e-3 if (model_directory / "encoders").exists() else 1e-5
    model = Model(model_directory)
    assert model.classes == expected["classes"]
    assert_predictions_match(model, rows, expected["predictions"], expected.get("probabilities"), tolerance)
    if "as_scored" in expected:
        probabilities = Model(model_directory, as_scored=True).probabilities(rows)
        assert probabilities == pytest.approx(np.array(expected["as_scored"]), abs=tolerance)


def test_format_2_model_detects_drift_from_its_profile():
    model = Model(STUDY_2 / "models/margin")
    rows = pd.read_csv(STUDY_2 / "raw/table.csv", sep=";", dtype=str)
    assert model.drift(rows) == []
    messages = model.drift(rows.assign(Fare="900,5", Luggage="", Port="unseen"))
    assert len(messages) == 3
    assert all(column in " ".join(messages) for column in ("Fare", "Luggage", "Port"))


@pytest.mark.parametrize("pattern", RECORD_CLASSES)
def test_format_2_record_loads_without_dropping_a_value(pattern):
    """Pydantic ignores unknown keys, so a field that is renamed without a migration would silently be empty."""
    files = list(STUDY_2.glob(pattern))
    assert files
    for file in files:
        stored = read_json(file)
        del stored["format"]
        loaded = RECORD_CLASSES[pattern].read(file).model_dump()
        assert not count_leaf_values(stored) - count_leaf_values(loaded), file


def test_format_2_rows_load_without_dropping_a_column():
    files = list(STUDY_2.glob("data/**/*.arrow"))
    assert files
    for file in files:
        table = pa.ipc.open_file(file).read_all()
        rows = Rows.load(file)
        loaded = [value.tolist() for value in vars(rows).values() if isinstance(value, np.ndarray)]
        input_names = [name for name in table.column_names if name.startswith("inputs.")]
        assert [f"inputs.{name}" for name in rows.inputs] == input_names, file
        for name, stored in table.drop_columns(input_names).to_pydict().items():
            assert stored in loaded, (file, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["params.yaml", "other-params.yaml"])
def test_format_2_params_are_valid(project, name):
    shutil.copyfile(STUDY_2 / name, "params.yaml")
    assert "params.yaml is valid" in run_cli("check")


def test_format_2_predictions_reproduce_the_submissions(project):
    for directory in Path("models").iterdir():
        submission = Path("submissions", f"{directory.name}.csv")
        submission.unlink()
        run_cli("stage", "submit", directory.name)
        pd.testing.assert_frame_equal(pd.read_csv(submission), pd.read_csv(STUDY_2 / submission))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "boosting", "forward-folds", "targets", "counts", "grades", "flags", "cnn"])
def test_format_2_model_and_rows_reproduce_the_results(project, name):
    results = Path("results", name)
    shutil.rmtree(results)
    run_cli("stage", "evaluate", name)
    actual = read_json(results / "metrics.json")
    expected = read_json(STUDY_2 / results / "metrics.json")
    for split in ("valid", "test"):
        assert actual[split]["loss"] == pytest.approx(expected[split]["loss"], abs=1e-5)
    pd.testing.assert_frame_equal(pd.read_csv(results / "curves.csv"), pd.read_csv(STUDY_2 / results / "curves.csv"))
    comparison = compare_results(
        Pairing.read(STUDY_2 / results / "pairing.json"), Pairing.read(results / "pairing.json")
    )
    assert comparison.verdict == "within noise"
    assert comparison.scores[0] == pytest.approx(comparison.scores[1], rel=0.01)


@pytest.mark.parametrize("name", ["mlp", "boosting", "margin"])
def test_format_2_pairing_rows_reproduce_the_jackknives(name):
    """These depend on each row's block and weight."""
    path = STUDY_2 / "results" / name / "pairing.json"
    pairing = Pairing.read(path)
    jackknives = np.array(read_json(path)["members"])
    rows = load_sample(pairing, pairing.positive)
    assert np.array(list(map(rows.compute_jackknife, rows.members))) == pytest.approx(jackknives, abs=1e-5)
    seeds = pairing.metrics[pairing.metric].seeds
    assert [seed.score for seed in seeds] == jackknives[:, 0].tolist()
    expected_errors = jackknives[:, 1:].std(axis=1) * (jackknives.shape[1] - 2) ** 0.5
    assert [seed.standard_error for seed in seeds] == pytest.approx(expected_errors)


@pytest.mark.slow
def test_format_2_results_pair_by_their_stored_rows(project):
    files = list(Path().glob("results/*/pairing.json"))
    # Unequal fingerprints make the diff recompute each metric from the stored rows.
    for file in files:
        pairing = read_json(file)
        file.write_text(json.dumps(pairing | {"fingerprints": dict.fromkeys(pairing["fingerprints"], "0")}))
    project.commit()
    for file in files:
        shutil.copyfile(STUDY_2 / file, file)
    entries = {entry["experiment"]: entry for entry in json.loads(run_cli("diff", "HEAD", "--json"))["experiments"]}
    assert len(entries) == len(files)
    for file in files:
        entry = entries[file.parent.name]
        pairing = read_json(file)
        expected = read_json(file.with_name("metrics.json"))["valid"][entry["metric"]]
        assert entry["verdict"] == "within noise", file
        assert entry["paired_scores"] == pytest.approx([expected, expected], rel=0.01), file
    assert entries["classifier"]["stale"] is None


@pytest.mark.slow
def test_format_2_script_results_accept_another_seed(project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "classifier", "2"])
    runpy.run_path(str(project.path / "train.py"), run_name="__main__")
    results = Path("results/classifier")
    assert read_json(results / "metrics.json")["seeds"] == 3
    curves = pd.read_csv(results / "curves.csv")
    pd.testing.assert_frame_equal(curves[curves["seed"] < 2], pd.read_csv(STUDY_2 / results / "curves.csv"))


@pytest.mark.slow
def test_format_2_sweeps_and_script_runs_sync_to_mlflow(project):
    # Logging a model takes about a second, and reads nothing that the tests above do not.
    shutil.rmtree("models")
    shutil.rmtree("blends")
    project.run("stopwell", "sync")
    client = project.create_client()

    for file in STUDY_2.glob(".stopwell/sweeps/*/trial-*.json"):
        trial = read_json(file)
        (run,) = project.find_runs(f"{file.parent.name.partition('-')[0]} trial {trial['number']}")
        assert run.data.tags["trial_state"] == trial["state"]
        assert run.data.metrics.get("valid_loss") == trial.get("valid", {}).get("loss")

    runs = {run.data.params["seed"]: run for run in project.find_runs("classifier")}
    stored_seeds = read_json(STUDY_2 / "results/classifier/script.json.stored")["seeds"]
    assert runs.keys() == stored_seeds.keys() == {"0", "1"}
    for seed, metrics in stored_seeds.items():
        run_id = runs[seed].info.run_id
        assert runs[seed].data.metrics["valid_accuracy"] == metrics["valid"]["accuracy"]
        assert len(client.get_metric_history(run_id, "curve/train_loss")) == metrics["stopped_epoch"]
        assert {"requirements.txt", "weights"} <= {artifact.path for artifact in client.list_artifacts(run_id)}
    assert [run.info.status for run in project.find_runs("crash")] == ["FAILED"]


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTCOMES_2)
def test_format_2_stopper_state_resumes_to_the_same_outcome(name):
    resume_run = runpy.run_path(str(FORMAT_2 / "training_runs.py"))["resume_run"]
    actual = resume_run(FORMAT_2 / "checkpoints" / name)
    expected = OUTCOMES_2[name]
    # The explanation's wording is free to change.
    for field in expected["outcome"].keys() - {"explanation"}:
        assert actual["outcome"][field] == pytest.approx(expected["outcome"][field], abs=1e-4), field
    for key in expected.keys() - {"outcome"}:
        assert np.array(actual[key]) == pytest.approx(np.array(expected[key]), abs=1e-4), key


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_titanic_study_reproduces_its_predictions(repository, version):
    archive_path = SHARED / f"data/studies/format{version}-study.tar.gz"
    if not archive_path.exists():
        pytest.skip("the stored Titanic studies are not beside the checkout")
    with tarfile.open(archive_path) as archive:
        archive.extractall(repository.path, filter="data")
    (test_file,) = Path().glob("raw/*/test.csv")
    expected_files = list(Path().glob("expected-*.csv"))
    assert expected_files
    for file in expected_files:
        output = run_cli("predict", file.stem.removeprefix("expected-"), test_file, "--probabilities")
        pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output)), pd.read_csv(file), atol=1e-5)


@pytest.mark.parametrize("name", ["models/grades/record.json", "results/grades/pairing.json"])
def test_file_of_a_newer_format_is_refused(project, name):
    Path(name).write_text(json.dumps(project.read_json(name) | {"format": 99}))
    with pytest.raises(StopwellError, match="Upgrade Stopwell"):
        Model("models/grades")
        assert Revision.from_directory(project.path).results


@pytest.mark.slow
@pytest.mark.parametrize("section", ["network", "transformer"])
def test_record_cannot_name_a_function_to_call(tmp_path, section):
    model_directory = shutil.copytree(FORMAT_1 / "trained/torch", tmp_path / "model")
    marker = tmp_path / "marker"
    record = read_json(model_directory / "record.json")
    record["settings"][section] = {"use": "os:makedirs", "args": {"name": str(marker)}}
    if section == "network":
        record["settings"]["model"] = "os:makedirs"
    (model_directory / "record.json").write_text(json.dumps(record))
    with pytest.raises(StopwellError, match="must be a torch Module") if section == "network" else nullcontext():
        Model(model_directory).predict(Rows.load(FORMAT_1 / "test.arrow").inputs)
    assert not marker.exists()
