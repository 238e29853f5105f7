"""Generated panels of weekly series."""

import numpy as np
import pandas as pd

HORIZON = 7
DAY_COUNT = 70
KEY = ["Shop", "Item", "Date"]


def make_panel(day_count=DAY_COUNT + HORIZON, seed=0):
    """Return the daily `Sales` of 12 series with a weekly season and very different levels. `Promo` raises them."""
    random = np.random.default_rng(seed)
    dates = pd.date_range("2024-01-13", periods=day_count)
    table = pd.MultiIndex.from_product([[1, 2, 3], ["tea", "jam", "rye", "oil"], dates], names=KEY).to_frame(
        index=False
    )
    weekdays = random.uniform(0.5, 1.5, (12, 7))[:, np.arange(day_count) % 7]
    means = (np.geomspace(10, 1000, 12)[:, None] * weekdays).ravel()
    table["Promo"] = np.random.default_rng(seed + 1).random(len(table)) < 0.2
    table["Sales"] = (means * (1 + 0.5 * table["Promo"]) * random.normal(1, 0.05, len(table))).round(2)
    return table


def split_panel(table, horizon=HORIZON):
    is_test = table["Date"] > table["Date"].drop_duplicates().nlargest(horizon + 1).min()
    return table[~is_test], table[is_test]
