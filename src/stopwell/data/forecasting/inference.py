"""Infer `time` and `series` from a training table and, if there is one, the test table that continues it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError
from stopwell.core.hashing import mix_hash
from stopwell.data.columns import infer_column_type, list_best_types, parse_column
from stopwell.data.composite_keys import hash_key
from stopwell.data.forecasting.frequency import Frequency
from stopwell.data.parsing import ValueFormat, to_stripped_strings
from stopwell.data.roles import has_time_word

MAX_SERIES_COLUMNS = 3
MAX_CANDIDATE_COLUMNS = 12
MIN_MEAN_LENGTH = 6
MIN_DENSITY = 0.5
"""Of the steps between a series' first and last row, the fraction that has a row."""
MAX_FAULTY_FRACTION = 0.02
"""A panel with so few repeated or irregular rows is still a panel, whose faults are then reported."""
MIN_CONTINUED_FRACTION = 0.5


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame
    value_format: ValueFormat

    def parse_times(self, name: str, type_name: str) -> pd.Series:
        return parse_column(self.cells[name], type_name, self.value_format)

    def hash_column(self, name: str) -> np.ndarray:
        return hash_key(to_stripped_strings(self.cells[name]).to_frame(name), {name: "category"})


def infer_time_type(table: Table, name: str) -> str:
    """Return `number` or `date`, and record the column's format in `table.value_format`."""
    is_number = "number" in list_best_types(table.cells[name], table.value_format)
    return infer_column_type(table.cells[name], table.value_format, "number" if is_number else "date").value


def list_time_candidates(train: Table, test: Table | None, names: Collection[str]) -> list[Candidate[str]]:
    """Return those of the columns `names` that hold times, all of which are later in `test`. The finest ranks first."""
    candidates = []
    for name in names:
        best_types = list_best_types(train.cells[name], train.value_format)
        if best_types != ["date"] and not (best_types == ["number"] and has_time_word(name)):
            continue
        with suppress(StopwellError):  # The loader reports cells that do not parse.
            type_name = infer_time_type(train, name)
            times = train.parse_times(name, type_name)
            if test is None or test.parse_times(name, type_name).min() > times.max():
                evidence = "the test file's rows come later" if test else "it holds the times"
                candidates.append(Candidate(name, evidence, (type_name == "date", times.nunique())))
    return candidates


def _list_discrete_columns(train: Table, names: Collection[str]) -> list[str]:
    counts = {}
    for name in names:
        values = to_stripped_strings(train.cells[name]).drop_duplicates()
        if 1 < len(values) <= len(train.cells) / MIN_MEAN_LENGTH and not values.str.fullmatch(r"-?\d*[.,]\d+").any():
            counts[name] = len(values)
    # Names and codes come before measurements, which are numbers with many values.
    is_number = {name: list_best_types(train.cells[name], train.value_format) == ["number"] for name in counts}
    kept_names = sorted(counts, key=lambda name: is_number[name])[:MAX_CANDIDATE_COLUMNS]
    return [name for name in counts if name in kept_names]


def _combine_hashes(hashes: dict[str, np.ndarray], names: Collection[str], row_count: int) -> np.ndarray:
    combined = np.zeros(row_count, np.uint64)
    for name in names:
        combined = mix_hash(combined, hashes[name])
    return combined


def infer_series(train: Table, times: pd.Series, names: Collection[str]) -> Candidate[list[str]] | None:
    """Return those of the columns `names` that divide the rows into the fewest series with one row at each time."""
    hashes = {name: train.hash_column(name) for name in _list_discrete_columns(train, names)}
    time_codes, _ = times.factorize()
    candidates: dict[bytes, Candidate[list[str]]] = {}
    sufficient_keys: list[set[str]] = []
    for size in range(MAX_SERIES_COLUMNS + 1):
        for key in combinations(hashes, size):
            if any(other <= set(key) for other in sufficient_keys):
                continue
            codes, distinct_series = pd.factorize(_combine_hashes(hashes, key, len(times)))
            repeated_count = len(times) - len(pd.unique(codes * (time_codes.max() + 2) + time_codes))
            if repeated_count > MAX_FAULTY_FRACTION * len(times):
                continue
            if not repeated_count:
                sufficient_keys.append(set(key))
            if len(distinct_series) <= len(times) / MIN_MEAN_LENGTH:
                # A column that only tells a few repeated rows apart adds series of a row or two.
                rank = (-repeated_count - MIN_MEAN_LENGTH * len(distinct_series), -size)
                evidence = f"they give {len(distinct_series):,} series with one row at each time"
                # Columns that name the same series, such as a store's number and its name, are one candidate.
                candidates.setdefault(codes.tobytes(), Candidate(list(key), evidence, rank))
    return choose_candidate(candidates.values(), "the columns that name a series", "Choose with the setting `series`.")


def is_continued(train: Table, test: Table, time: str, series: list[str]) -> bool:
    """Return whether `train` holds regular series, and `test` their next steps, which are few enough to backtest."""
    type_name = infer_time_type(train, time)
    train_times = train.parse_times(time, type_name)
    test_times = test.parse_times(time, type_name)
    try:
        frequency = Frequency.infer(train_times)
        if max(frequency.find_off_grid(times).mean() for times in (train_times, test_times)) > MAX_FAULTY_FRACTION:
            return False
    except StopwellError:
        return False
    train_indices, test_indices = (
        frequency.to_indices(times.mask(frequency.find_off_grid(times)).ffill().bfill())
        for times in (train_times, test_times)
    )
    train_series, test_series = (
        _combine_hashes({name: table.hash_column(name) for name in series}, series, len(table.cells))
        for table in (train, test)
    )
    spans = pd.Series(train_indices).groupby(train_series).agg(["min", "max"])
    horizon = test_indices.max() - train_indices.max()
    return bool(
        len(train_indices) >= MIN_DENSITY * (spans["max"] - spans["min"] + 1).sum()
        and np.isin(test_series, spans.index).mean() >= MIN_CONTINUED_FRACTION
        and test_indices.min() > train_indices.max()
        and 2 * horizon <= np.ptp(train_indices) + 1
    )
