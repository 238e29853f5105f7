"""python -m benchmarks.metric_writes

Measure the CPU time of writing curve points to a SQLite store, through MLflow's `log_batch` and through one INSERT
into its metrics table. Imports, the creation of the store and the first call of each method are excluded.

Median and range of 3, with MLflow 3.19 on one thread of a shared AMD EPYC:

| Points  | log_batch, CPU seconds | INSERT, CPU seconds |
|---------|------------------------|---------------------|
| 1,000   | 0.12 (0.12 to 0.12)    | 0.03 (0.03 to 0.03) |
| 10,000  | 0.92 (0.72 to 1.04)    | 0.15 (0.11 to 0.39) |
| 100,000 | 11.1 (11.1 to 11.6)    | 1.82 (1.66 to 1.92) |
"""

import tempfile
import time
from collections.abc import Callable

from mlflow import MlflowClient
from mlflow.entities import Metric

from benchmarks.harness import format_median_range, print_table
from stopwell.tracking.bulk_metrics import log_metrics

POINT_COUNTS = (1_000, 10_000, 100_000)
REPEAT_COUNT = 3


def measure_cpu_seconds(client: MlflowClient, write: Callable[..., object], point_count: int) -> float:
    run_id = client.create_run("0").info.run_id
    metrics = [Metric("curve/loss", 1 / (step + 1), 0, step) for step in range(point_count)]
    start = time.process_time()
    write(client, run_id, metrics)
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        client = MlflowClient(f"sqlite:///{directory}/mlflow.db")
        writers = (MlflowClient.log_batch, log_metrics)
        for write in writers:
            measure_cpu_seconds(client, write, POINT_COUNTS[0])
        table = []
        for point_count in POINT_COUNTS:
            seconds = [
                [measure_cpu_seconds(client, write, point_count) for _ in range(REPEAT_COUNT)] for write in writers
            ]
            table.append([f"{point_count:,}", *(format_median_range(values, ".3f") for values in seconds)])
        print_table(table, "Points", "log_batch, CPU seconds", "INSERT, CPU seconds")
