"""`stopwell.fit`: write a study as `stopwell init` does, and run it as `dvc repro` does."""

# The annotations stay strings, so that `inspect.signature` works without the imports below.
from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stopwell.api.arguments import PathLike, Table, Target
    from stopwell.api.estimators import Estimator
    from stopwell.api.study import Study


def fit(
    train: Table,
    target: Target | None = None,
    test: Table | float | None = None,
    time_limit: float | None = None,
    directory: PathLike | None = None,
    *,
    estimators: Mapping[str, Estimator] | None = None,
    quick: bool = False,
    verbose: bool = True,
    **dataset_keys: object,
) -> Study:
    """Write a study for `train`, run it through DVC, and return it.

    After an interrupt, the same call resumes. If the study is complete, it trains nothing.

    Args:
        train: A DataFrame, or the path of any file or directory that `stopwell init` reads.
        target: The name of the column to predict, or a list of names. Beside a DataFrame it may also hold the labels.
        test: The rows for submission.csv, which are scored if they have labels, or the fraction of `train` to hold out.
        time_limit: The seconds from this call to its return. By default there is no limit.
        directory: Where to write the study. By default it is named after a hash of the data and the arguments, under
            `stopwell-studies/`. A study that an earlier call wrote there for other arguments is archived within it.
        estimators: Unfitted scikit-learn-compatible estimators to put on the leaderboard, by name.
        quick: Whether to train only two experiments on one split.
        verbose: Whether to print what was inferred, and the progress.
        **dataset_keys: Further keys of a dataset or of its `read` section, such as `metric="auc"` or `ignore=["name"]`.

    Raises:
        StopwellError: If an argument or the data is invalid, or a stage fails.
    """
    start_time = time.time()
    # These imports take about a second, which `time_limit` must include.
    from stopwell.api import pipeline
    from stopwell.api.arguments import parse_dataset_arguments
    from stopwell.api.estimators import add_experiments, describe_estimators
    from stopwell.api.study import Study
    from stopwell.api.study_writer import prepare_study

    arguments = parse_dataset_arguments({"train": train, "target": target, "test": test} | dataset_keys)
    experiments = describe_estimators(estimators or {})
    with (
        prepare_study(arguments, directory, quick, time_limit, verbose) as (paths, dataset_name),
        add_experiments(experiments, dataset_name, paths),
    ):
        pipeline.run_pipeline(paths, start_time, verbose)
    return Study(paths.directory)
