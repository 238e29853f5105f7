"""Search a bounded set of derived features on the training rows, and keep the most useful."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.files import Arrays, JsonObject
from stopwell.features.derived.arithmetic import Arithmetic
from stopwell.features.derived.base import Derivation, PointSpace, Sources
from stopwell.features.derived.groups import Cross, GroupAggregate
from stopwell.features.derived.neighbors import Neighbors
from stopwell.features.derived.projections import KernelRegression, LinearProjection
from stopwell.features.derived.screening import measure_importances, rank_columns
from stopwell.features.encodings import encode_categories, fit_categories
from stopwell.features.supervision import Supervision
from stopwell.features.target_encoding import MAX_CATEGORY_COUNT

DERIVATIONS: dict[str, type[Derivation]] = {
    "crosses": Cross,
    "aggregates": GroupAggregate,
    "arithmetic": Arithmetic,
    "linear": LinearProjection,
    "kernel": KernelRegression,
    "neighbors": Neighbors,
}
"""By the name in `table.derived`, which is also the stored one."""
MAX_FEATURE_COUNT = 32
MIN_ROWS_PER_FEATURE = 20


@dataclass(frozen=True)
class SelectedDerivation:
    kind: str
    derivation: Derivation
    output_indices: list[int]
    """Which of the derivation's features are kept."""


@dataclass(frozen=True)
class DerivedFeatures:
    categories: dict[str, list[str]]
    """Unlike a model's own categories, these include the values that occur once."""
    space: PointSpace
    selections: list[SelectedDerivation]

    @classmethod
    def fit(
        cls, category_table: pd.DataFrame, numbers: list[np.ndarray], supervision: Supervision, kinds: Collection[str]
    ) -> tuple[Self | None, list[np.ndarray]]:
        """Return the features of `kinds` that help most, or None if none does, and their values on the training rows.

        The search runs on a sample of the rows. What it selects is then fitted on all of them.
        """
        categories = {
            str(name): fit_categories(column, MAX_CATEGORY_COUNT, min_frequency=1)
            for name, column in category_table.items()
        }
        columns = _list_source_columns(category_table, categories, numbers)
        sample_indices = supervision.sample_indices()
        max_feature_count = min(MAX_FEATURE_COUNT, len(sample_indices) // MIN_ROWS_PER_FEATURE)
        if not columns or not max_feature_count:
            return None, []
        sample_supervision = supervision.take(sample_indices)
        sample_columns = [column[sample_indices] for column in columns]
        ranking, baseline = rank_columns(sample_columns, len(categories), sample_supervision)
        if not ranking.split_counts.any():
            return None, []

        space = PointSpace.fit(sample_columns, len(categories), ranking.split_counts)
        sources = Sources(columns, space.transform(columns))
        sample = Sources(sample_columns, sources.points[sample_indices])
        candidates = [
            (kind, candidate)
            for kind, derivation_class in DERIVATIONS.items()
            if kind in kinds
            for candidate in derivation_class.list_candidates(sample, ranking, space)
        ]
        fitted = [candidate(sample, sample_supervision) for _, candidate in candidates]
        kept_outputs = _select_outputs(
            [matrix for _, matrix in fitted], baseline, sample_supervision, max_feature_count
        )

        selections = []
        features: list[np.ndarray] = []
        for index, output_indices in kept_outputs.items():
            kind, candidate = candidates[index]
            is_fitted_on_all_rows = len(sample_indices) == len(supervision)
            derivation, matrix = fitted[index] if is_fitted_on_all_rows else candidate(sources, supervision)
            selections.append(SelectedDerivation(kind, derivation, output_indices))
            features += list(matrix.T[output_indices].astype(float))
        return (cls(categories, space, selections) if selections else None), features

    @property
    def width(self) -> int:
        return sum(len(selection.output_indices) for selection in self.selections)

    def transform(self, table: pd.DataFrame, numbers: list[np.ndarray]) -> list[np.ndarray]:
        columns = _list_source_columns(table, self.categories, numbers)
        sources = Sources(columns, self.space.transform(columns))
        features: list[np.ndarray] = []
        for selection in self.selections:
            features += list(selection.derivation.transform(sources).T[selection.output_indices].astype(float))
        return features

    def serialize(self) -> tuple[Arrays, JsonObject]:
        """Return the arguments of `load`."""
        arrays = _export_fields(self.space, "derived.space")
        for index, selection in enumerate(self.selections):
            arrays |= _export_fields(selection.derivation, f"derived.{index}")
        selections = [[selection.kind, selection.output_indices] for selection in self.selections]
        return arrays, {"categories": list(self.categories.items()), "selections": selections}

    @classmethod
    def load(cls, arrays: Arrays, metadata: JsonObject) -> Self:
        selections = [
            SelectedDerivation(kind, _load_fields(DERIVATIONS[kind], arrays, f"derived.{index}"), output_indices)
            for index, (kind, output_indices) in enumerate(metadata["selections"])
        ]
        return cls(dict(metadata["categories"]), _load_fields(PointSpace, arrays, "derived.space"), selections)


def _list_source_columns(
    table: pd.DataFrame, categories: dict[str, list[str]], numbers: list[np.ndarray]
) -> list[np.ndarray]:
    return [encode_categories(table[name], values).astype(float) for name, values in categories.items()] + numbers


def _select_outputs(
    matrices: list[np.ndarray], baseline: list[np.ndarray], supervision: Supervision, max_count: int
) -> dict[int, list[int]]:
    """Return the up to `max_count` columns of `matrices` that trees split on most beside `baseline`, by matrix."""
    positions = [(index, column) for index, matrix in enumerate(matrices) for column in range(matrix.shape[1])]
    if not positions:
        return {}
    features = [matrices[index][:, column] for index, column in positions]
    split_counts = measure_importances(features + baseline, supervision, column_share=0.3).split_counts[: len(features)]
    best = np.argsort(-split_counts, kind="stable")[: min(max_count, np.count_nonzero(split_counts))]
    outputs: dict[int, list[int]] = {}
    for index, column in (positions[position] for position in np.sort(best)):
        outputs.setdefault(index, []).append(column)
    return outputs


def _export_fields(state: Derivation | PointSpace, prefix: str) -> Arrays:
    return {f"{prefix}.{field.name}": getattr(state, field.name) for field in fields(state)}


def _load_fields[State: Derivation | PointSpace](state_class: type[State], arrays: Arrays, prefix: str) -> State:
    return state_class(**{field.name: arrays[f"{prefix}.{field.name}"] for field in fields(state_class)})
