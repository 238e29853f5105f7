"""The optimisers of the TensorFlow backend."""

from itertools import chain

import keras
import tensorflow as tf

from stopwell.core.user_code import ImportSpec, import_callable
from stopwell.models import muon
from stopwell.models.settings import Training

type Gradient = tf.Tensor | tf.IndexedSlices | None

BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8
INITIAL_SLOT_VALUES = {
    "adamw": (0.0, 0.0),
    "adam": (0.0, 0.0),
    "muon": (0.0, 0.0),
    "sgd": (0.0,),
    "adagrad": (0.1,),
    "rmsprop": (0.0, 0.0),
}
"""For each optimiser, the initial value of each accumulator that it keeps per variable."""


def is_kernel(variable: tf.Variable) -> bool:
    return variable.shape.rank > 1 and "bias" not in variable.name  # a GRU's bias is a matrix


def _update_with_muon(
    kernel: tf.Variable, gradient: tf.Tensor, momentum: tf.Variable, learning_rate: tf.Tensor
) -> None:
    new_momentum = momentum.assign(gradient + muon.MOMENTUM * (momentum - gradient))
    nesterov_momentum = tf.reshape(gradient + muon.MOMENTUM * (new_momentum - gradient), (-1, kernel.shape[-1]))
    update = muon.compute_update(nesterov_momentum, tf.norm(nesterov_momentum), tf.transpose)
    kernel.assign_sub(learning_rate * tf.reshape(update, kernel.shape))


class FusedOptimizer:
    """A built-in optimiser on TensorFlow's fused kernels, which take one operation per variable where Keras takes ten.

    With `keras.optimizers.AdamW`, a training step of the default MLPs is about 1.3 times as long
    (benchmarks.optimizers).
    """

    def __init__(self, training: Training, variables: list[tf.Variable]) -> None:
        self.variables = variables
        self._training = training
        self._step_count = tf.Variable(0, dtype=tf.int64)
        initial_values = INITIAL_SLOT_VALUES[str(training.optimizer)]
        self._slots = [
            [tf.Variable(tf.fill(variable.shape, value)) for value in initial_values] for variable in variables
        ]
        ranks = [variable.shape.rank if is_kernel(variable) else 0 for variable in variables]
        self._muon_indices = muon.select_hidden_kernels(ranks) if training.optimizer == "muon" else []

    @property
    def state_variables(self) -> list[tf.Variable]:
        return [self._step_count, *chain.from_iterable(self._slots)]

    def apply(self, gradients: list[Gradient], learning_rate: tf.Tensor) -> None:
        dense_gradients = [
            tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient)
            for variable, gradient in zip(self.variables, gradients, strict=True)
        ]
        if self._training.clip_norm:
            dense_gradients, _ = tf.clip_by_global_norm(dense_gradients, self._training.clip_norm)
        step_count = tf.cast(self._step_count.assign_add(1), tf.float32)
        for index, (variable, gradient) in enumerate(zip(self.variables, dense_gradients, strict=True)):
            if self._training.kernel_decay and is_kernel(variable):
                variable.assign(variable * (1 - learning_rate * self._training.kernel_decay))
            if index in self._muon_indices:
                _update_with_muon(variable, gradient, self._slots[index][0], learning_rate)
            else:
                self._update_variable(variable, gradient, self._slots[index], learning_rate, step_count)

    def _update_variable(
        self,
        variable: tf.Variable,
        gradient: tf.Tensor,
        slots: list[tf.Variable],
        learning_rate: tf.Tensor,
        step_count: tf.Tensor,
    ) -> None:
        training = self._training
        arguments = {"var": variable.handle, "grad": gradient, "lr": learning_rate}
        match training.optimizer:
            case "sgd":
                tf.raw_ops.ResourceApplyMomentum(accum=slots[0].handle, momentum=training.momentum, **arguments)
            case "adagrad":
                tf.raw_ops.ResourceApplyAdagrad(accum=slots[0].handle, **arguments)
            case "rmsprop":
                # This kernel adds epsilon inside the square root, where PyTorch adds it outside.
                tf.raw_ops.ResourceApplyRMSProp(
                    ms=slots[0].handle, mom=slots[1].handle, rho=0.9, momentum=0.0, epsilon=EPSILON**2, **arguments
                )
            case _:
                tf.raw_ops.ResourceApplyAdam(
                    m=slots[0].handle,
                    v=slots[1].handle,
                    beta1_power=BETA_1**step_count,
                    beta2_power=BETA_2**step_count,
                    beta1=BETA_1,
                    beta2=BETA_2,
                    epsilon=EPSILON,
                    **arguments,
                )


class UserOptimizer:
    """A Keras optimiser that the experiment names."""

    def __init__(self, training: Training, weights: list[keras.Variable]) -> None:
        optimizer_spec = training.optimizer
        assert isinstance(optimizer_spec, ImportSpec)
        clipping = {"global_clipnorm": training.clip_norm} if training.clip_norm else {}
        arguments = clipping | optimizer_spec.args
        self._optimizer = import_callable(optimizer_spec.use)(learning_rate=training.learning_rate, **arguments)
        self._optimizer.build(weights)
        self._weights = weights
        self.variables = [weight.value for weight in weights]
        self.state_variables = self._optimizer.variables

    def apply(self, gradients: list[Gradient], learning_rate: tf.Tensor) -> None:
        self._optimizer.learning_rate.assign(learning_rate)
        self._optimizer.apply(gradients, self._weights)
