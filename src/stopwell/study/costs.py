"""Estimate the duration of a study's stages from the size of its data, its experiments and this machine's speed.

The constants are seconds on the reference machine of docs/time-limit.md. `benchmarks/time_limit.py` checks them.
"""

import math
import sys
import time
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

from stopwell.core.system_resources import count_cores
from stopwell.data.rows import Rows
from stopwell.models import frameworks
from stopwell.study.clock import uses_fork_server
from stopwell.training.deadlines import REFIT_COST
from stopwell.training.settings import Experiment

PROBE_ITERATIONS = 900_000
PROBE_SECONDS = 0.09
"""The duration of `PROBE_ITERATIONS` on the reference machine."""
PROBE_EXPONENT = 0.6
"""The probe's CPU time varies twofold with the load on a core's other hardware thread, and a study's far less."""

STAGES_PER_EXPERIMENT = 3
STAGE_SECONDS = 0.4
"""What DVC and the launcher add to each stage."""
COLD_STAGE_SECONDS = 3.0
"""The same without the fork server, where each stage imports its libraries and waits for MLflow."""
STARTUP_SECONDS = 3.5
"""From the start of DVC to the first train stage."""
LOADING_SECONDS_PER_BYTE = 5e-8
IMPORT_SECONDS = {"torch": 2.2, "tensorflow": 12.0}
DEFAULT_IMPORT_SECONDS = 1.0
SETUP_SECONDS = 0.4
"""What a train stage takes to load its data, start its workers and write its model."""
MEMBER_SECONDS = 0.1
"""What a member takes to set up its features and its model, in training and again in evaluation."""
EVALUATION_SECONDS = 0.2
BLEND_SECONDS = 0.2
REPORT_SECONDS = 1.2
RESULT_SECONDS = 0.35
"""What each result adds to the report stage, which draws its charts and sends them to MLflow."""
SCORING_SECONDS_PER_ROW = 2e-5
BLEND_SCORING_COST = 3
"""A blend scores its rows this many times as slowly as an experiment, since it fits its weights repeatedly."""
THREAD_SCALING = 0.5
"""A member with n threads is n ** THREAD_SCALING times as fast as with one."""


class MemberCost(NamedTuple):
    """The CPU time of one member until it stops early, as a power law of its training rows."""

    seconds: float
    """For 1,000 rows of 100 bytes with one output."""
    row_exponent: float
    width_exponent: float
    output_exponent: float
    regression_factor: float = 1.0
    """A numeric target keeps improving for longer than a class."""
    value: float = 1.0
    """How much the model adds to a study, relative to the strongest one."""


MEMBER_COSTS = {
    ("table", "boosting"): MemberCost(0.16, 0.75, 0.2, 0.65, 0.9),
    ("table", "random-boosting"): MemberCost(0.19, 0.75, 0.2, 0.6, 1.0, value=0.5),
    ("table", "xgboost"): MemberCost(0.25, 0.75, 0.4, 0.7, 0.9, value=0.15),
    ("table", "catboost"): MemberCost(0.65, 0.6, 0.5, 0.6, 0.9, value=0.4),
    ("table", "mlp"): MemberCost(1.1, 0.45, 0.1, 0.5, 1.6, value=0.6),
    ("table", "linear"): MemberCost(0.05, 0.6, 0.9, 0.6, 0.7, value=0.015),
    ("table", "seasonal-naive"): MemberCost(0.01, 1.0, 0.0, 0.0, value=0.02),
    ("table", "chronos"): MemberCost(0.5, 1.0, 0.0, 0.0),
    ("text", "boosting"): MemberCost(1.0, 0.8, 0.8, 0.65, value=0.3),
    ("text", "mlp"): MemberCost(1.0, 0.7, 0.7, 0.0, value=0.3),
    ("text", "linear"): MemberCost(0.25, 1.0, 0.8, 0.35),
    ("image", "cnn"): MemberCost(11.0, 0.7, 0.3, 0.0),
    ("image", "mlp"): MemberCost(4.5, 0.7, 0.2, 0.0, value=0.2),
    ("embeddings", "pretrained"): MemberCost(0.5, 1.0, 0.0, 0.3),
    ("embeddings", "linear"): MemberCost(0.5, 1.0, 0.0, 0.3),
    ("embeddings", "mlp"): MemberCost(1.2, 0.7, 0.0, 0.2, value=0.2),
    ("embeddings", "boosting"): MemberCost(1.0, 0.75, 0.0, 0.65, value=0.2),
}
"""By what the model reads, and by model."""
DEFAULT_MEMBER_COST = MemberCost(1.0, 0.8, 0.5, 0.3, value=0.1)
NUMBER_BYTES = 8
DERIVATION_SECONDS = 0.2
DERIVATION_SECONDS_PER_ROW = 1e-4
DERIVATION_ROW_BYTES = 220
"""The search for derived features takes longer for rows that are wider than this."""
DERIVED_TRAINING_COST = 1.4
DATE_ONLY_VALUE = 0.5
"""The value of a forecast without lags, relative to one with them."""
DERIVED_VALUE = 4.0
"""With `DERIVED_TRAINING_COST`, the factors on the value and the training time of a model with derived features."""
FINE_TUNING_EPOCHS = 30
"""The time to fine-tune an encoder, as a multiple of the time to embed its rows."""
CNN_SECONDS_PER_BYTE = 2e-7
"""For each byte of each image in one epoch."""


