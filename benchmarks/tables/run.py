"""STOPWELL_DATA=... AUTOGLUON_PYTHON=... python -m benchmarks.tables.run [PART | TABLE]...

A PART is suite, others, held-out, amazon, energy or million. A TABLE, such as `bank`, is one table of the first three.

Stopwell and AutoGluon get the same training and test files, and are scored by log loss or RMSE. Each runs alone, and
its time is the CPU time of the whole machine. AutoGluon runs on one thread, where that time is lowest. Without
AUTOGLUON_PYTHON, only Stopwell runs, and a held-out table is compared with AutoGluon's recorded result.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.harness import (
    PeakMemory,
    create_study,
    get_data_path,
    get_submitted_name,
    print_progress,
    print_table,
    read_metrics,
    run_in_new_process,
    time_command,
)
from benchmarks.time_limit import estimate_seconds
from stopwell.core.errors import format_unknown_choice
from stopwell.core.system_resources import get_thread_variables

SUITE_TABLES = ["bike-hours", "churn", "concrete", "credit", "diamonds", "grid", "satellite", "telescope"]
RECORDED_AUTOGLUON_RESULTS = {
    "bank": (0.2166, 73),
    "cells": (0.3577, 75),
    "deliveries": (1.886, 226),
    "hpc": (0.4406, 235),
    "parkinsons": (0.03302, 157),
    "spaceship": (0.4216, 143),
}
"""The test error and the CPU seconds of AutoGluon 1.6.3 with five folds, on one thread of an AMD EPYC with AVX2."""
HELD_OUT_TABLES = list(RECORDED_AUTOGLUON_RESULTS)
"""No default is tuned on these."""
REGRESSION_TABLES = {"bike-hours", "concrete", "deliveries", "diabetes", "diamonds", "houses", "parkinsons", "wine"}
PEER_FOLD_COUNT = 5
"""AutoGluon's, except on `SUITE_TABLES`, where it runs with its defaults."""
ENERGY_TARGETS = ["Heating Load", "Cooling Load"]
ENERGY_TRAIN_ROW_COUNT = 538
TRAIN_FRACTION = 0.7


def _load_adult() -> pd.DataFrame:
    table = pd.read_csv(get_data_path("tables/adult.data"), header=None, skipinitialspace=True).add_prefix("column")
    return table.rename(columns={"column14": "target"}).sample(5000, random_state=0)


def _load_houses() -> pd.DataFrame:
    table = pd.read_csv(get_data_path("images/houses/houses.csv"))
    table = table.assign(target=np.log(table["price"]), zipcode="z" + table["zipcode"].astype(str))
    return table.drop(columns=["id", "photo", "price"])


OTHER_TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "adult": _load_adult,
    "wine": lambda: pd.read_csv(get_data_path("tables/winequality-red.csv"), sep=";").rename(
        columns={"quality": "target"}
    ),
    "cancer": lambda: datasets.load_breast_cancer(as_frame=True).frame,
    "diabetes": lambda: datasets.load_diabetes(as_frame=True).frame,
    "houses": _load_houses,
}


class Measurement(NamedTuple):
    submitted_name: str
    error: float
    cpu_seconds: float
    wall_seconds: float
    estimated_seconds: float
    peer_error: float | None
    peer_cpu_seconds: float | None


def _write_splits(table: pd.DataFrame, train_row_count: int, directory: Path) -> tuple[Path, Path]:
    train_file = directory / "train.csv"
    test_file = directory / "test.csv"
    table[:train_row_count].to_csv(train_file, index=False)
    table[train_row_count:].to_csv(test_file, index=False)
    return train_file, test_file


def _prepare_files(name: str, directory: Path) -> tuple[Path, Path]:
    if name not in OTHER_TABLES:
        return get_data_path(f"suite/{name}-train.csv.gz"), get_data_path(f"suite/{name}-test.csv.gz")
    table = OTHER_TABLES[name]().drop_duplicates().sample(frac=1, random_state=0)
    return _write_splits(table, round(TRAIN_FRACTION * len(table)), directory)


def get_task_and_metric(name: str) -> tuple[str, str]:
    return ("regression", "rmse") if name in REGRESSION_TABLES else ("classification", "loss")


def measure_table(name: str) -> Measurement:
    task, metric = get_task_and_metric(name)
    with tempfile.TemporaryDirectory() as directory:
        train_file, test_file = _prepare_files(name, Path(directory))
        keys = {"train": str(train_file), "test": str(test_file), "target": "target", "task": task, "metric": metric}
        estimated_seconds = run_in_new_process(estimate_seconds, keys)
        with create_study(*(f"--{key}={value}" for key, value in keys.items())) as study:
            repro = time_command("dvc", "repro", cwd=study)
            submitted_name = get_submitted_name(study)
            error = read_metrics(study, submitted_name)["test"][metric]
        peer_error, peer_cpu_seconds = RECORDED_AUTOGLUON_RESULTS.get(name, (None, None))
        if python := os.environ.get("AUTOGLUON_PYTHON"):
            script = Path(__file__).with_name("autogluon_peer.py")
            arguments = [train_file, test_file, task, 0 if name in SUITE_TABLES else PEER_FOLD_COUNT]
            peer = time_command(python, script, *arguments, env=get_thread_variables(1))
            peer_error = float(peer.output.split()[-1])
            peer_cpu_seconds = peer.cpu_seconds
    return Measurement(
        submitted_name, error, repro.cpu_seconds, repro.seconds, estimated_seconds, peer_error, peer_cpu_seconds
    )


