"""Every key of params.yaml and every option of the command is exercised by a test."""

import argparse
import ast
import itertools
import re
import shutil
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from helpers import PATHS, REPOSITORY, load_splits, make_passenger_table, parse_dataset_settings, run_cli, run_stages
from stopwell import StopwellError
from stopwell.cli import options as cli
from stopwell.core.code_hash import import_object
from stopwell.core.nested_keys import override_values
from stopwell.data.loader import load_dataset
from stopwell.data.settings import Dataset, ReadOptions
from stopwell.data.splitting.holdout import split_dataset
from stopwell.features.encoders.hub import resolve_revision
from stopwell.features.encoders.settings import Encoder
from stopwell.features.settings import TableSettings, TextSettings
from stopwell.models import FAMILIES
from stopwell.models.settings import Training
from stopwell.stopping.settings import Stopping
from stopwell.study.params import StudySettings
from stopwell.study.sweep import Range, Sweep
from stopwell.training.augmentation import Augment
from stopwell.training.data import TrainingData
from stopwell.training.run import Observer, train_experiment
from stopwell.training.settings import Blend, Experiment
from stopwell.training.workers.factory import start_workers
from stopwell.training.workers.resources import Resources

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("keys")]


def make_table(seed):
    birth_dates = [f"13/07/{50 + row % 30}" for row in range(80)]
    return make_passenger_table(80, seed).assign(Party=np.arange(80) // 4, Born=birth_dates)


TABLE = make_table(seed=0)
WITH_TEST_FILE = {"test": "test.csv"}
USER_METRIC = {"metric": "numpy:mean", "metric_mode": "min"}
ARRAY_FILES = {"train": "x.npy", "labels": "y.npy", "target": None}
IMAGE_TABLE = {"train": "photos.csv", "images": "dark"}
# Each key's value, and the other settings that it needs. An option of `init` has the same name and value.
DATASET_CASES = {
    "source": ("digits", {"train": None, "target": None, "source": "iris"}),
    "train": ("test.csv", {}),
    "test": ("test.csv", {}),
    "sample": ("sample.csv", WITH_TEST_FILE),
    "labels": ("other.npy", ARRAY_FILES),
    "test_labels": ("other.npy", ARRAY_FILES | {"test": "z.npy"}),
    "target": ("Deck", {}),
    "id": ("Age", {}),
    "key": (["Fare"], {"train": "days.csv", "read": {"day_first": True}}),
    "weight": ("Fare", {}),
    "label_separator": ("/", {"train": "tags.csv", "target": "Tags"}),
    "images": ("bright", IMAGE_TABLE),
    "test_images": ("bright", IMAGE_TABLE | {"test": "photos.csv"}),
    "positive": ("False", {}),
    "order": (["stern", "lower", "upper"], {"target": "Deck"}),
    "ignore": (["Age"], {}),
    "types": ({"Party": "category"}, {}),
    "label_map": ({"True": "kept"}, {}),
    "value_map": ({"Deck": {"stern": "lower"}}, {}),
    "image_shape": ([4, 4, 3], {"train": "images", "target": None}),
    "read": ({"missing": ["stern"]}, {}),
    "read_test": ({"missing": ["40.0", "41.0", "42.0", "43.0", "44.0", "45.0"]}, WITH_TEST_FILE),
    "task": ("regression", {"target": "Party"}),
    "metric": ("auc", {}),
    "metric_mode": ("max", USER_METRIC),
    "metric_reads": ("labels", USER_METRIC),
    "balance": (True, {}),
    "valid": (0.4, {}),
    "group": ("Party", {}),
    "time": ("Booked", {}),
    "rows": (40, {}),
    "seed": (1, {}),
    "read.separator": ("space", {"train": "spaces.txt"}),
    "read.decimal": (",", {"train": "marks.csv"}),
    "read.skip": (81, {"train": "twice.csv"}),
    "read.header": (True, {"train": "numbered.csv", "target": "-1"}),
    "read.quotes": (False, {"train": "quote.csv"}),
    "read.encoding": ("cp1251", {"train": "russian.csv"}),
    "read.missing": (["stern"], {}),
    "read.day_first": (True, {"train": "days.csv"}),
    "read.first_year": (2000, {}),
    "read.sheet": ("second", {"train": "sheets.xlsx"}),
}


def write_tables():
    test_table = make_table(seed=1)
    TABLE.to_csv("train.csv", index=False)
    test_table.to_csv("test.csv", index=False)
    test_table[["Ticket"]].assign(Kept=0.5).to_csv("sample.csv", index=False)
    TABLE.to_csv("spaces.txt", sep=" ", index=False)
    TABLE.assign(Fare=[f"1,{row + 100}" for row in range(80)], Age=1).to_csv("marks.csv", index=False)
    Path("twice.csv").write_text(TABLE.to_csv(index=False) + test_table.to_csv(index=False))
    TABLE[["Fare", "Age", "Kept"]].astype(float).set_axis([7, 8, 9], axis=1).to_csv("numbered.csv", index=False)
    Path("quote.csv").write_text(TABLE.to_csv(index=False).replace("stern", '"stern', 1))
    TABLE.replace("stern", "корма").to_csv("russian.csv", index=False, encoding="cp1251")
    TABLE.assign(Born=[f"0{row % 9 + 1}/02/2024" for row in range(80)]).to_csv("days.csv", index=False)
    TABLE.assign(Tags=["sea", "sea/sun", "sun", "sun/wind"] * 20).to_csv("tags.csv", index=False)
    with pd.ExcelWriter("sheets.xlsx") as workbook:
        for sheet_name in ("first", "second"):
            TABLE.to_excel(workbook, sheet_name=sheet_name, index=False)


def write_arrays():
    random = np.random.default_rng(0)
    for name in ("x", "z"):
        np.save(name, random.normal(size=(80, 2)))
    for name in ("y", "other"):
        np.save(name, random.integers(2, size=80))


def write_images():
    """Write two directories of different images with the same file names, a table of those, and both as classes."""
    names = [f"{index}.png" for index in range(40)]
    for directory, brightness in (("dark", 0), ("bright", 100)):
        Path(directory).mkdir()
        for index, name in enumerate(names):
            Image.new("L", (8, 8), brightness + index).save(Path(directory, name))
        shutil.copytree(directory, Path("images", directory))
    TABLE[["Fare", "Kept"]].head(40).assign(Photo=names).to_csv("photos.csv", index=False)


@pytest.fixture(scope="module", autouse=True)
def data_files(tmp_path_factory):
    with (
        chdir(tmp_path_factory.mktemp("keys")),
        mock.patch.dict("os.environ", STOPWELL_TRACKING="off", STOPWELL_WORKERS="1"),
    ):
        write_tables()
        write_arrays()
        write_images()
        yield


def load_dataset_contents(settings):
    """Return the sample submission and the splits that `settings` give, or None if they are rejected."""
    try:
        dataset = Dataset(**{key: value for key, value in settings.items() if value is not None})
        loaded = load_dataset(dataset)
        splits = split_dataset(loaded.parts, dataset)
    except StopwellError:
        return None
    contents = {
        name: (rows.schema, rows.labels.tobytes(), rows.inputs.head(80).to_csv()) for name, rows in splits.items()
    }
    return loaded.sample, contents


def test_equal_dataset_settings_give_equal_contents():
    settings = {"train": "train.csv", "test": "test.csv", "sample": "sample.csv", "target": "Kept"}
    contents = load_dataset_contents(settings)
    assert contents is not None
    assert load_dataset_contents(settings) == contents


@pytest.mark.parametrize("key", DATASET_CASES)
def test_dataset_key_changes_the_rows_or_the_schema(key):
    value, other_settings = DATASET_CASES[key]
    settings = {"train": "train.csv", "target": "Kept"} | other_settings
    contents = load_dataset_contents(override_values(settings, {key: value}))
    assert contents is not None
    assert contents != load_dataset_contents(settings)


def format_option(key):
    return "--" + key.removeprefix("read.").replace("_", "-")


def format_arguments(key, value):
    """Return the command-line arguments that set the dataset's `key` to `value`."""
    option = format_option(key)
    match value:
        case None:
            return []
        case True:
            return [option]
        case False:
            return [option.replace("--", "--no-")]
        case list():
            return [option, *value]
        case dict():
            ((name, entry),) = value.items()
            words = itertools.chain(*entry.items()) if isinstance(entry, dict) else [entry]
            return [option, name, *words]
    return [option, value]


@cache
def get_options_by_command():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", side_effect=sys.exit, autospec=True),
        pytest.raises(SystemExit) as exit_info,
    ):
        cli.main()
    root_parser = exit_info.value.code
    return {
        name: {
            action.option_strings[-1].replace("--no-", "--") for action in parser._actions[1:] if action.option_strings
        }
        for name, parser in root_parser._subparsers._group_actions[0].choices.items()
    }


