"""The backend of the user's estimator. It predicts with the copy that it has stored and loaded again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator

from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.features.skops_storage import load_fitted, serialize_fitted
from stopwell.metrics.weights import RowWeights
from stopwell.models.backends.base import LayerSummary, ModelSpec
from stopwell.models.estimator_backend import EstimatorBackend
from stopwell.models.estimators.args import build_estimator
from stopwell.models.estimators.checks import get_weight_parameter, needs_classifier
from stopwell.models.estimators.family import Estimator
from stopwell.models.estimators.inputs import FrameCategories, convert_inputs, fit_frame_categories, take_rows
from stopwell.models.estimators.traits import configure_estimator, is_classifier, iterate_components, needs_all_targets
from stopwell.models.frameworks import translate_import_errors
from stopwell.models.missing_labels import select_labeled_rows
from stopwell.tasks.regression import Regression

PSEUDOCOUNT = 0.1
"""Divided by the number of training rows, it is added to each probability, so that no log loss is infinite."""
MIN_MEAN_FRACTION = 1e-3
"""The lowest predicted count, as a fraction of the mean. The deviance of a prediction of 0 is infinite."""
FLOAT32_RESOLUTION = 1e-6


class UserEstimatorBackend(EstimatorBackend):
    """One estimator for each column of labels, or one for all columns if it cannot fit a single one.

    The array `estimator.0` holds the first. A classifier also has `classes.0`, the encoded label of each of its
    classes, and has no estimator if that is a single class.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._family = spec.get_family(Estimator)
        self._task = spec.features.task
        self._column_count = self._task.outputs if self._task.is_multi_output else 1
        # An estimator learns a number in the target's own units, for which its parameters were chosen.
        scales = self._task.scales if isinstance(self._task, Regression) else [[0.0, 1.0]] * self._column_count
        self._centres, self._spreads = np.array(scales).T
        self._loaded_arrays: Arrays | None = None
        self._estimators: dict[str, BaseEstimator] = {}

    def fit(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> Arrays:
        prototype = build_estimator(self._family)
        weights = self._remove_balance_weights(labels, weights)
        label_matrix = labels.reshape(len(labels), -1)
        categories = fit_frame_categories(prototype, inputs)
        arrays = {
            "row_count": np.array([len(labels)]),
            "categories": np.frombuffer(json.dumps(categories).encode(), np.uint8),
        }
        fits_classes = needs_classifier(self._task) or is_classifier(prototype)
        if needs_all_targets(prototype):
            if np.isnan(label_matrix).any():
                raise SettingError(f"{self._family.use} fits all targets at once, so no label may be missing.", "model")
            targets = label_matrix.astype(int) if fits_classes else self._unscale_labels(label_matrix, slice(None))
            return arrays | {"estimator.all": self._fit_estimator(inputs, categories, targets, weights)}

        for index, column in enumerate(label_matrix.T):
            row_indices, column_labels, column_weights = select_labeled_rows(
                np.arange(len(column)), column, weights, self._task.loss_name
            )
            if fits_classes:
                arrays[f"classes.{index}"], targets = np.unique(column_labels, return_inverse=True)
                if not targets.any():
                    continue
            else:
                targets = self._unscale_labels(column_labels, index)
            rows = inputs if len(row_indices) == len(column) else take_rows(inputs, row_indices)
            arrays[f"estimator.{index}"] = self._fit_estimator(rows, categories, targets, column_weights)
        return arrays

    def _remove_balance_weights(self, labels: np.ndarray, weights: RowWeights) -> RowWeights:
        """Return the user's share of `weights`, or None if it is uniform.

        The task subtracts the logarithm of its balancing weights from each logit. They shift a forest's logits by
        another amount, so the estimator is fitted without them, and `predict_batch` adds that logarithm.
        """
        if weights is None:
            return None
        if self._task.class_weights is not None:
            weights = weights / self._task.class_weights[labels]
        return None if np.allclose(weights, weights[0], rtol=10 * FLOAT32_RESOLUTION, atol=0) else weights.astype(float)

    def _unscale_labels(self, labels: np.ndarray, columns: int | slice) -> np.ndarray:
        centres = self._centres[columns]
        values = labels.astype(float) * self._spreads[columns] + centres
        # A label of 0 must not come back slightly negative, which a Poisson loss rejects.
        return np.where(np.abs(values) < FLOAT32_RESOLUTION * np.abs(centres), 0.0, values)

    def _fit_estimator(
        self, inputs: Inputs, categories: FrameCategories, targets: np.ndarray, weights: RowWeights
    ) -> np.ndarray:
        """Fit a new estimator, and return it serialised."""
        seed = self.spec.seed or 0
        estimator = build_estimator(self._family)
        configure_estimator(estimator, seed)
        np.random.seed(seed)  # for what has no `random_state` parameter, such as a shuffling splitter
        fit_arguments = {} if weights is None else {get_weight_parameter(self._family, estimator): weights}
        with self._translate_errors("be fitted", inputs):
            estimator.fit(convert_inputs(estimator, inputs, categories), targets, **fit_arguments)
        return np.frombuffer(serialize_fitted(estimator, self._family.use, "model"), np.uint8)

    @contextmanager
    def _translate_errors(self, action: str, inputs: Inputs) -> Iterator[None]:
        try:
            yield
        except MemoryError, FileNotFoundError:
            raise
        except Exception as error:
            if isinstance(inputs, pd.DataFrame):
                hint = "It was given the table as a DataFrame. `network: {inputs: encoded}` gives it only numbers."
            else:
                hint = "It was given a matrix of scaled numbers. `network: {inputs: table}` gives it the DataFrame."
            reason = str(error).partition("Stack trace")[0].strip()
            raise StopwellError(
                f"{self._family.use} could not {action}: {type(error).__name__}: {reason}\n{hint}"
            ) from error

    def _load_estimators(self) -> dict[str, BaseEstimator]:
        if self._loaded_arrays is not self.arrays:
            with translate_import_errors():
                self._estimators = {
                    name: load_fitted(array.tobytes(), self._family.use, "model")
                    for name, array in self.arrays.items()
                    if name.startswith("estimator.")
                }
            self._loaded_arrays = self.arrays
        return self._estimators

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        estimators = self._load_estimators()
        categories = json.loads(self.arrays["categories"].tobytes())
        with self._translate_errors("predict", inputs):
            if "estimator.all" in estimators:
                joint_estimator = estimators["estimator.all"]
                values = self._predict_all_columns(joint_estimator, convert_inputs(joint_estimator, inputs, categories))
            else:
                values = np.column_stack(
                    [
                        self._predict_column(estimators.get(f"estimator.{index}"), index, inputs, categories)
                        for index in range(self._column_count)
                    ]
                )
        if not np.isfinite(values).all():
            raise StopwellError(f"{self._family.use} predicted a value that is not finite.")
        return self._convert_to_outputs(values)

    def _predict_all_columns(self, estimator: BaseEstimator, inputs: Inputs) -> np.ndarray:
        """Return each target's number, or each label's probability."""
        if not needs_classifier(self._task) or not hasattr(estimator, "predict_proba"):
            return np.asarray(estimator.predict(inputs), float)
        probabilities = estimator.predict_proba(inputs)
        if isinstance(probabilities, list):  # a matrix for each label, with a column for each of its classes
            return np.column_stack(list(map(np.matmul, probabilities, estimator.classes_, strict=True)))
        return probabilities

    def _predict_column(
        self, estimator: BaseEstimator | None, index: int, inputs: Inputs, categories: FrameCategories
    ) -> np.ndarray:
        """Return the probability of each of the task's classes, or else the expected value of the column `index`."""
        classes = self.arrays.get(f"classes.{index}")
        if estimator is None:
            probabilities = np.ones((inputs.shape[0], 1))
        elif classes is None:
            return np.asarray(estimator.predict(convert_inputs(estimator, inputs, categories)), float)
        else:
            probabilities = _predict_probabilities(
                estimator, convert_inputs(estimator, inputs, categories), len(classes)
            )
        if self._task.loss_name != "cross_entropy":
            return probabilities @ classes
        class_probabilities = np.zeros((len(probabilities), self._task.outputs))
        class_probabilities[:, classes] = probabilities
        return class_probabilities

    def _convert_to_outputs(self, values: np.ndarray) -> np.ndarray:
        """Return the estimators' probabilities or numbers on the scale of the task's loss."""
        smoothing = PSEUDOCOUNT / self.arrays["row_count"][0]
        match self._task.loss_name:
            case "cross_entropy":
                class_weights = self._task.class_weights
                return np.log(values + smoothing) + (0 if class_weights is None else np.log(class_weights))
            case "binary":
                probabilities = values.clip(0, 1)
                return np.log((probabilities + smoothing) / (1 - probabilities + smoothing))
            case "poisson" | "tweedie":
                return np.log(np.maximum(values / self._spreads, MIN_MEAN_FRACTION))
        return (values - self._centres) / self._spreads

    def summarize_layers(self) -> list[LayerSummary]:
        """Return a line for each step or nested estimator. An arbitrary estimator has no count of parameters."""
        first_estimator = next(iter(self._load_estimators().values()), None)
        return [LayerSummary(type(component).__name__, (), 0) for component in iterate_components(first_estimator)]


def _predict_probabilities(classifier: BaseEstimator, inputs: Inputs, class_count: int) -> np.ndarray:
    """Return a column for each class, from margins or labels if need be. Validation then fits their temperature."""
    if hasattr(classifier, "predict_proba"):
        return np.asarray(classifier.predict_proba(inputs), float)
    if hasattr(classifier, "decision_function") and getattr(classifier, "decision_function_shape", None) != "ovo":
        margins = np.asarray(classifier.decision_function(inputs), float)
        return softmax(np.column_stack([0 * margins, margins]) if margins.ndim == 1 else margins, axis=1)
    labels = np.ravel(classifier.predict(inputs))
    if not np.isin(labels, range(class_count)).all():
        raise ValueError("predict must return the class indices that fit was given.")
    return np.eye(class_count)[labels.astype(int)]
