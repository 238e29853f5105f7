"""The past values of every series, as a matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stopwell.data.forecasting.panel import check_panel_size


@dataclass(frozen=True)
class History:
    series: np.ndarray
    """The sorted hashes of the series."""
    first_index: int
    """The time index of the first column of `values`."""
    values: np.ndarray
    """A row for each of `series` and a last one for any other series, with NaN where no value is known."""

    @classmethod
    def from_observations(cls, series: np.ndarray, indices: np.ndarray, labels: np.ndarray) -> Self:
        """Of two observations of one series and time, the later one holds."""
        is_known = ~np.isnan(labels)
        distinct_series, rows = np.unique(series[is_known], return_inverse=True)
        columns = indices[is_known] - indices[is_known].min()
        check_panel_size(len(distinct_series), int(columns.max()) + 1)
        values = np.full((len(distinct_series) + 1, columns.max() + 1), np.nan)
        values[rows, columns] = labels[is_known]
        return cls(distinct_series, int(indices[is_known].min()), values)

    @property
    def end_index(self) -> int:
        return self.first_index + self.values.shape[1] - 1

    def extend(self, series: np.ndarray, indices: np.ndarray, labels: np.ndarray) -> Self:
        """Return this history with further observations, which replace any at the same series and time."""
        rows, columns = np.nonzero(~np.isnan(self.values))
        return self.from_observations(
            np.concatenate([self.series[rows], series]),
            np.concatenate([self.first_index + columns, indices]),
            np.concatenate([self.values[rows, columns], labels]),
        )

    def find_rows(self, series: np.ndarray) -> np.ndarray:
        """Return the row of `values` for each of the hashes `series`."""
        rows = np.searchsorted(self.series, series).clip(max=len(self.series) - 1)
        return np.where(self.series[rows] == series, rows, len(self.series))

    def compute_naive_errors(self, season: int) -> np.ndarray:
        """Return the scale of MASE for each row of `values`: its mean absolute change over `season` steps.

        A series that is too short or constant gets the median of the others.
        """
        changes = np.abs(self.values[:, season:] - self.values[:, :-season])
        errors = np.nansum(changes, axis=1) / np.maximum(1, (~np.isnan(changes)).sum(axis=1))
        return np.where(errors > 0, errors, np.median(errors[errors > 0]) if errors.any() else 1)
