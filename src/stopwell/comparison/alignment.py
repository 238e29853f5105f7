"""Align the blocks of two results, and estimate how far their rows and labels differ."""

from dataclasses import dataclass

import numpy as np

from stopwell.evaluation.fingerprints import estimate_symmetric_difference
from stopwell.records.pairing import Blocks, Pairing

MIN_PAIRED_BLOCKS = 5
"""With fewer blocks of independent rows, an unpaired interval is the narrower."""
MIN_SHARED_TIME_BLOCKS = 3
MIN_SHARED_FRACTION = 0.3
"""Of the larger side's rows. The sketch cannot tell a smaller overlap from none."""
MAX_CHANGED_FRACTION_FOR_LABELS = 0.1
"""Where more of the rows differ, they hide how many labels do."""


@dataclass(frozen=True)
class BlockView:
    """One result's blocks as parts of blocks that two results have in common."""

    blocks: Blocks
    common_ids: np.ndarray
    """The common block of each of `blocks`, or -1 for one that is left out."""
    common_count: int

    @classmethod
    def from_mask(cls, blocks: Blocks, mask: np.ndarray | None = None) -> BlockView:
        mask = np.ones(len(blocks.row_counts), bool) if mask is None else mask
        return cls(blocks, np.where(mask, mask.cumsum() - 1, -1), int(mask.sum()))

    def merge_values(self, values: list[float] | list[int] | np.ndarray) -> np.ndarray:
        """Return the sum of `values` over each common block."""
        mask = self.common_ids >= 0
        return np.bincount(self.common_ids[mask], np.asarray(values, float)[mask], self.common_count)

    def select_common(self, mask: np.ndarray) -> BlockView:
        common_ids = np.where(mask, mask.cumsum() - 1, -1)[self.common_ids]
        return BlockView(self.blocks, common_ids, int(mask.sum()))

    @property
    def fractions(self) -> np.ndarray:
        """Each common block's fraction of the weight of all the result's rows."""
        weights = self.blocks.weights or self.blocks.row_counts
        return self.merge_values(weights) / sum(weights)

    @property
    def row_count(self) -> int:
        return int(self.merge_values(self.blocks.row_counts).sum())

    @property
    def has_independent_rows(self) -> bool:
        return self.blocks.by in ("key", "order")


@dataclass(frozen=True)
class Alignment:
    before: BlockView
    after: BlockView
    is_paired: bool
    """Whether the two views have the same common blocks."""
    has_same_rows: bool
    shared_row_count: int
    """Exact for the same rows and for a shared period, and otherwise estimated."""
    has_same_folds: bool = False
    relabeled_fraction: float = 0
    """The estimated fraction of the shared rows whose label differs."""
    newest: BlockView | None = None
    """Under a split by time, the later result's blocks from the end of the earlier one's on."""

    @property
    def is_time_shifted(self) -> bool:
        return not self.has_same_rows and {self.before.blocks.by, self.after.blocks.by} in ({"time"}, {"series"})

    @property
    def has_disjoint_periods(self) -> bool:
        """Whether a difference between the scores may be a difference between two periods."""
        return self.is_time_shifted and not self.is_paired


def align_results(before: Pairing, after: Pairing) -> Alignment:
    """Pair the blocks of rows that are known to be the same, and leave any others unpaired."""
    has_same_rows = after.has_same_rows_as(before)
    shared_row_count = after.rows if has_same_rows else _estimate_shared_rows(before, after)
    views = BlockView.from_mask(before.blocks), BlockView.from_mask(after.blocks)
    is_paired, newest = False, None
    if before.blocks.by == after.blocks.by == "time" and not has_same_rows:
        newest_mask = np.array(after.blocks.edges[1:]) >= before.blocks.edges[-1]
        newest = BlockView.from_mask(after.blocks, newest_mask) if newest_mask.any() else None
        before_view, after_view = _merge_blocks(before.blocks, after.blocks)
        before_counts, after_counts = (view.merge_values(view.blocks.row_counts) for view in (before_view, after_view))
        shared_mask = (before_counts > 0) & np.isclose(before_counts, after_counts, rtol=0.05)
        if shared_row_count and shared_mask.sum() >= MIN_SHARED_TIME_BLOCKS:
            views = before_view.select_common(shared_mask), after_view.select_common(shared_mask)
            is_paired, shared_row_count = True, views[1].row_count
    elif before.blocks.by == "series" and not has_same_rows:
        pass  # The windows have moved, so the same series holds other rows.
    elif before.blocks.by == after.blocks.by and shared_row_count:
        merged_views = _merge_blocks(before.blocks, after.blocks)
        is_paired = merged_views[0].common_count >= (MIN_PAIRED_BLOCKS if views[0].has_independent_rows else 2)
        views = merged_views if is_paired else views
    has_same_folds = "folds" in before.fingerprints and before.fingerprints["folds"] == after.fingerprints.get("folds")
    return Alignment(
        *views,
        is_paired=is_paired,
        has_same_rows=has_same_rows,
        shared_row_count=shared_row_count,
        has_same_folds=has_same_rows and has_same_folds,
        relabeled_fraction=_estimate_relabeled_fraction(before, after, has_same_rows),
        newest=newest,
    )


def _merge_blocks(before: Blocks, after: Blocks) -> tuple[BlockView, BlockView]:
    """Return views of the finest blocks that are unions of whole blocks on both sides."""

    def is_inside_block(edge: int, blocks: Blocks) -> bool:
        return blocks.edges[0] < edge < blocks.edges[-1] and edge not in blocks.edges

    edges = sorted(
        edge
        for edge in {*before.edges, *after.edges}
        if not is_inside_block(edge, before) and not is_inside_block(edge, after)
    )
    before_ids, after_ids = (np.searchsorted(edges, blocks.edges[:-1], "right") - 1 for blocks in (before, after))
    return BlockView(before, before_ids, len(edges) - 1), BlockView(after, after_ids, len(edges) - 1)


def _estimate_shared_rows(before: Pairing, after: Pairing) -> int:
    if not before.sketches or not after.sketches:
        return 0
    changed_count = estimate_symmetric_difference(before.sketches["keys"], after.sketches["keys"])
    shared_count = min((before.rows + after.rows - changed_count) / 2, before.rows, after.rows)
    # The estimate's error is proportional to the larger side, so a much smaller side may still lie wholly inside it.
    is_much_smaller = min(before.rows, after.rows) < MIN_SHARED_FRACTION * max(before.rows, after.rows)
    if is_much_smaller or shared_count < MIN_SHARED_FRACTION * max(before.rows, after.rows):
        return 0
    return round(shared_count)


def _estimate_relabeled_fraction(before: Pairing, after: Pairing, has_same_rows: bool) -> float:
    has_same_labels = before.fingerprints.get("labels") == after.fingerprints.get("labels")
    if not before.sketches or not after.sketches or (has_same_rows and has_same_labels):
        return 0
    changed_keys, changed_labels = (
        estimate_symmetric_difference(before.sketches[name], after.sketches[name]) for name in ("keys", "labels")
    )
    if changed_keys > MAX_CHANGED_FRACTION_FOR_LABELS * after.rows:
        return 0
    # The changed rows count among the changed labels, with an error that is proportional to their number.
    relabeled_count = max(float(has_same_rows), (changed_labels - 2 * changed_keys) / 2)
    return min(1.0, relabeled_count / after.rows)
