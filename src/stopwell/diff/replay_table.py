"""The table that ``stopwell replay`` prints."""

from tabulate import tabulate

from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.text import format_count
from stopwell.diff.replay_curves import Curve
from stopwell.metrics.registry import infer_direction
from stopwell.stopping.replay import replay
from stopwell.stopping.rules import GL, PQ, UP, Divergence, Patience, Rule, Target, TimeLimit


def create_classic_rules(
    curve: Curve, patience: list[int], min_delta: float, relative: bool, target: float | None, minutes: float | None
) -> dict[str, Rule]:
    """Return every rule that `curve` and these options can feed, under its name in params.yaml."""
    rules: dict[str, Rule] = {f"patience {count}": Patience(count, min_delta, relative) for count in patience}
    rules |= {f"gl {alpha}": GL(alpha) for alpha in (1, 5)}
    if curve.train_losses:
        rules |= {f"pq {alpha}": PQ(alpha) for alpha in (0.5, 2)}
    rules |= {f"up {strips}": UP(strips) for strips in (2, 4)}
    rules["divergence"] = Divergence()
    if target is not None:
        rules[f"target {target:g}"] = Target(target)
    if minutes is not None:
        rules[format_count(minutes, "minute")] = TimeLimit(minutes)
    return rules


def format_replay_table(curve: Curve, rules: dict[str, Rule], mode: str | None) -> str:
    try:
        mode = infer_direction(curve.monitor, mode)
    except SettingError:
        raise StopwellError(f"say whether {curve.monitor} should fall or rise, with --mode min or max.") from None
    series = {"epochs": curve.epochs, "train_losses": curve.train_losses, "seconds": curve.seconds}
    full_run = replay(curve.values, mode=mode, monitor=curve.monitor, **series)
    rows = []
    for name, rule in rules.items():
        try:
            outcome = replay(curve.values, rule, mode=mode, monitor=curve.monitor, **series)
        except StopwellError:
            if isinstance(rule, TimeLimit):
                raise
            rows.append([name, "fails", "", "", "", ""])  # The rule stops before the first finite value.
            continue
        stop = "never" if outcome == full_run and outcome.stop_reason != rule.name else f"{outcome.stopped_epoch:g}"
        gap = abs(outcome.best_value - full_run.best_value)
        saved_fraction = 1 - outcome.stopped_epoch / full_run.stopped_epoch
        rows.append(
            [name, stop, f"{outcome.best_epoch:g}", f"{outcome.best_value:.4g}", f"{gap:.3g}", f"{saved_fraction:.0%}"]
        )
    headers = ["rule", "stops at epoch", "keeps epoch", curve.monitor, "behind best", "compute saved"]
    title = (
        f"{curve.monitor} ({'lower' if mode == 'min' else 'higher'} is better): "
        f"{format_count(len(curve.values), 'check')} over {format_count(full_run.stopped_epoch, 'epoch')}, "
        f"best {full_run.best_value:.4g} at epoch {full_run.best_epoch:g}"
    )
    return f"{title}\n\n" + tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * 5)
