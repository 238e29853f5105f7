"""Keras's `ModelCheckpoint`: the metric that it selects by, and its file when a fit ends."""

import math
from copy import copy
from pathlib import Path

import keras
from keras.callbacks import ModelCheckpoint
from keras.src.utils import file_utils

from stopwell.core.errors import SettingError
from stopwell.integrations.checkpoints import SelectionMetric, find_sibling_path
from stopwell.metrics.registry import get_loss_sign, infer_direction


def get_selection_metric(checkpoint: ModelCheckpoint) -> SelectionMetric | None:
    """Return the validation metric by which `checkpoint` selects, or None if it has none or its mode is unknown."""
    if not checkpoint.save_best_only or not checkpoint.monitor.startswith("val_"):
        return None
    resolved = copy(checkpoint)
    try:
        resolved._set_monitor_op()
    except ValueError:  # Keras knows the direction only once the model's metrics are built
        try:
            return SelectionMetric(checkpoint.monitor, infer_direction(checkpoint.monitor))
        except SettingError:
            return None
    return SelectionMetric(checkpoint.monitor, "min" if resolved.monitor_op is keras.ops.less else "max")


def is_best_so_far(checkpoint: ModelCheckpoint, value: float, mode: str) -> bool:
    """Return whether `value` of its metric is at least as good as that of the file that `checkpoint` holds."""
    if checkpoint.best is None:
        return True
    return math.isclose(value, checkpoint.best, rel_tol=1e-6) or get_loss_sign(mode) * (value - checkpoint.best) < 0


def replace_checkpoint(checkpoint: ModelCheckpoint) -> None:
    """Save the model to the path of `checkpoint`. The file that was there stays beside it, as `replaced-NAME`."""
    path = str(checkpoint.filepath)
    if file_utils.exists(path):
        file_utils.copy(path, find_sibling_path(path, "replaced", file_utils.exists))
    _save_model(checkpoint, path)


def add_checkpoint(checkpoint: ModelCheckpoint) -> str:
    """Save the model beside the file of `checkpoint`, as `kept-NAME`, and return that path."""
    path = find_sibling_path(str(checkpoint.filepath), "kept", file_utils.exists)
    _save_model(checkpoint, path)
    return path


def _save_model(checkpoint: ModelCheckpoint, path: str) -> None:
    if not file_utils.is_remote_path(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    if checkpoint.save_weights_only:
        checkpoint.model.save_weights(path)
    else:
        checkpoint.model.save(path)