INIT_KEYS = [key for key in DATASET_CASES if format_option(key) in get_options_by_command()["init"]]


@pytest.mark.parametrize("key", INIT_KEYS)
def test_init_option_is_written_to_params(key, tmp_path):
    value, other_settings = DATASET_CASES[key]
    settings = {"train": "train.csv", "target": "Kept"} | other_settings | {key: value}
    read_settings = settings.pop("read", {})
    settings |= {f"read.{name}": read_value for name, read_value in read_settings.items()}
    arguments = itertools.chain.from_iterable(itertools.starmap(format_arguments, settings.items()))
    with (
        mock.patch("stopwell.scaffold.init._set_up_git_and_dvc"),
        mock.patch("stopwell.scaffold.init.build_requirement_files", dict),
    ):
        run_cli("init", tmp_path / "study", "--quick", "--name", "d", "--time-limit", 600, *arguments)
    assert "\ntime_limit: 600 " in (tmp_path / "study/params.yaml").read_text()
    written = parse_dataset_settings((tmp_path / "study/params.yaml").read_text().replace("raw/d/", ""))
    assert override_values(written, {key: value}) == written


WITH_PATIENCE = {
    "stopping.max_steps": 60,
    "stopping.check_every": 2,
    "stopping.patience": 3,
    "training.learning_rate": 0.1,
}
PLAIN_DEFAULTS = {"defaults": "plain", "network.hidden": [128, 128], "network.dropout": 0.2, "training.batch_size": 64}
CLASSIC_POLICY = {"stopping.policy": "classic"}
CNN = {"dataset": "digits", "model": "cnn"}
BOOSTING = {"framework": "lightgbm", "model": "boosting"}
LINEAR = {"framework": "sklearn", "model": "linear"}
TEXT = {"dataset": "topics", "stopping.max_steps": 2}
# Each key's value, and the other settings that it needs.
EXPERIMENT_CASES = {
    "dataset": ("digits", {}),
    "framework": ("tensorflow", {}),
    "model": ("rnn", CNN),
    "seed": (1, {}),
    "seeds": (2, {}),
    "folds": (2, {}),
    "refit": (True, {}),
    "defaults": ("plain", {}),
    "test_augment": (2, CNN),
    "transformer": ("sklearn.preprocessing:Normalizer", {}),
    "callbacks": (["test_every_key:StopImmediately"], {}),
    "network.hidden": ([3], {}),
    "network.dropout": (0.6, {}),
    "network.l2": (0.5, {}),
    "network.init": ("he_normal", {}),
    "network.activation": ("tanh", {}),
    "network.batch_norm": (True, {}),
    "network.norm_after_activation": (True, {"network.batch_norm": True}),
    "network.waves": (0, {}),
    "network.members": (2, {}),
    "network.random_splits": (True, BOOSTING),
    "network.weakening": (9.0, LINEAR),
    "network.margin": (True, LINEAR),
    "network.stem": (4, CNN),
    "network.blocks": ([[4]], CNN),
    "network.block_dropout": (0.5, CNN),
    "network.cell": ("gru", CNN | {"model": "rnn"}),
    "network.leaves": (2, BOOSTING),
    "network.min_leaf_rows": (20, BOOSTING),
    "network.column_share": (0.3, BOOSTING),
    "network.row_share": (0.3, BOOSTING),
    "training.optimizer": ("rmsprop", {}),
    "training.loss": ("torch.nn:MultiMarginLoss", {}),
    "training.class_weights": ({"setosa": 9.0}, {}),
    "training.learning_rate": (0.1, {}),
    "training.batch_size": (8, {}),
    "training.schedule": ("cosine", CLASSIC_POLICY),
    "training.decay": (0.1, CLASSIC_POLICY | {"training.schedule": "exponential"}),
    "training.warmup_steps": (4, {}),
    "training.weight_decay": (0.9, {}),
    "training.momentum": (0.9, {"training.optimizer": "sgd"}),
    "training.clip_norm": (0.01, {"training.optimizer": "sgd"}),
    "training.label_smoothing": (0.3, {}),
    "training.precision": ("bf16", {}),
    "stopping.policy": ("classic", {}),
    "stopping.effort": (0.01, PLAIN_DEFAULTS | {"stopping.max_steps": 300, "training.learning_rate": 0.0001}),
    "stopping.give_back": (False, {"stopping.max_steps": 900}),
    "stopping.monitor": ("valid_accuracy", WITH_PATIENCE),
    "stopping.max_epochs": (1, {}),
    "stopping.max_steps": (3, {}),
    "stopping.max_minutes": (1e-9, {"stopping.max_steps": 900}),
    "stopping.check_every": (2, {}),
    "stopping.patience": (0, WITH_PATIENCE),
    "stopping.min_delta": (9.0, WITH_PATIENCE),
    "stopping.relative": (True, WITH_PATIENCE | {"stopping.min_delta": 0.05, "training.learning_rate": 0.01}),
    "stopping.baseline": (1e-9, WITH_PATIENCE),
    "stopping.min_epochs": (25, WITH_PATIENCE | {"stopping.patience": 0}),
    "stopping.target": (9.0, WITH_PATIENCE),
    "stopping.diverged_at": (1e-9, WITH_PATIENCE),
    "stopping.gl": (0.0, WITH_PATIENCE),
    "stopping.pq": (0.0, WITH_PATIENCE | {"stopping.patience": 99}),
    "stopping.up": (1, WITH_PATIENCE | {"stopping.patience": 99}),
    "stopping.strip": (2, WITH_PATIENCE | {"stopping.patience": 99, "stopping.up": 1}),
    "augment.rotate": (90, CNN),
    "augment.zoom": (0.5, CNN),
    "augment.shift": (0.5, CNN),
    "augment.flip": (True, CNN | {"augment.zoom": 0.1}),
    "text.weighting": ("presence", TEXT),
    "text.max_words": (9, TEXT),
    "text.min_texts": (9, TEXT),
    "text.ngrams": (1, TEXT),
    "text.characters": (False, TEXT),
    "table.bins": (4, {}),
    "table.scaling": ("standard", {}),
}


