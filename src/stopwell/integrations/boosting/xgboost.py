"""The callback for `xgboost.train`, and for the `callbacks` parameter of XGBoost's scikit-learn classes."""

import json

import xgboost
from xgboost.callback import CallbackContainer, TrainingCallback

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject
from stopwell.integrations.adapter import get_function_locals
from stopwell.integrations.boosting.base import BoostingCallback
from stopwell.integrations.boosting.validation import convert_logits, score_predictions
from stopwell.stopping.validation import PerRowValidation

CLASS_OBJECTIVES = ("binary:logistic", "multi:softprob", "multi:softmax")
NUMBER_OBJECTIVES = (
    "reg:squarederror",
    "reg:squaredlogerror",
    "reg:absoluteerror",
    "reg:pseudohubererror",
    "reg:gamma",
    "reg:tweedie",
    "count:poisson",
)
MAXIMIZED_METRICS = ("auc", "aucpr", "pre", "map", "ndcg", "ams", "interval-regression-accuracy")
MINIMIZED_METRICS = ("rmse", "rmsle", "mae", "mape", "mphe", "logloss", "mlogloss", "error", "merror", "quantile")


class XGBoostStopping(BoostingCallback, TrainingCallback):
    """Stop XGBoost by Stopwell's rules, and keep the best rounds. Pass it in `callbacks`."""

    LIBRARY_NAME = "XGBoost"
    VALIDATION_ARGUMENTS = "`evals`, or as `eval_set`"

    def before_training(self, model: xgboost.Booster) -> xgboost.Booster:
        if not isinstance(model, xgboost.Booster):
            raise StopwellError("XGBoostStopping follows one model, so it cannot be used in xgboost.cv.")
        booster_config = _read_learner_config(model)["gradient_booster"]
        dropout = booster_config.get("dart_train_param", {})
        if booster_config["name"] != "gbtree" or any(float(dropout.get(name, 0)) for name in ("rate_drop", "one_drop")):
            raise StopwellError("gblinear and dropout change earlier rounds, so the best round cannot be restored.")
        self._has_begun = False
        return model

    def after_iteration(self, model: xgboost.Booster, epoch: int, evals_log: TrainingCallback.EvalsLog) -> bool:
        evaluations = {
            dataset: {name: values[-1] for name, values in curves.items()} for dataset, curves in evals_log.items()
        }
        if not self._has_begun:
            arguments = get_function_locals(CallbackContainer.after_iteration)
            training_names = (name for matrix, name in arguments["evals"] if matrix is arguments["dtrain"])
            self._begin_fit(evaluations, next(training_names, None), default_metric_index=-1)
            self._has_begun = True
        self._record_round(evaluations, model.num_boosted_rounds())
        return self._monitor.stopped

    def after_training(self, model: xgboost.Booster) -> xgboost.Booster:
        if not self._has_begun:
            return model
        round_count = self._get_best_round_count()
        best_model = model[:round_count]
        best_model.set_attr(best_iteration=str(round_count - 1), best_score=str(self._monitor.best_value))
        tree_parameters = _read_learner_config(best_model)["gradient_booster"]["gbtree_model_param"]
        self._end_fit(
            int(tree_parameters["num_trees"]),
            serialize=lambda: bytes(best_model.save_raw("ubj")),
            score_rows=lambda: self._score_rows(best_model),
        )
        return best_model

    def _infer_mode(self, metric: str) -> str | None:
        name = metric.partition("@")[0].removesuffix("-")
        if name in MAXIMIZED_METRICS:
            return "max"
        return "min" if name in MINIMIZED_METRICS or name.endswith(("-nloglik", "-deviance")) else None

    def _score_rows(self, model: xgboost.Booster) -> PerRowValidation | None:
        arguments = get_function_locals(xgboost.train)
        if arguments["obj"] is not None:  # The link function of the user's objective is unknown.
            return None
        matrix = next(matrix for matrix, name in arguments["evals"] if name == self._dataset)
        labels = matrix.get_label()
        objective = _read_learner_config(model)["objective"]["name"]
        if objective in NUMBER_OBJECTIVES:
            return score_predictions("numbers", model.predict(matrix), labels, matrix.get_weight())
        if objective in CLASS_OBJECTIVES:
            probabilities = convert_logits(model.predict(matrix, output_margin=True))
            return score_predictions("probabilities", probabilities, labels, matrix.get_weight())
        return None


def _read_learner_config(model: xgboost.Booster) -> JsonObject:
    return json.loads(model.save_config())["learner"]
