# Writes this sample. It runs only under release e86209e: PYTHONPATH=CHECKOUT_OF_E86209E/src python generate.py
# The output is a record of that release, so never regenerate it with later code.

import base64
import io
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from ruamel.yaml import YAML

import stopwell
import training_runs

RELEASE = "e86209e"
SAMPLE = Path(__file__).resolve().parent
ROW_COUNT = 56
INPUT_ROW_COUNT = 5
WORDS = [["late", "broken", "refund", "noisy"], ["quick", "tidy", "thanks", "quiet"], ["order", "the", "box", "today"]]
# DVC and `stopwell diff` search a repository for these names, so the sample stores them with a suffix.
DISCOVERED_NAMES = ("dvc.yaml", "script.json")

random = np.random.default_rng(0)

PARAMS = """\
datasets:
  table:
    train: raw/table.csv
    test: raw/table-test.csv
    sample: raw/table-sample.csv
    target: Outcome
    id: Ticket
    weight: Importance
    group: Party
    positive: lost
    metric: f1
    balance: true
    valid: 0.4
    ignore: [Remark]
    types: {Port: category, Serial: long, Paid date: date}
    label_map: {gone: lost}
    value_map: {Deck: {top: upper}}
    read: {missing: ["-999"]}
    submit: blend
  prices:
    train: raw/prices.csv
    target: Price
    time: Sold
    metric: rmsle
    valid: 0.3
  custom:
    train: raw/numbers.csv
    target: Amount
    key: [X, Y]
    ignore: [Other, Count, Grade, Large, Red, Round]
    metric: "mine:median_error"
    metric_mode: min
    valid: 0.4
  targets: {train: raw/numbers.csv, target: [Amount, Other], ignore: [Count, Grade, Large, Red, Round], valid: 0.4}
  counts: {train: raw/numbers.csv, target: Count, metric: tweedie, ignore: [Amount, Other, Grade, Large, Red, Round], valid: 0.4}
  grades: {train: raw/numbers.csv, target: Grade, task: ordinal, order: [low, middle, high], ignore: [Amount, Other, Count, Large, Red, Round], valid: 0.4}
  flags: {train: raw/numbers.csv, target: [Red, Round], task: multilabel, ignore: [Amount, Other, Count, Grade, Large], valid: 0.4}
  texts: {train: raw/texts.csv, target: Tags, task: multilabel, valid: 0.4}
  pixels: {train: raw/pixels.csv, target: label, image_shape: [4, 4], valid: 0.4}
  depths: {train: raw/depths.npy, labels: raw/depth-labels.npy, valid: 0.4}
  pictures: {train: raw/pictures.zip, image_shape: [4, 4], valid: 0.4}
  photos: {train: raw/photos.csv, target: Sold, images: raw/photos.zip, types: {Photo: photo, Note: text}, valid: 0.4}

experiments:
  mlp:
    dataset: table
    model: mlp
    seeds: 2
    network: {hidden: [3], waves: 2, members: 2}
    table: {bins: 2, statistics: 4, dates: true, scaling: robust}
    training: {batch_size: 16, learning_rate: 0.03}
  mlp-tensorflow:
    dataset: table
    framework: tensorflow
    model: mlp
    network: {hidden: [3], waves: 2, members: 2}
    table: {bins: 0, scaling: standard, dates: false}
    training: {class_weights: {lost: 2}}
    stopping: {max_steps: 20}
  boosting:
    dataset: table
    model: boosting
    folds: 2
    network: {leaves: 4, min_leaf_rows: 2, column_share: 1, row_share: 0.9}
    table: {statistics: 4}
    training: {learning_rate: 0.5}
    stopping: {max_steps: 6}
  margin:
    dataset: table
    model: linear
    refit: true
    network: {margin: true, l2: 8, weakening: 2}
    table: {bins: 0}
  forward-folds:
    dataset: prices
    model: linear
    folds: 2
    stopping: {max_steps: 3}
  custom-torch:
    dataset: custom
    framework: torch
    model: mine:Net
    network: {args: {width: 2}}
    transformer: mine:Ratios
    training: {loss: "mine:absolute_error", optimizer: {use: "torch.optim:NAdam", args: {eps: 1.0e-6}}, learning_rate: 0.1}
    stopping: {monitor: valid_own_loss, patience: 2, max_epochs: 5}
    callbacks: [{use: "mine:StopAtEpoch", args: {epoch: 3}}]
  custom-tensorflow:
    dataset: custom
    framework: tensorflow
    model: mine:build_keras_model
    stopping: {max_steps: 10}
  targets: {dataset: targets, model: linear, stopping: {max_steps: 4}}
  counts: {dataset: counts, model: boosting, network: {random_splits: true}, stopping: {max_steps: 4}}
  grades:
    dataset: grades
    model: mlp
    defaults: plain
    network: {hidden: [3], batch_norm: true, dropout: 0.1}
    training: {learning_rate: 0.03, batch_size: 8}
    stopping: {patience: 3, max_epochs: 12}
  flags: {dataset: flags, model: boosting, training: {learning_rate: 0.5}, stopping: {max_steps: 3}}
  sparse:
    dataset: texts
    model: mlp
    network: {hidden: [1], activation: tanh}
    text: {ngrams: 2, characters: true, min_texts: 1, max_words: 1950, strip: [quotes]}
    stopping: {max_steps: 10}
  fine-tuned:
    dataset: texts
    model: pretrained
    encoder: {name: raw/text-encoder, tokens: 8, windows: 2}
    network: {tune: 1}
    training: {learning_rate: 0.05, warmup_steps: 0}
    stopping: {max_steps: 60}
  cnn:
    dataset: pixels
    model: cnn
    test_augment: 2
    network: {stem: 2, blocks: [[2]], hidden: [3]}
    augment: {rotate: 10, zoom: 0.1, shift: 0.1, flip: true}
    stopping: {max_steps: 20}
  cnn-tensorflow:
    dataset: pixels
    framework: tensorflow
    model: cnn
    network: {stem: 2, blocks: [[2]], hidden: [3]}
    augment: {}
    stopping: {max_steps: 20}
  rnn: {dataset: depths, model: rnn, network: {hidden: [3, 2], cell: lstm}, training: {learning_rate: 0.1}, stopping: {max_steps: 40}}
  rnn-tensorflow: {dataset: depths, framework: tensorflow, model: rnn, network: {hidden: [2], cell: gru}, training: {learning_rate: 0.1}, stopping: {max_steps: 40}}
  frozen: {dataset: pictures, model: pretrained, encoder: {name: raw/image-encoder, size: 16}, stopping: {max_steps: 2}}
  photos:
    dataset: photos
    model: linear
    encoder: [{name: raw/image-encoder, components: 2}, raw/text-encoder]
    text: {weighting: presence}
    folds: 2
    stopping: {max_steps: 4}

blends:
  blend: {dataset: table, of: [boosting, margin]}

sweeps:
  grades:
    search: grid
    space:
      training.learning_rate: [0.00001, 0.0001, 0.001, 0.1, 0.2]
  cnn:
    trials: 2
    space:
      training.learning_rate: {low: 1.0e+29, high: 1.0e+30}  # diverges, so that a trial fails
"""

