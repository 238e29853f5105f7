"""Read the side tables that `join` names, choose their keys, and add their columns to the dataset's tables."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError, prefix_errors
from stopwell.core.files import JsonObject
from stopwell.core.names import match_names
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, parse_table
from stopwell.data.composite_keys import describe_key, hash_key
from stopwell.data.headers import align_column_names
from stopwell.data.loading.files import DatasetFiles, InferredSettings, infer_value_format
from stopwell.data.parsing import ValueFormat, to_stripped_strings
from stopwell.data.readers.tables import read_table
from stopwell.data.roles import find_column, is_unnamed
from stopwell.data.settings import Dataset, Join, ReadOptions
from stopwell.data.side_tables import SideTable

MAX_INFERRED_KEY_COLUMNS = 4
MAX_SHARED_COLUMNS = 12


def _infer_key(side: pd.DataFrame, shared_names: list[str]) -> Candidate[list[str]]:
    """Return the fewest of `shared_names` that identify a row of `side`, or all of them if none do."""
    if not shared_names:
        raise StopwellError("it has no column in common with the training file. Name its key column alike.")
    shared_names = shared_names[:MAX_SHARED_COLUMNS]
    cells = pd.DataFrame({name: to_stripped_strings(side[name]) for name in shared_names})
    for size in range(1, min(len(shared_names), MAX_INFERRED_KEY_COLUMNS) + 1):
        candidates = [
            Candidate(list(names), "both files have it, and it identifies a row of the side table")
            for names in combinations(shared_names, size)
            if not cells[list(names)].dropna().duplicated().any()
        ]
        if chosen := choose_candidate(candidates, "its key", "Name it after the file, under the setting `join`."):
            return chosen
    return Candidate(shared_names, "")  # `_index_by_key` refuses it, with the lines that repeat


def _index_by_key(side: pd.DataFrame, key_types: dict[str, str], value_format: ValueFormat) -> pd.DataFrame:
    """Return the rows of `side` that have a whole key, with its hash as a last index level."""
    keys = parse_table(side, key_types, value_format)
    hashes = pd.Series(hash_key(keys, key_types), side.index)[keys.notna().all(axis=1).to_numpy()]
    if hashes.duplicated().any():
        line = hashes.duplicated().idxmax()
        raise StopwellError(
            f"lines {(hashes == hashes[line]).idxmax()} and {line} both have "
            f"{describe_key(side, list(key_types), line)}, so the join would multiply rows. "
            "Add a column to the key, or aggregate the file to one row for each key."
        )
    return side.loc[hashes.index].set_index(hashes.to_numpy(), append=True)


def _has_same_values(side_table: SideTable, name: str, type_name: str, files: DatasetFiles) -> bool:
    """Return whether the training file's column `name` equals that of `side_table` wherever a row has a match."""
    table = files.train.table
    positions = side_table.find_rows(table, files.value_format)
    try:
        train_values = parse_table(table, {name: type_name}, files.value_format)
    except StopwellError:
        return False
    side_hashes = hash_key(side_table.values, {name: type_name})[positions]
    return bool((hash_key(train_values, {name: type_name}) == side_hashes)[positions >= 0].all())


def _qualify_name(name: str, join: Join) -> str:
    return f"{Path(join.file).name.partition('.')[0]} {name}"


