"""Find the per-row losses behind the validation loss that Lightning or the Trainer logs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from stopwell.integrations.torch.batches import count_dataset_rows
from stopwell.integrations.torch.inputs import InputRecorder
from stopwell.integrations.torch.losses import LossCall, LossCallObserver
from stopwell.integrations.torch.model_handle import TorchModelHandle, disable_compilation
from stopwell.stopping.validation import PerRowValidation, Validation, average_metrics, merge_validations

MAX_LOGITS = 1 << 24
"""A language model's logits would fill the memory. Past this count, only the losses are kept."""
EXACT_TOLERANCE = 1e-4
DISTRIBUTED_TOLERANCE = 0.03
"""Distributed samplers pad their shards with repeated rows, which a logged mean may leave out."""
APPROXIMATE_TOLERANCE = 0.25
"""For a logged loss that has a penalty added, or that is divided by another count of tokens."""


class _Candidate(NamedTuple):
    """A series of loss calls, one in each batch of a validation loader."""

    loader_index: int
    signature: Hashable
    call_index: int | None
    """Among the batch's calls with this signature. None pools them, as for a loop over time steps."""


@dataclass(frozen=True)
class _BatchLoss:
    rows: PerRowValidation
    """Its `keys`, if any, are indices into `example_keys`."""
    example_keys: np.ndarray | None
    value: float
    """What the call returned."""
    precision: float


class _Summary(NamedTuple):
    row_mean: float
    batch_mean: float
    weighted_batch_mean: float
    """Weighted by the number of examples in each batch."""
    precision: float
    row_count: float


class LoggedLossMatcher:
    """Observes the loss calls of each validation pass of one fit, and selects the series that reproduces `valid_loss`.

    The logged value is monitored. The selected series adds standard errors, accuracy and rows for a verdict, and
    is calibrated only if it is exactly the logged value.
    """

    def __init__(self, model_handle: TorchModelHandle) -> None:
        self._model_handle = model_handle
        self._mismatched: set[_Candidate] = set()
        """Those that were far from the logged value at some check, so that an approximate match is a coincidence."""
        self._is_calibrated: bool | None = None
        """Decided once, since calibrated and uncalibrated checks cannot be compared."""
        self._series: dict[_Candidate, list[_BatchLoss]] = defaultdict(list)
        self.start_batch()

    def start_batch(self, loader_index: int = 0) -> None:
        """Call between the batches of a validation pass."""
        self._loader_index = loader_index
        self._call_counts = Counter[Hashable]()
        self._batch_positions: list[tuple[_Candidate, int]] = []

    def discard_padding(self, real_fraction: float) -> None:
        """Keep only the first `real_fraction` of the current batch, whose other examples a sampler has repeated."""
        for candidate, position in reversed(self._batch_positions):
            batch = _truncate_batch(self._series[candidate].pop(position), real_fraction)
            if len(batch.rows.losses):
                self._series[candidate].insert(position, batch)

    def run_validation(
        self,
        validate: Callable[[], Mapping[str, float]],
        loaders: Sequence[object],
        recorder: InputRecorder | None,
    ) -> Validation:
        """Return the metrics of `validate` over all processes, with the rows behind `valid_loss` if they are found.

        `loaders` are those that `validate` reads. With a `recorder`, the rows have keys.
        """
        metrics, series = self._observe_calls(validate, recorder)
        summaries = {key: _summarize_series(batches, loaders[key.loader_index]) for key, batches in series.items()}
        by_process = self._model_handle.all_gather((metrics, summaries))
        metrics = average_metrics([process_metrics for process_metrics, _ in by_process])
        summaries = _average_summaries([process_summaries for _, process_summaries in by_process])
        logged = metrics.get("valid_loss")
        selected, is_exact = self._select_candidate(summaries, logged)
        if self._is_calibrated is None:
            self._is_calibrated = is_exact
        if selected is None:
            return metrics
        batches = series.get(selected)  # a process whose shard is all padding has none
        row_count = count_dataset_rows(loaders[selected.loader_index])
        local_rows = _join_batches(batches, row_count, self._model_handle.process_count) if batches else None
        rows = merge_validations([part for part in self._model_handle.all_gather(local_rows) if part])
        assert isinstance(rows, PerRowValidation)
        scale = 1.0 if logged is None or not rows.losses.mean() else logged / rows.losses.mean()
        return replace(
            rows,
            losses=rows.losses * scale,
            is_plain_cross_entropy=rows.is_plain_cross_entropy and self._is_calibrated,
            metrics=metrics,
        )

    def _observe_calls(
        self, validate: Callable[[], Mapping[str, float]], recorder: InputRecorder | None
    ) -> tuple[dict[str, float], dict[_Candidate, list[_BatchLoss]]]:
        logit_count = 0

        def record_call(call: LossCall) -> None:
            nonlocal logit_count
            outputs = call.get_outputs()
            if not outputs.numel() or not call.has_label_per_row:
                return
            logit_count += outputs.numel()
            keys = None
            if recorder:
                # A symmetric loss may be given the labels first.
                traced = [tensor for tensor in (call.inputs, call.labels) if recorder.get_tags(tensor)]
                keys = recorder.find_keys(traced[0], len(outputs)) if traced else None
            indices = None if keys is None else np.arange(len(keys))
            rows = call.loss.score_rows(outputs, call.labels, logit_count <= MAX_LOGITS, indices)
            if not len(rows.losses):
                return
            if call.loss.options.get("label_smoothing"):  # the logged loss is not the one that calibration minimises
                rows = replace(rows, is_plain_cross_entropy=False)
            batch = _BatchLoss(rows, keys, call.result.mean().item(), torch.finfo(call.result.dtype).eps)
            class_count = outputs.shape[-1] if call.loss.is_classification and outputs.ndim > 1 else 0
            signature = call.loss.function.__name__, call.loss.options.get("weight") is None, class_count
            for call_index in (self._call_counts[signature], None):
                candidate = _Candidate(self._loader_index, signature, call_index)
                self._batch_positions.append((candidate, len(self._series[candidate])))
                self._series[candidate].append(batch)
            self._call_counts[signature] += 1

        self.start_batch()
        with (
            disable_compilation(),
            recorder.record_inputs() if recorder else nullcontext(),
            LossCallObserver(record_call),
        ):
            metrics = dict(validate())
        series = {candidate: batches for candidate, batches in self._series.items() if batches}
        self._series.clear()
        repeated = {candidate._replace(call_index=None) for candidate in series if candidate.call_index}
        return metrics, {key: value for key, value in series.items() if key.call_index is not None or key in repeated}

    def _select_candidate(
        self, summaries: Mapping[_Candidate, _Summary], logged: float | None
    ) -> tuple[_Candidate | None, bool]:
        """Return the series behind `logged`, or None, and whether it reproduces `logged` exactly."""
        if logged is None:
            first_loader = [candidate for candidate in summaries if candidate.loader_index == 0]
            return (first_loader[0], True) if len(first_loader) == 1 else (None, False)
        if not math.isfinite(logged):
            return None, False
        errors = {candidate: _compute_error(summary, logged) for candidate, summary in summaries.items()}
        self._mismatched |= {candidate for candidate, error in errors.items() if not error <= APPROXIMATE_TOLERANCE}
        tolerance = DISTRIBUTED_TOLERANCE if self._model_handle.process_count > 1 else EXACT_TOLERANCE
        exact = [key for key, error in errors.items() if error <= max(tolerance, 4 * summaries[key].precision)]
        matches = exact or [candidate for candidate in errors if candidate not in self._mismatched]
        return min(matches, key=errors.__getitem__, default=None), bool(exact)


