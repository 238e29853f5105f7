"""A trained model with its preprocessing: the one path from raw rows to predictions."""

from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from stopwell.core import layout, user_code
from stopwell.core.errors import StopwellError
from stopwell.core.files import hash_files, read_arrays
from stopwell.data.columns import parse_table
from stopwell.data.forecasting.panel import Panel
from stopwell.data.headers import align_column_names, select_columns
from stopwell.data.labels import LabelColumn
from stopwell.data.parsing import ValueFormat
from stopwell.data.side_tables import SideTable
from stopwell.features.base import Inputs
from stopwell.features.factory import load_features
from stopwell.features.profile import detect_drift
from stopwell.features.tables.parsing import to_data_frame
from stopwell.models.backends.base import Backend, ModelSpec
from stopwell.records.run import Record, get_part_directory
from stopwell.training.scores import compute_member_scores
from stopwell.training.settings import Experiment

type RawInputs = Sized
"""A DataFrame, an array, a dict of columns, or a list of rows, records, texts or image files."""


def _has_model_code(directory: Path, experiment: Experiment, record: Record) -> bool:
    """Return whether `directory` holds the user's code as it was when `record` was written."""
    specs = experiment.model_code
    if not record.model_code_hash:
        return hash_files(user_code.find_code(specs, directory).files) == record.model_code_bytes_hash
    # A model of format 2 holds, and hashes, every data file that was in custom/.
    hash_functions = (user_code.hash_model_files, user_code.hash_dependencies)
    return any(compute_hash(specs, directory) == record.model_code_hash for compute_hash in hash_functions)


def _find_user_code(
    experiment: Experiment, record: Record, directories: Sequence[Path]
) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the model's own code is imported from the first of `directories` that holds it."""
    if not experiment.model_code or not (record.model_code_hash or record.model_code_bytes_hash):
        return nullcontext
    for directory in directories:
        if _has_model_code(directory, experiment, record):
            return user_code.IsolatedImporter(directory).activate
    reported_directory = next((directory for directory in directories if directory.exists()), directories[-1])
    names = " and ".join(spec.use for spec in experiment.model_code)
    raise StopwellError(
        f"{reported_directory} does not hold {names} as this model was trained with. Restore it, or run `dvc repro`."
    )


class EnsemblePredictor:
    """The members of one experiment that predict, which are its refits if it has any.

    The user's code is imported from `code_directory`, else from the model's copy, else from `study_code_directory`.
    """

    def __init__(
        self, model_directory: Path, code_directory: Path | None, study_code_directory: Path, as_scored: bool = False
    ) -> None:
        self.record = Record.load(model_directory)
        self.experiment = Experiment.model_validate(self.record.settings)
        self.members = self.record.refits or self.record.members
        self._directory = model_directory.resolve()
        self._as_scored = as_scored
        directories = [code_directory] if code_directory else [model_directory / layout.CUSTOM, study_code_directory]
        self._activate_user_code = _find_user_code(self.experiment, self.record, directories)
        self._features_names = [Path(member.features).name for member in self.members]
        with self._activate_user_code():
            self.features = {
                name: load_features(self._directory / name) for name in dict.fromkeys(self._features_names)
            }
            """By subdirectory. Members whose features are equal share one, and the first member's is `""`."""
        self._backends: dict[int, Backend] = {}

    def _load_backend(self, index: int) -> Backend:
        """Build a member's backend on first use, so that invalid rows are refused before a framework's slow import."""
        if index not in self._backends:
            member = self.members[index]
            experiment = self.experiment
            training = experiment.training.model_copy(update={"precision": member.precision})
            spec = ModelSpec(experiment.network, training, self.features[self._features_names[index]], None)
            backend = experiment.network.build(experiment.framework, spec)
            weights_file = member.scored_weights if self._as_scored and member.scored_weights else member.weights
            weights, _ = read_arrays(self._directory / Path(str(weights_file)).name)
            backend.load_weights(weights)
            self._backends[index] = backend
        return self._backends[index]

    def load_weights(self) -> None:
        with self._activate_user_code():
            for index in range(len(self.members)):
                self._load_backend(index)

    def predict_members(self, rows: RawInputs, indices: list[int]) -> list[np.ndarray]:
        """Return the scores for `rows` of each of `members` at `indices`. Shared features are computed once."""
        indices_by_features: dict[str, list[int]] = {}
        for index in indices:
            indices_by_features.setdefault(self._features_names[index], []).append(index)
        scores = {}
        for name, member_indices in indices_by_features.items():
            features = self.features[name]
            with self._activate_user_code() if self.experiment.transformer else nullcontext():
                inputs = features.transform(rows) if len(rows) else ()
            if not len(inputs):
                raise StopwellError("there are no rows to predict.")
            with self._activate_user_code():
                for index in member_indices:
                    scores[index] = compute_member_scores(
                        self._load_backend(index), features, inputs, self.members[index].temperature, self.experiment
                    )
        return [scores[index] for index in indices]

    def predict_seed_scores(self, rows: RawInputs, fold: int | None = None) -> list[np.ndarray]:
        """Return each seed's scores: the mean over its folds, or with `fold` those of the member that held it out."""
        indices = [index for index, member in enumerate(self.members) if fold is None or member.fold in (fold, None)]
        scores_by_seed = self.experiment.group_by_seed(self.predict_members(rows, indices))
        return list(map(self.features[""].task.combine_scores, scores_by_seed))