class StopImmediately:
    def on_batch_end(self, state):
        state.stop("halt")


def train_and_summarize(overrides):
    """Train with `overrides`, and return what each member did, without any field that only repeats a setting."""
    defaults = {"dataset": "iris", "framework": "torch", "model": "mlp", "stopping": {"max_steps": 6}}
    settings = override_values(defaults, overrides)
    splits = [load_splits(settings["dataset"])[name] for name in ("train", "valid")]
    experiment = Experiment(**settings).resolve_defaults(splits[0])
    folds = np.arange(sum(map(len, splits))) % 2 if experiment.folds else None
    with start_workers(TrainingData(splits, folds), 1, Resources(workers=1), {}, PATHS) as workers:
        training = train_experiment(experiment, workers, Observer())
    return [
        {
            "scores": result.scores.tobytes(),
            "weights": {name: array.tobytes() for name, array in result.weights.items()},
            "checked_steps": [point["step"] for point in result.member.curve],
        }
        for result in training.members + training.refits
    ]


@pytest.mark.parametrize("overrides", [{}, CNN, BOOSTING, LINEAR], ids=["mlp", "cnn", "boosting", "linear"])
def test_equal_experiment_settings_give_equal_training(overrides):
    assert train_and_summarize(overrides) == train_and_summarize(overrides)


