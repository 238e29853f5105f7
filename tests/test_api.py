"""`stopwell.fit` and `Study`, with the stages in this process. test_api_pipeline.py runs them through DVC."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

import stopwell
from helpers import make_passenger_table, run_cli, run_stages
from stopwell import StopwellError, Study
from stopwell.api.pipeline import lock_study
from stopwell.data.data_frames import flatten_data_frame, write_data_frame
from stopwell.data.readers.tables import read_table
from stopwell.records.study_paths import StudyPaths
from stopwell.scaffold.portfolio import Portfolio
from stopwell.study.raw_params import read_params
from stopwell.sweeps.params_editor import parse_params, rewrite_params

LINEAR = {"framework": "sklearn", "model": "linear", "seed": 0}


def replace_dvc(monkeypatch, run_pipeline):
    """Replace `dvc repro` by `run_pipeline`, and the portfolio by one linear model."""
    monkeypatch.setattr("stopwell.api.pipeline.run_pipeline", lambda paths, *arguments: run_pipeline(paths=paths))
    monkeypatch.setattr("stopwell.scaffold.init.build_requirement_files", dict)
    monkeypatch.setattr(
        "stopwell.scaffold.params_generator.build_portfolio",
        lambda *arguments, **keywords: Portfolio({"linear": dict(LINEAR)}, has_blend=False),
    )


@pytest.fixture
def no_training(study_directory, monkeypatch):
    replace_dvc(monkeypatch, lambda paths: None)


@pytest.fixture
def in_process_training(study_directory, monkeypatch):
    replace_dvc(monkeypatch, run_stages)


@pytest.fixture(scope="module")
def passenger_study(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        replace_dvc(monkeypatch, run_stages)
        return stopwell.fit(make_passenger_table(200), "Kept", directory=tmp_path_factory.mktemp("study"))


def read_dataset(study):
    (dataset,) = read_params(study.directory / "params.yaml")["datasets"].values()
    return dataset


def edit_params(study, old, new):
    file = study.directory / "params.yaml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"metrc": "auc"}, "unknown keyword 'metrc'. Did you mean 'metric'"),
        ({"metric": "rmse2"}, "^metric: unknown metric 'rmse2'"),
        ({"target": "Kepd"}, "^target: unknown column 'Kepd'. Did you mean 'Kept'"),
        ({"target": None}, "^target: say which column to predict"),
        ({"target": pd.Series(range(60), range(1, 61))}, "different indexes"),
        ({"target": np.zeros(3)}, "3 labels for 60 rows"),
        ({"time_limit": 0}, "time_limit"),
        ({"train": [[1, 2]]}, "`train` must be a DataFrame or a path, got list"),
        ({"train": "absent.csv"}, "absent.csv"),
        ({"train": make_passenger_table(0)}, "^train: it is empty"),
        ({"train": make_passenger_table(60).assign(Fare=np.inf)}, "^train: line 1: Fare is infinite"),
        ({"test": make_passenger_table(9)[["Age", "Age"]]}, "^test: there are two columns named Age"),
        ({"estimators": {"tree": DecisionTreeClassifier}}, r"^estimators\['tree'\]: expected an estimator instance"),
        ({"directory": "."}, "holds other files"),
    ],
)
def test_invalid_argument_raises_and_writes_nothing(keywords, message, no_training):
    with pytest.raises(StopwellError, match=message):
        stopwell.fit(**{"train": make_passenger_table(60), "target": "Kept"} | keywords)
    assert sorted(path.name for path in Path().rglob("*")) == ["custom", "raw"]


def test_keywords_become_dataset_keys(no_training):
    table = make_passenger_table(60)
    study = stopwell.fit(table, "Kept", 0.3, 60, ignore="Age", missing=-999, metric="auc", seed=np.int64(7))
    expected = {"ignore": ["Age"], "read": {"missing": [-999]}, "metric": "auc", "test": 0.3, "seed": 7}
    assert {key: read_dataset(study)[key] for key in expected} == expected
    assert read_params(study.directory / "params.yaml")["time_limit"] == 60


def test_dtypes_are_evidence_unless_a_keyword_overrides_them(no_training):
    codes = np.arange(90) % 3
    table = make_passenger_table(90).assign(
        Port=pd.Categorical(codes * 10),
        Gate=pd.Categorical(codes),
        Postcode=(codes + 10001).astype(str),
        Size=pd.Categorical.from_codes(codes, ["small", "None", "large"], ordered=True),
        Kept=pd.Categorical.from_codes(np.arange(90) // 30, ["low", "middle", "high"], ordered=True),
    )
    dataset = read_dataset(stopwell.fit(table, "Kept", types={"Gate": "number"}))
    assert dataset["types"] == {"Gate": "number", "Port": "category", "Postcode": "category", "Size": "number"}
    assert dataset["value_map"] == {"Size": {"small": "0", "None": "1", "large": "2"}}
    assert (dataset["task"], dataset["order"]) == ("ordinal", ["low", "middle", "high"])
    assert read_dataset(stopwell.fit(table, "Kept", task="classification"))["task"] == "classification"


def test_list_cells_are_several_labels_and_ignored_vectors_are_allowed(no_training):
    table = make_passenger_table(60).assign(Tags=[["a", "b"], ["b"], ["a", "c"], []] * 15, Vector=[np.ones(2)] * 60)
    assert read_dataset(stopwell.fit(table, "Tags", ignore="Vector"))["task"] == "multilabel"


def test_index_is_the_id_and_never_a_feature(no_training):
    table = make_passenger_table(60)
    assert read_dataset(stopwell.fit(table.set_index("Ticket"), "Kept"))["id"] == "Ticket"
    assert read_dataset(stopwell.fit(table.set_index(["Ticket", "Deck"]), "Kept"))["ignore"] == ["Ticket", "Deck"]


def test_default_directory_follows_the_data_and_the_arguments(no_training):
    table = make_passenger_table(60)
    first = stopwell.fit(table, "Kept")
    edit_params(first, "seed: 0", "seed: 5")
    assert stopwell.fit(pd.concat([table[:9], table[9:]]), "Kept").directory == first.directory
    assert "seed: 5" in (first.directory / "params.yaml").read_text()
    others = [stopwell.fit(table[1:], "Kept"), stopwell.fit(table, "Kept", time_limit=30)]
    assert len({study.directory for study in (first, *others)}) == 3


def test_study_written_by_init_is_opened_but_not_rewritten(no_training, monkeypatch):
    monkeypatch.setattr("stopwell.scaffold.init._set_up_git_and_dvc", lambda *arguments: None)
    run_cli("init", "quick", "--time-limit", 45)
    assert read_params(Path("quick/params.yaml"))["time_limit"] == 45
    with pytest.raises(StopwellError, match="a study that fit"):
        stopwell.fit(make_passenger_table(60), "Kept", directory="quick")
    with pytest.raises(StopwellError, match="has no results"):
        Study("quick").leaderboard()
    with pytest.raises(StopwellError, match="there is no study in"):
        Study("raw")


@pytest.mark.slow
def test_other_data_keeps_the_edits_the_split_and_the_earlier_study(in_process_training):
    table = make_passenger_table(200).drop(columns="Ticket")
    first = stopwell.fit(table[:150], "Kept", directory="study", estimators={"tree": DecisionTreeClassifier()})
    first_dataset = read_dataset(first)
    first_model = Study("study").model
    expected = first.predict_proba(table)
    edit_params(first, "    target: Kept", "    ignore: [Age]\n    target: Kept")

    second = stopwell.fit(table.assign(Kept=~table["Kept"]), "Kept", directory="study")
    dataset = read_dataset(second)
    assert (dataset["ignore"], dataset["seed"], dataset["key"]) == (
        ["Age"],
        first_dataset["seed"],
        first_dataset["key"],
    )
    assert set(second.leaderboard().index) == {"linear", "tree"}
    assert (first.predict(table) != table["Kept"]).mean() > 0.8
    pd.testing.assert_frame_equal(Study("study/.stopwell/fits/1").predict_proba(table), expected)
    np.testing.assert_array_equal(first_model.probabilities(table), expected)


def test_another_target_in_the_studys_own_data_inherits_nothing(no_training):
    table = make_passenger_table(60)
    stopwell.fit(table, "Kept", directory="study", estimators={"tree": DecisionTreeClassifier()})
    study = stopwell.fit("study/raw/study/train.parquet", "Fare", directory="study")
    assert len(pd.read_parquet("study/raw/study/train.parquet")) == 60
    assert list(read_params(study.directory / "params.yaml")["experiments"]) == ["linear"]


def test_study_that_is_running_is_refused(no_training):
    study = stopwell.fit(make_passenger_table(60), "Kept", directory="study")
    with lock_study(StudyPaths(study.directory)), pytest.raises(StopwellError, match="another call is running"):
        stopwell.fit(make_passenger_table(70), "Kept", directory="study")
    assert len(pd.read_parquet("study/raw/study/train.parquet")) == 60


def test_invalid_estimator_leaves_params_unchanged(no_training):
    study = stopwell.fit(make_passenger_table(60), "Kept")
    original = (study.directory / "params.yaml").read_text()
    with pytest.raises(StopwellError, match="unknown key 'fold'"):
        study.add_estimators({"trees": {"framework": "lightgbm", "model": "boosting", "fold": 3}})
    assert (study.directory / "params.yaml").read_text() == original


def test_predictions_keep_the_callers_index_and_the_labels_type(passenger_study):
    rows = make_passenger_table(40, seed=1).set_axis([7, 7, *range(100, 62, -1)]).assign(Extra=[{"a": 1}] * 40)
    rows.iloc[-1, :-2] = rows.iloc[0, :-2]
    original = rows.copy()
    predictions = passenger_study.predict(rows)
    probabilities = passenger_study.predict_proba(rows)
    assert (predictions == rows["Kept"]).mean() > 0.8
    assert (predictions.name, predictions.dtype, list(probabilities.columns)) == ("Kept", bool, [False, True])
    assert probabilities.index.equals(rows.index)
    np.testing.assert_array_equal(probabilities, passenger_study.model.probabilities(rows))
    pd.testing.assert_frame_equal(rows, original)


def test_file_predictions_are_indexed_by_id(passenger_study, tmp_path):
    rows = make_passenger_table(5, seed=1)
    rows.to_csv(tmp_path / "rows.csv", sep=";", index=False)
    predictions = passenger_study.predict(tmp_path / "rows.csv", separator=";")
    assert predictions.tolist() == passenger_study.predict(rows).tolist()
    assert predictions.index.tolist() == rows["Ticket"].tolist()


def test_invalid_rows_raise_and_drifted_rows_warn(passenger_study):
    rows = make_passenger_table(60, seed=1)
    with pytest.raises(StopwellError, match=r"^rows: the rows lack Deck"):
        passenger_study.predict(rows.drop(columns="Deck"))
    with pytest.raises(StopwellError, match="unknown model 'liner'"):
        passenger_study.predict(rows, model="liner")
    with pytest.raises(StopwellError, match="could be a row or a column"):
        passenger_study.predict(rows.iloc[0])
    with pytest.warns(UserWarning, match="Fare") as caught:
        passenger_study.predict(rows.assign(Fare=100 * rows["Fare"]))
    assert caught[0].filename == __file__


def test_score_leaves_out_the_rows_that_the_model_has_seen(passenger_study):
    rows = make_passenger_table(80, seed=1)
    scores = passenger_study.score(rows.drop(columns="Kept"), rows["Kept"].to_numpy(), intervals=True)
    value, low, high = scores.loc["accuracy"]
    assert low < value == (passenger_study.predict(rows) == rows["Kept"]).mean() < high
    with pytest.warns(UserWarning, match="trained or stopped on, left out"):
        passenger_study.score(pd.concat([rows, make_passenger_table(200)]))


def test_explanations_rank_the_columns_that_determine_the_target(passenger_study):
    assert passenger_study.explain().index[:2].tolist() == ["Fare", "Deck"]
    reasons = passenger_study.explain(make_passenger_table(1, seed=1).assign(Fare=94.0))
    assert (reasons.index[0], reasons.iloc[0, 0] > 0) == ("Fare = 94", True)


def test_submission_has_each_test_row_of_a_frame_with_numbered_columns(in_process_training):
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)))
    test = features[100:].copy()
    test.iloc[3] = np.nan
    study = stopwell.fit(features[:100].join((3 * features[1]).rename(3)), 3, test)
    submission = pd.read_csv(study.directory / "submission.csv")
    np.testing.assert_allclose(submission["3"], study.predict(test), rtol=1e-5)
    np.testing.assert_allclose(study.predict(test).drop(103), 3 * test[1].drop(103), atol=0.5)
    with pytest.raises(StopwellError, match="has no probabilities"):
        study.predict_proba(test)


def test_nullable_boolean_labels_are_predicted_as_booleans(in_process_training):
    table = make_passenger_table(100)
    labels = table.pop("Kept").astype("boolean").mask(table.index < 5)
    assert stopwell.fit(table, labels).predict(table).dtype == bool


COLUMN_CASES = {
    "period": (pd.period_range("2024-01", periods=2, freq="M"), pd.to_datetime(["2024-01-01", "2024-02-01"])),
    "date": ([datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)], pd.to_datetime(["2024-01-01", "2024-02-01"])),
    "interval": (pd.cut([1, 9], [0, 5, 10]), ["(0, 5]", "(5, 10]"]),
    "decimal": ([Decimal("1.250"), Decimal(2)], [1.25, 2]),
    "mixed": ([1, "a"], ["1", "a"]),
    "set": ([{"b", "a"}, set()], ['["a", "b"]', "[]"]),
    "sparse": (pd.arrays.SparseArray([0, 2.5]), [0, 2.5]),
    "half": (np.array([0.5, 2], np.float16), [0.5, 2]),
    "huge": ([2**70, 1], [str(2**70), "1"]),
}


@pytest.mark.parametrize("case", COLUMN_CASES)
def test_column_is_read_back_with_its_values(case, tmp_path):
    values, expected = COLUMN_CASES[case]
    write_data_frame(flatten_data_frame(pd.DataFrame({"x": values})), tmp_path / "rows.parquet")
    assert read_table(tmp_path / "rows.parquet")["x"].tolist() == list(expected)


KEYS = st.sampled_from(["a", "b", "c", "no"])
VALUES = st.integers(0, 3) | st.lists(KEYS, max_size=2)
SECTIONS = st.dictionaries(KEYS, VALUES | st.dictionaries(KEYS, VALUES))
PARAMS_TEXT = "# header\nfixed: 1  # comment\na:\n  a: {a: 1, b: 2}  # flow\n  b:\n    - c\n  c:\n    a: 1\n\nb: 2\n"


@settings(max_examples=40)
@given(st.dictionaries(KEYS, VALUES | SECTIONS))
def test_rewritten_params_parse_as_requested_and_keep_other_lines(changes):
    text = rewrite_params(PARAMS_TEXT, {"fixed": 1} | changes)
    assert parse_params(text) == {"fixed": 1} | changes
    assert text.startswith("# header\nfixed: 1  # comment\n")
