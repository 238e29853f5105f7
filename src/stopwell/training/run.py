"""Train an experiment. A stage, a sweep's trial, the tests and the benchmarks all call `train_experiment`."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stopwell.core.files import Arrays
from stopwell.records.run import Member
from stopwell.training.checkpoints import Checkpoints, CheckpointState
from stopwell.training.deadlines import JobDeadlines, TimeShare
from stopwell.training.members import Job, JobEvent, MemberResult, ProgressEvent, train_member
from stopwell.training.settings import Experiment
from stopwell.training.workers.base import Workers

FILE_PREFIX = "file:"
SCORED_PREFIX = "scored:"


class Observer:
    """The receiver of the events of an experiment's members. Its methods may be called from several threads."""

    allows_parallel_members = True

    def on_member_start(self, job: Job) -> None: ...

    def on_progress(self, job: Job, event: ProgressEvent, /) -> bool | None:
        """Return True to cancel the member, which then raises `JobCancelled`."""

    def on_member_end(self, job: Job, result: MemberResult, /) -> None:
        """Save the weights of `result` here if they are needed: they are dropped afterwards, to free memory."""


@dataclass(frozen=True)
class TrainingResult:
    members: list[MemberResult]
    refits: list[MemberResult]
    validation_scores: list[np.ndarray]
    """Each seed's scores on all the rows that were held out."""
    prediction_seconds: float = 0.0
    """Under `time_limit`, the estimated time to predict the test rows."""


def train_experiment(
    experiment: Experiment,
    workers: Workers,
    observer: Observer,
    checkpoints: Checkpoints | None = None,
    share: TimeShare | None = None,
) -> TrainingResult:
    """Train the members of `experiment` on the data of `workers`, and then any refits.

    This process writes the checkpoints, since the workers may share no disk with it. With `share`, each
    member gets a part of that time.
    """
    deadlines = _create_deadlines(experiment, workers, checkpoints, share) if share else None

    def run_jobs(jobs: list[Job], follows_cut_member: bool = False) -> list[MemberResult]:
        run_job = partial(_run_job, experiment, workers, observer, checkpoints, deadlines, follows_cut_member)
        return workers.map(run_job, jobs) if observer.allows_parallel_members else [run_job(job) for job in jobs]

    results = run_jobs(Job.list_members(experiment))
    members_by_seed = experiment.group_by_seed([result.member for result in results]) if experiment.refit else []
    refit_jobs = [Job.create_refit(index, members) for index, members in enumerate(members_by_seed, len(results))]
    refits = run_jobs(refit_jobs, any(result.member.is_cut_short for result in results))
    validation_scores = workers.data.merge_fold_scores([result.scores for result in results])
    return TrainingResult(results, refits, validation_scores, deadlines.prediction_seconds if deadlines else 0.0)


def _create_deadlines(
    experiment: Experiment, workers: Workers, checkpoints: Checkpoints | None, share: TimeShare
) -> JobDeadlines:
    refit_count = experiment.seeds if experiment.refit else 0
    deadlines = JobDeadlines(share, experiment.member_count, refit_count, workers.worker_count)
    for index in range(experiment.member_count + refit_count):
        if checkpoints and checkpoints.list_finished_files(index):
            deadlines.remove_job(index)
    return deadlines


def _run_job(
    experiment: Experiment,
    workers: Workers,
    observer: Observer,
    checkpoints: Checkpoints | None,
    deadlines: JobDeadlines | None,
    follows_cut_member: bool,
    job: Job,
) -> MemberResult:
    """With `follows_cut_member`, `job` is a refit whose length a higher `time_limit` would change."""

    def get_arguments() -> tuple[Experiment, Job, CheckpointState | None]:
        return experiment, job, checkpoints.load_latest(job.index) if checkpoints else None

    def handle_event(event: JobEvent) -> bool | None:
        if isinstance(event, ProgressEvent):
            return observer.on_progress(job, event)
        if checkpoints and not follows_cut_member:
            checkpoints.save(job.index, event.step, event.state)
        return False

    observer.on_member_start(job)
    finished_state = checkpoints.load_finished(job.index) if checkpoints else None
    if finished_state:
        result = _unpack_result(finished_state)
    else:
        if deadlines:
            job = replace(job, deadline=deadlines.start_job(job.index, is_refit=bool(job.epochs)))
        result = workers.call(train_member, get_arguments, handle_event)
        if checkpoints:
            checkpoints.save(job.index, None, _pack_result(result), result.member.is_cut_short or follows_cut_member)
    if deadlines and result.row_seconds is not None:
        deadlines.record_prediction_speed(result.row_seconds)
    observer.on_member_end(job, result)
    return replace(result, weights={}, scored_weights={})


def _pack_result(result: MemberResult) -> CheckpointState:
    scored_weights = {SCORED_PREFIX + name: array for name, array in result.scored_weights.items()}
    files = {FILE_PREFIX + name: np.frombuffer(content, np.uint8) for name, content in result.files.items()}
    arrays = result.weights | scored_weights | files | {"scores": result.scores}
    details = {
        "member": result.member.model_dump(),
        "summary": result.summary,
        "cost": result.cost,
        "device": result.device,
        "row_seconds": result.row_seconds,
    }
    return arrays, details


def _unpack_result(state: CheckpointState) -> MemberResult:
    arrays, details = state
    scores = arrays.pop("scores")
    scored_weights = _pop_prefixed(arrays, SCORED_PREFIX)
    files = _pop_prefixed(arrays, FILE_PREFIX)
    return MemberResult(
        member=Member(**details["member"]),
        summary=details["summary"],
        cost=details["cost"],
        device=details["device"],
        weights=arrays,
        files={name: files[name].tobytes() for name in sorted(files)},
        scores=scores,
        scored_weights=scored_weights,
        row_seconds=details["row_seconds"],
    )


def _pop_prefixed(arrays: Arrays, prefix: str) -> Arrays:
    """Remove the entries whose names start with `prefix` from `arrays`, and return them without it."""
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}
