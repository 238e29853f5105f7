"""`stopwell sweep`: read a sweep from params.yaml, run it, and write the best values back."""

import subprocess
import sys
from collections.abc import Mapping

from pydantic import ValidationError

from stopwell.core import layout
from stopwell.core.errors import StopwellError, format_unknown_choice
from stopwell.core.settings import format_validation_error
from stopwell.records.results import SEARCH_FILE, SearchSummary
from stopwell.records.study_paths import StudyPaths
from stopwell.records.trials import FAILED, rank_trials
from stopwell.study.params import check_files, load_study
from stopwell.study.raw_params import read_params
from stopwell.study.sweep import Sweep
from stopwell.sweeps.params_editor import write_values
from stopwell.sweeps.runner import SweepRunner
from stopwell.sweeps.summary import format_summary
from stopwell.training.workers.resources import Resources

EXAMPLE = """\
sweeps:
  {name}:
    space:
      training.learning_rate: {{low: 0.0003, high: 0.03, log: true}}"""


def run_sweep(
    name: str, overrides: Mapping[str, object], resources: Resources, write: bool, retry: bool, paths: StudyPaths
) -> None:
    """Run or resume the sweep of the experiment `name`, and print its best trials.

    `overrides` replace keys of the sweep's section. With `retry`, failed trials run again. With `write`, the values of
    the best trial are written into params.yaml.
    """
    study = load_study(paths.params_file)
    raw_params = read_params(paths.params_file)
    if name not in study.experiments:
        raise StopwellError(format_unknown_choice("experiment", name, study.experiments))
    if name not in study.sweeps:
        raise StopwellError(f"{layout.PARAMS} has no sweep of {name}. Add one, such as:\n\n{EXAMPLE.format(name=name)}")
    try:
        sweep = Sweep.model_validate({**raw_params["sweeps"][name], **overrides})
    except ValidationError as error:
        _, message = format_validation_error(error.errors()[0])
        raise StopwellError(f"--trials: {message}") from None
    check_files(study, paths)
    _update_split(study.experiments[name].dataset, paths)

    runner = SweepRunner(name, study, raw_params["experiments"][name], sweep, paths)
    runner.run_trials(resources, retry)
    ranking = rank_trials(runner.trials, runner.metric, runner.sign)
    if not ranking:
        cause = next(trial.explanation for trial in runner.trials if trial.state == FAILED)
        raise StopwellError(f"every trial failed; --retry runs them again. The first:\n{cause}")
    print(format_summary(runner, ranking))

    best_values = ranking[0].values
    if best_values == runner.current_values:
        return
    if not write:
        print(f"\nTo put it into {layout.PARAMS}, run the same command with --write. No trial runs again.")
    elif len(best_values) < len(sweep.space):
        print(f"\nIt left some keys to their defaults. Remove those from {layout.PARAMS}, and set the others.")
    else:
        write_values(paths.params_file, name, best_values)
        summary = SearchSummary(trials=len(runner.trials), values=best_values)
        summary.write(paths.get_results_directory(name) / SEARCH_FILE)
        print(f"\nWrote it into {layout.PARAMS}. Next: dvc repro, then stopwell diff")


def _update_split(dataset: str, paths: StudyPaths) -> None:
    """Run the DVC stages up to the split of `dataset`."""
    process = subprocess.run(
        [sys.executable, "-m", "dvc", "repro", f"split@{dataset}"], cwd=paths.directory, capture_output=True, text=True
    )
    if process.returncode:
        raise StopwellError(f"`dvc repro split@{dataset}` failed:\n{process.stderr.strip()}")
