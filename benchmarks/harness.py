"""Shared by the benchmarks: temporary studies, timed commands, and printed tables."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any, Self

import numpy as np
import psutil
from numpy.typing import ArrayLike
from tabulate import tabulate

MAXRSS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10

type Params = dict[str, Any]
"""A part of params.yaml."""


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    megabytes: float
    """The peak memory of the largest process."""
    output: str
    cpu_seconds: float
    """The CPU time of the whole machine, since the stages and MLflow's writer are not children of the command."""


def get_data_path(name: str) -> Path:
    if "STOPWELL_DATA" not in os.environ:
        sys.exit("Set STOPWELL_DATA to the directory that docs/measurements.md describes.")
    return Path(os.environ["STOPWELL_DATA"], name).resolve()


def parse_init_options(options: str) -> list[str | Path]:
    """Split the `options` of `stopwell init` into arguments. One with a slash is a path under STOPWELL_DATA."""
    return [get_data_path(argument) if "/" in argument else argument for argument in shlex.split(options)]


def get_peak_megabytes() -> float:
    return getrusage(RUSAGE_SELF).ru_maxrss / MAXRSS_PER_MEGABYTE


class PeakMemory:
    """A context manager that samples the memory of all processes, beyond what the machine used before."""

    def __enter__(self) -> Self:
        self._used_bytes = [psutil.virtual_memory().used]
        self._finished = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()
        return self

    def _sample(self) -> None:
        while not self._finished.wait(0.1):
            self._used_bytes.append(psutil.virtual_memory().used)

    def __exit__(self, *exception: object) -> None:
        self._finished.set()

    @property
    def gigabytes(self) -> float:
        return (max(self._used_bytes) - self._used_bytes[0]) / 1e9


def _get_machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system


def time_command(*command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> CommandResult:
    """Run `command` with `env` added to the environment. If it fails, exit with the end of its output."""
    environment = {**os.environ, **(env or {})}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        start_cpu_seconds = _get_machine_cpu_seconds()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        cpu_seconds = _get_machine_cpu_seconds() - start_cpu_seconds
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{command} failed:\n{output[-3000:]}")
    return CommandResult(seconds, usage.ru_maxrss / MAXRSS_PER_MEGABYTE, output, cpu_seconds)


def run_in_new_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a spawned process, whose imports and peak memory are independent of this one's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def create_study(*init_options: object, params: Params | None = None) -> Iterator[Path]:
    """Yield a temporary study that `stopwell init` wrote. `params` replaces the content of its params.yaml."""
    with tempfile.TemporaryDirectory() as parent:
        study = Path(parent, "study")
        time_command("stopwell", "init", study, *init_options)
        if params:
            (study / "params.yaml").write_text(json.dumps(params))
        yield study


def read_metrics(study: Path, experiment: str) -> dict[str, Any]:
    return json.loads((study / "results" / experiment / "metrics.json").read_text())


def read_leaderboard(study: Path) -> list[dict[str, str]]:
    """Return the rows of the table in the report.md of a study of one dataset, with their cells by column name."""
    lines = [line for line in (study / "report.md").read_text().splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def get_submitted_name(study: Path) -> str:
    return next(row["experiment"] for row in read_leaderboard(study) if row["verdict"] == "submitted")


def format_median_range(values: ArrayLike, format_spec: str = ",.1f") -> str:
    median, low, high = (format(value, format_spec) for value in np.percentile(np.asarray(values), [50, 0, 100]))
    return f"{median} ({low} to {high})" if np.size(values) > 1 else median


def print_progress(row: Sequence[object]) -> None:
    print(*row, sep=" | ", flush=True)


def print_table(rows: Sequence[Sequence[object]], *headers: str) -> None:
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)
