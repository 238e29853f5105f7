"""Row keys: hashes of a row's id or cells, which identify it in a later version of its file."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd

from stopwell.core import hashing
from stopwell.core.errors import StopwellError
from stopwell.core.names import normalize_name
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, parse_column
from stopwell.data.parsing import MISSING_MARKERS, ValueFormat, parse_plain_numbers, to_stripped_strings
from stopwell.data.roles import POSITIONAL_ID_NAMES, is_unnamed
from stopwell.data.rows import Rows
from stopwell.data.splitting.duplicate_groups import assign_split_units

MIN_DISTINCT_ID_FRACTION = 0.25
MAX_KEY_COLUMNS = 30
MAX_KEY_CANDIDATES = 4 * MAX_KEY_COLUMNS
KEY_SAMPLE_ROWS = 20_000


def read_row_ids(table: pd.DataFrame, id_column: str | None, are_paths: bool) -> pd.Series | None:
    """Return the cells of `id_column` if they identify rows, and not just their positions."""
    if id_column not in table or normalize_name(id_column) in POSITIONAL_ID_NAMES:
        return None
    ids = to_stripped_strings(table[id_column])
    if are_paths:  # a file that moves to another class's directory is the same file
        base_names = ids.str.replace(r".*/", "", regex=True)
        ids = ids.where(base_names.duplicated(keep=False), base_names)
    return ids if ids.nunique() >= MIN_DISTINCT_ID_FRACTION * len(ids) else None


def select_content_columns(table: pd.DataFrame, targets: list[str]) -> pd.DataFrame:
    """Return `table` without `targets` and, unless no others remain, without the columns that give a position."""
    names = [name for name in table if name not in targets]
    content_names = [name for name in names if normalize_name(name) not in POSITIONAL_ID_NAMES and not is_unnamed(name)]
    return table[content_names or names]


def _combine_hashes(columns: list[np.ndarray]) -> np.ndarray:
    return reduce(hashing.mix_hash, columns)


def _hash_cells(column: pd.Series, value_format: ValueFormat) -> np.ndarray:
    """Return a hash of each cell that depends neither on its spelling nor on the settings for `column`."""
    value_format = replace(value_format, columns={})
    numbers = parse_plain_numbers(column, value_format)
    if numbers is not None:
        return hashing.hash_numbers(numbers)
    with suppress(StopwellError):  # a column need not parse if it is no feature, or if `types` gives it another type
        type_name = infer_column_type(column, value_format).value
        column_type = COLUMN_TYPES[type_name]
        if column_type.encoding == "numbers":
            components = column_type.to_numbers(parse_column(column, type_name, value_format))
            return _combine_hashes(list(map(hashing.hash_numbers, components)))
    codes, values = to_stripped_strings(column).fillna("").factorize()
    normalized = values.str.lower().str.replace(r"\s+", " ", regex=True)
    return hashing.hash_strings(normalized.where(~normalized.isin(MISSING_MARKERS), ""))[codes]


def hash_columns(table: pd.DataFrame, value_format: ValueFormat) -> np.ndarray:
    """Return a hash of each row of `table`."""
    return _combine_hashes([_hash_cells(column, value_format) for _, column in table.items()])


def find_minimal_key(table: pd.DataFrame, value_format: ValueFormat) -> list[str]:
    """Return a few columns that distinguish the rows of `table` as well as all do, so that the others can change.

    The result is empty if that takes more than `MAX_KEY_COLUMNS`.
    """
    candidates = table.iloc[:, :MAX_KEY_CANDIDATES]
    hashes = {str(name): _hash_cells(column, value_format) for name, column in candidates.items()}

    def count_distinct_rows(names: list[str]) -> int:
        return len(pd.unique(_combine_hashes([hashes[name] for name in names])))

    max_count = count_distinct_rows(list(hashes))
    key: list[str] = []
    key_count = 0
    for name in sorted(hashes, key=lambda name: -len(pd.unique(hashes[name][:KEY_SAMPLE_ROWS]))):
        count = count_distinct_rows([*key, name])
        if count > key_count:
            key.append(name)
            key_count = count
        if key_count == max_count:
            break
    is_reliable = max_count > len(table) / 2 or len(hashes) == table.shape[1]
    return key if is_reliable and len(key) <= MAX_KEY_COLUMNS else []


def assign_row_keys(
    rows: Rows, ids: pd.Series | None, hash_content: Callable[[], np.ndarray], group_names: pd.Series | None
) -> Rows:
    """Return `rows` with `keys`, `split_keys` and `source_indices`.

    A row's key is the hash of its entry in `ids`; `hash_content` is called only if some row has none. Rows that must
    stay together take the split key of the first of them, by group name and then by id.
    """
    hashes = hash_content() if ids is None else hashing.hash_strings(ids.fillna(""))
    if ids is not None and ids.hasnans:
        hashes = np.where(ids.isna(), hash_content(), hashes)
    keys = hashing.deduplicate_hashes(hashes)
    split_keys = keys if ids is None else hashes
    if group_names is not None:
        codes, distinct_names = group_names.factorize()
        split_keys = np.where(codes < 0, split_keys, hashing.hash_strings(distinct_names)[codes])

    units = assign_split_units(rows)
    linked_indices = np.flatnonzero(np.bincount(units)[units] > 1)
    if len(linked_indices):
        # The last sort key is the primary one. Ids tend to grow, so an appended row does not move its duplicates.
        sort_keys = [split_keys[linked_indices], keys[linked_indices] != hashes[linked_indices]]
        for column in (ids, group_names):
            if column is not None:
                names = column.iloc[linked_indices]
                sort_keys += [names.factorize(sort=True)[0], names.str.len().fillna(np.inf).to_numpy()]
        sorted_indices = linked_indices[np.lexsort(sort_keys)]
        linked_units, first_positions = np.unique(units[sorted_indices], return_index=True)
        unit_keys = split_keys[sorted_indices[first_positions]]
        split_keys = split_keys.copy()
        split_keys[linked_indices] = unit_keys[np.searchsorted(linked_units, units[linked_indices])]
    return replace(rows, keys=keys, split_keys=split_keys, source_indices=np.arange(len(rows)))


def assign_positional_keys(rows: Rows) -> Rows:
    """Return `rows` with keys from their positions, which suits a published dataset since its rows never change."""
    return assign_row_keys(rows, None, lambda: hashing.mix_hash(np.arange(len(rows))), None)
