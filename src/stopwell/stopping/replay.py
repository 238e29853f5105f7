"""Apply stopping rules to a recorded curve."""

from collections.abc import Iterable, Sequence

from stopwell.core.errors import StopwellError
from stopwell.stopping.monitor import Monitor, Outcome
from stopwell.stopping.rules import Rule, TimeLimit


def replay(
    values: Iterable[float],
    *rules: Rule,
    mode: str | None = None,
    monitor: str = "the value",
    epochs: Sequence[float] | None = None,
    train_losses: Sequence[float] | None = None,
    seconds: Sequence[float] | None = None,
) -> Outcome:
    """Return the outcome that `rules` would have given a run with the curve `values`.

    Args:
        values: The monitored metric at each check.
        rules: The stopping rules. The first one that triggers ends the run.
        mode: "min" or "max". It is required unless the name `monitor` implies it.
        monitor: The name of the metric.
        epochs: The epoch of each check. The default is 1, 2, 3 and so on.
        train_losses: The training loss at each check, which `PQ` requires.
        seconds: The elapsed time at each check, which `TimeLimit` requires.
    """
    metric_monitor = Monitor(rules, monitor, mode)
    values = list(values)
    for name, series in {"epochs": epochs, "train_losses": train_losses, "seconds": seconds}.items():
        if series is not None and len(series) != len(values):
            raise StopwellError(f"there are {len(values)} values but {len(series)} {name}.")
    if seconds is None and any(isinstance(rule, TimeLimit) for rule in rules):
        raise StopwellError("TimeLimit needs the seconds elapsed at each check.")
    for index, value in enumerate(values):
        metrics = {} if train_losses is None else {"train_loss": train_losses[index]}
        metrics[monitor] = value
        epoch = None if epochs is None else epochs[index]
        metric_monitor.record_check(metrics, epoch, seconds=0 if seconds is None else seconds[index])
        if metric_monitor.stopped:
            break
    return metric_monitor.get_outcome()
