"""A table's features with those of each series' past. The model learns a scaled correction to a simple forecast."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.core.files import Arrays
from stopwell.core.hashing import mix_hash
from stopwell.data.forecasting.history import History
from stopwell.data.forecasting.panel import Panel
from stopwell.data.rows import Rows
from stopwell.features.base import FEATURES_FILE, Metadata, RawInputs
from stopwell.features.forecasting.lags import MAX_SCALED_VALUE, LagEncoder, LagFeatures, Targets
from stopwell.features.settings import FeatureConfig
from stopwell.features.tables.features import TableFeatures
from stopwell.features.tables.preprocessor import FeatureMatrix, TablePreprocessor
from stopwell.features.tables.storage import load_preprocessor, serialize_preprocessor
from stopwell.metrics.weights import RowWeights
from stopwell.tasks import Task
from stopwell.tasks.forecast import Forecast

COLUMN_PREFIX = "history: "


@dataclass(frozen=True)
class ForecastMatrix(FeatureMatrix):
    targets: Targets
    lags: LagFeatures
    """Without its `columns`, which `dense` holds."""


@dataclass
class ForecastFeatures(TableFeatures):
    history: History
    target_spread: float
    """The typical size of a scaled target. Dividing by it gives a network outputs near 1."""
    directory: Path | None = None
    """Where they were loaded from."""

    @classmethod
    def fit(cls, train: Rows, config: FeatureConfig) -> tuple[Self, ForecastMatrix]:
        """Each training row is forecast from one origin, which its key draws from the `horizon` steps before it."""
        panel = Panel.from_schema(train.schema)
        assert panel is not None and train.keys is not None
        series, indices = panel.locate_rows(train.inputs)
        history = History.from_observations(series, indices, train.labels)
        features = cls(train.task.fit(train.labels), (), TablePreprocessor(config), history, 1.0)

        times = indices - history.first_index
        steps = 1 + (mix_hash(train.keys) % np.clip(times, 1, panel.horizon).astype(np.uint64)).astype(int)
        targets = Targets(history.find_rows(series), times - steps, steps)
        table, lags = features._extend_table(train.inputs, targets)
        scaled_labels = features._scale_values(lags, features.forecast_task.to_learned_scale(train.labels))
        features.target_spread = float(np.average(np.abs(scaled_labels), weights=lags.scales)) or 1.0

        column_types = {name: train.schema.columns.get(name, "number") for name in table}
        schema = replace(train.schema, task="regression", metric="rmse", columns=column_types, forecast={})
        encoded, inputs = TableFeatures.fit(replace(train, schema=schema, inputs=table, labels=scaled_labels), config)
        features.shape = encoded.shape
        features.preprocessor = encoded.preprocessor
        return features, ForecastMatrix(inputs.dense, inputs.sparse, targets, lags)

    @classmethod
    def load(cls, directory: Path, task: Task, arrays: Arrays, metadata: Metadata) -> Self:
        history = History(arrays["history.series"], metadata["first_index"], arrays["history.values"])
        preprocessor = load_preprocessor(directory, arrays, metadata)
        return cls(task, tuple(metadata["shape"]), preprocessor, history, metadata["target_spread"], directory)

    def serialize(self) -> dict[str, bytes]:
        arrays, metadata, files = serialize_preprocessor(self.preprocessor)
        arrays |= {"history.series": self.history.series, "history.values": self.history.values}
        metadata = {**metadata, "first_index": self.history.first_index, "target_spread": self.target_spread}
        return files | {FEATURES_FILE: self._serialize_state(arrays, metadata)}

    @cached_property
    def panel(self) -> Panel:
        panel = Panel.from_schema(self.schema)
        assert panel is not None
        return panel

    @property
    def forecast_task(self) -> Forecast:
        assert isinstance(self.task, Forecast)
        return self.task

    @cached_property
    def lag_encoder(self) -> LagEncoder:
        return LagEncoder(self.forecast_task.to_learned_scale(self.history.values), self.panel.seasons)

    def extend_history(self, table: pd.DataFrame, labels: np.ndarray) -> None:
        series, indices = self.panel.locate_rows(table)
        if not np.isin(series, self.history.series).any():
            raise StopwellError("the history holds none of the model's series. Spell their names as in training.")
        self.history = self.history.extend(series, indices, labels)
        self.__dict__.pop("lag_encoder", None)

    def check_rows(self, table: pd.DataFrame) -> None:
        frequency = self.panel.frequency
        last_index = int(frequency.to_indices(table[self.panel.time]).max())
        if (step_count := last_index - self.history.end_index) > self.panel.horizon:
            raise StopwellError(
                f"{self.panel.time} {frequency.format_index(last_index)} is {step_count:,} steps after the history, "
                f"which ends at {frequency.format_index(self.history.end_index)}, but the horizon is "
                f"{self.panel.horizon:,}. Give newer values as `history`, or train with a longer `horizon`."
            )

    def transform(self, raw: RawInputs) -> ForecastMatrix:
        """A row within the history is forecast as a backtest would, from a whole number of horizons before its end."""
        table = self.parse_inputs(raw)
        series, indices = self.panel.locate_rows(table)
        steps_after_end = indices - self.history.end_index
        steps = np.where(steps_after_end > 0, steps_after_end, (steps_after_end - 1) % self.panel.horizon + 1)
        targets = Targets(self.history.find_rows(series), indices - self.history.first_index - steps, steps)
        table, lags = self._extend_table(table, targets)
        inputs = self.preprocessor.transform(table)
        return ForecastMatrix(inputs.dense, inputs.sparse, targets, lags)

    def _extend_table(self, table: pd.DataFrame, targets: Targets) -> tuple[pd.DataFrame, LagFeatures]:
        """Return `table` with the lags and the calendar in place of the time, which no training row shares."""
        lags = self.lag_encoder.encode(targets)
        columns = lags.columns | self._encode_calendar(targets)
        added = pd.DataFrame({COLUMN_PREFIX + name: values for name, values in columns.items()}, table.index)
        return pd.concat([table.drop(columns=self.panel.time), added], axis=1), lags._replace(columns={})

    def _encode_calendar(self, targets: Targets) -> dict[str, np.ndarray]:
        indices = self.history.first_index + targets.origins + targets.steps
        phases = {f"season {season}": indices % season / season for season in self.panel.seasons if season > 1}
        if self.preprocessor.config.for_trees:
            return {f"{name} phase": phase for name, phase in phases.items()}
        return {
            f"{name} {function.__name__}": function(2 * np.pi * phase).round(9)
            for name, phase in phases.items()
            for function in (np.sin, np.cos)
        }

    def _scale_values(self, lags: LagFeatures, values: np.ndarray) -> np.ndarray:
        return ((values - lags.baselines) / lags.scales).clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)

    def to_outputs(self, inputs: ForecastMatrix, forecasts: np.ndarray) -> np.ndarray:
        """Return the outputs with which a backend predicts `forecasts`, which are on the learned scale."""
        return ((forecasts - inputs.lags.baselines) / inputs.lags.scales / self.target_spread)[:, None]

    def encode_targets(
        self, inputs: ForecastMatrix, labels: np.ndarray, weights: RowWeights
    ) -> tuple[np.ndarray, RowWeights]:
        """Weighting by the scale makes the absolute loss that of the unscaled values."""
        scaled_labels = self._scale_values(inputs.lags, self.forecast_task.to_learned_scale(labels))
        weights = inputs.lags.scales * (inputs.targets.origins >= 0) * (1 if weights is None else weights)
        return (scaled_labels / self.target_spread).astype(np.float32), (weights / weights.mean()).astype(np.float32)

    def decode_outputs(self, inputs: ForecastMatrix, outputs: np.ndarray) -> np.ndarray:
        forecasts = inputs.lags.baselines + inputs.lags.scales * self.target_spread * outputs[:, 0]
        return self.forecast_task.standardize(forecasts)[:, None]
