"""STOPWELL_DATA=... python -m benchmarks.regressions OTHER_SOURCE_DIRECTORY

Time the same commands on the same params under this code and under another revision's `src/`, in alternation.
The experiments have fixed budgets, so that both do the same work whatever their defaults for stopping.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from shutil import copyfile, rmtree

from benchmarks.harness import Params, get_data_path, print_table, time_command
from stopwell.core.code_hash import PACKAGE_DIRECTORY

REPEAT_COUNT = 4
DATA_FILES = {
    "table-train.csv.gz": "suite/credit-train.csv.gz",
    "table-test.csv.gz": "suite/credit-test.csv.gz",
    "texts.csv": "text/banking77-test.csv",
}
SCRIPT = """
import stopwell
with stopwell.track("script") as run:
    for step in range(5000):
        run.log(step, loss=1 / (step + 1))
"""


def _build_experiment(dataset: str, framework: str, model: str, step_count: int, **settings: object) -> Params:
    stopping = {"max_steps": step_count}
    return {"dataset": dataset, "framework": framework, "model": model, "stopping": stopping, **settings}


def _build_params(leaf_count: int) -> Params:
    return {
        "datasets": {
            "table": {"train": "raw/table-train.csv.gz", "test": "raw/table-test.csv.gz", "target": "target"},
            "texts": {"train": "raw/texts.csv", "target": "category"},
            "images": {"source": "digits"},
        },
        "experiments": {
            "boosting": _build_experiment(
                "table", "lightgbm", "boosting", 150, folds=2, network={"leaves": leaf_count}
            ),
            "mlp": _build_experiment("table", "torch", "mlp", 150, folds=2),
            "text-mlp": _build_experiment("texts", "torch", "mlp", 100),
            "cnn": _build_experiment("images", "torch", "cnn", 100),
        },
        "blends": {"blend": {"dataset": "table", "of": ["boosting", "mlp"]}},
    }


def compare_sources(other_directory: Path, directory: Path) -> None:
    """Print the least time of each command. The two sides alternate at once, since a shared machine's speed drifts."""
    studies = {other_directory: directory / "other/study", PACKAGE_DIRECTORY.parent: directory / "current/study"}
    timings = defaultdict[str, dict[Path, list[float]]](lambda: defaultdict(list))

    def run_command(label: str, *command: object, repeat_count: int = REPEAT_COUNT) -> None:
        for source_directory, study in [*studies.items()] * repeat_count:
            result = time_command(*command, cwd=study, env={"PYTHONPATH": str(source_directory)})
            timings[label][source_directory].append(result.seconds)

    def write_params(leaf_count: int) -> None:
        for study in studies.values():
            (study / "params.yaml").write_text(json.dumps(_build_params(leaf_count)))

    init_options = ["--train", get_data_path(DATA_FILES["table-train.csv.gz"]), "--target", "target"]
    for _ in range(REPEAT_COUNT):
        for study in studies.values():
            rmtree(study, ignore_errors=True)
            study.mkdir(parents=True)
        run_command("`init`", "stopwell", "init", ".", *init_options, repeat_count=1)
    for study in studies.values():
        for name, source in DATA_FILES.items():
            copyfile(get_data_path(source), study / "raw" / name)
    write_params(16)
    run_command("The first `dvc repro`", "dvc", "repro", repeat_count=1)
    for study in studies.values():
        time_command("git", "add", ".", cwd=study)
        time_command("git", "-c", "user.name=benchmark", "-c", "user.email=", "commit", "-m", "Add results", cwd=study)
    for leaf_count in (12, 13, 14):
        write_params(leaf_count)
        run_command("`dvc repro` after an edit", "dvc", "repro", repeat_count=1)
    run_command("`diff`", "stopwell", "diff", "HEAD")
    run_command("`predict` with a blend", "stopwell", "predict", "blend", "raw/table-test.csv.gz")
    run_command("`predict` on texts", "stopwell", "predict", "text-mlp", "raw/texts.csv")
    run_command("`score`", "stopwell", "score", "boosting", "raw/table-test.csv.gz")
    run_command("`explain`", "stopwell", "explain", "boosting", repeat_count=1)  # A repeat would read the cache.
    run_command("A tracked script", sys.executable, "-c", SCRIPT)

    rows = []
    for label, seconds_by_source in timings.items():
        other, current = map(min, seconds_by_source.values())
        rows.append([label, f"{other:.2f}", f"{current:.2f}", f"{current / other:.2f}"])
    print_table(rows, "Command", "Other, s", "This code, s", "Ratio")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_sources(Path(sys.argv[1]).resolve(), Path(temporary_directory))
