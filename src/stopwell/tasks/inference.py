"""Infer the task from the target column, where the setting `task` is not set."""

from collections.abc import Sequence

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import SettingError
from stopwell.tasks import TASKS
from stopwell.tasks.flags import is_flag_column
from stopwell.tasks.interfaces.labels import TargetColumn
from stopwell.tasks.label_sets import Support
from stopwell.tasks.numeric_targets import Strength, list_numeric_candidates
from stopwell.tasks.regression import MULTI_TARGET_NAME

AMBIGUITY_HINT = "Say which with the setting `task`."
DECISIVE_RANK = (max(Strength) + 1,)


def _list_candidates(
    column: TargetColumn, sample: Sequence[TargetColumn], separators: Sequence[Candidate[str]]
) -> list[Candidate[str]]:
    if len(sample) > 1:
        candidates = [Candidate("classification", "the sample has a column for each class", DECISIVE_RANK)]
    elif column.is_numeric:
        candidates = list(list_numeric_candidates(column, sample))
    else:
        candidates = [Candidate("classification", f"it has {column.cells.nunique():,} distinct labels")]
    top_rank = max(candidate.rank for candidate in candidates)
    for separator in separators:
        # `8,20` is also a number with a decimal comma.
        is_clear = separator.rank[0] == Support.CLEAR and not (separator.value == "," and column.is_numeric)
        if separator.rank[0] != Support.NONE:
            candidates.append(Candidate("multilabel", separator.evidence, (*top_rank, 1) if is_clear else top_rank))
    return candidates


def _infer_for_several_targets(columns: Sequence[TargetColumn], metric: str | None) -> Candidate[str]:
    is_regression_metric = metric != "loss" and metric in TASKS[MULTI_TARGET_NAME].METRICS
    if is_regression_metric:
        return Candidate(MULTI_TARGET_NAME, f"the metric is {metric}")
    if all(map(is_flag_column, columns)) or (metric != "loss" and metric in TASKS["multilabel"].METRICS):
        return Candidate("multilabel", "each target column says yes or no")
    for column in columns:
        inferred = infer_task(column, [], [], None)
        if inferred.value == "classification":
            raise SettingError(
                f"several targets must all be amounts, or all be yes or no, but {column.name} holds classes: "
                f"{inferred.evidence}. Give it a dataset of its own or, if it is an amount, set `task` to regression.",
                "target",
            )
    return Candidate(MULTI_TARGET_NAME, "each target column holds amounts")


def infer_task(
    column: TargetColumn, sample: Sequence[TargetColumn], separators: Sequence[Candidate[str]], metric: str | None
) -> Candidate[str]:
    """Return the name of the task for `column`, among those that have `metric`.

    `sample` are the target columns of the sample submission, and `separators` the candidates for a list of labels.
    """
    if len(column.parts) > 1:
        return _infer_for_several_targets(column.parts, metric)
    allowed = [name for name, task in TASKS.items() if metric in task.METRICS] or list(TASKS)
    candidates = [candidate for candidate in _list_candidates(column, sample, separators) if candidate.value in allowed]
    chosen = choose_candidate(candidates, f"the task for {column.name}", AMBIGUITY_HINT)
    if chosen:
        return chosen
    single_output_names = [name for name in allowed if name != TASKS[name].MULTI_TARGET_TASK]
    return Candidate((single_output_names or allowed)[0], f"the metric is {metric}")
