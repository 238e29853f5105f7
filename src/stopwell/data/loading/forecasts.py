"""Infer a forecast's settings, build its `Panel`, and write the rows to forecast where there is no test file."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from stopwell.core.candidates import AmbiguityError, Candidate, choose_candidate
from stopwell.core.errors import SettingError, StopwellError, prefix_errors
from stopwell.core.text import format_count, format_list
from stopwell.data.columns import parse_table
from stopwell.data.forecasting import inference
from stopwell.data.forecasting.frequency import Frequency
from stopwell.data.forecasting.panel import Panel, check_panel_size
from stopwell.data.labels import LabelColumn, choose_task
from stopwell.data.loading.column_roles import ColumnRoles
from stopwell.data.loading.files import DatasetFiles
from stopwell.data.loading.joins import join_test_table
from stopwell.data.parsing import to_stripped_strings
from stopwell.data.readers.dispatch import RawDataset
from stopwell.data.roles import find_column
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset

MAX_WINDOW_COUNT = 3
MIN_TRAINING_SEASONS = 1.25
"""A backtest trains on at least so many seasons, or its model could not learn what a seasonal lag is worth."""
DAYS_PER_WEEK = 7


def _get_tables(files: DatasetFiles) -> tuple[inference.Table, inference.Table | None]:
    test = inference.Table(files.test.table, files.test_value_format) if files.test else None
    return inference.Table(files.train.table, files.value_format), test


def _is_amount(dataset: Dataset, files: DatasetFiles, roles: ColumnRoles) -> bool:
    column = LabelColumn(files.train.table[roles.targets[0]], files.value_format, dataset.label_map)
    with suppress(AmbiguityError):
        return choose_task(column, [], dataset, is_comma_decimal=True)["task"].value == "regression"
    return column.is_numeric


def _infer_time(
    train: inference.Table, test: inference.Table | None, names: list[str], is_stated: bool
) -> Candidate[str] | None:
    candidates = inference.list_time_candidates(train, test, names)
    if is_stated:
        return choose_candidate(candidates, "the time of the forecast", "Name it with the setting `time`.")
    # Of equally fine times, none is the table's own. The split by time then chooses among them, or refuses.
    with suppress(AmbiguityError):
        return choose_candidate(candidates, "", "")
    return None


def infer_forecast_settings(dataset: Dataset, files: DatasetFiles, roles: ColumnRoles) -> dict[str, Candidate[object]]:
    """Return the `time` and `series` that a stated forecast lacks, or those of a test file that continues series."""
    is_stated = dataset.is_forecast
    has_other_split = dataset.group or dataset.rows or "valid" in dataset.model_fields_set
    is_plain = dataset.stated_task or has_other_split or len(roles.targets) > 1 or files.train.id_column
    if not is_stated and (is_plain or files.test is None):
        return {}
    train, test = _get_tables(files)
    excluded_names = {*roles.targets, *roles.ignored, *files.added_columns, roles.weight}
    names = [name for name in train.cells if name not in excluded_names and (test is None or name in test.cells)]
    time = Candidate(roles.time, "") if roles.time else _infer_time(train, test, names, is_stated)
    if time is None or (test and time.value not in test.cells):
        return {}
    settings: dict[str, Candidate[object]] = {} if roles.time else {"time": time}
    if dataset.series or (is_stated and "series" in dataset.model_fields_set):
        return settings
    if not is_stated and not _is_amount(dataset, files, roles):
        return {}
    with prefix_errors(files.paths["train"]):
        times = train.parse_times(time.value, inference.infer_time_type(train, time.value))
        series = inference.infer_series(train, times, [name for name in names if name != time.value])
    if series is None:
        return settings if is_stated else {}
    if not is_stated:
        assert test is not None
        with prefix_errors(files.paths["test"]):
            if not inference.is_continued(train, test, time.value, series.value):
                return {}
        settings["task"] = Candidate("forecast", "the test file continues the training file's series")
    return settings | {"series": series}


def _find_horizon(dataset: Dataset, frequency: Frequency, end_index: int, test_times: pd.Series | None) -> int:
    if test_times is None:
        if dataset.horizon is None:
            raise SettingError("without a test file, say how many steps to forecast.", "horizon")
        return dataset.horizon
    steps = frequency.to_indices(test_times) - end_index
    if steps.min() < 1:
        raise StopwellError(
            f"line {test_times.index[steps.argmin()]}: {test_times.name} is not after "
            f"{frequency.format_index(end_index)}, where the training file ends. "
            "All series are forecast from that one origin."
        )
    if dataset.horizon and steps.max() > dataset.horizon:
        raise SettingError(f"the test file reaches {steps.max():,} steps ahead, beyond {dataset.horizon:,}.", "horizon")
    return dataset.horizon or int(steps.max())


def _choose_seasons(dataset: Dataset, frequency: Frequency, step_count: int) -> list[int]:
    """Return the stated seasons, or else those of `frequency` that `step_count` steps hold, or else [1]."""
    if dataset.seasons:
        return sorted(set(dataset.seasons))
    return [season for season in frequency.seasons if MIN_TRAINING_SEASONS * season <= step_count] or [1]


def _count_windows(step_count: int, horizon: int, season: int) -> int:
    if step_count < 2 * horizon:
        raise SettingError(
            f"a backtest of {format_count(horizon, 'step')} needs as many before it, "
            f"but the training file spans {step_count:,} in all.",
            "horizon",
        )
    min_training_steps = max(2 * horizon, MIN_TRAINING_SEASONS * season, step_count / 2)
    return int(np.clip((step_count - min_training_steps) // horizon, 1, MAX_WINDOW_COUNT))


def _build_future_rows(table: pd.DataFrame, keys: pd.DataFrame, panel: Panel, names: list[str]) -> pd.DataFrame:
    """Return the next steps of each series, with those of the columns `names` that never change within a series."""
    series, indices = panel.locate_rows(keys)
    future_indices = indices.max() + 1 + np.arange(panel.horizon)
    # Weekends, or the hours at which a shop is closed, have no rows in the future either.
    week_length = next((season for season in panel.frequency.seasons if season % DAYS_PER_WEEK == 0), None)
    if week_length and 2 * week_length <= np.ptp(indices):
        is_observed = np.isin(future_indices % week_length, np.unique(indices % week_length))
        future_indices = future_indices[is_observed] if is_observed.any() else future_indices
    static_names = [
        name
        for name in names
        if name in panel.series or to_stripped_strings(table[name]).groupby(series).nunique().max() <= 1
    ]
    first_rows = table[static_names].groupby(series, sort=False).first()
    future = first_rows.iloc[np.repeat(np.arange(len(pd.unique(series))), len(future_indices))]
    future = future.assign(**{panel.time: np.resize(panel.frequency.to_times(future_indices), len(future))})
    return future.set_axis(range(1, len(future) + 1))


def prepare_forecast(
    dataset: Dataset, files: DatasetFiles, roles: ColumnRoles
) -> tuple[DatasetFiles, ColumnRoles, Panel]:
    """Return `files` with a test table, `roles` with the types of the key columns, and the panel."""
    if roles.time is None:
        raise SettingError("a forecast needs the column of its times.", "time")
    train, test = _get_tables(files)
    stated_series = [find_column(train.cells, name, "series") for name in dataset.series]
    if conflicts := [name for name in (*stated_series, roles.time) if name in (*roles.targets, *roles.ignored)]:
        raise SettingError(f"{conflicts[0]} identifies a row, so it cannot be the target or be ignored.", "series")
    series = [name for name in stated_series if to_stripped_strings(train.cells[name]).nunique(dropna=False) > 1]

    with prefix_errors(files.paths["train"]):
        key_types = dict.fromkeys(series, "category") | {roles.time: inference.infer_time_type(train, roles.time)}
        keys = parse_table(train.cells, key_types, train.value_format).set_axis(train.cells.index)
        frequency = Frequency.infer(keys[roles.time])
        indices = frequency.to_indices(keys[roles.time])
    test_keys = None
    with prefix_errors(files.paths.get("test", files.paths["train"])):
        if test:
            if missing_names := [name for name in key_types if name not in test.cells]:
                raise StopwellError(f"it lacks {format_list(missing_names)}, which a forecast needs.")
            test_keys = parse_table(test.cells, key_types, test.value_format).set_axis(test.cells.index)
        horizon = _find_horizon(dataset, frequency, indices.max(), None if test_keys is None else test_keys[roles.time])

    step_count = int(np.ptp(indices)) + 1
    seasons = _choose_seasons(dataset, frequency, step_count - horizon)
    panel = Panel(series, roles.time, horizon, frequency, seasons, _count_windows(step_count, horizon, seasons[0]))
    train_series = pd.unique(panel.hash_series(keys))
    with prefix_errors(files.paths["train"]):
        panel.check_unique(keys)
        check_panel_size(len(train_series), step_count + horizon)

    notes = []
    if test_keys is None:
        names = [
            name for name in train.cells if name not in {*roles.targets, *files.added_columns, roles.time, roles.id}
        ]
        future = RawDataset(_build_future_rows(train.cells, keys, panel, names))
        files = join_test_table(replace(files, test=future, paths=files.paths | {"test": Path("the rows to forecast")}))
    elif new_count := len(np.setdiff1d(panel.hash_series(test_keys), train_series)):
        notes.append(f"Series that only the test file has, and that are forecast without a history: {new_count:,}.")
    files = replace(files, train=replace(files.train, notes=[*files.train.notes, *notes]))
    return files, replace(roles, types=roles.types | key_types), panel


def describe_forecast(train: Rows) -> list[str]:
    panel = Panel.from_schema(train.schema)
    if panel is None or train.series is None:
        return []
    names = f" by {format_list(panel.series)}" if panel.series else ""
    seasons = "" if panel.seasons == [1] else f" Seasons, in steps: {format_list(map(str, panel.seasons))}."
    return [
        f"Forecast: {len(pd.unique(train.series)):,} series{names}, {format_count(panel.horizon, 'step')} of "
        f"{panel.frequency.description} ahead, with {format_count(panel.window_count, 'backtest')} as long.{seasons}"
    ]
