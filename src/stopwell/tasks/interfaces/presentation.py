"""How a task describes predictions and errors in reports and explanations."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from stopwell.tasks.interfaces.scoring import PredictionScorer

type RowLabel = np.ndarray | np.number | float
"""The label or the decision of one row, which is an array if the task has several outputs."""
type ConfusionIndices = tuple[np.ndarray, np.ndarray, list[str]]
type ChartArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Scores, decisions and labels."""


class ResultPresenter(PredictionScorer):
    CHARTS: ClassVar[tuple[str, ...]]
    """Names in `reporting.charts`."""
    MISTAKES_TITLE: ClassVar[str]
    """The heading for the rows of `find_worst_mistakes`."""

    @property
    @abstractmethod
    def error_name(self) -> str:
        """The name of the mean of `compute_row_errors`."""

    @abstractmethod
    def compute_row_errors(self, decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the error of each row's decision."""

    @abstractmethod
    def describe_label(self, label: RowLabel) -> str: ...

    @abstractmethod
    def describe_performance(self, decisions: np.ndarray, labels: np.ndarray) -> str:
        """Return sentences on the quality of `decisions`, in the target's units. They call the rows `them`."""

    @abstractmethod
    def find_worst_mistakes(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, max_count: int
    ) -> dict[int, str]:
        """Return a description of the decision by row index, for at most `max_count` rows, the worst first."""

    @abstractmethod
    def get_confusion_indices(self, decisions: np.ndarray, labels: np.ndarray) -> ConfusionIndices:
        """Return the predicted and the actual indices into a confusion matrix, and the name of each index."""

    def iterate_chart_views(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray
    ) -> Iterator[tuple[str, Self, ChartArrays]]:
        """Yield a suffix for the chart names, a task and its arrays, for each set of `CHARTS` to draw."""
        yield "", self, (scores, decisions, labels)

    def compute_outcomes(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return the quantities that an explanation attributes: each class's probability, or each target's value."""
        return self.compute_probabilities(scores) or dict(zip(self.schema.target_columns, scores.T, strict=True))
