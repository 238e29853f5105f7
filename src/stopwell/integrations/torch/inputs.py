"""Fingerprint the model inputs behind the outputs of a PyTorch validation pass."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from stopwell.integrations.torch.dataflow import DataflowTracer, Tags, get_operation_name, iterate_tensors
from stopwell.integrations.torch.losses import LOSSES
from stopwell.integrations.torch.model_handle import disable_compilation
from stopwell.integrations.torch.weights import to_numpy
from stopwell.stopping.fingerprints import combine_keys, hash_rows

ATTENTION_MASK = "attention_mask"
IGNORED_ARGUMENTS = (ATTENTION_MASK, "labels", "decoder_input_ids", "decoder_attention_mask")
"""The mask only marks padding. The others are labels, which an encoder-decoder also reads."""
REORDERED = "reordered"
"""The tag of a tensor whose rows may no longer be in the order of the inputs."""


@dataclass(frozen=True, eq=False)
class _Input:
    """One tensor argument of one call of the model."""

    index: int
    argument: Hashable
    """Equal for the same argument of the same module in every batch."""
    keys: np.ndarray


class InputRecorder(DataflowTracer):
    """Hashes the tensors that enter the model, and traces which of them each later tensor is computed from.

    So a label that is passed to the model, or one submodule's output that is passed to the next, is not an input.
    """

    def __init__(self, model: nn.Module, skip_outer_call: bool = False) -> None:
        """With `skip_outer_call`, the outermost call of `model` is a whole validation step, as in Lightning's DDP."""
        super().__init__()
        self._model = model
        self._skip_outer_call = skip_outer_call
        self._inputs: list[_Input] = []
        self._call_stack: list[bool] = []
        """For each module call in progress, whether it is the one whose inputs were hashed."""

    @contextmanager
    def record_inputs(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):  # TorchScript does not support hooks
                    hooks.enter_context(module.register_forward_pre_hook(self._enter_module, with_kwargs=True))
                    hook = module.register_forward_hook(self._exit_module, with_kwargs=True, always_call=True)
                    hooks.enter_context(hook)
            with disable_compilation(), self:
                yield

    def _enter_module(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        is_skipped = any(self._call_stack) or (self._skip_outer_call and module is self._model and not self._call_stack)
        tensors = [] if is_skipped else _get_tensor_arguments(module, args, kwargs)
        self._call_stack.append(bool(tensors))
        masks = [to_numpy(tensor) for name, tensor in tensors if name == ATTENTION_MASK and tensor.ndim == 2]
        for position, (name, tensor) in enumerate(tensors):
            is_derived = isinstance(tensor, nn.Parameter) or self.get_tags(tensor)
            if name in IGNORED_ARGUMENTS or is_derived or not tensor.ndim or tensor.is_nested:
                continue
            array = to_numpy(tensor.to_dense())
            mask = masks[0] if len(masks) == 1 and masks[0].shape == array.shape[:2] else None
            self._inputs.append(_Input(len(self._inputs), (module, position), hash_rows(array, mask)))
            self.set_tags(tensor, frozenset(self._inputs[-1:]))

    def _exit_module(self, module: nn.Module, args: tuple, kwargs: dict, outputs: object) -> None:
        if self._call_stack.pop():
            # The trace is lost inside TorchScript and in the threads of DataParallel.
            for _, tensor in iterate_tensors(outputs):
                self.set_tags(tensor, self.get_tags(tensor) or self.get_tags((args, kwargs)))

    def derive_tags(self, function: Callable, args: tuple, kwargs: dict, result: Tensor) -> Tags:
        if function in LOSSES:
            return self.get_tags(args[0] if args else kwargs["input"])
        tags = super().derive_tags(function, args, kwargs, result)
        if tags and not any(self._call_stack) and _can_reorder_rows(get_operation_name(function), args, kwargs):
            return tags | {REORDERED}
        return tags

    def find_keys(self, outputs: object, row_count: int) -> np.ndarray | None:
        """Return the keys of the examples behind the `row_count` rows of `outputs`, or None if they cannot be tied.

        Where the tokens or pixels of one batch were flattened into rows, there are fewer keys than rows.
        """
        tags = self.get_tags(outputs)
        if REORDERED in tags:
            return None
        # Outputs that have passed through NumPy have no tags, and are taken to be in the order of the calls.
        inputs = [item for item in self._inputs if not tags or item in tags]
        batches_by_argument = defaultdict(list)
        for item in inputs:
            batches_by_argument[item.argument].append(item.keys)
        # An argument with a leading dimension of 1 beside larger ones is broadcast, as position ids are.
        batched = [batches for batches in batches_by_argument.values() if max(map(len, batches)) > 1]
        arguments = batched or list(batches_by_argument.values())
        if not arguments:
            return None
        concatenated = [np.concatenate(batches) for batches in arguments]
        separate = [keys for batches in arguments for keys in batches]  # as when twin inputs share one encoder
        for candidate in (concatenated, separate):
            if all(len(keys) == row_count for keys in candidate):
                return combine_keys(candidate)
        batch_size = len(separate[0])
        is_one_batch = len(separate) == len(arguments) and all(len(keys) == batch_size for keys in separate)
        return combine_keys(separate) if is_one_batch and batch_size and row_count % batch_size == 0 else None


def _get_tensor_arguments(module: nn.Module, args: tuple, kwargs: dict) -> list[tuple[str, Tensor]]:
    """Return the tensors in `args` and `kwargs` with their parameter names, in the order of the signature."""
    try:
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    except TypeError, ValueError:  # a builtin without a signature, or a call that the module itself will reject
        arguments = {"args": args, "kwargs": kwargs}
    return [pair for name, value in arguments.items() for pair in iterate_tensors(value, name)]


def _can_reorder_rows(operation: str, args: tuple, kwargs: dict) -> bool:
    if operation in ("__getitem__", "__setitem__"):
        first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
        # `log_probabilities[range(n), labels]` selects one column in each row.
        selects_columns = any(isinstance(index, Tensor | list | np.ndarray) for index in rest)
        return isinstance(first, Tensor | list | np.ndarray) and not selects_columns
    if operation not in ("index_select", "flip", "roll", "sort", "gather", "take") or not args:
        return False
    dimensions = [value for value in (*args[1:], *kwargs.values()) if type(value) in (int, list, tuple)]
    return args[0].ndim == 1 or any(0 in np.ravel(value) for value in dimensions)
