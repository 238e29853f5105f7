"""A dataset's models, or a project's scripts, ranked by validation and each compared with the chosen one."""

from dataclasses import dataclass, replace
from functools import cached_property

from tabulate import tabulate

from stopwell.comparison.alignment import BlockView
from stopwell.comparison.messages import describe_findings
from stopwell.comparison.model_selection import Ranking
from stopwell.comparison.paired_test import MetricView
from stopwell.comparison.verdicts import BETTER, WITHIN_NOISE, WORSE, Comparison
from stopwell.core.text import format_count, format_list
from stopwell.evaluation.intervals import SIGNIFICANCE_LEVEL, Estimate
from stopwell.metrics.formatting import format_change, format_metric, get_change_unit
from stopwell.metrics.registry import get_metric
from stopwell.records.pairing import Pairing
from stopwell.records.results import ExperimentResult
from stopwell.records.run import BEFORE_COOLDOWN, BEFORE_REFIT
from stopwell.reporting.history import get_result_unit
from stopwell.reporting.tables import Cell, IntervalBar, Table
from stopwell.study.revisions import Revision


def describe_model(result: ExperimentResult) -> str:
    metrics = result.metrics
    if result.script:
        parts = ["script"]
    elif metrics.weights:
        return f"blend of {sum(map(bool, metrics.weights.values()))}"
    else:
        model = str(result.settings.get("model", "")).rpartition(":")[2]
        parts = [f"{result.settings.get('framework', '')} {model}".strip()]
    if metrics.seeds > 1:
        parts.append(f"{metrics.seeds} seeds")
    if metrics.folds:
        parts.append(f"{metrics.folds} folds")
    if metrics.valid_is_of == BEFORE_REFIT:
        parts.append("refit")
    return ", ".join(parts)


def get_scored_stages(result: ExperimentResult) -> set[str]:
    """Return what the validation scores of `result`, or of any of its seeds, are of in place of the shipped weights."""
    all_metrics = result.script.seeds.values() if result.script else [result.metrics]
    return {metrics.valid_is_of for metrics in all_metrics if metrics.valid_is_of}


def format_level(estimate: Estimate) -> str:
    return f"{100 * (1 - estimate.level):.4g}%"


def _format_change(metric: str, estimate: Estimate) -> tuple[str, str]:
    """Return the difference in `estimate`, and its interval with the level that it has."""
    low, high = (format_change(metric, bound) for bound in estimate.interval)
    return (
        f"{format_change(metric, estimate.value)}{get_change_unit(metric)}",
        f"{format_level(estimate)} interval {low} to {high}",
    )


def _format_epoch(result: ExperimentResult, epoch: float | None) -> str:
    return "" if epoch is None or not result.metrics.stop_reason else get_result_unit(result).format_position(epoch)


