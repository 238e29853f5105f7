"""What all the interfaces of a task share: the schema, and what is predicted."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from stopwell.records.schema import Schema


@dataclass(frozen=True)
class TaskBase(ABC):
    schema: Schema

    @property
    @abstractmethod
    def description(self) -> str:
        """What is predicted, as a noun phrase such as `a number`."""

    @property
    def classes(self) -> list[str]:
        """The classes or labels that have a probability. Empty for a numeric target."""
        return self.schema.classes

    @property
    def is_multi_output(self) -> bool:
        """Whether labels and decisions have a column for each of `schema.targets`."""
        return bool(self.schema.targets)

    def compute_probabilities(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return a column of probabilities for each of `classes`."""
        return {}
