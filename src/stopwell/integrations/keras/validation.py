"""Validate a Keras model by its compiled loss, with the masks and weights that training applies."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import cycle

import keras
import numpy as np
from scipy import sparse

from stopwell.core.errors import StopwellError
from stopwell.integrations.keras.batches import KerasData, count_rows, select_rows
from stopwell.stopping.fingerprints import combine_keys, hash_rows
from stopwell.stopping.validation import PerRowValidation, Validation, normalize_logged_metrics, score_logits

BATCH_SIZE = 256
MAX_LOGITS = 1 << 24
"""A language model's logits would fill the memory. Past this count, only the losses are kept."""
CROSS_ENTROPIES = ("sparse_categorical_crossentropy", "categorical_crossentropy", "binary_crossentropy")


class KerasValidator:
    def __init__(self, model: keras.Model, data: KerasData, class_weight: Mapping[int, float] | None) -> None:
        self.data = data
        self._model = model
        self._class_weight = class_weight
        self._loss = _get_single_loss(model)

    def run_validation(self, with_keys: bool = False) -> Validation:
        """Return the loss, for each row where possible. With `with_keys`, rows have fingerprints of their inputs."""
        batch_losses = []
        batch_sizes = []
        batch_rows: list[PerRowValidation] = []
        for batch in self._iterate_batches():
            inputs, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            sample_weight = self._apply_class_weight(labels, sample_weight)
            outputs, mask, loss = self._forward_function(inputs, labels, sample_weight)
            batch_losses.append(float(loss))
            batch_sizes.append(keras.tree.flatten(outputs)[0].shape[0])
            if self._loss is None or keras.tree.is_nested(outputs):
                continue
            outputs = np.asarray(keras.ops.cast(outputs, "float32"))
            rows = _score_batch(self._loss, np.asarray(labels), outputs, mask, sample_weight)
            if with_keys:
                rows = replace(rows, keys=_hash_inputs(inputs, len(rows.losses)))
            batch_rows.append(rows)
            if sum(rows.logits.size for rows in batch_rows if rows.logits is not None) > MAX_LOGITS:
                batch_rows = [PerRowValidation(rows.losses, keys=rows.keys) for rows in batch_rows]
        if not batch_losses:
            raise StopwellError("validation_data yielded no batch. Pass data that can be iterated more than once.")
        mean_loss = float(np.average(batch_losses, weights=batch_sizes))
        if not batch_rows:
            return mean_loss
        return replace(PerRowValidation.concatenate(batch_rows), metrics={"valid_loss": mean_loss})

    def evaluate_model(self, batch_size: int | None) -> dict[str, float]:
        """Return the loss and the compiled metrics as `fit` logs them, and preserve the epoch's running totals."""
        if count_rows(self.data):
            inputs, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(self.data)
            arguments = {"x": inputs, "y": labels, "sample_weight": sample_weight, "batch_size": batch_size}
        elif isinstance(self.data, list):
            arguments = {"x": (batch for batch in cycle(self.data)), "steps": len(self.data)}
        else:
            arguments = {"x": self.data}
        totals = [(variable, variable.numpy()) for variable in self._model.metrics_variables]
        try:
            logs = self._model.evaluate(**arguments, verbose=0, return_dict=True)
        finally:
            for variable, total in totals:
                variable.assign(total)
        return normalize_logged_metrics({f"val_{name}": value for name, value in logs.items()})

    def _iterate_batches(self) -> Iterable[KerasData]:
        data = self.data
        if isinstance(data, keras.utils.PyDataset):
            return (data[index] for index in range(data.num_batches))
        row_count = count_rows(data)
        if not row_count:
            return data
        return (select_rows(data, slice(start, start + BATCH_SIZE)) for start in range(0, row_count, BATCH_SIZE))

    @cached_property
    def _forward_function(self) -> Callable[[KerasData, KerasData, KerasData], tuple]:
        """A function from a batch to its outputs, their mask and its loss. Under TensorFlow it is a graph."""

        def forward(inputs: KerasData, labels: KerasData, sample_weight: KerasData) -> tuple:
            outputs = self._model(inputs, training=False)
            mask = getattr(outputs, "_keras_mask", None)
            return outputs, mask, self._model._compute_loss(inputs, labels, outputs, sample_weight, training=False)

        if keras.backend.backend() != "tensorflow":
            return forward
        import tensorflow as tf

        return tf.function(forward, reduce_retracing=True)

    def _apply_class_weight(self, labels: KerasData, sample_weight: KerasData) -> KerasData:
        """Return `sample_weight` multiplied by the `class_weight` of each label."""
        if not self._class_weight:
            return sample_weight
        labels = np.asarray(labels)
        is_one_hot = labels.ndim > 1 and labels.shape[-1] > 1
        classes = labels.argmax(axis=-1) if is_one_hot else labels.ravel().round()
        weights = np.array([self._class_weight.get(int(label), 1.0) for label in classes.ravel()], np.float32)
        weights = weights.reshape(classes.shape)
        return weights if sample_weight is None else weights * np.asarray(sample_weight)


