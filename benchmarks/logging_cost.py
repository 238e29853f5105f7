"""python -m benchmarks.logging_cost [points] [minute]

What `stopwell.track` costs a script: 100,000 points beside DVCLive and MLflow's own client, and a minute of training
with and without it. Each is a whole process in a new git repository, with the wait for the store at its end.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import CommandResult, print_table, time_command

POINT_COUNT = 100_000
SAMPLE_POINT_COUNT = 2000
"""The points that each of `SLOW_LOGGERS` writes. Its time is extrapolated, with its start-up counted once."""
LOGGERS = {
    "Stopwell, with MLflow": """
import stopwell
with stopwell.track("net") as run:
    for step in range(POINT_COUNT):
        run.log(step, loss=1 / (step + 1))
""",
    "DVCLive, as its manual has it": """
from dvclive import Live
with Live(save_dvc_exp=False) as live:
    for step in range(POINT_COUNT):
        live.log_metric("loss", 1 / (step + 1))
        live.next_step()
""",
    "DVCLive, without next_step": """
from dvclive import Live
with Live(save_dvc_exp=False) as live:
    for step in range(POINT_COUNT):
        live.step = step
        live.log_metric("loss", 1 / (step + 1))
""",
    "MLflow, log_metric": """
import mlflow
with mlflow.start_run():
    for step in range(POINT_COUNT):
        mlflow.log_metric("loss", 1 / (step + 1), step)
""",
    "MLflow, one log_batch": """
import mlflow
from mlflow.entities import Metric
with mlflow.start_run() as run:
    metrics = [Metric("loss", 1 / (step + 1), 0, step) for step in range(POINT_COUNT)]
    mlflow.MlflowClient().log_batch(run.info.run_id, metrics)
""",
}
SLOW_LOGGERS = ("DVCLive, as its manual has it", "MLflow, log_metric")
TRAINING_SCRIPT = """
import os, time, torch, stopwell
torch.set_num_threads(1)
inputs = torch.randn(256, 784)
labels = torch.randint(10, (256,))
model = torch.nn.Sequential(torch.nn.Linear(784, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
start = time.monotonic()
training_seconds = 0
step = 0
with stopwell.track("net") as run:
    while training_seconds < 60:
        step_start = time.thread_time()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        training_seconds += time.thread_time() - step_start
        step += 1
        run.log(step, loss=loss)
    run.score("valid", ids=range(256), labels=labels, logits=model(inputs))
overhead = (time.monotonic() - start) / training_seconds - 1
print(100 * overhead, os.times().children_user + os.times().children_system, step)
"""
"""Its overhead is all wall time beyond the steps' CPU time, which does not depend on the machine's varying speed."""


def time_script(script: str) -> CommandResult:
    with tempfile.TemporaryDirectory() as directory:
        repository = Path(directory)
        author = ["-c", "user.name=a", "-c", "user.email=a@a"]
        time_command("git", "init", "-q", cwd=repository)
        time_command("git", *author, "commit", "--allow-empty", "-m", "a", cwd=repository)
        (repository / "train.py").write_text(script)
        variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "DVC_NO_ANALYTICS": "1"}
        return time_command(sys.executable, "train.py", cwd=repository, env=variables)


def time_logger(name: str, point_count: int) -> float:
    return time_script(f"POINT_COUNT = {point_count}\n{LOGGERS[name]}").seconds


def estimate_logger_seconds(name: str) -> float:
    if name not in SLOW_LOGGERS:
        return time_logger(name, POINT_COUNT)
    startup_seconds = time_logger(name, 1)
    sample_seconds = time_logger(name, SAMPLE_POINT_COUNT) - startup_seconds
    return startup_seconds + sample_seconds * POINT_COUNT / SAMPLE_POINT_COUNT


def compare_loggers() -> None:
    seconds_by_logger = {name: estimate_logger_seconds(name) for name in LOGGERS}
    stopwell_seconds = seconds_by_logger["Stopwell, with MLflow"]
    rows = [
        [name, f"{seconds:.1f}", f"{stopwell_seconds / seconds:.2f}"] for name, seconds in seconds_by_logger.items()
    ]
    print_table(rows, "Logger", "Seconds", "Stopwell / logger")


def measure_training_overhead() -> None:
    row = [f"{float(figure):.5g}" for figure in time_script(TRAINING_SCRIPT).output.split()[-3:]]
    print_table([row], "Percent added", "CPU seconds of the process that writes to MLflow", "Points")


PARTS = {"points": compare_loggers, "minute": measure_training_overhead}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
