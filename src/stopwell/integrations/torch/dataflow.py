"""Propagate tags from the arguments of each PyTorch operation to its results."""

from collections.abc import Callable, Hashable, Iterator, Mapping

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

type Tags = frozenset[Hashable]

_MUTATING_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


def iterate_tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor nested in `value`, with the innermost mapping key above it, or else `name`."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from iterate_tensors(value[key], str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_tensors(item, name)


class DataflowTracer(TorchFunctionMode):
    """While active, gives each result the union of its arguments' tags. Tags are lost outside PyTorch, as in NumPy."""

    def __init__(self) -> None:
        super().__init__()
        self._tags = WeakTensorKeyDictionary()

    def get_tags(self, value: object) -> Tags:
        """Return the tags of all tensors nested in `value`."""
        return frozenset().union(*(self._tags.get(tensor, ()) for _, tensor in iterate_tensors(value)))

    def set_tags(self, tensor: Tensor, tags: Tags) -> None:
        self._tags[tensor] = tags

    def derive_tags(self, function: Callable, args: tuple, kwargs: dict, result: Tensor) -> Tags:
        """Return the tags of `result`, one of the tensors that `function` returned or modified."""
        return self.get_tags((args, kwargs))

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = get_operation_name(function)
        is_mutating = name in _MUTATING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        for _, tensor in iterate_tensors(args[0] if is_mutating and args else result):
            # A no-op such as `weight.to(inputs)` returns its argument, which must keep its own tags.
            if is_mutating or not args or tensor is not args[0]:
                self.set_tags(tensor, self.derive_tags(function, args, kwargs, tensor))
        return result


def get_operation_name(function: Callable) -> str:
    return getattr(function, "__name__", "")
