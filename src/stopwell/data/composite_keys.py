"""Hashes of the columns that together name a series or a side table's row, whatever their spelling."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from stopwell.core.hashing import hash_numbers, hash_strings, mix_hash
from stopwell.core.string_normalization import normalize_case_and_zeros
from stopwell.data.columns import COLUMN_TYPES


def hash_key(table: pd.DataFrame, type_names: Mapping[str, str]) -> np.ndarray:
    """Return a hash of each row of the parsed `table`, over the columns that are keys of `type_names`."""
    hashes = np.zeros(len(table), np.uint64)
    for name, type_name in type_names.items():
        column_type = COLUMN_TYPES[type_name]
        if column_type.encoding == "numbers":
            for numbers in column_type.to_numbers(table[name]):
                hashes = mix_hash(hashes, hash_numbers(numbers))
        else:
            codes, values = table[name].fillna("").factorize()
            hashes = mix_hash(hashes, hash_strings(normalize_case_and_zeros(pd.Series(values, dtype="str")))[codes])
    return hashes


def describe_key(table: pd.DataFrame, names: list[str], line: object) -> str:
    """Return the cells of the columns `names` at the index `line`, as in `Store 1, Dept 7`."""
    return ", ".join(f"{name} {str(table[name][line]).removesuffix(' 00:00:00')}" for name in names)
