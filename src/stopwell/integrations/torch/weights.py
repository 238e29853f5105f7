"""Snapshots, the running average and batch-norm statistics of a PyTorch module."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from stopwell.core.files import Arrays
from stopwell.integrations.model_handle import MAX_SMALL_STATE_SIZE, MutableTensorTracker


class TorchWeights:
    """The `Weights` of a module. Only trainable parameters are averaged, those of a lazy layer once they exist."""

    def __init__(self, module: nn.Module, parameters: Iterable[Tensor] = ()) -> None:
        """`parameters` may add some from outside `module`, such as those of a separate head or of a loss."""
        self.module = module
        module_parameter_ids = set(map(id, module.parameters()))
        external = [parameter for parameter in parameters if id(parameter) not in module_parameter_ids]
        self._external = {f"optimizer_parameter:{index}": parameter for index, parameter in enumerate(external)}
        self._tracker = MutableTensorTracker(_sum_tensor)
        self._average: dict[str, Tensor] = {}
        self._values_while_frozen: dict[str, Tensor] = {}
        """The value of each parameter before it was unfrozen, which completes the snapshots of that time."""
        self._partition_parameters()
        self._get_mutable_tensors()  # records the initial sums

    def _partition_parameters(self) -> None:
        parameters = dict(self.module.named_parameters()) | self._external
        self._trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._frozen = {name: parameter for name, parameter in parameters.items() if not parameter.requires_grad}

    def track_unfrozen_parameters(self) -> None:
        """Save the value of each newly unfrozen parameter. Call it before an optimizer step changes them."""
        unfrozen_names = [name for name, parameter in self._frozen.items() if parameter.requires_grad]
        for name in unfrozen_names:
            parameter = self._frozen.pop(name)
            self._trainable[name] = parameter
            self._values_while_frozen[name] = parameter.detach().clone()

    def _get_tensors(self) -> dict[str, Tensor]:
        """Return all initialized parameters and buffers. A tied tensor appears under each of its names."""
        state = self.module.state_dict(keep_vars=True) | self._external
        return {name: value for name, value in state.items() if isinstance(value, Tensor) and not is_lazy(value)}

    def _get_mutable_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that training changes, each under its first name only."""
        tensors_by_id: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self._get_tensors().items():
            tensors_by_id.setdefault(id(tensor), (name, tensor))
        return self._tracker.select_mutable(dict(tensors_by_id.values()), _is_trainable_or_small_buffer)

    def get(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self._get_mutable_tensors().items()}

    @torch.no_grad()
    def set(self, snapshot: dict[str, Tensor], skip_missing: bool = False) -> None:
        tensors = self._get_tensors()
        for name, value in (self._values_while_frozen | snapshot).items():
            # A saved state may name its tensors through the wrappers of DDP and torch.compile.
            unwrapped_name = name.replace("_orig_mod.", "").removeprefix("module.")
            target = tensors.get(name, tensors.get(unwrapped_name))
            if target is None:
                if not skip_missing:
                    raise KeyError(f"the model has no tensor {name}")
            elif target.shape == value.shape:
                target.copy_(value)
            else:
                target.set_(value.to(target).clone())

    def get_average(self) -> dict[str, Tensor]:
        tensors = self._get_mutable_tensors()
        return {name: self._average.get(name, tensor).detach().clone() for name, tensor in tensors.items()}

    def set_average(self, snapshot: dict[str, Tensor]) -> None:
        self._partition_parameters()
        self._average = {
            name: _copy_in_full_precision(parameter).copy_(snapshot[name])
            for name, parameter in self._trainable.items()
            if name in snapshot
        }

    @torch.no_grad()
    def update_average(self, ema_rate: float) -> None:
        for name, parameter in self._trainable.items():
            average = self._average.get(name)
            if average is not None:
                average.lerp_(parameter.to(average.dtype), ema_rate)
            elif not is_lazy(parameter):
                self._average[name] = _copy_in_full_precision(parameter)

    def as_arrays(self, snapshot: dict[str, Tensor]) -> Arrays:
        return {name: to_numpy(tensor) for name, tensor in snapshot.items()}

    def find_batch_norms(self) -> list[nn.Module]:
        """Return the batch-norm layers that are not frozen in eval mode, and so update their statistics."""
        layers = (layer for layer in self.module.modules() if isinstance(layer, _BatchNorm))
        return [layer for layer in layers if layer.training or not self.module.training]

    def update_batch_norm[Batch](self, batches: Iterable[Batch], forward: Callable[[Batch], object]) -> None:
        """Set the batch-norm statistics to their means over `batches`, with dropout disabled."""
        momentums = {layer: layer.momentum for layer in self.find_batch_norms()}
        if not momentums:
            return
        with use_eval_mode(self.module):
            for layer in momentums:
                # Only the counter is reset, so a layer that the batches do not reach keeps its statistics.
                if layer.num_batches_tracked is not None:
                    layer.num_batches_tracked.zero_()
                layer.momentum = None  # a cumulative average
                layer.training = True
            try:
                for batch in batches:
                    forward(batch)
            finally:
                for layer, momentum in momentums.items():
                    layer.momentum = momentum


def _sum_tensor(tensor: Tensor) -> float:
    return tensor.sum(dtype=torch.float32).item()


def _is_trainable_or_small_buffer(tensor: Tensor) -> bool:
    return tensor.requires_grad or (not isinstance(tensor, nn.Parameter) and tensor.numel() <= MAX_SMALL_STATE_SIZE)


def _copy_in_full_precision(tensor: Tensor) -> Tensor:
    """Return a copy in at least float32. In half precision, a small update of the average rounds to zero."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype in (torch.bfloat16, torch.float16):
        tensor = tensor.float()
    return tensor.numpy()


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Run the block in eval mode without gradients, then restore the mode of each layer."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training