class Priority(NamedTuple):
    """Sorts the cheapest strong experiments first."""

    is_atomic: bool = False
    """Whether it has work that cannot stop at any step: embedding, or an estimator's `fit`."""
    cost_per_value: float = 0.0


@dataclass(frozen=True)
class Workload:
    """The size of a dataset."""

    modality: str
    train_row_count: int
    valid_row_count: int
    test_row_count: int
    row_bytes: float
    """The mean size of a row's features: 8 for a number, and 1 for a character or a pixel's channel."""
    output_count: int
    is_regression: bool = False
    embedding_seconds: float = 0.0
    """The wall time in which an experiment's encoders embed all rows on this machine."""

    @classmethod
    def from_rows(cls, train: Rows, valid_row_count: int, test_row_count: int, stored_row_bytes: float) -> Self:
        """`train` needs no inputs. `stored_row_bytes` is the mean size of a row in memory or in its file."""
        schema = train.schema
        row_bytes: float = NUMBER_BYTES * len(schema.columns)
        if train.modality.is_visual:
            row_bytes = math.prod(schema.image_shape)
        elif "text" in schema.columns.values() and "photo" not in schema.columns.values():
            row_bytes = stored_row_bytes
        row_counts = (len(train), valid_row_count, test_row_count)
        return cls(train.modality.name, *row_counts, row_bytes, train.task.outputs, not schema.classes)

    @property
    def row_count(self) -> int:
        return self.train_row_count + self.valid_row_count + self.test_row_count


@cache
def measure_slowdown() -> float:
    """Return how many times as long as the reference machine this one takes, under its current load."""
    start_time = time.perf_counter()
    start_cpu_time = time.thread_time()
    total = 0
    for number in range(PROBE_ITERATIONS):
        total += number * number % 7
    cpu_seconds = max(time.thread_time() - start_cpu_time, 1e-3)
    contention = (time.perf_counter() - start_time) / cpu_seconds
    return contention * (cpu_seconds / PROBE_SECONDS) ** PROBE_EXPONENT


def _get_member_cost(experiment: Experiment, workload: Workload) -> MemberCost:
    inputs = "embeddings" if experiment.encoder else workload.modality
    model = "random-boosting" if getattr(experiment.network, "random_splits", False) else experiment.model
    return MEMBER_COSTS.get((inputs, model), DEFAULT_MEMBER_COST)


def _count_member_rows(experiment: Experiment, workload: Workload) -> float:
    if experiment.folds:
        return (workload.train_row_count + workload.valid_row_count) * (1 - 1 / experiment.folds)
    return workload.train_row_count


def _estimate_derivation_seconds(experiment: Experiment, workload: Workload) -> float:
    """Return the CPU time in which one member selects its derived features on the reference machine."""
    if not experiment.table.derived:
        return 0.0
    seconds = DERIVATION_SECONDS + DERIVATION_SECONDS_PER_ROW * _count_member_rows(experiment, workload)
    return seconds * (2 if workload.output_count > 2 else 1) * max(1, workload.row_bytes / DERIVATION_ROW_BYTES)


