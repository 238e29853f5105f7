"""The TensorFlow backend: Keras layers, trained by one graph that takes many steps per call."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ["KERAS_BACKEND"] = "tensorflow"

import math
from collections.abc import Callable, Iterable
from functools import cache, cached_property

import numpy as np

from stopwell.core.process import suppress_stderr

with suppress_stderr():  # it announces oneDNN before it has read its logging level
    import keras
    import tensorflow as tf

from stopwell.core.errors import StopwellError
from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.integrations.keras.weights import KerasWeights, copy_to_numpy
from stopwell.models.backends.base import LayerSummary, ModelSpec, Steps, iter_batches
from stopwell.models.backends.tensorflow_layers import build_layer
from stopwell.models.backends.tensorflow_optimizers import FusedOptimizer, UserOptimizer, is_kernel
from stopwell.models.missing_labels import EXACT_PREDICTIONS
from stopwell.models.network import LayeredFamily, NeuralFamily
from stopwell.stopping.stopper import Snapshot

type Graph = Callable[..., tf.Tensor]
"""A `tf.function`."""
type GraphInputs = tf.Tensor | tuple[tf.Tensor, tf.Tensor, tf.Tensor]
"""Dense rows, or the row offsets, column indices and values of a CSR matrix."""

ELEMENTWISE_LOSSES = {
    "squared": lambda outputs, labels: tf.square(outputs - labels),
    "absolute": lambda outputs, labels: tf.abs(outputs - labels),
    "binary": lambda outputs, labels: tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs),
    # The deviances with a log link. The Tweedie power is 1.5.
    "poisson": lambda outputs, labels: (
        2 * (tf.math.xlogy(labels, labels) - labels * outputs - labels + tf.exp(outputs))
    ),
    "tweedie": lambda outputs, labels: 4 * (labels * tf.exp(-outputs / 2) + tf.exp(outputs / 2) - 2 * tf.sqrt(labels)),
}


def _compute_accuracy(outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(tf.argmax(outputs, 1, labels.dtype) == labels, tf.float32))


METRICS = {"accuracy": _compute_accuracy}


def _compute_cross_entropy(outputs: tf.Tensor, labels: tf.Tensor, smoothing: float) -> tf.Tensor:
    class_count = outputs.shape[1]
    targets = tf.one_hot(labels, class_count) * (1 - smoothing) + smoothing / class_count
    return tf.nn.softmax_cross_entropy_with_logits(targets, outputs)


def _warp_images(images: tf.Tensor, warps: tf.Tensor) -> tf.Tensor:
    """Transform `images` by `warps`, whose coordinates in -1..1 are first converted to the pixels that the op takes."""
    height, width = images.shape[1:3]
    to_pixels = np.array([[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1]])
    pixel_warps = to_pixels[:2, :2].astype("float32") @ warps @ np.linalg.inv(to_pixels).astype("float32")
    pixel_warps += (to_pixels[:2] * [0, 0, 1]).astype("float32")
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.pad(tf.reshape(pixel_warps, (-1, 6)), [[0, 0], [0, 2]]),
        output_shape=(height, width),
        fill_value=0.0,
        interpolation="BILINEAR",
    )


def _slice_sparse_rows(inputs: GraphInputs, row_slice: slice, column_count: int) -> tf.SparseTensor:
    row_offsets, column_indices, values = inputs
    if row_slice.stop is not None:
        row_offsets = row_offsets[row_slice.start : row_slice.stop + 1]
    entry_slice = slice(row_offsets[0], row_offsets[-1])
    row_indices = tf.ragged.row_splits_to_segment_ids(row_offsets - row_offsets[0])
    shape = tf.stack([tf.size(row_offsets, tf.int64) - 1, column_count])
    return tf.SparseTensor(tf.stack([row_indices, column_indices[entry_slice]], 1), values[entry_slice], shape)


@cache
def _list_gpus() -> list[tf.config.PhysicalDevice]:
    """Return the GPUs, and raise `StopwellError` if TensorFlow lists one but cannot compute on it."""
    with suppress_stderr():  # it logs a missing driver as an error
        gpus = tf.config.list_physical_devices("GPU")
    try:
        if gpus:
            tf.reduce_sum(tf.ones((2, 2)) @ tf.ones((2, 2))).numpy()
    except (tf.errors.OpError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StopwellError(
            f"this TensorFlow cannot run on the GPU ({cause}). To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
        ) from None
    return gpus


def _has_bf16(gpu: tf.config.PhysicalDevice) -> bool:
    return tf.config.experimental.get_device_details(gpu).get("compute_capability", ()) >= (8,)


class TensorFlowBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        gpus = _list_gpus()
        self.device = "cuda" if gpus else "cpu"
        if spec.seed is not None:
            keras.utils.set_random_seed(spec.seed)
            if gpus:
                tf.config.experimental.enable_op_determinism()

        family = spec.get_family(NeuralFamily)
        gpu_has_bf16 = _has_bf16(gpus[0]) if gpus else None
        self.precision = spec.select_precision(gpu_has_bf16, family.is_faster_in_bf16(spec.features.shape))
        self._input_shape = family.get_input_shape(spec.features.shape)
        self._is_layered = isinstance(family, LayeredFamily)
        self._is_sparse = self._is_layered and spec.features.is_sparse
        self._l2 = family.l2 if isinstance(family, LayeredFamily) else 0.0
        self.network = self._build_network(family)
        self.weights = KerasWeights(self.network)
        self._training_graph: Graph | None = None

    def _build_network(self, family: NeuralFamily) -> keras.Model:
        if isinstance(family, LayeredFamily):
            dtype = "mixed_bfloat16" if self.precision == "bf16" else "float32"
            layers = [build_layer(layer, family.init, dtype) for layer in family.list_layers(self.spec)]
            return keras.Sequential([keras.Input(self._input_shape, sparse=self._is_sparse), *layers])
        network = family.instantiate(keras.Model, self._input_shape, self.spec.features.task.outputs)
        network(tf.zeros((1, *self._input_shape)))  # creates its weights
        return network

    @cached_property
    def _optimizer(self) -> FusedOptimizer | UserOptimizer:
        if not isinstance(self.spec.training.optimizer, str):
            return UserOptimizer(self.spec.training, self.network.trainable_variables)
        return FusedOptimizer(self.spec.training, [variable.value for variable in self.network.trainable_variables])

    @cached_property
    def _user_loss(self) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None:
        return self.spec.build_user_loss()

    @property
    def _input_signature(self) -> tf.TensorSpec | tuple[tf.TensorSpec, ...]:
        if self._is_sparse:
            return tuple(tf.TensorSpec([None], dtype) for dtype in (tf.int64, tf.int64, tf.float32))
        features = self.spec.features
        return tf.TensorSpec([None, *features.shape], features.make_blank_batch().dtype)

    def _to_graph_inputs(self, batch: Inputs) -> GraphInputs:
        if self._is_sparse:
            return batch.indptr.astype(np.int64), batch.indices.astype(np.int64), batch.data
        return batch.toarray() if self.spec.features.is_sparse else batch

    def _compute_outputs(
        self, inputs: GraphInputs, training: bool, row_slice: slice = slice(None), warps: tf.Tensor | None = None
    ) -> tf.Tensor:
        features = self.spec.features
        if self._is_sparse:
            batch = _slice_sparse_rows(inputs, row_slice, features.shape[0])
        else:
            batch = inputs[row_slice]
            if batch.dtype == tf.uint8:
                batch = tf.cast(batch, tf.float32) * features.pixel_scale
            if warps is not None:
                batch = _warp_images(batch, warps[row_slice])
            batch = tf.reshape(batch, (-1, *self._input_shape))
        return tf.cast(self.network(batch, training=training), tf.float32)

    def _mask_missing_labels(self, outputs: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return `outputs` and `labels` with an exact prediction wherever `labels` is NaN."""
        task = self.spec.features.task
        if not task.is_multi_output:
            return outputs, labels
        is_missing = tf.math.is_nan(labels)
        exact = EXACT_PREDICTIONS[task.loss_name]
        return tf.where(is_missing, exact.output, outputs), tf.where(is_missing, exact.label, labels)

    def _call_user_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return the user's loss for each row, or their mean if that is all it gives.

        Keras losses take the labels first, and average the last axis, so numeric labels are shaped like `outputs`.
        """
        assert self._user_loss is not None
        if labels.dtype.is_floating:
            labels = tf.reshape(labels, tf.shape(outputs))
        losses = self._user_loss(labels, outputs)
        return tf.reduce_mean(tf.reshape(losses, [tf.shape(outputs)[0], -1]), 1) if losses.shape.rank else losses

    def compute_user_losses(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._call_user_loss(*self._mask_missing_labels(tf.constant(outputs), tf.constant(labels))).numpy()

    def _compute_loss(self, outputs: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        """Return the batch's loss, as a mean over the `labels` that are not NaN."""
        loss = self._compute_mean_loss(*self._mask_missing_labels(outputs, labels), weights)
        if not self.spec.features.task.is_multi_output:
            return loss
        labeled_fraction = tf.reduce_mean(tf.cast(tf.math.is_finite(labels), tf.float32))
        return tf.math.divide_no_nan(loss, labeled_fraction)

    def _compute_mean_loss(self, outputs: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        loss_name = self.spec.features.task.loss_name
        if self._user_loss:
            losses = self._call_user_loss(outputs, labels)
            if weights is not None and not losses.shape.rank:  # It returns only a mean, so call it on each row.
                losses = tf.vectorized_map(
                    lambda row: self._call_user_loss(row[0][None], row[1][None]), (outputs, labels)
                )
        elif loss_name in ELEMENTWISE_LOSSES:
            losses = tf.reduce_mean(ELEMENTWISE_LOSSES[loss_name](outputs, tf.reshape(labels, tf.shape(outputs))), 1)
        else:
            losses = _compute_cross_entropy(outputs, labels, self.spec.training.label_smoothing)
        return tf.reduce_mean(losses if weights is None else losses * weights)

    def _build_training_graph(self, example: Steps) -> Graph:
        """Return the graph that takes any number of steps with the batch size, warps and weights of `example`."""
        batch_size = example.labels.shape[1]
        has_warps = example.warps is not None
        has_weights = example.weights is not None
        metric_names = self.spec.features.task.TRAIN_METRICS
        optimizer = self._optimizer
        kernels = list(filter(is_kernel, optimizer.variables))

        def take_steps(
            inputs: GraphInputs,
            labels: tf.Tensor,
            weights: tf.Tensor,
            warps: tf.Tensor,
            learning_rates: tf.Tensor,
            ema_rates: tf.Tensor,
        ) -> tf.Tensor:
            def take_step(index: tf.Tensor, history: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
                row_slice = slice(index * batch_size, (index + 1) * batch_size)
                with tf.GradientTape() as tape:
                    outputs = self._compute_outputs(inputs, True, row_slice, warps if has_warps else None)
                    loss = self._compute_loss(outputs, labels[index], weights[index] if has_weights else None)
                    loss += sum(self.network.losses)
                    if self._l2:  # `l2_loss` is half the sum of squares
                        loss += 2 * self._l2 * tf.add_n([tf.nn.l2_loss(kernel) for kernel in kernels])
                optimizer.apply(tape.gradient(loss, optimizer.variables), learning_rates[index])
                tf.cond(ema_rates[index] > 0, lambda: self.weights.update_average(ema_rates[index]), lambda: None)
                metrics = [METRICS[name](outputs, labels[index]) for name in metric_names]
                return index + 1, history.write(index, [loss, *metrics])

            step_count = tf.size(learning_rates)
            history = tf.TensorArray(tf.float32, step_count, element_shape=(1 + len(metric_names),))
            _, history = tf.while_loop(
                lambda index, _: index < step_count, take_step, (0, history), parallel_iterations=1
            )
            return history.stack()

        signature = [
            self._input_signature,
            tf.TensorSpec([None, *example.labels.shape[1:]], example.labels.dtype),
            tf.TensorSpec([None, batch_size]),
            tf.TensorSpec([None, 2, 3]),
            tf.TensorSpec([None]),
            tf.TensorSpec([None]),
        ]
        return tf.function(take_steps, signature, autograph=False)

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        if self._training_graph is None:
            self._training_graph = self._build_training_graph(steps)
        history = self._training_graph(
            self._to_graph_inputs(steps.inputs),
            steps.labels,
            np.empty((0, steps.labels.shape[1]), np.float32) if steps.weights is None else steps.weights,
            np.empty((0, 2, 3), np.float32) if steps.warps is None else steps.warps,
            steps.learning_rates.astype(np.float32),
            steps.ema_rates.astype(np.float32),
        )
        return dict(zip(("loss", *self.spec.features.task.TRAIN_METRICS), history.numpy().T, strict=True))

    def _build_forward_graph(self) -> Graph:
        return tf.function(
            lambda inputs: self._compute_outputs(inputs, False), [self._input_signature], autograph=False
        )

    @cached_property
    def _prediction_graph(self) -> Graph:
        return self._build_forward_graph()

    @cached_property
    def _batch_norm_graph(self) -> Graph:
        """A separate graph, because it is traced while the batch-norm layers are in training mode."""
        return self._build_forward_graph()

    @cached_property
    def _warped_prediction_graph(self) -> Graph:
        signature = [self._input_signature, tf.TensorSpec([1, 2, 3])]
        return tf.function(
            lambda inputs, warps: self._compute_outputs(inputs, False, warps=warps), signature, autograph=False
        )

    @cached_property
    def _has_nan_weights(self) -> Graph:
        weights = [variable.value for variable in self.network.trainable_variables]
        return tf.function(lambda: tf.math.is_nan(tf.add_n(list(map(tf.reduce_sum, weights)))), autograph=False)

    def forward(self, batches: Iterable[Inputs]) -> np.ndarray:
        outputs = np.concatenate([self._prediction_graph(self._to_graph_inputs(batch)) for batch in batches])
        # oneDNN's ReLU turns NaN into 0, which would hide that the weights before it have diverged.
        return outputs * np.nan if self._has_nan_weights() else outputs

    def predict(self, inputs: Inputs, warp: np.ndarray | None = None) -> np.ndarray:
        batches = iter_batches(inputs, self.spec.features)
        if warp is None:
            return self.forward(batches)
        return np.concatenate([self._warped_prediction_graph(batch, warp[None]) for batch in batches])

    def update_batch_norm(self, batches: Iterable[Inputs]) -> None:
        self.weights.update_batch_norm(map(self._to_graph_inputs, batches), self._batch_norm_graph)

    def export_weights(self) -> Arrays:
        return copy_to_numpy(self.weights.get_variables())

    def load_weights(self, arrays: Arrays) -> None:
        self.weights.set(arrays)

    def to_arrays(self, snapshot: Snapshot) -> Arrays:
        return snapshot

    from_arrays = to_arrays

    @property
    def _state_variables(self) -> dict[str, keras.Variable | tf.Variable]:
        """The optimiser's variables and the network's, which include the random state of its dropout."""
        variables = [*self.network.variables, *self._optimizer.state_variables]
        return {str(index): variable for index, variable in enumerate(variables)}

    def get_state(self) -> Arrays:
        return {name: np.asarray(variable.numpy()) for name, variable in self._state_variables.items()}

    def set_state(self, state: Arrays) -> None:
        for name, variable in self._state_variables.items():
            variable.assign(state[name])

    def summarize_layers(self) -> list[LayerSummary]:
        if not self._is_layered:
            output_shape = (self.spec.features.task.outputs,)
            return [LayerSummary(type(self.network).__name__, output_shape, self.network.count_params())]
        return [
            LayerSummary(
                type(layer).__name__,
                layer.output.shape[1:],
                sum(math.prod(weight.shape) for weight in layer.trainable_weights),
            )
            for layer in self.network.layers
        ]
