"""How each member of a run trained and which of its weights ship, from its record or from the committed results."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from stopwell.core.files import JsonObject
from stopwell.core.text import FORMULA, format_count
from stopwell.records.results import ExperimentResult, Metrics
from stopwell.records.run import BEFORE_COOLDOWN, BEFORE_REFIT, Member, Point, Record
from stopwell.stopping.monitor import Cooldown, Outcome
from stopwell.stopping.validation import normalize_metric_name

PENALTY = "train_penalty"
"""What a linear model logs in place of a learning rate."""
PLATEAU = "plateau"


@dataclass(frozen=True)
class EpochUnit:
    """What one epoch is to a model family."""

    name: str
    short_name: str
    definition: str = ""

    def format_position(self, epoch: float) -> str:
        return f"{self.short_name} {epoch:g}"

    def format_length(self, epoch_count: float) -> str:
        return format_count(round(epoch_count, 2), self.short_name)


EPOCH = EpochUnit("epoch", "epoch")
ROUND = EpochUnit("boosting round", "round", "A round of boosting adds a tree for each output.")
REGULARISATION_STEP = EpochUnit(
    "regularisation step", "step", "Each regularisation step of a linear model solves it for a weaker penalty."
)


@dataclass(frozen=True)
class MemberHistory:
    label: str
    """Such as `seed 1 fold 2`. It is empty for a run's only member."""
    points: list[Point]
    outcome: Outcome | None

    def get_series(self, axis: str, key: str) -> np.ndarray:
        """Return two rows: the positions on `axis`, and the values of `key`, wherever both are finite."""
        pairs = np.array([(point.get(axis), point.get(key)) for point in self.points], float).reshape(-1, 2)
        return pairs[np.isfinite(pairs).all(axis=1)].T


@dataclass(frozen=True)
class TrainingHistory:
    members: list[MemberHistory]
    unit: EpochUnit = EPOCH
    monitor: str | None = None
    """The metric that stopping followed, if that is known."""
    has_refit: bool = False

    @property
    def outcomes(self) -> list[Outcome]:
        return [member.outcome for member in self.members if member.outcome]


def get_epoch_unit(settings: JsonObject, points: list[Point]) -> EpochUnit:
    """Return the unit of an experiment with `settings` whose curves have `points`."""
    if settings.get("model") in ("boosting", "xgboost", "catboost"):
        return ROUND
    return REGULARISATION_STEP if any(PENALTY in point for point in points[:1]) else EPOCH


def get_result_unit(result: ExperimentResult) -> EpochUnit:
    return EPOCH if result.script else get_epoch_unit(result.settings, result.curves)


def has_unscored_weights(outcome: Outcome) -> bool:
    """Return whether the weights that ship are from a cooldown on train + validation, which no check has scored."""
    return bool(outcome.cooldown and outcome.cooldown.is_kept and outcome.cooldown.trained_on_valid)


def get_shipped_epoch(outcome: Outcome) -> float:
    return outcome.cooldown.end_epoch if outcome.cooldown and has_unscored_weights(outcome) else outcome.best_epoch


def get_rollback_span(outcome: Outcome) -> tuple[float, float] | None:
    """Return the epoch that training went back to and the epoch at which it did, if it did."""
    cooldown = outcome.cooldown
    if cooldown is None or cooldown.rollback_epoch is None:
        return None
    return cooldown.rollback_epoch, cooldown.start_epoch


def describe_weights(outcome: Outcome) -> str:
    if outcome.tree_count is not None:
        return f"the {outcome.tree_count:,} trees" if outcome.tree_count != 1 else "the one tree"
    return "the averaged weights" if outcome.is_averaged and not has_unscored_weights(outcome) else "the weights"


def describe_shipped_weights(outcome: Outcome, unit: EpochUnit) -> str:
    """Return a phrase for the weights that `outcome` leaves in the model, and a sentence on any rollback."""
    cooldown = outcome.cooldown
    if cooldown is None or not cooldown.is_kept:
        return f"{describe_weights(outcome)} of {unit.name} {outcome.best_epoch:g}"
    rollback = get_rollback_span(outcome)
    length = unit.format_length(get_shipped_epoch(outcome) - cooldown.start_epoch)
    phrase = (
        f"{describe_weights(outcome)} from training up to {unit.name} {(rollback or [cooldown.start_epoch])[0]:g} "
        f"and then {length} of learning-rate cooldown{' on train + validation' if cooldown.trained_on_valid else ''}"
    )
    if rollback is None:
        return phrase
    restored, restart = map(unit.format_position, rollback)
    discarded = unit.format_length(rollback[1] - rollback[0])
    return f"{phrase}. At {restart}, training went back to {restored} and discarded the {discarded} between"


def describe_stop(outcome: Outcome, unit: EpochUnit) -> str:
    """Return the explanation of `outcome`, in `unit` even where the stopper took its steps for epochs."""
    name = unit.name if unit is REGULARISATION_STEP else unit.short_name
    return re.sub(r"\bepoch(?=s?\b)", name, outcome.explanation)


