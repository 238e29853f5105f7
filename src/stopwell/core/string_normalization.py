"""Match cells that are one value in two spellings."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

WORD = re.compile(r"[^\W\d_]{3}")
CODE = re.compile(r"(?:([a-z])[\W_]*\1[\W_]*)+|\d+")
"""Pairs of letters such as `AaBb`, whose case is significant, and digits, whose leading zeros may be."""
MAX_MEMOIZED_CELLS = 50_000


def normalize_whitespace(cells: pd.Series) -> pd.Series:
    """Return `cells` in Unicode's NFKC form, with single spaces, and with `7` for `7.0`."""
    spaced = cells.str.normalize("NFKC").str.replace(r"\s+", " ", regex=True)
    return spaced.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)


def normalize_case_and_zeros(cells: pd.Series) -> pd.Series:
    """Return `normalize_whitespace(cells)` in lower case, and with `7` for `07`."""
    return _fold_case_and_zeros(normalize_whitespace(cells))


def _fold_case_and_zeros(spaced_cells: pd.Series) -> pd.Series:
    return spaced_cells.str.lower().str.replace(r"^0*(\d+)$", r"\1", regex=True)


def compute_value_keys(distinct_cells: pd.Series) -> pd.Series:
    """Return a key for each of a column's distinct cells, which two share only if they are clearly one value.

    That holds for a word in its usual cases, such as `male`, `Male` and `MALE`. Short strings, such as `mW` and `MW`,
    are merged only in a column whose words vary in case too.
    """
    exact_keys = normalize_whitespace(distinct_cells)
    loose_keys = _fold_case_and_zeros(exact_keys)
    is_repeated = loose_keys.duplicated(keep=False)
    if not is_repeated.any():
        return loose_keys
    spellings: dict[str, set[str]] = {}
    for key, cell in zip(loose_keys[is_repeated], exact_keys[is_repeated], strict=True):
        spellings.setdefault(key, set()).add(cell)
    unusual_case_counts = {
        key: len(cells - {key, key.upper(), key.title(), key.capitalize()})
        for key, cells in spellings.items()
        if len(cells) > 1
    }
    candidates = {key: count for key, count in unusual_case_counts.items() if not CODE.fullmatch(key)}
    merged_keys = {key for key, count in candidates.items() if WORD.search(key) and count < 2}
    if merged_keys:
        merged_keys |= {key for key, count in candidates.items() if not count}
    return loose_keys.mask(loose_keys.isin(unusual_case_counts.keys() - merged_keys), exact_keys)


def _normalize_strings(strings: list[str]) -> tuple[list[str], list[str]]:
    """Return `strings` under `normalize_whitespace`, and under `normalize_case_and_zeros`."""
    import pandas as pd

    spaced = normalize_whitespace(pd.Series(strings, dtype="str"))
    return spaced.tolist(), _fold_case_and_zeros(spaced).tolist()


class ValueIndex:
    """Finds a cell among `values` by its exact spelling, or else by a normalized one that is unique."""

    def __init__(self, values: Sequence[str]) -> None:
        self._values = list(values)
        self._exact_indices = {value: index for index, value in enumerate(values)}
        self._memoized_indices = dict(self._exact_indices)
        """Normalizing takes milliseconds however few the cells are, so each spelling is normalized once."""

    @cached_property
    def _loose_indices(self) -> dict[str, int]:
        _, loose_values = _normalize_strings(self._values)
        counts = Counter(loose_values)
        return {value: index for index, value in enumerate(loose_values) if counts[value] == 1}

    def find_indices(self, cells: list[str]) -> np.ndarray:
        """Return the index in `values` of each of `cells`, or -1."""
        if len(self._memoized_indices) > len(self._values) + MAX_MEMOIZED_CELLS:
            self._memoized_indices = dict(self._exact_indices)
        indices = self._memoized_indices
        if new_cells := list({cell for cell in cells if cell not in indices}):
            for cell, spaced_cell, loose_cell in zip(new_cells, *_normalize_strings(new_cells), strict=True):
                indices[cell] = self._exact_indices.get(spaced_cell, self._loose_indices.get(loose_cell, -1))
        return np.array([indices[cell] for cell in cells], np.int32)
