"""The layers of `stopwell.models.layers` as Keras layers. The names of their weights are part of the stored keys."""

import math

import keras
import tensorflow as tf
from keras.initializers import RandomNormal, RandomUniform

from stopwell.models import layers

CELLS = {"plain": keras.layers.SimpleRNN, "gru": keras.layers.GRU, "lstm": keras.layers.LSTM}


class BatchNormalization(keras.layers.BatchNormalization):
    """Trains on images with TensorFlow's fused kernel, where Keras makes a dozen passes over them."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training or inputs.shape.rank != 4:
            return super().call(inputs, training)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, self.gamma, self.beta, epsilon=self.epsilon)
        for moving_average, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving_average.assign(moving_average * self.momentum + value * (1 - self.momentum))
        return outputs


class Periodic(keras.Layer):
    def __init__(self, layer: layers.Periodic) -> None:
        super().__init__()
        self.numeric_count = layer.numeric_count
        shape = (layer.numeric_count, 1, layer.frequency_count)
        self.frequencies = self.add_weight(
            name="frequencies", shape=shape, initializer=RandomNormal(0, layer.FREQUENCY_STD)
        )
        self.phases = self.add_weight(name="phases", shape=shape, initializer=RandomUniform(-math.pi, math.pi))
        self.mixes = self.add_weight(
            name="mixes",
            shape=(layer.numeric_count, layer.frequency_count, layer.EMBEDDING_SIZE),
            initializer=RandomNormal(0, 0.5 / layer.frequency_count**0.5),
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        numbers = tf.transpose(inputs[:, : self.numeric_count])[..., None]
        cosines = tf.cos(numbers * self.frequencies + self.phases)
        embeddings = tf.transpose(tf.matmul(cosines, self.mixes), (1, 0, 2))
        return tf.concat([inputs, tf.reshape(embeddings, (-1, self.numeric_count * layers.Periodic.EMBEDDING_SIZE))], 1)


class EnsembleInputScale(keras.Layer):
    def __init__(self, layer: layers.EnsembleInputScale) -> None:
        super().__init__()
        self.member_count = layer.member_count
        self.input_size = layer.input_size
        shape = (layer.member_count * layer.input_size,)
        self.scales = self.add_weight(name="scales", shape=shape, initializer=RandomNormal())
        self.scales.assign(tf.sign(self.scales) / layer.LEARNING_RATE_FACTOR)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        scales = tf.reshape(self.scales, (self.member_count, self.input_size))
        scales = layers.EnsembleInputScale.LEARNING_RATE_FACTOR * scales
        if training:
            row_count = tf.shape(inputs)[0]
            return inputs * tf.tile(scales, (row_count // self.member_count + 1, 1))[:row_count]
        return tf.reshape(inputs[:, None] * scales, (-1, self.input_size))


class EnsembleOutputMean(keras.Layer):
    def __init__(self, layer: layers.EnsembleOutputMean) -> None:
        super().__init__()
        self.member_count = layer.member_count
        self.output_size = layer.output_size

    def call(self, outputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        shape = (-1, self.member_count, self.output_size)
        member_mask = tf.one_hot(tf.range(tf.shape(outputs)[0]) % self.member_count, self.member_count)
        selected = tf.reduce_sum(tf.reshape(outputs, shape) * member_mask[..., None], 1)
        return selected if training else tf.reduce_mean(tf.reshape(selected, shape), 1)


def build_layer(layer: layers.Layer, initializer_name: str, dtype: str) -> keras.Layer:
    """Return the Keras layer for `layer`. `dtype` is a Keras dtype policy, which a sparse layer does not follow."""
    options: dict[str, object] = {"kernel_initializer": initializer_name}
    if initializer_name == "unit_normal":
        options = {"kernel_initializer": RandomNormal(0, 1), "bias_initializer": RandomNormal(0, 1)}
    match layer:
        case layers.Dense(_, output_size, is_sparse, has_bias):
            dense_dtype = "float32" if is_sparse else dtype
            return keras.layers.Dense(output_size, use_bias=has_bias, dtype=dense_dtype, **options)
        case layers.Conv(_, output_channels, kernel_size, stride, has_bias):
            return keras.layers.Conv2D(
                output_channels, kernel_size, stride, padding="same", use_bias=has_bias, dtype=dtype, **options
            )
        case layers.Recurrent(_, hidden_size, cell, is_last):
            return CELLS[cell](hidden_size, return_sequences=not is_last, dtype=dtype, **options)
        case layers.BatchNorm():
            # PyTorch's values. With Keras's momentum of 0.99, the statistics lag by hundreds of steps.
            return BatchNormalization(momentum=0.9, epsilon=1e-5, dtype=dtype)
        case layers.Activation(name):
            return keras.layers.Activation(name, dtype=dtype)
        case layers.Dropout(rate):
            return keras.layers.Dropout(rate, dtype=dtype)
        case layers.MaxPool():
            return keras.layers.MaxPooling2D(2, dtype=dtype)
        case layers.Flatten():
            return keras.layers.Flatten(dtype=dtype)
        case layers.Periodic():
            return Periodic(layer)
        case layers.EnsembleInputScale():
            return EnsembleInputScale(layer)
        case layers.EnsembleOutputMean():
            return EnsembleOutputMean(layer)
