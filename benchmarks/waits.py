"""STOPWELL_DATA=... python -m benchmarks.waits [PART...]

The other latencies that a user sees: commands, what tracking and checkpoints cost, and how time and memory grow.
"""

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import (
    Params,
    create_study,
    format_median_range,
    get_peak_megabytes,
    parse_init_options,
    print_table,
    run_in_new_process,
    time_command,
)
from stopwell.data.columns.image import get_pixels
from stopwell.data.sources import SOURCES
from stopwell.records.study_paths import StudyPaths

REPEAT_COUNT = 3
IMPORT_SCRIPT = "import torch, lightgbm, mlflow, dvc.repo"
READ_CSV_SCRIPT = "import pandas, sys; [pandas.read_csv(name) for name in sys.argv[1:]]"
KAGGLE_TRAIN_ROW_COUNT = 42_000


class TrainStageTimes(NamedTuple):
    training_seconds: float
    checkpoint_seconds: float
    stage_seconds: float
    tracker_cpu_seconds: float


def _build_params(dataset: Params, **experiment: object) -> Params:
    settings = {"dataset": "d", "framework": "torch", "model": "mlp", **experiment}
    return {"datasets": {"d": dataset}, "experiments": {"e": settings}}


def _write_digit_files(study: Path) -> None:
    mnist = SOURCES["mnist"]()
    pixels = np.concatenate([get_pixels(rows.inputs["pixels"]) for rows in mnist.values()]).reshape(70_000, -1)
    table = pd.DataFrame(pixels).add_prefix("pixel")
    train = table[:KAGGLE_TRAIN_ROW_COUNT].assign(label=mnist["train"].labels[:KAGGLE_TRAIN_ROW_COUNT])
    train.to_csv(study / "raw/train.csv", index=False)
    header, _, test_lines = table[KAGGLE_TRAIN_ROW_COUNT:].to_csv(index=False).partition("\n")
    contents = {"raw/test.csv": test_lines, "one.csv": test_lines.partition("\n")[0], "many.csv": test_lines * 10}
    for name, lines in contents.items():
        (study / name).write_text(f"{header}\n{lines}")


def time_commands() -> None:
    """Time each command and stage on MNIST in the shape of Kaggle's files."""
    stages = ["check", "fetch d", "split d", "train e", "evaluate e", "submit e", "report"]
    read_csv_command = [sys.executable, "-c", READ_CSV_SCRIPT, "raw/train.csv", "raw/test.csv"]
    commands = {
        "`stopwell --help`": ["stopwell", "--help"],
        "`dvc repro` with nothing to do": ["dvc", "repro"],
        **{f"`{stage.split()[0]}`": ["stopwell", "stage", *stage.split()] for stage in stages},
        "`pandas.read_csv` of what `fetch` reads": read_csv_command,
        "`stopwell predict`, 1 row": ["stopwell", "predict", "e", "one.csv"],
        "`stopwell predict`, 28,000 rows": ["stopwell", "predict", "e", "raw/test.csv"],
        "`stopwell predict`, 280,000 rows": ["stopwell", "predict", "e", "many.csv"],
    }
    params = _build_params({"train": "raw/train.csv", "test": "raw/test.csv"}, stopping={"max_steps": 1})
    rows = []
    with create_study(params=params) as study:
        run_in_new_process(_write_digit_files, study)  # or each command would inherit this process's peak memory
        time_command("dvc", "repro", cwd=study)
        for name, command in commands.items():
            repeat_count = 1 if "many.csv" in command else REPEAT_COUNT
            results = [time_command(*command, cwd=study) for _ in range(repeat_count)]
            seconds = format_median_range([result.seconds for result in results], ".2f")
            rows.append([name, seconds, f"{results[0].megabytes:,.0f}"])
    print_table(rows, "Command", "Seconds", "Peak MB")


def _time_titanic_study() -> list[float]:
    """Return the seconds of importing the four libraries, of a new study, and of a rerun after an edit."""
    options = parse_init_options(
        "--train kaggle/titanic/train.csv --test kaggle/titanic/test.csv --sample kaggle/titanic/gender_submission.csv"
    )
    seconds = [time_command(sys.executable, "-c", IMPORT_SCRIPT).seconds]
    with create_study(*options) as study:
        seconds.append(time_command("dvc", "repro", cwd=study).seconds)
        params_file = study / "params.yaml"
        edited_params = params_file.read_text().replace("model: boosting", "model: boosting\n    network: {l2: 2}", 1)
        params_file.write_text(edited_params)
        seconds.append(time_command("dvc", "repro", cwd=study).seconds)
    return seconds


def time_small_study() -> None:
    """Time Titanic as `init` writes it, in a new study each time, beside importing its four libraries once."""
    names = ["Importing the four libraries", "`dvc repro`", "`dvc repro` after an edit of `boosting`"]
    seconds_by_round = np.array([_time_titanic_study() for _ in range(REPEAT_COUNT)])
    import_seconds = seconds_by_round[:, 0]
    rows = [
        [name, format_median_range(seconds, ".2f"), format_median_range(seconds / import_seconds, ".2f")]
        for name, seconds in zip(names, seconds_by_round.T, strict=True)
    ]
    print_table(rows, "", "Seconds", "Against the imports")


