"""A model's explanations as tables, for the report and for `stopwell explain`."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from stopwell.core import user_code
from stopwell.core.errors import StopwellError
from stopwell.core.text import format_count, format_number
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.inputs import iter_input_blocks
from stopwell.data.rows import Rows
from stopwell.data.settings import ReadOptions
from stopwell.evaluation.intervals import SIGNIFICANCE_LEVEL
from stopwell.explainability.context import ExplanationContext
from stopwell.explainability.local_attribution import LocalAttribution, explain_row
from stopwell.explainability.permutation_importance import (
    ColumnImportance,
    get_min_cell_budget,
    measure_column_importance,
)
from stopwell.explainability.slices import (
    MAX_COLUMNS,
    MIN_ROWS,
    ErrorSlice,
    SliceAnalysis,
    find_error_slices,
    partition_by_inputs,
    partition_by_labels,
    sample_rows,
)
from stopwell.explainability.token_ablation import measure_word_effects
from stopwell.metrics.formatting import format_change
from stopwell.records.results import SCRIPT_FILE
from stopwell.records.run import list_trained_names
from stopwell.records.study_paths import StudyPaths
from stopwell.reporting.run_data import ScoredRows
from stopwell.reporting.tables import Cell, Table
from stopwell.tasks import Task

CELL_BUDGET = 20_000_000
CHARACTER_BUDGET = 2_000_000
"""With `CELL_BUDGET`, the input that `stopwell explain` has the model read."""
REPORT_BUDGET_FRACTION = 0.02
"""So that the report adds little to a study's time."""
MAX_REPORT_COLUMNS = 120
MAX_REPORT_LINES = 10
MAX_ATTRIBUTIONS = 15
MAX_WORDS = 30
COLUMNS_TITLE = "The columns that matter"

type ImportanceTables = tuple[list[Table], list[str]]
"""Tables of what matters to a model, and the names of its columns by importance."""


def _format_effect(task: Task, value: float) -> str:
    return f"{100 * value:+.1f} points" if task.classes else format_change("", value)


def _build_column_table(context: ExplanationContext, importance: ColumnImportance, max_count: int | None) -> Table:
    increases = list(importance.increases.items())[:max_count]
    largest = max((increase.value for _, increase in increases), default=0)
    lines: list[list[str | Cell]] = [
        [
            Cell(name, style="name", bar=max(0, increase.value) / largest if largest > 0 else 0),
            format_change("", increase.value),
            " to ".join(format_change("", bound) for bound in increase.interval),
        ]
        for name, increase in increases
    ]
    description = (
        f"How much the {importance.metric} rises when a column is shuffled, on {importance.row_count:,} "
        f"{context.rows_description}. Correlated columns can stand in for each other, so each may seem to matter less."
    )
    if context.task.is_multi_output and not context.task.classes:
        description += " The loss counts each target in its own standard deviations."
    if omitted_count := len(importance.increases) - len(increases):
        description += f" {format_count(omitted_count, 'other column')} had a smaller rise."
    header = ["Column", f"Rise in {importance.metric}", "95% interval"]
    return Table(COLUMNS_TITLE, description, header, lines, "The rows are too few to tell.")


def _build_word_tables(context: ExplanationContext, character_budget: int, max_count: int) -> list[Table]:
    task = context.task
    tables = []
    for column, type_name in task.schema.columns.items():
        if COLUMN_TYPES[type_name].encoding != "words":
            continue
        ablation = measure_word_effects(context, column, character_budget)
        outcome = ("Label" if task.is_multi_output else "Class") if task.classes else "Target"
        quantity = f"the {outcome.lower()}'s probability" if task.classes else "the prediction"
        description = (
            f"What a word adds to {quantity}, as a mean over the texts that it was removed from. They were drawn from "
            f"those that contain it, among {ablation.sampled_count:,} {context.rows_description}. "
            "Words are ordered by effect and frequency together."
        )
        lines = [
            [
                word.word,
                word.outcome,
                _format_effect(task, word.effect),
                f"{word.measured_count:,}",
                f"{word.text_count:,}",
            ]
            for word in ablation.words[:max_count]
        ]
        header = ["Word", outcome, "Adds", "Texts measured", "Texts with it"]
        tables.append(Table(f"The words that matter in {column}", description, header, lines, "None was found."))
    return tables


def _format_slice(task: Task, error_slice: ErrorSlice, is_tested: bool) -> list[str | Cell]:
    if task.error_name.startswith("share"):
        mistake_count = round(error_slice.error * error_slice.row_count)
        errors = [f"{error_slice.error:.1%} ({mistake_count:,})", f"{error_slice.other_error:.1%}"]
    else:
        errors = [format_number(error_slice.error, 3), format_number(error_slice.other_error, 3)]
    cells: list[str | Cell] = [Cell(error_slice.name, style="name"), f"{error_slice.row_count:,}", *errors]
    if is_tested:
        p_value = error_slice.p_value
        cells += ["< 0.001" if p_value < 0.001 else f"{p_value:.3f}", "yes" if error_slice.is_significant else "no"]
    return cells


