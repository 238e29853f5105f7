"""A side table: columns that a row gets from another file by a key, in training and in prediction."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.files import translate_read_errors
from stopwell.core.names import match_names
from stopwell.data.columns import parse_table
from stopwell.data.composite_keys import hash_key
from stopwell.data.headers import select_columns
from stopwell.data.parsing import ValueFormat
from stopwell.records.schema import Schema


def get_side_table_file(directory: Path, index: int) -> Path:
    """Return the file of the side table `index` in `directory`, which is a dataset's source or a model."""
    return directory / f"side-table-{index}.parquet"


@dataclass(frozen=True)
class SideTable:
    key_types: dict[str, str]
    """The type of each key column, by its name in the training file."""
    values: pd.DataFrame
    """The parsed columns that it adds, indexed by the hash of the key."""

    def find_rows(self, table: pd.DataFrame, value_format: ValueFormat) -> np.ndarray:
        """Return the position in `values` of each row of `table`, or -1."""
        keys = select_columns(table, list(self.key_types))
        return self.values.index.get_indexer(hash_key(parse_table(keys, self.key_types, value_format), self.key_types))

    def join(self, table: pd.DataFrame, value_format: ValueFormat) -> pd.DataFrame:
        """Return `table` with the columns of `values` that it lacks. They are missing for an unknown key."""
        present_names = match_names(self.values.columns, table.columns)
        names = [name for name in self.values.columns if name not in present_names]
        if not names:
            return table
        positions = self.find_rows(table, value_format)
        joined = table.copy(deep=False)
        for name in names:
            joined[name] = self.values[name].array.take(positions, allow_fill=True)
        return joined

    def serialize(self) -> bytes:
        return self.values.to_parquet()

    @classmethod
    def load_all(cls, directory: Path, schema: Schema) -> list[Self]:
        """Return the side tables that `schema` lists, from `directory`."""
        side_tables = []
        for index, entry in enumerate(schema.joins):
            file = get_side_table_file(directory, index)
            with translate_read_errors(file):
                side_tables.append(cls(dict(entry["key"]), pd.read_parquet(file)))
        return side_tables
