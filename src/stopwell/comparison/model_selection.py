"""Rank a dataset's models by validation, and choose the one to submit. Test rows are not used."""

from dataclasses import dataclass

from stopwell.comparison.verdicts import WITHIN_NOISE, WORSE, Comparison, ComparisonOptions, compare_results
from stopwell.records.results import ExperimentResult, MetricValues
from stopwell.records.run import BEFORE_REFIT

SEED_LOSS_FRACTION = 0.05
"""Another seed alone may move a loss by this fraction."""


@dataclass(frozen=True)
class Ranking:
    ranked: list[ExperimentResult]
    out_of_fold: bool
    """Whether they are ranked on those scores, as they are when all have them."""
    chosen: ExperimentResult
    reason: str
    """Why `chosen` is submitted, as a clause."""

    def get_valid_metrics(self, result: ExperimentResult) -> MetricValues:
        return _get_valid_metrics(result, self.out_of_fold)

    def compare_with_chosen(self) -> dict[str, Comparison]:
        """Return the comparison of each other result with the chosen one, by name."""
        others = [result for result in self.ranked if result is not self.chosen]
        options = ComparisonOptions(self.chosen.tolerance, comparison_count=len(others))
        return {result.name: compare_results(self.chosen.pairing, result.pairing, options) for result in others}


def _get_valid_metrics(result: ExperimentResult, out_of_fold: bool) -> MetricValues:
    """Return the metrics of the model that makes the submission, on the rows that all results share."""
    if not out_of_fold and result.metrics.valid_split:
        return result.metrics.valid_split
    return result.metrics.get_submitted_metrics("valid")


def _get_ensemble_rank(result: ExperimentResult) -> tuple[bool, int]:
    """Return whether `result` is a blend, and how many models its submission averages. More means lower variance."""
    metrics = result.metrics
    models_per_seed = 1 if metrics.valid_is_of == BEFORE_REFIT else metrics.folds or 1
    return bool(metrics.weights), metrics.seeds * models_per_seed


def rank_results(results: list[ExperimentResult], pinned: str | None = None) -> Ranking:
    """Rank `results`, which are in the order of params.yaml, and choose `pinned` or else one by these rules.

    Among those within noise of the best, the largest ensemble wins, then a clearly lower loss, then the first listed.
    """
    out_of_fold = all(result.metrics.valid_split for result in results)

    def get_loss_key(result: ExperimentResult) -> tuple[float, bool]:
        return _get_valid_metrics(result, out_of_fold).get("loss", 0), not result.metrics.valid_is_of

    def get_rank_key(result: ExperimentResult) -> tuple[float, tuple[float, bool]]:
        return result.sign * _get_valid_metrics(result, out_of_fold).get(result.metric, 0), get_loss_key(result)

    ranked = sorted(results, key=get_rank_key)
    for result in results:
        if result.name == pinned:
            return Ranking(ranked, out_of_fold, result, "`submit` names it")

    best, *others = ranked
    contenders = [best]
    # Scripts, and results of format 1, go by their rank alone.
    if best.pairing and best.pairing.meaning and not best.script:
        contenders += [
            other for other in others if compare_results(best.pairing, other.pairing).verdict == WITHIN_NOISE
        ]
    top_rank = max(map(_get_ensemble_rank, contenders))
    finalists = sorted((result for result in contenders if _get_ensemble_rank(result) == top_rank), key=get_loss_key)
    # The loss separates models on fewer rows than most metrics do. Where it cannot, noise must not decide.
    tied_names = [finalists[0].name]
    tied_names += [result.name for result in finalists[1:] if not _has_higher_loss(result, finalists[0])]
    chosen = next(result for result in results if result.name in tied_names)
    if len(contenders) == 1:
        reason = f"it has the best validation {best.metric}" if others else "it is the only one"
    elif len(tied_names) > 1:
        subject = " and ".join(tied_names) if len(tied_names) < 4 else "several"
        reason = f"{subject} are within noise of the best, and it is listed first"
    elif len(finalists) > 1:
        reason = "it has clearly the lowest loss of those within noise of the best"
    elif chosen.metrics.weights:
        reason = "it is a blend, and a blend is preferred among those within noise of the best"
    else:
        reason = "it averages the most models of those within noise of the best, which gives it the lowest variance"
    return Ranking(ranked, out_of_fold, chosen, reason)


def _has_higher_loss(result: ExperimentResult, other: ExperimentResult) -> bool:
    """Return whether the loss, or a regression's metric, is worse significantly, or by more than a seed explains."""
    options = ComparisonOptions(metric="loss" if result.pairing and result.pairing.classes else None)
    comparison = compare_results(other.pairing, result.pairing, options)
    difference = comparison.estimate
    if not difference:
        return False
    min_difference = max(difference.standard_error, SEED_LOSS_FRACTION * abs(comparison.scores[0]))
    return comparison.sign * difference.value > min_difference or comparison.verdict == WORSE
