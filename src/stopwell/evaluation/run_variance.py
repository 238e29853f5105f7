"""Estimate from a run's validation curve how much its score depends on where it stopped."""

import math
from collections import defaultdict

import numpy as np

from stopwell.records.run import Member

CHECK_COUNT = 9


def estimate_check_deviations(members: list[Member]) -> dict[str, float]:
    """Return, by metric, the standard deviation between the last checks of one seed's member or of its folds' mean.

    Noise on a flat curve steps up as much as down, and the mean square of each direction estimates its variance. The
    lower of the two is used, so that neither steady improvement nor steady overfitting counts as noise.
    """
    variances = defaultdict[str, list[float]](list)
    for member in members:
        names = {name for point in member.curve for name in point if name.startswith("valid_")}
        for name in names:
            values = np.array([point[name] for point in member.curve if name in point], float)[-CHECK_COUNT:]
            steps = np.diff(values[np.isfinite(values)])
            if len(steps) > 1:
                variance = min((steps.clip(min=0) ** 2).mean(), (steps.clip(max=0) ** 2).mean())
                variances[name.removeprefix("valid_")].append(variance)
    return {name: math.sqrt(np.mean(values) / len(members)) for name, values in variances.items()}
