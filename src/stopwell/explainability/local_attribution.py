"""Attribute one prediction to its inputs, by replacing each cell with other rows' cells and removing each word."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stopwell.data.columns import COLUMN_TYPES
from stopwell.explainability.context import ExplanationContext
from stopwell.explainability.permutation_importance import CELLS_PER_CALL, shuffle_columns
from stopwell.explainability.token_ablation import remove_word, split_words

MAX_DONORS = 100
MAX_WORDS = 400
MAX_OUTCOMES = 6


@dataclass(frozen=True)
class LocalAttribution:
    decision: np.ndarray
    values: dict[str, float]
    """The probability of each predicted class or label, or each target's number."""
    effects: list[tuple[str, np.ndarray]]
    """By how much each cell or word raises each of `values`, the largest first."""
    donor_count: int
    """The other rows that each cell was compared with."""
    skipped_word_count: int


def explain_row(context: ExplanationContext, row: pd.DataFrame) -> LocalAttribution:
    """Attribute the prediction for `row` to its cells and words, with the weights that ship."""
    model = context.model
    schema = context.rows.schema
    scores = model.predict_scores(row)
    decision = model.decide(scores)[0]
    outcomes = {name: float(values[0]) for name, values in model.task.compute_outcomes(scores).items()}
    names = list(outcomes)
    if model.classes:
        indices = np.flatnonzero(decision) if model.task.is_multi_output else [decision]
        names = sorted((model.classes[index] for index in indices), key=lambda name: -outcomes[name])
        names = names or [max(outcomes, key=outcomes.__getitem__)]
    values = {name: outcomes[name] for name in names[:MAX_OUTCOMES]}

    def compute_effects(changed_rows: pd.DataFrame) -> np.ndarray:
        changed = model.task.compute_outcomes(model.predict_scores(changed_rows))
        return np.column_stack([value - changed[name] for name, value in values.items()])

    def repeat_row(count: int) -> pd.DataFrame:
        return row.iloc[[0] * count].reset_index(drop=True)

    effects = []
    donor_count = 0
    skipped_word_count = 0
    if context.rows.modality.is_tabular:
        max_donors = int(np.clip(CELLS_PER_CALL / len(schema.columns) ** 2, 2, MAX_DONORS))
        donors = context.rows.inputs.iloc[context.sample_indices(max_donors)]
        donor_count = len(donors)
        changes = compute_effects(shuffle_columns(repeat_row(donor_count), list(schema.columns), donors))
        means = changes.reshape(len(schema.columns), donor_count, -1).mean(axis=1)
        for (name, type_name), mean in zip(schema.columns.items(), means, strict=True):
            cell = "(empty)" if row[name].hasnans else COLUMN_TYPES[type_name].format_value(row[name], schema)
            effects.append((name if COLUMN_TYPES[type_name].encoding == "photos" else f"{name} = {cell[:40]}", mean))
    for name, type_name in schema.columns.items():
        text = row[name].fillna("").iloc[0] if COLUMN_TYPES[type_name].encoding == "words" else ""
        words = split_words(text)
        skipped_word_count += len(words[MAX_WORDS:])
        words = words[:MAX_WORDS]
        if words:
            ablated_texts = pd.array([remove_word(text, word) for word in words], "str")
            changes = compute_effects(repeat_row(len(words)).assign(**{name: ablated_texts}))
            effects += [(f'"{word}"', change) for word, change in zip(words, changes, strict=True)]
    # Each outcome counts on its own scale.
    scales = np.abs([change for _, change in effects] or [[1.0]]).max(axis=0) + 1e-300
    effects.sort(key=lambda effect: -float((np.abs(effect[1]) / scales).sum()))
    return LocalAttribution(decision, values, effects, donor_count, skipped_word_count)
