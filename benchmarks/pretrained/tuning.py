"""STOPWELL_DATA=... python -m benchmarks.pretrained.tuning [text | image]

Fine-tuning all layers under the default policy, beside the Trainer's defaults of three epochs at 5e-5, both in batches
of 32. The Trainer learns from train and valid together. Times are of training alone, without imports.
"""

import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import timm
import transformers
from PIL import Image

from benchmarks.harness import Params, get_data_path, print_progress, print_table
from benchmarks.pretrained.speed import MINILM
from stopwell.data.loader import load_dataset
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.holdout import split_dataset
from stopwell.features.encoders.hub import fetch_encoder
from stopwell.features.encoders.settings import Encoder
from stopwell.features.images import to_image_table
from stopwell.scaffold.encoders import MOBILENET
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment

IMAGE_SIDE = 96
TEST_ROW_COUNT = 1500
BATCH_SIZE = 32


class TuningCase(NamedTuple):
    train_path: str
    test_path: str
    dataset_settings: Params
    encoder: Encoder


class TuningResult(NamedTuple):
    test_logits: np.ndarray
    seconds: float
    epochs: float


CASES = {
    "text": TuningCase(
        "text/banking77-train.csv",
        "text/banking77-test.csv",
        {"target": "category", "rows": 3000},
        Encoder(name=MINILM),
    ),
    "image": TuningCase(
        "images/cifar10-part.zip/train",
        "images/cifar10-part.zip/test",
        {"rows": 2000},
        Encoder(name=MOBILENET, size=IMAGE_SIDE),
    ),
}


def train_with_stopwell(splits: dict[str, Rows], encoder: Encoder, tune: int | str) -> TuningResult:
    encoder_settings = encoder.model_dump(exclude_unset=True)
    settings = {"dataset": "d", "model": "pretrained", "encoder": encoder_settings, "network": {"tune": tune}}
    experiment = Experiment.model_validate(settings).resolve_defaults(splits["train"])
    start = time.perf_counter()
    data, _ = TrainingData([splits["train"], splits["valid"]]).prepare_subset(experiment.feature_config, "train")
    loop = make_loop(experiment, data)
    list(loop.run())
    seconds = time.perf_counter() - start
    logits = loop.backend.predict(data.features.transform(splits["test"].inputs))
    return TuningResult(logits, seconds, loop.stopper.epoch if tune else 0)


def train_with_trainer(splits: dict[str, Rows], encoder: Encoder, modality: str) -> TuningResult:
    train = Rows.concatenate([splits["train"], splits["valid"]])
    directory = fetch_encoder(encoder)
    class_count = train.task.outputs
    if modality == "text":
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=class_count)
    else:
        tokenizer = None
        model = transformers.AutoModelForImageClassification.from_pretrained(
            directory, num_labels=class_count, ignore_mismatched_sizes=True
        )
        config = timm.data.resolve_model_data_config(model.timm_model) | {"input_size": (3, IMAGE_SIDE, IMAGE_SIDE)}
        transform = timm.data.create_transform(**config)

    def build_examples(rows: Rows) -> list[dict[str, object]]:
        if tokenizer:
            inputs = [tokenizer(text) for text in rows.inputs.iloc[:, 0]]
        else:
            images = to_image_table(rows.inputs, rows.task).iloc[:, 0]
            inputs = [{"pixel_values": transform(Image.fromarray(pixels))} for pixels in images]
        return [{**example, "labels": int(label)} for example, label in zip(inputs, rows.labels, strict=True)]

    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=build_examples(train), processing_class=tokenizer
        )
        trainer.train()
        seconds = time.perf_counter() - start
        logits = trainer.predict(build_examples(splits["test"])).predictions
    return TuningResult(logits, seconds, arguments.num_train_epochs)


def compare_methods(modality: str) -> list[list[str]]:
    case = CASES[modality]
    dataset = Dataset(
        train=str(get_data_path(case.train_path)), test=str(get_data_path(case.test_path)), **case.dataset_settings
    )
    splits = split_dataset(load_dataset(dataset).parts, dataset)
    test_indices = np.random.default_rng(0).permutation(np.flatnonzero(splits["test"].labeled_mask))
    splits["test"] = splits["test"].take(test_indices[:TEST_ROW_COUNT])
    methods = {
        "The Trainer": lambda: train_with_trainer(splits, case.encoder, modality),
        "Frozen": lambda: train_with_stopwell(splits, case.encoder, tune=0),
        "Fine-tuned": lambda: train_with_stopwell(splits, case.encoder, tune="all"),
    }
    rows = []
    for name, train_model in methods.items():
        result = train_model()
        accuracy = np.mean(result.test_logits.argmax(axis=1) == splits["test"].labels)
        rows.append([modality, name, f"{accuracy:.1%}", f"{result.seconds:.0f}", f"{result.epochs:.1f}"])
        print_progress(rows[-1])
    return rows


if __name__ == "__main__":
    rows = [row for modality in sys.argv[1:] or CASES for row in compare_methods(modality)]
    print_table(rows, "Task", "Method", "Test accuracy", "Seconds", "Epochs")
