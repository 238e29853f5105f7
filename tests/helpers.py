"""Small real datasets, backends and repositories for the tests."""

import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import requests
from PIL import Image
from ruamel.yaml import YAML

from stopwell import StopwellError
from stopwell.cli import options as cli
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.sources import SOURCES
from stopwell.data.splitting.holdout import split_dataset
from stopwell.records.schema import Schema
from stopwell.records.study_paths import StudyPaths
from stopwell.stages import blend, check, evaluate, fetch, report, submit, train
from stopwell.stages import split as split_stage
from stopwell.study.params import load_study
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment

PATHS = StudyPaths.from_current_directory()
REPOSITORY = Path(__file__).parents[1]
SHARED = REPOSITORY.parent / "shared"
TEXT_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
IMAGE_ENCODER = "timm/test_resnet.r160_in1k"
MARKUP_TEXT = "<img src=x onerror=a()> *b* | [c](d) `e`"
COMMAND_TIMEOUT_SECONDS = 600
WAIT_TIMEOUT_SECONDS = 120


@cache
def load_splits(source):
    """Return the splits of a built-in `source`, or of "topics", which is a synthetic text dataset."""
    if source != "topics":
        return split_dataset(SOURCES[source](), Dataset(source=source, valid=0.2))
    random = np.random.default_rng(0)
    labels = np.arange(600, dtype=np.int32) % 3
    texts = [
        " ".join([*(f"topic{label}n{n}" for n in random.integers(20, size=5)), *map("w{}".format, noise)])
        for label, noise in zip(labels, random.integers(4000, size=(600, 20)), strict=True)
    ]
    return split_dataset({"train": make_text_rows(texts, labels)}, Dataset(source="iris", valid=0.2))


def make_text_rows(texts, labels=None):
    labels = np.zeros(len(texts), np.int32) if labels is None else labels
    return Rows(Schema("classification", {"text": "text"}, ["a", "b", "c"]), pd.DataFrame({"text": texts}), labels)


class LoopHarness:
    """The training loop of one member, built as the train stage builds it."""

    def __init__(self, framework, source="iris", model="mlp", **settings):
        self.experiment = Experiment(dataset=source, framework=framework, model=model, **settings)
        rows = TrainingData([load_splits(source)["train"], load_splits(source)["valid"]])
        self.data = rows.prepare_subset(self.experiment.feature_config, "train")[0]
        self.valid = self.data.valid
        self._build_loop()

    def _build_loop(self, *callbacks):
        self.loop = make_loop(self.experiment, self.data, callbacks)
        self.backend = self.loop.backend
        self.batches = self.loop.batches

    def fit(self, *callbacks):
        """Run the loop to its end, and return it."""
        if callbacks:
            self._build_loop(*callbacks)
        list(self.loop.run())
        return self.loop

    def build_steps(self, first, count, rate=0.01):
        return self.batches.build_steps(first, np.full(count, rate), np.zeros(count))

    def train_steps(self, first, count, rate=0.01):
        """Train `count` steps from step `first` on, and return their losses."""
        return self.backend.train(self.build_steps(first, count, rate))["loss"]

    def compute_accuracy(self):
        return np.mean(self.backend.predict(self.valid[0]).argmax(axis=1) == self.valid[1])


def write_kaggle_digits(directory, train, test):
    """Write the competition's files with `train` and `test` rows of random pixels, and return the pixels."""
    images = np.random.default_rng(0).integers(256, size=(train + test, 784))
    table = pd.DataFrame(images).add_prefix("pixel")
    (directory / "digit-recognizer").mkdir()
    table[train:].to_csv(directory / "digit-recognizer/test.csv", index=False)
    table.insert(0, "label", np.arange(train + test) % 10)
    table[:train].to_csv(directory / "digit-recognizer/train.csv", index=False)
    return images


def make_png(color, size=(8, 8)):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, "PNG")
    return file.getvalue()


