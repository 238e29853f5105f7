"""How a task interprets a sample submission, and writes its decisions as the cells of a file."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain

import numpy as np

from stopwell.records.sample_submission import PredictionType, SampleSubmission
from stopwell.tasks.interfaces.base import TaskBase
from stopwell.tasks.interfaces.labels import TargetColumn


class SubmissionFormatter(TaskBase):
    @abstractmethod
    def parse_sample_submission(
        self, columns: Sequence[TargetColumn], metric: str | None
    ) -> tuple[PredictionType, list[str]]:
        """Return the `answer` and `classes` of a sample submission whose columns, apart from the ids, are `columns`.

        `metric` is None unless the user has set it.
        """

    @abstractmethod
    def get_default_submission_format(self) -> tuple[list[str], PredictionType, list[str]]:
        """Return the column names, `answer` and `classes` for a dataset that has no sample submission."""

    @abstractmethod
    def format_labels(self, labels: np.ndarray) -> list[str]:
        """Return one cell for each row of `labels`, or of decisions."""

    def format_columns(self, labels: np.ndarray) -> dict[str, list[str]]:
        """Return the cells of `labels`, or of decisions, by the training file's target columns."""
        return {self.schema.target: self.format_labels(labels)}

    def format_submission(self, sample: SampleSubmission, scores: np.ndarray, decisions: np.ndarray) -> list[list[str]]:
        """Return the cells of each column of `sample`, apart from the ids."""
        if sample.answer == "probability":
            probabilities = self.compute_probabilities(scores)
            return [format_numbers(probabilities[name]) for name in sample.classes]
        columns = self.format_columns(decisions)
        return [columns[name] for name in sample.classes or columns]

    def find_unknown_labels(self, sample: SampleSubmission, columns: list[list[str]]) -> set[str]:
        """Return the labels in the submission's `columns` that the training file does not have."""
        if sample.answer != "label":
            return set()
        return set(chain.from_iterable(columns)) - set(self.classes)


def format_numbers(values: np.ndarray) -> list[str]:
    """Return the shortest text for each of `values` that parses back to it exactly."""
    return [repr(value).removesuffix(".0") for value in values.tolist()]


def get_probability_column_names(task: TaskBase) -> list[str]:
    """Return a column name for each class's probability that differs from the names of the target columns."""
    if task.schema.target_columns == task.classes:
        return [f"{name} probability" for name in task.classes]
    return list(task.classes)
