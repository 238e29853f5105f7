"""How a task reads its labels from a file, infers its settings and guides a split."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError
from stopwell.records.sample_submission import SampleSubmission
from stopwell.records.schema import Schema
from stopwell.tasks.interfaces.base import TaskBase

if TYPE_CHECKING:  # `stopwell diff` loads tasks without pandas
    import pandas as pd

UNLABELED = -1
"""A missing label, where labels are integers."""

type InferredSettings = dict[str, Candidate[Any]]
"""By the name of a field of `Schema`. Each value has the type of its field."""
type LabelSummary = Mapping[str, Mapping[str, float | Mapping[str, float] | None]]


class StatedSettings(Protocol):
    """The dataset's settings that other inferences depend on. Each is None unless the user has set it."""

    @property
    def metric(self) -> str | None: ...

    @property
    def balance(self) -> bool | None: ...


class TargetColumn(Protocol):
    """A column of labels, or of a sample submission's placeholders. Its Series are indexed by line number."""

    name: str
    mapped_labels: list[str]
    """The values of the setting `label_map`, which are taken literally."""
    is_numeric: bool
    is_text: bool
    """Whether the file's format declares the column as text."""
    features: dict[str, pd.Series]
    """The parsed features of the same rows, if there are any."""
    order: list[str]
    """The setting `order`: the classes from the lowest to the highest."""
    separator: str | None
    """The delimiter of the labels in a cell, once the column is known to list several."""

    @property
    def parts(self) -> Sequence[TargetColumn]:
        """One column for each target. With one target, that is this column."""

    @property
    def is_unknown(self) -> pd.Series:
        """Whether each row's label is explicitly unknown, as `?` is. An empty cell is not, since it may mean no."""

    @property
    def cells(self) -> pd.Series:
        """The text of each cell, which is missing where a row has no label."""

    def parse_numbers(self) -> pd.Series: ...


class LabelReader(TaskBase):
    MULTI_TARGET_TASK: ClassVar[str | None] = None
    """The name of the task that takes over if there are several target columns. None refuses them."""

    @classmethod
    @abstractmethod
    def from_column(cls, schema: Schema, column: TargetColumn) -> tuple[Self, list[str]]:
        """Return the task with `schema` completed from the training file's `column`, and notes for the user."""

    @abstractmethod
    def read_labels(self, column: TargetColumn) -> tuple[np.ndarray, list[str]]:
        """Return the labels in `column`, and notes for the user."""

    @abstractmethod
    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        """Return the metric and the other fields of the schema that suit `labels`, each with its evidence."""

    @abstractmethod
    def validate_settings(self, labels: np.ndarray) -> None:
        """Raise `SettingError` if a setting in the schema does not suit this task or the training `labels`."""

    def _reject_class_settings(self, hint: str = "Remove it.") -> None:
        """Raise `SettingError` if `balance` or `positive` is set."""
        for key in ("balance", "positive"):
            if getattr(self.schema, key):
                raise SettingError(f"requires task 'classification', got {self.schema.task!r}. {hint}", key)

    @abstractmethod
    def get_labeled_mask(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each row has at least one label, and so can be scored. A competition's test rows have none."""

    @abstractmethod
    def compute_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's stratum for a stratified split."""

    @abstractmethod
    def compute_label_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the distance between the labels `first` and `second` of each row, on a scale robust to outliers."""

    @abstractmethod
    def summarize_labels(self, labels: np.ndarray) -> LabelSummary:
        """Return the distribution of `labels`, for summary.json."""


def has_fractions(column: TargetColumn) -> bool:
    return column.is_numeric and bool((column.parse_numbers().dropna() % 1 != 0).any())


def describe_missing_labels(is_missing: np.ndarray) -> list[str]:
    """Return a note for the user if some rows of `is_missing` are only partly missing."""
    row_count = int((is_missing.any(axis=1) & ~is_missing.all(axis=1)).sum())
    return [f"Rows that lack some of the targets, and count only for the others: {row_count:,}."] if row_count else []