def _build_slice_table(task: Task, analysis: SliceAnalysis, rows: str, caveats: list[str], is_tested: bool) -> Table:
    """`rows` describes all the rows, with their count."""
    description = f"The slices of {rows} whose errors stand out most."
    if task.is_multi_output and not task.classes:
        description += " A scaled error is the mean over the targets, each in its own standard deviations."
    header = ["Slice", "Rows", task.error_name.capitalize(), "In the rest"]
    if is_tested and analysis.slices:
        header += ["Corrected p", "Significant"]
        description += (
            f" Fisher's exact test compares each slice's {'large errors' if analysis.has_error_sizes else 'mistakes'} "
            f"with the rest's, at {SIGNIFICANCE_LEVEL:.0%} after correcting for the "
            f"{format_count(analysis.tested_count, 'slice')} tested."
        )
        if analysis.independent_row_count < analysis.row_count:
            description += (
                f" It counts {analysis.independent_row_count:,} rows: one of each group or set of duplicates."
            )
    lines = [_format_slice(task, error_slice, is_tested) for error_slice in analysis.slices]
    empty_text = f"No slice has a higher error than the rest, with {MIN_ROWS} or more rows in both."
    return Table("Where it errs most", " ".join([description, *caveats]), header, lines, empty_text)


def _describe_sample(sample_count: int, row_count: int, description: str) -> str:
    rows = f"the {row_count:,} {description}"
    return rows if sample_count == row_count else f"a sample of {sample_count:,} of {rows}"


def build_slice_table(
    task: Task, rows: Rows, decisions: np.ndarray, description: str, by_importance: list[str]
) -> Table:
    """Return the slices of `rows`, by input and by label. `description` says which rows they are."""
    indices = sample_rows(len(rows))
    sample = rows.take(indices)
    partitions = partition_by_inputs(sample, by_importance)
    partitions += partition_by_labels(task, sample.labels, rows.schema.target, has_inputs=bool(partitions))
    analysis = find_error_slices(
        task.compute_row_errors(decisions[indices], sample.labels), partitions, sample.split_keys
    )
    caveats = []
    if len(rows.schema.columns) > MAX_COLUMNS:
        caveats.append(f"Only {MAX_COLUMNS} of the {len(rows.schema.columns):,} columns were sliced.")
    if rows.times is not None and analysis.slices:
        caveats.append("The test assumes independent rows, which neighbours in time may not be.")
    if rows.weights is not None:
        caveats.append("The rows' weights are not counted.")
    return _build_slice_table(task, analysis, _describe_sample(len(sample), len(rows), description), caveats, True)


def build_script_slice_table(scored: ScoredRows, has_groups: bool) -> Table:
    """Return the slices by label, since the inputs of a script's rows are unknown."""
    task = scored.task
    indices = sample_rows(len(scored.labels))
    labels = scored.labels[indices]
    partitions = partition_by_labels(task, labels, "the label", has_inputs=False)
    groups = scored.predictions.groups
    errors = task.compute_row_errors(scored.decisions[indices], labels)
    analysis = find_error_slices(errors, partitions, None if groups is None else groups[indices])
    is_tested = groups is not None or not has_groups
    caveats = [] if is_tested else ["They are not tested, since the run did not store which rows share a group."]
    rows = _describe_sample(len(indices), len(scored.labels), scored.description)
    return _build_slice_table(task, analysis, rows, caveats, is_tested)


def _summarize_word_importance(context: ExplanationContext) -> ImportanceTables:
    return _build_word_tables(context, int(REPORT_BUDGET_FRACTION * CHARACTER_BUDGET), MAX_REPORT_LINES), []


def _summarize_column_importance(context: ExplanationContext) -> ImportanceTables:
    column_count = len(context.rows.schema.columns)
    cell_budget = max(int(REPORT_BUDGET_FRACTION * CELL_BUDGET), get_min_cell_budget(column_count))
    importance = measure_column_importance(context, cell_budget) if column_count <= MAX_REPORT_COLUMNS else None
    if importance:
        return [_build_column_table(context, importance, MAX_REPORT_LINES)], list(importance.increases)
    return [Table(COLUMNS_TITLE, "They are too many for the report. Run `stopwell explain`.")], []


IMPORTANCE_BUILDERS: dict[str, Callable[[ExplanationContext], ImportanceTables]] = {
    "table": _summarize_column_importance,
    "text": _summarize_word_importance,
}
"""By modality name. An image has neither columns nor words."""


def build_importance_tables(name: str, modality_name: str, paths: StudyPaths) -> ImportanceTables:
    """Return the report's tables of the columns or words that matter to the model `name`."""
    if modality_name not in IMPORTANCE_BUILDERS:
        return [], []
    return IMPORTANCE_BUILDERS[modality_name](ExplanationContext.load(name, paths))


