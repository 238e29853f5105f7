"""Training, `predict` and `score` extract the same model inputs from a file, for each modality."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import make_png
from stopwell.data.columns import parse_table
from stopwell.data.inputs import iter_input_blocks, read_labeled_inputs
from stopwell.data.loader import load_dataset
from stopwell.data.parsing import ValueFormat
from stopwell.data.settings import Dataset, ReadOptions

ROW_COUNT = 12
LABELS = ["a", "b"] * (ROW_COUNT // 2)


def write_class_directories(suffix, make_content):
    for index, label in enumerate(LABELS):
        path = Path("raw/files", label, f"{index:02}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make_content(index))
    return Dataset(train="raw/files")


def write_table(table, **settings):
    table.assign(label=LABELS).to_csv("raw/train.csv", index=False)
    return Dataset(train="raw/train.csv", **settings)


def write_image_files():
    return write_class_directories(".png", lambda index: make_png((20 * index, 0, 0)))


def write_text_files():
    return write_class_directories(".txt", lambda index: f"the text of row {index}".encode())


def write_text_column():
    return write_table(pd.DataFrame({"review": [f"the text of row {index}" for index in range(ROW_COUNT)]}))


def write_pixel_columns():
    return write_table(pd.DataFrame(np.random.default_rng(0).integers(256, size=(ROW_COUNT, 64))).add_prefix("pixel"))


def write_photo_column():
    write_image_files()
    paths = [f"{label}/{index:02}.png" for index, label in enumerate(LABELS)]
    return write_table(pd.DataFrame({"photo": paths, "size": np.arange(ROW_COUNT) / 7}), images="raw/files")


@pytest.mark.usefixtures("study_directory")
@pytest.mark.parametrize(
    ("write_dataset", "modality_name"),
    [
        (write_image_files, "image"),
        (write_pixel_columns, "image"),
        (write_text_files, "text"),
        (write_text_column, "text"),
        (write_photo_column, "table"),
    ],
)
def test_predict_and_score_read_the_training_inputs(write_dataset, modality_name):
    dataset = write_dataset()
    train = load_dataset(dataset).parts["train"]
    assert train.modality.name == modality_name

    image_directory = dataset.images and Path(dataset.images)
    (block,) = iter_input_blocks(dataset.train, train.schema, ReadOptions(), image_directory)
    labeled = read_labeled_inputs(Path(dataset.train), None, train.schema, ReadOptions(), image_directory)
    for inputs in (block.inputs, labeled.inputs):
        assert parse_table(inputs, train.schema.columns, ValueFormat()).to_dict() == train.inputs.to_dict()
