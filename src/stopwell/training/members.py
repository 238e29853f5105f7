"""A worker's job: train one member of an experiment, from the start or from a checkpoint."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import fmean, geometric_mean
from typing import Self

import numpy as np
from tabulate import tabulate

from stopwell.core.files import Arrays
from stopwell.metrics.weights import RowWeights
from stopwell.models.backends.base import Backend, ModelSpec, Resumable, SupportsUserLoss, SupportsWarmStart
from stopwell.records.run import Member, Point
from stopwell.stopping.settings import Stopping
from stopwell.stopping.validation import Assessment, Validation
from stopwell.training.batches import create_batches
from stopwell.training.checkpoints import CheckpointState, CheckpointTimer
from stopwell.training.data import PreparedSplit, Subset, TrainingData
from stopwell.training.loop import SECONDS_PER_CALL, Loop
from stopwell.training.progress import format_status
from stopwell.training.scores import compute_member_scores
from stopwell.training.settings import USER_LOSS_METRIC, Experiment
from stopwell.training.verification import verify_reported_loss

MIN_MEMBER_SECONDS = 0.2
"""The time that a member trains for if it starts after its deadline."""


@dataclass(frozen=True)
class Job:
    """The identity of a member to train."""

    index: int
    seed: int
    subset: Subset = "train"
    epochs: float | None = None
    """For a refit, the length that early stopping found."""
    temperature: float | None = None
    """For a refit, the temperature that was fitted on the validation rows."""
    deadline: float | None = None
    """Under `time_limit`, the Unix time by which it must have cooled down."""

    @classmethod
    def list_members(cls, experiment: Experiment) -> list[Self]:
        fold_count = experiment.folds
        return [
            cls(index, experiment.seed + index, index % fold_count if fold_count else "train")
            for index in range(experiment.member_count)
        ]

    @classmethod
    def create_refit(cls, index: int, members: list[Member]) -> Self:
        """Return the job that repeats `members`, which are one seed's only member or its folds, on all rows."""
        epochs = round(fmean(member.outcome.shipped_epochs for member in members if member.outcome), 4)
        temperature = geometric_mean(member.temperature for member in members)
        return cls(index, members[0].seed, "all", epochs, temperature)


@dataclass(frozen=True)
class ProgressEvent:
    status: str
    point: Point | None


@dataclass(frozen=True)
class CheckpointEvent:
    step: int
    state: CheckpointState


type JobEvent = ProgressEvent | CheckpointEvent


@dataclass(frozen=True)
class MemberResult:
    member: Member
    summary: str
    """A table of the model's layers."""
    cost: dict[str, float]
    device: str
    weights: Arrays
    files: dict[str, bytes]
    """The serialised features."""
    scores: np.ndarray
    """The scores on the member's validation rows."""
    scored_weights: Arrays = field(default_factory=dict)
    """The weights that gave `scores`, if `weights` have since trained on the validation rows."""
    row_seconds: float | None = None
    """Under `time_limit`, the time to encode and predict one row."""


def make_loop(
    experiment: Experiment, data: PreparedSplit, callbacks: Sequence[object] = (), epochs: float | None = None
) -> Loop:
    """Return the loop of one member.

    With `epochs` it is a refit, whose only check is on rows that it trained on, and can only detect divergence.
    """
    spec = ModelSpec(experiment.network, experiment.training, data.features, experiment.seed)
    backend = experiment.network.build(experiment.framework, spec)
    batches = create_batches(experiment, data.features, data.train)
    if isinstance(backend, SupportsWarmStart):
        full_batch = batches.build_full_batch_steps(0, np.ones(1), np.zeros(1))
        backend.warm_start(full_batch, data.valid.inputs, data.valid.labels)
    stopping = experiment.stopping
    if epochs:
        step_count = math.ceil(epochs * batches.steps_per_epoch)
        stopping = Stopping(policy=stopping.policy, max_steps=step_count, check_every=step_count)
    if experiment.folds or experiment.refit:  # the other folds, or the refit, already train on the validation rows
        stopping = stopping.model_copy(update={"give_back": False})
    get_sample_batches = cache(batches.sample_batches)
    stopper = stopping.create_stopper(
        backend.weights,
        validate=partial(_predict_validation_rows, backend, data),
        assess=partial(_assess_outputs, spec, backend, stopping.monitor, data.valid.weights),
        update_batch_norm=lambda: backend.update_batch_norm(get_sample_batches()),
        steps_per_epoch=batches.steps_per_epoch,
        warmup_steps=experiment.training.warmup_steps,
        check_cost=len(data.valid.labels) / batches.batch_size,
    )
    stopper.epoch_unit = experiment.network.EPOCH_UNIT
    return Loop(backend, batches, stopper, callbacks, data.valid)


def _predict_validation_rows(backend: Backend, data: PreparedSplit) -> tuple[np.ndarray, np.ndarray]:
    inputs = data.valid.inputs
    return data.features.decode_outputs(inputs, backend.predict(inputs)), data.valid.labels


