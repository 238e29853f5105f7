"""A review for the terminal, as Markdown for a pull request, and as JSON."""

import json
import math
from dataclasses import asdict

import numpy as np

from stopwell.comparison.verdicts import BETTER, WITHIN_NOISE, WORSE
from stopwell.core.text import escape_markdown, replace_control_characters
from stopwell.diff import messages
from stopwell.diff.review import UNCHANGED, Change, Review
from stopwell.records.formats import get_format_version
from stopwell.records.results import ExperimentResult

MARKS = {BETTER: "🟢", WORSE: "🔴", WITHIN_NOISE: "⚪"}
MAX_COMMENT_LENGTH = 60_000
"""GitHub refuses a comment of over 65,536."""
CHART_POINTS = 40


def _get_status(change: Change) -> str:
    return "stale" if change.stale and change.verdict == UNCHANGED else change.verdict


def format_terminal(review: Review) -> str:
    from tabulate import tabulate  # Its import is a tenth of the run time, and the other formats do without it.

    lines = [messages.format_overall_verdict(review), *messages.describe_submissions(review)]
    for change in messages.select_detailed_changes(review):
        metric, before, after, difference = messages.format_headline(change)
        lines += ["", f"{change.name}: {_get_status(change)}"]
        if difference:
            lines.append(f"  valid {metric} {before} → {after}: {difference}")
        rows = [list(map(replace_control_characters, row)) for row in messages.build_change_table(change)]
        if rows:
            table = tabulate(rows, ["", "before", "after"], disable_numparse=True)
            lines += ["", *(f"  {line}" for line in table.splitlines()), ""]
        lines += [f"  {remark}" for remark in messages.list_remarks(change, review)]
    footer = [f"{title}: {', '.join(names)}" for title, names in messages.group_other_changes(review)]
    if review.comparison_count:
        footer.append(messages.METHOD)
    if footer:
        lines += ["", *footer]
    return "\n".join(map(replace_control_characters, lines))


def _format_markdown_table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _get_validation_losses(result: ExperimentResult, axis: str) -> np.ndarray:
    """Return the first member's finite validation losses, as rows of a position on `axis` and a loss."""
    points = [
        (float(point[axis]), float(point["valid_loss"]))
        for point in result.curves
        if point.get("seed") == result.curves[0].get("seed") and point.get(axis) and point.get("valid_loss")
    ]
    return np.array([point for point in points if math.isfinite(point[1])])


def _format_mermaid_chart(change: Change) -> str:
    """Return both loss curves in Mermaid, which GitHub draws. Its lines share one grid, so the shorter just ends."""
    sides = [side for side in (change.before, change.after) if side]
    axis = "epoch" if all(side.curves and side.curves[0].get("epoch") for side in sides) else "step"
    curves = [_get_validation_losses(side, axis) for side in sides]
    if len(curves) < 2 or min(map(len, curves)) < 2:
        return ""
    ends = [curve[-1, 0] for curve in curves]
    # The first checks would flatten the part that matters.
    grid = np.linspace(max(min(ends) / 8, *(curve[0, 0] for curve in curves)), max(ends), CHART_POINTS)
    lines = [np.interp(grid[: max(2, np.searchsorted(grid, curve[-1, 0]) + 1)], *curve.T) for curve in curves]
    low = min(line.min() for line in lines)
    high = max(line.max() for line in lines) + 1e-3 * abs(low) + 1e-6
    # Labels must differ, so each is padded with a different number of zero-width spaces.
    epochs = ", ".join(
        f'"{f"{epoch:.3g}" if index % 5 == 0 else ""}{chr(0x200B) * index}"' for index, epoch in enumerate(grid)
    )
    return "\n".join(
        [
            "```mermaid",
            '%%{init: {"xyChart": {"width": 640, "height": 300, "xAxis": {"showTick": false}}, '
            '"themeVariables": {"xyChart": {"plotColorPalette": "#8c959f, #0969da"}}}}%%',
            "xychart-beta",
            '  title "Validation loss: grey before, blue after"',
            f'  x-axis "{axis}" [{epochs}]',
            f"  y-axis {low - (high - low) / 20:.8f} --> {high:.8f}",
            *(f"  line [{', '.join(f'{value:.6f}' for value in line)}]" for line in lines),
            "```",
        ]
    )


