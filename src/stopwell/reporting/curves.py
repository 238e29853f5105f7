"""The training curves of a run, for report.html and for MLflow. Every line and mark has an entry in a legend."""

from dataclasses import dataclass

import numpy as np

from stopwell.core.text import format_number
from stopwell.metrics.registry import get_known_direction, get_metric
from stopwell.records.run import Record
from stopwell.reporting.history import (
    PENALTY,
    PLATEAU,
    REGULARISATION_STEP,
    MemberHistory,
    TrainingHistory,
    describe_weights,
    get_rollback_span,
    has_unscored_weights,
    read_record_history,
)
from stopwell.reporting.svg import (
    BLUE,
    DASHES,
    GREEN,
    INK,
    MUTED,
    PALETTE,
    RED,
    YELLOW,
    Attribute,
    Drawing,
    Plot,
)
from stopwell.reporting.timeline import draw_timeline
from stopwell.stopping.auto import COOLDOWN_FRACTION
from stopwell.stopping.monitor import Outcome

LEARNING_RATE = "learning_rate"
MAX_TOOLTIPS = 60
MAX_SCRIPT_CHARTS = 18
TITLES = {PENALTY: "L2 penalty"}


@dataclass(frozen=True)
class CurveSpec:
    """What one chart shows."""

    name: str
    """A metric without its split, or any other logged value."""
    keys: tuple[str, ...]
    """The series that it draws. Marks go on the last."""
    axis: str = "epoch"


def _strip_split(key: str) -> str:
    return key.removeprefix("valid_").removeprefix("train_")


def _format_key(key: str) -> str:
    return key.replace("_", " ")


def _format_title(name: str) -> str:
    if name in TITLES:
        return TITLES[name]
    if get_metric(name).is_acronym:
        return name.upper()
    return name[:1].upper() + _format_key(name[1:])


def _group_members(members: list[MemberHistory]) -> list[str]:
    """Return the legend entry of each member. Beyond the palette, a seed's folds share one, and then all do."""
    for labels in ([member.label for member in members], [member.label.partition(" fold")[0] for member in members]):
        if len(set(labels)) <= len(PALETTE):
            return labels
    return [f"each of {len(members)} members"] * len(members)


def _get_unchecked_rates(series: np.ndarray, outcome: Outcome) -> np.ndarray | None:
    """Return the two ends of the rate in a cooldown on train + validation, during which nothing is logged."""
    cooldown = outcome.cooldown
    if cooldown is None or not cooldown.trained_on_valid or not series.size:
        return None
    progress = (cooldown.end_epoch / cooldown.start_epoch - 1) / COOLDOWN_FRACTION
    remaining = 0 if outcome.stop_reason == PLATEAU else max(0, 1 - progress)
    return np.array([[cooldown.start_epoch, cooldown.end_epoch], [series[1, -1], series[1, -1] * remaining]])


