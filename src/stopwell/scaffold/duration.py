"""Estimate how long a new study takes, and reduce its portfolio to fit a time limit."""

from dataclasses import replace

from stopwell.core.text import format_count, format_list
from stopwell.data.rows import Rows
from stopwell.scaffold.encoders import select_encoders
from stopwell.scaffold.portfolio import Portfolio
from stopwell.study import costs
from stopwell.study.allocation import Demand, build_demands, grant_seconds, select_required_experiment
from stopwell.training.settings import Experiment

DATASET_NAME = "data"
SIZE_SAMPLE_ROWS = 2000
PLANNING_MARGIN_SECONDS = 4
"""For `fit`'s own start and the train stage's reserves. An experiment that is written and then skipped wastes time."""
MAX_FORMATTED_SECONDS = 90
MAX_FORMATTED_MINUTES = 90


def measure_workload(splits: dict[str, Rows], portfolio: Portfolio) -> costs.Workload:
    train = splits["train"]
    sample = train.inputs.iloc[:: len(train) // SIZE_SAMPLE_ROWS + 1]
    stored_row_bytes = sample.memory_usage(index=False, deep=True).sum() / len(sample)
    workload = costs.Workload.from_rows(train, len(splits["valid"]), len(splits["test"]), stored_row_bytes)
    if not any("encoder" in settings for settings in portfolio.experiments.values()):
        return workload
    seconds = sum(candidate.estimated_seconds for candidate in select_encoders(train, workload.row_count))
    return replace(workload, embedding_seconds=costs.measure_slowdown() * seconds)


def _build_portfolio_demands(portfolio: Portfolio, workload: costs.Workload) -> dict[str, Demand]:
    """Return the demands in order of priority. An experiment that is left out saves its three stages too."""
    experiments = {
        name: Experiment.model_validate({"dataset": DATASET_NAME, **settings})
        for name, settings in portfolio.experiments.items()
    }
    demands = build_demands(experiments, experiments, {DATASET_NAME: workload}, is_in_stage=False)
    stage_seconds = costs.STAGES_PER_EXPERIMENT * costs.estimate_stage_seconds()
    return {
        name: replace(demand, overhead_seconds=demand.overhead_seconds + stage_seconds)
        for name, demand in demands.items()
    }


def _estimate_fixed_seconds(portfolio: Portfolio, workload: costs.Workload) -> float:
    has_folds = all("folds" in settings for settings in portfolio.experiments.values())
    blend_seconds = costs.estimate_blend_seconds(workload, has_folds) if portfolio.has_blend else 0.0
    return costs.estimate_startup_seconds(workload) + blend_seconds + costs.estimate_report_seconds()


def estimate_study_seconds(portfolio: Portfolio, workload: costs.Workload) -> float:
    """Return the wall time of the first `dvc repro` without a limit, apart from any download."""
    demands = _build_portfolio_demands(portfolio, workload).values()
    experiment_seconds = sum(demand.full_seconds + demand.overhead_seconds for demand in demands)
    return _estimate_fixed_seconds(portfolio, workload) + experiment_seconds


def has_time_for_folds(portfolio: Portfolio, workload: costs.Workload, time_limit: float) -> bool:
    """Return whether the first experiment fits. If not, one converged model beats its undertrained folds."""
    first, *_ = _build_portfolio_demands(portfolio, workload).values()
    training_seconds = time_limit - _estimate_fixed_seconds(portfolio, workload) - first.overhead_seconds
    return training_seconds >= first.target_seconds


def has_time_for_derived_features(portfolio: Portfolio, workload: costs.Workload, time_limit: float) -> bool:
    """Return whether the experiment that guarantees a submission is one with derived features, if any has them."""
    derived_names = [name for name, settings in portfolio.experiments.items() if "derived" in settings.get("table", {})]
    demands = _build_portfolio_demands(portfolio, workload)
    required_name = select_required_experiment(demands, time_limit - _estimate_fixed_seconds(portfolio, workload))
    return not derived_names or required_name in derived_names


def reduce_portfolio(portfolio: Portfolio, workload: costs.Workload, time_limit: float) -> Portfolio:
    """Return the experiments of `portfolio` that `time_limit` has time for, the cheapest strong ones first."""
    demands = _build_portfolio_demands(portfolio, workload)
    available_seconds = time_limit - _estimate_fixed_seconds(portfolio, workload) - PLANNING_MARGIN_SECONDS
    required_name = select_required_experiment(demands, available_seconds)
    demands[required_name] = replace(demands[required_name], is_required=True)
    names = list(grant_seconds(demands, available_seconds))
    # The embedding is charged to the first experiment with an encoder, and the others depend on it.
    if any(demand.embedding_seconds and name not in names for name, demand in demands.items()):
        names = [name for name in names if "encoder" not in portfolio.experiments[name]]
    findings = list(portfolio.findings)
    if omitted_names := [name for name in demands if name not in names]:
        findings.append(f"The time limit is too short for {format_list(omitted_names)}, which the study leaves out.")
    experiments = {name: portfolio.experiments[name] for name in names}
    if not any("encoder" in settings for settings in experiments.values()):
        findings = [finding for finding in findings if not finding.startswith("Pretrained:")]
    return replace(
        portfolio, experiments=experiments, findings=findings, has_blend=portfolio.has_blend and len(names) > 1
    )


def _format_duration(seconds: float) -> str:
    if seconds < MAX_FORMATTED_SECONDS:
        return format_count(max(5, 5 * round(seconds / 5)), "second")
    if seconds < 60 * MAX_FORMATTED_MINUTES:
        return format_count(round(seconds / 60), "minute")
    return format_count(round(seconds / 3600), "hour")


def describe_duration(estimated_seconds: float, time_limit: float | None) -> str:
    estimate = _format_duration(estimated_seconds)
    if time_limit is None:
        return f"The study will take roughly {estimate} on this machine. `time_limit` in params.yaml sets a limit."
    limit = format_count(time_limit, "second")
    return f"The study has a time limit of {limit}. Without it, it would take roughly {estimate} on this machine."
