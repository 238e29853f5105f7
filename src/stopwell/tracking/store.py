"""Open the project's MLflow store, and find the experiments and runs in it that belong to the project."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir
from functools import cached_property, partial
from itertools import count

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Experiment, LoggedModel, Run, ViewType
from mlflow.store.entities import PagedList
from mlflow.tracking._tracking_service.utils import _SERVER_ARTIFACT_ROOT_ENV_VAR

from stopwell.core import layout
from stopwell.core.errors import StopwellError
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.database import DATABASE, format_artifact_root, format_database_uri, prepare_database
from stopwell.tracking.leaderboard_view import format_view
from stopwell.tracking.legacy_runs import adopt_legacy_runs
from stopwell.tracking.project import Project, load_project
from stopwell.tracking.runs import CURVE_PREFIX
from stopwell.tracking.tags import DATASET_TAG, KEY_TAG, LOCAL_TAG, PROJECT_TAG, REMOTE_TAG, SCRIPTS_TAG, VIEW_TAG


class Store:
    """The store at `MLFLOW_TRACKING_URI`, or else the one that a bare `mlflow ui` opens in the project's root.

    Every write goes to a run or an experiment that this class returned, so other projects' are never changed.
    """

    def __init__(self, paths: StudyPaths) -> None:
        self.root = paths.project_root.resolve()
        self.uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        self.is_local = self.uri in ("", f"sqlite:///{DATABASE}", format_database_uri(self.root / DATABASE))
        if self.is_local:
            self.uri = prepare_database(self.root)
            os.environ[_SERVER_ARTIFACT_ROOT_ENV_VAR] = format_artifact_root(self.root)
        # MLflow resolves relative paths, such as its default mlruns/, when a store is first opened.
        with chdir(self.root):
            mlflow.set_tracking_uri(self.uri)
            self.client = MlflowClient()
        self._has_adopted_runs = False

    @cached_property
    def _project(self) -> Project | None:
        needs_id = not self.is_local or (self.root / layout.PROJECT_ID).exists()
        return load_project(self.root) if needs_id else None

    @property
    def owner_tags(self) -> dict[str, str]:
        """The tags that mark an experiment or a registered model as this project's."""
        return self._project.tags if self._project and not self.is_local else {LOCAL_TAG: "true"}

    def is_owner(self, tags: Mapping[str, str]) -> bool:
        """Return whether the experiment or registered model with these `tags` is this project's."""
        return (self.is_local and LOCAL_TAG in tags) or bool(self._project and self._project.matches(tags))

    def list_experiments(self, view_type: int = ViewType.ACTIVE_ONLY) -> list[Experiment]:
        """Return this project's experiments, oldest first."""
        if not self._has_adopted_runs:
            self._adopt_legacy_runs()
        condition = None if self.is_local else f"tags.`{PROJECT_TAG}` = '{self.owner_tags[PROJECT_TAG]}'"
        candidates: list[Experiment] = _read_pages(
            partial(self.client.search_experiments, view_type, filter_string=condition)
        )
        experiments = [experiment for experiment in candidates if self.is_owner(experiment.tags)]
        if not self.is_local and len({experiment.tags.get(REMOTE_TAG) for experiment in experiments} - {None}) > 1:
            # This copy has no remote, and several projects share its id.
            experiments = [experiment for experiment in experiments if REMOTE_TAG not in experiment.tags]
        return sorted(experiments, key=lambda experiment: experiment.creation_time or 0)

    def _adopt_legacy_runs(self) -> None:
        experiments: list[Experiment] = _read_pages(self.client.search_experiments)
        unowned_ids = [
            experiment.experiment_id
            for experiment in experiments
            if PROJECT_TAG not in experiment.tags and not self.is_owner(experiment.tags)
        ]
        runs = self._search_runs(unowned_ids, f"tags.`{KEY_TAG}` != ''")
        adopt_legacy_runs(self.client, runs, self.root, self.is_local, self.owner_tags)
        self._has_adopted_runs = True

    def open_experiment(self, dataset: str | None) -> str:
        """Return the id of the experiment for the runs on `dataset`, or for scripts if it is None."""
        key, value = (DATASET_TAG, dataset) if dataset else (SCRIPTS_TAG, "true")
        experiments = (experiment for experiment in self.list_experiments() if experiment.tags.get(key) == value)
        experiment = next(experiments, None) or self._create_experiment(dataset, key, value)
        for tag in ({key: value} | self.owner_tags).items() - experiment.tags.items():
            self.client.set_experiment_tag(experiment.experiment_id, *tag)
        return experiment.experiment_id

    def _create_experiment(self, dataset: str | None, key: str, value: str) -> Experiment:
        """Use the first name that is free, since a deleted experiment or another project's may hold the usual one."""
        # Without its kind, the UI opens an experiment on the pages for generative AI.
        tags = {"mlflow.experimentKind": "custom_model_development", VIEW_TAG: format_view([]), key: value}
        names = self._generate_names(dataset or self.root.name or "scripts")
        while True:
            name = next(names)
            try:
                return self.client.get_experiment(self.client.create_experiment(name, tags=tags | self.owner_tags))
            except mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            for experiment in self.list_experiments():  # A concurrent run of this project may have created it.
                if experiment.name == name and experiment.tags.get(key, value) == value:
                    return experiment

    def _generate_names(self, name: str) -> Iterator[str]:
        qualifier = "" if self.is_local or name == self.root.name else self.root.name
        if mlflow.utils.uri.is_databricks_uri(self.uri):
            name = f"/Users/{_fetch_databricks_user(self.uri)}/{name}"
        yield name
        if qualifier:
            yield f"{name} ({qualifier})"
        for number in count(2):
            yield f"{name} ({f'{qualifier} {number}'.strip()})"

    def find_runs(self, condition: str) -> list[Run]:
        """Return the runs in this project's experiments that match the MLflow filter `condition`, newest first."""
        return self._search_runs([experiment.experiment_id for experiment in self.list_experiments()], condition)

    def list_models(self) -> list[LoggedModel]:
        """Return the logged models in this project's experiments."""
        experiment_ids = [experiment.experiment_id for experiment in self.list_experiments()]
        return _read_pages(partial(self.client.search_logged_models, experiment_ids)) if experiment_ids else []

    def _search_runs(self, experiment_ids: list[str], condition: str) -> list[Run]:
        return _read_pages(partial(self.client.search_runs, experiment_ids, condition)) if experiment_ids else []


