"""Lightning's `ModelCheckpoint`: the metric that it selects by, and the files that are added when a fit ends.

`lightning.pytorch` and `pytorch_lightning` define distinct classes, so these are recognized by their attributes.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from stopwell.integrations.checkpoints import SelectionMetric, find_sibling_path, find_unused_path
from stopwell.stopping.validation import normalize_metric_name

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

COUNTER_METRICS = ("step", "epoch", "global_step")
"""A checkpoint that monitors one of these keeps the latest files, not the best."""


def find_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [checkpoint for checkpoint in trainer.checkpoint_callbacks if hasattr(checkpoint, "best_k_models")]


def get_selection_metric(checkpoint: ModelCheckpoint) -> SelectionMetric | None:
    if not checkpoint.save_top_k or checkpoint.monitor is None or checkpoint.monitor in COUNTER_METRICS:
        return None
    return SelectionMetric(checkpoint.monitor, checkpoint.mode)


def find_validation_metrics(trainer: Trainer) -> list[SelectionMetric]:
    """Return the metrics by which the checkpoints of `trainer` are selected, without those of training."""
    metrics = filter(None, map(get_selection_metric, find_checkpoints(trainer)))
    return [metric for metric in metrics if not normalize_metric_name(metric.name).startswith("train_")]


def save_final_weights(trainer: Trainer, get_score: Callable[[SelectionMetric], float | None]) -> None:
    """Save the module as `kept.ckpt` in each checkpoint directory, and as `last.ckpt`. No earlier file is lost.

    `get_score` returns the module's value of a metric that the stopper monitored, and None for any other. A checkpoint
    that selects by another metric keeps its own `best_model_path`.
    """
    checkpoints = [checkpoint for checkpoint in find_checkpoints(trainer) if checkpoint.dirpath]
    final_paths: dict[tuple[str, bool], str] = {}
    for checkpoint in checkpoints:
        if not checkpoint.save_top_k:
            continue
        key = (str(checkpoint.dirpath), checkpoint.save_weights_only)
        if key not in final_paths:

            def is_taken(path: str, checkpoint: ModelCheckpoint = checkpoint) -> bool:
                return path in final_paths.values() or checkpoint.file_exists(path, trainer)

            final_paths[key] = find_unused_path(f"{checkpoint.dirpath}/kept", checkpoint.FILE_EXTENSION, is_taken)
        metric = get_selection_metric(checkpoint)
        score = get_score(metric) if metric else None
        if score is not None:
            checkpoint.best_model_score = torch.tensor(score)
        if metric is None or score is not None:
            checkpoint.best_model_path = final_paths[key]
    for (_, weights_only), path in final_paths.items():
        trainer.save_checkpoint(path, weights_only)
    for checkpoint in checkpoints:
        if checkpoint.last_model_path:
            _replace_last_checkpoint(trainer, checkpoint)


def _replace_last_checkpoint(trainer: Trainer, checkpoint: ModelCheckpoint) -> None:
    """Save `last.ckpt`. The old file is renamed, not overwritten: it may be a link to a file that a metric selected."""
    exists = partial(checkpoint.file_exists, trainer=trainer)
    if exists(checkpoint.last_model_path):
        backup_path = find_sibling_path(checkpoint.last_model_path, "replaced", exists)
        if trainer.is_global_zero:
            checkpoint._fs.mv(checkpoint.last_model_path, backup_path)
    trainer.save_checkpoint(checkpoint.last_model_path, checkpoint.save_weights_only)