@dataclass(frozen=True)
class Leaderboard:
    title: str
    ranking: Ranking
    dataset: str | None = None
    """None for scripts."""
    is_submitted: bool = False
    """Whether the study's submission holds the chosen model's predictions."""

    @property
    def chosen(self) -> ExperimentResult:
        return self.ranking.chosen

    @property
    def metric(self) -> str:
        return self.chosen.metric

    @property
    def status(self) -> str:
        """What the chosen result is called."""
        if self.dataset is None:
            return "first"
        return "submitted" if self.is_submitted else "chosen"

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        return self.ranking.compare_with_chosen()

    def get_score(self, result: ExperimentResult) -> float | None:
        return self.ranking.get_valid_metrics(result).get(self.metric)

    def get_pairing(self, result: ExperimentResult) -> Pairing | None:
        """Return the evidence on the rows that `result` is ranked by."""
        pairing = result.pairing
        return pairing if self.ranking.out_of_fold or not pairing else pairing.valid_split or pairing

    def estimate_score(self, result: ExperimentResult, metric: str) -> Estimate | None:
        """Return the validation `metric` of `result`, with the variance that comes from the choice of rows."""
        pairing = self.get_pairing(result)
        score = self.ranking.get_valid_metrics(result).get(metric)
        if not pairing or score is None or metric not in pairing.metrics:
            return None
        view = MetricView(metric, pairing.metrics[metric], BlockView.from_mask(pairing.blocks))
        return replace(view.estimate_score(), value=score)

    def describe_choice(self) -> str:
        if self.dataset is None and len(self.ranking.ranked) == 1:
            return ""
        return f"{self.chosen.name} is {self.status}, since {self.ranking.reason}."

    def describe_lead(self) -> str:
        """Compare the chosen result with the best of the others."""
        competitor = next((result for result in self.ranking.ranked if result is not self.chosen), None)
        if competitor is None:
            return ""
        comparison = self.comparisons[competitor.name]
        if not comparison.estimate:
            return f"It cannot be compared with {competitor.name}."
        lead = replace(comparison.estimate, value=0 - comparison.estimate.value)
        difference, interval = _format_change(comparison.metric, lead)
        change = f"its {comparison.metric} differs by {difference} ({interval})"
        if not lead.value:
            return f"It is tied with {competitor.name}: {change}."
        is_ahead = comparison.sign * lead.value < 0
        gap = f"Its {'lead over' if is_ahead else 'lag behind'} {competitor.name}"
        if comparison.verdict == WITHIN_NOISE:
            return f"{gap} is within noise: {change}."
        sentence = f"{gap} is {'significant' if lead.is_significant else 'not significant'}: {change}."
        if lead.is_significant and comparison.verdict == (WORSE if is_ahead else BETTER):
            return sentence
        # The verdict rests on a target, a seed or a fold, or on a loss that is large but uncertain.
        return f"{sentence} The verdict on {competitor.name} is {comparison.verdict}; the leaderboard's notes say why."

    def describe_verdicts(self) -> list[str]:
        """Return, for each result whose row of the table does not explain its verdict, what does."""
        notes = []
        for result in self.ranking.ranked:
            comparison = self.comparisons.get(result.name)
            if comparison is None:
                continue
            sentences = list(comparison.remarks)
            compared = [format_metric(comparison.metric, score) for score in comparison.scores]
            listed = [format_metric(self.metric, self.get_score(side)) for side in (self.chosen, result)]
            if comparison.alignment and compared != listed:
                has_seeds = max(self.chosen.metrics.seeds, result.metrics.seeds) > 1
                seed_note = ", with each seed scored alone" if has_seeds else ""
                sentences.append(
                    f"The difference is that of {compared[1]} from {compared[0]}, on "
                    f"{comparison.alignment.after.row_count:,} rows{seed_note}."
                )
            if result.pairing:
                sentences += describe_findings(comparison, result.pairing)
            if sentences:
                notes.append(f"From {self.chosen.name} to {result.name} ({comparison.verdict}): {' '.join(sentences)}")
        return notes

    def list_footnotes(self) -> list[str]:
        results = self.ranking.ranked
        all_metrics = [result.metrics for result in results]
        stages = {stage for result in results for stage in get_scored_stages(result)}
        notes = []
        if self.ranking.out_of_fold:
            notes.append("Valid scores are out of fold: each row is predicted by the fold that held it out.")
        elif any(metrics.valid_split for metrics in all_metrics):
            notes.append("Not all have folds, so those that do are ranked on the valid split's rows alone.")
        if any(metrics.ensemble for metrics in all_metrics):
            notes.append("With several seeds, a score is that of their averaged prediction.")
        elif any(metrics.seeds > 1 for metrics in all_metrics):
            notes.append("With several seeds, a score is the mean of theirs.")
        if any(metrics.stop_reason and (metrics.seeds > 1 or metrics.folds) for metrics in all_metrics):
            notes.append("With several seeds or folds, the scored check and the stop are their means.")
        notes += filter(None, dict.fromkeys(get_result_unit(result).definition for result in results))
        if BEFORE_REFIT in stages:
            notes.append("A refit has trained on the valid rows, so its valid scores and stop are the earlier model's.")
        if BEFORE_COOLDOWN in stages:
            notes.append("A model that cooled down on train + validation has its valid scores from before that.")
        if any(metrics.tuned_on_valid for metrics in all_metrics) and not get_metric(self.metric).needs_probabilities:
            notes.append(
                "Decision thresholds were tuned on the validation rows, so those scores are a little optimistic."
            )
        notes += [
            f"{result.name} was the best of {format_count(result.search.trials, 'trial')} on these rows, "
            "so its score is optimistic."
            for result in results
            if result.search and result.is_search_winner
        ]
        return notes

    def _describe_intervals(self) -> str:
        estimates = [comparison.estimate for comparison in self.comparisons.values() if comparison.estimate]
        if not estimates:
            return ""
        description = "Each interval is the one that decides its verdict"
        has_findings = any(comparison.findings for comparison in self.comparisons.values())
        description += (
            ", unless a note below gives another reason." if has_findings and self.describe_verdicts() else "."
        )
        if any(estimate.level < SIGNIFICANCE_LEVEL for estimate in estimates):
            description += (
                f" They are wider than {1 - SIGNIFICANCE_LEVEL:.0%}, so that the {len(self.comparisons)} comparisons "
                "together have that confidence."
            )
        return description

    def _build_verdict_cells(self) -> dict[str, list[Cell]]:
        """Return each result's verdict, its difference from the chosen one, and that difference as a graphic."""
        estimates = {
            name: comparison.estimate
            for name, comparison in self.comparisons.items()
            if comparison.estimate and comparison.metric == self.metric
        }
        bounds = [0.0, *(bound for estimate in estimates.values() for bound in estimate.interval)]

        def scale_to_axis(value: float) -> float:
            return (value - min(bounds)) / (max(bounds) - min(bounds) or 1)

        cells = {self.chosen.name: [Cell(self.status, style="better"), Cell(), Cell()]}
        for name, comparison in self.comparisons.items():
            change = Cell(*_format_change(comparison.metric, comparison.estimate)) if comparison.estimate else Cell()
            bar = None
            if estimate := estimates.get(name):
                low, high = estimate.interval
                bar = IntervalBar(
                    scale_to_axis(low), scale_to_axis(estimate.value), scale_to_axis(high), scale_to_axis(0)
                )
            cells[name] = [
                Cell(comparison.verdict, style=comparison.verdict.replace(" ", "-")),
                change,
                Cell(interval=bar),
            ]
        return cells

    def _format_test_score(self, result: ExperimentResult) -> str:
        scores = result.metrics.get_submitted_metrics("test")
        return format_metric(self.metric, scores[self.metric]) if self.metric in scores else "not scored"

    def build_table(self) -> Table:
        """Return the table of report.html, without the columns that no result fills."""
        results = self.ranking.ranked
        columns: dict[str, list[Cell]] = {
            "Experiment": [
                Cell(result.name, describe_model(result), "name", f"#run-{result.name}") for result in results
            ],
            f"Valid {self.metric}": [
                Cell(format_metric(self.metric, self.get_score(result)), style="strong") for result in results
            ],
        }
        if self.comparisons:
            verdict_cells = self._build_verdict_cells()
            for index, name in enumerate(
                ("Verdict", f"Difference from {self.chosen.name}", "The line is no difference")
            ):
                columns[name] = [verdict_cells[result.name][index] for result in results]
        if any(result.metrics.test for result in results):
            columns[f"Test {self.metric}"] = [Cell(self._format_test_score(result)) for result in results]
        if any(result.metrics.stop_reason for result in results):
            columns["Scored at"] = [Cell(_format_epoch(result, result.metrics.best_epoch)) for result in results]
            columns["Stopped at"] = [
                Cell(_format_epoch(result, result.metrics.stopped_epoch), result.metrics.stop_reason or "")
                for result in results
            ]
        description = (
            f"Ranked by {self.metric} on validation; the test rows decide nothing. {self._describe_intervals()}"
        )
        return Table("", description.strip(), list(columns), list(zip(*columns.values(), strict=True)))

    def format_table(self) -> str:
        """Return a heading and a Markdown table that is aligned, so that it reads as well in a terminal."""
        rows = []
        for result in self.ranking.ranked:
            metrics = result.metrics
            scores = self.ranking.get_valid_metrics(result)
            comparison = self.comparisons.get(result.name)
            rows.append(
                {
                    "experiment": result.name,
                    "model": describe_model(result),
                    **{f"valid {name}": format_metric(name, scores.get(name)) for name in (self.metric, "loss")},
                    f"test {self.metric}": self._format_test_score(result),
                    "scored at": _format_epoch(result, metrics.best_epoch),
                    "stopped at": _format_epoch(result, metrics.stopped_epoch),
                    "reason": metrics.stop_reason or "",
                    "verdict": comparison.verdict if comparison else self.status,
                }
            )
        alignments = ["left"] * 2 + ["right"] * (len(rows[0]) - 4) + ["left"] * 2
        table = tabulate(rows, "keys", "github", disable_numparse=True, colalign=alignments)
        return f"## {self.title}, ranked by validation\n\n{table}"


def build_leaderboards(revision: Revision) -> list[Leaderboard]:
    """Return one for each dataset, and one for each set of scripts that scored the same rows."""
    leaderboards = [Leaderboard(name, ranking, name) for name, ranking in revision.rankings.items()]
    for ranking in revision.script_rankings:
        leaderboards.append(Leaderboard(format_list(result.name for result in ranking.ranked), ranking))
    return leaderboards
