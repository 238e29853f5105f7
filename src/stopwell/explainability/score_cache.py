"""Cache each part's scores on perturbed rows, so that a report predicts only with the parts of a blend that changed."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.core.files import read_arrays, write_arrays

MAX_FILE_COUNT = 100
MAX_SCORE_COUNT = 250_000
"""With `MAX_FILE_COUNT`, it limits the cache to 200 MB."""


def hash_request(inputs: pd.DataFrame, folds: np.ndarray, model_identity: str) -> str:
    """Return the key of the scores that the model with `model_identity` gives `inputs`, each row by its fold."""
    request_hash = hashlib.sha256(repr([model_identity, list(inputs.columns)]).encode())
    request_hash.update(folds.tobytes())
    request_hash.update(pd.util.hash_pandas_object(inputs, index=False).to_numpy().tobytes())
    return request_hash.hexdigest()[:32]


def get_or_compute_scores(directory: Path, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the scores under `key` in `directory`. If their file is missing or damaged, `compute` gives them."""
    file = directory / f"{key}.safetensors"
    with suppress(OSError, StopwellError):
        scores = read_arrays(file)[0]["scores"]
        file.touch()
        return scores
    scores = compute()
    if scores.size <= MAX_SCORE_COUNT:
        with suppress(OSError):
            write_arrays(file, {"scores": scores})
            files = sorted(directory.glob("*.safetensors"), key=lambda other: other.stat().st_mtime_ns)
            for old_file in files[:-MAX_FILE_COUNT]:
                old_file.unlink()
    return scores