def arrays_equal(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def make_passenger_table(count, seed=0):
    """Return `count` rows with every column type. The target `Kept` depends on `Fare` and `Deck`."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "Ticket": [f"{seed:02}{row:04}_01" for row in range(count)],
            "Fare": random.uniform(5, 95, count).round(2),
            "Deck": random.choice(["upper", "lower", "stern"], count),
            "Alone": random.random(count) < 0.5,
            "Booked": pd.Timestamp("2024-01-13") + pd.to_timedelta(random.integers(300, size=count), "D"),
            "Age": np.where(random.random(count) < 0.2, np.nan, random.integers(18, 80, count)),
        }
    )
    return table.assign(Kept=table["Fare"] + 30 * (table["Deck"] == "upper") + random.normal(0, 8, count) > 60)


def run_stages(params=None, paths=PATHS):
    """Run the whole pipeline in this process, without DVC or MLflow. `params` replaces the text of params.yaml."""
    if params:
        paths.params_file.write_text(params)
    study = load_study(paths.params_file)
    with mock.patch.dict(os.environ, STOPWELL_TRACKING="off"):
        check.run(paths)
        for name in study.datasets:
            fetch.run(name, paths)
            split_stage.run(name, paths)
        for name in study.experiments:
            for stage in (train, evaluate, submit):
                stage.run(name, paths)
        for name in study.blends:
            blend.run(name, paths)
        report.run(paths)


def run_cli(*arguments):
    """Run `stopwell` in this process, and return its standard output."""
    with (
        mock.patch.object(sys, "argv", ["stopwell", *map(str, arguments)]),
        mock.patch.object(cli, "run_as_command", exit_on_error),
        mock.patch.dict(os.environ),
        redirect_stdout(io.StringIO()) as output,
    ):
        cli.main()
    return output.getvalue()


@contextmanager
def exit_on_error():
    """Act as `run_as_command`, without its changes to signals and the garbage collector, which would outlive a test."""
    try:
        yield
    except StopwellError as error:
        sys.exit(f"error: {error}")


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.2)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_server(command, port, cwd, path="health", **variables):
    """Run the server `command` on loopback, and yield its URI and its process once `path` responds."""

    def is_ready():
        assert server.poll() is None
        with suppress(requests.RequestException):
            return requests.get(f"{uri}/{path}", timeout=5).ok

    uri = f"http://127.0.0.1:{port}"
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **variables}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, start_new_session=True) as server:
        try:
            wait_until(is_ready)
            yield uri, server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


class Project:
    """A directory in which tests run commands."""

    def __init__(self, path):
        self.path = path

    def run(self, *command, fails=False, cwd=".", **variables):
        """Return the output of `command`, which must succeed or, with `fails`, fail. `variables` are exported."""
        process = subprocess.run(
            list(map(str, command)),
            cwd=self.path / cwd,
            env=os.environ | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
        assert bool(process.returncode) == fails, process.stdout
        return process.stdout

    def repro(self, *arguments, **variables):
        """Run `dvc repro`, keep its output in `output`, and return the stages that ran."""
        self.output = self.run("dvc", "repro", *arguments, **variables)
        return {line.split("'")[1] for line in self.output.splitlines() if line.startswith("Running stage")}

    def commit(self):
        self.run("git", "add", "-A")
        self.run("git", "commit", "-qm", "Change", "--allow-empty")

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        (self.path / name).write_text(text.replace(old, new, 1))

    def append_text(self, name, text):
        path = self.path / name
        path.write_text(path.read_text() + text)

    def read_json(self, name):
        return json.loads((self.path / name).read_text())

    def read_files(self, *patterns):
        contents = {str(path): path.read_bytes() for pattern in patterns for path in self.path.glob(pattern)}
        assert contents
        return contents

    def create_client(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.path / 'mlflow.db'}")

    def find_runs(self, name):
        """Return the MLflow runs with this `name`, newest first."""
        client = self.create_client()
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        return client.search_runs(experiments, f"attributes.run_name = '{name}'")


def init_study(table, directory, *options):
    """Save the passenger `table` as train.csv in `directory`, and return the study that `stopwell init` makes of it."""
    table.to_csv(directory / "train.csv", index=False)
    run_cli("init", directory / "study", "--train", directory / "train.csv", "--target", "Kept", "--quick", *options)
    return Project(directory / "study")


class RepositoryCopy(Project):
    """The working tree as a new git repository with no results, remote or cache."""

    def __init__(self, path, params=None):
        super().__init__(path)
        for name in ("src", "pipeline", "custom", "raw", ".dvc/plots"):
            shutil.copytree(REPOSITORY / name, path / name, ignore=shutil.ignore_patterns("*.egg-info"))
        names = ["dvc.yaml", "params.yaml", "constraints.txt", ".gitignore", ".dvcignore", ".dvc/config"]
        for name in [*names, ".dvc/.gitignore"]:
            shutil.copy(REPOSITORY / name, path / name)
        if params:
            (path / "params.yaml").write_text(params)
        self.run("git", "init", "-q", "-b", "main")
        self.commit()


def generate_params(directory, train, *options, **files):
    """Save the tables in raw/ of `directory`, and return the params.yaml that `stopwell init` writes for them."""
    paths = {name: f"raw/{name}.csv" for name in ("train", *files)}
    for name, table in {"train": train, **files}.items():
        table.to_csv(directory / paths[name], index=False)
    with mock.patch("stopwell.scaffold.init._set_up_git_and_dvc"), tempfile.TemporaryDirectory() as temporary:
        file_options = (argument for name, path in paths.items() for argument in (f"--{name}", directory / path))
        run_cli("init", Path(temporary, "d"), *file_options, *options)
        return Path(temporary, "d/params.yaml").read_text().replace("raw/d/", "raw/")


def parse_dataset_settings(params):
    return YAML(typ="safe").load(params)["datasets"]["d"]


def run_experiment(params, experiment="framework: lightgbm, model: boosting"):
    """Run only `experiment` on the dataset in `params`, and return its submission and its metrics."""
    run_stages(params.partition("\nexperiments:")[0] + f"\nexperiments: {{e: {{dataset: d, {experiment}}}}}")
    submission = pd.read_csv("submission.csv")
    return submission, json.loads(Path("results/e/metrics.json").read_text())


def count_rows(*splits, study=Path(), dataset="d"):
    summary = json.loads(StudyPaths(study).get_summary_file(dataset).read_text())
    return sum(summary[split]["rows"] for split in splits)
