"""Sample a trial's values. A sample depends only on the seed and the trials so far, so resuming changes nothing."""

import math
import random
import warnings
from typing import TYPE_CHECKING

from pydantic import BaseModel

from stopwell.core.files import JsonObject
from stopwell.records.trials import FINISHED, PRUNED, RUNNING, Trial
from stopwell.study.sweep import Choices, Range, Sweep
from stopwell.sweeps.pruning import compute_mean_best
from stopwell.training.settings import Experiment

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial

SIGNIFICANT_DIGITS = 3
"""A sampled number is rounded, so that the value that was tried is readable in params.yaml."""
RANDOM_TRIAL_COUNT = 10
"""The number of trials before Optuna begins to learn from the results."""
MAX_SAMPLING_ATTEMPTS = 50


class TrialSampler:
    """Samples the space of `sweep`, to minimize `sign` times the validation `metric` of `experiment`."""

    def __init__(self, sweep: Sweep, experiment: Experiment, metric: str, sign: int) -> None:
        self.sweep = sweep
        self.experiment = experiment
        self.metric = metric
        self.sign = sign

    def is_in_space(self, values: JsonObject) -> bool:
        return all(
            key in values and _is_in_dimension(values[key], dimension) for key, dimension in self.sweep.space.items()
        )

    def sample_values(self, trials: list[Trial]) -> JsonObject | None:
        """Return values that none of `trials` has, or None if none are found."""
        tried_values = [trial.values for trial in trials]
        values = self._sample_with_optuna(trials, tried_values) if self.sweep.search == "optuna" else None
        if not values and math.isfinite(self.sweep.combination_count):
            values = self._sample_from_grid(tried_values)
        return values

    def _sample_from_grid(self, tried_values: list[JsonObject]) -> JsonObject | None:
        """Visit the grid in a random order, so that the first trials, by which the others are pruned, span it."""
        grid_size = int(self.sweep.combination_count)
        generator = random.Random(self.sweep.seed)
        visited_indices: set[int] = set()
        while len(visited_indices) < grid_size:
            flat_index = generator.randrange(grid_size)
            visited_indices.add(flat_index)
            values = {}
            for key, choices in self.sweep.space.items():
                assert isinstance(choices, list)
                flat_index, choice_index = divmod(flat_index, len(choices))
                values[key] = choices[choice_index]
            if values not in tried_values:
                return values
        return None

    def _sample_with_optuna(self, trials: list[Trial], tried_values: list[JsonObject]) -> JsonObject | None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        seed = (self.sweep.seed * 1009 + len(trials)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed, constant_liar=True)
        study = optuna.create_study(sampler=sampler)
        distributions = self._build_distributions()
        study.add_trials(
            [self._convert_trial(trial, distributions) for trial in trials if self.is_in_space(trial.values)]
        )
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            samples = study.ask(distributions).params
            values = {key: _decode_sample(samples[key], dimension) for key, dimension in self.sweep.space.items()}
            if values not in tried_values:
                return values
        return None

    def _build_distributions(self) -> dict[str, BaseDistribution]:
        """Return Optuna's distribution for each key. Choices are sampled by index, since they may be lists."""
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        distributions: dict[str, BaseDistribution] = {}
        for key, dimension in self.sweep.space.items():
            if isinstance(dimension, list):
                distributions[key] = CategoricalDistribution(range(len(dimension)))
            elif (
                isinstance(dimension.low, int)
                and isinstance(dimension.high, int)
                and not _is_float_setting(self.experiment, key)
            ):
                distributions[key] = IntDistribution(dimension.low, dimension.high, dimension.log)
            else:
                distributions[key] = FloatDistribution(dimension.low, dimension.high, dimension.log)
        return distributions

    def _convert_trial(self, trial: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
        """Return `trial` for Optuna. A failed one counts as pruned at once, so that the search moves away from it."""
        from optuna.trial import TrialState, create_trial

        params = {
            key: dimension.index(trial.values[key]) if isinstance(dimension, list) else trial.values[key]
            for key, dimension in self.sweep.space.items()
        }
        if trial.state == FINISHED:
            return create_trial(params=params, distributions=distributions, value=self.sign * trial.valid[self.metric])
        intermediate_values = {}
        if trial.state == PRUNED:
            # Optuna ranks pruned trials by their last step, and then by their value.
            step = len(trial.curves) if self.experiment.member_count > 1 else round(100 * trial.curves[0][-1]["epoch"])
            intermediate_values[step] = compute_mean_best(trial.curves, f"valid_{self.metric}", self.sign)
        state = TrialState.RUNNING if trial.state == RUNNING else TrialState.PRUNED
        return create_trial(
            params=params, distributions=distributions, state=state, intermediate_values=intermediate_values
        )


def _is_in_dimension(value: object, dimension: Range | Choices) -> bool:
    if isinstance(dimension, list):
        return value in dimension
    return isinstance(value, int | float) and dimension.low <= value <= dimension.high


def _is_float_setting(experiment: Experiment, key: str) -> bool:
    """Return whether the setting at the dotted `key` of `experiment` accepts a float."""
    *section_names, field_name = key.split(".")
    section: object = experiment
    for section_name in section_names:
        section = getattr(section, section_name, None)
    field = type(section).model_fields.get(field_name) if isinstance(section, BaseModel) else None
    return field is not None and "float" in str(field.annotation)


def _decode_sample(sample: float, dimension: Range | Choices) -> object:
    """Return the value of a setting for Optuna's `sample`. A narrow range keeps more digits."""
    if isinstance(dimension, list):
        return dimension[int(sample)]
    if isinstance(sample, int):
        return sample
    extra_digits = math.log10(max(abs(dimension.low), abs(dimension.high)) / (dimension.high - dimension.low))
    digits = SIGNIFICANT_DIGITS + max(0, int(extra_digits))
    return min(max(float(f"{sample:.{digits}g}"), dimension.low), dimension.high)
