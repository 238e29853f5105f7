"""Validation imitates the test file, and no test label affects it."""

import numpy as np
import pandas as pd
import pytest

from helpers import generate_params, make_passenger_table, parse_dataset_settings, run_experiment
from stopwell import Model

pytestmark = pytest.mark.slow


def make_visits(first_patient, column, id_format):
    """Return visits whose measurements identify the patient and are independent of the label."""
    random = np.random.default_rng(first_patient)
    patients = np.arange(60).repeat(8)
    table = pd.DataFrame(random.normal(size=(60, 4))[patients] + random.normal(0, 0.05, (480, 4))).add_prefix("m")
    table[column] = [id_format.format(first_patient + patient) for patient in patients]
    return table.assign(y=random.choice(["a", "b"], 60)[patients])


def make_hourly_rides(first_hour, row_count):
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(first_hour, first_hour + row_count), "h")
    temperature = np.random.default_rng(first_hour).uniform(0, 25, row_count).round(1)
    return pd.DataFrame({"datetime": times, "temperature": temperature, "rides": 99 * (times.hour > 6) + temperature})


@pytest.fixture
def init_passengers(study_directory):
    return lambda train, test, *options: generate_params(
        study_directory, train, "--target", "Kept", *options, test=test
    )


@pytest.mark.parametrize(("column", "id_format"), [("patient_id", "P{}"), ("subject", "{}"), ("who", "case-{:03}")])
def test_only_new_entities_become_groups(study_directory, column, id_format):
    train = make_visits(0, column, id_format)
    params = generate_params(study_directory, train, "--target", "y", test=make_visits(60, column, id_format))
    assert f"group: {column}  # its values recur in training and are new in the test file" in params
    _, metrics = run_experiment(params, "framework: lightgbm, model: boosting, stopping: {max_steps: 40}")
    assert metrics["valid"]["accuracy"] < 0.8

    params = generate_params(study_directory, train, "--target", "y", test=train.assign(m0=np.arange(480)))
    assert "group" not in parse_dataset_settings(params)


def test_later_id_is_a_feature_and_the_time(study_directory):
    train = make_hourly_rides(0, 600)
    test = make_hourly_rides(600, 200)
    sample = test[["datetime"]].assign(rides=0)
    params = generate_params(study_directory, train, test=test, sample=sample)
    assert parse_dataset_settings(params)["id"] == parse_dataset_settings(params)["time"] == "datetime"
    submission, metrics = run_experiment(params)
    assert submission["datetime"].tolist() == test["datetime"].astype(str).tolist()
    assert metrics["test"]["rmse"] < 15  # 45 without the hour

    relabeled_test = test.assign(rides=test["rides"][::-1].array)
    assert generate_params(study_directory, train, test=relabeled_test, sample=sample) == params


def test_later_years_become_the_time_but_overlapping_dates_do_not(init_passengers):
    train = make_passenger_table(300)
    test = make_passenger_table(100, 1)
    assert "time" not in parse_dataset_settings(init_passengers(train, test))
    params = init_passengers(train.assign(year=2000 + train.index // 30), test.assign(year=2010))
    assert parse_dataset_settings(params)["time"] == "year"
    assert run_experiment(params)[1]["test"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("leaked_value", "test_value"), [(111.0, np.nan), (111.0, 0.0), ("paid", np.nan), ("paid", "open")]
)
def test_column_empty_or_constant_in_test_file_is_dropped(init_passengers, leaked_value, test_value):
    train = make_passenger_table(400)
    train["Refund"] = pd.Series(leaked_value, train.index).where(train["Kept"], test_value)
    params = init_passengers(train, make_passenger_table(200, 1).assign(Refund=test_value))
    assert parse_dataset_settings(params)["ignore"] == ["Refund"]
    assert run_experiment(params.replace("- Refund", "- Ticket"))[1]["test"]["accuracy"] > 0.8


def test_rare_flag_absent_from_small_test_file_stays(init_passengers):
    train = make_passenger_table(400).assign(Crew=lambda table: table.index % 100 == 0)
    params = init_passengers(train, make_passenger_table(30, 1).assign(Crew=False))
    assert "ignore" not in parse_dataset_settings(params)


@pytest.mark.parametrize(
    "spellings",
    [{"upper": "U", "lower": "L", "stern": "S"}, {"upper": "top"}, {"upper": "1", "lower": "2", "stern": "3"}],
)
def test_respelled_categories_require_a_value_map(init_passengers, spellings):
    train = make_passenger_table(400)
    test = make_passenger_table(150, 1)
    respelled_test = test.replace(spellings)
    message = f"Deck has .*'{spellings['upper']}'.* where the training rows have .*'upper'.*--value-map"
    with pytest.raises(SystemExit, match=message):
        init_passengers(train, respelled_test)

    options = [word for old, new in spellings.items() for word in ("--value-map", "Deck", new, old)]
    submission, _ = run_experiment(init_passengers(train, respelled_test, *options))
    model = Model("models/e")
    assert submission["Kept"].tolist() == model.predict(test).tolist() == model.predict(respelled_test).tolist()


def test_training_rows_in_test_file_are_submitted_but_not_scored(init_passengers):
    train = make_passenger_table(300)
    new_rows = make_passenger_table(100, 1)
    test = pd.concat([train[:150].assign(Kept=~train["Kept"][:150]), new_rows])
    submission, metrics = run_experiment(init_passengers(train, test))
    assert len(submission) == 250
    expected_accuracy = (submission["Kept"][150:].to_numpy() == new_rows["Kept"]).mean()
    assert metrics["test"]["accuracy"] == pytest.approx(expected_accuracy)


def test_natural_duplicates_are_scored(study_directory):
    table = pd.DataFrame(np.random.default_rng(0).integers(4, size=(1200, 3)), columns=list("abc"))
    table["y"] = table["a"] > table["b"]
    _, metrics = run_experiment(generate_params(study_directory, table[:900], "--target", "y", test=table[900:]))
    assert metrics["test"]["accuracy"] == 1
