"""The handler of each subcommand. Imports are local to each handler, so that `--help` starts quickly."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stopwell.core import layout
from stopwell.core.errors import StopwellError, rewrite_setting_names
from stopwell.core.system_resources import get_thread_variables
from stopwell.records.study_paths import StudyPaths

if TYPE_CHECKING:
    from stopwell.core.files import JsonObject
    from stopwell.data.settings import ReadOptions

MODEL_NAME_PATTERN = r"(\w+/)?[A-Za-z][\w-]*"


def _select_options(options: Namespace, keys: Iterable[str]) -> JsonObject:
    """Return the value of each of `keys` that the command line sets."""
    values = {key: getattr(options, key, None) for key in keys}
    return {key: value for key, value in values.items() if value is not None}


def _parse_dataset_settings(options: Namespace) -> JsonObject:
    """Return the options of `init` as a dataset's section of params.yaml."""
    from stopwell.data.settings import Dataset, ReadOptions

    settings = _select_options(options, Dataset.model_fields)
    for key in ("label_map", "types"):
        if key in settings:
            settings[key] = dict(settings[key])
    if options.join:
        settings["join"] = [{"file": file, "key": key} for file, *key in options.join]
    if options.value_map:
        settings["value_map"] = {}
        for column, old_value, new_value in options.value_map:
            settings["value_map"].setdefault(column, {})[old_value] = new_value
    if read_settings := _select_options(options, ReadOptions.model_fields):
        settings["read"] = read_settings
    return settings


@contextmanager
def _use_read_options(options: Namespace) -> Iterator[ReadOptions]:
    """Yield the validated read options. An error in the block names a setting by its command-line flag."""
    from pydantic import ValidationError

    from stopwell.core.settings import format_validation_error
    from stopwell.data.settings import ReadOptions

    try:
        read_options = ReadOptions(**_select_options(options, ReadOptions.model_fields))
    except ValidationError as error:
        _, message = format_validation_error(error.errors()[0])
        raise StopwellError(message) from None
    with rewrite_setting_names({key: f"--{key.replace('_', '-')}" for key in ReadOptions.model_fields}):
        yield read_options


def _find_default_model(paths: StudyPaths) -> str:
    """Return the name of the submitted model, with a warning if submission.csv has other predictions."""
    from stopwell.reporting.submission_file import is_outdated
    from stopwell.study.revisions import Revision

    name = Revision.from_directory(paths.directory).get_submitted_name()
    if is_outdated(name, paths):
        message = f"Using {name}, which {layout.BEST_SUBMISSION} does not hold. `stopwell report` updates it."
        print(message, file=sys.stderr)
    return name


def _split_model_argument(arguments: list[str], paths: StudyPaths) -> tuple[str, list[str]]:
    """Return the model and the row sources in the positional `arguments` of `predict`, whose model is optional."""
    from stopwell.records.run import locate_model_directory

    first, *remaining = arguments
    if locate_model_directory(first, paths):
        return first, remaining
    # A misspelled model name must raise an error, not be predicted as a text.
    if remaining and not Path(first).exists() and re.fullmatch(MODEL_NAME_PATTERN, first):
        return first, remaining
    return _find_default_model(paths), arguments


def run_init(options: Namespace) -> None:
    from stopwell.scaffold.init import create_study

    create_study(options.directory, _parse_dataset_settings(options), options.name, options.quick, options.time_limit)


def run_check(options: Namespace) -> None:
    from stopwell.core.text import format_count
    from stopwell.study.params import check_files, load_study

    if not options.study.is_dir():
        raise StopwellError(f"{options.study} is not a directory.")
    paths = StudyPaths(options.study)
    study = load_study(paths.params_file)
    check_files(study, paths)
    counts = f"{format_count(len(study.experiments), 'experiment')} on {format_count(len(study.datasets), 'dataset')}"
    print(f"{paths.params_file} is valid: {counts}.")


def run_predict(options: Namespace) -> None:
    import csv

    from stopwell.evaluation.results import write_csv
    from stopwell.inference.predict import iter_prediction_lines

    model, sources = _split_model_argument(options.rows, options.paths)
    with _use_read_options(options) as read_options:
        lines = iter_prediction_lines(
            model, sources, options.probabilities, read_options, options.paths, options.images, options.history
        )
        if options.output:
            write_csv(options.output, next(lines), lines)
        else:
            csv.writer(sys.stdout, lineterminator="\n").writerows(lines)


def run_score(options: Namespace) -> None:
    from stopwell.comparison.score import score_models

    if len(options.models) > 2:
        raise StopwellError(f"score takes one or two models before FILE, got {len(options.models)}.")
    with _use_read_options(options) as read_options:
        models = options.models or [_find_default_model(options.paths)]
        report = score_models(
            models, options.file, options.labels, read_options, options.metric, options.paths, options.images
        )
    print(report)


def run_explain(options: Namespace) -> None:
    from stopwell.reporting.explanations import explain_model

    model = options.model or _find_default_model(options.paths)
    print(explain_model(model, options.row, options.paths))


def run_promote(options: Namespace) -> None:
    from stopwell.tracking.promotion import promote_model

    model = options.model or _find_default_model(options.paths)
    print(promote_model(model, options.name, options.alias, options.force, options.paths))


def run_report(options: Namespace) -> None:
    from stopwell.reporting.report_writer import write_report

    print(write_report(options.paths))


def run_replay(options: Namespace) -> None:
    from stopwell.diff.replay_curves import load_curve
    from stopwell.diff.replay_table import create_classic_rules, format_replay_table

    curve = load_curve(options.source, options.monitor, options.paths)
    rules = create_classic_rules(
        curve, options.patience, options.min_delta, options.relative, options.target, options.minutes
    )
    print(format_replay_table(curve, rules, options.mode))


def run_diff(options: Namespace) -> None:
    # Starting BLAS threads, and searching all distributions for pydantic plugins, would be a fifth of the run time.
    os.environ.update(get_thread_variables(1), PYDANTIC_DISABLE_PLUGINS="__all__")
    from stopwell.diff import formatters
    from stopwell.diff.review import review_changes

    review = review_changes(options.base, options.study or [], options.paths, options.accept)
    if options.md:
        print(formatters.format_markdown(review))
    elif options.json:
        print(formatters.format_json_review(review))
    else:
        print(formatters.format_terminal(review))
    if options.check and review.failures:
        failures = [f"{change.name} is {'stale' if change.stale else change.verdict}" for change in review.failures]
        sys.exit(f"The check fails: {'; '.join(failures)}.")


def run_sweep(options: Namespace) -> None:
    from stopwell.sweeps.command import run_sweep
    from stopwell.training.workers.resources import Resources

    resources = Resources.from_options(_select_options(options, Resources.model_fields))
    overrides = _select_options(options, ["trials", "prune"])
    run_sweep(options.experiment, overrides, resources, options.write, options.retry, options.paths)


def run_sync(options: Namespace) -> None:
    from stopwell.tracking.sync import sync_project

    sync_project(options.paths)


def run_ui(options: Namespace) -> None:
    from stopwell.tracking.ui import serve_ui

    serve_ui(options.port, options.paths)


def run_stage(options: Namespace) -> None:
    from stopwell.stages.launch import launch_stage

    names = [options.name] if options.name else []
    launch_stage(options.stage, *names)
