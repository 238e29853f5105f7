"""Run a sweep's trials. Nothing here reads the test split."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from filelock import FileLock, Timeout
from pydantic import ValidationError

from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.files import JsonObject
from stopwell.core.nested_keys import get_nested_values, override_values
from stopwell.core.settings import format_validation_error
from stopwell.core.text import format_count
from stopwell.core.yaml_locations import locate_setting_errors
from stopwell.data.rows import Rows
from stopwell.evaluation.evidence import RunDetails, build_pairing
from stopwell.evaluation.results import summarize_metrics
from stopwell.evaluation.run_variance import estimate_check_deviations
from stopwell.evaluation.scoring import Evaluator
from stopwell.features.factory import precompute_embeddings
from stopwell.metrics.formatting import format_metric
from stopwell.metrics.registry import get_loss_sign
from stopwell.models.frameworks import can_use_gpu
from stopwell.records import events
from stopwell.records.study_paths import StudyPaths
from stopwell.records.trials import FAILED, FINISHED, PRUNED, RUNNING, SWEEP_FILE, SweepRecord, Trial, read_trials
from stopwell.study.encoders import apply_encoder_pins, pin_encoders
from stopwell.study.params import StudySettings
from stopwell.study.plans import build_train_plan, compute_run_identity
from stopwell.study.sweep import Sweep
from stopwell.sweeps.pruning import WORST_VALUE, compute_mean_best, is_curve_lagging, is_member_mean_lagging
from stopwell.sweeps.search import TrialSampler
from stopwell.tracking.client import Tracker
from stopwell.training.checkpoints import Checkpoints
from stopwell.training.data import TrainingData
from stopwell.training.members import Job, MemberResult, ProgressEvent
from stopwell.training.progress import Progress
from stopwell.training.run import Observer, train_experiment
from stopwell.training.settings import Experiment
from stopwell.training.workers.base import JobCancelled, JobFailedError, Workers
from stopwell.training.workers.factory import start_workers
from stopwell.training.workers.resources import Resources

STATUS_DELAY_SECONDS = 30


class SweepRunner:
    """Runs or resumes `sweep` on the experiment `name`, whose section of params.yaml is `raw_experiment`."""

    def __init__(
        self, name: str, study: StudySettings, raw_experiment: JsonObject, sweep: Sweep, paths: StudyPaths
    ) -> None:
        self.name = name
        self.sweep = sweep
        self.paths = paths
        self.raw_experiment = raw_experiment | {"refit": False}
        self.current_values = get_nested_values(raw_experiment, list(sweep.space))

        experiment = study.experiments[name]
        dataset = study.datasets[experiment.dataset]
        self.has_several_members = experiment.member_count > 1
        self.split_files = paths.get_train_valid_files(experiment.dataset)
        self.train_rows = Rows.load(self.split_files[0])
        self.evaluator = Evaluator.load(experiment.dataset, paths, bool(experiment.folds), inputs=False)
        with locate_setting_errors(paths.params_file, "experiments", name):
            experiment.resolve_defaults(self.train_rows)
            self.data = TrainingData.from_files(
                self.split_files, experiment.folds, dataset.seed, cache_size=experiment.folds or 1
            )
        self.metric = self.evaluator.task.schema.metric_name
        self.sign = get_loss_sign(self.evaluator.task.schema.mode)
        self.sampler = TrialSampler(sweep, experiment, self.metric, self.sign)

        variants = [Experiment.model_validate(self.raw_experiment), *sweep.iterate_variants(self.raw_experiment)]
        for variant in variants:
            pin_encoders(name, variant, paths)
        self.encoders = [encoder for variant in variants for encoder in apply_encoder_pins(variant, paths).encoder]
        self.uses_gpu = any(can_use_gpu(variant.framework) for variant in variants)
        plans = [build_train_plan(variant, dataset, paths.custom_directory) for variant in variants]
        self.record = SweepRecord.create(
            **compute_run_identity(name, variants, paths),
            # The searched keys are blanked, so that writing the winner into params.yaml leaves it the same sweep.
            settings=override_values(self.raw_experiment, dict.fromkeys(sweep.space)),
            study=paths.path_in_project,
            sweep=sweep.model_dump(exclude={"trials"}),
            dataset=plans[0]["dataset"],
            custom_code_hashes=sorted({plan["custom_code_hash"] or "" for plan in plans}),
            metric=self.metric,
            encoders=sorted({encoder.files_key for encoder in self.encoders}),
            sign=self.sign,
        )
        self.directory = paths.sweeps_directory / f"{name}-{self.record.key}"
        self.trials: list[Trial] = []
        self.tracker = Tracker(paths, run_count=1 + sweep.trial_count // 10)
        self.progress = Progress(STATUS_DELAY_SECONDS)
        self._sampling_lock = threading.Lock()

    def run_trials(self, resources: Resources, retry: bool) -> None:
        """Run the trials that are missing or were interrupted, and with `retry` those that failed."""
        with self._lock_sweep(), self.tracker:
            self.record.write(self.directory / SWEEP_FILE)
            self.trials = read_trials(self.directory)
            if ended_count := sum(trial.state != RUNNING for trial in self.trials):
                print(f"Resuming, with {ended_count} done.", flush=True)
            self.tracker.send(events.BeginEvent(run=self.directory))
            if not any(trial.values == self.current_values for trial in self.trials):
                self._add_trial(self.current_values)
            pending_states = (RUNNING, FAILED) if retry else (RUNNING,)
            # None stands for a trial that is sampled when a worker is free, from the results up to then.
            pending_trials: list[Trial | None] = [trial for trial in self.trials if trial.state in pending_states]
            pending_trials += [None] * self._count_missing_trials()
            if pending_trials:
                with locate_setting_errors(self.paths.params_file, "experiments", self.name):
                    precompute_embeddings(self.encoders, self.split_files)
                with start_workers(
                    self.data,
                    len(pending_trials),
                    resources,
                    self.record.libraries,
                    self.paths,
                    isolate=True,
                    uses_gpu=self.uses_gpu,
                ) as workers:
                    workers.map(lambda trial: self._run_trial(trial or self._sample_trial(), workers), pending_trials)
            self.tracker.send(events.EndEvent())

    @contextmanager
    def _lock_sweep(self) -> Iterator[None]:
        try:
            lock = FileLock(self.paths.locks_directory / f"{self.directory.name}.sweep").acquire(timeout=0)
        except Timeout:
            raise StopwellError(f"another process is running the same sweep of {self.name}.") from None
        with lock:
            yield

    def _count_missing_trials(self) -> int:
        """Return how many trials are still to be sampled. If they cover the space, one outside it does not count."""
        if self.sweep.trial_count == self.sweep.combination_count:
            return self.sweep.trial_count - sum(self.sampler.is_in_space(trial.values) for trial in self.trials)
        return self.sweep.trial_count - len(self.trials)

    def _add_trial(self, values: JsonObject) -> Trial:
        last_number = max((trial.number for trial in self.trials), default=0)
        trial = Trial(number=last_number + 1, values=values)
        self.trials.append(trial)
        trial.save(self.directory)
        return trial

    def _sample_trial(self) -> Trial | None:
        with self._sampling_lock:
            values = self.sampler.sample_values(self.trials)
            return self._add_trial(values) if values else None

    def _run_trial(self, trial: Trial | None, workers: Workers) -> None:
        """Train `trial` and save how it ended. It is None if the sampler found no new values."""
        if trial is None:
            return
        start_time = time.monotonic()
        trial.state = RUNNING
        trial.curves = []
        self.tracker.send(events.ChildStartEvent(index=trial.number))
        with Checkpoints(f"{self.name}.{trial.number}", self.record.key, self.paths) as checkpoints:
            try:
                experiment = self._build_experiment(trial)
                self._train_trial(trial, experiment, workers, checkpoints)
                trial.explanation = self._describe_result(trial, experiment.network.EPOCH_UNIT)
                trial.state = FINISHED
            except JobCancelled:
                trial.explanation = self._describe_pruning(trial, experiment.network.EPOCH_UNIT)
                trial.state = PRUNED
            except (StopwellError, JobFailedError, ValidationError) as error:
                trial.explanation = _describe_error(error)
                trial.state = FAILED
            trial.seconds = round(time.monotonic() - start_time, 2)
            trial.save(self.directory)
        self.tracker.send(events.ChildFinishEvent(index=trial.number))
        last_line = trial.explanation.rpartition("\n")[2]
        message = f"Failed: {last_line}" if trial.state == FAILED else last_line
        self.progress.show_result(f"trial {trial.number}", message)

    def _build_experiment(self, trial: Trial) -> Experiment:
        experiment = Experiment.model_validate(override_values(self.raw_experiment, trial.values))
        return apply_encoder_pins(experiment, self.paths).resolve_defaults(self.train_rows)

    def _train_trial(self, trial: Trial, experiment: Experiment, workers: Workers, checkpoints: Checkpoints) -> None:
        """Train `experiment`, which has the values of `trial`, and set the trial's `valid` and `pairing`."""
        result = train_experiment(experiment, workers, _PruningObserver(self, trial), checkpoints)

        evaluator = self.evaluator
        seed_metrics = [
            evaluator.task.compute_metrics(
                scores, evaluator.valid.labels, evaluator.fit_offsets(scores), weights=evaluator.valid.weights
            )
            for scores in result.validation_scores
        ]
        trial.valid = summarize_metrics(seed_metrics)
        if not {self.metric, "loss"} <= trial.valid.keys():
            raise StopwellError(f"its {self.metric} or its loss on the validation rows is not finite.")
        members_by_seed = experiment.group_by_seed([member_result.member for member_result in result.members])
        run_details = [RunDetails(estimate_check_deviations(members)) for members in members_by_seed]
        predictions = evaluator.collect_predictions(result.validation_scores, self.data.validation_folds)
        trial.pairing = build_pairing(predictions, run_details)

    def should_prune(self, trial: Trial) -> bool:
        """Return whether `trial` lags. That of the current settings never does: the winner is compared with it."""
        if not self.sweep.prune or trial.values == self.current_values:
            return False
        finished_curves = [other.curves for other in self.trials if other.state == FINISHED]
        pruned_curves = [other.curves for other in self.trials if other.state == PRUNED]
        name, sign = self._get_pruning_criterion(trial)
        if self.has_several_members:
            return is_member_mean_lagging(trial.curves, finished_curves + pruned_curves, name, sign)
        return is_curve_lagging(
            trial.curves[0],
            [curves[0] for curves in finished_curves],
            [curves[0] for curves in pruned_curves],
            name,
            sign,
        )

    def _get_pruning_criterion(self, trial: Trial) -> tuple[str, int]:
        """Return the key and the sign of the metric, or of the loss if the metric is too costly for the curve."""
        name = f"valid_{self.metric}"
        return (name, self.sign) if name in trial.curves[0][-1] else ("valid_loss", 1)

    def _describe_result(self, trial: Trial, epoch_unit: str) -> str:
        mean_epochs = sum(curve[-1]["epoch"] for curve in trial.curves) / len(trial.curves)
        score = format_metric(self.metric, trial.valid[self.metric])
        return f"Valid {self.metric} {score} after {mean_epochs:.3g} {epoch_unit}s."

    def _describe_pruning(self, trial: Trial, epoch_unit: str) -> str:
        name, sign = self._get_pruning_criterion(trial)
        metric = name.removeprefix("valid_")
        score = format_metric(metric, sign * compute_mean_best(trial.curves, name, sign))
        if self.has_several_members:
            return f"Pruned after {format_count(len(trial.curves), 'member')}, with valid {metric} {score}."
        return f"Pruned at {epoch_unit} {trial.curves[0][-1]['epoch']:g}, with valid {metric} {score}."


