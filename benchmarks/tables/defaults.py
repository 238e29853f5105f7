"""STOPWELL_DATA=... python -m benchmarks.tables.defaults FIRST SECOND

Compare two experiments, each given as YAML, by their validation loss on small tables. No test file is read.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.harness import Params, get_data_path, print_table
from stopwell.records.run import Record
from stopwell.records.study_paths import StudyPaths
from stopwell.stages import check, fetch, split, train

REPEAT_COUNT = 3
VALID_FRACTION = 0.3
TABLES = {
    "titanic": ("kaggle/titanic/train.csv", "Survived", 891),
    "house-prices": ("kaggle/house-prices/train.csv", "SalePrice", 1460),
    "wine": ("tables/winequality-red.csv", "quality", 1599),
    "concrete": ("suite/concrete-train.csv.gz", "target", 721),
    "churn": ("suite/churn-train.csv.gz", "target", 2000),
    "credit": ("suite/credit-train.csv.gz", "target", 1500),
    "telescope": ("suite/telescope-train.csv.gz", "target", 800),
    "satellite": ("suite/satellite-train.csv.gz", "target", 1500),
    "diamonds": ("suite/diamonds-train.csv.gz", "target", 800),
    "grid": ("suite/grid-train.csv.gz", "target", 1500),
    "bike-hours": ("suite/bike-hours-train.csv.gz", "target", 2000),
}
"""The file, the target column and the number of rows to draw."""


def measure_losses(table: pd.DataFrame, target: str, experiments: list[Params], seed: int) -> list[float]:
    """Return the validation loss of each of `experiments` on the split and the seed that `seed` gives."""
    named = {f"e{index}": {"dataset": "d", "seed": seed, **settings} for index, settings in enumerate(experiments)}
    dataset = {"train": "raw/train.csv", "target": target, "valid": VALID_FRACTION, "test": 0.05, "seed": seed}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        paths = StudyPaths(Path(directory))
        paths.raw_directory.mkdir()
        table.to_csv(paths.raw_directory / "train.csv", index=False)
        paths.params_file.write_text(json.dumps({"datasets": {"d": dataset}, "experiments": named}))
        check.run(paths)
        fetch.run("d", paths)
        split.run("d", paths)
        for name in named:
            train.run(name, paths)
        return [Record.load(paths.get_model_directory(name)).outcomes[0].best_value for name in named]


def compare_experiments(experiments: list[Params]) -> None:
    lines = []
    log_ratios = []
    for name, (file, target, row_count) in TABLES.items():
        table = pd.read_csv(get_data_path(file), sep=";" if name == "wine" else ",")
        samples = (table.sample(row_count, random_state=seed) for seed in range(REPEAT_COUNT))
        losses = np.array([measure_losses(sample, target, experiments, seed) for seed, sample in enumerate(samples)])
        log_ratios.append(np.log(losses[:, 1] / losses[:, 0]).mean())
        lines.append(
            [name, row_count, *(f"{loss:.4f}" for loss in losses.mean(axis=0)), f"{np.exp(log_ratios[-1]):.3f}"]
        )
    print_table(lines, "Table", "Rows", "First", "Second", "Second / first")
    standard_error = np.std(log_ratios, ddof=1) / len(log_ratios) ** 0.5
    print(f"Geometric mean of the ratios: {np.exp(np.mean(log_ratios)):.3f} ± {standard_error:.3f}")


if __name__ == "__main__":
    os.environ["STOPWELL_TRACKING"] = "off"
    compare_experiments([yaml.safe_load(argument) for argument in sys.argv[1:3]])
