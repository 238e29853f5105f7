"""Muon (Jordan et al., 2024): momentum whose update of a hidden kernel is orthogonalised. AdamW updates the rest.

The functions use only operators, so that both frameworks share them.
"""

from collections.abc import Callable, Sequence
from typing import Any

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 3
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
UPDATE_RMS = 0.2
"""That of AdamW's updates, so that one learning rate suits both (Liu et al., 2025)."""

type Matrix = Any
"""A two-dimensional tensor of either framework."""


def select_hidden_kernels(ranks: Sequence[int]) -> list[int]:
    """Return the indices of the dense and convolutional kernels but the last, given the rank of each parameter."""
    return [index for index, rank in enumerate(ranks) if rank in (2, 4)][:-1]


def compute_update(momentum: Matrix, norm: Matrix, transpose: Callable[[Matrix], Matrix]) -> Matrix:
    """Return `momentum`, whose Frobenius norm is `norm`, with nearly equal singular values and about `UPDATE_RMS`."""
    row_count, column_count = momentum.shape
    if row_count > column_count:  # The Gram matrix of the shorter side is the smaller one.
        return transpose(compute_update(transpose(momentum), norm, transpose))
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    update = momentum / (norm + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = update @ transpose(update)
        update = linear * update + (cubic * gram + quintic * (gram @ gram)) @ update
    return update * (UPDATE_RMS * column_count**0.5)
