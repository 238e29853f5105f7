"""The small files under ``results/`` that git keeps. They hold no timings, ids or paths."""

from dataclasses import dataclass, field
from pathlib import Path

from stopwell.core.files import JsonObject, hash_files
from stopwell.core.nested_keys import get_nested_values
from stopwell.metrics.registry import get_loss_sign
from stopwell.records.formats import VersionedRecord
from stopwell.records.pairing import Pairing

METRICS_FILE = "metrics.json"
PAIRING_FILE = "pairing.json"
CURVES_FILE = "curves.csv"
CONFUSION_FILE = "confusion.csv"
SCRIPT_FILE = "script.json"
SEARCH_FILE = "search.json"
THRESHOLD_SENTENCE = (
    "Its decision threshold was tuned on the validation rows, which flatters its scores there a little."
)

type MetricValues = dict[str, float]
"""Each metric's value, by its name."""


class Metrics(VersionedRecord):
    FORMAT = "metrics"

    valid: MetricValues
    test: MetricValues = {}
    stopped_epoch: int | float | None = None
    best_epoch: int | float | None = None
    stop_reason: str | None = None
    weights: MetricValues = {}
    valid_is_of: str | None = None
    is_cut_short: bool = False
    """Whether `time_limit` changed the training of any member."""
    tuned_on_valid: bool = False
    """Whether the decision's threshold was chosen on the rows that ``valid`` scores."""
    seeds: int = 1
    spread: dict[str, MetricValues] = {}
    """By split, the standard deviations between seeds."""
    ensemble: dict[str, MetricValues] = {}
    """By split, the metrics of the seeds' mean prediction."""
    folds: int | None = None
    fold_spread: MetricValues = {}
    valid_split: MetricValues = {}
    """With folds, the metrics of the valid split alone, which compare with a result that has no folds."""

    def get_submitted_metrics(self, split: str) -> MetricValues:
        """Return the metrics on `split` of the submitted model, which with several seeds is their ensemble."""
        return self.ensemble.get(split) or getattr(self, split)


class SearchSummary(VersionedRecord):
    """The trial count and the best values of a sweep that wrote those values into params.yaml."""

    FORMAT = "search"

    trials: int
    values: JsonObject


class ScriptSummary(VersionedRecord):
    """The params and the code behind a tracked script's results, and each seed's metrics."""

    FORMAT = "script"

    params: JsonObject
    code_hash: str
    files: dict[str, str] = {}
    """The hash of each file of its code that lies in the project, by its path."""
    seeds: dict[int, Metrics] = {}
    tolerance: float | None = None


@dataclass(frozen=True)
class ExperimentResult:
    """The committed result of an experiment, a blend or a tracked script."""

    name: str
    settings: JsonObject
    metrics: Metrics
    pairing: Pairing | None
    """None for a script that scored no rows."""
    curves: list[dict[str, str]] = field(default_factory=list)
    source_hash: str | None = None
    script: ScriptSummary | None = None
    search: SearchSummary | None = None
    tolerance: float | None = None
    """Its dataset's or its script's setting."""

    @property
    def is_search_winner(self) -> bool:
        """Whether its settings are still those that a sweep chose."""
        return bool(self.search and get_nested_values(self.settings, list(self.search.values)) == self.search.values)

    @property
    def metric(self) -> str:
        return self.pairing.metric if self.pairing else "loss"

    @property
    def sign(self) -> int:
        """1 if lower is better, else -1."""
        return get_loss_sign(self.pairing.mode) if self.pairing else 1


def hash_results(results_directory: Path) -> str:
    """Return the hash of the committed results in `results_directory`, by which a blend detects a changed part."""
    return hash_files([results_directory / METRICS_FILE, results_directory / PAIRING_FILE])[:16]
