"""`stopwell.Study`: a study's leaderboard, models and report, for Python."""

import html
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from stopwell.api import pipeline, result_frames
from stopwell.api.arguments import (
    Labels,
    PathLike,
    Table,
    attach_labels,
    convert_to_data_frame,
    create_table_directory,
    find_image_directory,
    nest_read_settings,
)
from stopwell.api.estimators import Estimator, add_experiments, describe_estimators
from stopwell.comparison.score import estimate_metrics, predict_new_rows
from stopwell.core import user_code
from stopwell.core.errors import StopwellError, format_unknown_choice, prefix_errors
from stopwell.core.names import match_names
from stopwell.core.text import format_list
from stopwell.data.data_frames import flatten_data_frame, write_data_frame
from stopwell.data.inputs import iter_input_blocks
from stopwell.data.modalities import get_modality
from stopwell.data.settings import ReadOptions
from stopwell.explainability.context import ExplanationContext
from stopwell.inference.model import Model
from stopwell.inference.predict import add_history, extend_drift_sample, load_model
from stopwell.records.run import hash_record, require_model_directory
from stopwell.records.study_paths import StudyPaths
from stopwell.reporting.leaderboard import build_leaderboards
from stopwell.reporting.report_writer import find_stale_results
from stopwell.scaffold.init import translate_setting_errors
from stopwell.study.discovery import is_study
from stopwell.study.revisions import Revision

type NewRows = Table | pd.Series | np.ndarray | Sequence[object]

REPORT_HEIGHT_PIXELS = 800
PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


def _warn(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(PACKAGE_PREFIX,), stacklevel=2)


def _parse_read_options(keywords: Mapping[str, object]) -> ReadOptions:
    for key in keywords:
        if key not in ReadOptions.model_fields:
            raise StopwellError(format_unknown_choice("keyword", key, ReadOptions.model_fields))
    with translate_setting_errors({key: key for key in ReadOptions.model_fields}):
        return ReadOptions.model_validate(nest_read_settings(keywords).get("read"))


@contextmanager
def _open_rows(rows: object, model: Model, images: PathLike | None) -> Iterator[tuple[Path, Path | None]]:
    """Yield the path of `rows`, a DataFrame or a path, and the directory of the images that they name."""
    image_directory = None if images is None else Path(images)
    frame = convert_to_data_frame(rows)
    if frame is None:
        if not isinstance(rows, str | os.PathLike):
            raise StopwellError(f"`rows` must be a DataFrame or a path, got {type(rows).__name__}.")
        yield Path(rows).expanduser(), image_directory
        return
    schema = model.schema
    with create_table_directory() as directory:
        with prefix_errors("rows"):
            frame = flatten_data_frame(frame)
            # Other columns may hold anything. If none is known, the reader's error lists them all.
            known_columns = match_names([*schema.file_columns, *schema.columns], frame.columns).values()
            frame = frame[list(dict.fromkeys(known_columns)) or frame.columns]
            if image_directory is None and "photo" in schema.columns.values():
                image_directory = find_image_directory(frame)
            write_data_frame(frame, directory / "rows.parquet")
        yield directory / "rows.parquet", image_directory


