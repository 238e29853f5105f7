"""A competition's sample submission: its columns, its ids, and the type of prediction that it expects."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.records.formats import VersionedRecord

PredictionType = Literal["label", "number", "probability"]


@dataclass(frozen=True)
class SampleSubmission:
    columns: list[str]
    id_column: str | None
    ids: list[str]
    answer: PredictionType
    classes: list[str]
    """The class or the target of each prediction column. It is empty if there is only one such column."""

    def find_row_order(self, row_ids: np.ndarray | None, row_count: int) -> np.ndarray:
        """Return the index of the test row for each sample row: by id, or by position if either side has no ids."""
        if len(self.ids) != row_count:
            raise StopwellError(f"the sample has {len(self.ids):,} rows, but there are {row_count:,} test rows.")
        if row_ids is None or self.id_column is None:
            return np.arange(row_count)
        test_ids = list(map(str, row_ids))
        if test_ids == self.ids:
            return np.arange(row_count)
        indices = {row_id: index for index, row_id in enumerate(test_ids)}
        if missing_ids := [row_id for row_id in self.ids if row_id not in indices]:
            raise StopwellError(
                f"{len(missing_ids):,} of the sample's ids, such as {missing_ids[0]!r}, are not among the test rows'."
            )
        if len(set(self.ids)) < row_count:
            raise StopwellError("the sample repeats an id, and its order is not that of the test rows.")
        return np.array([indices[row_id] for row_id in self.ids])


class SourceDetails(VersionedRecord):
    """The loader's notes on a dataset's files, and its sample submission."""

    FORMAT = "source"

    notes: list[str]
    sample: SampleSubmission | None