# With PARAMS, this names every key of params.yaml. It is validated, not trained.
OTHER_PARAMS = """\
datasets:
  digits: {source: digits, test: 0.3, rows: 500, seed: 1, metric: "mine:median_error", metric_mode: min, metric_reads: labels}
  arrays: {train: raw/depths.npy, labels: raw/depth-labels.npy, test: raw/depths.npy, test_labels: raw/depth-labels.npy}
  table:
    train: raw/table.csv
    test: raw/table-test.csv
    target: Outcome
    types: {Count: number, Alone: boolean, Departs: time}
    read: {separator: ";", decimal: ",", skip: 0, header: true, quotes: true, encoding: utf-8, day_first: true, first_year: 1950}
    read_test: {sheet: first}
  counts: {train: raw/numbers.csv, target: Count, task: counts, metric: poisson}
experiments:
  classic:
    dataset: digits
    model: cnn
    seed: 3
    defaults: tuned
    network: {l2: 0.01, init: he_normal, norm_after_activation: true, block_dropout: 0.1}
    training: {optimizer: sgd, momentum: 0.9, schedule: exponential, decay: 0.8, clip_norm: 1, label_smoothing: 0.1, precision: fp32}
    stopping:
      policy: classic
      monitor: valid_accuracy
      mode: max
      max_minutes: 5
      check_every: 10
      patience: 3
      min_delta: 0.01
      relative: true
      baseline: 0.2
      min_epochs: 2
      target: 0.99
      diverged_at: 0.01
      gl: 5
      pq: 1
      up: 2
      strip: 3
  auto:
    dataset: table
    model: mlp
    table: {max_categories: 10}
    training: {weight_decay: 0.1}
    stopping: {effort: 2, give_back: false}
  plain-cell: {dataset: arrays, model: rnn, network: {cell: plain}}
  pinned:
    dataset: table
    model: boosting
    encoder: {name: sentence-transformers/all-MiniLM-L6-v2, revision: main}
  counts: {dataset: counts, model: linear}
sweeps:
  auto:
    search: optuna
    trials: 5
    prune: false
    seed: 1
    space:
      training.learning_rate: {low: 0.001, high: 0.1, log: true}
"""

