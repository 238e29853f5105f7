"""Several projects on one real MLflow server: each changes only what it made."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from mlflow import MlflowClient

from helpers import Project, find_free_port, start_server
from mlflow_stores import PARAMS, create_repository, run_command, take_snapshot, track_script, train_study

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shared store")]


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    port = find_free_port()
    directory = create_repository(tmp_path_factory.mktemp("server") / "store").path
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", "1"]
    with start_server(command, port, directory) as (address, _):
        yield address


@pytest.fixture
def client(uri):
    return MlflowClient(uri, uri)


def list_experiment_ids(client, project):
    project_id = (project.path / ".stopwell-id").read_text().strip()
    experiments = client.search_experiments(filter_string=f"tags.`stopwell.project` = '{project_id}'")
    return sorted(experiment.experiment_id for experiment in experiments)


def list_states(client, project):
    runs = client.search_runs(list_experiment_ids(client, project))
    return sorted((run.data.tags["stopwell.name"], run.data.tags["current"]) for run in runs)


def test_two_projects_from_one_template_leave_each_other_unchanged(uri, client, tmp_path):
    """They have the same directory name, dataset, params and data, so even their record keys are equal."""
    first = track_script(train_study(create_repository(tmp_path / "first/project")))
    run_command(first, "promote", uri=uri)
    run_command(first, "sync", uri=uri)
    first.commit()
    second = Project(shutil.copytree(first.path, tmp_path / "second/project"))
    first_ids = list_experiment_ids(client, first)
    first_snapshot = take_snapshot(client, first_ids)

    run_command(second, "sync", uri=uri)
    track_script(train_study(second, PARAMS.replace("40", "20")), width=2)
    run_command(second, "sync", uri=uri)
    for options in ([], ["--force"], ["--force", "--name", "d"]):
        with pytest.raises(SystemExit, match="belongs to another project"):
            run_command(second, "promote", *options, uri=uri)
    assert "version 1 of second" in run_command(second, "promote", "--name", "second", uri=uri)
    assert take_snapshot(client, first_ids) == first_snapshot
    assert [version.version for version in client.search_model_versions("name = 'd'")] == ["1"]
    assert list_states(client, second) == [("net", "false"), ("net", "true"), ("trees", "false"), ("trees", "true")]

    second_ids = list_experiment_ids(client, second)
    second_snapshot = take_snapshot(client, second_ids)
    run_command(track_script(first, width=3), "sync", uri=uri)
    assert take_snapshot(client, second_ids) == second_snapshot
    assert list_states(client, first) == [("net", "false"), ("net", "true"), ("trees", "true")]


def test_renamed_directory_and_shallow_clone_log_to_the_same_experiment(uri, client, tmp_path):
    project = track_script(create_repository(tmp_path / "before"))
    run_command(project, "sync", uri=uri)
    project.commit()
    renamed = Project(project.path.rename(tmp_path / "after"))
    run_command(track_script(renamed, width=2), "sync", uri=uri)
    renamed.run("git", "clone", "-q", "--depth", 1, renamed.path.as_uri(), "../clone")
    run_command(track_script(Project(tmp_path / "clone"), width=3), "sync", uri=uri)
    assert len(list_experiment_ids(client, renamed)) == 1
    assert list_states(client, renamed) == [("net", "false"), ("net", "false"), ("net", "true")]


def test_users_experiment_of_the_same_name_is_unchanged(uri, client, tmp_path):
    experiment_id = client.create_experiment("taken")
    client.create_run(experiment_id, run_name="net")
    snapshot = take_snapshot(client, [experiment_id])
    project = track_script(create_repository(tmp_path / "taken"))
    run_command(project, "sync", uri=uri)
    assert take_snapshot(client, [experiment_id]) == snapshot
    assert [client.get_experiment(item).name for item in list_experiment_ids(client, project)] == ["taken (2)"]


def test_untagged_runs_are_adopted_only_by_the_project_that_has_their_commit(uri, client, tmp_path):
    project = create_repository(tmp_path / "legacy")
    project.commit()
    experiment_id = client.create_experiment("legacy")
    run_ids = []
    for commit in (project.run("git", "rev-parse", "HEAD").strip(), "f" * 40):
        tags = {"stopwell.key": commit, "stopwell.record": "old", "study": ".", "current": "true"}
        tags |= {"mlflow.source.name": "train.py", "mlflow.source.git.commit": commit}
        run_ids.append(client.create_run(experiment_id, tags=tags, run_name="net").info.run_id)
    foreign_run = client.get_run(run_ids[1]).to_dictionary()
    run_command(track_script(project), "sync", uri=uri)
    assert list_experiment_ids(client, project) == [experiment_id]
    assert client.get_run(run_ids[0]).data.tags["current"] == "false"
    assert client.get_run(run_ids[1]).to_dictionary() == foreign_run


@contextmanager
def serve_fake_databricks(uri):
    """Pass requests on to the MLflow server at `uri`, with Databricks' rule that experiment names are paths."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.endswith("/scim/v2/Me"):
                status, content = 200, b'{"userName": "me@example.com"}'
            elif self.path.endswith("/experiments/create") and not json.loads(body)["name"].startswith("/"):
                status, content = 400, b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "not an absolute path"}'
            else:
                headers = {"Content-Type": "application/json"}
                response = requests.request(self.command, uri + self.path, data=body, headers=headers, timeout=60)
                status, content = response.status_code, response.content
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_experiment_on_databricks_is_in_the_users_directory(uri, client, tmp_path, monkeypatch):
    project = track_script(create_repository(tmp_path / "bricks"))
    with serve_fake_databricks(uri) as host:
        monkeypatch.setenv("DATABRICKS_HOST", host)
        monkeypatch.setenv("DATABRICKS_TOKEN", "dummy-value")
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
        run_command(project, "sync", uri="databricks")
    (experiment_id,) = list_experiment_ids(client, project)
    assert client.get_experiment(experiment_id).name == "/Users/me@example.com/bricks"
    assert list_states(client, project) == [("net", "true")]


SLOW_UPLOAD = """
import os, socket, threading, time, requests
from stopwell.tracking import watchdog

watchdog.SERVER_STALL_TIMEOUT_SECONDS = 1.5
watchdog.MIN_BUSY_FRACTION = watchdog.MIN_BYTES_PER_SECOND = float("inf")
sent_blocks = []

def generate_blocks():
    for index in range(20):
        time.sleep(0.15)
        sent_blocks.append(index)
        yield b"block"

with socket.create_server(("127.0.0.1", 0)) as silent_server:
    os.environ["MLFLOW_TRACKING_URI"] = uri = f"http://127.0.0.1:{silent_server.getsockname()[1]}"
    threading.Thread(target=requests.put, args=(uri, generate_blocks()), daemon=True).start()
    watchdog.Watchdog().wait_for_stall(1)
    print(len(sent_blocks), flush=True)
    os._exit(0)
"""


def test_watchdog_times_out_only_after_a_slow_upload_ends():
    output = subprocess.check_output([sys.executable, "-c", SLOW_UPLOAD], env=os.environ, text=True, timeout=60)
    assert output.strip() == "20"
