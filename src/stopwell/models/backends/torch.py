"""The PyTorch backend."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stopwell.core.devices import select_device
from stopwell.core.files import Arrays
from stopwell.features.base import Inputs
from stopwell.integrations.torch.weights import TorchWeights
from stopwell.models.backends import torch_layers
from stopwell.models.backends.base import LayerSummary, ModelSpec, Steps, iter_batches
from stopwell.models.backends.torch_optimizers import FusedOptimizer, UserOptimizer
from stopwell.models.missing_labels import EXACT_PREDICTIONS
from stopwell.models.network import LayeredFamily, NeuralFamily
from stopwell.stopping.stopper import Snapshot

type LossFunction = Callable[[Tensor, Tensor], Tensor]
"""A function of the outputs and the labels."""
type NetworkInputs = Tensor | list[Tensor] | list[object]
"""A dense batch, the three arrays of a CSR matrix, or raw texts or images."""

OPTIMIZER_STATE_PREFIX = "slot:"
ELEMENTWISE_LOSSES: dict[str, LossFunction] = {
    "squared": partial(functional.mse_loss, reduction="none"),
    "absolute": partial(functional.l1_loss, reduction="none"),
    "binary": partial(functional.binary_cross_entropy_with_logits, reduction="none"),
    # The deviances with a log link. The Tweedie power is 1.5.
    "poisson": lambda outputs, labels: 2 * (labels.xlogy(labels) - labels * outputs - labels + outputs.exp()),
    "tweedie": lambda outputs, labels: 4 * (labels * (-outputs / 2).exp() + (outputs / 2).exp() - 2 * labels.sqrt()),
}
METRICS = {"accuracy": lambda outputs, labels: (outputs.argmax(-1) == labels).float().mean(-1)}


def _prepare_process(seed: int, is_on_gpu: bool) -> None:
    torch.default_generator.manual_seed(seed)
    # Adam's moments for rare inputs decay into denormal numbers, which CPUs handle slowly.
    torch.set_flush_denormal(True)
    if is_on_gpu:
        torch.use_deterministic_algorithms(True, warn_only=True)


class TorchBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.device = select_device()
        is_on_gpu = self.device == "cuda"
        if spec.seed is not None:
            _prepare_process(spec.seed, is_on_gpu)

        family = spec.get_family(NeuralFamily)
        gpu_has_bf16 = torch.cuda.is_bf16_supported(False) if is_on_gpu else None
        self.precision = spec.select_precision(gpu_has_bf16, family.is_faster_in_bf16(spec.features.shape))
        self._input_shape = family.get_input_shape(spec.features.shape)
        self._is_layered = isinstance(family, LayeredFamily)
        self._l2 = family.l2 if isinstance(family, LayeredFamily) else 0.0
        self.network = self._build_network().to(self.device)
        self.weights = TorchWeights(self.network)
        self._generator = torch.cuda.default_generators[0] if is_on_gpu else torch.default_generator

    def _build_network(self) -> nn.Module:
        family = self.spec.get_family(NeuralFamily)
        if isinstance(family, LayeredFamily):
            return torch_layers.build_network(family.list_layers(self.spec), family.init)
        channels_first_shape = (self._input_shape[-1], *self._input_shape[:-1])
        return family.instantiate(nn.Module, channels_first_shape, self.spec.features.task.outputs)

    @cached_property
    def _optimizer(self) -> FusedOptimizer | UserOptimizer:
        training = self.spec.training
        optimizer_class = FusedOptimizer if isinstance(training.optimizer, str) else UserOptimizer
        return optimizer_class(training, [weight for weight in self.network.parameters() if weight.requires_grad])

    @cached_property
    def _user_loss(self) -> LossFunction | None:
        loss = self.spec.build_user_loss()
        return loss.to(self.device) if isinstance(loss, nn.Module) else loss

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)

    def _to_label_tensor(self, labels: np.ndarray) -> Tensor:
        tensor = self._to_tensor(labels)
        return tensor if tensor.is_floating_point() else tensor.long()

    def _prepare_batch(self, batch: Inputs, warps: np.ndarray | None = None) -> NetworkInputs:
        features = self.spec.features
        if self._is_layered and features.is_sparse:
            return [self._to_tensor(array) for array in (batch.indices, batch.indptr, batch.data)]
        inputs = self._to_tensor(batch.toarray() if features.is_sparse else batch)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().mul_(features.pixel_scale)
        if warps is not None:
            images = inputs.permute(0, 3, 1, 2)
            grid = functional.affine_grid(self._to_tensor(warps), images.shape, align_corners=False)
            inputs = functional.grid_sample(images, grid, align_corners=False).permute(0, 2, 3, 1)
        inputs = inputs.reshape(-1, *self._input_shape)
        if inputs.ndim == 4:
            inputs = inputs.permute(0, 3, 1, 2)
        # The user's network may call `view`, which fails on the channels-last memory layout.
        return inputs if self._is_layered else inputs.clone(memory_format=torch.contiguous_format)

    def _compute_outputs(self, inputs: NetworkInputs) -> Tensor:
        if self.precision == "fp32":
            outputs = self.network(inputs)
        else:
            with torch.autocast(self.device, torch.bfloat16):
                outputs = self.network(inputs).float()
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def _mask_missing_labels(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `outputs` and `labels` with an exact prediction wherever `labels` is NaN."""
        task = self.spec.features.task
        if not task.is_multi_output:
            return outputs, labels
        is_missing = labels.isnan()
        exact = EXACT_PREDICTIONS[task.loss_name]
        return outputs.masked_fill(is_missing, exact.output), labels.masked_fill(is_missing, exact.label)

    def _call_user_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        assert self._user_loss is not None
        return self._user_loss(outputs.view_as(labels) if labels.is_floating_point() else outputs, labels)

    @torch.no_grad()
    def compute_user_losses(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        masked = self._mask_missing_labels(self._to_tensor(outputs), self._to_label_tensor(labels))
        return self._call_user_loss(*masked).cpu().numpy()

    def _compute_loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """Return the batch's loss, as a mean over the `labels` that are not NaN."""
        loss = self._compute_mean_loss(*self._mask_missing_labels(outputs, labels), weights)
        if not self.spec.features.task.is_multi_output:
            return loss
        return loss * (labels.numel() / labels.isfinite().sum().clamp(min=1))

    def _compute_mean_loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        loss_name = self.spec.features.task.loss_name
        if self._user_loss:
            losses = self._call_user_loss(outputs, labels)
        elif loss_name in ELEMENTWISE_LOSSES:
            losses = ELEMENTWISE_LOSSES[loss_name](outputs, labels.view_as(outputs))
        else:
            smoothing = self.spec.training.label_smoothing
            losses = functional.cross_entropy(outputs, labels, reduction="none", label_smoothing=smoothing)
        if weights is None:
            return losses.mean()
        if losses.ndim:
            return (losses.view(len(weights), -1) * weights[:, None]).mean()

        # The user's loss returns only a mean, so it is called once for the rows of each distinct weight.
        loss = 0
        for weight in weights.unique():
            mask = weights == weight
            loss = loss + mask.float().mean() * weight * self._call_user_loss(outputs[mask], labels[mask])
        return loss

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        assert self.spec.seed is not None
        optimizer = self._optimizer
        kernels = [parameter for parameter in self.network.parameters() if parameter.ndim > 1]
        labels = self._to_label_tensor(steps.labels)
        weights = None if steps.weights is None else self._to_tensor(steps.weights)
        batch_size = steps.labels.shape[1]
        rates = zip(steps.learning_rates.tolist(), steps.ema_rates.tolist(), strict=True)

        step_losses = []
        step_outputs = []
        self.network.train()
        for index, (learning_rate, ema_rate) in enumerate(rates):
            # Seeding each step keeps dropout independent of how steps are grouped into calls. The CPU generator reads
            # only the low 32 bits of its seed.
            self._generator.manual_seed((self.spec.seed + 1) * 2654435761 + steps.first_step + index)
            row_slice = slice(index * batch_size, (index + 1) * batch_size)
            warps = None if steps.warps is None else steps.warps[row_slice]
            outputs = self._compute_outputs(self._prepare_batch(steps.inputs[row_slice], warps))
            loss = self._compute_loss(outputs, labels[index], None if weights is None else weights[index])
            if self._l2:
                loss = loss + self._l2 * sum(kernel.square().sum() for kernel in kernels)
            loss.backward()
            optimizer.apply(learning_rate)
            if ema_rate:
                self.weights.update_average(ema_rate)
            step_losses.append(loss.detach())
            step_outputs.append(outputs.detach())

        metrics = {"loss": torch.stack(step_losses)}
        for name in self.spec.features.task.TRAIN_METRICS:
            metrics[name] = METRICS[name](torch.stack(step_outputs), labels)
        return self.to_arrays(metrics)

    @torch.no_grad()
    def forward(self, batches: Iterable[Inputs], warp: np.ndarray | None = None) -> np.ndarray:
        self.network.eval()
        outputs = []
        for batch in batches:
            warps = None if warp is None else np.tile(warp, (len(batch), 1, 1))
            outputs.append(self._compute_outputs(self._prepare_batch(batch, warps)))
        return torch.cat(outputs).cpu().numpy()

    def predict(self, inputs: Inputs, warp: np.ndarray | None = None) -> np.ndarray:
        return self.forward(iter_batches(inputs, self.spec.features), warp)

    def update_batch_norm(self, batches: Iterable[Inputs]) -> None:
        self.weights.update_batch_norm(map(self._prepare_batch, batches), self._compute_outputs)

    def to_arrays(self, snapshot: Snapshot) -> Arrays:
        return {name: tensor.cpu().numpy() for name, tensor in snapshot.items()}

    def from_arrays(self, arrays: Arrays) -> Snapshot:
        return {name: self._to_tensor(array) for name, array in arrays.items()}

    def export_weights(self) -> Arrays:
        state = self.network.state_dict()
        return self.to_arrays({name: value.clone() for name, value in state.items() if isinstance(value, Tensor)})

    def load_weights(self, arrays: Arrays) -> None:
        self.network.load_state_dict(self.network.state_dict() | self.from_arrays(arrays))

    def get_state(self) -> Arrays:
        optimizer_state = {OPTIMIZER_STATE_PREFIX + name: array for name, array in self._optimizer.get_state().items()}
        return self.export_weights() | optimizer_state

    def set_state(self, state: Arrays) -> None:
        weights = {name: array for name, array in state.items() if not name.startswith(OPTIMIZER_STATE_PREFIX)}
        optimizer_state = {name.removeprefix(OPTIMIZER_STATE_PREFIX): state[name] for name in state.keys() - weights}
        self._optimizer.set_state(optimizer_state)
        self.load_weights(weights)

    @torch.no_grad()
    def summarize_layers(self) -> list[LayerSummary]:
        self.network.eval()
        modules = self.network if self._is_layered else [self.network]
        activations: Tensor = self._prepare_batch(self.spec.features.make_blank_batch())
        summaries = []
        for module in modules:
            activations = module(activations)
            channels_last = activations.permute(0, 2, 3, 1) if activations.ndim == 4 else activations
            name = type(getattr(module, "cells", module)).__name__
            parameter_count = sum(parameter.numel() for parameter in module.parameters())
            summaries.append(LayerSummary(name, tuple(channels_last.shape[1:]), parameter_count))
        return summaries
