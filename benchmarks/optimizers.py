"""python -m benchmarks.optimizers

CPU time of one training step with each hand-written optimiser or gradient, and with the library's own.

A step is a forward pass, a backward pass and, for the optimisers, an update. Both variants run on one thread of one
process, in alternating rounds. A first round is discarded, so imports and graph tracing are not counted.
"""

import os

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import keras
import numpy as np
import tensorflow as tf
import torch
from tabulate import tabulate
from torch import nn

from stopwell.models import layers
from stopwell.models.backends import tensorflow_optimizers, torch_layers, torch_optimizers
from stopwell.models.settings import Training

type Workload = Callable[[], object]
"""Runs `STEP_COUNT` steps."""
type Variants = tuple[Workload, Workload]
"""The hand-written variant, and the library's."""

STEP_COUNT = 40
ROUND_COUNT = 11
LEARNING_RATE = 0.003
NETWORKS = {"table MLP": (256, [32, 96, 96, 96, 2]), "image MLP": (128, [784, 256, 256, 10])}
"""The default batch size and layer widths of each."""


def repeat_step(step: Callable[[], object]) -> Workload:
    def run_steps() -> None:
        for _ in range(STEP_COUNT):
            step()

    return run_steps


def compare_torch_adamw(batch_size: int, widths: list[int]) -> Variants:
    def build_workload(is_hand_written: bool) -> Workload:
        network = nn.Sequential(*(layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.SiLU())))
        parameters = list(network.parameters())
        inputs = torch.randn(batch_size, widths[0])
        targets = torch.randn(batch_size, widths[-1])
        fused_optimizer = torch_optimizers.FusedOptimizer(Training(), parameters)
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0.0}]
        library_optimizer = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)

        def take_step() -> None:
            nn.functional.mse_loss(network(inputs), targets).backward()
            if is_hand_written:
                fused_optimizer.apply(LEARNING_RATE)
            else:
                library_optimizer.step()
                library_optimizer.zero_grad()

        return repeat_step(take_step)

    return build_workload(True), build_workload(False)


def compare_tensorflow_adamw(batch_size: int, widths: list[int]) -> Variants:
    def build_workload(is_hand_written: bool) -> Workload:
        network = keras.Sequential([keras.Input(widths[:1]), *(keras.layers.Dense(n, "silu") for n in widths[1:])])
        weights = network.trainable_variables
        variables = [weight.value for weight in weights]
        inputs = tf.random.normal((batch_size, widths[0]))
        targets = tf.random.normal((batch_size, widths[-1]))
        fused_optimizer = tensorflow_optimizers.FusedOptimizer(Training(), variables)
        library_optimizer = keras.optimizers.AdamW(LEARNING_RATE)
        library_optimizer.exclude_from_weight_decay(var_names=["bias"])
        library_optimizer.build(weights)

        def take_step(index: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(network(inputs) - targets))
            gradients = tape.gradient(loss, variables)
            if is_hand_written:
                fused_optimizer.apply(gradients, tf.constant(LEARNING_RATE))
            else:
                library_optimizer.apply(gradients, weights)
            return [index + 1]

        run_steps = partial(tf.while_loop, lambda index: index < STEP_COUNT, take_step, [0], parallel_iterations=1)
        return tf.function(lambda: run_steps(), autograph=False)

    return build_workload(True), build_workload(False)


def compare_recurrence() -> Variants:
    """Compare 28 time steps of 64 tanh units, for 128 images."""
    module = torch_layers.Recurrent(layers.Recurrent(28, 64, "plain", True))
    inputs = torch.randn(128, 28, 28)
    return (
        repeat_step(lambda: module(inputs).sum().backward()),
        repeat_step(lambda: module.cells(inputs)[1].sum().backward()),
    )


def compare_sparse_product() -> Variants:
    """Compare a layer from 50,000 terms to 64 units, for 256 texts of 150 terms."""
    kernel = torch.randn(50_000, 64, requires_grad=True)
    indices = (50_000 * torch.rand(256 * 150) ** 3).long()
    offsets = torch.arange(257) * 150
    values = torch.rand(len(indices))

    def build_workload(multiply: Callable[[], torch.Tensor]) -> Workload:
        return repeat_step(lambda: torch.autograd.grad(multiply().square().sum(), kernel))

    embedding_bag = partial(nn.functional.embedding_bag, mode="sum", per_sample_weights=values)
    return (
        build_workload(lambda: torch_layers.SparseProduct.apply(kernel, indices, offsets, values)),
        build_workload(lambda: embedding_bag(indices, kernel, offsets[:-1])),
    )


def measure_step_milliseconds(variants: Variants) -> np.ndarray:
    """Return the CPU milliseconds per step, with a row for each round and a column for each of `variants`."""
    seconds = np.zeros((1 + ROUND_COUNT, len(variants)))
    for round_index, variant_index in np.ndindex(seconds.shape):
        start_time = time.process_time()
        variants[variant_index]()
        seconds[round_index, variant_index] = time.process_time() - start_time
    return 1000 * seconds[1:] / STEP_COUNT


def main() -> None:
    torch.set_flush_denormal(True)  # as the backend does
    comparisons = {
        **{f"PyTorch AdamW, {name}": partial(compare_torch_adamw, *sizes) for name, sizes in NETWORKS.items()},
        **{f"TensorFlow AdamW, {name}": partial(compare_tensorflow_adamw, *sizes) for name, sizes in NETWORKS.items()},
        "PyTorch tanh recurrence": compare_recurrence,
        "PyTorch sparse product": compare_sparse_product,
    }
    table = []
    for name, build_variants in comparisons.items():
        milliseconds = measure_step_milliseconds(build_variants())
        median, lower, upper = np.percentile(milliseconds[:, 1] / milliseconds[:, 0], [50, 25, 75])
        table.append([name, *np.median(milliseconds, axis=0), f"{median:.2f} ({lower:.2f} to {upper:.2f})"])
    headers = ["Step", "Stopwell, ms", "Library, ms", "Ratio (quartiles)"]
    print(tabulate(table, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
