"""Holdout splits, and the storage and summary of their rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_text_rows
from stopwell import StopwellError
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.holdout import split_dataset
from stopwell.data.summary import summarize_rows
from stopwell.records.schema import Schema


def make_numbered_rows(counts):
    labels = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    schema = Schema("classification", {"row": "number"}, [f"c{index}" for index in range(len(counts))])
    return Rows(schema, pd.DataFrame({"row": np.arange(len(labels), dtype=float)}), labels)


@given(counts=st.lists(st.integers(20, 90), min_size=2, max_size=5), seed=st.integers(0, 99))
def test_split_is_a_seeded_stratified_partition(counts, seed):
    dataset = Dataset(source="iris", valid=0.25, seed=seed)
    first, repeated = (split_dataset({"train": make_numbered_rows(counts)}, dataset) for _ in range(2))
    other = split_dataset({"train": make_numbered_rows(counts)}, dataset.model_copy(update={"seed": seed + 1}))
    assert sorted(np.concatenate([part.inputs["row"] for part in first.values()])) == list(range(sum(counts)))
    for name in ("valid", "test"):
        assert np.bincount(first[name].labels) == pytest.approx(np.array(counts) * 0.2, abs=1.6)
    assert np.array_equal(first["valid"].inputs, repeated["valid"].inputs)
    assert not np.array_equal(first["valid"].inputs, other["valid"].inputs)


@given(group_count=st.integers(4, 9), seed=st.integers(0, 99))
def test_regression_with_few_groups_holds_out_whole_groups(group_count, seed):
    generator = np.random.default_rng(seed)
    groups = generator.integers(group_count, size=600)
    inputs = pd.DataFrame({"row": np.arange(600.0)})
    rows = Rows(Schema("regression", {"row": "number"}, []), inputs, generator.normal(size=600), groups=groups)
    splits = split_dataset({"train": rows, "test": rows}, Dataset(train="train.csv", valid=0.4, seed=seed))
    assert len(splits["train"]) + len(splits["valid"]) == 600
    assert len(splits["valid"]) > 30
    assert not set(splits["train"].groups) & set(splits["valid"].groups)


def test_source_test_split_is_kept_and_rows_limits_the_rest():
    test = make_numbered_rows([3, 4])
    splits = split_dataset({"train": make_numbered_rows([100, 100]), "test": test}, Dataset(source="mnist", rows=50))
    assert splits["test"] is test
    assert (len(splits["train"]), len(splits["valid"])) == (45, 5)


@pytest.mark.parametrize("settings", [{"valid": 0.001}, {"test": 0.999}, {"rows": 1}, {"rows": 999}])
def test_impossible_split_names_its_key(settings):
    with pytest.raises(StopwellError) as error_info:
        split_dataset({"train": make_numbered_rows([50, 50, 50])}, Dataset(source="iris", **settings))
    assert error_info.value.path == tuple(settings)


@given(seed=st.integers(0, 999), linked_by=st.sampled_from(["groups", "times", "duplicates"]))
def test_linked_rows_share_a_split(seed, linked_by):
    rows = make_numbered_rows([150, 150])
    keys = np.random.default_rng(seed).integers(120, size=300)
    if linked_by == "duplicates":
        inputs = pd.DataFrame({"row": keys, "half": keys / 2})
        rows = replace(rows, inputs=inputs, schema=replace(rows.schema, columns=dict.fromkeys(inputs, "number")))
    else:
        rows = replace(rows, **{linked_by: keys})
    splits = split_dataset({"train": replace(rows, ids=keys)}, Dataset(source="iris", seed=seed))
    train, valid, test = (set(part.ids) for part in splits.values())
    assert not train & valid and not (train | valid) & test
    assert linked_by != "times" or max(train) < min(valid) <= max(valid) < min(test)


def test_single_row_class_stays_in_training():
    assert 2 in split_dataset({"train": make_numbered_rows([40, 40, 1])}, Dataset(source="iris"))["train"].labels


def test_summary_counts_rows_classes_and_missing_values():
    rows = make_numbered_rows([2, 1])
    rows.inputs.iloc[0] = np.nan
    assert summarize_rows(rows) == {"rows": 3, "missing_values": 1, "rows_per_class": {"c0": 2, "c1": 1}}


@given(texts=st.lists(st.text(), min_size=1, max_size=6))
def test_texts_survive_save_and_load(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "texts.arrow"
    make_text_rows(texts).save(path)
    assert Rows.load(path).inputs["text"].tolist() == texts