CUSTOM_CODE = '''\
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from torch import nn

from stopwell import Callback


class Net(nn.Sequential):
    def __init__(self, inputs, outputs, width):
        super().__init__(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def build_keras_model(input_shape, outputs):
    import keras

    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(outputs)])


class Ratios(TransformerMixin, BaseEstimator):
    def fit(self, table, labels=None):
        self.scale_ = float(table["X"].abs().median())
        return self

    def transform(self, table):
        return table.assign(Ratio=table["X"] * table["Y"] / self.scale_)


def absolute_error(outputs, labels):
    return (outputs.flatten() - labels.flatten()).abs()


def median_error(actual, predicted):
    return np.median(np.abs(actual - predicted))


class StopAtEpoch(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, state):
        if state.epoch >= self.epoch:
            state.stop(f"epoch {self.epoch} was reached")
'''

SCRIPT = '''\
"""python train.py NAME SEED, where NAME is classifier, regressor, language-model or crash."""

import sys

import numpy as np
import torch

import stopwell

name, seed = sys.argv[1], int(sys.argv[2])
random = np.random.RandomState(0)
inputs = torch.tensor(random.normal(size=(64, 2)), dtype=torch.float32)
amounts = inputs[:, 0] + torch.tensor(random.normal(size=64), dtype=torch.float32)
labels = (amounts > 0).long()
ids = np.arange(32)
torch.manual_seed(seed)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 2.0)

with stopwell.track(name, params={"rate": 2.0, "sizes": [2, 2]}, seed=seed) as run:
    with stopwell.TorchStopping(model, stopwell.Patience(2)) as stopper:
        for epoch in range(1, 11):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs[32:]), labels[32:])
            loss.backward()
            optimizer.step()
            run.log(epoch, train_loss=loss)
            losses = torch.nn.functional.cross_entropy(model(inputs[:32]), labels[:32], reduction="none").detach()
            if stopper.check(valid_loss=losses.mean()):
                break
    logits = model(inputs).detach()
    if name == "classifier":
        run.score("valid", ids=ids, labels=labels[:32], logits=logits[:32], groups=ids // 2)
        run.score("test", ids=ids + 32, labels=labels[32:], predictions=logits[32:].argmax(dim=1))
        run.keep("requirements.txt")
    elif name == "regressor":
        run.score("valid", ids=ids, labels=amounts[:32], predictions=logits[:32, 1])
    elif name == "language-model":
        run.score("valid", ids=ids, losses=losses)
    else:
        raise RuntimeError("the script crashed")
'''


def run_command(*command, check=True):
    subprocess.run(command, check=check)


def write_json(path, content):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def make_note(topic):
    return " ".join([*random.choice(WORDS[topic], 2), *random.choice(WORDS[2], 3)])


