"""Choose the experiments that fit into the remaining time, and divide it among them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stopwell.study import costs
from stopwell.training.settings import Experiment

MIN_TRAINING_FRACTION = 0.25
"""An experiment that would get less of its estimated time is too undertrained to be worth its overhead."""
MAX_MIN_TRAINING_SECONDS = 60.0
"""This much time is worth using, however large the estimate."""
TARGET_TRAINING_FRACTION = 0.7
"""An experiment gets this much of its estimated time before one of lower priority gets any."""
FIRST_TRAINING_FACTOR = 3.0
"""The experiment of highest priority may take this multiple of its estimate. What it leaves goes to the others."""
LAST_TRAINING_SECONDS = 4.0
"""The last experiment is tried if the remaining time would suffice for this estimate."""
ESTIMATE_MARGIN = 2.0
"""An experiment may use all the time beyond this multiple of the others' estimates."""
REPEATED_MODEL_VALUE = 0.1
"""What an experiment adds to a blend that has its model already, as a fraction of its value alone."""


@dataclass(frozen=True)
class Demand:
    """The wall time that an experiment needs."""

    training_seconds: float
    """The estimate of the time until it stops by itself."""
    overhead_seconds: float
    """Its imports and its evaluation, which it does not cost if it is skipped."""
    setup_seconds: float = 0.0
    embedding_seconds: float = 0.0
    priority: costs.Priority = field(default_factory=costs.Priority)
    """Its priority if it were the only experiment with its model."""
    is_required: bool = False
    """Whether a submission depends on it."""
    is_baseline: bool = False

    @property
    def is_skippable(self) -> bool:
        return not (self.is_required or self.is_baseline)

    @property
    def min_seconds(self) -> float:
        training_seconds = min(MIN_TRAINING_FRACTION * self.training_seconds, MAX_MIN_TRAINING_SECONDS)
        return self.setup_seconds + self.embedding_seconds + training_seconds

    @property
    def target_seconds(self) -> float:
        return self.setup_seconds + self.embedding_seconds + TARGET_TRAINING_FRACTION * self.training_seconds

    @property
    def full_seconds(self) -> float:
        return self.setup_seconds + self.embedding_seconds + self.training_seconds


class Allocation(NamedTuple):
    seconds: float
    """The time within which the experiment should cool down and stop."""
    timeout_seconds: float
    """The time after which it is killed."""


def _sort_by_priority(experiments: Mapping[str, Experiment], priorities: Mapping[str, costs.Priority]) -> list[str]:
    sort_keys = {}
    seen_models = set()
    for name in sorted(experiments, key=priorities.__getitem__):
        experiment = experiments[name]
        model = (experiment.dataset, experiment.model, bool(experiment.encoder))
        is_atomic, cost_per_value = priorities[name]
        sort_keys[name] = (is_atomic, cost_per_value / (REPEATED_MODEL_VALUE if model in seen_models else 1))
        seen_models.add(model)
    return sorted(sort_keys, key=sort_keys.__getitem__)


def build_demands(
    experiments: Mapping[str, Experiment],
    pending_names: Collection[str],
    workloads: Mapping[str, costs.Workload],
    is_in_stage: bool,
) -> dict[str, Demand]:
    """Return the demands of `pending_names`, in order of their priority among `experiments`.

    `workloads` are by dataset. With `is_in_stage`, what this process has imported is free.
    """
    priorities = {
        name: costs.compute_priority(experiment, workloads[experiment.dataset])
        for name, experiment in experiments.items()
    }
    demands = {}
    imported_frameworks = set()
    embedded_keys: set[tuple[str, str]] = set()
    for name in _sort_by_priority(experiments, priorities):
        if name not in pending_names:
            continue
        experiment = experiments[name]
        workload = workloads[experiment.dataset]
        overhead_seconds = costs.estimate_evaluation_seconds(experiment, workload)
        if experiment.framework not in imported_frameworks:
            overhead_seconds += costs.estimate_import_seconds(experiment.framework, is_in_stage)
        keys = {(experiment.dataset, encoder.name) for encoder in experiment.encoder}
        demands[name] = Demand(
            training_seconds=costs.estimate_training_seconds(experiment, workload),
            overhead_seconds=overhead_seconds,
            setup_seconds=costs.estimate_setup_seconds(experiment, workload),
            embedding_seconds=workload.embedding_seconds if keys - embedded_keys else 0.0,
            priority=priorities[name],
            is_baseline=experiment.network.IS_BASELINE,
        )
        imported_frameworks.add(experiment.framework)
        embedded_keys |= keys
    return demands


