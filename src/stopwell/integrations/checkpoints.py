"""Cooperate with a framework's checkpoints: monitor the metric that selects them, and never overwrite one."""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, count
from typing import NamedTuple

from stopwell.core.errors import StopwellError
from stopwell.stopping.monitor import Monitor
from stopwell.stopping.rules import Divergence, Patience, Rule, Target
from stopwell.stopping.validation import normalize_metric_name


class SelectionMetric(NamedTuple):
    """A metric by which a framework was told to select its best checkpoint."""

    name: str
    mode: str


class MonitorSelector:
    """The choice of metric for a monitor: the one that the user named, or else the one its framework selects by."""

    def __init__(self, monitor: Monitor, is_explicit: bool, format_name: Callable[[str], str]) -> None:
        """`monitor` has the metric that the user named if `is_explicit`, and otherwise the adapter's default.

        `format_name` converts a framework's name of a metric to the name under which the adapter's checks have it.
        """
        self._monitor = monitor
        self._format_name = format_name
        self.default = SelectionMetric(monitor.metric, monitor.mode)
        self._is_fixed = is_explicit or any(map(_has_threshold, monitor.rules))

    def resume_metric(self, state: Mapping[str, object]) -> None:
        """Set the monitor's metric to the one that the saved `state` monitored."""
        if not self._is_fixed:
            mode, _, name = str(state["judging"]).partition(") on ")[2].partition(" ")
            self._monitor.set_metric(name, mode)

    def select_metric(self, candidates: Iterable[SelectionMetric]) -> None:
        """Set the monitor's metric for a new fit, whose framework selects checkpoints by `candidates`."""
        if self._is_fixed:
            return
        self._monitor.set_metric(*self.default)
        distinct = list(dict.fromkeys(candidates))
        if not distinct or any(map(self.is_monitored, distinct)):
            return
        if len(distinct) > 1:
            names = ", ".join(f"{candidate.name} ({candidate.mode})" for candidate in distinct)
            raise StopwellError(f"checkpoints are selected by several metrics: {names}. Pass `monitor` to choose one.")
        self._monitor.set_metric(self._format_name(distinct[0].name), distinct[0].mode)

    @property
    def is_unverified(self) -> bool:
        """Whether the metric is the framework's, and no check has shown yet that the adapter can measure it."""
        return self._monitor.metric != self.default.name and not self._monitor.state.checks

    def verify_metric(self, available_names: Collection[str]) -> str | None:
        """Fall back on the default if the metric is not in `available_names`, and then return a notice."""
        name = self._monitor.metric
        if not self.is_unverified or name in available_names:
            return None
        self._monitor.set_metric(*self.default)
        return f"The stopper's checks cannot measure {name}, so it monitors {self.default.name} instead."

    def is_monitored(self, metric: SelectionMetric) -> bool:
        has_same_name = normalize_metric_name(self._format_name(metric.name)) == normalize_metric_name(
            self._monitor.metric
        )
        return has_same_name and metric.mode == self._monitor.mode


def _has_threshold(rule: Rule) -> bool:
    """Return whether `rule` holds a value of the metric, which would mean something else for another metric."""
    match rule:
        case Target(value=threshold) | Divergence(threshold=threshold) | Patience(baseline=threshold):
            return threshold is not None
    return False


def find_unused_path(stem: str, suffix: str, exists: Callable[[str], bool]) -> str:
    """Return the first of `{stem}{suffix}`, `{stem}-2{suffix}` and so on for which `exists` is false."""
    paths = chain([f"{stem}{suffix}"], (f"{stem}-{number}{suffix}" for number in count(2)))
    return next(path for path in paths if not exists(path))


def find_sibling_path(path: str, prefix: str, exists: Callable[[str], bool]) -> str:
    """Return an unused path beside `path`, with `prefix` before its name so that its extensions stay."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return find_unused_path(f"{path.removesuffix(name)}{prefix}", f"-{name}", exists)
