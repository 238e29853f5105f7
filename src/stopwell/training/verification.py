"""Check that a model's weights reproduce the validation loss that is reported for them."""

import math
from collections.abc import Callable

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.records.run import Member
from stopwell.tasks import Task
from stopwell.training.data import Examples

RELATIVE_TOLERANCE = 0.02
"""For a loss that is recomputed on another device, or at another precision."""
ABSOLUTE_TOLERANCE = 1e-4


def verify_reported_loss(
    member: Member, task: Task, valid: Examples, scores: np.ndarray, predict: Callable[[], np.ndarray]
) -> None:
    """Raise unless `scores`, from the weights that `member` keeps, have the `valid_loss` of its best check.

    `predict` computes `scores` again. A network that is random at inference cannot be checked, and passes.
    """
    best_step = member.outcome.best_step if member.outcome else None
    reported = next((point["valid_loss"] for point in member.curve if point["step"] == best_step), None)
    if reported is None:
        return
    with np.errstate(all="ignore"):
        actual = task.compute_metrics(scores, valid.labels, None, weights=valid.weights)["loss"]
    if math.isclose(actual, reported, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE):
        return
    if np.array_equal(predict(), scores):
        raise StopwellError(
            f"the weights of step {best_step} were validated with a loss of {reported:.6g}, but give {actual:.6g} once "
            "restored. A network must keep all the state that training changes in its parameters or buffers."
        )