def _truncate_batch(batch: _BatchLoss, fraction: float) -> _BatchLoss:
    rows = batch.rows
    example_keys = batch.example_keys
    row_count = round(fraction * len(rows.losses))
    if example_keys is not None and rows.keys is not None:
        example_keys = example_keys[: round(fraction * len(example_keys))]
        row_count = int((rows.keys < len(example_keys)).sum())
    arrays = {name: getattr(rows, name) for name in ("losses", "logits", "labels", "keys")}
    truncated = {name: array[:row_count] for name, array in arrays.items() if array is not None}
    return replace(batch, rows=replace(rows, **truncated), example_keys=example_keys)


def _average_summaries(summaries_by_process: Sequence[Mapping[_Candidate, _Summary]]) -> dict[_Candidate, _Summary]:
    grouped = defaultdict(list)
    for summaries in summaries_by_process:
        for candidate, summary in summaries.items():
            grouped[candidate].append(summary)
    return {
        candidate: _Summary(*np.average(group, axis=0, weights=[summary.row_count for summary in group]))
        for candidate, group in grouped.items()
    }


def _summarize_series(batches: Sequence[_BatchLoss], loader: object) -> _Summary:
    values = [batch.value for batch in batches]
    losses = np.concatenate([batch.rows.losses for batch in batches])
    weights = np.ones(len(values))
    row_count = count_dataset_rows(loader)
    batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if row_count and batch_size:
        weights[-1] = (row_count % batch_size or batch_size) / batch_size
    return _Summary(
        float(losses.mean()),
        float(np.mean(values)),
        float(np.average(values, weights=weights)),
        batches[0].precision,
        len(losses),
    )


def _compute_error(summary: _Summary, logged: float) -> float:
    """Return the relative distance from `logged` to the nearest way of averaging the series."""
    means = (summary.row_mean, summary.batch_mean, summary.weighted_batch_mean)
    return float(min(abs(mean - logged) for mean in means) / (abs(logged) or 1))


def _join_batches(batches: Sequence[_BatchLoss], row_count: int | None, process_count: int) -> PerRowValidation:
    """Return the rows of `batches`. Losses of tokens or pixels are correlated, so each example's count as one row."""
    rows = PerRowValidation.concatenate([batch.rows for batch in batches])
    keys = None
    indices = None
    if rows.keys is not None:
        example_keys = [batch.example_keys for batch in batches if batch.example_keys is not None]
        offsets = np.cumsum([0, *map(len, example_keys[:-1])])
        keys = np.concatenate(example_keys)
        indices = rows.keys + np.repeat(offsets, [len(batch.rows.losses) for batch in batches])
    if not row_count or len(rows.losses) <= row_count:
        is_one_to_one = indices is not None and len(np.unique(indices)) == len(indices)
        return replace(rows, keys=keys[indices] if keys is not None and is_one_to_one else None)
    if keys is not None and indices is not None and len(keys) <= row_count:
        sums = np.bincount(indices, rows.losses, len(keys))
    else:  # the examples are not known, so equal runs of consecutive losses approximate them
        run_count = math.ceil(row_count / process_count)
        sums = np.add.reduceat(rows.losses, np.arange(run_count) * len(rows.losses) // run_count)
        keys = None
    return replace(rows, losses=sums * len(sums) / len(rows.losses), keys=keys)
