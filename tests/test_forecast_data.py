"""A panel's series, frequency and backtests are read correctly, or refused with the cause."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from panels import HORIZON, KEY, make_panel, split_panel
from stopwell import StopwellError
from stopwell.data.forecasting.frequency import Frequency
from stopwell.data.forecasting.panel import Panel
from stopwell.data.loader import load_dataset
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.folds import assign_folds, get_training_mask
from stopwell.data.splitting.holdout import split_dataset
from stopwell.evaluation.blocks import partition_rows
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.features.factory import fit_features
from stopwell.features.forecasting.lags import LagEncoder, Targets
from stopwell.features.settings import FeatureConfig, TableSettings
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.scores import compute_member_scores
from stopwell.training.settings import Experiment

pytestmark = pytest.mark.usefixtures("study_directory")

TRAIN, TEST = split_panel(make_panel())
WITH_HISTORY = FeatureConfig(table=TableSettings(history=True))


def load_panel(train=TRAIN, test=TEST, csv_options=None, **settings):
    for name, table in {"train": train, "test": test}.items():
        if table is not None:
            table.to_csv(f"{name}.csv", index=False, **csv_options or {})
            settings[name] = f"{name}.csv"
    return load_dataset(Dataset(target="Sales", **settings), inferring=True)


def get_panel(loaded):
    return Panel.from_schema(loaded.parts["train"].schema)


@pytest.mark.parametrize(
    ("alias", "description", "seasons"),
    [
        ("15min", "15 minutes", [96, 672]),
        ("h", "1 hour", [24, 168]),
        ("D", "1 day", [7, 364]),
        ("B", "1 day", [7, 364]),
        ("W-FRI", "1 week", [52]),
        ("4W", "4 weeks", [13]),
        ("MS", "1 month", [12]),
        ("ME", "1 month", [12]),
        ("QE", "3 months", [4]),
        ("YS", "12 months", []),
    ],
)
def test_frequency_is_inferred_despite_gaps(alias, description, seasons):
    times = pd.Series(pd.date_range("1968-01-01", periods=40, freq=alias, unit="us")).drop([3, 17, 18])
    frequency = Frequency.infer(times)
    assert (frequency.description, frequency.seasons) == (description, seasons)
    assert (frequency.to_times(frequency.to_indices(times)) == times).all()


@pytest.mark.parametrize(
    "csv_options", [{}, {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}, {"date_format": "%b %d, %Y"}]
)
def test_continued_series_are_inferred_in_any_spelling_and_order(csv_options):
    shuffled = TRAIN.assign(Town=TRAIN["Shop"].map({1: "Oslo", 2: "Rome", 3: "Rome"})).sample(frac=0.9, random_state=0)
    loaded = load_panel(shuffled, TEST.assign(Town="Rome"), csv_options, ignore=["Town"])
    panel = get_panel(loaded)
    assert (panel.series, panel.time, panel.horizon, panel.seasons) == (["Shop", "Item"], "Date", HORIZON, [7])
    assert loaded.inferred_settings["task",].value == "forecast"
    assert loaded.parts["test"].labels.tolist() == TEST["Sales"].tolist()


@pytest.mark.parametrize(
    ("train", "test", "settings"),
    [
        (TRAIN, TEST, {"task": "regression"}),
        (TRAIN[::2], TRAIN[1::2], {}),
        (TRAIN.drop(columns="Item"), TEST.drop(columns="Item"), {}),
        (TRAIN.assign(Sales=TRAIN["Sales"] > 99), TEST.assign(Sales=TEST["Sales"] > 99), {}),
    ],
    ids=["stated task", "same period", "events", "classes"],
)
def test_other_tables_with_dates_are_no_forecast(train, test, settings):
    assert get_panel(load_panel(train, test, **settings)) is None


SHIFTED_DATES = TRAIN["Date"].mask(TRAIN.index == 5, pd.Timestamp("2024-01-18 06:00"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": pd.concat([TRAIN, TRAIN[3:4]])}, "lines 5 and 842 both have Shop 1, Item tea, Date 2024-01-16"),
        ({"train": TRAIN.assign(Date=SHIFTED_DATES)}, "Date 2024-01-18 06:00:00 is irregular: the times are 1 day"),
        ({"train": TRAIN.assign(Date=TRAIN["Date"].mask(TRAIN.index == 5)), "horizon": 7}, "line 7: Date is missing"),
        ({"series": ["Shop"]}, "add the column that tells them apart"),
        ({"horizon": 3}, "reaches 7 steps ahead, beyond 3"),
        ({"test": TRAIN[-9:], "time": "Date", "horizon": 7}, "is not after 2024-03-22"),
        ({"test": None, "horizon": 36}, "a backtest of 36 steps needs as many before it"),
        ({"test": None, "series": ["Shop", "Item"]}, "say how many steps"),
        ({"test": None, "horizon": 7, "train": TRAIN.drop(columns="Date")}, "needs the column of its times"),
    ],
)
def test_faulty_panel_is_refused_with_the_cause(arguments, message):
    with pytest.raises(StopwellError, match=message):
        load_panel(**arguments)


def test_horizon_without_a_test_file_continues_every_series_on_its_weekdays():
    train = TRAIN[TRAIN["Date"].dt.day_of_week < 5].assign(Size=10 * TRAIN["Shop"])
    loaded = load_panel(train, None, horizon=14)
    future = loaded.parts["test"].inputs
    assert list(future) == [*KEY, "Size"], "Promo is unknown in the future"
    assert future["Date"].drop_duplicates().tolist() == pd.bdate_range("2024-03-25", periods=10).tolist()
    assert len(future) == 120
    assert (future["Size"] == 10 * future["Shop"].astype(int)).all()


def test_one_series_of_numbered_steps_takes_stated_seasons():
    train = pd.DataFrame({"step": range(100, 160), "Sales": np.arange(60) % 5 + np.arange(60) / 7})
    loaded = load_panel(train, None, horizon=4, seasons=[5])
    assert (get_panel(loaded).series, get_panel(loaded).seasons) == ([], [5])
    assert loaded.parts["test"].inputs["step"].tolist() == [160, 161, 162, 163]


def test_backtests_are_the_latest_windows_and_are_compared_by_series():
    splits = split_dataset(load_panel().parts, Dataset(train="train.csv"))
    rows = Rows.concatenate([splits["train"], splits["valid"]])
    folds = assign_folds(rows, 3, 0, len(splits["valid"]))
    dates = rows.inputs["Date"]
    assert [dates[folds == fold].nunique() for fold in range(3)] == [HORIZON] * 3
    assert (folds[-len(splits["valid"]) :] == 2).all()
    for fold in range(3):
        assert (get_training_mask(rows, folds, fold) == (dates < dates[folds == fold].min())).all()
    with pytest.raises(StopwellError, match="set this to 3"):
        assign_folds(rows, 5, 0, len(splits["valid"]))

    blocks, block_ids = partition_rows(ValidationPredictions.from_rows(rows.task, [], rows), 64)
    assert blocks.by == "series"
    assert (pd.Series(block_ids).groupby(rows.series).nunique() == 1).all()


@settings(suppress_health_check=list(HealthCheck))
@given(st.integers(0, 999), st.integers(0, 39), st.sampled_from([[1], [4], [3, 12]]))
def test_values_after_an_origin_change_no_lag_from_it(seed, origin, seasons):
    random = np.random.default_rng(seed)
    values = np.where(random.random((4, 40)) < 0.3, np.nan, random.normal(5, 2, (4, 40)))
    values[:3, 0] = 1
    changed_values = values.copy()
    changed_values[:, origin + 1 :] = random.normal(500, 200, (4, 39 - origin))
    targets = Targets(np.repeat(range(3), 20), np.full(60, origin), np.tile(range(1, 21), 3))
    first, second = (LagEncoder(matrix, seasons).encode(targets) for matrix in (values, changed_values))
    # `magnitude` is relative to the median scale of the history, which never extends beyond a backtest's origin.
    for lags in (first, second):
        del lags.columns["magnitude"]
    np.testing.assert_equal(first, second)


@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 999), st.integers(0, 2))
def test_targets_after_an_origin_change_no_backtest_forecast_from_it(seed, fold):
    train, test = split_panel(make_panel(seed=seed).sample(frac=0.9, random_state=seed))
    origin = train["Date"].max() - pd.Timedelta(days=(3 - fold) * HORIZON)
    noise = np.random.default_rng(seed).uniform(0, 3, len(train))
    forecasts = []
    for sales in (train["Sales"], train["Sales"].where(train["Date"] <= origin, train["Sales"] * noise)):
        splits = split_dataset(load_panel(train.assign(Sales=sales), test).parts, Dataset(train="train.csv"))
        rows = [splits["train"], splits["valid"]]
        data = TrainingData(rows, assign_folds(Rows.concatenate(rows), 3, 0, len(rows[1])))
        # Early stopping reads the window's targets by design, so the round is fixed.
        stopping = {"policy": "classic", "max_steps": 8, "check_every": 8}
        experiment = Experiment(dataset="d", model="boosting", stopping=stopping).resolve_defaults(rows[0])
        prepared, _ = data.prepare_subset(experiment.feature_config, fold)
        loop = make_loop(experiment, prepared)
        list(loop.run())
        forecasts.append(compute_member_scores(loop.backend, prepared.features, prepared.valid.inputs, 1, experiment))
    assert np.array_equal(*forecasts)


def test_naive_forecast_falls_back_for_ended_and_new_series():
    has_ended = (TRAIN["Item"] == "tea") & (TRAIN["Date"] > "2024-02-20")
    train = TRAIN[~has_ended & (TRAIN["Item"] != "oil")]
    loaded = load_panel(train, value_map={"Item": {"oil": "oil"}})
    assert any("forecast without a history: 3." in note for note in loaded.notes)
    features, _ = fit_features(loaded.parts["train"], WITH_HISTORY)
    forecasts = TEST.assign(naive=features.transform(loaded.parts["test"].inputs).lags.naive_forecasts)
    by_item = {item: rows["naive"].tolist() for item, rows in forecasts[forecasts["Shop"] == 1].groupby("Item")}
    past = {item: rows["Sales"].tolist() for item, rows in train[train["Shop"] == 1].groupby("Item")}
    assert by_item["jam"] == past["jam"][-7:]
    assert by_item["tea"] == past["tea"][-1:] * 7
    assert by_item["oil"] == pytest.approx([train.groupby(["Shop", "Item"])["Sales"].mean().median()] * 7)


def test_experiment_reads_the_history_unless_it_opts_out():
    rows = load_panel().parts["train"]
    default = Experiment(dataset="d", model="linear").resolve_defaults(rows)
    plain = Experiment(dataset="d", model="linear", table={"history": False}).resolve_defaults(rows)
    assert [(experiment.table.history, experiment.refit) for experiment in (default, plain)] == [
        (True, True),
        (False, True),
    ]
    with pytest.raises(StopwellError, match="needs a refit"):
        Experiment(dataset="d", model="linear", refit=False).resolve_defaults(rows)
    with pytest.raises(StopwellError, match="this is for a forecast"):
        Experiment(dataset="d", model="seasonal-naive").resolve_defaults(load_panel(task="regression").parts["train"])
