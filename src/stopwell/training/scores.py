"""One member's scores, which training and prediction compute in the same way."""

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.features.base import Features, Inputs
from stopwell.models.backends.base import Backend
from stopwell.training.settings import Experiment


def compute_member_scores(
    backend: Backend, features: Features, inputs: Inputs, temperature: float, experiment: Experiment
) -> np.ndarray:
    """Return the scores of `inputs`, averaged with those of their augmented views under `test_augment`."""
    warps = experiment.augment.get_test_warps(experiment.test_augment, features.shape)
    view_outputs = [features.decode_outputs(inputs, backend.predict(inputs, warp)) for warp in (None, *warps)]
    view_scores = [features.task.compute_scores(outputs, temperature) for outputs in view_outputs]
    is_finite = np.isfinite(view_scores).all(axis=(0, 2))
    if not is_finite.all():
        raise StopwellError(f"the model's output for row {is_finite.argmin() + 1} is not finite.")
    return features.task.combine_scores(view_scores)
