"""STOPWELL_DATA=... python -m benchmarks.recipes.throughput [RECIPE...]

Training rows per second of each recipe's plain script and of its experiment in studies/tutorials: the same
network, batch size, optimiser, split and framework, validated after every epoch. Each run has a process and
the machine to itself. The first epoch, which includes tracing, is not counted.
"""

import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import format_median_range, get_peak_megabytes, print_table, run_in_new_process
from benchmarks.recipes import plain
from stopwell.data.rows import Rows
from stopwell.data.sources import SOURCES
from stopwell.data.splitting.holdout import split_dataset
from stopwell.stopping.settings import Stopping
from stopwell.study.params import load_study
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment

PARAMS_FILE = Path(__file__).parents[2] / "studies/tutorials/params.yaml"
EPOCH_COUNT = 6
# The plain script, and the number of rows to use: fewer where an epoch is slow.
RECIPES = {
    "rnn": (plain.train_rnn, 14_000),
    "cnn": (plain.train_cnn, 2_844),
    "mlp-to-85": (plain.train_digits_mlp, None),
    "news-3": (plain.train_newsgroups_mlp, None),
}


class Measurement(NamedTuple):
    rows_per_second: np.ndarray
    """Of each epoch after the first."""
    accuracy: float
    precision: str
    megabytes: float


def _train_with_stopwell(
    experiment: Experiment, train: Rows, valid: Rows, record_time: plain.RecordTime
) -> tuple[float, str]:
    """Return the last validation accuracy, and the precision."""
    experiment = experiment.model_copy(update={"stopping": Stopping(policy="classic", max_epochs=EPOCH_COUNT)})
    data, _ = TrainingData([train, valid]).prepare_subset(experiment.feature_config, "train")
    loop = make_loop(experiment, data)
    record_time()
    for _ in filter(None, loop.run()):
        record_time()
    return loop.curve[-1]["valid_accuracy"], loop.backend.precision


def measure_recipe(name: str, uses_stopwell: bool) -> Measurement:
    train_plain, row_count = RECIPES[name]
    study = load_study(PARAMS_FILE)
    experiment = study.experiments[name]
    dataset = study.datasets[experiment.dataset].model_copy(update={"rows": row_count})
    assert dataset.source
    splits = split_dataset(SOURCES[dataset.source](), dataset)
    times = []

    def record_time() -> None:
        times.append(time.perf_counter())

    if uses_stopwell:
        accuracy, precision = _train_with_stopwell(experiment, splits["train"], splits["valid"], record_time)
    else:
        accuracy = train_plain(splits["train"], splits["valid"], EPOCH_COUNT, record_time)
        precision = "fp32"
    return Measurement(len(splits["train"]) / np.diff(times[1:]), accuracy, precision, get_peak_megabytes())


def main() -> None:
    rows = []
    ratios = []
    for name in sys.argv[1:] or RECIPES:
        baseline = run_in_new_process(measure_recipe, name, False)
        stopwell = run_in_new_process(measure_recipe, name, True)
        ratios.append(np.median(stopwell.rows_per_second) / np.median(baseline.rows_per_second))
        rows.append(
            [
                f"`{name}`",
                format_median_range(baseline.rows_per_second, ",.0f"),
                format_median_range(stopwell.rows_per_second, ",.0f"),
                f"{ratios[-1]:.2f}×",
                f"{baseline.accuracy:.1%} / {stopwell.accuracy:.1%}",
                f"{baseline.megabytes:.0f} / {stopwell.megabytes:.0f}",
                f"{baseline.precision} / {stopwell.precision}",
            ]
        )
    print_table(rows, "Recipe", "Plain, rows/s", "Stopwell, rows/s", "Ratio", "Valid accuracy", "Peak MB", "Precision")
    print(f"Geometric mean: {np.exp(np.log(ratios).mean()):.2f}×")


if __name__ == "__main__":
    main()