@pytest.mark.parametrize("key", EXPERIMENT_CASES)
def test_experiment_key_changes_the_training(key):
    value, other_settings = EXPERIMENT_CASES[key]
    assert train_and_summarize(other_settings | {key: value}) != train_and_summarize(other_settings)


def test_encoder_revision_selects_the_commit():
    def get_model_info(name, revision, **_):
        files = [SimpleNamespace(rfilename=file, size=1) for file in ("config.json", "model.safetensors")]
        return SimpleNamespace(sha={None: "a" * 40, "v1": "b" * 40}[revision], siblings=files)

    with mock.patch("huggingface_hub.model_info", get_model_info):
        assert resolve_revision(Encoder(name="owner/model"))[0] == "a" * 40
        assert resolve_revision(Encoder(name="owner/model", revision="v1"))[0] == "b" * 40


PARAMS = """
datasets: {d: {train: raw/t.csv, target: Kept}}
experiments: {e: {dataset: d, framework: lightgbm, model: boosting, stopping: {max_steps: 30, check_every: 1}}}
sweeps: {e: {space: {network.l2: {low: 1, high: 900, log: true}}, search: optuna, trials: 2, prune: true, seed: 3}}
"""
REPLAY_ARGUMENTS = {
    "--monitor": ["valid_accuracy"],
    "--patience": [1],
    "--min-delta": [9],
    "--target": [9],
    "--minutes": [1],
    "--mode": ["max", "--monitor", "odd"],
    "--relative": ["--min-delta", 0.5],
}
SWEEP_ARGUMENTS = ["--trials", 3, "--no-prune", "--workers", 1, "--threads", 1]
READ_KEYS = [key for key in DATASET_CASES if key.startswith("read.")]