class Study:
    """The study in `directory`, whether `fit` or `stopwell init` wrote it. It reads the study's files on each call.

    A method that takes `model` uses that experiment or blend, and by default the submitted one. A method that takes
    `images` or `read_options` reads its `rows` as the options of `stopwell predict` with the same names do.
    """

    def __init__(self, directory: PathLike = ".") -> None:
        self.directory = Path(directory).expanduser().resolve()
        if not is_study(self.directory):
            raise StopwellError(f"there is no study in {self.directory}. stopwell.fit() or `stopwell init` writes one.")
        self._paths = StudyPaths(self.directory)
        self._models: dict[str, tuple[tuple[str, ReadOptions], Model]] = {}

    def __repr__(self) -> str:
        return f"Study({str(self.directory)!r})"

    def _repr_html_(self) -> str | None:
        """Show report.html in a notebook. The frame keeps its styles apart from the notebook's."""
        if not self._paths.html_report_file.exists():
            return None
        report = self._paths.html_report_file.read_text(encoding="utf-8")
        # Otherwise a link to a section would resolve against the notebook's address.
        report = report.replace("<head>", '<head><base href="about:srcdoc">', 1)
        style = f"width: 100%; height: {REPORT_HEIGHT_PIXELS}px; border: 0"
        return f'<div><iframe title="Report" sandbox style="{style}" srcdoc="{html.escape(report)}"></iframe></div>'

    def run(self, *, verbose: bool = True) -> None:
        """Run `dvc repro`, which trains what an interrupt or an edit of params.yaml has left to do."""
        self.add_estimators({}, verbose=verbose)

    def add_estimators(
        self, estimators: Mapping[str, Estimator], *, dataset: str | None = None, verbose: bool = True
    ) -> None:
        """Add an experiment for each of the unfitted `estimators`, by name, and run the study.

        `dataset` is needed only if the study has several.
        """
        start_time = time.time()
        experiments = describe_estimators(estimators)
        with pipeline.lock_study(self._paths), add_experiments(experiments, dataset, self._paths):
            pipeline.run_pipeline(self._paths, start_time, verbose)

    def leaderboard(self, dataset: str | None = None) -> pd.DataFrame:
        """Return a row for each experiment and blend, the best on validation first.

        `verdict`, and `difference` with its interval from `low` to `high`, compare each with the submitted model on
        the same rows. `dataset` is needed only if the study has several.
        """
        revision = Revision.from_directory(self.directory)
        boards = {board.dataset: board for board in build_leaderboards(revision) if board.dataset}
        if not boards:
            raise StopwellError(f"the study in {self.directory} has no results. Call run(), or run `dvc repro` there.")
        if dataset is None and len(boards) > 1:
            raise StopwellError(f"the study has several datasets, so name one as `dataset`: {', '.join(boards)}.")
        if dataset is not None and dataset not in boards:
            raise StopwellError(format_unknown_choice("dataset", dataset, boards))
        board = boards[dataset or next(iter(boards))]
        names = [name for name, settings in revision.experiments.items() if settings.get("dataset") == board.dataset]
        stale_reasons = find_stale_results(revision, self._paths)
        if stale_names := [name for name in names if name in stale_reasons]:
            _warn(
                f"The results of {format_list(stale_names)} are stale. For {stale_names[0]}, "
                f"{stale_reasons[stale_names[0]]}. Call run()."
            )
        skipped_names = [name for name in names if name in revision.skipped_names]
        return result_frames.build_leaderboard_frame(replace(board, is_submitted=True), skipped_names)

    @property
    def model(self) -> Model:
        """The submitted model."""
        model = self._load_model(None, ReadOptions())
        model.load_weights()  # Otherwise it would read them on first use, perhaps after the study has been retrained.
        return model

    def _resolve_name(self, name: str | None) -> str:
        revision = Revision.from_directory(self.directory)
        if name is None:
            return revision.get_submitted_name()
        if name not in revision.experiments:
            raise StopwellError(format_unknown_choice("model", name, revision.experiments))
        return name

    def _load_model(self, requested_name: str | None, read_options: ReadOptions) -> Model:
        """Return the model, which is loaded again only if it has been retrained or `read_options` differ."""
        name = self._resolve_name(requested_name)
        model_directory = require_model_directory(str(self._paths.find_model_directory(name)), self._paths)
        cache_key = (hash_record(model_directory), read_options)
        if name not in self._models or self._models[name][0] != cache_key:
            self._models[name] = cache_key, load_model(model_directory, read_options)
        return self._models[name][1]

    def _predict_scores(
        self, rows: NewRows, model: Model, images: PathLike | None, read_options: ReadOptions
    ) -> tuple[np.ndarray, pd.Index]:
        """Return the scores of `rows`, and the caller's index for them: the frame's own, or else a file's ids."""
        if isinstance(rows, pd.Series) and model.schema.modality_name == "table":
            raise StopwellError("`rows` is a Series, which could be a row or a column. Pass a DataFrame.")
        if isinstance(rows, pd.Series | np.ndarray | list | tuple):
            scores = model.predict_scores(rows)
            return scores, rows.index if isinstance(rows, pd.Series) else pd.RangeIndex(len(scores))
        score_blocks = []
        ids: list[str] = []
        drift_sample: list[pd.DataFrame] = []
        with _open_rows(rows, model, images) as (path, image_directory), prefix_errors(path):
            for block in iter_input_blocks(path, model.schema, read_options, image_directory):
                score_blocks.append(model.predict_scores(block.inputs))
                ids += block.ids or []
                if get_modality(model.schema).is_tabular:
                    drift_sample = extend_drift_sample(drift_sample, model, block)
        if not score_blocks:
            raise StopwellError("there are no rows to predict.")
        for message in model.drift(pd.concat(drift_sample)) if drift_sample else ():
            _warn(message)
        scores = np.concatenate(score_blocks)
        if isinstance(rows, pd.DataFrame):
            return scores, rows.index
        return scores, pd.Index(ids, name=model.schema.id_column) if ids else pd.RangeIndex(len(scores))

    def predict(
        self,
        rows: NewRows,
        *,
        model: str | None = None,
        images: PathLike | None = None,
        history: pd.DataFrame | PathLike | None = None,
        **read_options: object,
    ) -> pd.Series | pd.DataFrame:
        """Return the label or the number for each of `rows`, under their index. Several targets get a column each.

        A forecast continues from the newer values in `history`, for this call alone.
        """
        options = _parse_read_options(read_options)
        loaded_model = self._load_model(model, options)
        if history is not None:
            loaded_model = load_model(loaded_model.folder, options)
            with _open_rows(history, loaded_model, None) as (path, _):
                add_history(loaded_model, path, options)
        scores, index = self._predict_scores(rows, loaded_model, images, options)
        return result_frames.build_prediction_frame(loaded_model, scores, index)

    def predict_proba(
        self, rows: NewRows, *, model: str | None = None, images: PathLike | None = None, **read_options: object
    ) -> pd.DataFrame:
        """Return the calibrated probabilities of each of `rows`, under their index, with a column for each class."""
        options = _parse_read_options(read_options)
        loaded_model = self._load_model(model, options)
        if not loaded_model.classes:
            raise StopwellError(f"this study predicts {loaded_model.task.description}, so it has no probabilities.")
        scores, index = self._predict_scores(rows, loaded_model, images, options)
        return result_frames.build_probability_frame(loaded_model, scores, index)

    def score(
        self,
        rows: Table,
        labels: Labels | PathLike | None = None,
        *,
        model: str | None = None,
        intervals: bool = False,
        images: PathLike | None = None,
        **read_options: object,
    ) -> pd.Series | pd.DataFrame:
        """Return each metric on the labelled `rows`, the study's own first. Rows that the model has seen are left out.

        `labels` is needed if `rows` lacks the target. With `intervals`, the result has the columns `value`, `low` and
        `high`, for a confidence of 95%.
        """
        options = _parse_read_options(read_options)
        loaded_model = self._load_model(model, options)
        labels_file = None
        if isinstance(labels, str | os.PathLike):
            labels_file = Path(labels)
        elif labels is not None:
            rows, _ = attach_labels(rows, labels, loaded_model.schema.target_columns)
        user_code.make_importable(self._paths.custom_directory)
        with _open_rows(rows, loaded_model, images) as (path, image_directory):
            predicted = predict_new_rows([loaded_model], path, labels_file, options, None, image_directory)
        for message in (*predicted.drift_messages, *predicted.notes):
            _warn(message)
        if not predicted.are_unseen:
            _warn("The model was trained or stopped on these rows, so these scores are optimistic.")
        scores = result_frames.build_score_frame(estimate_metrics(predicted.sides[0], predicted.are_unseen))
        return scores if intervals else scores["value"]

    def explain(self, row: pd.DataFrame | None = None, *, model: str | None = None) -> pd.DataFrame:
        """Return the permutation importance of each column on held-out rows or, for texts, the words that matter.

        With a DataFrame of one `row`, return instead what each of its cells or words adds to its prediction.
        """
        name = self._resolve_name(model)
        loaded_model = self._load_model(name, ReadOptions())
        if get_modality(loaded_model.schema).is_visual:
            raise StopwellError("an image has no columns or words to explain. The report shows the model's errors.")
        user_code.make_importable(self._paths.custom_directory)
        context = ExplanationContext.load(name, self._paths)
        if row is None:
            return result_frames.build_importance_frame(context)
        if not isinstance(row, pd.DataFrame) or len(row) != 1:
            raise StopwellError("`row` must be a DataFrame of one row, such as rows.iloc[[0]].")
        with _open_rows(row, loaded_model, None) as (path, image_directory), prefix_errors(path):
            (block,) = iter_input_blocks(path, loaded_model.schema, ReadOptions(), image_directory)
            inputs = loaded_model.parse_inputs(block.inputs)
        return result_frames.build_attribution_frame(context, inputs)
