"""Lags, seasonal lags and rolling statistics of a series, from its values up to a forecast's origin."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

RECENT_LAG_COUNT = 3
SEASONAL_LAG_COUNT = 3
AVERAGED_SEASON_COUNT = 7
SHORT_WINDOW = 4
MIN_LEVEL_WINDOW = 8
LONG_RUN_SCALE_WEIGHT = 0.1
"""It keeps the scale of a series above zero while its recent values are zero."""
MAX_SCALED_VALUE = 20


class Targets(NamedTuple):
    """The forecasts to make. Each field has an entry for each, and times are columns of the history."""

    rows: np.ndarray
    origins: np.ndarray
    """The last time whose value the forecast may use."""
    steps: np.ndarray


class LagFeatures(NamedTuple):
    baselines: np.ndarray
    """A simple forecast from the level and the season, which the model corrects."""
    scales: np.ndarray
    naive_forecasts: np.ndarray
    columns: dict[str, np.ndarray]
    """Those in the target's units are centred by `baselines` and divided by `scales`."""


@dataclass(frozen=True)
class LagEncoder:
    values: np.ndarray
    """`History.values`, on the scale on which the target is learned, with 0 at 0."""
    seasons: list[int]

    @cached_property
    def _last_observed(self) -> np.ndarray:
        """For each series and time, the latest time up to it that has a value, or -1."""
        times = np.arange(self.values.shape[1], dtype=np.int32)
        return np.maximum.accumulate(np.where(np.isnan(self.values), -1, times), axis=1)

    @cached_property
    def _sums(self) -> dict[str, np.ndarray]:
        """Cumulative sums that begin with 0, so that any window takes two look-ups."""
        filled = np.nan_to_num(self.values)
        terms = {
            "count": ~np.isnan(self.values),
            "value": filled,
            "magnitude": np.abs(filled),
            "zero": self.values == 0,
            "change": np.abs(np.nan_to_num(np.diff(self.values, axis=1, prepend=np.nan))),
        }
        return {name: np.pad(term.cumsum(axis=1), ((0, 0), (1, 0))) for name, term in terms.items()}

    @cached_property
    def _typical_level(self) -> tuple[float, float]:
        """The level and the scale of a series without a history."""
        counts = np.maximum(1, self._sums["count"][:-1, -1])
        level, scale = (float(np.median(self._sums[name][:-1, -1] / counts)) for name in ("value", "magnitude"))
        return level, scale or float(self._sums["magnitude"][:, -1].sum() / counts.sum()) or 1.0

    def _get_values(self, targets: Targets, times: np.ndarray) -> np.ndarray:
        """Return the values at `times`. Every lag is read here, so none can come from after its origin."""
        is_allowed = (times >= 0) & (times <= targets.origins)
        return np.where(is_allowed, self.values[targets.rows, np.where(is_allowed, times, 0)], np.nan)

    def _sum_window(self, name: str, targets: Targets, ends: np.ndarray, width: int) -> np.ndarray:
        sums = self._sums[name]
        stops = np.maximum(0, np.minimum(ends, targets.origins) + 1)
        return sums[targets.rows, stops] - sums[targets.rows, np.clip(ends + 1 - width, 0, stops)]

    def _average_window(self, name: str, targets: Targets, ends: np.ndarray, width: int) -> np.ndarray:
        """Return the mean of the term `name` over the `width` times up to `ends`, or NaN if they have no value."""
        counts = self._sum_window("count", targets, ends, width)
        return self._sum_window(name, targets, ends, width) / np.where(counts, counts, np.nan)

    def _encode_season(self, targets: Targets, ends: np.ndarray, season: int) -> dict[str, np.ndarray]:
        latest = targets.origins + targets.steps - season * -(-targets.steps // season)
        lags = np.array([self._get_values(targets, latest - season * index) for index in range(AVERAGED_SEASON_COUNT)])
        # Each lag is also moved by the change of level since its season.
        width = max(season, SHORT_WINDOW)
        level = self._average_window("value", targets, ends, width)
        earlier_levels = np.array(
            [self._average_window("value", targets, ends - season * index, width) for index in range(len(lags))]
        )
        recent = self._average_window("value", targets, ends, SHORT_WINDOW)
        recent_change = recent - self._average_window("value", targets, ends - season, SHORT_WINDOW)
        neighbors = np.array([self._get_values(targets, latest + shift) for shift in (-1, 1)])
        columns = {f"lag {index + 1}": lags[index] for index in range(SEASONAL_LAG_COUNT)}
        with warnings.catch_warnings(action="ignore"):  # for the mean of no value
            columns["mean"] = np.nanmean(lags, axis=0)
            columns["level-adjusted mean"] = level + np.nanmean(lags - earlier_levels, axis=0)
            columns["level-adjusted median"] = level + _compute_medians(lags - earlier_levels)
            columns["smoothed lag"] = np.nanmean([lags[0], *neighbors], axis=0)
        columns["earlier neighbour"], columns["later neighbour"] = neighbors
        columns["trend-adjusted lag"] = lags[0] + recent_change
        columns["trend"] = level + recent_change
        return {f"season {season} {name}": values for name, values in columns.items()}

    def encode(self, targets: Targets) -> LagFeatures:
        """Return the features of `targets`. Windows end at a series' last value, however long before the origin."""
        ends = np.where(targets.origins < 0, -1, self._last_observed[targets.rows, targets.origins.clip(min=0)])
        step_count = self.values.shape[1]
        level_width = self.seasons[0] * math.ceil(MIN_LEVEL_WINDOW / self.seasons[0])
        typical_level, typical_scale = self._typical_level
        levels = np.nan_to_num(self._average_window("value", targets, ends, level_width), nan=typical_level)
        scales = self._average_window("magnitude", targets, ends, level_width)
        scales += LONG_RUN_SCALE_WEIGHT * self._average_window("magnitude", targets, ends, step_count)
        scales = np.where(scales > 0, scales, typical_scale)

        amounts = {f"lag {lag + 1}": self._get_values(targets, ends - lag) for lag in range(RECENT_LAG_COUNT)}
        widths = {SHORT_WINDOW, MIN_LEVEL_WINDOW, 2 * level_width, 4 * level_width, *self.seasons} - {1, level_width}
        for width in sorted(widths):
            amounts[f"mean of {width}"] = self._average_window("value", targets, ends, width)
        amounts["mean"] = self._average_window("value", targets, ends, step_count)
        for season in self.seasons:
            if season > 1:
                amounts |= self._encode_season(targets, ends, season)
        amounts["level"] = levels
        seasonal_lag = amounts.get(f"season {self.seasons[0]} lag 1", amounts["lag 1"])
        seasonal_mean = amounts.get(f"season {self.seasons[0]} level-adjusted mean", levels)
        baselines = _coalesce((seasonal_lag + seasonal_mean) / 2, seasonal_mean, levels)
        naive_forecasts = _coalesce(seasonal_lag, amounts["lag 1"], levels)

        columns = {
            name: ((values - baselines) / scales).clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)
            for name, values in amounts.items()
        }
        columns["volatility"] = self._average_window("change", targets, ends, level_width) / scales
        columns["zeros"] = self._average_window("zero", targets, ends, 2 * level_width)
        columns["coverage"] = self._sum_window("count", targets, targets.origins, level_width) / level_width
        columns["staleness"] = np.where(ends < 0, np.nan, np.log1p(np.maximum(0, targets.origins - ends)))
        columns["magnitude"] = np.log(scales / typical_scale)
        columns["steps ahead"] = targets.steps.astype(float)
        return LagFeatures(baselines, scales, naive_forecasts, columns)


def _coalesce(*arrays: np.ndarray) -> np.ndarray:
    """Return, at each index, the first value of `arrays` that is not NaN."""
    return reduce(lambda first, second: np.where(np.isnan(first), second, first), arrays)


def _compute_medians(values: np.ndarray) -> np.ndarray:
    """Return the median of each column of `values` without its NaN. `np.nanmedian` is ten times as slow on these."""
    ordered = np.sort(values, axis=0)
    counts = (~np.isnan(values)).sum(axis=0)
    columns = np.arange(values.shape[1])
    return (ordered[np.maximum(0, counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
