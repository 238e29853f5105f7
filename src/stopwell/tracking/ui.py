"""`stopwell ui`: MLflow's UI on the project's store, on loopback."""

import os
import socket
from contextlib import suppress

from stopwell.core import layout
from stopwell.core.errors import StopwellError
from stopwell.core.secrets import redact_text
from stopwell.records.study_paths import StudyPaths
from stopwell.study.discovery import is_study
from stopwell.study.revisions import Revision
from stopwell.tracking import silence_mlflow
from stopwell.tracking.server import check_reachable, get_server_uri, translate_mlflow_errors
from stopwell.tracking.tags import DATASET_TAG, SCRIPTS_TAG, VIEW_TAG

HOST = "127.0.0.1"


def _format_addresses(server: str, use_shared_view: bool, paths: StudyPaths) -> str:
    """Return the address of each leaderboard of the study at `paths`. MLflow itself would open on generative AI."""
    directory = paths.directory if is_study(paths.directory) else paths.workspace_root
    datasets = Revision.from_directory(directory).get_section("datasets")
    query = "workflowType=machine_learning"
    addresses = {}
    with suppress(Exception):  # The list of experiments will do.
        check_reachable()
        from stopwell.tracking.store import Store

        for experiment in Store(paths).list_experiments():
            if experiment.tags.get(DATASET_TAG) in datasets or SCRIPTS_TAG in experiment.tags:
                addresses[experiment.name] = f"{server}/#/experiments/{experiment.experiment_id}/runs?{query}"
                if use_shared_view and VIEW_TAG in experiment.tags:
                    addresses[experiment.name] += f"&viewStateShareKey={VIEW_TAG.rpartition('.')[2]}"
    if len(addresses) > 1:
        return "\n".join(f"  {address}  ({name})" for name, address in addresses.items())
    default_address = f"{server}/#/experiments?{query}"
    return f"  {next(iter(addresses.values()), default_address)}"


def serve_ui(port: int, paths: StudyPaths) -> None:
    """Serve the UI on `port` until interrupted or, if the store is a server, print its addresses."""
    silence_mlflow()
    if uri := get_server_uri():
        addresses = _format_addresses(redact_text(uri, ()).rstrip("/"), use_shared_view=True, paths=paths)
        print(
            'MLFLOW_TRACKING_URI names a server. On its page, "Override saved view" keeps the leaderboard\'s columns. '
            f"The runs are at\n{addresses}"
        )
        return
    root = paths.project_root.resolve()
    if not layout.is_project(root):
        raise StopwellError("there is no project here. Run this in a study's directory, or in a script's repository.")
    try:
        listener = socket.create_server((HOST, port))
    except OSError, OverflowError:
        raise StopwellError(f"port {port} is not free. Choose another with --port.") from None
    with listener:
        addresses = _format_addresses(f"http://{HOST}:{port}", use_shared_view=False, paths=paths)
        print(f"The runs of {root} will be here in a moment. Ctrl-C ends this.\n{addresses}", flush=True)
        os.chdir(root)  # MLflow's server resolves its store and its artifacts against the working directory.
        with translate_mlflow_errors():
            from stopwell.tracking.ui_server import run_server

            run_server(listener, StudyPaths(root))
