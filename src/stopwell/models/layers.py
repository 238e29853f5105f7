"""Framework-neutral descriptions of layers, so that an architecture is written once for PyTorch and TensorFlow."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Dense:
    input_size: int
    output_size: int
    is_sparse: bool = False
    """Whether its input is a sparse matrix."""
    has_bias: bool = True


@dataclass(frozen=True)
class Conv:
    input_channels: int
    output_channels: int
    kernel_size: int
    stride: int
    has_bias: bool


@dataclass(frozen=True)
class Recurrent:
    """A layer that reads an image as a sequence of pixel rows."""

    input_size: int
    hidden_size: int
    cell: str
    is_last: bool
    """Whether it outputs only its final time step."""


@dataclass(frozen=True)
class BatchNorm:
    channel_count: int
    is_spatial: bool


@dataclass(frozen=True)
class Activation:
    name: str


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class MaxPool:
    """Max pooling over 2×2 pixels."""


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Periodic:
    """Periodic embeddings of the first `numeric_count` inputs, appended to the inputs (Gorishniy et al., 2022).

    Each embedding is `EMBEDDING_SIZE` learnt linear combinations of `frequency_count` cosines.
    """

    numeric_count: int
    frequency_count: int

    EMBEDDING_SIZE: ClassVar[int] = 4
    FREQUENCY_STD: ClassVar[float] = 1.0
    """The standard deviation of the initial frequencies, in radians."""


@dataclass(frozen=True)
class EnsembleInputScale:
    """A scale for each input and ensemble member. The members share the next layers (TabM: Gorishniy et al., 2025).

    In training, a batch's rows go to the members round-robin, so a step costs the same as one network's. In
    prediction, every row goes to every member.
    """

    input_size: int
    member_count: int

    LEARNING_RATE_FACTOR: ClassVar[float] = 5.0
    """How much faster than other weights the scales learn, so that a useless input is soon suppressed (RealMLP)."""


@dataclass(frozen=True)
class EnsembleOutputMean:
    """Reduces the members' outputs: in training to those of the row's member, and in prediction to their mean."""

    output_size: int
    member_count: int


type Layer = (
    Dense
    | Conv
    | Recurrent
    | BatchNorm
    | Activation
    | Dropout
    | MaxPool
    | Flatten
    | Periodic
    | EnsembleInputScale
    | EnsembleOutputMean
)
