"""The table and the verdict that a sweep prints when it ends."""

from collections import Counter

from tabulate import tabulate

from stopwell.comparison.verdicts import BETTER, ComparisonOptions, compare_results
from stopwell.core.yaml_locations import format_inline_yaml
from stopwell.evaluation.results import format_estimate
from stopwell.metrics.formatting import format_metric
from stopwell.records.trials import FAILED, FINISHED, PRUNED, Trial
from stopwell.sweeps.runner import SweepRunner

MAX_LISTED_TRIALS = 5


def format_summary(runner: SweepRunner, ranking: list[Trial]) -> str:
    """Return the summary of the sweep of `runner`. `ranking` holds its finished trials, best first."""
    baseline = next(trial for trial in runner.trials if trial.values == runner.current_values)
    counts = Counter(trial.state for trial in runner.trials)
    totals = ", ".join(f"{counts[state]} {state}" for state in (FINISHED, PRUNED, FAILED) if counts[state])
    table = _format_table(runner, ranking, baseline)
    return "\n\n".join([f"\n{runner.name}: {totals}.", table, _format_verdict(runner, ranking[0], baseline)])


def _format_table(runner: SweepRunner, ranking: list[Trial], baseline: Trial) -> str:
    metrics = list(dict.fromkeys([runner.metric, "loss"]))
    keys = list(runner.sweep.space)
    headers = ["trial", *(f"valid\n{metric}" for metric in metrics), *(key.replace(".", ".\n", 1) for key in keys)]
    rows = [
        [
            f"{trial.number} (present)" if trial is baseline else str(trial.number),
            *(format_metric(metric, trial.valid[metric]) for metric in metrics),
            *(_format_value(trial, key) for key in keys),
        ]
        for index, trial in enumerate(ranking)
        if index < MAX_LISTED_TRIALS or trial is baseline
    ]
    return tabulate(rows, headers, disable_numparse=True)


def _format_value(trial: Trial, key: str) -> str:
    return format_inline_yaml(trial.values.get(key, "default"))


def _format_verdict(runner: SweepRunner, winner: Trial, baseline: Trial) -> str:
    if winner is baseline:
        return "No trial beat the present settings."
    settings = "".join(f"  {key}: {_format_value(winner, key)}\n" for key in runner.sweep.space)
    comparison = _format_comparison(winner, baseline, len(runner.trials))
    return f"The winner is trial {winner.number}:\n{settings}{comparison}"


def _format_comparison(winner: Trial, baseline: Trial, trial_count: int) -> str:
    comparison = compare_results(baseline.pairing, winner.pairing, ComparisonOptions(trial_count=trial_count - 1))
    if not comparison.estimate:
        return "There is no score of the present settings to compare it with."
    verdict = "a gain, even for" if comparison.verdict == BETTER else f"{comparison.verdict} for"
    change = format_estimate(comparison.metric, comparison.estimate)
    return (
        f"Against the present settings: {change}. That is {verdict} the best of {trial_count} trials on the same rows."
    )
