"""Duplicate rows: the units that a split or a fold must keep together, and test rows that are also training rows."""

import math

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.rows import Rows

MAX_ENUMERABLE_ROWS = 50
"""So few distinct rows, each repeated, are taken to be all the inputs that there are."""
MIN_COVERAGE = 0.1
"""The fraction of all combinations of the columns' values from which more distinct rows are taken to be so too."""
MAX_MERGED_FRACTION = 0.1
"""The largest fraction of all rows in groups that are merged because they share a row."""


def _hash_inputs(*parts: Rows) -> np.ndarray:
    """Return a hash of each row of the concatenated `parts`, which is equal for equal inputs."""
    hashes = np.zeros(sum(map(len, parts)), np.uint64)
    for column_count, (name, type_name) in enumerate(parts[0].schema.columns.items(), start=1):
        column_hashes = np.concatenate([COLUMN_TYPES[type_name].compute_hashes(part.inputs[name]) for part in parts])
        hashes = hashes * np.uint64(1_000_003) + column_hashes
        # Once all rows differ, more columns change nothing. The check is costly, so it runs at powers of two.
        if column_count >= 8 and column_count.bit_count() == 1 and len(pd.unique(hashes)) == len(hashes):
            break
    return hashes


def has_natural_duplicates(rows: Rows, hashes: np.ndarray) -> bool:
    """Return whether the distinct rows cover the input space, so that holding some out would only hide those cases."""
    distinct_count = len(pd.unique(hashes))
    if distinct_count > len(rows) / 2:
        return False
    if distinct_count <= MAX_ENUMERABLE_ROWS:
        return True
    encodings = {COLUMN_TYPES[type_name].encoding for type_name in rows.schema.columns.values()}
    if not encodings <= {"numbers", "categories"}:
        return False
    combination_count = math.prod(column.nunique(dropna=False) for _, column in rows.inputs.items())
    return combination_count <= distinct_count / MIN_COVERAGE


def find_rows_in_training(train: Rows, test: Rows) -> np.ndarray:
    """Return a mask of the `test` rows whose inputs are also in `train`. Natural duplicates do not count."""
    train_hashes, test_hashes = np.split(_hash_inputs(train, test), [len(train)])
    if has_natural_duplicates(train, train_hashes):
        return np.zeros(len(test), bool)
    return np.isin(test_hashes, train_hashes)


def _find_components(first: np.ndarray, second: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component of each node, where `first[i]` is linked to `second[i]`."""
    links = coo_array((np.ones(len(first)), (first, second)), shape=(node_count, node_count))
    return connected_components(links, directed=False)[1]


def _merge_groups(groups: np.ndarray, duplicate_codes: np.ndarray) -> np.ndarray:
    """Return each row's unit: its group, merged with those that have equal rows. Equal rows share `duplicate_codes`.

    A few placeholder rows can chain most groups into one. In a unit that large, a group is merged only into one that
    holds most of its rows, as when one entity has two names.
    """
    sizes = np.bincount(groups)
    by_size = np.lexsort((groups, -sizes[groups]))
    largest_groups = groups[by_size[np.unique(duplicate_codes[by_size], return_index=True)[1]]]
    links, shared_counts = np.unique([groups, largest_groups[duplicate_codes]], axis=1, return_counts=True)
    components = _find_components(links[0], links[1], len(sizes))
    is_small = np.bincount(components, sizes)[components[links[0]]] <= MAX_MERGED_FRACTION * len(groups)
    links = links[:, is_small | (2 * shared_counts > sizes[links[0]])]
    return _find_components(links[0], links[1], len(sizes))[groups]


def assign_split_units(rows: Rows) -> np.ndarray:
    """Return a code for each row, which is shared by duplicates and by the rows of one group."""
    hashes = _hash_inputs(rows)
    duplicate_codes = np.arange(len(rows)) if has_natural_duplicates(rows, hashes) else pd.factorize(hashes)[0]
    if rows.groups is None:
        return duplicate_codes
    groups = np.where(rows.groups < 0, rows.groups.max() + 1 + np.arange(len(rows)), rows.groups)
    return pd.factorize(_merge_groups(groups, duplicate_codes))[0]
