"""The backend of Chronos."""

from functools import cached_property

import numpy as np
import torch
from chronos import BaseChronosPipeline
from transformers.utils.logging import disable_progress_bar

from stopwell.features.encoders.hub import fetch_encoder
from stopwell.features.encoders.settings import ENCODERS_DIRECTORY
from stopwell.features.forecasting.features import ForecastMatrix
from stopwell.models.backends.base import ModelSpec
from stopwell.models.backends.naive import NaiveBackend
from stopwell.models.chronos import Chronos

SERIES_PER_CALL = 64


class ChronosBackend(NaiveBackend):
    """A series without a history keeps the naive forecast."""

    precision = "fp32"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._family = spec.get_family(Chronos)
        self._history = self.features.history
        self._forecasts: dict[tuple[int, int, int], np.ndarray] = {}
        """By origin, length and series. A member's rows are predicted several times."""

    @cached_property
    def _pipeline(self) -> BaseChronosPipeline:
        (model,) = self._family.pretrained_models
        model_directory = self.features.directory
        directory = model_directory / ENCODERS_DIRECTORY / model.files_key if model_directory else fetch_encoder(model)
        disable_progress_bar()
        return BaseChronosPipeline.from_pretrained(str(directory), dtype=torch.float32)

    def _forecast_series(self, rows: list[int], origin: int, step_count: int) -> None:
        """Add the median forecasts of the series `rows` to `_forecasts`."""
        values = self.features.lag_encoder.values
        for start in range(0, len(rows), SERIES_PER_CALL):
            batch = rows[start : start + SERIES_PER_CALL]
            contexts = torch.from_numpy(values[batch, : origin + 1][:, -self._family.context :]).float()
            quantiles, _ = self._pipeline.predict_quantiles(list(contexts), step_count, [0.5])
            for row, medians in zip(batch, quantiles, strict=True):
                self._forecasts[origin, step_count, row] = medians.flatten().numpy()

    def predict_batch(self, inputs: ForecastMatrix) -> np.ndarray:
        history = self.features.history
        if history is not self._history:
            self._history = history
            self._forecasts.clear()
        targets = inputs.targets
        forecasts = inputs.lags.naive_forecasts.copy()
        # A refit checks rows within its history only for a divergence, which cannot happen here.
        min_origin = 0 if self.spec.seed is None else history.values.shape[1] - 1
        for origin in np.unique(targets.origins[targets.origins >= min_origin]).tolist():
            context = history.values[:, : origin + 1][:, -self._family.context :]
            has_context = ~np.isnan(context).all(axis=1)
            indices = np.flatnonzero((targets.origins == origin) & has_context[targets.rows])
            step_count = max(self.features.panel.horizon, int(targets.steps[indices].max(initial=0)))
            rows = targets.rows[indices].tolist()
            new_rows = sorted({row for row in rows if (origin, step_count, row) not in self._forecasts})
            self._forecast_series(new_rows, origin, step_count)
            steps = targets.steps[indices].tolist()
            forecasts[indices] = [
                self._forecasts[origin, step_count, row][step - 1] for row, step in zip(rows, steps, strict=True)
            ]
        return self.features.to_outputs(inputs, forecasts)