def _read_pages[Item](search: Callable[..., PagedList[Item]]) -> list[Item]:
    page = search()
    items = list(page)
    while page.token:
        page = search(page_token=page.token)
        items += page
    return items


def _fetch_databricks_user(uri: str) -> str:
    """On Databricks, an experiment's name is an absolute path in the workspace."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    return http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET").json()["userName"]


def read_curve(run_id: str, paths: StudyPaths) -> list[dict[str, float | None]]:
    """Return the metrics of any run by step, each point with the seconds since the run began."""
    if not os.environ.get("MLFLOW_TRACKING_URI") and not (paths.project_root / DATABASE).exists():
        raise StopwellError("there is no MLflow store here. Run this in the project, or set MLFLOW_TRACKING_URI.")
    client = Store(paths).client
    try:
        run = client.get_run(run_id)
    except mlflow.MlflowException:
        raise StopwellError(f"the MLflow store has no run {run_id}, or cannot be reached.") from None
    names = [name for name in run.data.metrics if name.startswith(CURVE_PREFIX)] or run.data.metrics
    points: dict[int, dict[str, float | None]] = {}
    for name in names:
        for metric in sorted(client.get_metric_history(run_id, name), key=lambda metric: metric.timestamp):
            seconds = (metric.timestamp - run.info.start_time) / 1000
            point = points.setdefault(metric.step, {"step": metric.step, "seconds": seconds})
            point[name.removeprefix(CURVE_PREFIX)] = metric.value
    return [points[step] for step in sorted(points)]
