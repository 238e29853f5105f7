"""The mean curve of an experiment's members, as far as it is determined while some of them still train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stopwell.records.run import Point


@dataclass
class MemberCurve:
    points: dict[int, Point] = field(default_factory=dict)
    """By step. Each has the `seconds` since the member began."""
    kept_step: int | None = None
    """The step of the kept weights, once the member has finished."""

    def interpolate(self, name: str, steps: list[int]) -> np.ndarray:
        """Return `name` at `steps`. Past its end, a member counts with its kept weights and its total time."""
        known_steps = sorted(self.points)
        values = np.array([self.points[step].get(name) for step in known_steps], float)
        final_value = None
        if self.kept_step is not None and name != "seconds":
            final_value = values[known_steps.index(self.kept_step)]
        return np.interp(steps, known_steps, values, right=final_value)


def compute_mean_curve(members: Sequence[MemberCurve]) -> list[Point]:
    """Return the mean of each score and of `seconds`, up to the last step that every unfinished member has reached.

    MLflow cannot change a point, so later progress only appends to the result. The steps are those of the first
    member, and past its end those of the next member that went further.
    """
    if not all(member.points for member in members):
        return []
    last_step = min((max(member.points) for member in members if member.kept_step is None), default=math.inf)
    curve: list[Point] = []
    for member in members:
        previous_step = curve[-1]["step"] if curve else -1
        steps = [step for step in sorted(member.points) if previous_step < step <= last_step]
        curve += [{"step": step, "epoch": member.points[step]["epoch"]} for step in steps]
        if max(member.points) > last_step:
            break
    first_point = members[0].points[min(members[0].points)]
    steps = [point["step"] for point in curve]
    for name in ("seconds", *(name for name in first_point if name.startswith(("train_", "valid_")))):
        # Summed member by member, so that rounding does not depend on the number of steps.
        means = sum(member.interpolate(name, steps) for member in members) / len(members)
        for point, mean in zip(curve, np.asarray(means).tolist(), strict=True):
            point[name] = mean
    return curve
