"""The words that matter in a text: how the model's prediction changes when each is removed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import regex
from scipy import sparse

from stopwell.explainability.context import ExplanationContext
from stopwell.features.texts import TOKEN_PATTERNS

WORD = regex.compile(TOKEN_PATTERNS[0], regex.V1)
CANDIDATE_COUNT = 40
MIN_TEXTS = 3
MAX_MEASURED_TEXTS = 100


@dataclass(frozen=True)
class WordEffect:
    word: str
    outcome: str
    """The class or the target that `effect` is on."""
    effect: float
    """What the word adds to that class's probability or to the number, as a mean over `measured_count` texts."""
    measured_count: int
    text_count: int
    """How many of the sampled texts contain it."""


@dataclass(frozen=True)
class WordAblation:
    words: list[WordEffect]
    """By the size of the effect and by frequency, the largest first."""
    sampled_count: int


def split_words(text: str) -> list[str]:
    """Return the distinct words of `text`, in lower case."""
    return list(dict.fromkeys(WORD.findall(text.lower())))


def remove_word(text: str, word: str) -> str:
    return WORD.sub(lambda match: "" if match[0].lower() == word else match[0], text) or " "


def measure_word_effects(context: ExplanationContext, column: str, character_budget: int) -> WordAblation:
    """Remove from `column` each of the words that correlate most with the predictions, and measure the change.

    The model reads about `character_budget` characters, so a frequent word is measured on a random sample of its texts.
    """
    texts = context.rows.inputs[column].fillna("")
    mean_length = max(40.0, float(texts.str.len().mean()))
    sampled = context.sample_indices(max(50, int(4 * character_budget / mean_length)))
    words_by_text = [split_words(text) for text in texts.iloc[sampled]]
    codes, words = pd.factorize(np.array([word for text_words in words_by_text for word in text_words], object))
    offsets = np.cumsum([0, *map(len, words_by_text)])
    occurrences = sparse.csr_array((np.ones(len(codes)), codes, offsets), (len(sampled), len(words))).tocsc()
    text_counts = occurrences.sum(axis=0)

    outcomes = context.task.compute_outcomes(context.stored_scores[sampled])
    values = np.column_stack(list(outcomes.values()))
    standardized = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12)
    correlations = occurrences.T @ standardized / np.sqrt(text_counts + 10)[:, None]
    if not context.task.classes:  # A word that lowers a number matters as much as one that raises it.
        correlations = np.abs(correlations)
    strengths = correlations.max(axis=1) * (text_counts >= MIN_TEXTS)
    candidates = [index for index in np.argsort(-strengths, kind="stable")[:CANDIDATE_COUNT] if strengths[index] > 0]
    if not candidates:
        return WordAblation([], len(sampled))

    max_count = int(np.clip(character_budget / mean_length / CANDIDATE_COUNT / 2, MIN_TEXTS, MAX_MEASURED_TEXTS))
    random = np.random.default_rng(0)
    pairs = []
    for index in candidates:
        containing = sampled[occurrences.indices[occurrences.indptr[index] : occurrences.indptr[index + 1]]]
        pairs += [(index, row) for row in random.permutation(containing)[:max_count]]
    word_indices, source_indices = np.array(pairs).T
    inputs = context.rows.inputs.iloc[source_indices]
    ablated_texts = [remove_word(texts.iloc[row], words[index]) for index, row in pairs]
    ablated = inputs.assign(**{column: pd.array(ablated_texts, "str")})
    scores = context.predict_scores(pd.concat([inputs, ablated], ignore_index=True), np.tile(source_indices, 2))
    with_word, without_word = np.split(np.column_stack(list(context.task.compute_outcomes(scores).values())), 2)

    effects = []
    for index in candidates:
        outcome_index = correlations[index].argmax()
        changes = (with_word - without_word)[word_indices == index, outcome_index]
        effect = float(changes.mean())
        if effect > 0 or (effect and not context.task.classes):
            outcome = list(outcomes)[outcome_index]
            effects.append(WordEffect(words[index], outcome, effect, len(changes), int(text_counts[index])))
    # Numeric targets have different units, and probabilities do not.
    scales = {name: 1.0 if context.task.classes else float(value.std()) or 1.0 for name, value in outcomes.items()}
    effects.sort(key=lambda word: -abs(word.effect) / scales[word.outcome] * word.text_count**0.5)
    return WordAblation(effects, len(sampled))
