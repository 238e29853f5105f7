"""The object that `stopwell.track` gives to a user's script."""

import os
from typing import SupportsFloat

from numpy.typing import ArrayLike

from stopwell.core.errors import StopwellError, format_unknown_choice
from stopwell.tracking.script_recorder import SPLITS, ScriptRecorder


class Run:
    """A tracked run. In any process but the first of several, it accepts the same calls and writes nothing."""

    def __init__(self, recorder: ScriptRecorder) -> None:
        self._recorder = recorder

    def log(self, step: int, **values: SupportsFloat) -> None:
        """Add a point to the curve of each of `values`. It is on disk when this returns.

        Args:
            step: The position on the curves, an integer of 0 or more.
            **values: A number or a tensor of one element for each curve, under any name but `seed` and `step`.
        """
        self._recorder.write_entry(step, values)

    def score(
        self,
        split: str,
        ids: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        probabilities: ArrayLike | None = None,
        predictions: ArrayLike | None = None,
        losses: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> dict[str, float]:
        """Score all the rows of `split` at once, and return their metrics. A later call replaces the scores.

        Pass exactly one of `logits`, `probabilities`, `predictions` and `losses`.

        Args:
            split: "valid" or "test".
            ids: A unique id for each row, by which a diff pairs the rows of two runs in any order.
            labels: The true class or number of each row. `losses` need none.
            logits: The unnormalized scores, with a column for each class.
            probabilities: A column for each class or, with two classes, the probability of the second.
            predictions: The predicted class or number of each row.
            losses: The loss of each row, as for a language model.
            classes: The class of each column. By default the columns are 0, 1, 2 ..., or else the sorted labels.
            groups: The group of each row, for rows that are not independent, such as one patient's.
        """
        if split not in SPLITS:
            raise StopwellError(format_unknown_choice("split", split, SPLITS))
        outputs = {"logits": logits, "probabilities": probabilities, "predictions": predictions, "losses": losses}
        return self._recorder.score_split(split, ids, labels, groups, classes, outputs)

    def keep(self, path: str | os.PathLike[str]) -> None:
        """Store a copy of a file or a directory with the run.

        Args:
            path: What to copy, as it is now. It must not contain the run's own directory.
        """
        self._recorder.copy_artifact(path)
