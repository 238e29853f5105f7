"""STOPWELL_DATA=... python -m benchmarks.pretrained.studies [DATASET...]

Each dataset goes from `stopwell init` through `dvc repro` with no edit, and with an empty embedding cache.
"""

import sys

from benchmarks.harness import (
    create_study,
    get_submitted_name,
    parse_init_options,
    print_progress,
    print_table,
    read_metrics,
    time_command,
)
from stopwell.core.files import read_json
from stopwell.metrics.formatting import format_metric

POSTS = "newsgroups/20news-bydate.tar.gz/20news-bydate-"
INIT_OPTIONS = {
    "ants-bees": "--train images/ants-bees/train --test images/ants-bees/val",
    "cifar10-part": "--train images/cifar10-part.zip/train --test images/cifar10-part.zip/test",
    "houses": "--train images/houses/houses.csv --target price --types zipcode category",
    "banking77": "--train text/banking77-train.csv --test text/banking77-test.csv --target category",
    "goemotions": "--train text/goemotions-train.csv.gz --test text/goemotions-test.csv.gz --target emotions",
    "newsgroups": f"--train {POSTS}train --test {POSTS}test",
}


def measure_study(name: str) -> list[str]:
    with create_study(*parse_init_options(INIT_OPTIONS[name])) as study:
        if name == "houses":  # in the same study, since one without the photographs would get another split
            with (study / "params.yaml").open("a") as file:
                file.write("  without-photos: {dataset: study, of: [boosting, mlp, random-boosting, linear]}\n")
        seconds = time_command("dvc", "repro", cwd=study).seconds
        submitted_name = get_submitted_name(study)
        metric = read_json(study / "data/study/summary.json")["metric"]
        experiments = sorted(directory.name for directory in (study / "results").iterdir())
        scores = {
            experiment: f"{experiment} {format_metric(metric, read_metrics(study, experiment)['test'][metric])}"
            for experiment in experiments
        }
    submitted_score = scores.pop(submitted_name)
    row = [name, metric, submitted_score, ", ".join(scores.values()), f"{seconds:.0f}"]
    print_progress(row)
    return row


if __name__ == "__main__":
    rows = [measure_study(name) for name in sys.argv[1:] or INIT_OPTIONS]
    print_table(rows, "Data", "Test metric", "Submitted", "Others", "`dvc repro`, s")
