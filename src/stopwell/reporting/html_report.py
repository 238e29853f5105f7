"""report.html: one file, with no script and nothing to fetch. It gives the answer first, and then the evidence."""

import re
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from stopwell.core.errors import StopwellError
from stopwell.core.secrets import redact_params
from stopwell.core.text import format_count
from stopwell.metrics.formatting import format_metric
from stopwell.reporting import charts, curves, explanations, score_tables, summaries
from stopwell.reporting.confusion import draw_confusion
from stopwell.reporting.examples import build_mistake_table, build_sample_table
from stopwell.reporting.forecasts import ForecastView, build_forecast_view, describe_naive_gain
from stopwell.reporting.leaderboard import describe_model
from stopwell.reporting.markdown_report import CODE_SPAN_PATTERN
from stopwell.reporting.run_data import RunData
from stopwell.reporting.sections import Section
from stopwell.reporting.svg import Drawing
from stopwell.reporting.tables import BREAKPOINTS, MAX_WORD_LENGTH, Table
from stopwell.tasks.loss_only import LossOnlyTask
from stopwell.training.workers.timeouts import TimeLimitError, call_with_timeout

TITLE_SUFFIX = "Stopwell report"
INLINE_MARKUP = re.compile(rf"`(?P<code>{CODE_SPAN_PATTERN})`|(?<!\S)(?=\S*\w-\d)\S{{1,{MAX_WORD_LENGTH}}}(?!\S)")
"""Code, and short words such as 1e-05 and 2024-01-13, which a browser would break after a hyphen."""


@dataclass(frozen=True)
class RunView:
    name: str
    heading: str
    paragraphs: list[str]
    stops: list[str]
    missing: list[str]
    charts: list[Drawing]
    chart_notes: list[str]
    tables: list[Table]


@dataclass(frozen=True)
class SectionView:
    section: Section
    answer: list[str]
    warnings: list[str]
    target_table: Table | None
    forecast: ForecastView | None
    explanations: list[Table]
    mistakes: Table | None
    runs: list[RunView]
    splits: Table | None
    samples: Table | None


def _add_markup(text: str) -> Markup:
    """Return `text` escaped, with the matches of `INLINE_MARKUP` in their elements."""
    parts = []
    end = 0
    for match in INLINE_MARKUP.finditer(text):
        element = Markup("<code>{}</code>") if match["code"] else Markup('<span class="unwrapped">{}</span>')
        parts += [escape(text[end : match.start()]), element.format(match["code"] or match[0])]
        end = match.end()
    return Markup().join([*parts, escape(text[end:])])


def _draw_curves(run: RunData) -> tuple[list[Drawing], list[str]]:
    """Return the training curves of `run`, and notes on them."""
    history = run.history
    notes = []
    if run.result.script:
        specs = curves.plan_script_curves(history, run.result.metric)
        if omitted := [spec.name for spec in specs[curves.MAX_SCRIPT_CHARTS :]]:
            notes.append(f"{format_count(len(omitted), 'more logged value')} can be seen in `stopwell ui`.")
        return list(curves.draw_curves(history, specs[: curves.MAX_SCRIPT_CHARTS]).values()), notes
    drawings = list(curves.draw_experiment_curves(history, run.result.metric).values())
    if any("train_loss" in point for member in history.members for point in member.points[:1]):
        notes.append(
            "Train values are means over the steps since the previous check. The train loss is the objective that "
            "training minimises, under any dropout, augmentation or label smoothing, so it need not match the "
            "valid loss."
        )
    if drawings and run.rows and not run.rows.task.classes:
        notes.append("Losses are on the scaled target.")
    return drawings, notes


def _draw_predictions(run: RunData) -> tuple[list[Drawing], list[str]]:
    """Return the charts of the validation rows of `run`, and notes on them."""
    rows = run.rows
    if rows is None:
        if run.confusion is None:
            return [], []
        note = f"The confusion matrix is that {score_tables.describe_committed_confusion(run.result)}."
        if run.result.pairing and not (run.result.pairing.classes or run.confusion.is_multilabel):
            note += " Its classes are the deciles of the actual values."
        return [draw_confusion(run.confusion)], [note]
    drawings = charts.draw_prediction_charts(rows.task, rows.scores, rows.decisions, rows.labels)
    if not rows.has_probabilities:
        drawings.pop("calibration", None)
    notes = []
    if drawings and not rows.is_complete:
        notes.append(f"The charts of predictions are of the {len(rows.labels):,} {rows.description}.")
    target_count = 0 if rows.task.classes else len(rows.task.schema.targets)
    drawn_count = len(drawings) // max(1, len(rows.task.CHARTS))
    if drawn_count < target_count:
        notes.append(f"Only the first {drawn_count} of the {target_count:,} targets have charts.")
    return list(drawings.values()), notes


