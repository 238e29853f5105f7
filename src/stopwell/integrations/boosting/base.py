"""The base of the boosting callbacks: it applies stopping rules to the metrics that the library evaluates."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import ClassVar

import numpy as np

from stopwell.core.errors import StopwellError, format_unknown_choice
from stopwell.stopping.listeners import LISTENERS, TrainingEndEvent
from stopwell.stopping.monitor import Monitor, Outcome
from stopwell.stopping.rules import Patience, Rule
from stopwell.stopping.validation import PerRowValidation

type Evaluations = Mapping[str, Mapping[str, float]]
"""One round's metrics under the library's names, by the name of the dataset."""

DEFAULT_PATIENCE = 50
"""In rounds. A round gains far less than a network's epoch."""
METRIC_NAMES = {
    "binary_logloss": "loss",
    "multi_logloss": "loss",
    "logloss": "loss",
    "mlogloss": "loss",
    "multiclass": "loss",
    "l2": "loss",
    "l1": "mae",
}
"""Stopwell's name for each of the libraries' metrics that it spells differently, in lower case."""


def _format_metric_name(prefix: str, library_name: str) -> str:
    name = library_name.lower().partition(":")[0]  # without CatBoost's options
    return f"{prefix}_{METRIC_NAMES.get(name, name)}"


class BoostingCallback:
    LIBRARY_NAME: ClassVar[str]
    VALIDATION_ARGUMENTS: ClassVar[str]
    """The library's arguments that pass validation data."""

    outcome: Outcome | None = None
    """How the last fit ended."""

    def __init__(
        self,
        *rules: Rule,
        monitor: str | None = None,
        mode: str | None = None,
        dataset: str | None = None,
        verbose: bool = True,
    ) -> None:
        """Configure the callback.

        Args:
            rules: The stopping rules. The first that triggers ends training. The default is `Patience(50)`.
            monitor: The library's name of the metric to monitor. By default, the one that its own early stopping uses.
            mode: "min" or "max". By default it is the metric's direction in the library.
            dataset: The library's name of the validation set to monitor. It is required if there are several.
            verbose: Whether to print why training stopped.
        """
        self._monitor = Monitor(rules or [Patience(DEFAULT_PATIENCE)], mode=mode)
        self._requested_metric = monitor
        self._requested_mode = mode
        self._requested_dataset = dataset
        self.verbose = verbose

    def _infer_mode(self, metric: str) -> str | None:
        """Return the direction of the library's `metric`, or None to infer it from the words in its name."""
        raise NotImplementedError

    def _begin_fit(self, evaluations: Evaluations, training_name: str | None, default_metric_index: int) -> None:
        """Choose the dataset and the metric among the first round's `evaluations`."""
        self.outcome = None
        self._training_name = training_name
        self._dataset = self._select_dataset([name for name in evaluations if name != training_name])
        metric_names = list(evaluations[self._dataset])
        self._metric = self._requested_metric or metric_names[default_metric_index]
        if self._metric not in metric_names:
            raise StopwellError(f"`monitor`: {format_unknown_choice('metric', self._metric, metric_names)}")
        mode = self._requested_mode or self._infer_mode(self._metric)
        self._monitor.set_metric(_format_metric_name("valid", self._metric), mode)
        self._monitor.reset_state()
        self._start_time = monotonic()
        if LISTENERS:
            LISTENERS[-1].on_train_begin()

    def _select_dataset(self, names: list[str]) -> str:
        if not names:
            raise StopwellError(
                f"{type(self).__name__} needs a metric on rows other than the training rows. "
                f"Pass them to {self.LIBRARY_NAME} as {self.VALIDATION_ARGUMENTS}."
            )
        if self._requested_dataset is None and len(names) > 1:
            raise StopwellError(
                f"{self.LIBRARY_NAME} evaluates several datasets: {', '.join(names)}. "
                "Pass `dataset` to choose the validation set."
            )
        name = self._requested_dataset or names[0]
        if name not in names:
            raise StopwellError(f"`dataset`: {format_unknown_choice('validation set', name, names)}")
        return name

    def _record_round(self, evaluations: Evaluations, round_count: int) -> bool:
        """Apply the rules to the model of `round_count` rounds, and return whether it is the best so far."""
        metrics = {}
        for prefix, dataset in (("train", self._training_name), ("valid", self._dataset)):
            for name, value in evaluations.get(dataset or "", {}).items():
                metrics[_format_metric_name(prefix, name)] = float(value)
            if f"{prefix}_rmse" in metrics:
                metrics.setdefault(f"{prefix}_loss", metrics[f"{prefix}_rmse"] ** 2)
        # Two of the library's names may have one name here.
        metrics[self._monitor.metric] = float(evaluations[self._dataset][self._metric])
        is_best = self._monitor.record_check(metrics, round_count, round_count, monotonic() - self._start_time)
        if LISTENERS:
            LISTENERS[-1].on_check(metrics | {"epoch": round_count, "step": round_count})
        return is_best

    def _get_best_round_count(self) -> int:
        return int(self._monitor.get_outcome().best_epoch)

    def _end_fit(
        self, tree_count: int, serialize: Callable[[], bytes], score_rows: Callable[[], PerRowValidation | None]
    ) -> None:
        """Set `outcome`. Only a tracked run calls `serialize` and `score_rows`, which are of the kept trees."""
        self.outcome = self._monitor.get_outcome().replace_fields(tree_count=tree_count)
        if self.verbose:
            print(self.outcome.explanation)
        if LISTENERS:
            event = TrainingEndEvent(
                outcome=self.outcome,
                temperature=1.0,
                cooldown_epoch=None,
                weights={"trees": np.frombuffer(serialize(), np.uint8)},
                rows=score_rows,
                trained_on_valid=False,
                shipped_rows=score_rows,
            )
            LISTENERS[-1].on_train_end(event)
