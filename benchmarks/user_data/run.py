"""STOPWELL_DATA=... python -m benchmarks.user_data.run [DATASET...]

Each dataset goes from `stopwell init` through `dvc repro` with no edit. Where it has a peer, that is fitted on the rows
that Stopwell's members train on, and both are scored on the same test rows, with a paired interval. Kaggle's test
rows have no labels, so those datasets run twice: once for the submission, and once with a fifth of the training file
held out as test rows.
"""

import csv
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import (
    create_study,
    get_submitted_name,
    parse_init_options,
    print_progress,
    print_table,
    read_leaderboard,
    read_metrics,
    time_command,
)
from benchmarks.user_data.peers import PEERS
from stopwell.core.files import read_arrays
from stopwell.data.rows import Rows
from stopwell.evaluation.intervals import estimate_from_jackknife
from stopwell.evaluation.results import format_estimate
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.metrics.formatting import format_metric
from stopwell.records.study_paths import StudyPaths


class Case(NamedTuple):
    init_options: str
    peer: str | None = None


def _format_kaggle_options(name: str, sample: str = "sample_submission") -> str:
    return f"--train kaggle/{name}/train.csv --test kaggle/{name}/test.csv --sample kaggle/{name}/{sample}.csv"


CASES = {
    "adult": Case(
        "--train tables/adult.data --test tables/adult.test --target -1 "
        "--label-map <=50K. <=50K --label-map >50K. >50K",
        "boosting",
    ),
    "titanic": Case(_format_kaggle_options("titanic", "gender_submission")),
    "titanic-held-out": Case("--train kaggle/titanic/train.csv --target Survived", "boosting"),
    "house-prices": Case(_format_kaggle_options("house-prices")),
    "house-prices-held-out": Case("--train kaggle/house-prices/train.csv --target SalePrice", "boosting"),
    "spooky-author-held-out": Case(
        "--train kaggle/spooky-author/train.csv --target author --metric log_loss", "logistic"
    ),
    "wine": Case("--train tables/winequality-red.csv --target quality"),
    "wine-kappa": Case("--train tables/winequality-red.csv --target quality --metric qwk"),
    "iris": Case("--train tables/iris_training.csv --test tables/iris_test.csv --target -1 --skip 1"),
    "penguins": Case("--train tables/penguins_raw.csv --target Species"),
    "spam": Case("--train text/spam.csv --target v1"),
    "mnist": Case(
        "--train mnist/train-images-idx3-ubyte.gz --labels mnist/train-labels-idx1-ubyte.gz "
        "--test mnist/t10k-images-idx3-ubyte.gz --test-labels mnist/t10k-labels-idx1-ubyte.gz"
    ),
}


def format_paired_difference(jackknife: np.ndarray, baseline: np.ndarray, metric: str, row_count: int) -> str:
    """Return the difference of two models' metric on the same rows, with its 95% interval."""
    estimate = estimate_from_jackknife(jackknife - baseline, metric, row_count)
    return format_estimate(metric, estimate) if estimate else "undefined"


def compare_with_peer(study: Path, submitted_name: str, peer: str) -> list[str]:
    """Return the peer's test score and time, and the submitted model's difference from it."""
    paths = StudyPaths(study)
    train, valid, test = (Rows.load(paths.get_split_file("study", split)) for split in ("train", "valid", "test"))
    if read_metrics(study, submitted_name).get("valid_split"):  # it has folds, so the valid rows train too
        train = Rows.concatenate([train, valid])
    labeled_indices = np.flatnonzero(test.labeled_mask)
    test = test.take(labeled_indices)
    metric = train.schema.metric

    start = time.perf_counter()
    model = PEERS[peer](train.inputs, train.labels)
    predictions = model.predict(test.inputs)
    seconds = time.perf_counter() - start
    scores = model.predict_log_proba(test.inputs) if metric == "loss" else predictions[:, None]

    arrays, _ = read_arrays(paths.find_predictions_file(submitted_name))
    scorer = ValidationPredictions.from_rows(train.task, [], test)
    peer_jackknife = scorer.compute_jackknife((scores, predictions))
    jackknife = scorer.compute_jackknife((arrays["test"][labeled_indices], arrays["test_decided"][labeled_indices]))
    return [
        f"{peer} {format_metric(metric, peer_jackknife[0])} in {seconds:.1f} s",
        format_paired_difference(jackknife, peer_jackknife, metric, len(test)),
    ]


def measure_case(name: str) -> list[str]:
    case = CASES[name]
    with create_study(*parse_init_options(case.init_options)) as study:
        seconds = time_command("dvc", "repro", cwd=study).seconds
        test = Rows.load(StudyPaths(study).get_split_file("study", "test"))
        with (study / "submission.csv").open(newline="") as file:
            assert len(list(csv.reader(file))) == 1 + len(test)
        metric = test.schema.metric
        split = "test" if np.any(test.labeled_mask) else "valid"
        submitted_name = get_submitted_name(study)
        other_names = [row["experiment"] for row in read_leaderboard(study) if row["experiment"] != submitted_name]
        scores = [
            f"{experiment} {format_metric(metric, read_metrics(study, experiment)[split][metric])}"
            for experiment in (submitted_name, *other_names)
        ]
        peer_cells = compare_with_peer(study, submitted_name, case.peer) if case.peer else ["", ""]
    return [name, f"{split} {metric}", ", ".join(scores), f"{seconds:.0f}", *peer_cells]


def main() -> None:
    rows = []
    for name in sys.argv[1:] or CASES:
        rows.append(measure_case(name))
        print_progress(rows[-1])
    print_table(
        rows, "Data", "Metric", "Stopwell, the submitted one first", "`dvc repro`, s", "Peer", "Best less peer (95%)"
    )


if __name__ == "__main__":
    main()
