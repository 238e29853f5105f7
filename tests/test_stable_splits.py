"""A row's split and fold follow from the row, and not from its position or its neighbours."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import generate_params, make_passenger_table, parse_dataset_settings
from stopwell.core import hashing
from stopwell.data.loader import load_dataset
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.folds import NO_FOLD, assign_folds
from stopwell.data.splitting.holdout import split_dataset


def make_table(row_count, seed=0):
    table = make_passenger_table(row_count, seed)
    return table.assign(Kept=table["Fare"] > 85, Party=[f"p{seed}-{row // 3}" for row in range(row_count)])


def assign_rows(table, directory, columns=None, **dataset_settings):
    """Return the split, the fold and the label of each ticket."""
    path = directory / "rows.csv"
    table[columns or list(table)].to_csv(path, index=False)
    dataset = Dataset(train=str(path), target="Kept", **dataset_settings)
    parts = split_dataset(load_dataset(dataset).parts, dataset)
    folds = assign_folds(Rows.concatenate([parts["train"], parts["valid"]]), 5, dataset.seed)
    source_rows = table.iloc[np.concatenate([rows.source_indices for rows in parts.values()])]
    assignments = {
        "split": [name for name, rows in parts.items() for _ in range(len(rows))],
        "fold": np.concatenate([folds, np.full(len(parts["test"]), NO_FOLD)]),
        "label": source_rows["Kept"].to_numpy(),
    }
    return pd.DataFrame(assignments, source_rows["Ticket"].to_numpy()).sort_index()


CHANGES = {
    "append": lambda table, random: pd.concat([table, make_table(len(table) // 2, 1)]),
    "append copies": lambda table, random: pd.concat(
        [table, table[:100].assign(Kept=True, Ticket="99" + table["Ticket"])]
    ),
    "remove": lambda table, random: table.sample(frac=0.7, random_state=random),
    "reorder": lambda table, random: table.sample(frac=1, random_state=random),
    "relabel": lambda table, random: table.assign(Kept=table["Kept"] ^ (random.random(len(table)) < 0.1)),
}
WITHOUT_ID = ["Fare", "Deck", "Alone", "Booked", "Age", "Kept"]
IDENTITIES = {"id": {"id": "Ticket"}, "content": {"columns": WITHOUT_ID}, "group": {"id": "Ticket", "group": "Party"}}


@pytest.mark.parametrize("identity", IDENTITIES)
@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=3)
@given(row_count=st.integers(300, 2000), seed=st.integers(0, 99))
@pytest.mark.slow
def test_few_rows_move_and_none_into_the_test_split(tmp_path_factory, change, identity, row_count, seed):
    directory = tmp_path_factory.mktemp("stable")
    table = make_table(row_count)
    before = assign_rows(table, directory, seed=seed, **IDENTITIES[identity])
    after = assign_rows(
        CHANGES[change](table, np.random.default_rng(seed)), directory, seed=seed, **IDENTITIES[identity]
    )
    before, after = before.align(after, "inner", axis=0)
    assert (before[["split", "fold"]] != after[["split", "fold"]]).any(axis=1).mean() <= 0.02
    assert (before["split"] == "test").equals(after["split"] == "test")


@pytest.mark.slow
def test_inferred_seed_and_key_give_balanced_stable_splits(study_directory):
    table = make_table(400)
    inferred = parse_dataset_settings(generate_params(study_directory, table[WITHOUT_ID], "--target", "Kept"))
    split_settings = {key: inferred[key] for key in ("key", "seed", "valid")}
    before = assign_rows(table, study_directory, WITHOUT_ID, **split_settings)
    for column in ("split", "fold"):
        assert before.groupby(column)["label"].mean().to_numpy() == pytest.approx(table["Kept"].mean(), abs=0.045)
    reformatted = table.assign(
        Deck=table["Deck"].str.upper(), Booked=table["Booked"].dt.strftime("%d %b %Y"), New=range(400)
    )
    assert assign_rows(reformatted, study_directory, [*WITHOUT_ID, "New"], **split_settings).equals(before)
    assert assign_rows(reformatted, study_directory, WITHOUT_ID, ignore=["Age"]).equals(
        assign_rows(table, study_directory, WITHOUT_ID)
    )


def test_split_hashes_never_change():
    assert hashing.hash_strings(["a"]).tolist() + hashing.hash_numbers(np.array([0.1 + 0.2, 0.3])).tolist() == [
        2407223221871593015,
        16214173021322738850,
        16214173021322738850,
    ]