def _time_single_experiment(**variables: str) -> float:
    params = _build_params({"source": "digits"}, model="cnn", stopping={"max_steps": 400})
    with create_study(params=params) as study:
        return time_command("dvc", "repro", "train@e", cwd=study, env=variables).seconds


def time_under_load() -> None:
    """Time one experiment while a busy loop occupies every core."""
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.process_cpu_count() or 1)]
    try:
        rows = [
            ["One thread", _time_single_experiment(OMP_NUM_THREADS="1")],
            ["The default", _time_single_experiment()],
        ]
    finally:
        for loop in loops:
            loop.kill()
    print_table(rows, "", "Seconds")


def _profile_train_stage(study: Path, tracking: str) -> TrainStageTimes:
    """Run the train stage in this process, with `tracking` as the value of STOPWELL_TRACKING."""
    from stopwell.core.process import run_as_command
    from stopwell.models.backends import torch  # noqa: F401 (so that its import is not timed as training)
    from stopwell.stages import train
    from stopwell.training.checkpoints import Checkpoints
    from stopwell.training.loop import Loop

    os.environ["STOPWELL_TRACKING"] = tracking
    seconds = defaultdict[str, float](float)

    def patch_with_timer(owner: object, function: Callable[..., object], category: str) -> None:
        def call_timed(*arguments: object, **keywords: object) -> object:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[category] += time.perf_counter() - start
            return result

        setattr(owner, function.__name__, call_timed)

    patch_with_timer(train, train.train_experiment, "training")
    patch_with_timer(Loop, Loop.create_checkpoint, "checkpoints")
    patch_with_timer(Checkpoints, Checkpoints.save, "checkpoints")
    with run_as_command():
        start = time.perf_counter()
        train.run("e", StudyPaths(study))
        stage_seconds = time.perf_counter() - start
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return TrainStageTimes(seconds["training"], seconds["checkpoints"], stage_seconds, usage.ru_utime + usage.ru_stime)


def measure_tracking_cost() -> None:
    """Train the MNIST CNN with its default stopping, as a new run in an existing store."""
    rows = []
    with create_study(params=_build_params({"source": "mnist"}, model="cnn", stopping={"max_steps": 1})) as study:
        time_command("dvc", "repro", "train@e", cwd=study)
        (study / "params.yaml").write_text(json.dumps(_build_params({"source": "mnist"}, model="cnn")))
        time_command("stopwell", "stage", "check", cwd=study)
        for tracking in ("off", "on"):
            times = run_in_new_process(_profile_train_stage, study, tracking)
            rows.append([tracking, *(f"{seconds:.2f}" for seconds in times)])
    print_table(rows, "Tracking", "Training, s", "Of that, checkpoints, s", "The whole stage, s", "Tracking's CPU, s")


def _measure_epoch(study: Path) -> tuple[float, float]:
    return _profile_train_stage(study, "off").training_seconds, get_peak_megabytes()


def _write_image_splits(study: Path, row_count: int) -> int:
    """Write `row_count` images as the train and valid splits, and return the number of their bytes."""
    mnist = SOURCES["mnist"]()["train"]
    for split, split_size in (("train", row_count * 9 // 10), ("valid", row_count // 10)):
        mnist.take(np.arange(split_size) % len(mnist)).save(StudyPaths(study).get_split_file("d", split))
    return row_count * math.prod(mnist.schema.image_shape)


def measure_scaling() -> None:
    """Train one epoch of the default MLP. The first row, with next to no data, shows the framework's memory."""
    params = _build_params({"source": "mnist"}, stopping={"policy": "classic", "max_epochs": 1})
    rows = []
    with create_study(params=params) as study:
        time_command("stopwell", "stage", "check", cwd=study)
        for row_count in (1_000, 60_000, 600_000):
            byte_count = run_in_new_process(_write_image_splits, study, row_count)
            seconds, megabytes = run_in_new_process(_measure_epoch, study)
            rows.append([f"{row_count:,}", f"{byte_count / 2**20:,.0f}", f"{seconds:.2f}", f"{megabytes:,.0f}"])
    print_table(rows, "Rows", "Raw MB", "Seconds per epoch", "Peak MB")


def _write_table(file: Path) -> None:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(1_000_000, 40)).round(4)).add_prefix("number")
    letters = np.array(list("abcdefghijkl"))
    for index in range(10):
        table[f"category{index}"] = letters[random.integers(len(letters), size=len(table))]
    signal = table["number0"] * table["number1"] + (table["category0"] < "d") + random.normal(size=len(table))
    table.assign(target=signal > 0).to_csv(file, index=False)


def measure_million_rows() -> None:
    """Run the experiments that `init` writes for a million rows of 40 numbers and 10 categories."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "table.csv")
        study = Path(directory, "study")
        run_in_new_process(_write_table, file)
        results = {
            "`stopwell init`": time_command("stopwell", "init", study, "--train", file),
            "`dvc repro`": time_command("dvc", "repro", cwd=study),
        }
    rows = [[name, f"{result.seconds:.0f}", f"{result.megabytes:,.0f}"] for name, result in results.items()]
    print_table(rows, "", "Seconds", "Peak MB")


PARTS = {
    "small": time_small_study,
    "load": time_under_load,
    "commands": time_commands,
    "tracking": measure_tracking_cost,
    "scaling": measure_scaling,
    "million": measure_million_rows,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
