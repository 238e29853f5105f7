"""The callback for the `fit` of `catboost.CatBoost`, and of CatBoost's scikit-learn classes.

CatBoost passes a callback only the metrics, and has no hook for the end of a fit. So the callback finds the model
among its callers, and wraps the method that the model calls once its training loop has returned.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

import catboost
import numpy as np
import pandas as pd
from catboost.core import is_maximizable_metric

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject
from stopwell.integrations.adapter import get_function_locals
from stopwell.integrations.boosting.base import BoostingCallback
from stopwell.integrations.boosting.validation import convert_logits, score_predictions
from stopwell.stopping.validation import PerRowValidation

CLASS_OBJECTIVES = ("Logloss", "MultiClass")
NUMBER_OBJECTIVES = ("RMSE", "MAE", "MAPE", "Huber", "LogCosh", "Lq")
LOGARITHMIC_OBJECTIVES = ("Poisson", "Tweedie")
END_METHOD = "_set_trained_model_attributes"


class IterationInfo(Protocol):
    iteration: int
    metrics: Mapping[str, Mapping[str, list[float]]]


class CatBoostStopping(BoostingCallback):
    """Stop CatBoost by Stopwell's rules, and keep the best rounds. Pass it in `callbacks`."""

    LIBRARY_NAME = "CatBoost"
    VALIDATION_ARGUMENTS = "`eval_set`"

    _has_begun = False
    _error: StopwellError | None = None

    def after_iteration(self, info: IterationInfo) -> bool:
        """Return whether to continue."""
        fit_locals = get_function_locals(catboost.CatBoost._fit)
        if END_METHOD not in vars(fit_locals["self"]) or info.iteration == 1:
            self._hook_fit_end(fit_locals["self"], fit_locals["train_params"])
        # With `metric_period`, a curve does not grow in every round.
        evaluations = {
            dataset: {name: curve[-1] for name, curve in curves.items() if self._has_grown(dataset, name, curve)}
            for dataset, curves in info.metrics.items()
        }
        try:
            if not self._has_begun:
                parameters = fit_locals["train_params"]["params"]
                metric_names = list(list(evaluations.values())[-1])
                library_metric = _find_evaluation_metric(metric_names, parameters)
                self._begin_fit(evaluations, "learn", default_metric_index=metric_names.index(library_metric))
                self._check_best_model_selection(list(evaluations)[-1], library_metric, parameters)
                self._has_begun = True
        except StopwellError as error:  # CatBoost would wrap it in a traceback of its own.
            self._error = error
            return False
        if self._metric in evaluations[self._dataset]:
            self._record_round(evaluations, self._initial_round_count + info.iteration)
        return not self._monitor.stopped

    def _has_grown(self, dataset: str, metric: str, curve: list[float]) -> bool:
        previous_length = self._curve_lengths.get((dataset, metric), 0)
        self._curve_lengths[dataset, metric] = len(curve)
        return len(curve) > previous_length

    def _hook_fit_end(self, model: catboost.CatBoost, train_arguments: JsonObject) -> None:
        initial_model = train_arguments["init_model"]
        self._initial_round_count = 0 if initial_model is None else initial_model.tree_count_
        self._curve_lengths: dict[tuple[str, str], int] = {}
        self._has_begun = False
        self._error = None

        def end_training() -> None:
            del vars(model)[END_METHOD]
            getattr(model, END_METHOD)()
            # After an interrupted fit, this wrapper is left for an unrelated call.
            if get_function_locals(catboost.CatBoost._fit).get("train_params") is train_arguments:
                self._keep_best_rounds(model, train_arguments["eval_sets"])

        vars(model)[END_METHOD] = end_training

    def _check_best_model_selection(self, last_dataset: str, library_metric: str, parameters: JsonObject) -> None:
        library_selection = (last_dataset, library_metric, self._infer_mode(library_metric) or self._monitor.mode)
        selection = (self._dataset, self._metric, self._monitor.mode)
        uses_best_model = parameters.get("use_best_model", True)
        if not uses_best_model and parameters.get("grow_policy", "SymmetricTree") != "SymmetricTree":
            raise StopwellError("CatBoost can truncate trees of this grow_policy only under use_best_model=True.")
        if uses_best_model and selection != library_selection:
            raise StopwellError(
                f"CatBoost would delete the rounds after its best {library_metric} on {last_dataset}, which may "
                f"hold the best {self._metric} on {self._dataset}. Pass use_best_model=False to CatBoost."
            )

    def _infer_mode(self, metric: str) -> str | None:
        with suppress(catboost.CatBoostError):  # the user's metric
            return "max" if is_maximizable_metric(metric) else "min"
        return None

    def _keep_best_rounds(self, model: catboost.CatBoost, pools: list[catboost.Pool]) -> None:
        if self._error:
            raise self._error
        if self._get_best_round_count() < model.tree_count_:
            model.shrink(self._get_best_round_count())
        pool = pools[int(self._dataset.partition("_")[2] or 0)]  # "validation", or "validation_1" of several
        self._end_fit(model.tree_count_, serialize=model._serialize_model, score_rows=lambda: _score_rows(model, pool))


def _find_evaluation_metric(metric_names: list[str], parameters: JsonObject) -> str:
    """Return the one of `metric_names` by which CatBoost selects its best round. A name may have gained options."""
    metric = parameters.get("eval_metric") or parameters.get("loss_function")
    own_name = metric if isinstance(metric, str) else type(metric).__name__
    matches = (name for name in metric_names if name.partition(":")[0] == own_name.partition(":")[0])
    return own_name if own_name in metric_names else next(matches, metric_names[0])


def _score_rows(model: catboost.CatBoost, pool: catboost.Pool) -> PerRowValidation | None:
    objective = model.get_all_params()["loss_function"].partition(":")[0]
    outputs = catboost.CatBoost.predict(model, pool, "RawFormulaVal")
    if pool.get_baseline().size:
        outputs += pool.get_baseline().reshape(outputs.shape)
    labels = np.asarray(pool.get_label())
    if objective in CLASS_OBJECTIVES:
        classes = np.asarray(model.classes_)
        if classes.dtype.kind in "iuf" and labels.dtype.kind in "UO":  # labels that a `Pool` read from a file
            labels = labels.astype(float)
        class_indices = pd.Index(classes).get_indexer(labels)
        if class_indices.min() < 0:  # a class that training lacks, or labels that `target_border` binarizes
            return None
        return score_predictions("probabilities", convert_logits(outputs), class_indices, pool.get_weight())
    if objective in LOGARITHMIC_OBJECTIVES:
        return score_predictions("numbers", np.exp(outputs), labels, pool.get_weight())
    return score_predictions("numbers", outputs, labels, pool.get_weight()) if objective in NUMBER_OBJECTIVES else None