def select_required_experiment(demands: Mapping[str, Demand], available_seconds: float) -> str:
    """Return the experiment of one dataset that guarantees its submission.

    It cannot be killed, so a setup that no deadline shortens must fit with a margin, or be near the shortest.
    """
    min_setup_seconds = min(demand.setup_seconds for demand in demands.values())

    def get_sort_key(name: str) -> tuple[bool, bool, float]:
        demand = demands[name]
        has_time = ESTIMATE_MARGIN * demand.setup_seconds + demand.overhead_seconds <= available_seconds
        is_short = demand.setup_seconds <= ESTIMATE_MARGIN * min_setup_seconds
        return demand.priority.is_atomic, not (has_time or is_short), demand.priority.cost_per_value

    return min(demands, key=get_sort_key)


def grant_seconds(demands: Mapping[str, Demand], available_seconds: float) -> dict[str, float]:
    """Return the seconds of each experiment that trains, which are between its minimum and its target.

    The required experiments get their minimum first. Then each gets its target, in the order of `demands`.
    """
    required_demands = [demand for demand in demands.values() if not demand.is_skippable]
    free_seconds = available_seconds - sum(demand.min_seconds + demand.overhead_seconds for demand in required_demands)
    grants = {}
    for name, demand in demands.items():
        if demand.is_skippable:
            if demand.min_seconds + demand.overhead_seconds > free_seconds:
                continue
            free_seconds -= demand.min_seconds + demand.overhead_seconds
        extra_seconds = max(0.0, min(demand.target_seconds - demand.min_seconds, free_seconds))
        grants[name] = demand.min_seconds + extra_seconds
        free_seconds -= extra_seconds
    return grants


def allocate_time(name: str, demands: Mapping[str, Demand], available_seconds: float) -> Allocation | None:
    """Return the time of the experiment `name`, which trains before the others in `demands`, or None to skip it.

    It is the experiment's grant, and a part of the surplus in proportion to its estimate.
    """
    grants = grant_seconds(demands, available_seconds)
    if name not in grants and demands[name].embedding_seconds:  # The embeddings may be in the cache.
        demands = {**demands, name: replace(demands[name], embedding_seconds=0.0)}
        grants = grant_seconds(demands, available_seconds)
    if name not in grants and len(demands) == 1:  # No other experiment needs the time, and the estimate may be wrong.
        demands = {name: replace(demands[name], training_seconds=LAST_TRAINING_SECONDS)}
        grants = grant_seconds(demands, available_seconds)
    if name not in grants:
        return None
    demand = demands[name]
    others = [demands[other_name] for other_name in grants if other_name != name]
    total_seconds = available_seconds - sum(demands[granted_name].overhead_seconds for granted_name in grants)
    other_seconds = sum(other.full_seconds for other in others)
    surplus_fraction = demand.full_seconds / (demand.full_seconds + other_seconds)
    seconds = grants[name] + surplus_fraction * (total_seconds - sum(grants.values()))
    seconds = max(0.0, seconds, total_seconds - ESTIMATE_MARGIN * other_seconds)
    max_seconds = total_seconds - sum(other.min_seconds for other in others)
    if name == next(iter(demands)):
        required_seconds = sum(other.min_seconds + other.overhead_seconds for other in others if not other.is_skippable)
        exclusive_seconds = available_seconds - demand.overhead_seconds - required_seconds
        generous_seconds = demand.full_seconds + (FIRST_TRAINING_FACTOR - 1) * demand.training_seconds
        seconds = max(seconds, min(generous_seconds, exclusive_seconds))
        max_seconds = max(max_seconds, seconds)
    return Allocation(seconds, (seconds + max_seconds) / 2 if demand.is_skippable else math.inf)
