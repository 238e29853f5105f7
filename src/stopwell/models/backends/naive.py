"""The backend of the seasonal naive forecast."""

import numpy as np

from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.features.forecasting.features import ForecastFeatures, ForecastMatrix
from stopwell.metrics.weights import RowWeights
from stopwell.models.estimator_backend import EstimatorBackend


class NaiveBackend(EstimatorBackend):
    @property
    def features(self) -> ForecastFeatures:
        assert isinstance(self.spec.features, ForecastFeatures)
        return self.spec.features

    def fit(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> Arrays:
        return {"season": np.array(self.features.panel.seasons[:1])}

    def predict_batch(self, inputs: ForecastMatrix) -> np.ndarray:
        return self.features.to_outputs(inputs, inputs.lags.naive_forecasts)

    def predict(self, inputs: ForecastMatrix, warp: np.ndarray | None = None) -> np.ndarray:
        """All of `inputs` are one batch, since a batch of encoded rows lacks their series and times."""
        return self.predict_batch(inputs)
