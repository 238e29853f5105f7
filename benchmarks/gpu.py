"""STOPWELL_DATA=... python -m benchmarks.gpu [EXPERIMENT...]

The PyTorch defaults on a GPU: accuracy, time, whether a rerun gives the same bytes, and whether a CPU agrees.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from stopwell.core.files import hash_files, read_arrays, read_json

EXPERIMENTS: dict[str, dict[str, object]] = {
    "cnn": {"model": "cnn"},
    "rnn": {"model": "rnn"},
    "mlp": {"model": "mlp"},
    "folds": {"model": "mlp", "folds": 3},
}


def time_stage(study: Path, *arguments: str, **variables: str) -> float:
    start = time.monotonic()
    command = [sys.executable, "-c", "from stopwell.cli import main; main()", "stage", *arguments]
    subprocess.run(command, check=True, cwd=study, env=os.environ | {"STOPWELL_TRACKING": "off"} | variables)
    return time.monotonic() - start


def hash_weights(study: Path, name: str) -> str:
    return hash_files(sorted((study / "models" / name).glob("weights-*")))


def predict_test_rows(study: Path, name: str, **variables: str) -> np.ndarray:
    time_stage(study, "evaluate", name, **variables)
    arrays, _ = read_arrays(study / "predictions" / f"{name}.safetensors")
    return arrays["test_decided"]


def measure_experiment(study: Path, name: str) -> dict[str, object]:
    first_seconds = time_stage(study, "train", name)
    first_hash = hash_weights(study, name)
    second_seconds = time_stage(study, "train", name)
    cpu_predictions = predict_test_rows(study, name, CUDA_VISIBLE_DEVICES="")
    gpu_predictions = predict_test_rows(study, name)
    return {
        "experiment": name,
        "test accuracy": read_json(study / "results" / name / "metrics.json")["test"]["accuracy"],
        "train stage, s": round(min(first_seconds, second_seconds), 1),
        "same bytes": hash_weights(study, name) == first_hash,
        "predictions that differ on a CPU": int((cpu_predictions != gpu_predictions).sum()),
    }


def main() -> None:
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    experiments = {name: {"dataset": "d", "framework": "torch", **settings} for name, settings in EXPERIMENTS.items()}
    params = {"datasets": {"d": {"source": "mnist"}}, "experiments": experiments}
    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory)
        (study / "params.yaml").write_text(json.dumps(params))
        time_stage(study, "check")
        time_stage(study, "fetch", "d")
        time_stage(study, "split", "d")
        print(tabulate([measure_experiment(study, name) for name in sys.argv[1:] or EXPERIMENTS], "keys"))


if __name__ == "__main__":
    main()