def compare_with_autogluon(names: list[str]) -> None:
    rows = []
    error_ratios = []
    time_ratios = []
    for name in names:
        result = measure_table(name)
        print_progress([name, *result])
        row = [name, result.submitted_name, f"{result.error:.4g}"]
        row += [f"{result.cpu_seconds:.0f}", f"{result.wall_seconds:.0f}", f"{result.estimated_seconds:.0f}"]
        if result.peer_error is not None and result.peer_cpu_seconds is not None:
            error_ratios.append(result.error / result.peer_error)
            time_ratios.append(result.cpu_seconds / result.peer_cpu_seconds)
            row += [f"{result.peer_error:.4g}", f"{result.peer_cpu_seconds:.0f}"]
            row += [f"{error_ratios[-1]:.3f}", f"{time_ratios[-1]:.2f}"]
        rows.append(row)
    headers = ["Table", "Submitted", "Error", "CPU s", "Wall s", "Estimate, s"]
    if error_ratios:
        headers += ["AutoGluon", "CPU s", "Error ratio", "Time ratio"]
        means = [f"{geometric_mean(ratios):.3f}" for ratios in (error_ratios, time_ratios)]
        rows.append(["Geometric mean", "", "", "", "", "", "", "", *means])
    print_table(rows, *headers)


def measure_amazon() -> None:
    """Print the test AUC on a table of nine categories that are written as integers."""
    train_file, test_file = (get_data_path(f"suite/amazon-{split}.csv.gz") for split in ("train", "test"))
    with create_study("--train", train_file, "--test", test_file, "--target", "target", "--metric", "auc") as study:
        repro = time_command("dvc", "repro", cwd=study)
        submitted_name = get_submitted_name(study)
        auc = read_metrics(study, submitted_name)["test"]["auc"]
    row = [submitted_name, f"{auc:.4f}", f"{repro.cpu_seconds:.0f}", f"{repro.seconds:.0f}"]
    print_table([row], "Submitted", "AUC", "CPU s", "Wall s")


def compare_multi_target() -> None:
    """Predict both energy targets in one study, and each in a separate study, on the same rows."""
    table = pd.read_csv(get_data_path("tables/energy.csv")).sample(frac=1, random_state=0)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        train_file, test_file = _write_splits(table, ENERGY_TRAIN_ROW_COUNT, Path(directory))
        for targets in (ENERGY_TARGETS, ENERGY_TARGETS[:1], ENERGY_TARGETS[1:]):
            options = ["--train", train_file, "--test", test_file, "--metric", "rmse"]
            for name in ENERGY_TARGETS:
                options += ["--target" if name in targets else "--ignore", name]
            with create_study(*options) as study:
                time_command("dvc", "repro", cwd=study)
                submission = pd.read_csv(study / "submission.csv")
            errors = {}
            for name in targets:
                residuals = submission[name] - table[name][ENERGY_TRAIN_ROW_COUNT:].to_numpy()
                errors[name] = f"{np.sqrt(np.mean(residuals**2)):.3f}"
            rows.append([" and ".join(targets), *(errors.get(name, "") for name in ENERGY_TARGETS)])
    print_table(rows, "Study", *ENERGY_TARGETS)


def _write_million_rows(file: Path) -> None:
    inputs, labels = datasets.make_classification(1_000_000, 50, n_informative=20, flip_y=0.1, random_state=0)
    pd.DataFrame(inputs.round(4)).add_prefix("x").assign(target=labels).to_parquet(file)


def measure_million_rows() -> None:
    """Print the time of a study, and the memory of all its processes beyond what the machine used before."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "table.parquet")
        _write_million_rows(file)
        with PeakMemory() as memory, create_study("--train", file) as study:
            seconds = time_command("dvc", "repro", cwd=study).seconds
            print((study / "report.md").read_text())
    print_table([[f"{seconds:.0f}", f"{memory.gigabytes:.2f}"]], "`dvc repro`, s", "Peak GB")


PARTS: dict[str, Callable[[], None]] = {
    "suite": partial(compare_with_autogluon, SUITE_TABLES),
    "others": partial(compare_with_autogluon, list(OTHER_TABLES)),
    "held-out": partial(compare_with_autogluon, HELD_OUT_TABLES),
    "amazon": measure_amazon,
    "energy": compare_multi_target,
    "million": measure_million_rows,
}


def run_benchmarks(names: list[str]) -> None:
    """Run the parts among `names`, and then compare the tables among them in one report."""
    table_names = [*SUITE_TABLES, *OTHER_TABLES, *HELD_OUT_TABLES]
    for name in names:
        if name not in PARTS and name not in table_names:
            sys.exit(format_unknown_choice("part or table", name, [*PARTS, *table_names]))
    for name in names:
        if name in PARTS:
            PARTS[name]()
    if chosen_tables := [name for name in names if name in table_names]:
        compare_with_autogluon(chosen_tables)


if __name__ == "__main__":
    run_benchmarks(sys.argv[1:] or list(PARTS))
