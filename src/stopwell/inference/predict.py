"""`stopwell predict`: a trained model's predictions for rows from the command line, files or directories."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError, prefix_errors
from stopwell.core.text import escape_csv_formula, replace_control_characters
from stopwell.data.forecasting.panel import Panel
from stopwell.data.inputs import InputBlock, iter_input_blocks
from stopwell.data.modalities import get_modality
from stopwell.data.parsing import ValueFormat
from stopwell.data.readers.tables import read_table
from stopwell.data.settings import ReadOptions
from stopwell.inference.model import Model
from stopwell.records.run import require_model_directory
from stopwell.records.study_paths import StudyPaths
from stopwell.tasks.interfaces.submission import format_numbers, get_probability_column_names

DRIFT_ROWS_PER_BLOCK = 2000
MAX_DRIFT_ROWS = 20_000
MAX_SOURCE_NAME_LENGTH = 200


def load_model(model_directory: str | Path, options: ReadOptions) -> Model:
    """Load the model in `model_directory`, to parse numbers and dates as `options` state."""
    model = Model(model_directory)
    value_format = options.model_dump(include=set(vars(ValueFormat())))
    model.override_value_format({key: value for key, value in value_format.items() if value not in (None, [])})
    return model


def add_history(model: Model, file: Path, options: ReadOptions) -> None:
    with prefix_errors(file):
        model.extend_history(read_table(file, options, model.schema.file_columns))


def warn_of_drift(model: Model, rows: pd.DataFrame, source: str | Path) -> None:
    for message in model.drift(rows):
        print(replace_control_characters(f"warning: {source}: {message}"), file=sys.stderr)


def extend_drift_sample(sample: list[pd.DataFrame], model: Model, block: InputBlock) -> list[pd.DataFrame]:
    """Return `sample` with evenly spaced rows of `block`, thinned so that its size stays bounded."""
    step = len(block.inputs) // DRIFT_ROWS_PER_BLOCK + 1
    sample = [*sample, model.parse_inputs(block.inputs[::step])]
    return [pd.concat(sample).iloc[::2]] if sum(map(len, sample)) > MAX_DRIFT_ROWS else sample


def _format_predictions(model: Model, scores: np.ndarray, with_probabilities: bool) -> list[Sequence[object]]:
    """Return the output columns for `scores`: the predicted targets, and then each class's probability."""
    target_columns = model.task.format_columns(model.decide(scores)).values()
    columns: list[Sequence[object]] = [list(map(escape_csv_formula, cells)) for cells in target_columns]
    if with_probabilities:
        columns += map(format_numbers, model.task.compute_probabilities(scores).values())
    return columns


def iter_prediction_lines(
    model_source: str,
    sources: list[str],
    with_probabilities: bool,
    options: ReadOptions,
    paths: StudyPaths,
    image_directory: Path | None = None,
    history_file: Path | None = None,
) -> Iterator[Sequence[object]]:
    """Yield a header, and then for each row of `sources` its id or number, its prediction and its probabilities.

    The header follows the first successful prediction, so invalid input yields nothing. Cells that a spreadsheet would
    evaluate as formulas are escaped.
    """
    model = load_model(require_model_directory(model_source, paths), options)
    if history_file:
        add_history(model, history_file, options)
    panel = Panel.from_schema(model.schema)
    header = [*(panel.key_columns if panel else [model.schema.id_column]), *model.schema.target_columns]
    if with_probabilities:
        if not model.classes:
            raise StopwellError(f"{model_source} predicts {model.task.description}, so it has no probabilities.")
        header += get_probability_column_names(model.task)

    row_count = 0
    for source in sources:
        source_name = source if len(source) < MAX_SOURCE_NAME_LENGTH else f"{source[:40]}..."
        drift_sample: list[pd.DataFrame] = []
        with prefix_errors(source_name):
            for block in iter_input_blocks(source, model.schema, options, image_directory):
                scores = model.predict_scores(block.inputs)
                if get_modality(model.schema).is_tabular:
                    drift_sample = extend_drift_sample(drift_sample, model, block)
                if not row_count:
                    yield list(map(escape_csv_formula, header))
                if panel:
                    key_columns = panel.format_keys(model.parse_inputs(block.inputs))
                else:
                    key_columns = [block.ids or list(map(str, range(row_count + 1, row_count + len(scores) + 1)))]
                escaped_columns = [map(escape_csv_formula, cells) for cells in key_columns]
                yield from zip(*escaped_columns, *_format_predictions(model, scores, with_probabilities), strict=True)
                row_count += len(scores)
        if drift_sample:
            warn_of_drift(model, pd.concat(drift_sample), source_name)
    if not row_count:
        raise StopwellError("there are no rows to predict.")
