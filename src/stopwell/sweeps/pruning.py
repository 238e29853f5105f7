"""Prune a trial whose live curve lags behind the others', by successive halving.

Trials validate at different steps and stop at different epochs. So the rungs follow from the length of the first
trials, curves are interpolated, and one that has ended keeps its best value. Optuna's pruners need common steps.

In each function, `name` is the key of the compared value in a point, and `sign` is -1 if higher values are better.
"""

import math

import numpy as np

from stopwell.records.run import Point

MIN_REFERENCE_TRIALS = 3
FIRST_RUNG_FRACTION = 1 / 8
"""The first rung, as a fraction of the median length of the first finished trials. Each later one is twice as far."""
SURVIVING_FRACTION = 1 / 3
WORST_VALUE = 1e300

type Curve = list[Point]


def compute_running_best(curve: Curve, name: str, sign: int) -> np.ndarray:
    """Return the best signed value up to each point of `curve`. It is `WORST_VALUE` until a value is finite."""
    values = sign * np.array([point.get(name) for point in curve], float)
    return np.minimum.accumulate(np.where(np.isfinite(values), values, WORST_VALUE))


def compute_mean_best(curves: list[Curve], name: str, sign: int) -> float:
    """Return the mean over `curves` of each one's best signed value."""
    return float(np.mean([compute_running_best(curve, name, sign)[-1] for curve in curves]))


def is_curve_lagging(
    curve: Curve, finished_curves: list[Curve], pruned_curves: list[Curve], name: str, sign: int
) -> bool:
    """Return whether, at the last rung that `curve` has passed, it is not among the best of all that reached it."""
    if len(finished_curves) < MIN_REFERENCE_TRIALS:
        return False
    final_epochs = [finished_curve[-1]["epoch"] for finished_curve in finished_curves[:MIN_REFERENCE_TRIALS]]
    first_rung = FIRST_RUNG_FRACTION * float(np.median(final_epochs))
    if curve[-1]["epoch"] < first_rung:
        return False
    rung = first_rung * 2 ** math.floor(math.log2(curve[-1]["epoch"] / first_rung))

    def interpolate_at_rung(points: Curve) -> float:
        return float(np.interp(rung, [point["epoch"] for point in points], compute_running_best(points, name, sign)))

    competitors = finished_curves + [points for points in pruned_curves if points[-1]["epoch"] >= rung]
    threshold = np.quantile([interpolate_at_rung(points) for points in competitors], SURVIVING_FRACTION)
    return bool(interpolate_at_rung(curve) > threshold)


def is_member_mean_lagging(curves: list[Curve], other_trials: list[list[Curve]], name: str, sign: int) -> bool:
    """Return whether the mean best of `curves` is worse than the median over the same members of `other_trials`.

    This is for folds or seeds, whose single curves are too noisy. The rungs are after 1, 2, 4 ... members.
    """
    member_count = len(curves)
    competitor_means = [
        compute_mean_best(other_curves[:member_count], name, sign)
        for other_curves in other_trials
        if len(other_curves) >= member_count
    ]
    is_at_rung = member_count.bit_count() == 1
    if not is_at_rung or len(competitor_means) < MIN_REFERENCE_TRIALS:
        return False
    return compute_mean_best(curves, name, sign) > float(np.median(competitor_means))
