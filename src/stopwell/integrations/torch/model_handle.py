"""The `ModelHandle` of a PyTorch module and its optimizers, in a single process or a distributed job."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from stopwell.integrations.torch.weights import TorchWeights
from stopwell.stopping.auto import BATCH_NORM_BATCHES


def disable_compilation() -> AbstractContextManager[object]:
    """Run the block eagerly, for a pass that would otherwise make `torch.compile` recompile."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return `optimizer` without the wrappers of Accelerate and Lightning."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return _unwrap_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _unwrap_module(module: nn.Module) -> nn.Module:
    """Return `module` without the wrappers of data parallelism and `torch.compile`."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrap_module(module.module)
    return _unwrap_module(module._orig_mod) if "_orig_mod" in module._modules else module


def find_children_with_batch_norm(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost callable submodules of `module` that contain a batch-norm layer."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from find_children_with_batch_norm(child)
        elif any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in child.modules()):
            yield child


class TorchModelHandle:
    def __init__(
        self, model: nn.Module, optimizers: Iterable[Optimizer] = (), parameters: Iterable[Tensor] = ()
    ) -> None:
        """Those of `parameters` that are outside `model` are saved and restored with it."""
        self.weights = TorchWeights(_unwrap_module(model), parameters)
        self.optimizers = list(map(_unwrap_optimizer, optimizers))
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self.process_count = distributed.get_world_size() if is_distributed else 1
        self.is_main_process = not is_distributed or distributed.get_rank() == 0
        self.hooks = ExitStack()
        """The hooks and patches to remove when the fit ends."""
        self._initial_rate = sum(self.get_learning_rates())
        self._recent_calls: dict[nn.Module, deque[Callable[[], object]]] = defaultdict(
            lambda: deque(maxlen=BATCH_NORM_BATCHES)
        )

    def _get_parameter_groups(self) -> list[dict]:
        """Return the groups that have a learning rate. Some optimizers, such as Adafactor, may compute their own."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [group for group in groups if group.get("lr") is not None]

    def get_learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._get_parameter_groups()]

    def get_target_rate(self) -> float:
        # PyTorch's schedulers store it in the parameter groups.
        rates = (group.get("max_lr", group.get("initial_lr", 0)) for group in self._get_parameter_groups())
        return sum(map(float, rates)) or self._initial_rate

    def limit_learning_rates(self, max_rates: Sequence[float]) -> None:
        self._set_learning_rates(list(map(min, self.get_learning_rates(), max_rates, strict=True)))

    def restore_learning_rates(self, rates: Sequence[float]) -> None:
        self._set_learning_rates(rates)

    def _set_learning_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._get_parameter_groups(), rates, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def record_training_calls(self, modules: Iterable[nn.Module]) -> None:
        """Record the latest outermost training calls of `modules`, which `update_batch_norm` replays.

        The statistics then come from inputs that are preprocessed exactly as in training.
        """
        if not self.weights.find_batch_norms():
            return
        call_stack: list[nn.Module] = []

        @torch.compiler.disable
        def enter_module(module: nn.Module, args: tuple, kwargs: dict) -> None:
            if module.training and not call_stack and torch.is_grad_enabled():
                device = next(self.weights.module.parameters()).device.type
                autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
                inputs = [value.detach() if isinstance(value, Tensor) else value for value in args]
                self._recent_calls[module].append(autocast(lambda: _unwrap_module(module)(*inputs, **kwargs)))
            call_stack.append(module)

        @torch.compiler.disable
        def exit_module(*_: object) -> None:
            call_stack.pop()

        for module in modules:
            self.hooks.enter_context(module.register_forward_pre_hook(enter_module, with_kwargs=True))
            self.hooks.enter_context(module.register_forward_hook(exit_module, always_call=True))

    def update_batch_norm(self) -> None:
        calls = [call for module_calls in self._recent_calls.values() for call in module_calls]
        if calls:
            with disable_compilation():
                self.weights.update_batch_norm(calls, lambda call: call())
        if self.process_count > 1:
            for layer in self.weights.find_batch_norms():
                for statistic in filter(torch.is_floating_point, layer.buffers()):
                    distributed.all_reduce(statistic.div_(self.process_count))

    def all_gather[Item](self, item: Item) -> list[Item]:
        items = [item] * self.process_count
        if self.process_count > 1:
            distributed.all_gather_object(items, item)
        return items

    def broadcast_weights(self) -> None:
        if self.process_count > 1:
            snapshot = self.weights.get()
            for name in self.all_gather(list(snapshot))[0]:
                distributed.broadcast(snapshot[name], 0)
            self.weights.set(snapshot)
