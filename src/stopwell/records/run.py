"""The run record: the outcome of a training run or a blend, from which its MLflow run can be rebuilt."""

import hashlib
import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject, hash_files
from stopwell.records.formats import VersionedRecord
from stopwell.records.placeholders import SKIPPED_MESSAGE, is_placeholder
from stopwell.records.study_paths import StudyPaths
from stopwell.stopping.monitor import Outcome

RECORD_FILE = "record.json"
SUMMARY_FILE = "summary.txt"
HELD_OUT_FILE = "held_out.safetensors"
BEFORE_REFIT = "the model before the refit"
BEFORE_COOLDOWN = "the weights before the cooldown"
VALID_SENTENCES = {
    BEFORE_REFIT: "It was trained again on train and valid together, so its validation scores are the earlier model's.",
    BEFORE_COOLDOWN: "It cooled down on train and valid together, so its validation scores are from before that.",
}

type Point = JsonObject
"""One validation check: its epoch, its step and its metrics. A value that was not finite is stored as None."""


class Member(BaseModel):
    """One trained model of a run."""

    seed: int
    fold: int | None = None
    precision: str | None = None
    temperature: float = 1.0
    cooldown_epoch: int | float | None = None
    outcome: Outcome | None = None
    """None for a refit, which has no stopper."""
    curve: list[Point] = []
    epochs: float | None = None
    """The number of epochs of a refit."""
    rows: int | None = None
    """The number of training rows, if they include the validation rows."""
    weights: str | None = None
    """The file of its weights, unless a refit replaces it."""
    scored_weights: str | None = None
    """The file of the validated weights, if the final weights then trained on the validation rows."""
    features: str = ""
    """The directory of its preprocessing, relative to the model directory."""
    is_cut_short: bool = False
    """Whether `time_limit` changed its training."""


class RunIdentity(VersionedRecord):
    """The fields that identify a run, which are known before it trains."""

    key: str = ""
    experiment: str
    settings: JsonObject
    dataset: JsonObject = {}
    data_hash: str | None = None
    code_hash: str | None = None
    libraries: dict[str, str] = {}

    @classmethod
    def create(cls, **identity: object) -> Self:
        """Return a record of the fields in `identity`, with a key that changes whenever one of them does."""
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]
        return cls.model_validate({"key": key, **identity})

    @property
    def dataset_name(self) -> str:
        return self.settings["dataset"]


class Record(RunIdentity):
    FORMAT = "record"

    kind: Literal["experiment", "blend", "script"]
    custom_code_hash: str | None = None
    model_code_hash: str | None = None
    model_code_bytes_hash: str | None = None
    parts_hash: str | None = None
    offsets: list[float] | None = None
    weights: dict[str, float] = {}
    """A blend's nonzero weights, by experiment."""
    temperature: float = 1.0
    """A blend's calibration temperature."""
    members: list[Member] = []
    refits: list[Member] = []
    profile: dict[str, JsonObject] = {}
    """Each column's distribution in the training rows, for drift detection."""

    @classmethod
    def load(cls, directory: Path) -> Self:
        if is_skipped(directory):
            raise StopwellError(f"{directory.name} {SKIPPED_MESSAGE}")
        return cls.read(directory / RECORD_FILE)

    @property
    def is_cut_short(self) -> bool:
        return any(member.is_cut_short for member in self.members + self.refits)

    @property
    def folds(self) -> int | None:
        return self.settings.get("folds")

    @property
    def outcomes(self) -> list[Outcome]:
        return [member.outcome for member in self.members if member.outcome]

    @property
    def valid_is_of(self) -> str | None:
        """The weights that the validation scores belong to, or None if those are the final weights."""
        if self.refits:
            return BEFORE_REFIT
        return BEFORE_COOLDOWN if any(member.rows for member in self.members) else None

    def format_member_label(self, seed: int, refit: bool = False) -> str:
        """Return a label such as "seed 1 fold 2" for the member with this `seed`, or "" if it is the only member."""
        seed_index, fold_index = divmod(seed - self.settings["seed"], self.folds or 1)
        words = []
        if self.settings.get("seeds", 1) > 1:
            words.append(f"seed {self.settings['seed'] + seed_index}")
        if refit:
            words.append("refit")
        elif self.folds:
            words.append(f"fold {fold_index + 1}")
        return " ".join(words)


def is_skipped(model_directory: Path) -> bool:
    """Return whether `time_limit` skipped the experiment or blend of `model_directory`."""
    return is_placeholder(model_directory / RECORD_FILE)


def is_trained(model_directory: Path) -> bool:
    return (model_directory / RECORD_FILE).is_file() and not is_skipped(model_directory)


def hash_record(model_directory: Path) -> str:
    """Return the fingerprint that links the finished record in `model_directory` to its MLflow run."""
    return hash_files([model_directory / RECORD_FILE])[:32]


def get_part_directory(blend_directory: Path, name: str) -> Path:
    """Return the directory in which a blend keeps its copy of the model of the experiment `name`."""
    return blend_directory / "parts" / Path(name).name


def locate_model_directory(source: str, paths: StudyPaths) -> Path | None:
    """Return the model that `source` names: a model directory, its record, or an experiment or blend of the study."""
    path = Path(source)
    candidates = (path.parent if path.name == RECORD_FILE else path, paths.find_model_directory(source))
    return next((directory for directory in candidates if (directory / RECORD_FILE).is_file()), None)


def require_model_directory(source: str, paths: StudyPaths) -> Path:
    """Return `locate_model_directory(source, paths)`, or raise an error that lists the trained models."""
    if directory := locate_model_directory(source, paths):
        return directory
    names = list_trained_names(paths)
    hint = f"Choose from: {', '.join(names)}." if names else "Run `dvc repro` in the study's directory first."
    raise StopwellError(f"{source} is not a trained experiment or a model directory. {hint}")


def list_trained_names(paths: StudyPaths) -> list[str]:
    """Return the experiments and blends of the study that have a model."""
    directories = (paths.models_directory, paths.blends_directory)
    return sorted({path.name for directory in directories for path in directory.glob("*") if is_trained(path)})
