"""The tasks: data from ``STOPWELL_DATA``, and the model that every policy trains on it."""

import json
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from benchmarks.harness import Params, get_data_path
from benchmarks.stopping.networks import MAX_TOKEN_COUNT, TokenFeatures
from stopwell.data.loader import load_dataset
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.holdout import split_dataset
from stopwell.models.backends.base import Backend
from stopwell.training.data import Examples, PreparedSplit, Subset, TrainingData
from stopwell.training.settings import Experiment

SMALL_ROW_COUNT = 8000
"""Below this a fifth of the rows validate, and otherwise a tenth."""
TUNING_TEST_FRACTION = 0.3
MAX_TUNING_TEST_ROW_COUNT = 10_000


@dataclass(frozen=True)
class Task:
    title: str
    is_held_out: bool
    """Whether it was left out of the tuning of the policy."""
    dataset: Params
    model: Params
    max_row_count: int | None = None
    label_noise: float = 0
    """The fraction of the train and valid rows that get a wrong label."""
    uses_tokens: bool = False

    def build_experiment(self, seed: int, schedule: str = "constant", **stopping: object) -> Experiment:
        settings = {"dataset": "d", "framework": "torch", "defaults": "plain", "seed": seed} | self.model
        training = self.model["training"] | {"schedule": schedule}
        return Experiment.model_validate(settings | {"training": training, "stopping": stopping})

    def make_splits(self, seed: int, for_tuning: bool = False) -> dict[str, Rows]:
        """Return splits whose validation rows depend on `seed`. With `for_tuning`, test rows come from training."""
        source = _load_source(json.dumps(self.dataset))
        if for_tuning:
            splits = split_dataset(source, Dataset(source="mnist", valid=TUNING_TEST_FRACTION, seed=seed + 100))
            test_indices = np.arange(min(len(splits["valid"]), MAX_TUNING_TEST_ROW_COUNT))
            source = {"train": splits["train"], "test": splits["valid"].take(test_indices)}
        row_count = min(self.max_row_count or len(source["train"]), len(source["train"]))
        valid_fraction = 0.2 if row_count < SMALL_ROW_COUNT else 0.1
        row_limit = row_count if self.max_row_count else None
        splits = split_dataset(source, Dataset(source="mnist", valid=valid_fraction, rows=row_limit, seed=seed))
        if self.label_noise:
            random = np.random.default_rng(seed)
            for name in ("train", "valid"):
                splits[name] = _add_label_noise(splits[name], self.label_noise, random)
        return splits

    def prepare_data(self, splits: dict[str, Rows], subset: Subset = "train") -> PreparedSplit:
        train = splits["train"]
        valid = splits["valid"]
        if not self.uses_tokens:
            return TrainingData([train, valid]).prepare_subset(self.build_experiment(0).feature_config, subset)[0]
        if subset == "all":
            train = Rows.concatenate([train, valid])
        features = TokenFeatures(train.task.fit(train.labels), (MAX_TOKEN_COUNT,))
        train_examples = Examples(features.transform(train.inputs), train.labels)
        valid_examples = Examples(features.transform(valid.inputs), valid.labels)
        return PreparedSplit(features, {}, train_examples, valid_examples)


def _add_label_noise(rows: Rows, fraction: float, random: np.random.Generator) -> Rows:
    class_count = rows.task.outputs
    wrong_labels = (rows.labels + random.integers(1, class_count, len(rows))) % class_count
    is_wrong = random.random(len(rows)) < fraction
    return replace(rows, labels=np.where(is_wrong, wrong_labels, rows.labels).astype(rows.labels.dtype))


@cache
def _load_source(settings_json: str) -> dict[str, Rows]:
    settings = json.loads(settings_json)
    files = {key: str(get_data_path(settings[key])) for key in ("train", "test") if key in settings}
    dataset = Dataset(**settings | files)
    source = load_dataset(dataset).parts
    if test := source.get("test"):  # its duplicates of training rows have no label
        return source | {"test": test.take(np.flatnonzero(test.labeled_mask))}
    splits = split_dataset(source, dataset)
    return {"train": Rows.concatenate([splits["train"], splits["valid"]]), "test": splits["test"]}


def encode_rows(data: PreparedSplit, rows: Rows) -> Examples:
    return Examples(data.features.transform(rows.inputs), rows.labels)