def _find_row(context: ExplanationContext, query: str) -> pd.DataFrame:
    """Return the row whose id is `query` in any split, or else the one that `query` spells out or names as a file."""
    for split in ("valid", "train", "test"):
        rows = Rows.load(context.paths.get_split_file(context.model.record.settings["dataset"], split))
        if rows.ids is None:
            continue
        matches = np.flatnonzero(rows.ids.astype(str) == query)
        if len(matches):
            return rows.take(matches[:1]).inputs
    schema = context.rows.schema
    if context.rows.modality.is_tabular and query.isalnum() and len(schema.columns) > 1:
        raise StopwellError(f"no row has the {schema.id_column} {query}.")
    block = next(iter_input_blocks(query, context.model.schema, ReadOptions()), None)
    if block is None or len(block.inputs) != 1:
        raise StopwellError(f"--row: {query} must hold one row.")
    return context.model.parse_inputs(block.inputs)


def _describe_prediction(task: Task, attribution: LocalAttribution) -> str:
    if not task.classes:
        if not task.is_multi_output:
            return task.describe_label(attribution.decision)
        listed = ", ".join(f"{name} {format_number(value)}" for name, value in attribution.values.items())
        omitted_count = len(task.schema.targets) - len(attribution.values)
        return f"{listed}, and {format_count(omitted_count, 'other target')}" if omitted_count else listed
    if not task.is_multi_output:
        probability = next(iter(attribution.values.values()))
        return f"{task.describe_label(attribution.decision)}, with a probability of {probability:.1%}"
    listed = ", ".join(f"{name} ({value:.1%})" for name, value in attribution.values.items())
    if not attribution.decision.any():
        return f"no label. The likeliest is {listed}"
    omitted_count = int(attribution.decision.sum()) - len(attribution.values)
    return f"{listed}, and {format_count(omitted_count, 'other label')}" if omitted_count else listed


def _build_attribution_table(context: ExplanationContext, row: pd.DataFrame) -> Table:
    task = context.task
    attribution = explain_row(context, row)
    quantity = "probability" if task.classes else "prediction"
    sentences = []
    if attribution.donor_count:
        sentences.append(
            f"What each cell adds to the {quantity}, against the mean with the cells of "
            f"{attribution.donor_count:,} other rows in its place."
        )
    if any(COLUMN_TYPES[type_name].encoding == "words" for type_name in task.schema.columns.values()):
        sentences.append(f"What each word adds to the {quantity}, against its removal.")
    if len(attribution.effects) > MAX_ATTRIBUTIONS:
        sentences.append(f"These are the {MAX_ATTRIBUTIONS} largest of {len(attribution.effects):,}.")
    if attribution.skipped_word_count:
        sentences.append(f"The last {format_count(attribution.skipped_word_count, 'distinct word')} were not tried.")
    header = ["Reason", *(f"Adds to {name}" if task.is_multi_output else "Adds" for name in attribution.values)]
    lines = [
        [reason, *(_format_effect(task, effect) for effect in effects)]
        for reason, effects in attribution.effects[:MAX_ATTRIBUTIONS]
    ]
    title = f"{context.name} answers {_describe_prediction(task, attribution)}."
    return Table(title, " ".join(sentences), header, lines, "The row has no words.")


def explain_model(name: str, row: str | None, paths: StudyPaths) -> str:
    """Return what `stopwell explain` prints for the model `name`: the reasons for `row`, or else its tables."""
    trained_names = list_trained_names(paths)
    if name not in trained_names:
        if (paths.get_results_directory(name) / SCRIPT_FILE).exists():
            raise StopwellError(
                f"{name} is a tracked script, whose model Stopwell cannot run. "
                "`stopwell report` shows its mistakes and slices."
            )
        choices = ", ".join(trained_names) or "none, until `dvc repro`"
        raise StopwellError(f"{name} is not trained in this study. Choose from: {choices}.")
    user_code.make_importable(paths.custom_directory)
    context = ExplanationContext.load(name, paths)
    if row is not None:
        if context.rows.modality.is_visual:
            raise StopwellError("--row attributes a prediction to cells or words, and an image has neither.")
        return _build_attribution_table(context, _find_row(context, row)).format_text()
    cell_budget = max(CELL_BUDGET, get_min_cell_budget(len(context.rows.schema.columns)))
    importance = measure_column_importance(context, cell_budget)
    tables = [_build_column_table(context, importance, None)] if importance else []
    tables += _build_word_tables(context, CHARACTER_BUDGET, MAX_WORDS)
    by_importance = list(importance.increases) if importance else []
    # The slices are of the stored predictions, which even under a refit are from weights that held the rows out.
    description = "test rows" if context.is_test else "validation rows"
    tables.append(build_slice_table(context.task, context.rows, context.stored_decisions, description, by_importance))
    return "\n\n".join([f"{name}, on {len(context.rows):,} {description}", *(table.format_text() for table in tables)])
