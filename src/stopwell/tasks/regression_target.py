"""One numeric target: how its column is read, which metric suits it, and the scale on which it is learned."""

import math
from dataclasses import dataclass

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.core.outliers import get_inlier_range
from stopwell.core.text import format_number
from stopwell.tasks.interfaces.labels import TargetColumn

OUTLIER_GAP_RATIO = 10


@dataclass(frozen=True)
class RegressionTarget:
    name: str
    centre: float
    spread: float
    is_logarithmic: bool
    """Whether it is learned as `log(1 + value)`, so that the squared loss optimizes the RMSLE."""
    is_non_negative: bool

    def apply_logarithm(self, values: np.ndarray) -> np.ndarray:
        return np.log1p(np.maximum(values, 0)) if self.is_logarithmic else values

    def fit_scale(self, values: np.ndarray) -> list[float]:
        """Return the `centre` and `spread` that standardize `values`."""
        values = self.apply_logarithm(values)
        return [float(values.mean()), float(values.std()) or 1.0]

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return `values` on the scale on which they are learned and averaged."""
        return (self.apply_logarithm(values) - self.centre) / self.spread

    def inverse_transform(self, outputs: np.ndarray) -> np.ndarray:
        """Return a backend's `outputs` in the target's units and range."""
        values = outputs.astype(np.float64) * self.spread + self.centre
        if self.is_logarithmic:
            with np.errstate(over="ignore"):
                return np.maximum(np.expm1(values), 0)
        if self.is_non_negative:
            return np.where(np.isfinite(values), np.maximum(values, 0), values)  # -inf must still show a divergence
        return values


def read_numbers(column: TargetColumn) -> np.ndarray:
    """Return the values of `column`, with NaN for a missing label. Raise for an outlier that `label_map` omits."""
    values = column.parse_numbers()
    low, high = _get_plausible_range(values.dropna().to_numpy())
    is_outlier = values.notna() & ~values.between(low, high) & ~column.cells.isin(column.mapped_labels)
    if is_outlier.any():
        line = is_outlier.idxmax()
        raise StopwellError(
            f"line {line}: {column.name} is {column.cells[line]}, but the others lie between {format_number(low)} and "
            f"{format_number(high)}. Correct it, or list it under the setting `missing` to leave its row out. "
            "If it is correct, map it to itself with `label_map`."
        )
    return values.to_numpy()


def _get_plausible_range(values: np.ndarray) -> tuple[float, float]:
    distinct_values = np.unique(values)
    if len(distinct_values) < 3:
        return -math.inf, math.inf
    low, high = get_inlier_range(distinct_values, OUTLIER_GAP_RATIO)
    lower_quartile, upper_quartile = np.quantile(values[(values >= low) & (values <= high)], [0.25, 0.75])
    if len(distinct_values) >= 20 and high - low < 15 * (upper_quartile - lower_quartile):
        return low, high
    # Among few values, or in a long tail such as that of insurance claims, a valid value can be far from the rest.
    return get_inlier_range(distinct_values, OUTLIER_GAP_RATIO**3)


def has_long_positive_tail(values: np.ndarray) -> bool:
    """Return whether `values` are positive and skewed, and their logarithms less than half as skewed."""
    return bool(values.min() > 0 and _compute_skewness(values) > max(1, 2 * abs(_compute_skewness(np.log1p(values)))))


def _compute_skewness(values: np.ndarray) -> float:
    return float(np.mean(((values - values.mean()) / values.std()) ** 3))
