"""STOPWELL_DATA=... python -m benchmarks.forecasts [PANEL | scaling]...

Each panel goes from `stopwell init` through `dvc repro` with no edit. The defaults were chosen on backtests within the
training files. `scaling` times a generated panel, and one with ten times its series.
"""

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from benchmarks.harness import (
    PeakMemory,
    create_study,
    get_submitted_name,
    parse_init_options,
    print_progress,
    print_table,
    read_metrics,
    time_command,
)

OPTIONS = {
    "tourism": "--target Trips",
    "walmart": "--sample forecasting/walmart-sample.csv.gz --join forecasting/walmart-stores.csv "
    "--join forecasting/walmart-features.csv",
    "m4-hourly": "--target value",
}
RECORDED_PEER_ERRORS = {"tourism": 16.92, "walmart": 1534, "m4-hourly": 411}
"""The test MAE of the mean of Chronos-2 and one direct LightGBM on scaled lags."""
SERIES_COUNTS = (100, 1000)
DAY_COUNT = 200


def measure_panels(names: list[str]) -> None:
    rows = []
    ratios = []
    for name in names:
        files = f"--train forecasting/{name}-train.csv.gz --test forecasting/{name}-test.csv.gz"
        with create_study(*parse_init_options(f"{files} {OPTIONS[name]}")) as study:
            seconds = time_command("dvc", "repro", cwd=study).seconds
            print((study / "report.md").read_text())
            error, naive_error = (
                read_metrics(study, experiment)["test"]["mae"]
                for experiment in (get_submitted_name(study), "seasonal-naive")
            )
        ratios.append(error / RECORDED_PEER_ERRORS[name])
        rows.append([name, f"{error:.4g}", f"{naive_error:.4g}", f"{ratios[-1]:.3f}", f"{seconds:.0f}"])
        print_progress(rows[-1])
    rows.append(["Geometric mean", "", "", f"{geometric_mean(ratios):.3f}", ""])
    print_table(rows, "Panel", "Test MAE", "Seasonal naive", "Against the peer", "`dvc repro`, s")


def _write_panel(file: Path, series_count: int) -> None:
    random = np.random.default_rng(0)
    weekdays = random.uniform(0.5, 1.5, (series_count, 7))[:, np.arange(DAY_COUNT) % 7]
    levels = random.lognormal(4, 1, (series_count, 1)) * np.exp(random.normal(0, 0.02, weekdays.shape).cumsum(axis=1))
    index = pd.MultiIndex.from_product(
        [[f"s{number}" for number in range(series_count)], pd.date_range("2024-01-01", periods=DAY_COUNT)],
        names=["item", "date"],
    )
    pd.DataFrame({"target": random.poisson(levels * weekdays).ravel()}, index).to_csv(file)


def measure_scaling() -> None:
    rows = []
    for series_count in SERIES_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "panel.csv")
            _write_panel(file, series_count)
            with create_study("--train", file, "--horizon", 14) as study, PeakMemory() as memory:
                seconds = time_command("dvc", "repro", cwd=study).seconds
        rows.append([f"{series_count:,}", f"{seconds:.0f}", f"{memory.gigabytes:.2f}"])
    print_table(rows, "Series", "`dvc repro`, s", "Peak GB")


if __name__ == "__main__":
    parts = sys.argv[1:] or [*OPTIONS, "scaling"]
    if panel_names := [name for name in parts if name != "scaling"]:
        measure_panels(panel_names)
    if "scaling" in parts:
        measure_scaling()
