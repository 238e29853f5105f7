"""Infer the loss that a hand-written loop trains on, to apply it to the outputs and labels that `validate` returns.

The candidates are the calls of loss functions and loss modules in the first optimiser step. A candidate counts only
if it was backpropagated, and if it was computed from the same layer as the validation outputs.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from stopwell.core.errors import StopwellError
from stopwell.integrations.torch.loss_tracer import (
    ACTIVATIONS,
    ARITHMETIC,
    SEQUENCE_SLICE,
    TRANSPOSE,
    Lineage,
    LineageTracer,
)
from stopwell.integrations.torch.losses import (
    BINARY_LOSS,
    MULTICLASS_LOSSES,
    SYMMETRIC_LOSSES,
    Loss,
    LossCall,
    LossCallObserver,
)
from stopwell.integrations.torch.model_handle import disable_compilation
from stopwell.stopping.validation import Validation

MAX_VERIFIED_VALUES = 1 << 22
"""Of a training batch's outputs, when the inferred loss is compared with the one that was called."""
TOLERANCE = 0.02
"""Wide enough for outputs in bfloat16."""


@dataclass(frozen=True)
class _LossModule:
    module: nn.Module
    takes_labels_first: bool

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> float:
        labels = labels.to(outputs.device)
        return float(self.module(labels, outputs) if self.takes_labels_first else self.module(outputs, labels))


@dataclass(frozen=True)
class _Term:
    """One call of a loss in a training step."""

    loss: Loss | _LossModule
    outputs: Lineage
    labels: Lineage
    output_shape: tuple[int, ...]
    label_count: int
    takes_class_indices: bool = False
    has_sample_weights: bool = False
    problem: str | None = None
    """Why applying `loss` to the validation outputs would not give what was backpropagated."""

    @property
    def name(self) -> str:
        return self.loss.function.__name__ if isinstance(self.loss, Loss) else type(self.loss.module).__name__

    @property
    def identity(self) -> Hashable:
        """Equal for calls of one loss, such as the two of mixup."""
        if isinstance(self.loss, _LossModule):
            return self.loss
        options = {name: isinstance(value, Tensor) or value for name, value in self.loss.options.items()}
        return self.loss.function, tuple(sorted(options.items()))

    def has_arguments_in(self, lineage: Lineage) -> bool:
        """Whether a tensor of this `lineage` is computed from both the outputs and the labels of this term."""
        outputs = self.outputs.layers or self.outputs.data
        return bool(outputs & lineage.sources) and self.labels.sources <= lineage.sources


