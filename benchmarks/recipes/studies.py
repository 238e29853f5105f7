"""STOPWELL_DATA=... python -m benchmarks.recipes.studies [ROW...]

Test accuracy, time and memory of the full-size studies, each seed as a whole `dvc repro` in a new study, and of the
baselines that they are compared with.
"""

import argparse
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.harness import (
    Params,
    create_study,
    format_median_range,
    get_peak_megabytes,
    print_table,
    read_metrics,
    run_in_new_process,
    time_command,
)
from benchmarks.recipes import plain
from stopwell.data.settings import Dataset
from stopwell.data.sources import SOURCES
from stopwell.data.splitting.holdout import split_dataset


class Baseline(NamedTuple):
    train_model: Callable[..., float]
    dataset: Dataset
    run_epochs: int
    recipe_epochs: int
    """The time of the epochs beyond `run_epochs` is extrapolated."""
    repeat_count: int = 1
    precision: str = "fp32"


@dataclass(frozen=True)
class Measurement:
    accuracy: float
    epochs: float
    precision: str
    training_seconds: float
    megabytes: float
    repro_seconds: float | None = None


CNN: Params = {"framework": "torch", "model": "cnn"}
STUDIES: dict[str, tuple[str, Params]] = {
    "cnn": ("mnist", CNN),
    "cnn-effort": ("mnist", CNN | {"stopping": {"effort": 3, "max_epochs": 30}}),
    "rnn": ("mnist", {"framework": "torch", "model": "rnn"}),
    "mlp": ("mnist", {"framework": "tensorflow", "model": "mlp"}),
    "newsgroups": ("newsgroups", {"framework": "torch", "model": "mlp"}),
    "fashion": ("fashion-mnist", CNN),
}
BASELINES = {
    "plain-cnn": Baseline(plain.train_cnn, Dataset(source="mnist", rows=42_000, seed=3141), 3, 50),
    "plain-rnn": Baseline(plain.train_rnn, Dataset(source="mnist", rows=42_000, valid=0.2, seed=42), 8, 8),
    "plain-mlp": Baseline(plain.train_digits_mlp, Dataset(source="mnist"), 4, 4),
    "linear-svc": Baseline(plain.train_linear_svc, Dataset(source="newsgroups"), 1, 1, 3, "fp64"),
}


def measure_study(name: str, seed: int) -> Measurement:
    source, experiment = STUDIES[name]
    params = {"datasets": {"d": {"source": source}}, "experiments": {"e": {"dataset": "d", "seed": seed, **experiment}}}
    with create_study(params=params) as study:
        repro = time_command("dvc", "repro", cwd=study)
        metrics = read_metrics(study, "e")
        with closing(sqlite3.connect(study / "mlflow.db")) as connection:
            query = "select sum(value) from latest_metrics where key in ('feature_seconds', 'train_seconds')"
            (training_seconds,) = connection.execute(query).fetchone()
            (precision,) = connection.execute("select value from tags where key = 'precision'").fetchone()
    print("Validation:", metrics["valid"])
    accuracy = metrics["test"]["accuracy"]
    return Measurement(accuracy, metrics["stopped_epoch"], precision, training_seconds, repro.megabytes, repro.seconds)


def measure_baseline(name: str) -> Measurement:
    """Run a baseline that validates on the test rows, and never stops early. Its imports are not timed."""
    baseline = BASELINES[name]
    assert baseline.dataset.source
    splits = split_dataset(SOURCES[baseline.dataset.source](), baseline.dataset)
    times: list[float] = []
    accuracy = baseline.train_model(
        splits["train"], splits["test"], baseline.run_epochs, lambda: times.append(time.perf_counter())
    )
    epoch_seconds = np.diff(times)[-2:].mean()
    seconds = times[-1] - times[0] + (baseline.recipe_epochs - baseline.run_epochs) * epoch_seconds
    return Measurement(accuracy, baseline.run_epochs, baseline.precision, seconds, get_peak_megabytes())


def summarize_runs(name: str, runs: list[Measurement]) -> list[str]:
    accuracies = [run.accuracy for run in runs]
    accuracy_list = ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies)
    repro_seconds = [run.repro_seconds for run in runs if run.repro_seconds is not None]
    return [
        name,
        f"{np.mean(accuracies):.2%} ({accuracy_list})",
        format_median_range([run.epochs for run in runs]),
        format_median_range([run.training_seconds for run in runs]),
        format_median_range(repro_seconds) if repro_seconds else "",
        f"{max(run.megabytes for run in runs):,.0f}",
        runs[0].precision,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of: {', '.join([*STUDIES, *BASELINES])}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    rows = []
    for name in options.rows or [*STUDIES, *BASELINES]:
        is_study = name in STUDIES
        seeds = options.seeds if is_study else range(BASELINES[name].repeat_count)
        runs = []
        for seed in seeds:
            runs.append(measure_study(name, seed) if is_study else run_in_new_process(measure_baseline, name))
            print(name, seed, runs[-1], flush=True)
        rows.append(summarize_runs(name, runs))
    print_table(rows, "Row", "Test accuracy", "Epochs", "Training, s", "`dvc repro`, s", "Peak MB", "Precision")


if __name__ == "__main__":
    main()
