"""The layers of `stopwell.models.layers` as PyTorch modules. Their attribute names are the keys of stored weights."""

import math
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional

from stopwell.models import layers

ACTIVATIONS = {
    "relu": partial(nn.ReLU, inplace=True),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
CELLS = {"plain": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}
INITIALIZERS = {
    "glorot_uniform": nn.init.xavier_uniform_,
    "glorot_normal": nn.init.xavier_normal_,
    "he_normal": nn.init.kaiming_normal_,
    "unit_normal": nn.init.normal_,
}


class SparseProduct(torch.autograd.Function):
    """A CSR matrix times a kernel. The kernel's gradient is the same product on the transposed matrix.

    On one thread, that is over 1.5 times as fast as the gradient of `embedding_bag` (benchmarks.optimizers).
    """

    @staticmethod
    def forward(context: FunctionCtx, kernel: Tensor, indices: Tensor, row_offsets: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(indices, row_offsets, values)
        context.column_count = len(kernel)
        return functional.embedding_bag(
            indices, kernel.detach(), row_offsets[:-1], mode="sum", per_sample_weights=values
        )

    @staticmethod
    def backward(context: FunctionCtx, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        indices, row_offsets, values = context.saved_tensors
        column_order = indices.argsort(stable=True)
        column_sizes = indices.bincount(minlength=context.column_count)
        column_offsets = column_sizes.cumsum(0) - column_sizes
        row_indices = torch.repeat_interleave(row_offsets.diff().long())[column_order]
        kernel_gradient = functional.embedding_bag(
            row_indices,
            output_gradient.contiguous(),
            column_offsets,
            mode="sum",
            per_sample_weights=values[column_order],
        )
        return kernel_gradient, None, None, None


class SparseLinear(nn.Module):
    """A linear layer on a CSR matrix, which is given as its column indices, row offsets and values."""

    def __init__(self, input_size: int, output_size: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(input_size, output_size))
        self.bias = nn.Parameter(torch.empty(output_size)) if has_bias else None

    def forward(self, matrix: list[Tensor]) -> Tensor:
        product = SparseProduct.apply(self.weight, *matrix)
        return product if self.bias is None else product + self.bias


class TanhRecurrence(torch.autograd.Function):
    """`nn.RNN` on inputs of shape (time steps, batch size, input size).

    On a CPU, `nn.RNN` makes autograd trace every time step. Here a time step is two in-place operations, and each
    kernel's gradient is one product over all of them. The recurrence carries s = sigmoid(2x), from which
    tanh(x) = 2s - 1, because PyTorch's tanh is three times as slow. It is 1.5 times as fast (benchmarks.optimizers).
    """

    @staticmethod
    def forward(context: FunctionCtx, inputs: Tensor, kernel: Tensor, recurrent_kernel: Tensor, bias: Tensor) -> Tensor:
        states = (inputs @ (2 * kernel.T)).add_(2 * (bias - recurrent_kernel.sum(1)))
        states[0].add_(2 * recurrent_kernel.sum(1)).sigmoid_()
        scaled_kernel = (4 * recurrent_kernel.T).contiguous()
        for previous_state, state in pairwise(states.unbind()):
            state.addmm_(previous_state, scaled_kernel).sigmoid_()
        states.mul_(2).sub_(1)
        context.save_for_backward(inputs, kernel, recurrent_kernel, states)
        return states

    @staticmethod
    def backward(context: FunctionCtx, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, kernel, recurrent_kernel, states = context.saved_tensors
        # Turned in place into the gradients of the pre-activations, from the last time step to the first.
        gradients = output_gradient.clone(memory_format=torch.contiguous_format)
        next_gradient = None
        for gradient, state in zip(gradients.unbind()[::-1], states.unbind()[::-1], strict=True):
            if next_gradient is not None:
                gradient.addmm_(next_gradient, recurrent_kernel)
            next_gradient = torch.ops.aten.tanh_backward.grad_input(gradient, state, grad_input=gradient)
        return (
            gradients @ kernel if context.needs_input_grad[0] else None,
            gradients.flatten(0, 1).T @ inputs.flatten(0, 1),
            gradients[1:].flatten(0, 1).T @ states[:-1].flatten(0, 1),
            gradients.flatten(0, 1).sum(0),
        )


class Recurrent(nn.Module):
    def __init__(self, layer: layers.Recurrent) -> None:
        super().__init__()
        self.cells = CELLS[layer.cell](layer.input_size, layer.hidden_size, batch_first=True)
        self.is_last = layer.is_last

    def forward(self, sequences: Tensor) -> Tensor:
        cells = self.cells
        if isinstance(cells, nn.RNN) and sequences.is_cpu and not torch.is_autocast_enabled("cpu"):
            bias = cells.bias_ih_l0 + cells.bias_hh_l0
            time_major = sequences.transpose(0, 1).contiguous()
            states = TanhRecurrence.apply(time_major, cells.weight_ih_l0, cells.weight_hh_l0, bias)
            return states[-1] if self.is_last else states.transpose(0, 1)
        outputs, final_state = cells(sequences)
        if not self.is_last:
            return outputs
        hidden_state = final_state[0] if isinstance(cells, nn.LSTM) else final_state
        return hidden_state[0]


class Periodic(nn.Module):
    def __init__(self, layer: layers.Periodic) -> None:
        super().__init__()
        shape = (layer.numeric_count, layer.frequency_count, 1)
        self.frequencies = nn.Parameter(layer.FREQUENCY_STD * torch.randn(shape))
        self.phases = nn.Parameter(torch.empty(shape).uniform_(-math.pi, math.pi))
        mixes = torch.randn(layer.numeric_count, layer.EMBEDDING_SIZE, layer.frequency_count)
        self.mixes = nn.Parameter(mixes / (2 * layer.frequency_count**0.5))

    def forward(self, inputs: Tensor) -> Tensor:
        numbers = inputs[:, : len(self.mixes)].T.contiguous()[:, None]
        cosines = torch.addcmul(self.phases, self.frequencies, numbers).cos()
        embeddings = torch.bmm(self.mixes, cosines).flatten(0, 1).T
        return torch.cat([inputs, embeddings], dim=1)


class EnsembleInputScale(nn.Module):
    def __init__(self, layer: layers.EnsembleInputScale) -> None:
        super().__init__()
        signs = torch.randn(layer.member_count * layer.input_size).sign()
        self.scales = nn.Parameter(signs / layer.LEARNING_RATE_FACTOR)

    def forward(self, inputs: Tensor) -> Tensor:
        scales = layers.EnsembleInputScale.LEARNING_RATE_FACTOR * self.scales.view(-1, inputs.shape[1])
        if self.training:
            return inputs * scales.repeat(math.ceil(len(inputs) / len(scales)), 1)[: len(inputs)]
        return (inputs[:, None] * scales).flatten(0, 1)


class EnsembleOutputMean(nn.Module):
    def __init__(self, layer: layers.EnsembleOutputMean) -> None:
        super().__init__()
        self.member_count = layer.member_count
        self.output_size = layer.output_size

    def forward(self, outputs: Tensor) -> Tensor:
        row_indices = torch.arange(len(outputs), device=outputs.device)
        outputs_by_member = outputs.view(len(outputs), self.member_count, self.output_size)
        selected = outputs_by_member[row_indices, row_indices % self.member_count]
        return selected if self.training else selected.view(-1, self.member_count, self.output_size).mean(dim=1)


def build_network(layer_list: list[layers.Layer], initializer_name: str) -> nn.Sequential:
    network = nn.Sequential(*map(_build_module, layer_list))
    for module in network:
        _initialize_module(module, initializer_name)
    return network.to(memory_format=torch.channels_last)


def _build_module(layer: layers.Layer) -> nn.Module:
    match layer:
        case layers.Dense(input_size, output_size, is_sparse, has_bias):
            module_class = SparseLinear if is_sparse else nn.Linear
            return module_class(input_size, output_size, has_bias)
        case layers.Conv(input_channels, output_channels, kernel_size, stride, has_bias):
            return nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=has_bias)
        case layers.Recurrent():
            return Recurrent(layer)
        case layers.BatchNorm(channel_count, is_spatial):
            return nn.BatchNorm2d(channel_count) if is_spatial else nn.BatchNorm1d(channel_count)
        case layers.Activation(name):
            return ACTIVATIONS[name]()
        case layers.Dropout(rate):
            return nn.Dropout(rate)
        case layers.MaxPool():
            return nn.MaxPool2d(2)
        case layers.Flatten():
            return nn.Flatten()
        case layers.Periodic():
            return Periodic(layer)
        case layers.EnsembleInputScale():
            return EnsembleInputScale(layer)
        case layers.EnsembleOutputMean():
            return EnsembleOutputMean(layer)


@torch.no_grad()
def _initialize_module(module: nn.Module, initializer_name: str) -> None:
    """Initialise `module` as Keras does, so that an experiment behaves alike in both frameworks."""
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | Periodic | EnsembleInputScale):
        return
    for name, parameter in module.named_parameters():
        if "weight_hh" in name:
            nn.init.orthogonal_(parameter)
        elif "weight" in name or initializer_name == "unit_normal":
            is_transposed = isinstance(module, SparseLinear) and name == "weight"
            INITIALIZERS[initializer_name](parameter.T if is_transposed else parameter)
        else:
            parameter.zero_()
        if "bias_ih" in name and isinstance(module.cells, nn.LSTM):
            parameter.chunk(4)[1].fill_(1)  # the forget gate starts open
