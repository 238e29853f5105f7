"""PyTorch's loss functions: observe their calls, and compute a loss for each row."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stopwell.integrations.torch.dataflow import get_operation_name
from stopwell.integrations.torch.weights import to_numpy
from stopwell.stopping.validation import PerRowValidation, repeat_keys, score_logits

MULTICLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
BINARY_LOSS = functional.binary_cross_entropy_with_logits
SYMMETRIC_LOSSES = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)
LOSSES = {
    *MULTICLASS_LOSSES,
    BINARY_LOSS,
    *SYMMETRIC_LOSSES,
    functional.binary_cross_entropy,
    functional.poisson_nll_loss,
}


@dataclass(frozen=True)
class Loss:
    function: Callable[..., Tensor]
    options: dict[str, Any]

    @property
    def is_classification(self) -> bool:
        return self.function in (*MULTICLASS_LOSSES, BINARY_LOSS)

    def score_rows(
        self, outputs: Tensor, labels: Tensor, with_logits: bool = True, keys: np.ndarray | None = None
    ) -> PerRowValidation:
        """Return the loss of each row. Classes are on the last axis of `outputs`, and `keys` are of the examples."""
        options = self.options
        labels = labels.to(outputs.device)
        if self.function in MULTICLASS_LOSSES and outputs.shape != labels.shape:
            return self._score_class_indices(outputs, labels, with_logits, keys)
        has_hard_labels = not labels.is_floating_point() or bool((labels % 1 == 0).all())
        losses = self._compute_row_losses(outputs, labels.reshape(outputs.shape).float())
        keys = repeat_keys(keys, len(losses))
        if (
            self.function is BINARY_LOSS
            and has_hard_labels
            and outputs.numel() == len(losses)
            and options.get("weight") is None
        ):
            weights = None if options.get("pos_weight") is None else [1, float(options["pos_weight"].sum())]
            return replace(score_logits(to_numpy(outputs), to_numpy(labels), weights), losses=losses, keys=keys)
        return PerRowValidation(losses, keys=keys)

    def _score_class_indices(
        self, outputs: Tensor, labels: Tensor, with_logits: bool, keys: np.ndarray | None
    ) -> PerRowValidation:
        weights = None if self.options.get("weight") is None else to_numpy(self.options["weight"])
        ignore_index = self.options.get("ignore_index", -100)
        rows = (
            score_logits(to_numpy(outputs), to_numpy(labels), weights, None, ignore_index, keys)
            if with_logits
            else None
        )
        if rows and not self.options.get("label_smoothing"):
            return rows
        labels = labels.flatten().long()
        keep_mask = to_numpy(labels != ignore_index)
        losses = self._compute_row_losses(outputs.reshape(len(labels), -1), labels)[keep_mask]
        if weights is not None:
            losses = losses / weights[to_numpy(labels)[keep_mask]].mean()
        keys = repeat_keys(keys, len(labels))
        return (
            replace(rows, losses=losses)
            if rows
            else PerRowValidation(losses, keys=None if keys is None else keys[keep_mask])
        )

    def _compute_row_losses(self, outputs: Tensor, labels: Tensor) -> np.ndarray:
        options = {name: value.float() if isinstance(value, Tensor) else value for name, value in self.options.items()}
        losses = self.function(outputs.float(), labels, **options, reduction="none")
        return to_numpy(losses.reshape(len(losses) if losses.ndim else 1, -1).mean(dim=1))


@dataclass(frozen=True)
class LossCall:
    """One call of a function in `LOSSES`, with its tensors as the caller passed and received them."""

    loss: Loss
    inputs: Tensor
    labels: Tensor
    result: Tensor

    @property
    def has_label_per_row(self) -> bool:
        """False where PyTorch broadcasts `inputs` against `labels`."""
        if self.loss.function in MULTICLASS_LOSSES:
            return True
        pair_count = torch.broadcast_shapes(self.inputs.shape, self.labels.shape).numel()
        return self.inputs.numel() == self.labels.numel() == pair_count

    def get_outputs(self) -> Tensor:
        """Return `inputs` detached, with a leading row axis and with any class axis last."""
        outputs = self.inputs.detach()
        if self.loss.function not in MULTICLASS_LOSSES or outputs.shape == self.labels.shape:
            return torch.atleast_1d(outputs)
        return torch.atleast_2d(outputs).movedim(1, -1)


class LossCallObserver(TorchFunctionMode):
    """Calls `on_call` for each loss whose rows are then simply averaged or summed."""

    def __init__(self, on_call: Callable[[LossCall], None]) -> None:
        super().__init__()
        self._on_call = on_call
        self._unreduced: LossCall | None = None

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = function(*args, **kwargs or {})
        is_reduction = bool(args) and get_operation_name(function) in ("mean", "sum")
        if function in LOSSES:
            options = inspect.signature(function).bind(*args, **kwargs or {}).arguments
            inputs = options.pop("input")
            labels = options.pop("target")
            reduction = options.pop("reduction", "mean")
            call = LossCall(Loss(function, options), inputs, labels, result)
            if reduction == "none":
                self._unreduced = call
            else:
                self._on_call(call)
        elif self._unreduced and is_reduction and args[0] is self._unreduced.result:
            self._on_call(replace(self._unreduced, result=result))
            self._unreduced = None
        return result