def _read_side_table(join: Join, dataset: Dataset, files: DatasetFiles) -> tuple[SideTable, Candidate[list[str]]]:
    train = files.train.table
    options = ReadOptions(header=True, **dataset.read.model_dump(include={"encoding", "missing"}))
    side = read_table(Path(join.file), options, join.key)
    default_format = replace(files.value_format, columns={}, decimal=None, first_year=dataset.read.first_year)
    side_format = infer_value_format(side, options, default_format)
    side_format = replace(side_format, decimal=side_format.decimal or dataset.read.decimal)
    side = align_column_names(side, train.columns, [])
    side = side[[name for name in side if not is_unnamed(name)]].drop_duplicates()

    shared_names = [name for name in side if name in train]
    key = Candidate([find_column(train, name, "join") for name in join.key], "")
    key = key if join.key else _infer_key(side, shared_names)
    if missing_names := [name for name in key.value if name not in side]:
        raise StopwellError(f"it lacks {format_list(missing_names)} of its key. It has {format_list(side)}.")
    stated_types = dataset.validate_column_types()
    type_names = {actual: stated_types[stated] for stated, actual in match_names(stated_types, side.columns).items()}
    key_types = {
        name: infer_column_type(train[name], files.value_format, type_names.get(name)).value for name in key.value
    }
    side = _index_by_key(side, key_types, side_format)

    ignored_names = set(match_names(dataset.ignore, side.columns).values())
    cells = side.droplevel(-1).drop(columns=key.value)
    value_types = {
        name: "category"
        if name in ignored_names
        else infer_column_type(column, side_format, type_names.get(name)).value
        for name, column in cells.items()
    }
    # Only numbers and dates depend on the file's own format.
    parsed_types = {
        name: type_name if COLUMN_TYPES[type_name].encoding == "numbers" else "category"
        for name, type_name in value_types.items()
    }
    values = parse_table(cells, parsed_types, side_format).set_axis(side.index.get_level_values(-1))
    side_table = SideTable(key_types, values)
    for name in (name for name in shared_names if name in values):
        if _has_same_values(side_table, name, parsed_types[name], files):
            values = values.drop(columns=name)
        else:
            values = values.rename(columns={name: _qualify_name(name, join)})
    return replace(side_table, values=values), key


def join_side_tables(dataset: Dataset, files: DatasetFiles) -> tuple[DatasetFiles, InferredSettings]:
    """Return `files` with the columns of each side table, and the setting `join` with its keys."""
    entries = []
    evidence = ""
    for join in dataset.join:
        with prefix_errors(join.file):
            side_table, key = _read_side_table(join, dataset, files)
            unmatched_count = int((side_table.find_rows(files.train.table, files.value_format) < 0).sum())
            if unmatched_count == len(files.train.table):
                raise StopwellError(f"no training row has any of its values of {format_list(key.value)}.")
        note = f"Joined {Path(join.file).name} by {format_list(key.value)}."
        if unmatched_count:
            note += f" Training rows without a match, whose columns from it are missing: {unmatched_count:,}."
        train = replace(files.train, table=side_table.join(files.train.table, files.value_format))
        files = replace(
            files,
            train=replace(train, notes=[*train.notes, note]),
            side_tables=[*files.side_tables, side_table],
            added_columns=[*files.added_columns, *side_table.values.columns],
        )
        entries.append({"file": join.file, "key": key.value})
        evidence = evidence or key.evidence
    if not entries:
        return files, {}
    return join_test_table(files), {("join",): Candidate(entries, evidence and f"for each key, {evidence}")}


def check_no_joined_target(dataset: Dataset, files: DatasetFiles, targets: list[str]) -> None:
    """Raise if a side table has a column named like one of `targets`, which as a feature would leak it."""
    for join, side_table in zip(dataset.join, files.side_tables, strict=True):
        for target in targets:
            name = _qualify_name(target, join)
            if name in side_table.values and not match_names([name], dataset.ignore):
                raise StopwellError(
                    f"{join.file}: it has the target {target} too, which would leak it. Rename that column "
                    f"if it is known in advance, or list {name!r} under `ignore`."
                )


def join_test_table(files: DatasetFiles) -> DatasetFiles:
    if files.test is None:
        return files
    table = files.test.table
    with prefix_errors(files.paths["test"]):
        for side_table in files.side_tables:
            table = side_table.join(table, files.test_value_format)
    return replace(files, test=replace(files.test, table=table))


def select_used_columns(side_tables: list[SideTable], feature_names: Collection[str]) -> list[SideTable]:
    """Return `side_tables` with only features and keys, and without those that have neither. A model stores these."""
    used_names = {*feature_names, *(name for side_table in side_tables for name in side_table.key_types)}
    selected = [
        replace(side_table, values=side_table.values[[name for name in side_table.values if name in used_names]])
        for side_table in side_tables
    ]
    return [side_table for side_table in selected if side_table.values.shape[1]]


def describe_joins(side_tables: list[SideTable]) -> list[JsonObject]:
    """Return `Schema.joins`. With its hash there, a change of a side table retrains the models that store it."""
    return [
        {"key": list(side_table.key_types.items()), "hash": hashlib.sha256(side_table.serialize()).hexdigest()[:16]}
        for side_table in side_tables
    ]