def _format_section(change: Change, review: Review) -> str:
    cells = [list(map(escape_markdown, line)) for line in messages.build_change_table(change)]
    parts = [
        f"#### {escape_markdown(change.name)}: {_get_status(change)}",
        "\n".join(f"- {escape_markdown(remark)}" for remark in messages.list_remarks(change, review)),
        _format_markdown_table(["", "Before", "After"], cells) if cells else "",
        _format_mermaid_chart(change) if change.verdict != UNCHANGED else "",
    ]
    return "\n\n".join(filter(None, parts))


def format_markdown(review: Review) -> str:
    changes = messages.select_detailed_changes(review)
    parts = [f"### {escape_markdown(messages.format_overall_verdict(review))}"]
    parts += [f"**{escape_markdown(line)}**" for line in messages.describe_submissions(review)]
    if changes:
        headers = ["Experiment", "Verdict", "Valid metric", "Before", "After", "Change (interval)"]
        parts.append(_format_markdown_table(headers, list(map(_build_summary_row, changes))))
    for title, names in messages.group_other_changes(review):
        parts.append(f"**{escape_markdown(title)}:** {escape_markdown(', '.join(names))}")
    footer = []
    if unchanged_names := messages.list_unchanged_names(review):
        name_list = escape_markdown(", ".join(unchanged_names))
        footer.append(f"<details><summary>{len(unchanged_names)} unchanged</summary>\n\n{name_list}\n\n</details>")
    if review.comparison_count:
        footer.append(f"<sub>{messages.METHOD}</sub>")
    for index, change in enumerate(changes):
        section = _format_section(change, review)
        if len("\n\n".join([*parts, section, *footer])) > MAX_COMMENT_LENGTH:
            parts.append(f"`stopwell diff` has the details of {len(changes) - index} more.")
            break
        parts.append(section)
    return "\n\n".join([*parts, *footer])


def _build_summary_row(change: Change) -> list[str]:
    status = f"{MARKS.get(change.verdict, '🟡')} {_get_status(change)}"
    return [escape_markdown(change.name), status, *map(escape_markdown, messages.format_headline(change))]


def _build_json_entry(change: Change, review: Review) -> dict[str, object]:
    comparison = change.comparison
    result = change.after or change.before
    estimate = comparison.estimate
    return {
        "study": change.study,
        "experiment": change.experiment,
        "verdict": change.verdict,
        "stale": change.stale,
        "checked": change.study in review.gated,
        "metric": comparison.metric or (result and result.metric),
        "submitted_for": change.submits,
        "paired_rows": comparison.alignment.shared_row_count
        if comparison.alignment and comparison.alignment.is_paired
        else 0,
        "paired_scores": comparison.scores,
        "params": {key: {"before": before, "after": after} for key, (before, after) in change.params.items()},
        "before": change.before and change.before.metrics.to_content(),
        "after": change.after and change.after.metrics.to_content(),
        "difference": estimate and estimate.value,
        "interval": estimate and estimate.interval,
        "p_value": estimate and estimate.p_value,
        "visible_change": estimate and estimate.detectable_change,
        "confidence": estimate and 1 - estimate.level,
        "findings": [asdict(finding) for finding in comparison.findings],
        "moves": change.flips and asdict(change.flips),
        "remarks": messages.list_remarks(change, review),
    }


def format_json_review(review: Review) -> str:
    content: dict[str, object] = {
        "format": get_format_version("diff"),
        "verdict": messages.format_overall_verdict(review),
        "base": review.commit,
        "passes": not review.failures,
    }
    content["submitted"] = [
        _build_json_entry(change, review) | {"earlier": change.before and change.before.name}
        for change in review.changes
        if change.submits
    ]
    content["experiments"] = [
        _build_json_entry(change, review)
        | ({"earlier": change.before.name} if change.before and change.is_renamed else {})
        for change in review.changes
        if not (change.is_renamed and change.submits)
    ]
    return json.dumps(content, indent=2, default=str)