def _assess_outputs(
    spec: ModelSpec, backend: Backend, monitor: str, weights: RowWeights, validation: Validation, calibrate: bool
) -> Assessment:
    """Return the task's metrics and, with a user loss or class weights, the training objective as `valid_own_loss`."""
    assert isinstance(validation, tuple)
    outputs, labels = validation
    task = spec.features.task
    training = spec.training
    # A temperature would undo part of the shift that class weights are meant to make.
    calibrate = (calibrate or spec.network.CALIBRATES) and not training.class_weights
    assessment = task.assess_validation(validation, calibrate, monitor, weights)
    if not training.has_user_loss:
        return assessment
    if training.loss and isinstance(backend, SupportsUserLoss):
        losses = np.atleast_1d(backend.compute_user_losses(outputs, task.encode_labels(labels)))
        losses = losses.reshape(len(losses), -1).mean(axis=1)
    else:
        losses = task.compute_row_losses(task.compute_scores(outputs), labels)
    if len(losses) == len(labels):  # a loss that returns only its mean cannot be weighted
        if training.class_weights:
            weights = task.resolve_class_weights(training.class_weights)[labels] * (1 if weights is None else weights)
        if weights is not None:
            losses = losses * weights / weights.mean()
    return replace(
        assessment,
        metrics=assessment.metrics | {USER_LOSS_METRIC: float(losses.mean())},
        standard_errors=assessment.standard_errors | {USER_LOSS_METRIC: float(losses.std()) / math.sqrt(len(losses))},
    )


def train_member(
    training_data: TrainingData,
    experiment: Experiment,
    job: Job,
    checkpoint: CheckpointState | None,
    emit_event: Callable[[JobEvent], None],
) -> MemberResult:
    data, feature_seconds = training_data.prepare_subset(experiment.feature_config, job.subset)
    experiment = experiment.model_copy(update={"seed": job.seed})
    callbacks = [] if job.epochs else [callback.call() for callback in experiment.callbacks]
    loop = make_loop(experiment, data, callbacks, job.epochs)
    if job.deadline is not None:
        resumed_seconds = checkpoint[1]["stopper"]["seconds"] if checkpoint else loop.stopper.seconds
        loop.stopper.time_limit_seconds = resumed_seconds + max(MIN_MEMBER_SECONDS, job.deadline - time.time())
    _run_loop(loop, job, checkpoint, emit_event)

    backend = loop.backend
    stopper = loop.stopper
    cost = {"feature_seconds": feature_seconds, "train_seconds": stopper.seconds}
    member = Member(seed=job.seed, precision=backend.precision, temperature=job.temperature or stopper.temperature)
    member.is_cut_short = stopper.is_cut_short
    if job.epochs:
        member.epochs = min(job.epochs, stopper.epoch) if stopper.is_cut_short else job.epochs
        member.rows = len(data.train.labels)
    else:
        member.fold = job.subset + 1 if isinstance(job.subset, int) else None
        member.cooldown_epoch = stopper.cooldown_epoch
        member.outcome = loop.outcome
        member.curve = loop.curve
    summary = _format_layer_summary(backend)
    weights = backend.export_weights()
    scored_weights: Arrays = {}
    if stopper.final and stopper.best:
        backend.weights.set(stopper.best)
        scored_weights = backend.export_weights()
        member.rows = len(data.train.labels) + len(data.valid.labels)
    predict = partial(compute_member_scores, backend, data.features, data.valid.inputs, member.temperature, experiment)
    scores = predict()
    if not experiment.test_augment:  # no validation check has scored the augmented views
        verify_reported_loss(member, data.features.task, data.valid, scores, predict)
    row_seconds = None
    if job.deadline is not None:
        row_seconds = _measure_row_seconds(backend, data, feature_seconds) * (1 + experiment.test_augment)
    return MemberResult(member, summary, cost, backend.device, weights, data.files, scores, scored_weights, row_seconds)


def _measure_row_seconds(backend: Backend, data: PreparedSplit, feature_seconds: float) -> float:
    """Return the time to encode and predict one row. About half of `feature_seconds` went into fitting."""
    inputs = copy.copy(data.valid.inputs)  # A backend may cache its outputs by the identity of the inputs.
    start_time = time.monotonic()
    backend.predict(inputs)
    prediction_seconds = time.monotonic() - start_time
    return prediction_seconds / len(inputs) + feature_seconds / 2 / (len(data.train.labels) + len(inputs))


def _run_loop(loop: Loop, job: Job, checkpoint: CheckpointState | None, emit_event: Callable[[JobEvent], None]) -> None:
    """Run `loop` to its end, emitting progress and checkpoints."""
    timer = CheckpointTimer(loop.backend.export_weights()) if isinstance(loop.backend, Resumable) else None
    last_progress_time = -math.inf
    for point in loop.run(checkpoint):
        if point or time.monotonic() - last_progress_time > SECONDS_PER_CALL / 2:
            last_progress_time = time.monotonic()
            emit_event(ProgressEvent(format_status(loop.stopper, job.epochs), point))
        # A run under a higher `time_limit` may resume from a checkpoint, so none may show the effect of this one.
        if timer and timer.is_due and not loop.stopper.is_cut_short:
            with timer.time_save():
                emit_event(CheckpointEvent(loop.stopper.step, loop.create_checkpoint()))


def _format_layer_summary(backend: Backend) -> str:
    rows = [(layer, " × ".join(map(str, shape)), count) for layer, shape, count in backend.summarize_layers()]
    total = ("Total", "", sum(count for _, _, count in rows))
    return tabulate([*rows, total], ["Layer", "Output", "Parameters"], intfmt=",", colalign=["left"] * 2) + "\n"
