"""MLflow's server, with an index page that makes the leaderboard the browser's own view of each experiment.

MLflow applies a shared view only until the next reload or Back. It then falls back on the view in the browser's local
storage, which only a page of the same origin can set.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn
from jinja2.utils import htmlsafe_json_dumps
from mlflow.server import app as flask_app
from mlflow.server import constants
from mlflow.server.fastapi_app import create_fastapi_app

from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.leaderboard_view import parse_view
from stopwell.tracking.store import Store
from stopwell.tracking.tags import VIEW_TAG

# A view is applied once, so the user's own changes last until the leaderboard's columns change.
SCRIPT = """<script>
for (const [id, view] of Object.entries(%s)) {
  const stateKey = `MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`;
  if (localStorage.getItem(`stopwell.view.${id}`) !== JSON.stringify(view)) {
    localStorage.setItem(stateKey, JSON.stringify({...JSON.parse(localStorage.getItem(stateKey)), ...view}));
    localStorage.setItem(`stopwell.view.${id}`, JSON.stringify(view));
  }
}
// A run's page would otherwise switch to the layout for generative AI.
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
// The assistant's panel, which opens on a first visit, would cover the scores.
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
</script>"""


def render_index(store: Store) -> str:
    views = {}
    for experiment in store.list_experiments():
        with suppress(KeyError, ValueError):  # It has no view, or the user has replaced it with a compressed one.
            views[experiment.experiment_id] = parse_view(experiment.tags[VIEW_TAG])
    page = Path(flask_app.static_folder, "index.html").read_text(encoding="utf-8")
    return page.replace("</head>", f"{SCRIPT % str(htmlsafe_json_dumps(views))}</head>", 1)


def run_server(listener: socket.socket, paths: StudyPaths) -> None:
    """Serve the project's store on `listener`, with the settings of a bare `mlflow ui` but without its job queue."""
    store = Store(paths)
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: store.uri,
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: "./mlartifacts",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    flask_app.view_functions["serve"] = lambda: render_index(store)
    uvicorn.Server(uvicorn.Config(create_fastapi_app(), log_level="warning")).run([listener])
