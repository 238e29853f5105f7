"""Check that a stored model, given raw rows, reproduces its validation scores."""

import math
from pathlib import Path

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.core.files import read_arrays
from stopwell.data.rows import Rows
from stopwell.data.splitting.folds import get_held_out_mask
from stopwell.inference.model import Model
from stopwell.records.run import HELD_OUT_FILE
from stopwell.records.study_paths import StudyPaths
from stopwell.training.verification import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE

SAMPLE_ROW_COUNT = 256
MAX_STANDARD_ERRORS = 4


def verify_stored_model(model_directory: Path) -> None:
    """Raise unless the first member in `model_directory` reproduces its held-out loss from raw validation rows."""
    (predictor,) = Model(model_directory, as_scored=True).parts
    if predictor.record.refits:  # the weights that were validated are not stored
        return
    held_out, _ = read_arrays(model_directory / HELD_OUT_FILE)
    paths = StudyPaths(model_directory.parent.parent)
    rows, indices = _load_first_validation_rows(predictor.experiment.dataset, held_out.get("folds"), paths)
    # A transformer's features may depend on the neighbouring rows, so it gets them all, as it did in training.
    stride = 1 if predictor.experiment.transformer else math.ceil(len(indices) / SAMPLE_ROW_COUNT)
    indices = indices[::stride]
    sample = rows.take(indices)
    task = predictor.features[""].task
    reported = task.compute_row_losses(held_out["seed-0"][indices], sample.labels)
    actual = task.compute_row_losses(predictor.predict_members(sample.inputs, [0])[0], sample.labels)
    differences = actual - reported
    noise = MAX_STANDARD_ERRORS * differences.std() / math.sqrt(len(differences))
    if abs(differences.mean()) > RELATIVE_TOLERANCE * reported.mean() + ABSOLUTE_TOLERANCE + noise:
        raise StopwellError(
            f"{model_directory} gives a loss of {actual.mean():.6g} on {len(sample):,} validation rows, where training "
            f"measured {reported.mean():.6g}. Its network or transformer depends on state that is not stored: keep "
            "that in parameters, buffers or the transformer's attributes, and name each data file in the code."
        )


def _load_first_validation_rows(dataset: str, folds: np.ndarray | None, paths: StudyPaths) -> tuple[Rows, np.ndarray]:
    """Return all the rows that were held out, and the indices of the first member's. `folds` count from 1."""
    train_file, valid_file = paths.get_train_valid_files(dataset)
    if folds is None:
        rows = Rows.load(valid_file)
        return rows, np.arange(len(rows))
    rows = Rows.load(train_file, valid_file)
    if len(folds) < len(rows):
        rows = rows.take(np.flatnonzero(get_held_out_mask(rows, len(Rows.load(valid_file, inputs=False)))))
    return rows, np.flatnonzero(folds == 1)
