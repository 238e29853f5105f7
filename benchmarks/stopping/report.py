"""python -m benchmarks.stopping.report

Turn results.jsonl into the tables of docs/measurements.md and the figure in the README.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from scipy import stats
from tabulate import tabulate

from benchmarks.stopping.tasks import TASKS

RESULTS_FILE = Path(__file__).with_name("results.jsonl")
DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
BASELINE = "patience-10"
POLICY_TITLES = {
    "patience-3": "Patience 3",
    "patience-10": "Patience 10",
    "reduce": "Patience 10, ReduceLROnPlateau",
    "refit": "Patience 10, then a refit",
    "cosine": "Best cosine in hindsight",
    "low-effort": "Stopwell, effort 0.15",
    "default": "Stopwell, default",
}
STOPWELL_POLICIES = ("low-effort", "default")
HELD_OUT_TASKS = [name for name, task in TASKS.items() if task.is_held_out]


def compute_ratio(runs: pd.DataFrame, tasks: list[str], policy: str, measure: str, baseline: str = BASELINE) -> float:
    """Return the geometric mean over `tasks` of the ratio of means, on the seeds that both policies ran."""
    ratios = []
    for task in tasks:
        values, baseline_values = runs.loc[(task, policy), measure].align(runs.loc[(task, baseline), measure], "inner")
        ratios.append(values.mean() / baseline_values.mean())
    return stats.gmean(ratios)


def _format_table(rows: list[list[str]], *headers: str) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def _format_error_ratio(runs: pd.DataFrame, policy: str) -> str:
    ratio = compute_ratio(runs, HELD_OUT_TASKS, policy, "error")
    standard_errors = [
        np.log(runs.loc[(task, policy), "error"] / runs.loc[(task, BASELINE), "error"]).sem() for task in HELD_OUT_TASKS
    ]
    relative_error = np.linalg.norm(standard_errors) / len(standard_errors)
    return f"{ratio:.3f} ± {ratio * relative_error:.3f}" if relative_error > 0 else f"{ratio:.3f}"


def format_policy_table(runs: pd.DataFrame) -> str:
    rows = []
    for policy, title in POLICY_TITLES.items():
        ratios = [f"{compute_ratio(runs, HELD_OUT_TASKS, policy, measure):.2f}" for measure in ("loss", "seconds")]
        rows.append([title, _format_error_ratio(runs, policy), *ratios])
    return _format_table(rows, "Policy", "Test error", "Test loss", "Time")


def format_task_table(runs: pd.DataFrame) -> str:
    rows = []
    for task in HELD_OUT_TASKS:
        baseline = runs.loc[(task, BASELINE)].mean(numeric_only=True)
        error = f"{baseline.error:.2%}" if baseline.error < 1 else f"RMSE {baseline.error:.0f}"
        row = [TASKS[task].title, f"{error} in {baseline.seconds:.3g} s"]
        for policy in ("default", "low-effort", "refit", "reduce", "cosine"):
            error_ratio, time_ratio = (compute_ratio(runs, [task], policy, measure) for measure in ("error", "seconds"))
            row.append(f"{error_ratio:.2f} in {time_ratio:.2f}")
        rows.append(row)
    return _format_table(rows, "Task", "Patience 10", "Default", "Effort 0.15", "Refit", "ReduceLROnPlateau", "Cosine")


def plot_error_against_time(runs: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    points = {
        policy: (
            compute_ratio(runs, HELD_OUT_TASKS, policy, "seconds"),
            compute_ratio(runs, HELD_OUT_TASKS, policy, "error"),
        )
        for policy in POLICY_TITLES
    }
    axes.axhline(1, color="0.85", linewidth=1, zorder=0)
    axes.axvline(1, color="0.85", linewidth=1, zorder=0)
    axes.plot(*zip(*(points[policy] for policy in STOPWELL_POLICIES), strict=True), color="C0")
    for policy, point in points.items():
        color = "C0" if policy in STOPWELL_POLICIES else "0.35"
        is_default = policy == "default"
        axes.plot(*point, "o", color=color, markersize=9 if is_default else 6)
        axes.annotate(
            POLICY_TITLES[policy],
            point,
            (0, -15 if is_default else 7),
            textcoords="offset points",
            color=color,
            weight="bold" if is_default else "normal",
            size=9,
            ha="center",
        )
    axes.set(
        xscale="log", xlabel="Training time, relative to patience 10", ylabel="Test error, relative to patience 10"
    )
    axes.set_xticks([0.25, 0.5, 1, 2], ["¼", "½", "1", "2"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(x=0.2, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    runs = pd.read_json(RESULTS_FILE, lines=True).set_index(["task", "policy", "seed"]).sort_index()
    page = DOCS_DIRECTORY / "measurements.md"
    text = page.read_text(encoding="utf-8")
    for name, table in {"policies": format_policy_table(runs), "tasks": format_task_table(runs)}.items():
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1\n{table}\n\n\2", text, flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")
    plot_error_against_time(runs).savefig(DOCS_DIRECTORY / "error-against-time.png", dpi=130)
    ratios = [compute_ratio(runs, HELD_OUT_TASKS, "default", measure, "refit") for measure in ("error", "seconds")]
    print("Against a refit:", *(f"{ratio:.3f}" for ratio in ratios))


if __name__ == "__main__":
    main()