def _estimate_member_seconds(experiment: Experiment, workload: Workload) -> float:
    """Return the CPU time in which one member trains on the reference machine."""
    row_count = _count_member_rows(experiment, workload)
    row_bytes = workload.row_bytes
    cost = _get_member_cost(experiment, workload)
    seconds = (
        cost.seconds
        * (row_count / 1000) ** cost.row_exponent
        * (row_bytes / 100) ** cost.width_exponent
        * (1 if workload.output_count == 2 else workload.output_count) ** cost.output_exponent
    )
    if workload.is_regression:
        seconds *= cost.regression_factor
    if experiment.table.derived:
        seconds *= DERIVED_TRAINING_COST
    stopping = experiment.stopping
    seconds *= math.sqrt(stopping.effort)
    if experiment.model == "cnn" and stopping.max_epochs:
        seconds = min(seconds, stopping.max_epochs * row_count * row_bytes * CNN_SECONDS_PER_BYTE)
    return seconds


def estimate_training_seconds(experiment: Experiment, workload: Workload) -> float:
    """Return the wall time in which the members and refits of `experiment` stop by themselves, without embedding."""
    worker_count = min(count_cores(), experiment.member_count)
    round_count: float = math.ceil(experiment.member_count / worker_count)
    if experiment.refit:
        round_count += REFIT_COST * math.ceil(experiment.seeds / worker_count)
    if experiment.network.FOR_TUNING:
        return FINE_TUNING_EPOCHS * workload.embedding_seconds * experiment.member_count
    speedup = (count_cores() // worker_count) ** THREAD_SCALING
    seconds = _estimate_member_seconds(experiment, workload) * measure_slowdown() / speedup
    return round_count * min(seconds, 60 * (experiment.stopping.max_minutes or math.inf))


def compute_priority(experiment: Experiment, workload: Workload) -> Priority:
    seconds = _estimate_member_seconds(experiment, workload) + _estimate_derivation_seconds(experiment, workload)
    value = _get_member_cost(experiment, workload).value * (DERIVED_VALUE if experiment.table.derived else 1)
    value *= DATE_ONLY_VALUE if experiment.table.history is False else 1
    return Priority(bool(experiment.encoder) or experiment.network.STEPS is not None, seconds / value)


def estimate_stage_seconds() -> float:
    """Return the overhead of one stage."""
    return measure_slowdown() * (STAGE_SECONDS if uses_fork_server() else COLD_STAGE_SECONDS)


def estimate_import_seconds(framework: str, is_in_stage: bool) -> float:
    """Return the time to import `framework`. With `is_in_stage`, what this process has imported is free."""
    modules = frameworks.list_preloadable_modules(framework)
    if is_in_stage and modules and all(module in sys.modules for module in modules):
        return 0.0
    return measure_slowdown() * IMPORT_SECONDS.get(framework, DEFAULT_IMPORT_SECONDS)


def _estimate_scoring_seconds(workload: Workload, has_folds: bool) -> float:
    row_count = workload.row_count if has_folds else workload.valid_row_count + workload.test_row_count
    return SCORING_SECONDS_PER_ROW * row_count * workload.output_count**0.5


def estimate_setup_seconds(experiment: Experiment, workload: Workload) -> float:
    """Return the part of a train stage that no deadline can shorten."""
    round_count = math.ceil(experiment.member_count / count_cores())
    if experiment.refit:
        round_count += math.ceil(experiment.seeds / count_cores())
    member_seconds = MEMBER_SECONDS + _estimate_derivation_seconds(experiment, workload)
    return measure_slowdown() * (SETUP_SECONDS + round_count * member_seconds)


def estimate_evaluation_seconds(experiment: Experiment, workload: Workload) -> float:
    """Return what a trained experiment adds to the later stages, apart from predicting the test rows."""
    member_seconds = MEMBER_SECONDS * experiment.member_count
    return measure_slowdown() * (
        EVALUATION_SECONDS
        + RESULT_SECONDS
        + member_seconds
        + _estimate_scoring_seconds(workload, bool(experiment.folds))
    )


def estimate_blend_seconds(workload: Workload, has_folds: bool) -> float:
    """`has_folds` is whether all of its parts do."""
    scoring_seconds = BLEND_SCORING_COST * _estimate_scoring_seconds(workload, has_folds)
    return estimate_stage_seconds() + measure_slowdown() * (BLEND_SECONDS + RESULT_SECONDS + scoring_seconds)


def estimate_report_seconds() -> float:
    return estimate_stage_seconds() + measure_slowdown() * REPORT_SECONDS


def estimate_startup_seconds(workload: Workload) -> float:
    """Return the time before the first train stage."""
    loading_seconds = LOADING_SECONDS_PER_BYTE * workload.row_count * workload.row_bytes
    return measure_slowdown() * (STARTUP_SECONDS + loading_seconds)
