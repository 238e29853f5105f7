"""python -m benchmarks.faults [--kills 100] [--seed 0]

Kill real `dvc repro` runs at seeded random moments. A round starts from a new study, is killed and rerun up to
`KILLS_PER_ROUND` times, and is then left to finish. It must end with the files of an uninterrupted run, and with one
finished MLflow run for each training.
"""

import argparse
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from benchmarks.harness import create_study, print_table, time_command


class KillMethod(NamedTuple):
    signal_number: signal.Signals
    includes_descendants: bool = False
    """Whether processes outside the process group die too, such as MLflow's writer."""


MLP_SETTINGS = {"network": {"hidden": [64], "dropout": 0.1, "batch_norm": True}, "training": {"batch_size": 16}}
PARAMS = {
    "datasets": {"digits": {"source": "digits"}},
    "experiments": {
        framework: {"dataset": "digits", "framework": framework, "model": "mlp", "stopping": stopping, **MLP_SETTINGS}
        for framework, stopping in (("torch", {"max_epochs": 40}), ("tensorflow", {"max_epochs": 70}))
    },
}
OUTPUT_PATTERNS = ("models/*/*", "results/*/*", "submissions/*", "submission.csv", "report.md", "dvc.lock")
KILL_METHODS = (
    KillMethod(signal.SIGINT),
    KillMethod(signal.SIGTERM),
    KillMethod(signal.SIGKILL),
    KillMethod(signal.SIGKILL, includes_descendants=True),
)
KILLS_PER_ROUND = 10
STAGE_PATTERN = re.compile(r"Running stage '(.*)'")


def read_outputs(study: Path) -> dict[Path, bytes]:
    return {file.relative_to(study): file.read_bytes() for pattern in OUTPUT_PATTERNS for file in study.glob(pattern)}


def read_mlflow_runs(study: Path) -> list[tuple[object, ...]]:
    """Return each run's name, status, curve and number of models."""
    if not (study / "mlflow.db").exists():
        return []
    query = """
        select name, status,
            (select group_concat(step || ' ' || value) from
                (select * from metrics where run_uuid = runs.run_uuid and key = 'curve/valid_loss' order by step)),
            (select count(*) from logged_models where source_run_id = runs.run_uuid and lifecycle_stage = 'active')
        from runs order by name"""
    with closing(sqlite3.connect(study / "mlflow.db")) as connection:
        return connection.execute(query).fetchall()


def start_repro(study: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        ["dvc", "repro"],
        cwd=study,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def measure_stage_seconds(study: Path) -> dict[str, float]:
    """Run `study`, and return the seconds from the start of each stage to that of the next, DVC's work included."""
    start_times = {}
    with start_repro(study) as process:
        assert process.stdout
        for line in process.stdout:
            if match := STAGE_PATTERN.match(line):
                start_times[match[1]] = time.monotonic()
    end_times = [*list(start_times.values())[1:], time.monotonic()]
    return {stage: end - start for (stage, start), end in zip(start_times.items(), end_times, strict=True)}


def run_and_kill(study: Path, trigger_stages: list[str], delay: float, method: KillMethod) -> tuple[str | None, str]:
    """Run `study`, and kill it `delay` seconds after the first of `trigger_stages` starts.

    Return the stage that was interrupted, or None if the run finished, and the log.
    """
    with start_repro(study) as process:
        assert process.stdout
        log = ""
        for line in process.stdout:
            log += line
            match = STAGE_PATTERN.match(line)
            if match and match[1] in trigger_stages:
                break
        with suppress(subprocess.TimeoutExpired):
            process.wait(delay)
            return None, log + process.stdout.read()
        descendants = psutil.Process(process.pid).children(recursive=True) if method.includes_descendants else []
        os.killpg(process.pid, method.signal_number)
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        log += process.stdout.read()
        interrupted_stage = STAGE_PATTERN.findall(log)[-1] if process.wait() else None
        return interrupted_stage, log


def interrupt_repeatedly(
    study: Path, stage_seconds: dict[str, float], max_kill_count: int, random: Random
) -> tuple[list[str], list[str]]:
    """Return the stages that were interrupted, and the log of each run."""
    stages = list(stage_seconds)
    weights = [seconds**0.5 for seconds in stage_seconds.values()]  # the root, so that short stages are hit too
    interrupted_stages = []
    logs = []
    for stage in sorted(random.choices(stages, weights, k=max_kill_count), key=stages.index):
        delay = random.uniform(0, stage_seconds[stage])
        interrupted_stage, log = run_and_kill(study, stages[stages.index(stage) :], delay, random.choice(KILL_METHODS))
        logs.append(log)
        if interrupted_stage is None:
            break
        interrupted_stages.append(interrupted_stage)
    return interrupted_stages, logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored
    random = Random(options.seed)
    kill_counts = Counter[str]()
    round_counts = Counter[str]()
    has_failed = False
    with create_study(params=PARAMS) as template, tempfile.TemporaryDirectory() as directory:
        time_command("git", "add", ".", cwd=template)
        reference = shutil.copytree(template, Path(directory, "reference"))
        stage_seconds = measure_stage_seconds(reference)
        while kill_counts.total() < options.kills:
            study = shutil.copytree(template, Path(directory, str(round_counts["rounds"])))
            max_kill_count = min(KILLS_PER_ROUND, options.kills - kill_counts.total())
            interrupted_stages, logs = interrupt_repeatedly(study, stage_seconds, max_kill_count, random)
            kill_counts.update(interrupted_stages)
            with start_repro(study) as process:
                logs.append(process.communicate()[0])
            failures = {
                "failed to finish": process.returncode != 0,
                "ended with other files": read_outputs(study) != read_outputs(reference),
                "ended with other MLflow runs": read_mlflow_runs(study) != read_mlflow_runs(reference),
            }
            round_counts["rounds"] += 1
            round_counts["resumed from a checkpoint"] += sum("Resuming from" in log for log in logs)
            round_counts.update({name: int(is_failure) for name, is_failure in failures.items()})
            if any(failures.values()):
                has_failed = True
                saved_study = shutil.copytree(study, Path(tempfile.mkdtemp(), "study"))
                (saved_study / "log.txt").write_text("\n=====\n".join(logs))
                print(f"The round in {saved_study}:", *filter(failures.get, failures), sep="\n  ", flush=True)
    print_table([[stage, kill_counts[stage]] for stage in stage_seconds], "Stage", "Kills")
    print_table(list(round_counts.items()), "", "Count")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
