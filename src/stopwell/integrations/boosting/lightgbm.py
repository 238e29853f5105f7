"""The callback for `lightgbm.train`, and for the `fit` of LightGBM's scikit-learn classes."""

from collections import defaultdict

import lightgbm
import numpy as np
from lightgbm.callback import CallbackEnv, EarlyStopException

from stopwell.core.errors import StopwellError
from stopwell.integrations.adapter import get_function_locals
from stopwell.integrations.boosting.base import BoostingCallback
from stopwell.integrations.boosting.validation import PredictionType, score_predictions
from stopwell.stopping.listeners import LISTENERS
from stopwell.stopping.validation import PerRowValidation

CLASS_OBJECTIVES = ("binary", "multiclass", "cross_entropy")
NUMBER_OBJECTIVES = ("regression", "regression_l1", "huber", "fair", "mape", "poisson", "gamma", "tweedie")


class LightGBMStopping(BoostingCallback):
    """Stop LightGBM by Stopwell's rules, and keep the best rounds. Pass it in `callbacks`."""

    LIBRARY_NAME = "LightGBM"
    VALIDATION_ARGUMENTS = "`valid_sets`, or as `eval_X` and `eval_y`"

    @property
    def order(self) -> int:
        """After LightGBM's callbacks that print and record. A property, since LightGBM overrides a class attribute."""
        return 30

    def __call__(self, env: CallbackEnv) -> None:
        booster = env.model
        if not isinstance(booster, lightgbm.Booster):
            raise StopwellError("LightGBMStopping follows one model, so it cannot be used in lightgbm.cv.")
        results = env.evaluation_result_list or []
        evaluations: dict[str, dict[str, float]] = defaultdict(dict)
        for result in results:
            evaluations[result.dataset_name][result.metric_name] = result.metric_value
        if env.iteration == env.begin_iteration:
            _check_training_mode(env)
            self._maximized_metrics = {result.metric_name for result in results if result.maximize}
            self._begin_fit(evaluations, booster._train_data_name, default_metric_index=0)

        if self._record_round(evaluations, env.iteration + 1):
            self._best_results = results
            self._best_predictions = self._get_predictions(booster) if LISTENERS else None
        if self._monitor.stopped or env.iteration + 1 == env.end_iteration:
            round_count = self._get_best_round_count()
            self._end_fit(
                min(round_count * booster.num_model_per_iteration(), booster.num_trees()),
                serialize=lambda: booster.model_to_string(round_count).encode(),
                score_rows=lambda: self._score_rows(booster),
            )
            raise EarlyStopException(round_count - 1, self._best_results)

    def _infer_mode(self, metric: str) -> str:
        return "max" if metric in self._maximized_metrics else "min"

    def _get_dataset(self, booster: lightgbm.Booster) -> lightgbm.Dataset:
        return booster.valid_sets[booster.name_valid_sets.index(self._dataset)]

    def _get_predictions(self, booster: lightgbm.Booster) -> np.ndarray:
        """Return the validation set's current predictions. LightGBM has freed its rows, but passes a metric these."""
        captured = []

        def capture_predictions(predictions: np.ndarray, dataset: lightgbm.Dataset) -> list[tuple[str, float, bool]]:
            captured.append(predictions.copy())
            return []

        booster.eval(self._get_dataset(booster), self._dataset, capture_predictions)
        return captured[0]

    def _score_rows(self, booster: lightgbm.Booster) -> PerRowValidation | None:
        prediction_type = _get_prediction_type(booster)
        if prediction_type is None or self._best_predictions is None:
            return None
        dataset = self._get_dataset(booster)
        labels, weights = (dataset.get_field(name) for name in ("label", "weight"))
        return score_predictions(prediction_type, self._best_predictions, np.asarray(labels), weights)


def _check_training_mode(env: CallbackEnv) -> None:
    if "dart" in (env.params.get(name) for name in ("boosting", "boosting_type", "boost")):
        raise StopwellError("dart rescales earlier trees in each round, so the best round cannot be restored.")
    callbacks = get_function_locals(lightgbm.train).get("callbacks_after_iter", ())
    if any(isinstance(callback, lightgbm.callback._EarlyStoppingCallback) for callback in callbacks):
        raise StopwellError(
            "LightGBM's own early stopping would end training without LightGBMStopping. Remove "
            "`lightgbm.early_stopping` and `early_stopping_rounds`, and pass `Patience(rounds)` as a rule."
        )


def _get_prediction_type(booster: lightgbm.Booster) -> PredictionType | None:
    objective = booster.dump_model(num_iteration=1).get("objective", "").partition(" ")[0]
    if objective in CLASS_OBJECTIVES:
        return "probabilities"
    return "numbers" if objective in NUMBER_OBJECTIVES else None
