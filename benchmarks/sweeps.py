"""STOPWELL_DATA=... python -m benchmarks.sweeps [TASK...]

A sweep of 40 trials with pruning, the same without, and the first one's trials through DVC's queue. Each run has a
new study with its data split, MLflow on, and a worker of one thread for each core.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Params, create_study, parse_init_options, print_progress, print_table, time_command
from benchmarks.user_data.run import CASES, format_paired_difference
from stopwell.core.files import read_arrays
from stopwell.core.system_resources import get_thread_variables
from stopwell.data.rows import Rows
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.metrics.formatting import format_metric
from stopwell.records.study_paths import StudyPaths
from stopwell.records.trials import PRUNED, Trial, read_trials
from stopwell.study.raw_params import read_params

COMMON_SPACE = {
    "training.learning_rate": {"low": 0.0005, "high": 0.03, "log": True},
    "training.weight_decay": {"low": 0.001, "high": 1, "log": True},
    "network.dropout": {"low": 0, "high": 0.7},
}
# The options of `stopwell init` or a named dataset, and the search space of an MLP.
TASKS: dict[str, tuple[str | Params, Params]] = {
    "adult": (
        CASES["adult"].init_options,
        COMMON_SPACE | {"network.hidden": [[128], [128, 128], [256, 256]], "training.batch_size": [64, 128, 256]},
    ),
    "newsgroups": (
        {"source": "newsgroups"},
        COMMON_SPACE | {"network.hidden": [[32], [64], [128]], "training.label_smoothing": {"low": 0, "high": 0.2}},
    ),
}
GIT_IDENTITY = {f"GIT_{role}_{key}": "benchmark" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}


class SweepResult(NamedTuple):
    seconds: float
    trials: list[Trial]
    splits: dict[str, Rows]
    jackknives: dict[str, np.ndarray]
    """By split, of the best trial as `dvc repro` then trains it."""


@contextmanager
def create_split_study(task: str) -> Iterator[Path]:
    source, space = TASKS[task]
    init_options = parse_init_options(source) if isinstance(source, str) else []
    with create_study(*init_options) as study:
        dataset = read_params(study / "params.yaml")["datasets"]["study"] if init_options else source
        experiments = {"e": {"dataset": "d", "framework": "torch", "model": "mlp"}}
        params = {"datasets": {"d": dataset}, "experiments": experiments, "sweeps": {"e": {"space": space}}}
        (study / "params.yaml").write_text(json.dumps(params))
        time_command("dvc", "repro", "split@d", cwd=study)
        yield study


def run_sweep(task: str, pruning_option: str) -> SweepResult:
    with create_split_study(task) as study:
        seconds = time_command("stopwell", "sweep", "e", "--write", pruning_option, cwd=study).seconds
        time_command("dvc", "repro", "evaluate@e", cwd=study, env=get_thread_variables(1))
        paths = StudyPaths(study)
        arrays, _ = read_arrays(paths.get_predictions_file("e"))
        splits = {name: Rows.load(paths.get_split_file("d", name)) for name in ("valid", "test")}
        jackknives = {}
        for name, rows in splits.items():
            scorer = ValidationPredictions.from_rows(rows.task, [], rows)
            jackknives[name] = scorer.compute_jackknife((arrays[name], arrays[f"{name}_decided"]))
        return SweepResult(seconds, read_trials(next(study.glob(".stopwell/sweeps/*"))), splits, jackknives)


def time_dvc_queue(task: str, trials: list[Trial]) -> tuple[float, float]:
    """Return the seconds to queue `trials`, and the seconds to run them as far as their metrics."""
    with create_split_study(task) as study:
        time_command("git", "add", "-A", cwd=study)
        time_command("git", "commit", "-m", "Add the study", cwd=study, env=GIT_IDENTITY)
        queueing_seconds = 0.0
        for trial in trials:
            overrides = [f"-S+experiments.e.{key}={json.dumps(value)}" for key, value in trial.values.items()]
            command = ["dvc", "exp", "run", "--queue", *overrides, "evaluate@e"]
            queueing_seconds += time_command(*command, cwd=study, env=GIT_IDENTITY).seconds
        variables = GIT_IDENTITY | get_thread_variables(1)
        result = time_command("dvc", "exp", "run", "--run-all", "--jobs", os.cpu_count(), cwd=study, env=variables)
        status = time_command("dvc", "queue", "status", cwd=study).output
        assert status.count("Success") == len(trials), result.output
        return queueing_seconds, result.seconds


def measure_task(task: str) -> list[str]:
    pruned = run_sweep(task, "--prune")
    unpruned = run_sweep(task, "--no-prune")
    row = [task, str(sum(trial.state == PRUNED for trial in pruned.trials))]
    for name, rows in pruned.splits.items():
        metric = rows.schema.metric
        scores = " / ".join(format_metric(metric, result.jackknives[name][0]) for result in (pruned, unpruned))
        difference = format_paired_difference(pruned.jackknives[name], unpruned.jackknives[name], metric, len(rows))
        row.append(f"{scores}: {difference}")
    row.append(f"{pruned.seconds:.0f}")
    print_progress([*row, f"{unpruned.seconds:.0f}"])
    queueing_seconds, queue_run_seconds = time_dvc_queue(task, pruned.trials)
    for seconds in (unpruned.seconds, queue_run_seconds):
        row.append(f"{seconds:.0f} ({pruned.seconds / seconds:.2f})")
    return [*row, f"{queueing_seconds:.0f}"]


def main() -> None:
    rows = []
    for task in sys.argv[1:] or TASKS:
        rows.append(measure_task(task))
        print_progress(rows[-1])
    score_headers = ("Valid, pruned / not", "Test, pruned / not")
    print_table(rows, "Task", "Pruned", *score_headers, "Sweep, s", "Unpruned, s", "DVC's queue, s", "Queueing, s")


if __name__ == "__main__":
    main()
