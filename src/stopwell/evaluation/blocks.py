"""Divide validation rows into blocks that are large enough to commit, and that two revisions can align."""

from bisect import bisect

import numpy as np

from stopwell.core import hashing
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.records.pairing import Blocks

MIN_BLOCK_ROWS = 10
MAX_BLOCK_COUNT = 64
MAX_TIME_BLOCK_COUNT = 24
"""Errors are correlated between neighbouring moments, so blocks of time are longer."""
HASH_BITS = 32


def get_row_hashes(predictions: ValidationPredictions) -> np.ndarray:
    """Return a 64-bit hash of each row's key, or of its index where it has none."""
    keys = np.arange(len(predictions)) if predictions.keys is None else predictions.keys
    return hashing.mix_hash(keys.astype(np.uint32))  # Format 2 stored only the low 32 bits of a key.


def find_edges(positions: np.ndarray, max_block_count: int) -> list[int]:
    """Return block edges at multiples of powers of two, the coarsest first, with `MIN_BLOCK_ROWS` between any two.

    An edge depends only on the rows near it, so two sets of rows that overlap share most of their edges.
    """
    positions = np.sort(positions)
    first, last = int(positions[0]), int(positions[-1])
    edges: list[int] = []
    offsets = [0, len(positions)]  # The number of rows before each edge, between those of the two ends.
    finest_shift = top_shift = (last - first).bit_length()
    for shift in range(top_shift, -1, -1):
        # One more level could double the count.
        if len(edges) + 1 > max_block_count * 2 // 3 or np.diff(offsets).max() < 2 * MIN_BLOCK_ROWS:
            break
        cells, cell_offsets = np.unique(positions >> shift, return_index=True)
        for cell, offset in zip(cells[1:].tolist(), cell_offsets[1:].tolist(), strict=True):
            index = bisect(offsets, offset)
            if min(offset - offsets[index - 1], offsets[index] - offset) >= MIN_BLOCK_ROWS:
                offsets.insert(index, offset)
                edges.insert(index - 1, cell << shift)
                finest_shift = shift
    return [first >> finest_shift << finest_shift, *edges, (last >> finest_shift) + 1 << finest_shift]


def partition_rows(predictions: ValidationPredictions, max_block_count: int) -> tuple[Blocks, np.ndarray]:
    """Return the blocks of these rows, and each row's block index."""
    if predictions.times is not None:
        by, positions = "time", predictions.times.astype(np.int64)
        max_block_count = min(max_block_count, MAX_TIME_BLOCK_COUNT)
    else:
        if predictions.groups is not None and predictions.has_groups:
            by, hashes = "series" if predictions.has_series else "group", hashing.mix_hash(predictions.groups)
        else:
            by, hashes = "order" if predictions.keys is None else "key", get_row_hashes(predictions)
        positions = (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)
    edges = find_edges(positions, max_block_count)
    if by != "time":
        edges = [0, *edges[1:-1], 2**HASH_BITS]
    block_ids = np.searchsorted(edges[1:-1], positions, "right")
    weights = []
    if predictions.weights is not None:
        weights = (np.bincount(block_ids, predictions.weights) / predictions.weights.sum()).round(6).tolist()
    content = {"by": by, "edges": edges, "row_counts": np.bincount(block_ids).tolist(), "weights": weights}
    return Blocks.model_validate(content), block_ids
