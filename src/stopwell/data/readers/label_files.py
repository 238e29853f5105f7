"""A table of labels for a flat directory or an array: which column names the files, and which holds the labels."""

from collections.abc import Collection
from pathlib import PurePosixPath

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError
from stopwell.core.names import match_names, normalize_name, split_words
from stopwell.data.headers import name_unnamed_columns
from stopwell.data.parsing import to_stripped_strings
from stopwell.data.readers.directories import FileCollection
from stopwell.data.roles import ID_NAME, POSITIONAL_ID_NAMES

LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes"}
FILE_WORDS = {"file", "filename", "path", "image", "img", "photo", "name"}


def make_file_keys(names: pd.Series) -> pd.Series:
    """Return a key for each of `names` that ignores its directory, case and suffix: `train/7.JPG` matches `7`."""
    paths = (PurePosixPath(name.replace("\\", "/").lower()) for name in names.fillna(""))
    return pd.Series([path.stem if path.suffix[1:].isalpha() else path.name for path in paths], names.index)


def _choose_file_column(labels: pd.DataFrame, keys: dict[str, pd.Series], files: pd.Series, id_name: str | None) -> str:
    """Return the column of `labels` whose `keys` name `files`. A row number can match numbered files by accident."""
    id_names = match_names([id_name] if id_name else [], labels.columns).values()
    candidates = []
    for name, column_keys in keys.items():
        match_count = int(files.isin(column_keys).sum())
        has_suffixes = bool(to_stripped_strings(labels[name]).str.contains(r"\.[A-Za-z]+$").any())
        is_named = not FILE_WORDS.isdisjoint(split_words(name))
        rank = (
            match_count,
            name in id_names,
            has_suffixes,
            normalize_name(name) not in POSITIONAL_ID_NAMES,
            is_named,
        )
        candidates.append(Candidate(name, f"it names {match_count:,} of them", rank))
    leader = max(candidates, key=lambda candidate: candidate.rank)
    if not leader.rank[0]:
        raise StopwellError(f"no column names any of the files, such as {files.iloc[0]!r}.")
    competitors = [other for other in candidates if not keys[other.value].equals(keys[leader.value])]
    chosen = choose_candidate(
        [leader, *competitors], "the column that names the files", "Name it with the setting `id`."
    )
    return (chosen or leader).value


def join_labels(collection: FileCollection, labels: pd.DataFrame, id_name: str | None) -> tuple[pd.DataFrame, str]:
    """Return the row of `labels` for each file of `collection`, and the column that names the files.

    `id_name` is the user's choice of that column.
    """
    labels = name_unnamed_columns(labels)
    ids = pd.Series(collection.ids)
    make_keys = make_file_keys if make_file_keys(ids).is_unique else lambda names: names.str.lower()
    files = make_keys(ids)
    keys = {name: make_keys(to_stripped_strings(column)) for name, column in labels.items()}
    name = _choose_file_column(labels, keys, files, id_name)
    is_missing = ~keys[name].isin(files)
    if is_missing.any():
        line = is_missing.idxmax()
        raise StopwellError(f"line {line}: the directory has no file {labels[name][line]!r}.")
    is_duplicate = keys[name].duplicated()
    if is_duplicate.any():
        line = is_duplicate.idxmax()
        raise StopwellError(f"line {line}: {labels[name][line]!r} is listed twice.")
    joined = labels.set_axis(keys[name]).reindex(files).reset_index(drop=True)
    joined[name] = to_stripped_strings(joined[name]).fillna(ids)
    return joined.set_axis(joined.index + 1), name


def choose_label_column(table: pd.DataFrame, known_names: Collection[str]) -> str:
    """Return the column of `table` that labels an array's rows. `known_names` may hold the target's name."""
    target_names = match_names(known_names, table.columns).values()
    candidates = []
    for name, column in table.items():
        cells = to_stripped_strings(column)
        is_counter = cells.str.fullmatch(r"\d+").all() and (cells.astype(float).diff().iloc[1:] == 1).all()
        is_id = bool(ID_NAME.fullmatch(name) or normalize_name(name) in POSITIONAL_ID_NAMES or is_counter)
        rank = (not is_id, name in target_names, normalize_name(name) in LABEL_WORDS)
        candidates.append(Candidate(name, f"it has {cells.nunique():,} distinct values", rank))
    chosen = choose_candidate(candidates, "the column of labels", "Name it with the setting `target`.")
    assert chosen
    return chosen.value