class TrainingLoss:
    def __init__(self) -> None:
        self._tracer = LineageTracer(self._record_backward)
        self._pending: list[tuple[_Term, GradientEdge]] = []
        """Terms that have not been backpropagated yet."""
        self._terms: list[_Term] = []
        self._module_starts: dict[nn.Module, int] = {}
        self._saw_backward = False
        self._is_traced = False
        self._selected: _Term | None = None
        self._classes_on_axis_1 = False
        self.is_observed = False

    @contextmanager
    def observe_batch(self) -> Iterator[None]:
        """Observe the loop's body. Call it for each batch of the first optimiser step, then `finish_observing`."""
        with (
            disable_compilation(),
            self._tracer,
            LossCallObserver(self._record_function),
            register_module_forward_pre_hook(self._enter_module),
            register_module_forward_hook(self._record_module),
        ):
            yield

    def finish_observing(self) -> None:
        if self.is_observed:
            return
        if not self._saw_backward:  # the loop computes gradients another way, such as torch.autograd.grad
            self._terms = [term for term, _ in self._pending]
        self._pending.clear()
        self._module_starts.clear()
        self.is_observed = True

    def _record_function(self, call: LossCall) -> None:
        if not call.result.requires_grad:  # it is only logged
            return
        if call.loss.function in SYMMETRIC_LOSSES and not call.inputs.requires_grad:
            call = replace(call, inputs=call.labels, labels=call.inputs)
        loss = _drop_sample_weights(call)
        term = _Term(
            loss=loss,
            outputs=self._tracer.get_lineage(call.inputs),
            labels=self._tracer.get_lineage(call.labels),
            output_shape=tuple(call.inputs.shape),
            label_count=call.labels.numel(),
            takes_class_indices=loss.function in MULTICLASS_LOSSES and call.inputs.shape != call.labels.shape,
            has_sample_weights=loss is not call.loss,
            problem=_verify_on_batch(replace(call, loss=loss)),
        )
        self._add_term(term, call.result)

    def _add_term(self, term: _Term, result: Tensor) -> None:
        self._pending.append((term, get_gradient_edge(result)))
        # Any tag that still reaches the backpropagated tensor then belongs to a term that is written by hand.
        self._tracer.set_tags(result, frozenset())

    def _enter_module(self, module: nn.Module, args: tuple) -> None:
        self._module_starts[module] = len(self._pending)

    def _record_module(self, module: nn.Module, args: tuple, result: object) -> None:
        is_loss = isinstance(result, Tensor) and result.requires_grad and not result.ndim and len(args) == 2
        if not is_loss or not all(isinstance(argument, Tensor) for argument in args):
            return
        takes_labels_first = not args[0].requires_grad
        outputs, labels = reversed(args) if takes_labels_first else args
        if not outputs.requires_grad:  # a model that takes inputs and labels, and returns its loss
            return
        lineages = self._tracer.get_lineage(outputs), self._tracer.get_lineage(labels)
        term = _Term(_LossModule(module, takes_labels_first), *lineages, tuple(outputs.shape), labels.numel())
        start = self._module_starts.get(module, 0)
        inner_terms = [inner for inner, _ in self._pending[start:]]
        # A module that only wraps one loss function is replaced by that function, which gives a loss for each row.
        if not _is_wrapper(term, inner_terms, self._tracer.get_lineage(result)):
            del self._pending[start:]
            self._add_term(term, result)

    def _record_backward(self, total: Tensor) -> None:
        self._saw_backward = True
        if not self._pending or not total.requires_grad:
            return
        edges = [edge for _, edge in self._pending]
        coefficients = torch.autograd.grad(total, edges, torch.ones_like(total), retain_graph=True, allow_unused=True)
        pending = self._pending
        self._pending = []
        remainder = self._tracer.get_lineage(total)
        for (term, edge), coefficient in zip(pending, coefficients, strict=True):
            if coefficient is None:
                self._pending.append((term, edge))
            elif coefficient.any():
                problem = term.problem or _find_backward_problem(term, coefficient, remainder)
                self._terms.append(replace(term, problem=problem))

    def run_validation(self, validate: Callable[[], object]) -> object:
        """Return the result of `validate`. On the first call, select the loss of its outputs and labels."""
        if self._is_traced or not self.is_observed:
            return validate()
        self._is_traced = True
        with disable_compilation(), LineageTracer() as tracer:
            result = validate()
        if isinstance(result, tuple):
            outputs, labels = result
            lineage = tracer.get_lineage(outputs)
            if not lineage.layers:  # it may have passed through NumPy on its way into a tensor
                lineage = tracer.get_lineage(None)
            self._select_term(lineage, torch.as_tensor(outputs), torch.as_tensor(labels))
        return result

    def _select_term(self, lineage: Lineage, outputs: Tensor, labels: Tensor) -> None:
        terms = self._terms
        # Layers that training never applied, such as those of an averaged copy of the model, are no evidence.
        if layers := lineage.layers & self._tracer.applied_layers:
            terms = [term for term in terms if not term.outputs.layers or layers & term.outputs.layers]
        if not terms:
            hint = f" It trains other outputs on {_format_names(self._terms)}." if self._terms else ""
            _raise_inference_error(
                f"the loop does not train those outputs on a PyTorch loss function or a loss module.{hint}"
            )
        matches = [term for term in terms if _matches_shapes(term, outputs, labels)] or terms
        matches += [term for term in terms if any(_has_same_arguments(term, match) for match in matches)]
        if len({term.identity for term in matches}) > 1:
            _raise_inference_error(f"the loop trains those outputs on several losses: {_format_names(matches)}.")
        if problem := next((term.problem for term in matches if term.problem), None):
            _raise_inference_error(problem)
        problems = [_find_transform_problem(term, lineage) if lineage.layers else None for term in matches]
        if all(problems):
            _raise_inference_error(str(problems[0]))
        term = matches[problems.index(None)]
        self._selected = term
        has_same_layout = (TRANSPOSE in term.outputs.output_operations) == (TRANSPOSE in lineage.output_operations)
        self._classes_on_axis_1 = len(term.output_shape) > 2 and has_same_layout

    def score_outputs(
        self, outputs: Tensor | np.ndarray, labels: Tensor | np.ndarray, keys: np.ndarray | None
    ) -> Validation:
        """Apply the selected loss to validation `outputs` and `labels`. `keys` identify their rows."""
        if self._selected is None:
            _raise_inference_error("the optimizer has not taken a step from which to infer their loss.")
        outputs = torch.as_tensor(outputs)
        labels = torch.as_tensor(labels)
        loss = self._selected.loss
        if isinstance(loss, _LossModule):
            return loss.compute_loss(outputs, labels)
        if loss.function not in MULTICLASS_LOSSES and outputs.numel() != labels.numel():
            shapes = f"{tuple(outputs.shape)} and {tuple(labels.shape)}"
            _raise_inference_error(
                f"{self._selected.name} needs a label for each output, and their shapes are {shapes}."
            )
        if loss.function in MULTICLASS_LOSSES and outputs.ndim > 2 and outputs.shape != labels.shape:
            fits_axis_1 = outputs.movedim(1, -1).shape[:-1] == labels.shape
            if outputs.shape[:-1] != labels.shape or (fits_axis_1 and self._classes_on_axis_1):
                outputs = outputs.movedim(1, -1)
        return loss.score_rows(outputs, labels, keys=keys)


def _raise_inference_error(reason: str) -> NoReturn:
    raise StopwellError(
        f"validate() returned (outputs, labels), but {reason} To choose the monitored loss, have validate() "
        "return that loss, as a number or as one for each row."
    )


