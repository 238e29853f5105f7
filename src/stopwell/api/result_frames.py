"""A study's leaderboard, predictions and explanations as pandas objects."""

import numpy as np
import pandas as pd

from stopwell.comparison.score import MetricScore
from stopwell.explainability.context import ExplanationContext
from stopwell.explainability.local_attribution import explain_row
from stopwell.explainability.permutation_importance import get_min_cell_budget, measure_column_importance
from stopwell.explainability.token_ablation import measure_word_effects
from stopwell.inference.model import Model
from stopwell.reporting.explanations import CELL_BUDGET, CHARACTER_BUDGET
from stopwell.reporting.leaderboard import Leaderboard, describe_model


def build_leaderboard_frame(board: Leaderboard, skipped_names: list[str]) -> pd.DataFrame:
    """Return a row for each result on `board`, and then one for each experiment that the time limit skipped."""
    rows: dict[str, dict[str, object]] = {}
    for result in board.ranking.ranked:
        comparison = board.comparisons.get(result.name)
        estimate = comparison.estimate if comparison and comparison.metric == board.metric else None
        low, high = estimate.interval if estimate else (np.nan, np.nan)
        rows[result.name] = {
            "model": describe_model(result),
            "metric": board.metric,
            "valid": board.get_score(result),
            "test": result.metrics.get_submitted_metrics("test").get(board.metric, np.nan),
            "verdict": comparison.verdict if comparison else board.status,
            "difference": estimate.value if estimate else np.nan,
            "low": low,
            "high": high,
            "cut_short": result.metrics.is_cut_short,
        }
    rows |= {name: {"metric": board.metric, "verdict": "skipped", "cut_short": True} for name in skipped_names}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("experiment")


def build_prediction_frame(model: Model, scores: np.ndarray, index: pd.Index) -> pd.Series | pd.DataFrame:
    labels = model.task.decode_labels(model.decide(scores))
    if labels.ndim == 1:
        return pd.Series(labels, index, name=model.schema.target)
    return pd.DataFrame(labels, index, model.schema.target_columns)


def build_probability_frame(model: Model, scores: np.ndarray, index: pd.Index) -> pd.DataFrame:
    probabilities = pd.DataFrame(model.task.compute_probabilities(scores), index)
    if model.task.is_multi_output:
        return probabilities
    # The columns have the labels' own type, so that `idxmax` compares equal to the target column.
    return probabilities.set_axis(model.task.decode_labels(np.arange(len(model.classes))), axis=1)


def build_score_frame(scores: dict[str, MetricScore]) -> pd.DataFrame:
    rows = [(score.value, *(score.interval or (np.nan, np.nan))) for score in scores.values()]
    return pd.DataFrame(rows, pd.Index(list(scores), name="metric"), ["value", "low", "high"])


def build_importance_frame(context: ExplanationContext) -> pd.DataFrame:
    """Return the importance of each column of a table, or of the words of a text."""
    columns = context.rows.schema.columns
    importance = measure_column_importance(context, max(CELL_BUDGET, get_min_cell_budget(len(columns))))
    if importance:
        rows = [(name, estimate.value, *estimate.interval) for name, estimate in importance.increases.items()]
        frame = pd.DataFrame(rows, columns=["column", "importance", "low", "high"]).set_index("column")
        return frame.assign(metric=importance.metric)
    words = measure_word_effects(context, next(iter(columns)), CHARACTER_BUDGET).words
    word_rows = [(word.word, word.outcome, word.effect, word.text_count) for word in words]
    return pd.DataFrame(word_rows, columns=["word", "outcome", "effect", "text_count"]).set_index("word")


def build_attribution_frame(context: ExplanationContext, row: pd.DataFrame) -> pd.DataFrame:
    """Return what each cell or word of the parsed `row` adds to each predicted outcome."""
    attribution = explain_row(context, row)
    reasons = pd.Index([reason for reason, _ in attribution.effects], name="reason")
    return pd.DataFrame([effects for _, effects in attribution.effects], reasons, list(attribution.values))
