"""Tiny projects and snapshots for the tests of what Stopwell writes to MLflow, all in the test's own process."""

import os
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import mlflow
from mlflow.entities import ViewType

from helpers import Project, make_passenger_table, run_cli, run_stages
from stopwell import track

PARAMS = """\
datasets: {d: {train: raw/t.csv, target: Kept}}
experiments:
  trees: {dataset: d, framework: lightgbm, model: boosting, stopping: {max_steps: 40}}
"""


@contextmanager
def enter_project(project, uri=""):
    """Work in `project` with the store at `uri`, and undo what connecting to it does to this process."""
    variables = {"MLFLOW_TRACKING_URI": uri, "STOPWELL_TRACKING": "off", "STOPWELL_WORKERS": "1"}
    with chdir(project.path), mock.patch.dict(os.environ, variables), warnings.catch_warnings():
        try:
            yield
        finally:
            mlflow.set_tracking_uri(None)


def run_command(project, *arguments, uri=""):
    """Run a command in `project`. Its stages ran without DVC, so no dvc.lock says which outputs are current."""
    with (
        enter_project(project, uri),
        mock.patch("stopwell.tracking.promotion.list_current_parts", lambda *_: ["evaluation"]),
        mock.patch("stopwell.tracking.sync.list_current_parts", lambda *_: ["evaluation"]),
        mock.patch("stopwell.tracking.mirrors.experiments.attach_figures"),
    ):
        return run_cli(*arguments)


def create_repository(path):
    path.mkdir(parents=True)
    project = Project(path)
    project.run("git", "init", "-q", "-b", "main")
    return project


def train_study(project, params=PARAMS, seed=0):
    with enter_project(project):
        Path("raw").mkdir(exist_ok=True)
        Path("dvc.yaml").write_text("# python -m stopwell.template\nstages: {}\n")
        make_passenger_table(150, seed).to_csv("raw/t.csv", index=False)
        run_stages(params)
    return project


def track_script(project, name="net", **params):
    with enter_project(project), track(name, params) as run:
        run.log(0, train_loss=1.0)
        run.score("valid", ids=range(40), labels=[0, 1] * 20, predictions=[0, 1] * 19 + [1, 1])
    return project


def take_snapshot(client, experiment_ids):
    """Return all that MLflow holds on these experiments and their runs and models."""
    return [
        [str(client.get_experiment(experiment_id).to_proto()) for experiment_id in experiment_ids],
        [repr(run.to_dictionary()) for run in client.search_runs(experiment_ids, run_view_type=ViewType.ALL)],
        [(model.tags, len(model.metrics or ())) for model in client.search_logged_models(experiment_ids)],
    ]
