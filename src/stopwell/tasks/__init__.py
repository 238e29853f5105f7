"""One module per task. Nothing outside this package asks which task it has."""

from stopwell.records.schema import Schema
from stopwell.tasks.base import Task as Task
from stopwell.tasks.classification import Classification
from stopwell.tasks.counts import Counts
from stopwell.tasks.forecast import Forecast
from stopwell.tasks.interfaces.training import FittedValue
from stopwell.tasks.loss_only import LossOnlyTask
from stopwell.tasks.multilabel import MultiLabel
from stopwell.tasks.ordinal import Ordinal
from stopwell.tasks.regression import MULTI_TARGET_NAME, Regression

TASKS: dict[str, type[Task]] = {
    "multilabel": MultiLabel,
    MULTI_TARGET_NAME: Regression,
    "classification": Classification,
    "regression": Regression,
    "ordinal": Ordinal,
    "counts": Counts,
    "forecast": Forecast,
}
"""The values of the setting `task`. Where it is not set, `tasks/inference.py` chooses among them."""
TASK_METRICS = tuple(dict.fromkeys(name for task in TASKS.values() for name in task.METRICS))


def get_task_class(name: str) -> type[Task]:
    """Return the class for the stored task `name`. That may also be `losses`, which only a tracked script has."""
    return LossOnlyTask if name == "losses" else TASKS[name]


def create_task(schema: Schema, **fitted_state: FittedValue) -> Task:
    """Return the task of `schema`. It is unfitted, unless it is given the `fitted_state` of a fitted one."""
    return get_task_class(schema.task).from_state(schema, fitted_state)
