"""The base classes of the neural network families."""

import math
from typing import TYPE_CHECKING, Literal, Self

from pydantic import field_validator, model_validator

from stopwell.core.errors import SettingError
from stopwell.core.settings import Count, Fraction, NonNegative
from stopwell.models.family import Family
from stopwell.models.frameworks import enable_onednn
from stopwell.models.layers import Activation, BatchNorm, Dense, Dropout, Layer

if TYPE_CHECKING:
    from stopwell.models.backends.base import Backend, ModelSpec


class NeuralFamily(Family):
    """Any network that the PyTorch and TensorFlow backends train, including the user's."""

    def get_input_shape(self, feature_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which the first layer reads a prepared row of `feature_shape`."""
        return feature_shape

    def is_faster_in_bf16(self, feature_shape: tuple[int, ...]) -> bool:
        """Return whether bf16 saves more time than its casts cost, which takes a large network."""
        return False

    def instantiate[T](self, base_class: type[T], input_shape: tuple[int, ...], output_count: int) -> T:
        """Return the network as an instance of `base_class`. Called unless this is a `LayeredFamily`."""
        raise NotImplementedError

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        reads_images = len(self.get_input_shape(spec.features.shape)) == 3
        if reads_images:
            enable_onednn()
        return super().build(framework, spec)


class LayeredFamily(NeuralFamily):
    """A network that lists its layers, from which each backend builds it."""

    hidden: list[Count]
    """The width of each hidden layer."""
    dropout: list[Fraction] = [0.0]
    """The dropout rate after each hidden layer: one for all, or one for each."""
    l2: NonNegative = 0.0
    """The factor by which the sum of squares of every kernel is added to the training loss."""
    init: Literal["glorot_uniform", "glorot_normal", "he_normal", "unit_normal"] = "glorot_uniform"

    @field_validator("dropout", mode="before")
    @classmethod
    def _wrap_single_rate(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]

    @model_validator(mode="after")
    def _validate_dropout_count(self) -> Self:
        if len(self.dropout) not in (1, len(self.hidden)):
            raise SettingError(
                f"give one rate, or one for each of the {len(self.hidden)} hidden layers, not {len(self.dropout)}.",
                "dropout",
            )
        return self

    def list_layers(self, spec: ModelSpec) -> list[Layer]:
        """Return the layers from the input to the output, sized for the features and the task of `spec`."""
        raise NotImplementedError

    def _list_dropout_layers(self, hidden_index: int) -> list[Layer]:
        rate = self.dropout[hidden_index % len(self.dropout)]
        return [Dropout(rate)] if rate else []


class FeedforwardFamily(LayeredFamily):
    """A network that ends in dense layers."""

    activation: Literal["relu", "tanh", "sigmoid", "gelu", "silu"] = "relu"
    batch_norm: bool = False
    norm_after_activation: bool = False

    def get_input_shape(self, feature_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (math.prod(feature_shape),)

    @property
    def _has_bias(self) -> bool:
        """False where batch norm directly follows a layer, and would cancel its bias."""
        return not self.batch_norm or self.norm_after_activation

    def _list_activation_layers(self, channel_count: int, is_spatial: bool) -> list[Layer]:
        activation = Activation(self.activation)
        if not self.batch_norm:
            return [activation]
        norm = BatchNorm(channel_count, is_spatial)
        return [activation, norm] if self.norm_after_activation else [norm, activation]

    def _list_dense_layers(self, input_size: int, spec: ModelSpec, member_count: int = 1) -> list[Layer]:
        """Return the hidden layers, and an output layer with the outputs of `member_count` members."""
        layers: list[Layer] = []
        is_sparse = spec.features.is_sparse
        for index, width in enumerate(self.hidden):
            layers.append(Dense(input_size, width, is_sparse, self._has_bias))
            layers += self._list_activation_layers(width, is_spatial=False)
            layers += self._list_dropout_layers(index)
            input_size = width
            is_sparse = False
        return [*layers, Dense(input_size, member_count * spec.features.task.outputs, is_sparse)]