def evaluate_backend(backend: Backend, data: PreparedSplit, test: Examples, temperature: float = 1) -> dict[str, float]:
    """Return the `error` on `test`, which is the misclassification rate or the RMSE, and the `loss`."""
    task = data.features.task
    metrics = task.compute_metrics(task.compute_scores(backend.predict(test.inputs), temperature), test.labels, None)
    error = 1 - metrics["accuracy"] if "accuracy" in metrics else metrics["rmse"]
    return {"error": error, "loss": metrics["loss"]}


def _describe_table(name: str) -> Params:
    return {"train": f"suite/{name}-train.csv.gz", "test": f"suite/{name}-test.csv.gz", "target": "target"}


def _configure_adamw(learning_rate: float, batch_size: int, weight_decay: float = 0.01) -> Params:
    settings = {"learning_rate": learning_rate, "batch_size": batch_size, "weight_decay": weight_decay}
    return {"training": {**settings, "precision": "fp32"}}


MLP = {"model": "mlp", "network": {"hidden": [256, 128], "dropout": 0.1}} | _configure_adamw(0.001, 64)
WORDS = MLP | {"network": {"hidden": [64], "dropout": 0.5}, "text": {"max_words": 10_000}}
TREES = {"framework": "lightgbm", "model": "boosting", "training": {"learning_rate": 0.05}}
CNN = {
    "model": "cnn",
    "network": {"stem": 16, "blocks": [[], [32]], "hidden": [64], "dropout": 0.2},
    "augment": {"shift": 0.08, "flip": True},
} | _configure_adamw(0.002, 64, 0.05)
NETWORKS_MODULE = "benchmarks.stopping.networks"
RESNET = {"model": f"{NETWORKS_MODULE}:ResNet", "augment": {"shift": 0.125, "flip": True}} | _configure_adamw(
    0.002, 64, 0.05
)
CIFAR = {"train": "images/cifar10-part.zip/train", "test": "images/cifar10-part.zip/test"}
BANKING = {"train": "text/banking77-train.csv", "test": "text/banking77-test.csv", "target": "category"}
SPOOKY = {"train": "kaggle/spooky-author/train.csv", "target": "author"}
FASHION = {"source": "fashion-mnist"}

TASKS = {
    "satellite": Task("Satellite, MLP", False, _describe_table("satellite"), MLP),
    "bike-hours": Task("Bike hours, MLP, regression", False, _describe_table("bike-hours"), MLP),
    "concrete": Task("Concrete, MLP, regression on 721 rows", False, _describe_table("concrete"), MLP),
    "satellite-trees": Task("Satellite, boosting", False, _describe_table("satellite"), TREES),
    "bike-trees": Task("Bike hours, boosting, regression", False, _describe_table("bike-hours"), TREES),
    "newsgroups": Task("Newsgroups, MLP on TF-IDF", False, {"source": "newsgroups"}, WORDS, max_row_count=5000),
    "fashion-cnn": Task("Fashion-MNIST, CNN on 4,000 rows", False, FASHION, CNN, max_row_count=4000),
    "noisy-mnist": Task("MNIST, MLP, 20% wrong labels", False, {"source": "mnist"}, MLP, 10_000, label_noise=0.2),
    "grid": Task("Grid, MLP", True, _describe_table("grid"), MLP),
    "diamonds": Task("Diamonds, MLP, regression", True, _describe_table("diamonds"), MLP),
    "telescope-trees": Task("Telescope, boosting", True, _describe_table("telescope"), TREES),
    "cifar": Task("CIFAR part, residual network", True, CIFAR, RESNET),
    "banking": Task(
        "Banking77, transformer",
        True,
        BANKING,
        {"model": f"{NETWORKS_MODULE}:Transformer"} | _configure_adamw(0.002, 64),
        uses_tokens=True,
    ),
    "spooky": Task(
        "Spooky Author, fine-tuned BERT on 2,000 rows",
        True,
        SPOOKY,
        {"model": f"{NETWORKS_MODULE}:Encoder"} | _configure_adamw(0.0002, 32),
        max_row_count=2000,
        uses_tokens=True,
    ),
    "noisy-fashion": Task(
        "Fashion-MNIST, MLP, 20% wrong labels in 3,000 rows", True, FASHION, MLP, 3000, label_noise=0.2
    ),
}
