"""STOPWELL_DATA=... python -m benchmarks.time_limit [DATASET ...] [--limits SECONDS ...] [--fit] [--no-estimate]

For each dataset, it measures the wall time of a new study under each limit, and sets the estimate of `stopwell init`
beside the wall time without a limit. Run it on an idle machine.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.harness import (
    get_data_path,
    get_submitted_name,
    print_progress,
    print_table,
    run_in_new_process,
    time_command,
)
from stopwell.metrics.formatting import format_metric
from stopwell.study.revisions import Revision

type DatasetKeys = dict[str, str]

CALIBRATION_TABLES = ["amazon", "bike-hours", "california", "churn", "concrete", "credit", "diamonds", "grid"]
CALIBRATION_TABLES += ["satellite", "telescope"]
"""The constants of `stopwell.study.costs` were fitted on these, among others."""
HELD_OUT_TABLES = ["bank", "cells", "deliveries", "hpc", "parkinsons", "spaceship"]
FILE_KEYS = ("train", "test")
DATASETS: dict[str, DatasetKeys] = {
    name: {"train": f"suite/{name}-train.csv.gz", "test": f"suite/{name}-test.csv.gz", "target": "target"}
    for name in HELD_OUT_TABLES + CALIBRATION_TABLES
} | {
    "banking77": {"train": "text/banking77-train.csv", "test": "text/banking77-test.csv", "target": "category"},
    "ants-bees": {"train": "images/ants-bees/train", "test": "images/ants-bees/val"},
}
DEFAULT_DATASETS = ["bank", "deliveries", "spaceship"]
DEFAULT_LIMITS = [30.0, 60.0]


def resolve_dataset_keys(name: str) -> DatasetKeys:
    return {key: str(get_data_path(value)) if key in FILE_KEYS else value for key, value in DATASETS[name].items()}


def estimate_seconds(keys: DatasetKeys) -> float:
    """Return the estimate that `stopwell init` prints, before it is rounded."""
    from stopwell.scaffold.params_generator import infer_params

    return infer_params(keys).estimated_seconds


def time_fit(keys: DatasetKeys, time_limit: float | None, study: Path) -> float:
    """Return the wall time of `stopwell.fit`. Its first use imports most of what it needs."""
    import stopwell

    start_time = time.perf_counter()
    stopwell.fit(**keys, time_limit=time_limit, directory=study, verbose=False)
    return time.perf_counter() - start_time


def time_repro(keys: DatasetKeys, time_limit: float | None, study: Path) -> float:
    """Return the wall time of `dvc repro`, after `stopwell init`."""
    options = [f"--{key}={value}" for key, value in keys.items()]
    if time_limit:
        options.append(f"--time-limit={time_limit}")
    time_command("stopwell", "init", study, *options)
    return time_command("dvc", "repro", cwd=study).seconds


def describe_outcome(study: Path) -> list[str]:
    """Return the submitted model with its test score, and the state of each experiment."""
    revision = Revision.from_directory(study)
    submitted = revision.results[get_submitted_name(study)]
    scores = submitted.metrics.get_submitted_metrics("test")
    score = format_metric(submitted.metric, scores.get(submitted.metric))
    states = [f"{name} (skipped)" for name in revision.skipped_names]
    for name, result in revision.results.items():
        states.append(f"{name} (cut short)" if result.metrics.is_cut_short else name)
    return [f"{submitted.name}: {submitted.metric} {score}, loss {scores.get('loss')}", ", ".join(states)]


def measure_study(name: str, time_limit: float | None, uses_fit: bool) -> list[str]:
    """Return a row that compares the wall time with `time_limit` or, if that is None, with the estimate."""
    keys = resolve_dataset_keys(name)
    expected_seconds = time_limit or run_in_new_process(estimate_seconds, keys)
    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory, "study")
        if uses_fit and time_limit:
            seconds = run_in_new_process(time_fit, keys, time_limit, study)
        else:
            seconds = time_repro(keys, time_limit, study)
        outcome = describe_outcome(study)
    row = [name, f"{expected_seconds:.0f}", f"{seconds:.1f}", f"{seconds / expected_seconds:.2f}", *outcome]
    print_progress(row)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, metavar="DATASET", help=", ".join(DATASETS))
    parser.add_argument("--limits", nargs="*", type=float, default=DEFAULT_LIMITS, metavar="SECONDS")
    parser.add_argument("--fit", action="store_true", help="time `stopwell.fit` under the limits, not `dvc repro`")
    parser.add_argument("--no-estimate", action="store_true", help="leave out the runs without a limit")
    arguments = parser.parse_args()
    names = arguments.datasets or DEFAULT_DATASETS
    limit_rows = [measure_study(name, limit, arguments.fit) for name in names for limit in arguments.limits]
    estimate_rows = [] if arguments.no_estimate else [measure_study(name, None, False) for name in names]
    for rows, expectation in ((limit_rows, "Limit, s"), (estimate_rows, "Estimate, s")):
        if rows:
            print_table(rows, "Data", expectation, "Wall time, s", "Ratio", "Submitted, on test", "Results")


if __name__ == "__main__":
    main()
