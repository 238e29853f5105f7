"""Metric values and their changes as text."""

from stopwell.metrics.registry import get_metric


def format_metric(metric: str, value: float | None) -> str:
    if value is None:
        return "none"
    if get_metric(metric).is_percentage:
        return f"{value:.2%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def format_change(metric: str, value: float, sign: str = "+") -> str:
    """Return the difference `value` in `get_change_unit(metric)`. `sign` is the sign option of a format spec."""
    if get_metric(metric).is_percentage:
        return f"{100 * value:{sign}.2f}"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3g}"


def get_change_unit(metric: str) -> str:
    """Return the suffix for the result of `format_change`."""
    return " points" if get_metric(metric).is_percentage else ""