@dataclass
class _PruningObserver(Observer):
    """Records the curves of `trial`, and cancels it if they lag."""

    runner: SweepRunner
    trial: Trial
    allows_parallel_members = False

    def on_member_start(self, job: Job) -> None:
        if job.index > 0 and self.runner.should_prune(self.trial):
            raise JobCancelled
        self.trial.curves.append([])

    def on_progress(self, job: Job, event: ProgressEvent) -> bool:
        runner = self.runner
        runner.progress.show_status(f"trial {self.trial.number}", event.status)
        curve = self.trial.curves[-1]
        if not event.point or (curve and event.point["step"] <= curve[-1]["step"]):  # A retried job repeats points.
            return False
        curve.append(event.point)
        if job.index == 0:
            runner.tracker.send_point(self.trial.number, event.point)
        # A trial without one finite score has diverged, and is left to fail with its cause.
        has_score = compute_mean_best([curve], f"valid_{runner.metric}", runner.sign) < WORST_VALUE
        return has_score and not runner.has_several_members and runner.should_prune(self.trial)

    def on_member_end(self, job: Job, result: MemberResult) -> None:
        self.trial.curves[-1] = result.member.curve


def _describe_error(error: Exception) -> str:
    """Return the message of `error`, after the dotted key of the setting that caused it, if there is one."""
    keys: Sequence[str | int] = error.path if isinstance(error, SettingError) else ()
    message = str(error)
    if isinstance(error, ValidationError):
        keys, message = format_validation_error(error.errors()[0])
    dotted_key = ".".join(map(str, keys))
    return ": ".join(filter(None, [dotted_key, message]))