def _build_run_view(section: Section, run: RunData) -> RunView:
    leaderboard = section.leaderboard
    result = run.result
    heading = describe_model(result)
    score = leaderboard.get_score(result)
    if score is not None:
        heading += f" · valid {leaderboard.metric} {format_metric(leaderboard.metric, score)}"
    paragraphs = [
        f"{summaries.describe_score(leaderboard, result)} {summaries.describe_variation(run)}".strip(),
        # A lone member's stop says which of its weights ship.
        summaries.describe_shipped_model(run) if len(run.history.members) != 1 or run.history.has_refit else "",
    ]
    if result.script and result.script.params:
        params = redact_params(result.script.params, ())  # Release 0.2 committed some credentials.
        paragraphs.insert(0, f"Params: {', '.join(f'{key}={value}' for key, value in params.items())}")
    curve_charts, curve_notes = _draw_curves(run)
    prediction_charts, prediction_notes = _draw_predictions(run)
    builders = (score_tables.build_class_table, score_tables.build_target_table, score_tables.build_distribution_table)
    return RunView(
        run.name,
        heading,
        list(filter(None, paragraphs)),
        summaries.list_member_stops(run),
        run.missing,
        curve_charts + prediction_charts,
        curve_notes + prediction_notes,
        [table for build_table in builders if (table := build_table(run, section.dataset))],
    )


def _build_split_table(section: Section) -> Table | None:
    summary = section.summary
    if summary is None:
        return None
    test_name = "test, from the source" if summary["test_split"] == "the source's" else "test, held out here"
    splits = {"train": ["train"], "valid": ["valid"], test_name: ["test"]}
    if section.leaderboard.ranking.out_of_fold:
        splits = {"train and valid, in folds": ["train", "valid"], test_name: ["test"]}
    lines = [
        [name, *(f"{sum(summary[part][key] for part in parts):,}" for key in ("rows", "missing_values"))]
        for name, parts in splits.items()
    ]
    target = summary["target"]
    if section.dataset:
        target += f", which is {section.dataset.evaluator.task.description},"
    description = f"It predicts {target} from {summary['kind']} data in {summary['source']}."
    return Table("", description, ["Split", "Rows", "Missing values"], lines)


def _build_section_view(section: Section) -> SectionView:
    leaderboard = section.leaderboard
    chosen = section.chosen
    rows = chosen.rows
    valid = section.dataset.evaluator.valid if section.dataset else None
    warnings = list(section.warnings)
    tables: list[Table] = []
    by_importance: list[str] = []
    if rows and valid:
        try:
            if chosen.record and not valid.schema.forecast:  # A forecast goes by its history, which is no column.
                tables, by_importance = call_with_timeout(
                    section.explanation_deadline,
                    section.paths.custom_directory,
                    explanations.build_importance_tables,
                    chosen.name,
                    valid.modality.name,
                    section.paths,
                )
        except TimeLimitError:
            warnings.append(f"The time limit left no time to explain {chosen.name}. Run `stopwell report`.")
        except StopwellError as error:  # This machine may lack its framework.
            warnings.append(f"{chosen.name} could not be explained: {error}")
        tables.append(explanations.build_slice_table(rows.task, valid, rows.decisions, rows.description, by_importance))
    elif rows and not isinstance(rows.task, LossOnlyTask):
        has_groups = bool(chosen.result.pairing and chosen.result.pairing.blocks.by == "group")
        tables.append(explanations.build_script_slice_table(rows, has_groups))
    answer = [
        f"{summaries.describe_performance(leaderboard, chosen)} {describe_naive_gain(leaderboard)}".strip(),
        summaries.describe_shipped_model(chosen),
        f"{leaderboard.describe_choice()} {leaderboard.describe_lead()}" if leaderboard.comparisons else "",
    ]
    return SectionView(
        section,
        list(filter(None, answer)),
        warnings,
        score_tables.build_target_comparison(list(section.runs.values()), leaderboard.ranking.out_of_fold),
        build_forecast_view(section),
        tables,
        build_mistake_table(rows, valid, by_importance) if rows else None,
        [_build_run_view(section, run) for run in section.runs.values()],
        _build_split_table(section),
        build_sample_table(valid, by_importance) if valid else None,
    )


def _format_title(sections: list[Section]) -> str:
    datasets = [section.leaderboard.dataset for section in sections if section.leaderboard.dataset]
    script_count = sum(len(section.runs) for section in sections if not section.leaderboard.dataset)
    experiment_count = sum(len(section.runs) for section in sections) - script_count
    names = " and ".join(datasets) if len(datasets) < 3 else f"{len(datasets)} datasets"
    parts = [f"{format_count(experiment_count, 'experiment')} on {names}"] if datasets else []
    if script_count:
        parts.append(
            format_count(script_count, "tracked script")
            + ("" if datasets else f" in {sections[0].paths.directory.resolve().name}")
        )
    return ", and ".join(parts)


def render_html(sections: list[Section]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["mark_up"] = _add_markup
    return environment.get_template("html_report.html.jinja").render(
        title=_format_title(sections),
        title_suffix=TITLE_SUFFIX,
        views=list(map(_build_section_view, sections)),
        breakpoints=BREAKPOINTS,
    )
