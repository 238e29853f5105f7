"""Heuristics for the roles of a table's columns: which is the target, and which are ids."""

import re
from collections.abc import Collection

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.core.names import match_names, normalize_name, split_words
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.parsing import to_stripped_strings

TARGET_NAMES = ("target", "label", "labels", "class")
POSITIONAL_ID_NAMES = ("unnamed0", "index", "indexlevel0")
"""The normalised names of ids that programs renumber on every save, so that they give only a row's position."""
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|row[\W_]?(number|no|name)?|__index_level_\d+__)|.*[a-z\d](Id|ID)"
)
COUNTER_WORDS = {"no", "nr", "num", "number", "sno", "serial", "key", "row", "record", "index", "idx", "seq", "entry"}
COUNTER_WORDS |= {"obs", "observation", "case", "sample", "instance", "instant"}
TIME_WORDS = {"year", "yr", "season", "quarter", "month", "week", "day", "hour", "date", "time", "timestamp", "period"}
TIME_WORDS |= {"t", "ts", "step", "era"}


def is_unnamed(name: str) -> bool:
    """Return whether `name` is the one that a reader gives to a column with an empty header cell."""
    return name.startswith("Unnamed: ")


def has_time_word(name: str) -> bool:
    return not TIME_WORDS.isdisjoint(split_words(name))


def find_column(table: pd.DataFrame, name: str, setting: str) -> str:
    """Return the column of `table` that matches `name`, or else the one at that position: 1 is first and -1 last.

    Raises a `SettingError` at `setting` if there is none.
    """
    matches = match_names([name], table.columns)
    if matches:
        return matches[name]
    if re.fullmatch(r"-?[1-9]\d*", name) and abs(int(name)) <= table.shape[1]:
        position = int(name)
        return table.columns[position - 1 if position > 0 else position]
    message = format_unknown_choice("column", name, table.columns).partition(" Choose")[0]
    raise SettingError(
        f"{message} The columns are: {format_list(table.columns)}. "
        "If those are wrong, see the settings `header`, `skip` and `separator`.",
        setting,
    )


def infer_targets(
    train: pd.DataFrame, test_columns: Collection[str] | None, sample_columns: list[str], excluded: set[str]
) -> Candidate[list[str]]:
    """Return the columns of `train` to predict. `excluded` are the columns that have another role."""
    names = [name for name in train.columns if name not in excluded and not is_unnamed(name)]
    missing_in_test = [name for name in names if test_columns is not None and name not in test_columns]
    answer_names = list(map(normalize_name, sample_columns[1:]))
    in_sample = [name for name in names if normalize_name(name) in answer_names]
    if in_sample:
        targets = [name for name in in_sample if name in missing_in_test] or in_sample
        targets.sort(key=lambda name: answer_names.index(normalize_name(name)))
        return Candidate(targets, "the sample names it")

    def has_column_per_value(name: str) -> bool:
        return set(answer_names) == set(map(normalize_name, to_stripped_strings(train[name]).dropna().unique()))

    candidates = [Candidate(names[0], "it is the only column left", (0,))] if len(names) == 1 else []
    for name in names:
        has_target_name = normalize_name(name) in TARGET_NAMES
        if name not in missing_in_test:
            if has_target_name:
                # `class` is a common name for a feature too, so it ranks below a column that the test file lacks.
                rank = 1 if normalize_name(name) == "class" else 2
                candidates.append(Candidate(name, "it is named as a target", (rank,)))
        elif len(answer_names) > 1 and has_column_per_value(name):
            candidates.append(Candidate(name, "the sample has a column for each of its values", (4,)))
        else:
            candidates.append(Candidate(name, "the test file lacks it", (3 if has_target_name else 2,)))
    chosen = choose_candidate(candidates, "the column to predict", "Name it with the setting `target`.")
    if chosen is None:
        raise SettingError(f"say which column to predict: {format_list(names)}.", "target")
    return Candidate([chosen.value], chosen.evidence)


def choose_id_column(table: pd.DataFrame) -> tuple[str, list[str]]:
    """Return the column of `table`, all of which look like ids, that best identifies a row, and any of equal rank.

    Those identify as many rows, so no prediction is wrong under any of them, and the leftmost is the default.
    """

    def rank_column(name: str) -> tuple[float, ...]:
        distinct_fraction = to_stripped_strings(table[name]).nunique() / len(table)
        is_positional = normalize_name(name) in POSITIONAL_ID_NAMES
        return min(0.95, distinct_fraction), not is_positional, normalize_name(name) == "id", distinct_fraction

    ranks = {name: rank_column(name) for name in table.columns}
    best_name, *alternatives = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    return best_name, alternatives


def describe_id_evidence(values: pd.Series, type_name: str, is_submission_key: bool) -> str | None:
    """Return why the parsed column `values` is an id, or None. Both its name and its values must suggest it."""
    name = str(values.name)
    column_type = COLUMN_TYPES[type_name]
    if name == "Unnamed: 0" or normalize_name(name) == "id":
        return "it is named as an id"
    has_id_name = bool(ID_NAME.fullmatch(name))
    has_counter_name = normalize_name(name).endswith("id") or not COUNTER_WORDS.isdisjoint(split_words(name))
    if not (has_id_name or has_counter_name or is_submission_key):
        return None
    if column_type.is_temporal or column_type.encoding == "words":
        return None
    is_numeric = values.dtype.kind == "f"
    if is_numeric and (values.dropna() % 1 != 0).any():
        return None
    if has_id_name and values.nunique() > len(values) / 2:
        return "it is named as an id, and mostly distinct"
    if not values.is_unique or (has_time_word(name) and not has_id_name):
        return None
    if is_submission_key:
        return "it is the submission's key"
    is_consecutive = is_numeric and values.max() - values.min() < 1.1 * len(values)
    return "it is named as a counter, and numbers the rows" if is_consecutive else None


def find_sample_id_column(sample: pd.DataFrame, data_columns: list[str], targets: list[str]) -> str | None:
    """Return the first column of `sample` that is among `data_columns`, or else the first that is not in `targets`."""
    if sample.shape[1] == 1:
        return None
    shared_names = match_names(data_columns, sample.columns).values()
    answer_names = match_names(targets, sample.columns).values()
    candidates = [name for name in sample if name in shared_names]
    candidates += [name for name in sample if name not in answer_names]
    return candidates[0] if candidates else None
