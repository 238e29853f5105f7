"""What a model stores so that it can be scored outside its study: hashes of its training rows, and the metric."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from stopwell.core.files import hash_files, read_arrays, read_json, write_arrays
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.rows import Rows
from stopwell.data.splitting.duplicate_groups import has_natural_duplicates
from stopwell.records.run import Record, get_part_directory
from stopwell.records.schema import Schema
from stopwell.records.study_paths import StudyPaths

TRAINING_INDEX = "training_rows.safetensors"


def hash_inputs(inputs: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return a hash of each row's parsed features."""
    hashes = np.zeros(len(inputs), np.uint64)
    for name, column_type in schema.columns.items():
        hashes = hashes * np.uint64(1_000_003) + COLUMN_TYPES[column_type].compute_hashes(inputs[name])
    return hashes


@dataclass(frozen=True)
class TrainingIndex:
    row_hashes: np.ndarray
    """The hashes of train and valid. It is empty if the inputs have so few values that new rows repeat them."""
    metric: str

    def save(self, model_directory: Path) -> None:
        write_arrays(model_directory / TRAINING_INDEX, {"row_hashes": self.row_hashes}, metric=self.metric)


def build_training_index(dataset: str, paths: StudyPaths) -> TrainingIndex:
    rows = Rows.load(*paths.get_train_valid_files(dataset))
    hashes = hash_inputs(rows.inputs, rows.schema)
    metric = read_json(paths.get_summary_file(dataset))["metric"]
    return TrainingIndex(hashes[:0] if has_natural_duplicates(rows, hashes) else np.unique(hashes), metric)


def load_training_index(model_directory: Path, record: Record) -> TrainingIndex | None:
    """Return the model's index, with the dataset's current metric if the model is inside its study.

    Models of formats 1 and 2 hold none, so theirs is built from the study's splits, or is None without those.
    """
    dataset = record.settings["dataset"]
    paths = StudyPaths(model_directory.resolve().parent.parent)
    part_directory = (
        get_part_directory(model_directory, next(iter(record.weights))) if record.weights else model_directory
    )
    if not (part_directory / TRAINING_INDEX).exists():
        splits = paths.get_train_valid_files(dataset)
        has_splits = all(path.exists() for path in splits) and hash_files(splits) == record.data_hash
        return build_training_index(dataset, paths) if has_splits else None
    arrays, details = read_arrays(part_directory / TRAINING_INDEX)
    summary_path = paths.get_summary_file(dataset)
    metric = read_json(summary_path)["metric"] if summary_path.exists() else details["metric"]
    return TrainingIndex(arrays["row_hashes"], metric)
