"""Write a submission in the form of the sample, where there is one, and check it against that."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.core.files import read_arrays
from stopwell.core.text import escape_csv_formula, format_list
from stopwell.data.forecasting.panel import Panel
from stopwell.data.rows import Rows
from stopwell.evaluation.results import write_csv
from stopwell.records.sample_submission import SampleSubmission, SourceDetails
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths


def _create_default_sample(test: Rows) -> SampleSubmission:
    columns, answer, classes = test.task.get_default_submission_format()
    name = test.schema.id_column
    ids = range(1, len(test) + 1) if test.ids is None else test.ids
    return SampleSubmission([name, *columns], name, list(map(str, ids)), answer, classes)


def write_submission(name: str, dataset: str, predictions: Path, paths: StudyPaths) -> None:
    test = Rows.load(paths.get_split_file(dataset, "test"), inputs=False)
    arrays, _ = read_arrays(predictions)
    user_sample = SourceDetails.read(paths.get_source_details_file(dataset)).sample
    sample = user_sample or _create_default_sample(test)
    order = sample.find_row_order(test.ids, len(test))
    if not np.isfinite(arrays["test"]).all():
        raise StopwellError("the predictions are not all finite.")
    columns = test.task.format_submission(sample, arrays["test"][order], arrays["test_decided"][order])
    if unknown_labels := test.task.find_unknown_labels(sample, columns):
        raise StopwellError(
            f"the submission would hold {format_list(map(repr, sorted(unknown_labels)))}, which the training file "
            "does not have as labels. Check the settings `task` and `label_separator`."
        )
    if (panel := Panel.from_schema(test.schema)) and not user_sample and test.ids is None:
        keys = panel.format_keys(Rows.load(paths.get_split_file(dataset, "test")).inputs)
        columns = [*(list(map(escape_csv_formula, cells)) for cells in keys), *columns]
        sample = replace(sample, columns=[*panel.key_columns, test.schema.target])
    elif sample.id_column is not None:
        columns.insert(sample.columns.index(sample.id_column), sample.ids)
    if len(columns) != len(sample.columns):
        raise StopwellError(f"the sample has {len(sample.columns)} columns, but the predictions fill {len(columns)}.")
    header = ["" if column == "Unnamed: 0" else column for column in sample.columns]
    write_csv(paths.get_submission_file(name), header, zip(*columns, strict=True))
    remark = ", checked against the sample" if user_sample else ""
    print(f"{name}: {len(test):,} rows in {RELATIVE_PATHS.get_submission_file(name)}{remark}")
