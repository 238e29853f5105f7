"""The directory of one run of a tracked script: a record, a journal of its curves, and its artifacts."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from stopwell.core.files import JsonObject
from stopwell.records.results import Metrics, ScriptSummary
from stopwell.records.run import RECORD_FILE, Point, Record
from stopwell.records.study_paths import StudyPaths

JOURNAL_FILE = "journal.jsonl"
ARTIFACTS_DIRECTORY = "kept"
WEIGHTS_FILE = "weights-0.safetensors"
PREDICTIONS_FILE = "validation.safetensors"
MAX_CURVE_POINTS = 1000
"""The limit for each curve in a record and in git. The journal and MLflow hold every point."""


class ScriptRecord(Record):
    state: Literal["running", "finished", "failed", "interrupted"] = "running"
    cause: str = ""
    began: float = 0
    """The Unix time of the start."""
    source: str = ""
    """The script's path in the project."""
    metrics: Metrics | None = None
    kept: dict[str, float | None] = {}
    """Each curve's value at the check of the restored weights, or else its last value."""

    @property
    def params(self) -> JsonObject:
        return {key: value for key, value in self.settings.items() if key != "seed"}

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.params, str(self.code_hash), self.settings["seed"], self.metrics)


def compute_fingerprint(params: JsonObject, code_hash: str, seed: int, metrics: Metrics | None) -> str:
    """Return the hash that links the MLflow run of one `seed` to the committed results."""
    content = [params, code_hash, seed, metrics and metrics.to_content()]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


class JournalEntry(NamedTuple):
    step: int
    time: float
    values: dict[str, float]
    by_stopper: bool = False


def read_journal(run_directory: Path, offset: int = 0) -> tuple[list[JournalEntry], int]:
    """Return the entries of the complete lines from byte `offset` on, and the offset after them."""
    with (run_directory / JOURNAL_FILE).open("rb") as file:
        file.seek(offset)
        content = file.read()
    complete_lines = content[: content.rfind(b"\n") + 1]
    entries = json.loads(b"[" + complete_lines.rstrip().replace(b"\n", b",") + b"]")
    return [JournalEntry(*fields) for fields in entries], offset + len(complete_lines)


def build_curve(entries: list[JournalEntry], max_points: int | None = None) -> list[Point]:
    """Return a point for each step, with each of the script's own series thinned to `max_points`.

    Where the script and its stopper log the same name, the stopper's values take precedence.
    """
    stopper_names = {name for entry in entries if entry.by_stopper for name in entry.values}
    series = defaultdict[str, dict[int, float]](dict)
    for step, _, values, by_stopper in entries:
        for name, value in values.items():
            if by_stopper or name not in stopper_names:
                series[name][step] = value
    points = defaultdict[int, Point](dict)
    for name, values_by_step in series.items():
        steps = sorted(values_by_step)
        point_count = len(steps)
        if max_points and name not in stopper_names:
            point_count = min(point_count, max_points)
        for index in np.linspace(0, len(steps) - 1, point_count).round().astype(int).tolist():
            points[steps[index]][name] = values_by_step[steps[index]]
    return [{"step": step} | points[step] for step in sorted(points)]


def find_seed_runs(name: str, script: ScriptSummary, paths: StudyPaths) -> dict[int, Path]:
    """Return the directory of the latest local run that produced each seed of `script`, for those that have one."""
    seeds = {
        compute_fingerprint(script.params, script.code_hash, seed, metrics): seed
        for seed, metrics in script.seeds.items()
    }
    directories: dict[int, Path] = {}
    for directory in reversed(list_script_runs(paths, name)):
        seed = seeds.pop(ScriptRecord.load(directory).fingerprint, None)
        if seed is not None:
            directories[seed] = directory
        if not seeds:
            break
    return dict(sorted(directories.items()))


def list_script_runs(paths: StudyPaths, name: str = "*") -> list[Path]:
    """Return the run directories of the script `name`, oldest first."""
    return sorted(file.parent for file in paths.script_runs_directory.glob(f"{name}/*/{RECORD_FILE}"))
