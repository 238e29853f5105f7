"""The model and the held-out rows that an explanation is computed on."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.files import read_arrays
from stopwell.data.rows import Rows
from stopwell.evaluation.scoring import Evaluator
from stopwell.explainability.score_cache import get_or_compute_scores, hash_request
from stopwell.inference.model import EnsemblePredictor, Model
from stopwell.records.run import HELD_OUT_FILE, Record, get_part_directory
from stopwell.records.study_paths import StudyPaths
from stopwell.tasks import Task


def _load_fold_numbers(part: Record, evaluator: Evaluator) -> np.ndarray | None:
    """Return the fold of `part` that held out each validation row, or None if `part` has no folds."""
    arrays, _ = read_arrays(evaluator.paths.get_model_directory(part.experiment) / HELD_OUT_FILE)
    return evaluator.select_valid_rows(arrays["folds"]) if "folds" in arrays else None


@dataclass(frozen=True)
class ExplanationContext:
    """An experiment or blend with labelled rows. Each row is predicted by the members that held it out, if any did."""

    name: str
    paths: StudyPaths
    task: Task
    rows: Rows
    stored_scores: np.ndarray
    stored_decisions: np.ndarray
    """With `stored_scores`, the predictions that the evaluation stored for `rows`."""
    fold_numbers: list[np.ndarray | None]
    """For each part of the model, the fold of each row, or None if the part has no folds."""
    rows_description: str
    reproduces_stored_scores: bool = True
    """Whether `predict_scores` gives `stored_scores`. Those of a blend are under cross-validated blend weights."""
    is_test: bool = False

    @classmethod
    def load(cls, name: str, paths: StudyPaths) -> Self:
        """Load the model `name` with its validation rows or, if a refit trained on those, any labelled test rows."""
        model_directory = paths.find_model_directory(name)
        record = Record.load(model_directory)
        predictions, _ = read_arrays(paths.find_predictions_file(name))
        parts = [Record.load(get_part_directory(model_directory, part)) for part in record.weights] or [record]
        evaluator = Evaluator.load(record.settings["dataset"], paths, all(part.folds for part in parts))
        has_refit = any(part.refits for part in parts)
        fold_numbers = [None if has_refit else _load_fold_numbers(part, evaluator) for part in parts]

        description = "validation rows"
        if has_refit:
            test = Rows.load(paths.get_split_file(evaluator.dataset, "test"))
            labeled_indices = np.flatnonzero(test.labeled_mask)
            if len(labeled_indices) > 1:
                return cls(
                    name,
                    paths,
                    evaluator.task,
                    rows=test.take(labeled_indices),
                    stored_scores=predictions["test"][labeled_indices],
                    stored_decisions=predictions["test_decided"][labeled_indices],
                    fold_numbers=fold_numbers,
                    rows_description="test rows, since the refit has trained on all others",
                    is_test=True,
                )
            description += ", which the refit has trained on, so that a column which only fits noise can seem to matter"
        elif any(part.folds for part in parts):
            description += ", each predicted by the fold that held it out"
        return cls(
            name,
            paths,
            evaluator.task,
            rows=evaluator.valid,
            stored_scores=predictions["valid"],
            stored_decisions=predictions["valid_decided"],
            fold_numbers=fold_numbers,
            rows_description=description,
            reproduces_stored_scores=not (has_refit or record.weights),
        )

    @cached_property
    def model(self) -> Model:
        """The model with the weights that ship."""
        return Model(self.paths.find_model_directory(self.name))

    @cached_property
    def _scored_model(self) -> Model:
        """The model with the weights that `rows` were scored with."""
        return Model(self.paths.find_model_directory(self.name), as_scored=not self.is_test)

    def sample_indices(self, count: int) -> np.ndarray:
        """Return the sorted indices of a seeded sample of up to `count` rows."""
        return np.sort(np.random.default_rng(0).permutation(len(self.rows))[:count])

    def predict_scores(self, inputs: pd.DataFrame, source_indices: np.ndarray) -> np.ndarray:
        """Return the scores of the perturbed `inputs`, each by the fold that held out its row in `source_indices`."""
        model = self._scored_model
        part_scores = []
        for part, fold_numbers in zip(model.parts, self.fold_numbers, strict=True):
            input_folds = np.zeros(len(inputs), int) if fold_numbers is None else fold_numbers[source_indices]
            identity = f"{part.record.model_dump_json()} {self.is_test}"
            predict = partial(self._predict_part, part, inputs, input_folds)
            key = hash_request(inputs, input_folds, identity)
            part_scores.append(get_or_compute_scores(self.paths.explanations_directory, key, predict))
        return model.blend_scores(part_scores)

    def _predict_part(self, part: EnsemblePredictor, inputs: pd.DataFrame, input_folds: np.ndarray) -> np.ndarray:
        scores = np.empty((len(inputs), self.stored_scores.shape[1]))
        for fold in np.unique(input_folds).tolist():
            mask = input_folds == fold
            scores[mask] = self._scored_model.task.combine_scores(part.predict_seed_scores(inputs[mask], fold or None))
        return scores
