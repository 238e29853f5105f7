"""python -m benchmarks.team

The set-up of docs/teams.md on real servers on loopback. One clone trains and pushes; another pulls, retrains nothing
and sees the runs. Needs the `team` extra, and PostgreSQL's `initdb` and `postgres` and SeaweedFS's `weed` on the path.
"""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.harness import create_study, time_command

PARAMS = {
    "datasets": {"iris": {"source": "iris"}},
    "experiments": {"mlp": {"dataset": "iris", "framework": "torch", "model": "mlp", "seeds": 2}},
}
DATABASE_PORT = 15432
S3_PORT = 18333
MLFLOW_PORT = 15000
DATABASE_USER = "postgres" if os.geteuid() == 0 else None
"""PostgreSQL refuses to run as root."""


@contextmanager
def run_server(command: str, port: int, directory: Path, user: str | None = None) -> Iterator[None]:
    with (directory / f"{port}.log").open("w") as log:
        process = subprocess.Popen(
            command.split(), cwd=directory, stdout=log, stderr=log, user=user, start_new_session=True
        )
    try:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            time.sleep(0.2)
        else:
            sys.exit((directory / f"{port}.log").read_text())
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def start_servers(stack: ExitStack, directory: Path, password: str) -> None:
    import boto3

    directory.chmod(0o777)
    (directory / "password").write_text(password)
    initdb = ["initdb", "-D", "pg", "-U", "mlflow", "--pwfile", "password", "-A", "scram-sha-256"]
    subprocess.run(initdb, cwd=directory, user=DATABASE_USER, check=True, capture_output=True)
    stack.enter_context(
        run_server(
            f"postgres -D pg -p {DATABASE_PORT} -h 127.0.0.1 -k {directory}", DATABASE_PORT, directory, DATABASE_USER
        )
    )
    keys = {"accessKey": "team", "secretKey": password}
    identity = {"name": "team", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    weed = "weed server -dir . -ip 127.0.0.1 -ip.bind 127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB 64"
    stack.enter_context(run_server(f"{weed} -s3 -s3.port {S3_PORT} -s3.config s3.json", S3_PORT, directory))
    os.environ.update(AWS_ACCESS_KEY_ID="team", AWS_SECRET_ACCESS_KEY=password, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", MLFLOW_S3_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}")
    boto3.client("s3", endpoint_url=os.environ["MLFLOW_S3_ENDPOINT_URL"]).create_bucket(Bucket="team")
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    os.environ["MLFLOW_BACKEND_STORE_URI"] = (
        f"postgresql+psycopg2://mlflow:{password}@127.0.0.1:{DATABASE_PORT}/postgres"
    )
    command = f"mlflow server --port {MLFLOW_PORT} --workers 1 --artifacts-destination s3://team/mlflow"
    stack.enter_context(run_server(command, MLFLOW_PORT, directory))
    del os.environ["MLFLOW_BACKEND_STORE_URI"]
    os.environ["MLFLOW_TRACKING_URI"] = f"http://me:{password}@127.0.0.1:{MLFLOW_PORT}"


def main() -> None:
    password = secrets.token_hex(12)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        first_clone = stack.enter_context(create_study(params=PARAMS))
        second_clone = directory / "second"
        start_servers(stack, directory, password)
        push_script = f"""
            dvc remote add -d team s3://team/dvc
            dvc remote modify team endpointurl http://127.0.0.1:{S3_PORT}
            dvc repro
            dvc push --run-cache
            git add . && git -c user.name=First -c user.email=first@example.com commit -qm Train
            git clone -q . {second_clone}"""
        pull_script = "dvc pull --run-cache; dvc repro; stopwell sync"
        push_log = time_command("sh", "-ec", push_script, cwd=first_clone).output
        pull_log = time_command("sh", "-ec", pull_script, cwd=second_clone).output
        logs = [push_log, pull_log]

        import mlflow

        runs = mlflow.search_runs(experiment_names=["iris"], output_format="list")
        (parent,) = (run for run in runs if run.info.run_name == "mlp")
        predictions = mlflow.pyfunc.load_model(parent.data.tags["model_uri"]).predict([[5.0, 3.4, 1.5, 0.2]])
        git_history = time_command("git", "log", "-p", cwd=first_clone).output
        submissions = {(clone / "submission.csv").read_text() for clone in (first_clone, second_clone)}
        checks = {
            "the second clone ran only the report": re.findall("Running stage '(.*)'", pull_log) == ["report"],
            "it has the same submission": len(submissions) == 1,
            "it added nothing to MLflow": "none needed" in pull_log and "warning" not in "".join(logs),
            "MLflow holds one finished run and its two members": [run.info.status for run in runs] == ["FINISHED"] * 3,
            "the model loads from the server": predictions.tolist() == ["setosa"],
            "no log, tag or commit holds the password": password not in repr([logs, git_history, *runs]),
        }
    for name, passed in checks.items():
        print("yes" if passed else "NO ", name)
    sys.exit(0 if all(checks.values()) else "\n".join(logs))


if __name__ == "__main__":
    main()
