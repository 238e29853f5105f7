"""The evidence on whether a target's numbers are amounts, such as counts and ratings, or codes of classes."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.names import split_words
from stopwell.tasks.class_names import MAX_CLASSES
from stopwell.tasks.interfaces.labels import TargetColumn, has_fractions

if TYPE_CHECKING:
    import pandas as pd

CLASS_WORDS = {"class", "label", "category", "type", "kind", "species", "cluster", "digit", "code", "id", "topic"}
CLASS_WORDS |= {"genre"}
COUNT_WORDS = {"count", "cnt", "n", "total", "quantity", "qty"}
"""Unlike the other amount words, these contradict a class word: `species_count`, but `quality_label`."""
AMOUNT_WORDS = COUNT_WORDS | {"num", "number", "amount", "rating", "stars", "score", "quality", "grade", "level"}
AMOUNT_WORDS |= {"severity", "rank", "age", "years", "days", "hours", "price", "size"}
MAX_UNNAMED_CLASSES = 20
MAX_ROWS = 20_000
MAX_COLUMNS = 300


class Strength(IntEnum):
    """The kinds of evidence, from the weakest."""

    DEFAULT = 0
    DISTRIBUTION = 1
    NAME = 2
    CARDINALITY = 3
    FRACTIONS = 4
    TWO_VALUES = 5


def list_numeric_candidates(column: TargetColumn, sample: Sequence[TargetColumn]) -> Iterator[Candidate[str]]:
    """Yield `classification` or `regression` for each piece of evidence in `column` and the `sample`'s columns."""
    values = column.parse_numbers()
    counts = values.value_counts().sort_index()
    if len(counts) <= 2:
        yield Candidate("classification", "it has no more than two values", (Strength.TWO_VALUES,))
    if has_fractions(column) or any(map(has_fractions, sample)):
        source = "it" if has_fractions(column) else "the sample"
        yield Candidate("regression", f"{source} has fractions", (Strength.FRACTIONS,))
        return

    words = split_words(column.name)
    has_class_name = not CLASS_WORDS.isdisjoint(words)
    has_amount_name = not (COUNT_WORDS if has_class_name else AMOUNT_WORDS).isdisjoint(words) or (
        words[:1] in (["num"], ["number"])
    )
    values_recur = counts.mean() >= 5 and len(counts) <= MAX_CLASSES
    # Classes numbered from 0 or 1 leave no gaps, and unlike counts of things they have no thin tail.
    is_numbered = (
        counts.index.min() in (0, 1) and np.ptp(counts.index) < len(counts) and 10 * counts.min() >= counts.max()
    )
    could_be_classes = len(counts) <= MAX_UNNAMED_CLASSES or is_numbered or (has_class_name and values_recur)
    if not could_be_classes or counts.mean() < 2:
        yield Candidate("regression", f"it has {len(counts):,} distinct numbers", (Strength.CARDINALITY,))
        if values_recur and not has_amount_name and _is_unordered(values, column.features):
            evidence = "neighbouring numbers have unrelated features"
            yield Candidate("classification", evidence, (Strength.CARDINALITY,))
        return

    if has_class_name:
        yield Candidate("classification", "it is named as a class", (Strength.NAME,))
    if has_amount_name:
        yield Candidate("regression", "it is named as an amount", (Strength.NAME,))
    if evidence_of_order := _describe_order(values, counts, column.features):
        yield Candidate("regression", evidence_of_order, (Strength.DISTRIBUTION,))
    evidence = f"its {len(counts):,} whole numbers show no sign of being amounts"
    yield Candidate("classification", evidence, (Strength.DEFAULT,))


def _describe_order(values: pd.Series, counts: pd.Series, features: dict[str, pd.Series]) -> str | None:
    """Return the evidence that the order of `values` is meaningful, if there is any. `counts` is their histogram."""
    if len(counts) < 4:  # any three classes lie in some order
        return None
    trend = _measure_trend(values, features)
    if _has_one_peak(counts.to_numpy()) and (len(counts) > 4 or counts.idxmax() == 0):
        return "its histogram has one peak and a thin tail" if trend is None or trend > 0.5 else None
    fractions = counts.to_numpy() / counts.sum()
    if trend is not None and trend > 0.8 and -(fractions @ np.log(fractions)) > np.log(3):
        return "features rise or fall with it"
    return None


def _has_one_peak(counts: np.ndarray) -> bool:
    roots = np.sqrt(counts)  # the root of a Poisson count has a standard deviation of about 0.5
    slopes = roots[: roots.argmax() + 1], roots[roots.argmax() :][::-1]
    is_monotonic = all((np.maximum.accumulate(slope) - slope).max() <= 1.5 for slope in slopes)
    return bool(is_monotonic and counts.max() >= 5 * min(counts[0], counts[-1]))


def _compute_feature_means(values: pd.Series, features: dict[str, pd.Series]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the row count of each distinct number in `values`, and each feature's mean standardised rank for it.

    Only the numeric features whose means differ beyond chance are included.
    """
    row_indices = np.flatnonzero(values.notna())[:: len(values) // MAX_ROWS + 1]
    _, codes, row_counts = np.unique(values.to_numpy()[row_indices], return_inverse=True, return_counts=True)
    degrees_of_freedom = len(row_counts) - 1
    feature_means = []
    for feature in [feature for feature in features.values() if feature.dtype.kind == "f"][:MAX_COLUMNS]:
        ranks = feature.iloc[row_indices].rank(pct=True).fillna(0.5).to_numpy()
        means = np.bincount(codes, ranks - ranks.mean()) / (ranks.std() or 1) / row_counts
        if row_counts @ means**2 > degrees_of_freedom + 5 + 5 * np.sqrt(2 * degrees_of_freedom):
            feature_means.append(means)
    return row_counts, feature_means


def _measure_trend(values: pd.Series, features: dict[str, pd.Series]) -> float | None:
    """Return the fraction of the variance between the features' means that is linear in the order of `values`."""
    row_counts, feature_means = _compute_feature_means(values, features)
    if not feature_means:
        return None
    order = np.arange(len(row_counts)) - np.average(np.arange(len(row_counts)), weights=row_counts)
    total = sum(row_counts @ means**2 - (len(row_counts) - 1) for means in feature_means)
    linear = sum((row_counts @ (means * order)) ** 2 / (row_counts @ order**2) - 1 for means in feature_means)
    return float(linear / total)


def _is_unordered(values: pd.Series, features: dict[str, pd.Series]) -> bool:
    """Return whether features tell `values` apart, while none changes smoothly from one value to the next.

    This is von Neumann's ratio of each feature's means, which is near 1 for an arbitrary order and falls toward 0.
    """
    row_counts, feature_means = _compute_feature_means(values, features)
    pair_weights = 1 / (1 / row_counts[1:] + 1 / row_counts[:-1])
    variances = [row_counts @ means**2 / (len(row_counts) - 1) for means in feature_means]
    ratios = [
        np.mean(pair_weights * np.diff(means) ** 2) / variance
        for means, variance in zip(feature_means, variances, strict=True)
    ]
    return bool(ratios and max(variances) > 4 and min(ratios) > 1 - 3 / np.sqrt(len(row_counts)))
