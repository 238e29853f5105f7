"""A dataset's columns, targets, task and metric. The schema is stored with the rows and with every model."""

from dataclasses import dataclass, field

from stopwell.core.files import JsonObject
from stopwell.metrics.registry import get_reported_name, infer_direction

PIXELS = "pixels"
"""The only feature column of an image dataset."""
ORIGINALS = "originals"
"""The column that holds the original files of those images."""


@dataclass(frozen=True)
class Schema:
    task: str
    columns: dict[str, str] = field(default_factory=dict)
    """Each feature's type."""
    classes: list[str] = field(default_factory=list)
    label_type: str = "text"
    """The original type of ``classes``: ``text``, ``whole``, ``number`` or ``truth``."""
    positive: str | None = None
    """The positive class of a binary task, for a single probability column, precision, recall and F1."""
    target: str = "Label"
    targets: list[str] = field(default_factory=list)
    """With several targets, their names: those of columns, or of the labels that the column ``target`` lists."""
    separator: str | None = None
    """The delimiter between the labels that one cell lists."""
    tick_columns: list[str] = field(default_factory=list)
    """The ``targets`` in which an empty cell means no. In the others it is a missing label."""
    non_negative_targets: list[str] = field(default_factory=list)
    """The numeric targets that are never below 0 in the training file, so that no prediction is either."""
    id_column: str = "Id"
    metric: str = "accuracy"
    metric_mode: str | None = None
    metric_reads: str | None = None
    balance: bool = False
    """Whether classes are weighted in training, and the decision is tuned on validation."""
    image_shape: list[int] = field(default_factory=list)
    has_originals: bool = False
    """Whether the images were shrunk to that shape, so that their files are kept too, for encoders."""
    pixel_max: int | None = None
    pixel_span: list[float] = field(default_factory=list)
    """For images of more than eight bits, the values that become black and white."""
    pixel_columns: list[str] = field(default_factory=list)
    """The file's columns that hold an image's pixels."""
    file_columns: list[str] = field(default_factory=list)
    """All columns of the training file, in order, for reading a file that has no header."""
    notation: JsonObject = field(default_factory=dict)
    """The fields of ``ValueFormat`` for the training file."""
    forecast: JsonObject = field(default_factory=dict)
    """For a forecast, the fields of ``Panel``."""
    joins: list[JsonObject] = field(default_factory=list)
    """For each side table, the names and types of its ``key`` columns, and the ``hash`` of its file."""
    id_format: str | None = None
    """The template from which ``id_column`` is composed, if the files lack it."""

    @property
    def modality_name(self) -> str:
        """``image`` or ``text`` where that is its one column, else ``table``."""
        first, *others = self.columns.values() or ["table"]
        return first if first in ("image", "text") and not others else "table"

    @property
    def target_columns(self) -> list[str]:
        return self.targets if self.targets and not self.separator else [self.target]

    @property
    def metric_name(self) -> str:
        return get_reported_name(self.metric)

    @property
    def mode(self) -> str:
        return infer_direction(self.metric, self.metric_mode)