def _get_single_loss(model: keras.Model) -> Callable | None:
    """Return the compiled loss of `model`, or None if it has none, has several, or overrides `compute_loss`."""
    overrides_loss = type(model).compute_loss is not keras.Model.compute_loss
    if overrides_loss or model.loss is None or keras.tree.is_nested(model.loss):
        return None
    return keras.losses.get(model.loss)


def _score_batch(
    loss: Callable, labels: np.ndarray, outputs: np.ndarray, mask: KerasData, sample_weight: KerasData
) -> PerRowValidation:
    """Return the weighted loss of each row, and its logits if `loss` is a cross-entropy with one class per label."""
    compute_unreduced = loss.call if isinstance(loss, keras.losses.Loss) else loss
    aligned_labels = labels.reshape(outputs.shape) if labels.size == outputs.size else labels
    losses = np.asarray(compute_unreduced(aligned_labels.astype(np.float32), outputs))
    weights = _combine_weights(losses.shape, mask, sample_weight)
    if losses.ndim:
        row_losses = (losses * weights).reshape(len(outputs), -1).mean(axis=1)
    else:
        row_losses = np.full(len(outputs), losses)

    config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    loss_name = getattr(getattr(loss, "fn", loss), "__name__", "")
    is_binary = loss_name == "binary_crossentropy"
    is_multilabel = is_binary and outputs.size != len(outputs)
    if loss_name not in CROSS_ENTROPIES or config.get("axis", -1) != -1 or is_multilabel or (labels % 1).any():
        return PerRowValidation(row_losses)
    logits = outputs if config.get("from_logits") else _convert_to_logits(outputs, is_binary)
    classes = labels.argmax(axis=-1) if loss_name == "categorical_crossentropy" else labels
    rows = score_logits(logits, classes, None, weights, config.get("ignore_class"))
    is_unweighted = rows.is_plain_cross_entropy and sample_weight is None
    return replace(rows, losses=row_losses, is_plain_cross_entropy=is_unweighted)


def _combine_weights(shape: tuple[int, ...], *factors: KerasData) -> np.ndarray:
    """Return the product of those `factors` that are not None, broadcast along the leading axes of `shape`."""
    weights = np.ones(shape)
    for factor in factors:
        if factor is not None:
            array = np.asarray(factor, float)
            weights = weights * array.reshape(array.shape[: len(shape)] + (1,) * (len(shape) - array.ndim))
    return weights


def _convert_to_logits(probabilities: np.ndarray, is_binary: bool) -> np.ndarray:
    logits = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
    return logits - np.log(np.maximum(1 - probabilities, 1e-7)) if is_binary else logits


def _hash_inputs(inputs: KerasData, row_count: int) -> np.ndarray | None:
    """Return a key for each row of the batch `inputs`, or None unless each of its arrays has `row_count` rows."""
    arrays = [
        keras.ops.convert_to_numpy(item.toarray() if sparse.issparse(item) else item)
        for item in keras.tree.flatten(inputs)
        if item is not None
    ]
    if any(array.shape[:1] != (row_count,) for array in arrays):
        return None
    return combine_keys([hash_rows(array) for array in arrays])
