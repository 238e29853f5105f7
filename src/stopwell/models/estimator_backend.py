"""The backend of a model that fits in one call, such as a scikit-learn estimator. Its run is a single step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.metrics.weights import RowWeights, select_weights
from stopwell.models.backends.base import PREDICTION_BATCH_SIZE, LayerSummary, ModelSpec, Steps, iter_batches


class EstimatorBackend(ABC):
    """A backend whose weights are the named arrays that `fit` returns, which it keeps in `arrays`.

    It also implements the stopper's `Weights` protocol, where the average is the same as the live weights.
    """

    precision = "fp64"
    device = "cpu"

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.weights = self
        self.arrays: Arrays = {}

    @abstractmethod
    def fit(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> Arrays:
        """Fit the model, and return all the arrays that `predict_batch` needs.

        Args:
            inputs: The prepared training rows, as a NumPy array or a SciPy CSR matrix.
            labels: A class index or a number for each row, or a row of them for a multi-output task.
            weights: The weight of each row's loss, or None for equal weights.
        """

    @abstractmethod
    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        """Return a row of outputs, such as logits, for each row of `inputs`, computed from `self.arrays`."""

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        self.arrays = self.fit(steps.inputs, steps.labels[0], select_weights(steps.weights, 0))
        return {}

    def predict(self, inputs: Inputs, warp: np.ndarray | None = None) -> np.ndarray:
        batches = iter_batches(inputs, self.spec.features, 16 * PREDICTION_BATCH_SIZE)
        return np.concatenate([self.predict_batch(batch) for batch in batches])

    def export_weights(self) -> Arrays:
        return self.arrays

    def load_weights(self, arrays: Arrays) -> None:
        self.arrays = arrays

    get = get_average = export_weights
    set = set_average = load_weights

    def update_average(self, ema_rate: float) -> None: ...  # noqa: B027

    def update_batch_norm(self, batches: Iterable[Inputs]) -> None: ...  # noqa: B027

    def summarize_layers(self) -> list[LayerSummary]:
        return [LayerSummary(name, array.shape, array.size) for name, array in self.arrays.items()]
