"""The scale of each series under MASE (Hyndman and Koehler, 2006): the mean error of the seasonal naive forecast."""

from dataclasses import replace

import numpy as np

from stopwell.data.forecasting.history import History
from stopwell.data.forecasting.panel import Panel
from stopwell.data.rows import Rows


def compute_row_scales(train: Rows, rows: Rows, is_backtest: bool) -> np.ndarray:
    """Return the scale of each of `rows`, from all the rows `train` or, for a backtest, those before its windows."""
    panel = Panel.from_schema(train.schema)
    assert panel is not None and train.times is not None
    if is_backtest:
        train = train.take(np.flatnonzero(panel.assign_windows(train.times) < 0))
    history = History.from_observations(*panel.locate_rows(train.inputs), train.labels)
    return history.compute_naive_errors(panel.seasons[0])[history.find_rows(panel.hash_series(rows.inputs))]


def weight_by_naive_errors(parts: dict[str, Rows]) -> dict[str, Rows]:
    """Return the `train` and `test` rows in `parts`, each weighted by one over its scale."""
    return {
        name: replace(rows, weights=1 / compute_row_scales(parts["train"], rows, is_backtest=name == "train"))
        for name, rows in parts.items()
    }