def _format_names(terms: Sequence[_Term]) -> str:
    return ", ".join({term.identity: term.name for term in terms}.values())


def _drop_sample_weights(call: LossCall) -> Loss:
    """Return the loss of `call` without a `weight` for each training row. One for each class or output stays."""
    weight = call.loss.options.get("weight")
    if call.loss.function in MULTICLASS_LOSSES or weight is None or weight.ndim < call.inputs.ndim:
        return call.loss
    return replace(call.loss, options=call.loss.options | {"weight": None})


@torch.no_grad()
def _verify_on_batch(call: LossCall) -> str | None:
    """Compare the inferred loss with the called one on the training batch of `call`. Return any discrepancy."""
    name = call.loss.function.__name__
    shapes = f"outputs of shape {tuple(call.inputs.shape)} and labels of shape {tuple(call.labels.shape)}"
    if not call.has_label_per_row:
        return f"the loop passes {name} {shapes}, which PyTorch broadcasts against each other."
    if not call.inputs.numel():
        return None
    if call.inputs.ndim > 1 and call.inputs.numel() > MAX_VERIFIED_VALUES:
        row_count = max(1, MAX_VERIFIED_VALUES // call.inputs[0].numel())
        call = replace(call, inputs=call.inputs[:row_count], labels=call.labels[:row_count])
    trained = call.loss.function(call.inputs, call.labels, **call.loss.options).item()
    if not math.isfinite(trained):
        return None
    row_mean = float(call.loss.score_rows(call.get_outputs(), call.labels).losses.mean())
    if math.isclose(row_mean, trained, rel_tol=TOLERANCE, abs_tol=TOLERANCE if call.loss.is_classification else 0):
        return None
    hint = "nll_loss needs log-probabilities" if name == "nll_loss" else f"It got {shapes}"
    return f"on a training batch {name} gave {trained:.4g}, where the mean loss of the rows is {row_mean:.4g}. {hint}."


def _is_wrapper(module_term: _Term, inner_terms: Sequence[_Term], result: Lineage) -> bool:
    if len({term.identity for term in inner_terms}) != 1 or module_term.has_arguments_in(result):
        return False
    return all(
        isinstance(term.loss, Loss)
        and not term.problem
        and not term.has_sample_weights
        and term.label_count == module_term.label_count
        and term.outputs.layers == module_term.outputs.layers
        and term.outputs.output_operations <= module_term.outputs.output_operations | {TRANSPOSE}
        and term.labels.data_operations <= module_term.labels.data_operations | {TRANSPOSE}
        for term in inner_terms
    )


def _find_backward_problem(term: _Term, coefficient: Tensor, remainder: Lineage) -> str | None:
    """`coefficient` is the derivative of the backpropagated tensor by `term`, and `remainder` is its other terms."""
    if (coefficient < 0).any():
        return f"the loop maximises {term.name}."
    if coefficient.max() > (1 + TOLERANCE) * coefficient.min():
        return f"the loop weights the rows of {term.name} by hand."
    if term.has_arguments_in(remainder):
        return f"the loop adds to {term.name} a term that it computes by hand from the same outputs and labels."
    return None


def _matches_shapes(term: _Term, outputs: Tensor, labels: Tensor) -> bool:
    if isinstance(term.loss, _LossModule):
        return True
    if term.loss.function not in MULTICLASS_LOSSES:
        return outputs.numel() == labels.numel()
    class_count = term.output_shape[min(1, len(term.output_shape) - 1)]
    has_indices = outputs.numel() == labels.numel() * class_count
    return class_count in outputs.shape[1:] and (has_indices or outputs.shape == labels.shape)


def _has_same_arguments(first: _Term, second: _Term) -> bool:
    same_size = math.prod(first.output_shape) == math.prod(second.output_shape)
    return same_size and bool(first.labels.sources & second.labels.sources)


def _find_transform_problem(term: _Term, validation: Lineage) -> str | None:
    """Return how the outputs of the `validation` lineage differ from those that `term` received, if they do."""
    trained = term.outputs.output_operations
    validated = validation.output_operations
    function = term.loss.function if isinstance(term.loss, Loss) else None
    if function in (*MULTICLASS_LOSSES, BINARY_LOSS):
        activation = "sigmoid" if function is BINARY_LOSS else "softmax"
        gets_probabilities = activation in validated and "log" not in validated
        if gets_probabilities and (activation not in trained or "log" in trained):
            return f"its outputs have passed through {activation}, and {term.name} takes logits."
        # Transformers shifts the labels of a causal language model by padding them.
        is_shifted = SEQUENCE_SLICE in trained or ("pad" in term.labels.data_operations and term.takes_class_indices)
        missing = {"a shift by one position"} if is_shifted and SEQUENCE_SLICE not in validated else set()
    else:
        mask = term.labels.data_operations & {"mul"}
        missing = set((trained - validated - mask) & (ACTIVATIONS | ARITHMETIC))
    if missing:
        return f"the loop applies {', '.join(sorted(missing))} before {term.name}, and validate() does not."
    return None
