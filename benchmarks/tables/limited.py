"""STOPWELL_DATA=... AUTOGLUON_PYTHON=... python -m benchmarks.tables.limited SECONDS [TABLE...]

`stopwell.fit` beside AutoGluon's `best` preset, one after the other, under the same time limit and on the same cores.
Stopwell's wall time is that of the call. AutoGluon's is that of its process, which includes imports and the test rows.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness import (
    get_submitted_name,
    print_progress,
    print_table,
    read_metrics,
    run_in_new_process,
    time_command,
)
from benchmarks.tables.run import HELD_OUT_TABLES, get_task_and_metric
from benchmarks.time_limit import resolve_dataset_keys, time_fit


def measure_table(name: str, time_limit: float) -> tuple[list[str], float]:
    """Return the row of the table `name`, and Stopwell's test error over AutoGluon's."""
    task, metric = get_task_and_metric(name)
    keys = resolve_dataset_keys(name) | {"task": task, "metric": metric}
    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory, "study")
        seconds = run_in_new_process(time_fit, keys, time_limit, study)
        error = read_metrics(study, get_submitted_name(study))["test"][metric]
    script = Path(__file__).with_name("autogluon_peer.py")
    peer = time_command(os.environ["AUTOGLUON_PYTHON"], script, keys["train"], keys["test"], task, 0, time_limit)
    peer_error = float(peer.output.split()[-1])
    ratio = error / peer_error
    row = [name, f"{error:.4g}", f"{seconds:.0f}", f"{peer_error:.4g}", f"{peer.seconds:.0f}", f"{ratio:.3f}"]
    print_progress(row)
    return row, ratio


if __name__ == "__main__":
    results = [measure_table(name, float(sys.argv[1])) for name in sys.argv[2:] or HELD_OUT_TABLES]
    mean_row = ["Geometric mean", "", "", "", "", f"{geometric_mean(ratio for _, ratio in results):.3f}"]
    print_table([*(row for row, _ in results), mean_row], "Table", "Error", "Wall s", "AutoGluon", "Wall s", "Ratio")