def _infer_cooldown(
    outcome: Outcome, points: list[Point], start_epoch: float | None, trained_on_valid: bool
) -> Outcome:
    """Return `outcome` with the cooldown that its epochs imply, where no record states it."""
    if trained_on_valid:  # The checks end where such a cooldown begins.
        checks = [point["epoch"] for point in points if point.get("epoch") is not None]
        start_epoch = start_epoch or max(checks, default=None)
    if start_epoch is None:
        return outcome
    # A plateau keeps its own check unless that is worse than the best, and then it goes back to the best.
    has_rollback = outcome.stop_reason == PLATEAU and outcome.best_epoch < round(start_epoch, 2) - 0.005
    cooldown = Cooldown(
        start_epoch=start_epoch,
        start_step=0,
        end_epoch=outcome.stopped_epoch,
        end_step=0,
        is_kept=trained_on_valid or outcome.best_epoch > start_epoch,
        trained_on_valid=trained_on_valid,
        rollback_epoch=outcome.best_epoch if has_rollback else None,
    )
    return replace(outcome, cooldown=cooldown)


def _set_explanation(outcome: Outcome, has_refit: bool) -> Outcome:
    stop = f"Stopped at epoch {outcome.stopped_epoch:g} ({outcome.stop_reason})"
    if has_refit:
        return replace(outcome, explanation=f"{stop}; the refit trains up to epoch {outcome.best_epoch:g}.")
    explanation = f"{stop}; kept {describe_shipped_weights(outcome, EPOCH)}."
    if has_unscored_weights(outcome):
        explanation += f" Validation scores are those of epoch {outcome.best_epoch:g}."
    return replace(outcome, explanation=explanation)


def _convert_metrics(metrics: Metrics, points: list[Point]) -> Outcome | None:
    """Return what the committed `metrics` of one member say of its stop."""
    if metrics.stop_reason is None or metrics.stopped_epoch is None or metrics.best_epoch is None:
        return None
    outcome = Outcome(metrics.stop_reason, metrics.stopped_epoch, None, metrics.best_epoch, None, math.nan, "")
    outcome = _infer_cooldown(outcome, points, None, metrics.valid_is_of == BEFORE_COOLDOWN)
    return _set_explanation(outcome, metrics.valid_is_of == BEFORE_REFIT)


def _migrate_outcome(member: Member, has_refit: bool, trained_on_valid: bool) -> Outcome | None:
    """Return the outcome of `member`. One of release 0.2 has no cooldown, and its explanation omits a rollback."""
    if member.outcome is None or member.outcome.selection:
        return member.outcome
    outcome = _infer_cooldown(member.outcome, member.curve, member.cooldown_epoch, trained_on_valid)
    return _set_explanation(outcome, has_refit) if outcome.cooldown else outcome


def unescape_cell(cell: str) -> str:
    """Return a CSV `cell` without the quote that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:]) else cell


def _parse_curves(result: ExperimentResult) -> dict[int | None, list[Point]]:
    """Return the points of curves.csv by seed, or under None if it has only one."""
    curves: dict[int | None, list[Point]] = {}
    for row in result.curves:
        point = {
            name if name == "loss" else normalize_metric_name(unescape_cell(name)): float(cell)
            for name, cell in row.items()
            if cell and name != "seed"
        }
        curves.setdefault(int(row["seed"]) if row.get("seed") else None, []).append(point)
    return curves


def read_record_history(record: Record) -> TrainingHistory:
    """Return the history of an experiment. That of a blend has no members."""
    unit = get_epoch_unit(record.settings, record.members[0].curve if record.members else [])
    has_refit = bool(record.refits)
    members = [
        MemberHistory(
            record.format_member_label(member.seed),
            member.curve,
            _migrate_outcome(member, has_refit, bool(member.rows)),
        )
        for member in record.members
    ]
    return TrainingHistory(members, unit, record.settings.get("stopping", {}).get("monitor", "valid_loss"), has_refit)


def read_result_history(result: ExperimentResult) -> TrainingHistory:
    """Return the history of an experiment without its record. Git holds only the mean of several members' stops."""
    metrics = result.metrics
    curves = _parse_curves(result)
    unit = get_result_unit(result)
    seeds = [seed for seed in curves if seed is not None]
    settings = {"seed": min(seeds, default=0), "seeds": metrics.seeds, "folds": metrics.folds}
    record = Record(kind="experiment", experiment=result.name, settings=settings)
    members = [
        MemberHistory("", points, _convert_metrics(metrics, points))
        if seed is None
        else MemberHistory(record.format_member_label(seed), points, None)
        for seed, points in curves.items()
    ]
    return TrainingHistory(members, unit, has_refit=metrics.valid_is_of == BEFORE_REFIT)


def read_script_history(result: ExperimentResult, local_members: dict[int, Member]) -> TrainingHistory:
    """Return the history of a script. `local_members` are those of its seeds that have a local run."""
    assert result.script
    curves = _parse_curves(result)
    members = []
    for seed, metrics in result.script.seeds.items():
        points = curves.get(seed) or curves.get(None, [])
        if seed in local_members:
            outcome = _migrate_outcome(local_members[seed], False, metrics.valid_is_of == BEFORE_COOLDOWN)
        else:
            outcome = _convert_metrics(metrics, points)
        members.append(MemberHistory(f"seed {seed}" if len(result.script.seeds) > 1 else "", points, outcome))
    monitors = [member.outcome.monitor for member in members if member.outcome and member.outcome.monitor]
    return TrainingHistory(members, monitor=normalize_metric_name(monitors[0]) if monitors else None)
