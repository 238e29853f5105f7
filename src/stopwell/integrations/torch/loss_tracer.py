"""Trace which layer computed a tensor, which data it depends on, and what was applied to it after that layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from stopwell.integrations.torch.dataflow import DataflowTracer, Tags, get_operation_name, iterate_tensors

ACTIVATIONS = frozenset({"sigmoid", "softmax", "tanh", "softplus", "relu", "exp", "expm1", "log", "log1p", "sqrt"})
ARITHMETIC = frozenset({"add", "sub", "mul"})
"""With a constant or with data. Sums of several outputs, as for several dropout samples, are not recorded."""
SEQUENCE_SLICE = "slice"
"""Of positions in a sequence, as when logits are shifted against their labels."""
TRANSPOSE = "transpose"
_ALIASES = {"permute": TRANSPOSE, "movedim": TRANSPOSE, "radd": "add", "iadd": "add", "rsub": "sub", "isub": "sub"}
_ALIASES |= {"rmul": "mul", "imul": "mul"}


@dataclass(frozen=True)
class _Parameter:
    """The tag of a tensor that is computed from parameters alone, such as a normalised weight or an L2 penalty."""

    parameter_id: int


@dataclass(frozen=True)
class _Layer:
    """The tag of a tensor that is computed by applying this parameter to data. It replaces all earlier tags."""

    parameter_id: int


@dataclass(frozen=True)
class _Operation:
    name: str
    follows_layer: bool


class _Data:
    """The tag of one tensor that was created before tracing began or outside PyTorch, such as a batch's labels."""


class Lineage(NamedTuple):
    layers: frozenset[_Layer]
    """The last parameters on each path to the tensor."""
    data: frozenset[_Data]
    """The data that reaches the tensor without passing through a layer."""
    output_operations: frozenset[str]
    """Those applied after `layers`."""
    data_operations: frozenset[str]

    @property
    def sources(self) -> Tags:
        return self.layers | self.data


class LineageTracer(DataflowTracer):
    def __init__(self, on_backward: Callable[[Tensor], None] = lambda loss: None) -> None:
        """`on_backward` is called with each tensor that is about to be backpropagated."""
        super().__init__()
        self._on_backward = on_backward
        self._exported_tags: Tags = frozenset()
        self.applied_layers: set[_Layer] = set()

    def get_lineage(self, value: object) -> Lineage:
        """Return the lineage of `value`. For an array or a list, it is that of all tensors that were converted."""
        if isinstance(value, Tensor):
            self._set_initial_tag(value)
        tags = self.get_tags(value) if isinstance(value, Tensor) else self._exported_tags
        operations = [tag for tag in tags if isinstance(tag, _Operation)]
        return Lineage(
            frozenset(tag for tag in tags if isinstance(tag, _Layer)),
            frozenset(tag for tag in tags if isinstance(tag, _Data)),
            frozenset(operation.name for operation in operations if operation.follows_layer),
            frozenset(operation.name for operation in operations if not operation.follows_layer),
        )

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = get_operation_name(function)
        if name == "backward":
            for _, loss in iterate_tensors(args[0]):
                self._on_backward(loss)
        elif name in ("numpy", "tolist", "__array__"):
            self._exported_tags |= self.get_tags(args[0])
        return super().__torch_function__(function, types, args, kwargs)

    def _set_initial_tag(self, tensor: Tensor) -> None:
        if tensor not in self._tags:
            tag = _Parameter(id(tensor)) if isinstance(tensor, nn.Parameter) else _Data()
            self.set_tags(tensor, frozenset({tag}))

    def derive_tags(self, function: Callable, args: tuple, kwargs: dict, result: Tensor) -> Tags:
        tensors = [tensor for _, tensor in iterate_tensors((args, kwargs))]
        for tensor in tensors:
            self._set_initial_tag(tensor)
        parameters = [tensor for tensor in tensors if self._is_parameter(tensor)]
        if len(parameters) == len(tensors):
            return self.get_tags(parameters) or frozenset({_Data()})
        layers = frozenset(_Layer(tag.parameter_id) for tag in self.get_tags(parameters) if isinstance(tag, _Parameter))
        self.applied_layers |= layers
        if any(parameter.numel() > 1 for parameter in parameters):
            return layers
        non_parameters = [tensor for tensor in tensors if not self._is_parameter(tensor)]
        output_count = sum(any(isinstance(tag, _Layer) for tag in self.get_tags(tensor)) for tensor in non_parameters)
        name = _get_recorded_name(function, args, result, output_count)
        operations = {_Operation(name, follows_layer=output_count > 0)} if name else set()
        return self.get_tags(non_parameters) | layers | operations

    def _is_parameter(self, tensor: Tensor) -> bool:
        tags = self.get_tags(tensor)
        return bool(tags) and all(isinstance(tag, _Parameter) for tag in tags)


def _get_recorded_name(function: Callable, args: tuple, result: Tensor, output_count: int) -> str | None:
    """Return the name to record for `function`, or None for one that cannot change what a loss measures."""
    name = get_operation_name(function).strip("_")
    name = _ALIASES.get(name, name)
    if name == "getitem" and args[0].ndim == result.ndim == 3 and args[0].shape[1] == result.shape[1] + 1:
        return SEQUENCE_SLICE
    if name in ARITHMETIC:
        return name if output_count < 2 else None
    return name if name in (*ACTIVATIONS, TRANSPOSE, "pad") else None
