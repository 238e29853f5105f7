"""A sweep's files, from which it resumes and MLflow is rebuilt: one for the sweep, and one for each trial."""

from pathlib import Path

from stopwell.core.files import JsonObject
from stopwell.records.formats import VersionedRecord
from stopwell.records.pairing import Pairing
from stopwell.records.run import Point, RunIdentity

SWEEP_FILE = "sweep.json"
RUNNING = "running"
FINISHED = "finished"
PRUNED = "pruned"
FAILED = "failed"


class SweepRecord(RunIdentity):
    FORMAT = "sweep"

    study: str
    sweep: JsonObject
    custom_code_hashes: list[str] = []
    encoders: list[str] = []
    """The key of each encoder at its revision."""
    metric: str
    sign: int


class Trial(VersionedRecord):
    FORMAT = "trial"

    number: int
    values: JsonObject
    """The searched values by dotted key. The trial of the current settings omits those that have their default."""
    state: str = RUNNING
    curves: list[list[Point]] = []
    """The curve of each member so far."""
    valid: dict[str, float] = {}
    """A finished trial's metrics."""
    pairing: Pairing | None = None
    jackknives: list[list[float | None]] = []
    """With `jitter`, what format 2 stored in place of `pairing`."""
    jitter: float = 0
    explanation: str = ""
    seconds: float = 0.0

    def save(self, sweep_directory: Path) -> None:
        self.write(get_trial_file(sweep_directory, self.number))


def get_trial_file(sweep_directory: Path, number: int) -> Path:
    return sweep_directory / f"trial-{number:04}.json"


def read_trials(sweep_directory: Path) -> list[Trial]:
    return list(map(Trial.read, sorted(sweep_directory.glob("trial-*.json"))))


def rank_trials(trials: list[Trial], metric: str, sign: int) -> list[Trial]:
    """Return the finished `trials`, best first: by `metric` and then by loss, as experiments are ranked."""
    finished = (trial for trial in trials if trial.state == FINISHED)
    return sorted(finished, key=lambda trial: (sign * trial.valid[metric], trial.valid["loss"], trial.number))
