"""The features of an estimator that encodes a table itself, such as a Pipeline: the parsed columns, as a DataFrame."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from stopwell.data.rows import Rows
from stopwell.features.base import FEATURES_FILE, Features, RawInputs
from stopwell.features.settings import FeatureConfig
from stopwell.features.tables.parsing import parse_table_inputs


@dataclass
class FrameFeatures(Features):
    @classmethod
    def fit(cls, train: Rows, config: FeatureConfig) -> tuple[Self, pd.DataFrame]:
        features = cls(train.task.fit(train.labels), (len(train.schema.columns),))
        return features, features._convert_columns(train.inputs)

    def serialize(self) -> dict[str, bytes]:
        return {FEATURES_FILE: self._serialize_state({}, {"preparation": {"as_frame": True}})}

    def parse_inputs(self, raw: RawInputs) -> pd.DataFrame:
        return parse_table_inputs(raw, self.schema)

    def transform(self, raw: RawInputs) -> pd.DataFrame:
        return self._convert_columns(self.parse_inputs(raw))

    def _convert_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with an empty category as NaN, as pandas reads it, and a missing text as an empty string."""
        frame = table[list(self.schema.columns)].reset_index(drop=True)
        for name, type_name in self.schema.columns.items():
            if type_name == "text":
                frame[name] = frame[name].fillna("")
            elif type_name == "category":
                frame[name] = frame[name].mask(frame[name] == "")
        return frame

    def get_batch(self, inputs: pd.DataFrame, indices: np.ndarray | slice) -> pd.DataFrame:
        return inputs.iloc[indices].reset_index(drop=True)

    def concatenate_inputs(self, parts: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(parts, ignore_index=True)