class Model:
    """A trained experiment or blend, with its preprocessing.

    Its methods take `rows` as a DataFrame, an array, or a list of rows, records, texts or image files.

    Args:
        folder: The model's directory, such as `models/cnn` or `blends/both`.
        code: The directory from which to import a custom network or transformer. By default, the model's own copy.
        as_scored: Whether to load the weights from before a cooldown on train and valid, which never saw valid rows.
    """

    def __init__(self, folder: str | Path, code: str | Path | None = None, as_scored: bool = False) -> None:
        self.folder = Path(folder)
        self.record = Record.load(self.folder)
        code_directory = Path(code) if code else None
        study_code_directory = self.folder.resolve().parent.parent / layout.CUSTOM
        part_directories = [get_part_directory(self.folder, name) for name in self.record.weights] or [self.folder]
        self.parts = [
            EnsemblePredictor(directory, code_directory, study_code_directory, as_scored)
            for directory in part_directories
        ]
        """One for each experiment of a blend, or else one."""
        self.features = self.parts[0].features[""]
        self.schema = self.features.schema
        self.task = self.features.task
        self.classes = self.task.classes
        self._side_tables = SideTable.load_all(part_directories[0], self.schema)

    def load_weights(self) -> None:
        """Read all weights now and not on first use, so that retraining into `folder` cannot affect this object."""
        for part in self.parts:
            part.load_weights()

    def override_value_format(self, fields: Mapping[str, object]) -> None:
        """Parse numbers and dates with these `fields` of `ValueFormat`, in place of the training file's."""
        for part in self.parts:
            for features in part.features.values():
                features.schema.notation.update(fields)

    def _join_side_tables(self, rows: RawInputs) -> RawInputs:
        if not self._side_tables:
            return rows
        schema = self.schema
        input_names = [name for name in schema.file_columns if name not in schema.target_columns]
        layouts = [input_names, schema.file_columns, list(schema.columns)]
        table = align_column_names(to_data_frame(rows, len(schema.columns)), schema.file_columns, layouts)
        value_format = ValueFormat(**schema.notation).infer_from(table)
        for side_table in self._side_tables:
            table = side_table.join(table, value_format)
        return table

    def parse_inputs(self, rows: RawInputs) -> Inputs:
        """Return `rows` with the columns of any side tables and, if the model reads a table, with typed columns."""
        return self.features.parse_inputs(self._join_side_tables(rows))

    def extend_history(self, rows: RawInputs) -> None:
        """Forecast from now on with the targets in `rows` too, which need only the series, the time and the target.

        They replace any value that the model holds for the same series and time. The stored model does not change.
        """
        panel = Panel.from_schema(self.schema)
        if panel is None:
            raise StopwellError(
                f"this model makes no forecast, so it takes no history. It predicts {self.schema.target}."
            )
        names = [*panel.key_columns, self.schema.target]
        table = select_columns(to_data_frame(rows, len(names)), names, self.schema.file_columns)
        value_format = ValueFormat(**self.schema.notation).infer_from(table)
        keys = parse_table(table, {name: self.schema.columns[name] for name in panel.key_columns}, value_format)
        panel.check_unique(keys.set_axis(table.index) if table.index.is_unique else keys)
        label_column = LabelColumn(table[self.schema.target], value_format, self.record.dataset.get("label_map"))
        labels = label_column.parse_numbers().to_numpy()
        for part in self.parts:
            for features in part.features.values():
                features.extend_history(keys, labels)

    def predict_scores(self, rows: RawInputs) -> np.ndarray:
        """Return the calibrated logits, or the predicted numbers, of each of `rows`."""
        rows = self._join_side_tables(rows)
        if self.schema.forecast and len(rows):
            rows = self.features.parse_inputs(rows)
            for part in self.parts:
                part.features[""].check_rows(rows)
        return self.blend_scores([self.task.combine_scores(part.predict_seed_scores(rows)) for part in self.parts])

    def blend_scores(self, part_scores: list[np.ndarray]) -> np.ndarray:
        """Return the model's scores, given those of each of `parts`."""
        scores = self.task.combine_scores(part_scores, list(self.record.weights.values()))
        return self.task.apply_temperature(scores, self.record.temperature)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """Return the encoded labels for `scores`, under the decision offsets that were tuned on validation."""
        return self.task.decide(scores, self.record.offsets)

    def predict(self, rows: RawInputs) -> np.ndarray:
        """Return the label of each of `rows`, in the type that it has in the training file, or its number.

        If that file has several target columns, the result has a column for each of `schema.targets`.
        """
        return self.task.decode_labels(self.decide(self.predict_scores(rows)))

    def probabilities(self, rows: RawInputs) -> np.ndarray:
        """Return an array with a row for each of `rows` and a column for each of `classes`."""
        columns = self.task.compute_probabilities(self.predict_scores(rows))
        if not columns:
            raise StopwellError(f"this model predicts {self.task.description}, so it has no probabilities.")
        return np.column_stack(list(columns.values()))

    def drift(self, rows: RawInputs) -> list[str]:
        """Return a message for each column of `rows` that has become empty or has drifted far from training."""
        profile = self.parts[0].record.profile
        if profile and (panel := Panel.from_schema(self.schema)):  # A forecast's times are new by design.
            profile = {name: entry for name, entry in profile.items() if name != panel.time}
        return detect_drift(profile, self.parse_inputs(rows), self.schema.columns) if profile else []
