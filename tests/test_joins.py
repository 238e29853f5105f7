"""Side tables are joined by their keys, and a sample's ids are composed from columns."""

from pathlib import Path

import pandas as pd
import pytest

from helpers import generate_params, make_passenger_table, parse_dataset_settings, run_cli, run_experiment
from panels import make_panel, split_panel
from stopwell import Model, StopwellError
from stopwell.api.arguments import parse_dataset_arguments
from stopwell.data.composed_ids import infer_id_format
from stopwell.data.loader import load_dataset
from stopwell.data.parsing import ValueFormat
from stopwell.data.settings import Dataset

pytestmark = pytest.mark.usefixtures("study_directory")

PASSENGERS = make_passenger_table(120)
DECKS = pd.DataFrame({"Deck": ["upper", "lower", "stern"], "Height": [12.5, 3.25, 7.0], "Crew": ["a", "b", "a"]})


def load_joined(side, key=(), train=PASSENGERS, **csv_options):
    train.to_csv("train.csv", index=False)
    side.to_csv("side.csv", index=False, **csv_options)
    dataset = Dataset(train="train.csv", target="Kept", join=[{"file": "side.csv", "key": list(key)}])
    return load_dataset(dataset, inferring=True)


@pytest.mark.parametrize(
    ("side", "csv_options"),
    [
        (DECKS, {}),
        (pd.concat([DECKS, DECKS[:1]]), {"sep": ";", "decimal": ",", "lineterminator": "\r"}),
        (DECKS.assign(Deck=DECKS["Deck"].str.upper()).rename(columns={"Deck": "DECK"}), {}),
    ],
)
def test_side_table_gives_the_same_columns_in_any_spelling(side, csv_options):
    loaded = load_joined(side, **csv_options)
    expected = PASSENGERS.merge(DECKS, how="left")[["Height", "Crew"]]
    pd.testing.assert_frame_equal(loaded.parts["train"].inputs[["Height", "Crew"]], expected)
    assert loaded.inferred_settings["join",].value == [{"file": "side.csv", "key": ["Deck"]}]


def test_dates_are_joined_by_value_and_unmatched_rows_are_counted():
    days = PASSENGERS["Booked"].drop_duplicates().sort_values()[1:]
    loaded = load_joined(pd.DataFrame({"Booked": days, "Day": days.dt.day}), date_format="%d/%m/%Y")
    expected = PASSENGERS["Booked"].dt.day.where(PASSENGERS["Booked"].isin(days))
    assert loaded.parts["train"].inputs["Day"].equals(expected.astype(float))
    assert any(note.endswith(f"are missing: {expected.isna().sum()}.") for note in loaded.notes)


def test_shared_column_is_joined_only_if_it_differs():
    train = PASSENGERS.merge(DECKS).assign(Height=PASSENGERS["Fare"])
    columns = load_joined(DECKS, ["Deck"], train).parts["train"].schema.columns
    assert [name for name in columns if name.startswith("side ")] == ["side Height"]


@pytest.mark.parametrize(
    ("side", "key", "message"),
    [
        (pd.concat([DECKS, DECKS[:1].assign(Height=1)]), [], "side.csv: lines 2 and 5 both have Deck upper.*multiply"),
        (DECKS.assign(Deck=["x", "y", "z"]), [], "no training row has any of its values of Deck"),
        (DECKS.rename(columns={"Deck": "Level"}), [], "no column in common"),
        (DECKS, ["Fare"], "it lacks Fare"),
        (DECKS.assign(Age=[20, 30, 40]), [], r"its key could be \['Deck'\].*\['Age'\]"),
        (DECKS.assign(Kept=[True, False, True]), ["Deck"], "it has the target Kept"),
    ],
)
def test_faulty_side_table_is_refused_with_the_cause(side, key, message):
    with pytest.raises(StopwellError, match=message):
        load_joined(side, key)


def test_fit_takes_side_tables_as_frames_or_paths(tmp_path):
    DECKS[["Deck", "Crew"]].to_csv("crew.csv", index=False)
    join = [Path("crew.csv"), {"file": DECKS[["Deck", "Height"]], "key": "Deck"}]
    settings = parse_dataset_arguments({"train": PASSENGERS, "target": "Kept", "join": join}).write_frames(tmp_path)
    assert {"Crew", "Height"} <= load_dataset(Dataset(**settings)).parts["train"].schema.columns.keys()


def test_composed_ids_are_inferred_whichever_column_comes_first():
    test = pd.DataFrame({"Shop": [*"1122"], "Item": [*"1213"], "Day": ["13/01/2024"] * 4}, dtype="str")
    sample_ids = pd.Series(["1_1_2024-01-13", "2_1_2024-01-13", "1_2_2024-01-13", "3_2_2024-01-13"])
    assert infer_id_format(test, sample_ids, ValueFormat()).value == "{Item}_{Shop}_{Day:%Y-%m-%d}"
    assert infer_id_format(test, sample_ids.str.replace("3_", "4_"), ValueFormat()) is None


@pytest.mark.slow
def test_submission_and_prediction_make_the_same_join(study_directory):
    train, test = split_panel(make_panel())
    pd.DataFrame({"Shop": [3, 2, 1], "Area": [30.5, 20.5, 10.5], "Unit": "m2"}).to_csv("raw/shops.csv", index=False)
    ids = test["Item"] + "-" + test["Shop"].astype(str) + "-" + test["Date"].dt.strftime("%Y%m%d")
    sample = pd.DataFrame({"RowKey": ids[::-1], "Sales": 0})
    test = test.drop(columns="Sales")
    options = ["--join", "raw/shops.csv", "--task", "regression", "--quick"]
    params = generate_params(study_directory, train, *options, test=test, sample=sample)
    settings = parse_dataset_settings(params)
    assert settings["join"] == [{"file": "raw/shops.csv", "key": ["Shop"]}]
    assert settings["id_format"] == "{Item}-{Shop}-{Date:%Y%m%d}"

    submission, _ = run_experiment(params, "model: linear")
    assert submission["RowKey"].tolist() == sample["RowKey"].tolist()
    Path("raw/shops.csv").unlink()
    model = Model("models/e")
    assert "Area" in model.schema.columns
    assert model.predict(test) == pytest.approx(submission["Sales"][::-1].to_numpy())
    assert model.predict(test.assign(Area=99)) != pytest.approx(model.predict(test))
    assert run_cli("predict", "e", "raw/test.csv").splitlines()[1].startswith(f"{ids.iloc[0]},")
    assert list(pd.read_parquet("models/e/side-table-0.parquet")) == ["Area"], "the constant Unit is no feature"


def test_stated_id_format_names_the_rows_to_forecast(study_directory):
    options = ["--target", "Sales", "--horizon", 2, "--id-format", "{shop}/{item}@{date:%d.%m}", "--quick"]
    settings = parse_dataset_settings(generate_params(study_directory, make_panel(), *options))
    assert load_dataset(Dataset(**settings)).parts["test"].ids[:3].tolist() == [
        "1/tea@30.03",
        "1/tea@31.03",
        "1/jam@30.03",
    ]
