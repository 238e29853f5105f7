"""The optimisers of the PyTorch backend."""

import io
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from stopwell.core.files import Arrays
from stopwell.core.user_code import ImportSpec, import_callable
from stopwell.models import muon
from stopwell.models.settings import Training

INITIAL_SLOT_VALUES = {
    "adamw": (0.0, 0.0),
    "adam": (0.0, 0.0),
    "muon": (0.0, 0.0),
    "sgd": (0.0,),
    "adagrad": (0.1,),
    "rmsprop": (0.0,),
}
"""For each optimiser, the initial value of each accumulator that it keeps per parameter."""
USER_STATE_KEY = "own"


class FusedOptimizer:
    """A built-in optimiser. It holds the state, and PyTorch's functional forms compute the update.

    The classes of `torch.optim` call the same functions, but their bookkeeping makes a training step of the default
    table network about 10% slower (benchmarks.optimizers). They also import `torch._dynamo`, which this does not.
    """

    def __init__(self, training: Training, parameters: list[Tensor]) -> None:
        self._training = training
        self._parameters = parameters
        initial_values = INITIAL_SLOT_VALUES[str(training.optimizer)]
        self._slots = [
            [parameter.new_zeros(()), *(torch.full_like(parameter, value) for value in initial_values)]
            for parameter in parameters
        ]
        """For each parameter, its step count and then its accumulators."""

        ranks = [parameter.ndim for parameter in parameters]
        self._muon_indices = muon.select_hidden_kernels(ranks) if training.optimizer == "muon" else []
        self._groups: dict[float, list[tuple[Tensor, ...]]] = {}
        """By weight decay, each parameter followed by its slots."""
        for index, (parameter, slots) in enumerate(zip(parameters, self._slots, strict=True)):
            if index not in self._muon_indices:
                weight_decay = training.kernel_decay if parameter.ndim > 1 else 0.0
                self._groups.setdefault(weight_decay, []).append((parameter, *slots))

    @property
    def _slots_by_name(self) -> dict[str, Tensor]:
        return {str(index): slot for index, slot in enumerate(chain.from_iterable(self._slots))}

    def get_state(self) -> Arrays:
        return {name: slot.cpu().numpy() for name, slot in self._slots_by_name.items()}

    def set_state(self, state: Arrays) -> None:
        for name, slot in self._slots_by_name.items():
            slot.copy_(torch.tensor(state[name]))

    @torch.no_grad()
    def apply(self, learning_rate: float) -> None:
        """Update the parameters that have a gradient, and clear the gradients."""
        if self._training.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._training.clip_norm, foreach=True)
        for weight_decay, group in self._groups.items():
            entries = [entry for entry in group if entry[0].grad is not None]
            if entries:
                parameters, step_counts, *accumulators = map(list, zip(*entries, strict=True))
                self._update_group(learning_rate, weight_decay, parameters, step_counts, accumulators)
        for index in self._muon_indices:
            self._update_with_muon(learning_rate, self._parameters[index], self._slots[index][1])

    def _update_with_muon(self, learning_rate: float, kernel: Tensor, momentum: Tensor) -> None:
        if kernel.grad is None:
            return
        momentum.lerp_(kernel.grad, 1 - muon.MOMENTUM)
        nesterov_momentum = kernel.grad.lerp(momentum, muon.MOMENTUM).flatten(1)
        update = muon.compute_update(nesterov_momentum, nesterov_momentum.norm(), torch.t)
        kernel.mul_(1 - learning_rate * self._training.kernel_decay).sub_(update.view_as(kernel), alpha=learning_rate)
        kernel.grad = None

    def _update_group(
        self,
        learning_rate: float,
        weight_decay: float,
        parameters: list[Tensor],
        step_counts: list[Tensor],
        accumulators: list[list[Tensor]],
    ) -> None:
        tensors = (parameters, [parameter.grad for parameter in parameters], *accumulators)
        options = {"lr": learning_rate, "weight_decay": weight_decay, "maximize": False}
        match self._training.optimizer:
            case "sgd":
                sgd(*tensors, fused=True, momentum=self._training.momentum, dampening=0, nesterov=False, **options)
            case "adagrad":
                adagrad(*tensors, step_counts, foreach=True, lr_decay=0, eps=0, **options)
            case "rmsprop":
                options |= {"alpha": 0.9, "eps": 1e-8, "momentum": 0, "centered": False}
                rmsprop(*tensors, [], [], step_counts, foreach=True, **options)
            case _:
                options |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "decoupled_weight_decay": True}
                adam(*tensors, [], step_counts, fused=True, **options)
        for parameter in parameters:
            parameter.grad = None


class UserOptimizer:
    """A `torch.optim.Optimizer` that the experiment names. Its groups keep the ratios of their learning rates."""

    def __init__(self, training: Training, parameters: list[Tensor]) -> None:
        optimizer_spec = training.optimizer
        assert isinstance(optimizer_spec, ImportSpec)
        self._clip_norm = training.clip_norm
        self._parameters = parameters
        self._optimizer = import_callable(optimizer_spec.use)(
            parameters, lr=training.learning_rate, **optimizer_spec.args
        )
        self._rate_ratios = [group["lr"] / training.learning_rate for group in self._optimizer.param_groups]

    def apply(self, learning_rate: float) -> None:
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        for group, ratio in zip(self._optimizer.param_groups, self._rate_ratios, strict=True):
            group["lr"] = learning_rate * ratio
        self._optimizer.step()
        self._optimizer.zero_grad()

    def get_state(self) -> Arrays:
        buffer = io.BytesIO()
        torch.save(self._optimizer.state_dict(), buffer)
        return {USER_STATE_KEY: np.frombuffer(buffer.getvalue(), np.uint8)}

    def set_state(self, state: Arrays) -> None:
        buffer = io.BytesIO(state[USER_STATE_KEY].tobytes())
        self._optimizer.load_state_dict(torch.load(buffer, weights_only=True))
