"""The backend of linear models. It fits with scikit-learn's solvers, and stores only their coefficients."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.metrics.weights import RowWeights, select_weights
from stopwell.models.backends.base import ModelSpec, Steps
from stopwell.models.estimator_backend import EstimatorBackend
from stopwell.models.linear import Linear
from stopwell.models.missing_labels import select_labeled_rows

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

ABSENT_CLASS_LOGIT = -12.0
"""The output for a class or label that no training row has."""
MIN_PENALTY = 1e-9


class LinearBackend(EstimatorBackend):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._family = spec.get_family(Linear)
        self.penalty = self._family.l2
        self._warm_solvers: dict[int, BaseEstimator] = {}
        """By column of labels, the solvers that can start from their previous solution."""

    @property
    def _uses_margin(self) -> bool:
        return self._family.margin and self.spec.features.task.loss_name == "cross_entropy"

    def _select_solver(self, column_index: int, inputs: Inputs, total_weight: float) -> BaseEstimator:
        """Return the solver for the task's loss at the current penalty. `total_weight` is the sum over the rows."""
        from sklearn import linear_model, svm

        loss_name = self.spec.features.task.loss_name
        seed = self.spec.seed
        if loss_name == "squared":
            return linear_model.Ridge(self.penalty)
        if loss_name == "absolute":
            return svm.LinearSVR(C=1 / self.penalty, tol=0.01, max_iter=200, random_state=seed)
        if loss_name in ("poisson", "tweedie"):
            power = 1 if loss_name == "poisson" else 1.5
            solver = linear_model.TweedieRegressor(power=power, link="log", max_iter=300, warm_start=True)
            return self._warm_solvers.setdefault(column_index, solver).set_params(alpha=self.penalty / total_weight)
        if self._uses_margin:
            return svm.LinearSVC(C=1 / self.penalty, tol=0.05, dual=True, random_state=seed)
        if loss_name == "binary" and sparse.issparse(inputs):  # the fastest solver, since each label needs a solve
            return linear_model.LogisticRegression(
                C=1 / self.penalty, solver="liblinear", dual=True, tol=0.1, random_state=seed
            )
        solver = linear_model.LogisticRegression(max_iter=300, warm_start=True)
        return self._warm_solvers.setdefault(column_index, solver).set_params(C=1 / self.penalty)

    def _fit_column(self, column_index: int, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> np.ndarray:
        """Fit one column of `labels`, and return a row for each of its outputs: coefficients, then the intercept."""
        task = self.spec.features.task
        inputs, labels, weights = select_labeled_rows(inputs, labels, weights, task.loss_name)
        if task.loss_name == "binary" and not np.ptp(labels):
            intercept = -ABSENT_CLASS_LOGIT if labels[0] else ABSENT_CLASS_LOGIT
            return np.append(np.zeros(inputs.shape[1]), intercept)[None]

        solver = self._select_solver(column_index, inputs, len(labels) if weights is None else weights.sum())
        solver.fit(inputs, labels, sample_weight=weights)
        solution = np.column_stack([np.atleast_2d(solver.coef_), np.atleast_1d(solver.intercept_)])
        if task.loss_name != "cross_entropy":
            return solution

        if len(solution) == 1:  # Of two classes, the solver gives only the second's logit.
            solution = np.vstack([0 * solution, solution])
        coefficients = np.zeros((task.outputs, solution.shape[1]))
        coefficients[:, -1] = ABSENT_CLASS_LOGIT
        coefficients[solver.classes_] = solution
        return coefficients

    def fit(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights = None) -> Arrays:
        # Class weights shift a logit by their logarithm, but a margin by an unknown amount. So a support vector machine
        # is fitted without them, and their logarithm is added to its bias.
        class_weights = self.spec.features.task.class_weights if self._uses_margin else None
        if class_weights is not None and weights is not None:
            weights = weights / class_weights[labels]
        label_columns = labels.reshape(len(labels), -1).T
        with warnings.catch_warnings(action="ignore"):  # validation judges a solution that has not converged
            coefficients = np.vstack(
                [self._fit_column(index, inputs, column, weights) for index, column in enumerate(label_columns)]
            )
        bias = coefficients[:, -1] + (0 if class_weights is None else np.log(class_weights))
        return {"kernel": np.ascontiguousarray(coefficients[:, :-1].T, np.float32), "bias": bias.astype(np.float32)}

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        step_indices = np.arange(steps.first_step, steps.first_step + len(steps.learning_rates))
        penalties = self._family.l2 / self._family.weakening**step_indices
        self.penalty = max(float(penalties[-1]), MIN_PENALTY)
        self.arrays = self.fit(steps.inputs, steps.labels[0], select_weights(steps.weights, 0))
        return {"penalty": penalties}

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        return inputs @ self.arrays["kernel"] + self.arrays["bias"]