@pytest.fixture(scope="module")
def experiment_name(data_files):
    """The name of an experiment that has been trained."""
    Path("raw").mkdir()
    # `score` leaves out the rows that the model trained on, so these are in none of the other files.
    make_table(seed=2).to_csv("raw/t.csv", index=False)
    run_stages(PARAMS)
    return "e"


@pytest.mark.parametrize("key", READ_KEYS)
def test_predict_and_score_accept_read_option(experiment_name, key):
    value, other_settings = DATASET_CASES[key]
    file = "train.csv" if key == "read.header" else other_settings.get("train", "train.csv")
    arguments = format_arguments(key, value)
    run_cli("predict", experiment_name, file, *arguments, "--probabilities", "--output", "predictions.csv")
    assert pd.read_csv("predictions.csv").shape == (80, 4)
    assert "On 80 rows" in run_cli("score", experiment_name, file, *arguments)


@pytest.mark.parametrize("option", REPLAY_ARGUMENTS)
def test_replay_option_changes_the_table(option):
    curve = {"epoch": range(1, 31), "valid_loss": 1 / np.arange(1, 31), "seconds": np.arange(30) * 9}
    pd.DataFrame(curve | {"valid_accuracy": 0.5, "odd": 1.0}).to_csv("curve.csv", index=False)
    assert run_cli("replay", "curve.csv", option, *REPLAY_ARGUMENTS[option]) != run_cli("replay", "curve.csv")


def test_sweep_accepts_its_keys_and_options(experiment_name, monkeypatch):
    assert [key for key in (*Sweep.model_fields, *Range.model_fields) if not re.search(rf"\b{key}: ", PARAMS)] == []
    monkeypatch.setattr("stopwell.sweeps.command._update_split", lambda *_: None)
    assert "2 finished" in run_cli("sweep", experiment_name)
    assert "3 finished" in run_cli("sweep", experiment_name, *SWEEP_ARGUMENTS)