class CurveChart:
    def __init__(self, history: TrainingHistory, spec: CurveSpec) -> None:
        self.history = history
        self.spec = spec
        self.series = {key: [member.get_series(spec.axis, key) for member in history.members] for key in spec.keys}
        self.series = {key: arrays for key, arrays in self.series.items() if any(array.size for array in arrays)}
        self.outcomes = [member.outcome if spec.axis == "epoch" else None for member in history.members]
        self.is_single = len(history.members) == 1
        self.is_setting = spec.name in (LEARNING_RATE, PENALTY)
        self.groups = _group_members(history.members)
        self.colors = dict(zip(dict.fromkeys(self.groups), PALETTE, strict=False))

    @property
    def main_key(self) -> str:
        return list(self.series)[-1]

    def draw_plot(self) -> Plot | None:
        if not self.series:
            return None
        plot, is_clipped = self._create_plot()
        outcome = self.outcomes[0] if self.is_single else None
        if outcome:
            self._draw_bands(plot, outcome)
        self._draw_lines(plot)
        if outcome:
            self._draw_single_marks(plot, outcome)
        elif any(self.outcomes):
            self._draw_member_marks(plot)
        if is_clipped:
            plot.add_caption("The first values are off the scale.")
        positions = np.unique(np.concatenate([array[0] for arrays in self.series.values() for array in arrays]))
        positions = positions[np.unique(np.linspace(0, len(positions) - 1, MAX_TOOLTIPS).round().astype(int))]
        plot.add_tooltips(positions.tolist(), map(self._format_tooltip, positions))
        return plot

    def _create_plot(self) -> tuple[Plot, bool]:
        """Return the empty plot, and whether its scale leaves out the first values, which would flatten the rest."""
        arrays = [array for arrays in self.series.values() for array in arrays if array.size]
        values = [array[1, 0 if self.is_setting else array.shape[1] // 8 :] for array in arrays]
        for array, outcome in zip(self.series[self.main_key], self.outcomes, strict=True):
            if outcome and array.size:
                rollback = get_rollback_span(outcome) or ()
                marked = [outcome.best_epoch, outcome.optimum_epoch or outcome.best_epoch, *rollback]
                values.append(np.interp(marked, *array))
        low = 0.0 if self.is_setting else float(min(map(np.min, values)))
        high = float(max(map(np.max, values)))
        margin = (high - low) / 10
        y_span = (low if self.is_setting else low - margin, high + margin)
        ends = [array[0].max() for array in arrays] + [outcome.stopped_epoch for outcome in self.outcomes if outcome]
        x_title = self.history.unit.name if self.spec.axis == "epoch" else self.spec.axis
        has_whole_positions = not any((array[0] % 1).any() for array in arrays)
        plot = Plot(_format_title(self.spec.name), x_title, (0, max(ends) or 1), y_span, min_x_step=has_whole_positions)
        return plot, any(array[1].min() < plot.y_span[0] or array[1].max() > plot.y_span[1] for array in arrays)

    def _draw_bands(self, plot: Plot, outcome: Outcome) -> None:
        if rollback := get_rollback_span(outcome):
            plot.draw_band(rollback, MUTED)
        if outcome.cooldown:
            plot.draw_band((outcome.cooldown.start_epoch, outcome.cooldown.end_epoch), YELLOW)

    def _draw_lines(self, plot: Plot) -> None:
        has_unchecked_rates = False
        for index, (key, arrays) in enumerate(self.series.items()):
            is_main = key == self.main_key
            single_color = BLUE if is_main else PALETTE[1 + index]
            style: dict[str, Attribute] = {} if self.is_single else {"stroke_width": 1.4 if is_main else 0.9}
            if not (self.is_single or is_main):
                style["stroke_dasharray"] = DASHES
            for array, outcome, group in zip(arrays, self.outcomes, self.groups, strict=True):
                color = single_color if self.is_single else self.colors[group]
                self._draw_series(plot, array, outcome, color, style)
                rates = _get_unchecked_rates(array, outcome) if key == LEARNING_RATE and outcome else None
                if rates is not None:
                    plot.draw_line(rates[0], rates[1], color, stroke_dasharray=DASHES)
                    has_unchecked_rates = True
            name = _format_key(key).removeprefix("train ") if self.is_setting else _format_key(key)
            if self.is_single:
                plot.add_legend("line", single_color, name)
            else:
                plot.add_legend("line" if is_main else "dashes", MUTED, name)
        if has_unchecked_rates:
            plot.add_legend("dashes", BLUE if self.is_single else MUTED, "its linear decay, which no check logs")
        if not self.is_single:
            plot.end_legend_line()
            for group, color in self.colors.items():
                plot.add_legend("line", color, group)
        plot.end_legend_line()

    def _draw_series(
        self, plot: Plot, array: np.ndarray, outcome: Outcome | None, color: str, style: dict[str, Attribute]
    ) -> None:
        """After a rollback the line starts again from the value that training went back to."""
        if not array.size:
            return
        rollback = get_rollback_span(outcome) if outcome and not self.is_setting else None
        if rollback is None:
            plot.draw_line(array[0], array[1], color, **style)
            return
        restored_epoch, restart_epoch = rollback
        restored_value = np.interp(restored_epoch, *array)
        retained = array[:, array[0] <= restored_epoch]
        discarded = array[:, (array[0] >= restored_epoch) & (array[0] <= restart_epoch)]
        cooled = np.column_stack([[restart_epoch, restored_value], array[:, array[0] > restart_epoch]])
        for part, opacity in ((retained, 1), (discarded, 0.6 if self.is_single else 0.3), (cooled, 1)):
            if part.shape[1] > 1:
                plot.draw_line(part[0], part[1], color, opacity=opacity, **style)

    def _draw_checks(self, plot: Plot, array: np.ndarray, outcome: Outcome, color: str) -> bool:
        """Mark the check that was chosen, and return whether an optimum that differs from it was marked too."""
        if self.is_setting or not array.size:
            return False
        has_optimum = outcome.selection == "within_noise" and self.main_key == self.history.monitor
        if has_optimum and outcome.optimum_epoch is not None:
            plot.draw_marker("ring", outcome.optimum_epoch, np.interp(outcome.optimum_epoch, *array), color)
        plot.draw_marker("dot", outcome.best_epoch, np.interp(outcome.best_epoch, *array), color)
        return has_optimum

    def _describe_optimum(self) -> str:
        monitor = self.history.monitor or ""
        superlative = {"min": "lowest", "max": "highest", None: "best"}[get_known_direction(monitor)]
        return f"{superlative} {_format_key(monitor)}"

    def _describe_role(self, outcomes: list[Outcome]) -> str:
        """Return what the chosen check is to the model that ships."""
        if self.history.has_refit:
            return "scored, and the refit's length"
        return "scored" if any(map(has_unscored_weights, outcomes)) else "scored, and ships"

    def _draw_single_marks(self, plot: Plot, outcome: Outcome) -> None:
        unit = self.history.unit
        array = self.series[self.main_key][0]
        if rollback := get_rollback_span(outcome):
            restored, restart = map(unit.format_position, rollback)
            plot.add_legend("band", MUTED, f"discarded: {restored} to {rollback[1]:g}")
            if not self.is_setting:
                start, end = map(plot.scale_x, rollback)
                plot.add_arrow(start, end, plot.scale_y(np.interp(rollback[0], *array)), INK)
                plot.add_legend("arrow", INK, f"at {restart}, training went back to {restored}")
        if cooldown := outcome.cooldown:
            text = f"cooldown from {unit.format_position(cooldown.start_epoch)}"
            text += ", on train + validation" if cooldown.trained_on_valid else ""
            plot.add_legend("band", YELLOW, text if cooldown.is_kept else f"{text}, discarded")
        plot.draw_line([outcome.stopped_epoch] * 2, plot.y_span, RED, stroke_dasharray=DASHES, stroke_width=1.2)
        plot.add_legend("rule", RED, f"stop: {unit.format_position(outcome.stopped_epoch)} ({outcome.stop_reason})")
        if self.is_setting:
            return
        has_optimum = self._draw_checks(plot, array, outcome, GREEN)
        if has_optimum and outcome.optimum_epoch is not None:
            plot.add_legend("ring", GREEN, f"{self._describe_optimum()}: {unit.format_position(outcome.optimum_epoch)}")
        text = f"{self._describe_role([outcome])}: {unit.format_position(outcome.best_epoch)}"
        if outcome.selection == "best":
            text += f", the {self._describe_optimum()}"
        elif outcome.selection == "within_noise":
            text += f", a later check within noise of the {self._describe_optimum()}"
        plot.add_legend("dot", GREEN, text)
        if has_unscored_weights(outcome):
            plot.draw_marker("diamond", outcome.stopped_epoch, plot.y_span[0], GREEN)
            plot.add_legend("diamond", GREEN, f"ships: {describe_weights(outcome)} after the cooldown")

    def _draw_member_marks(self, plot: Plot) -> None:
        if self.is_setting:
            return
        outcomes = [outcome for outcome in self.outcomes if outcome]
        optimum_count = sum(
            self._draw_checks(plot, array, outcome, self.colors[group])
            for array, outcome, group in zip(self.series[self.main_key], self.outcomes, self.groups, strict=True)
            if outcome
        )
        if any(map(get_rollback_span, outcomes)):
            plot.add_legend("faint line", MUTED, "discarded: training went back, and the line restarts from there")
        if optimum_count:
            plot.add_legend("ring", MUTED, f"{self._describe_optimum()}, where a later check was chosen")
        text = self._describe_role(outcomes)
        if all(outcome.selection for outcome in outcomes):
            text += f": the {self._describe_optimum()}"
        if any(outcome.selection == "within_noise" for outcome in outcomes):
            text += ", or a later check within noise of it"
        plot.add_legend("dot", MUTED, text)

    def _format_tooltip(self, position: float) -> list[str]:
        """Return each line's logged value nearest to `position`; of several members, that of the main series."""
        if self.is_single:
            labeled_series = [(_format_key(key), arrays[0]) for key, arrays in self.series.items()]
        else:
            labels = [member.label for member in self.history.members]
            labeled_series = list(zip(labels, self.series[self.main_key], strict=True))
        lines = []
        for name, array in labeled_series:
            if array.size and array[0].min() <= position <= array[0].max():
                nearest, value = array[:, np.abs(array[0] - position).argmin()]
                lines.append(f"{name} {format_number(value)}" + ("" if nearest == position else f" at {nearest:g}"))
        if len(lines) > len(PALETTE):
            lines[len(PALETTE) - 1 :] = [f"and {len(lines) - len(PALETTE) + 1} more"]
        heading = self.history.unit.format_position(position) if self.spec.axis == "epoch" else f"step {position:,.0f}"
        return [heading if self.is_single else f"{_format_key(self.main_key)} at {heading}", *lines]


def draw_curves(history: TrainingHistory, specs: list[CurveSpec]) -> dict[str, Drawing]:
    charts: dict[str, Drawing | None] = {spec.name: CurveChart(history, spec).draw_plot() for spec in specs}
    if len(history.members) > 1 and history.outcomes:
        charts = {"timeline": draw_timeline(history)} | charts
    return {name: chart for name, chart in charts.items() if chart}


def draw_experiment_curves(history: TrainingHistory, metric: str) -> dict[str, Drawing]:
    """Draw the metric that stopping followed, the loss, `metric`, and the learning rate or the penalty."""
    names = dict.fromkeys([_strip_split(history.monitor or "loss"), "loss", "accuracy" if metric == "loss" else metric])
    specs = [CurveSpec(name, (f"train_{name}", f"valid_{name}")) for name in names]
    setting = PENALTY if history.unit is REGULARISATION_STEP else LEARNING_RATE
    return draw_curves(history, [*specs, CurveSpec(setting, (setting,))])


def draw_record_curves(record: Record, metric: str) -> dict[str, Drawing]:
    return draw_experiment_curves(read_record_history(record), metric)


def plan_script_curves(history: TrainingHistory, metric: str) -> list[CurveSpec]:
    """Return a chart by epoch for the main values that a stopper checked, and one by step for all the script logged."""
    points = [point for member in history.members for point in member.points]
    keys = dict.fromkeys(key for point in points for key in point if key not in ("step", "epoch"))
    logged_by_step = {key for point in points if "epoch" not in point or not history.outcomes for key in point}
    main_names = dict.fromkeys([_strip_split(history.monitor or "loss"), "loss", metric, LEARNING_RATE])
    keys_by_epoch: dict[str, list[str]] = {name: [] for name in main_names}
    keys_by_step: dict[str, list[str]] = {}
    for key in sorted(keys, key=lambda key: key.startswith("valid_")):
        if key in logged_by_step:
            keys_by_step.setdefault(_strip_split(key), []).append(key)
        elif _strip_split(key) in keys_by_epoch:
            keys_by_epoch[_strip_split(key)].append(key)
    specs = [CurveSpec(name, tuple(keys)) for name, keys in keys_by_epoch.items() if keys]
    for name, step_keys in keys_by_step.items():
        specs.append(CurveSpec(f"{name} by step" if keys_by_epoch.get(name) else name, tuple(step_keys), "step"))
    return specs
