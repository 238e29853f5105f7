"""The outputs of an experiment or a blend that `time_limit` skipped.

DVC requires every output of a stage, and reruns a stage whose outputs are missing.
"""

from collections.abc import Iterable
from pathlib import Path

from stopwell.core.files import write_bytes
from stopwell.records.results import CONFUSION_FILE, METRICS_FILE, PAIRING_FILE

JSON_PLACEHOLDER = b'{"skipped": "time_limit"}\n'
TEXT_PLACEHOLDER = b"skipped by time_limit\n"
"""For all other files. DVC warns of an empty one."""
SKIPPED_MESSAGE = "was skipped, because `time_limit` left it too little time. Raise the limit and run `dvc repro`."


def is_placeholder(json_file: Path) -> bool:
    has_size = json_file.is_file() and json_file.stat().st_size == len(JSON_PLACEHOLDER)
    return has_size and json_file.read_bytes() == JSON_PLACEHOLDER


def write_placeholders(files: Iterable[Path]) -> None:
    for file in files:
        write_bytes(file, JSON_PLACEHOLDER if file.suffix == ".json" else TEXT_PLACEHOLDER)


def list_evaluation_files(predictions_file: Path, results_directory: Path) -> list[Path]:
    """Return the outputs that the evaluation of an experiment and a blend have in common."""
    result_files = [results_directory / name for name in (METRICS_FILE, PAIRING_FILE, CONFUSION_FILE)]
    return [predictions_file, predictions_file.with_suffix(".csv"), *result_files]