# These need other data, a whole study, a server or an encoder. Each pattern is the key as another test sets it.
KEYS_TESTED_ELSEWHERE = {
    "join": r"'--join', ",
    "id_format": r"'--id-format', ",
    "series": r"'--series', ",
    "horizon": r"'--horizon', \d",
    "seasons": r"'--seasons', \d",
    "table.history": r"table=\{'history': ",
    "network.name": r"name: \{TINY_FORECASTER",
    "network.revision": r"revision: \{revision",
    "network.context": r"context: \d",
    "time_limit": r"time_limit: \d",
    "submit": r"\w, submit: ",
    "tolerance": r"\w, tolerance: ",
    "blend.dataset": r"blends: \{+\w+: \{+dataset: ",
    "blend.of": r"blends: .*, of: \[",
    "stopping.mode": r"stopping: \{+.*\bmode: m",
    "text.strip": r"text=\{'strip': ",
    "table.max_categories": r"table=\{'max_categories': ",
    "table.statistics": r"table: \{+statistics: ",
    "table.integer_categories": r"table: \{+integer_categories: ",
    "table.derived": r"table: \{+derived: ",
    "table.dates": r"table: \{+dates: ",
    "network.args": r"network=\{'args': ",
    "network.depth": r"network=\{'depth': ",
    "network.max_combination": r"network=\{'max_combination': ",
    "network.monotone": r"network=\{'monotone': ",
    "network.tune": r"network: \{+tune: \d",
    "encoder.name": r"encoder: \{+name: ",
    "encoder.size": r"encoder: \{+name: .*, size: ",
    "encoder.components": r"encoder: \{+name: .*, components: ",
    "encoder.tokens": r"TEXT_ENCODER, .*\btokens=\d",
    "encoder.windows": r"TEXT_ENCODER, .*\bwindows=\d",
}
PANEL_KEYS = ("join", "id_format", "series", "horizon", "seasons")
"""The tests that `KEYS_TESTED_ELSEWHERE` finds for these pass them to `init`."""
OPTIONS_TESTED_ELSEWHERE = {
    "diff": ["--accept", "--check", "--json", "--md", "--study"],
    "explain": ["--row"],
    "predict": ["--history", "--images"],
    "promote": ["--alias", "--force", "--name"],
    "score": ["--images", "--labels", "--metric"],
    "sweep": ["--gpus", "--ray", "--retry", "--write"],
    "ui": ["--port"],
}
PATTERNS_TESTED_ELSEWHERE = KEYS_TESTED_ELSEWHERE | {
    f"{command} {option}": rf"'{command}', .*'{option}'"
    for command, options in OPTIONS_TESTED_ELSEWHERE.items()
    for option in options
}


def iter_test_sources(path):
    """Yield each test function in `path` with a statement on each line, followed by the string constants it uses."""
    statements = ast.parse(path.read_text(encoding="utf-8")).body
    constants = {
        ast.unparse(node.targets[0]): str(node.value.value)
        for node in statements
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    for node in statements:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
            yield "\n".join([ast.unparse(node), *(constants[name] for name in names & constants.keys())])


@cache
def read_other_tests():
    paths = [path for path in (REPOSITORY / "tests").glob("test_*.py") if path.name != Path(__file__).name]
    return [source.replace('"', "'") for path in paths for source in iter_test_sources(path)]


@pytest.mark.parametrize("key", PATTERNS_TESTED_ELSEWHERE)
def test_another_test_sets_the_key(key):
    pattern = PATTERNS_TESTED_ELSEWHERE[key]
    assert any(re.search(pattern, source) for source in read_other_tests()), f"no test function matches {pattern}"


def list_params_keys():
    classes_by_section = {
        "training": [Training],
        "stopping": [Stopping],
        "augment": [Augment],
        "text": [TextSettings],
        "table": [TableSettings],
        "network": [import_object(import_path) for import_path in FAMILIES.values()],
        "read": [ReadOptions],
        "encoder": [Encoder],
        "blend": [Blend],
    }
    keys = {*StudySettings.model_fields} - {"datasets", "experiments", "blends", "sweeps"}
    keys |= {*Dataset.model_fields, *Experiment.model_fields} - classes_by_section.keys()
    for section, settings_classes in classes_by_section.items():
        keys |= {f"{section}.{key}" for settings_class in settings_classes for key in settings_class.model_fields}
    return keys


def test_every_key_has_a_case():
    tested_keys = {*DATASET_CASES, *EXPERIMENT_CASES, "encoder.revision", *KEYS_TESTED_ELSEWHERE}
    assert list_params_keys() - tested_keys == set()


def test_every_option_has_a_case():
    read_options = [format_option(key) for key in READ_KEYS]
    options_tested_here = {
        "init": ["--name", "--quick", "--time-limit", *map(format_option, [*INIT_KEYS, *PANEL_KEYS])],
        "predict": ["--output", "--probabilities", *read_options],
        "replay": list(REPLAY_ARGUMENTS),
        "score": read_options,
        "sweep": [str(argument).replace("--no-", "--") for argument in SWEEP_ARGUMENTS],
    }
    for command, options in get_options_by_command().items():
        tested_options = {*options_tested_here.get(command, ()), *OPTIONS_TESTED_ELSEWHERE.get(command, ())}
        assert options - tested_options == set(), command