def make_png(brightness):
    pixels = (random.integers(60, size=(2, 2, 3)) + brightness).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((6, 6), Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def encode_png(brightness):
    return base64.b64encode(make_png(brightness)).decode()


def make_table(row_count, first_id):
    """Return a table with every scalar column type, in decimal-comma and day-first notation."""
    is_lost = random.random(row_count) < 0.35
    fares = random.uniform(5, 60, row_count) + 30 * is_lost
    booked = pd.Timestamp("1999-06-13") + pd.to_timedelta(random.integers(400, size=row_count), "D")
    counts = random.integers(20, size=row_count) + 5 * is_lost
    counts[[3, 17 % row_count, 30 % row_count]] = 10**7
    return pd.DataFrame(
        {
            "Ticket": [f"T{first_id + index:03}" for index in range(row_count)],
            "Fare": [f"{fare:.2f}".replace(".", ",") for fare in fares],
            "Luggage": [f"{mass} kg" if mass > 8 else "" for mass in random.integers(40, size=row_count)],
            "Count": counts,
            "Serial": [str(10**18 + int(offset)) for offset in random.integers(90, size=row_count) + 60 * is_lost],
            "Alone": random.choice(["yes", "no"], row_count),
            "Booked": booked.strftime("%d/%m/%y"),
            "Paid date": 36_400 + random.integers(400, size=row_count),
            "Departs": [f"{hour:02}:{5 * (hour % 12):02}" for hour in random.integers(24, size=row_count)],
            "Deck": random.choice(["upper", "top", "lower", "-999"], row_count),
            "Port": random.integers(4, size=row_count) + 3 * is_lost,
            "Note": [make_note(int(topic)) for topic in is_lost ^ (random.random(row_count) < 0.3)],
            "Remark": random.choice(["a", "b"], row_count),
            "Party": first_id + np.arange(row_count) // 2,
            "Importance": random.integers(1, 3, row_count),
            "Outcome": np.where(is_lost, random.choice(["lost", "gone"], row_count), "arrived"),
        }
    )


def write_table_dataset(raw):
    make_table(ROW_COUNT, 0).to_csv(raw / "table.csv", sep=";", index=False)
    test = make_table(8, 100)
    test.to_csv(raw / "table-test.csv", sep=";", index=False)
    pd.DataFrame({"Ticket": test["Ticket"][::-1], "Outcome": 0.5}).to_csv(raw / "table-sample.csv", index=False)
    inputs = test.iloc[:INPUT_ROW_COUNT, 1:12].astype(str)
    # These cells are ambiguous without the notation that the model stores.
    inputs["Fare"] = ["12,345", "70,125", "44,500", "8,250", "61,750"]
    inputs["Booked"] = ["01/08/99", "02/03/00", "11/12/45", "05/06/70", "07/01/00"]
    inputs["Deck"] = ["top", "upper", "lower", "-999", "unseen"]
    inputs.loc[0, "Luggage"] = ""
    inputs.loc[1, "Count"] = "60"
    return {"table": inputs.to_dict("list")}


def write_numeric_datasets(raw):
    x, y = random.normal(size=(2, ROW_COUNT)).round(2)
    amounts = (10 * x + 3 * random.normal(size=ROW_COUNT) + 50).round(1)
    numbers = {
        "X": x,
        "Y": y,
        "Amount": amounts,
        "Other": (0.1 * y + 0.03 * random.normal(size=ROW_COUNT)).round(3),
        "Count": random.poisson(np.exp(1 + 0.7 * x)),
        "Grade": pd.qcut(amounts, 3, ["low", "middle", "high"]),
        "Large": amounts > 50,
        "Red": (amounts > 52).astype(int),
        "Round": (y + 0.5 * random.normal(size=ROW_COUNT) > 0).astype(int),
    }
    pd.DataFrame(numbers).to_csv(raw / "numbers.csv", index=False)
    sold = pd.date_range("2024-01-13", periods=ROW_COUNT, freq="3D").strftime("%Y-%m-%d")
    prices = pd.DataFrame({"Sold": sold, "X": x, "Price": np.exp(amounts / 10).round(1)})
    prices.to_csv(raw / "prices.csv", index=False)
    inputs = {"X": [-1.5, -0.4, 0.1, 0.7, 1.8], "Y": [0.9, -1.2, 0.0, 1.4, -0.3]}
    numeric_inputs = dict.fromkeys(["custom", "targets", "counts", "grades", "flags"], inputs)
    return numeric_inputs | {"prices": {"Sold": list(sold[::12]), "X": inputs["X"]}}


def write_text_dataset(raw):
    topics = random.integers(2, size=ROW_COUNT)
    # Random words raise the vocabulary past 2,048 terms, from which the first layer is sparse.
    texts = [
        " ".join([make_note(topic), *("".join(random.choice(list("abcdefghijklmnop"), 7)) for _ in range(4))])
        for topic in topics
    ]
    tags = [["complaint", "praise"][topic] + random.choice(["", ";urgent"]) for topic in topics]
    pd.DataFrame({"Text": texts, "Tags": tags}).to_csv(raw / "texts.csv", index=False)
    return {"texts": [*texts[:3], "> thanks, quick\nLATE and broken", "tidy box " * 12]}


def write_image_datasets(raw):
    labels = np.arange(ROW_COUNT) % 3
    pixels = random.integers(6, size=(ROW_COUNT, 16)) + 5 * labels[:, None]
    pd.DataFrame(pixels).add_prefix("pixel").assign(label=labels).to_csv(raw / "pixels.csv", index=False)
    depths = (random.integers(900, size=(ROW_COUNT, 3, 3)) + 700 * labels[:, None, None] + 500).astype(np.uint16)
    np.save(raw / "depths.npy", depths)
    np.save(raw / "depth-labels.npy", labels.astype(np.uint8))
    with zipfile.ZipFile(raw / "pictures.zip", "w") as archive:
        for index in range(24):
            archive.writestr(f"{['dark', 'light'][index % 2]}/{index}.png", make_png(150 * (index % 2)))
    with zipfile.ZipFile(raw / "photos.zip", "w") as archive:
        for index in range(24):
            archive.writestr(f"{index}.png", make_png(150 * (index % 2)))
    photos = [{"Photo": f"{index}.png", "Note": make_note(index % 2), "Sold": bool(index % 2)} for index in range(24)]
    pd.DataFrame(photos).to_csv(raw / "photos.csv", index=False)
    return {
        "pixels": pd.DataFrame(pixels[:INPUT_ROW_COUNT]).add_prefix("pixel").iloc[:, ::-1].to_dict("list"),
        "depths": depths[:INPUT_ROW_COUNT].tolist(),
        "pictures": [encode_png(brightness) for brightness in (0, 70, 150)],
        "photos": {"Photo": [encode_png(0), encode_png(150), None], "Note": [make_note(0), make_note(1), make_note(0)]},
    }


def write_encoders(raw):
    """Write a randomly initialised BERT and ViT of one layer and width 6."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 6, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    sizes["initializer_range"] = 0.3
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word for words in WORDS for word in words)]
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=16, **sizes)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(raw / "text-encoder")
    (raw / "text-encoder/vocab.txt").write_text("\n".join(vocabulary) + "\n")
    config = transformers.ViTConfig(image_size=16, patch_size=2, **sizes)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(raw / "image-encoder")
    preprocessor = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(raw / "image-encoder/preprocessor_config.json", preprocessor)


def run_study():
    """Write and run the study in the current directory. Return the prediction inputs of each dataset."""
    raw = Path("raw")
    raw.mkdir()
    inputs = write_table_dataset(raw) | write_numeric_datasets(raw) | write_text_dataset(raw) | write_image_datasets(raw)
    write_encoders(raw)
    Path("custom").mkdir()
    Path("custom/mine.py").write_text(CUSTOM_CODE)
    Path("params.yaml").write_text(OTHER_PARAMS)
    run_command("stopwell", "check")
    Path("params.yaml").write_text(PARAMS)
    Path("other-params.yaml").write_text(OTHER_PARAMS)
    Path("requirements.txt").write_text("stopwell\n")
    Path("train.py").write_text(SCRIPT)
    run_command("git", "init", "-q")
    run_command("dvc", "init", "-q")
    run_command(sys.executable, "-m", "stopwell.template", ".")
    run_command("stopwell", "sweep", "grades", "--write", "--workers", "1")
    run_command("stopwell", "sweep", "cnn", "--workers", "1")
    run_command("dvc", "repro")
    for name, seed in [("classifier", "0"), ("classifier", "1"), ("regressor", "0"), ("language-model", "0")]:
        run_command(sys.executable, "train.py", name, seed)
    run_command(sys.executable, "train.py", "crash", "0", check=False)
    return inputs


def compute_predictions(inputs):
    params = YAML(typ="safe").load(Path("params.yaml"))
    expected = {}
    for section, parent in [("experiments", "models"), ("blends", "blends")]:
        for name, settings in params[section].items():
            directory = Path(parent, name)
            rows = inputs[settings["dataset"]]
            rows = pd.DataFrame(rows) if isinstance(rows, dict) else rows
            model = stopwell.Model(directory)
            entry = {"dataset": settings["dataset"], "classes": model.classes, "predictions": model.predict(rows).tolist()}
            if model.classes:
                entry["probabilities"] = model.probabilities(rows).round(7).tolist()
            if any(directory.glob("scored-*")):
                entry["as_scored"] = stopwell.Model(directory, as_scored=True).probabilities(rows).round(7).tolist()
            expected[directory.as_posix()] = entry
    return expected


def copy_study(destination):
    excluded = [".git*", ".dvc*", "dvc.lock", "plans", "report.*", "__pycache__", "locks", "checkpoints", "embeddings"]
    shutil.copytree(".", destination, ignore=shutil.ignore_patterns(*excluded), copy_function=shutil.copyfile)
    for file in list(destination.rglob("*")):
        if file.name in DISCOVERED_NAMES:
            file.rename(f"{file}.stored")
        elif file.parent.name == ".stopwell" and file.name not in ("runs", "sweeps"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()


def choose_checkpoint_steps(name, stopper):
    """Return the step of each checkpoint of run `name` by phase, given the `stopper` of its uninterrupted run."""
    if name in training_runs.RULE_RUNS:
        return {"mid-run": 7 if name == "torch-up" else 5}
    steps_per_epoch = training_runs.STEPS_PER_EPOCH
    last_epoch = math.ceil(stopper.outcome.stopped_epoch)
    if name in training_runs.CLASSIC_RUNS:
        return {"mid-run": (last_epoch - 2) * steps_per_epoch}
    assert stopper.outcome.stop_reason == "plateau"
    plateau_epoch = math.floor(stopper.outcome.stopped_epoch / 1.2)
    return {"mid-run": (plateau_epoch - 1) * steps_per_epoch, "mid-cooldown": (last_epoch - 2) * steps_per_epoch}


def write_checkpoints(destination):
    expected = {}
    for name, train in training_runs.RUNS.items():
        uninterrupted, _ = train(None, {})
        steps = choose_checkpoint_steps(name, uninterrupted)
        save_to = {step: destination / f"{name}.{phase}" for phase, step in steps.items()}
        for directory in save_to.values():
            directory.mkdir(parents=True)
        train(None, save_to)
        for directory in save_to.values():
            expected[directory.name] = training_runs.resume_run(directory)
            assert expected[directory.name]["outcome"]["stopped_epoch"] == uninterrupted.outcome.stopped_epoch
    return expected


def main():
    checkout = Path(stopwell.__file__).parent
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    if not commit.startswith(RELEASE):
        sys.exit(f"stopwell must be imported from a checkout of {RELEASE}, got {commit}")
    os.environ.update(STOPWELL_TRACKING="off", STOPWELL_WORKERS="1", DVC_NO_ANALYTICS="1")
    for name in ("study", "checkpoints"):
        shutil.rmtree(SAMPLE / name, ignore_errors=True)
    write_json(SAMPLE / "outcomes.json", write_checkpoints(SAMPLE / "checkpoints"))
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        inputs = run_study()
        write_json(SAMPLE / "inputs.json", inputs)
        write_json(SAMPLE / "predictions.json", compute_predictions(inputs))
        copy_study(SAMPLE / "study")


if __name__ == "__main__":
    main()
