"""Held-out rows are later than training rows under `time`, and groups stay whole and separate."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import generate_params, parse_dataset_settings
from stopwell import StopwellError
from stopwell.data.loader import load_dataset
from stopwell.data.parsing import ValueFormat
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.folds import assign_folds, get_training_mask
from stopwell.data.splitting.holdout import split_dataset
from stopwell.data.splitting.times import read_times
from stopwell.records.schema import Schema


def make_rows(seed, group_span, has_groups):
    """Return 600 rows of 150 groups, which each last up to `group_span` of 1,000 steps. A third are duplicates."""
    random = np.random.default_rng(seed)
    groups = random.integers(150, size=600)
    times = random.integers(1000, size=150)[groups] + random.integers(group_span + 1, size=600)
    values = random.integers(700, size=600).astype(float)
    schema = Schema("regression", {"a": "number", "b": "number"}, metric="rmse")
    rows = Rows(schema, pd.DataFrame({"a": values, "b": values}), random.normal(size=600), times=times)
    return replace(rows, groups=groups) if has_groups else rows


@given(seed=st.integers(0, 999), group_span=st.integers(0, 100), has_groups=st.booleans())
def test_held_out_rows_are_later_than_training_rows(seed, group_span, has_groups):
    train, valid, test = split_dataset({"train": make_rows(seed, group_span, has_groups)}, Dataset(train="t")).values()
    train_and_valid = Rows.concatenate([train, valid])
    folds = assign_folds(train_and_valid, 3, 0, len(valid))
    pairs = [(train, valid), (train_and_valid, test)]
    for fold in range(3):
        pairs.append(
            tuple(
                train_and_valid.take(np.flatnonzero(mask))
                for mask in (get_training_mask(train_and_valid, folds, fold), folds == fold)
            )
        )
    for earlier, later in pairs:
        assert earlier.times.max() < later.times.min()
        assert not has_groups or set(earlier.groups).isdisjoint(later.groups)
    assert len(train_and_valid) + len(test) >= (450 if has_groups else 600)


def test_time_order_violation_is_detected(monkeypatch):
    monkeypatch.setattr("stopwell.data.splitting.holdout._select_latest", lambda rows, _: np.arange(len(rows)) % 5 == 0)
    with pytest.raises(StopwellError, match="not later than every training row"):
        split_dataset({"train": make_rows(0, 0, has_groups=False)}, Dataset(train="t"))


def make_panel(first_store=0, first_day=0, jitter=20):
    random = np.random.default_rng(first_store)
    days = first_day + np.tile(np.arange(10) * 30, 30) + random.integers(jitter + 1, size=300)
    return pd.DataFrame(
        {
            "store_id": np.repeat([f"S{first_store + index}" for index in range(30)], 10),
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "price": random.normal(size=300).round(3),
            "target": random.normal(size=300).round(3),
        }
    )


@pytest.mark.parametrize("jitter", [0, 20])
def test_groups_spanning_the_period_are_refused(study_directory, jitter):
    with pytest.raises(SystemExit, match=r"overlap in date.*Remove `--group`.*or `--time`"):
        generate_params(study_directory, make_panel(jitter=jitter), "--time", "date", "--group", "store_id")


def test_init_reports_an_unusable_group(study_directory):
    params = generate_params(study_directory, make_panel(), "--quick", test=make_panel(first_store=30, first_day=400))
    assert parse_dataset_settings(params)["time"] == "date"
    assert "group" not in parse_dataset_settings(params)
    assert "cannot be split by store_id" in params


def test_only_unrelated_time_candidates_are_ambiguous(study_directory):
    train = make_panel().drop(columns="store_id")
    test = make_panel(first_day=400).drop(columns="store_id")

    def add_date(table, step):
        return table.assign(shipped=table["date"].to_numpy()[::step] + np.timedelta64(2, "D"))

    assert "time" in parse_dataset_settings(
        generate_params(study_directory, add_date(train, 1), "--quick", test=add_date(test, 1))
    )
    with pytest.raises(SystemExit, match=r"'date' .* or 'shipped' .*--time"):
        generate_params(study_directory, add_date(train, -1), test=add_date(test, -1))


def test_only_crossed_group_candidates_are_ambiguous(study_directory):
    def add_entity(first, name, codes):
        table = make_panel(first).drop(columns="date")
        return table.assign(**{name: [f"E{first + code}" for code in codes]})

    nested = [add_entity(first, "chain", np.arange(300) // 30) for first in (0, 30)]
    params = generate_params(study_directory, nested[0], "--quick", test=nested[1])
    assert parse_dataset_settings(params)["group"] == "chain"
    crossed = [add_entity(first, "item_id", np.arange(300) % 20) for first in (0, 30)]
    with pytest.raises(SystemExit, match=r"'store_id' .* or 'item_id' .*--group"):
        generate_params(study_directory, crossed[0], test=crossed[1])


def test_only_mostly_duplicated_groups_are_merged(study_directory):
    table = make_panel().drop(columns="date").assign(store_id=lambda rows: rows.index // 30)
    table.loc[::30, "price"] = 0
    table = pd.concat([table, table[:30].assign(store_id=10)])
    table.assign(stock=3 * table["price"]).to_csv("t.csv", index=False)
    split_keys = load_dataset(Dataset(train="t.csv", group="store_id")).parts["train"].split_keys
    assert len(set(split_keys)) == 10
    assert split_keys[1] == split_keys[-1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["1970-01-02", "1970-01-01"], [86_400_000_000, 0]), (["2020", "7"], [2020, 7]), (["1.5", "2"], [1.5e6, 2e6])],
)
def test_time_does_not_depend_on_other_rows(cells, expected):
    times = read_times(pd.Series([*cells * 5, None], dtype="str", name="t"), ValueFormat())
    assert times[:2].tolist() == expected
    assert times[-1] < min(expected)
