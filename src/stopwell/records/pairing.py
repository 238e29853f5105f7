"""pairing.json: the aggregates from which two models are compared without the data. It holds no row."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from stopwell.core.files import write_text
from stopwell.records.formats import VersionedRecord, add_format_version


class Blocks(BaseModel):
    """A partition of the validation rows into intervals of a row's position, which is its time or a hash."""

    by: Literal["key", "group", "series", "time", "order", "jackknife"]
    """What the position is. `order` is for rows of unknown identity, and `jackknife` for formats 1 and 2."""
    edges: list[int]
    """Block `i` holds the positions from `edges[i]` up to `edges[i + 1]`."""
    row_counts: list[int]
    weights: list[float] = []
    """Each block's fraction of the total weight, if the rows are weighted."""


class SeedEvidence(BaseModel):
    """One metric of one seed."""

    score: float
    standard_error: float
    """As if the rows were independent."""
    influences: list[float]
    """Each block's centered contribution to the score. They sum to zero, and merge by addition."""
    fold_influences: list[float] = []
    check_deviation: float = 0
    """The standard deviation of the metric between the run's last validation checks."""
    shipped_score: float | None = None
    """The score of the final weights, on validation rows that they trained on after `score` was measured."""


class MetricEvidence(BaseModel):
    mode: Literal["min", "max"]
    constant_score: float | None = None
    """The score of the best constant prediction."""
    seeds: list[SeedEvidence]


class Pairing(VersionedRecord):
    FORMAT = "pairing"

    metric: str
    mode: str
    positive: str | None = None
    """The positive class of precision, recall and F1."""
    rows: int
    fingerprints: dict[str, str]
    """Digests of all `keys`, of all `labels` and of all `folds`, each where it is known."""
    sketches: dict[str, list[int]] = {}
    """Sums of random signs over all `keys`, and over all `labels` with their keys, which estimate how many differ."""
    sources: dict[str, str] = {}
    """A blend's hashes of its parts' results."""
    classes: list[str] = []
    meaning: dict[str, Any] = {}
    """Fields of the schema."""
    has_probabilities: bool = True
    """False for a script that gave only its decisions."""
    blocks: Blocks
    metrics: dict[str, MetricEvidence] = {}
    targets: dict[str, dict[str, MetricEvidence]] = {}
    """By target or label and then by metric, where a row has several."""
    valid_split: Pairing | None = None
    """With folds, the evidence on the valid split alone, which pairs with a result that has no folds."""
    sample: dict[str, str] = {}
    """The rows that formats 1 and 2 stored, as compressed arrays. Nothing writes them."""
    fitted: dict[str, Any] = {}
    """With `meaning`, the task that scores `sample`."""

    @property
    def seed_count(self) -> int:
        return max((len(evidence.seeds) for evidence in self.metrics.values()), default=0)

    def has_same_rows_as(self, other: Self) -> bool:
        """Return whether both were scored on rows that are known to be the same."""
        if "jackknife" in (self.blocks.by, other.blocks.by):
            names = self.fingerprints.keys() & other.fingerprints.keys()
            is_equal = all(self.fingerprints[name] == other.fingerprints[name] for name in names)
            return self.blocks == other.blocks and len(names) > 1 and is_equal
        return "keys" in self.fingerprints and self.fingerprints["keys"] == other.fingerprints.get("keys")

    def write(self, path: Path) -> None:
        """Write one line for each key, and for each metric and target."""
        lines = []
        for key, value in add_format_version(self.FORMAT, self.to_content()).items():
            text = json.dumps(value)
            if key in ("metrics", "targets"):
                entries = [f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items()]
                text = "{\n" + ",\n".join(entries) + "\n  }"
            lines.append(f"  {json.dumps(key)}: {text}")
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
