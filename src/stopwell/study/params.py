"""Read and check a study's params.yaml."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field, ModelWrapValidatorHandler, ValidationError, model_validator

from stopwell.core import layout, user_code
from stopwell.core.errors import SettingError, StopwellError, format_unknown_choice, prefix_error_path
from stopwell.core.files import JsonObject
from stopwell.core.names import NAME, NAME_RULE
from stopwell.core.settings import Positive, Settings, format_validation_error
from stopwell.core.yaml_locations import locate_setting_errors, prefix_location
from stopwell.data.readers.containers import split_archive_path
from stopwell.data.settings import SOURCE_MODALITIES, Dataset
from stopwell.models.frameworks import check_installed
from stopwell.records.study_paths import StudyPaths
from stopwell.study.raw_params import read_params
from stopwell.study.sweep import Sweep
from stopwell.tasks import TASKS
from stopwell.training.settings import Blend, Experiment


class StudySettings(Settings):
    time_limit: Positive | None = None
    """The seconds that one `dvc repro` may take."""
    datasets: dict[str, Dataset] = Field(min_length=1)
    experiments: dict[str, Experiment] = Field(min_length=1)
    blends: dict[str, Blend] = {}
    sweeps: dict[str, Sweep] = {}
    """By the name of the experiment that each searches."""

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, raw_study: object) -> object:
        if not isinstance(raw_study, dict):
            return raw_study
        result_names: set[str] = set()  # Experiments and blends share the results directory.
        for section, used_names in (("datasets", set[str]()), ("experiments", result_names), ("blends", result_names)):
            if not isinstance(raw_study.get(section), dict):
                continue
            for name in raw_study[section]:
                if not (isinstance(name, str) and NAME.fullmatch(name)):
                    raise SettingError(NAME_RULE, section, name)
                if name.lower() in used_names:
                    raise SettingError("this name is taken, if perhaps in another letter case.", section, name)
                used_names.add(name.lower())
        return raw_study

    @model_validator(mode="wrap")
    @classmethod
    def _check_references(cls, raw_study: JsonObject, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Check what one section says about another. A sweep overrides the raw settings, so it needs `raw_study`."""
        self = validate(raw_study)
        for name, experiment in self.experiments.items():
            with prefix_error_path("experiments", name):
                self._check_experiment(experiment)
        for name, blend in self.blends.items():
            with prefix_error_path("blends", name):
                self._check_blend(blend)
        for name, dataset in self.datasets.items():
            choices = [key for key, entry in (self.experiments | self.blends).items() if entry.dataset == name]
            if dataset.submit not in (None, *choices):
                raise SettingError(
                    format_unknown_choice("experiment", dataset.submit, choices), "datasets", name, "submit"
                )
        for name, sweep in self.sweeps.items():
            with prefix_error_path("sweeps", name):
                if name not in self.experiments:
                    raise SettingError(format_unknown_choice("experiment", name, self.experiments))
                sweep.check_experiment(raw_study["experiments"][name])
        return self

    def _check_blend(self, blend: Blend) -> None:
        if blend.dataset not in self.datasets:
            raise SettingError(format_unknown_choice("dataset", blend.dataset, self.datasets), "dataset")
        for index, name in enumerate(blend.of):
            if name not in self.experiments:
                raise SettingError(format_unknown_choice("experiment", name, self.experiments), "of", index)
            dataset = self.experiments[name].dataset
            if dataset != blend.dataset:
                raise SettingError(f"{name} is trained on {dataset}, not on {blend.dataset}.", "of", index)
        if len(set(blend.of)) < max(2, len(blend.of)):
            raise SettingError("name two experiments or more, each once.", "of")

    def _check_experiment(self, experiment: Experiment) -> None:
        if experiment.dataset not in self.datasets:
            raise SettingError(format_unknown_choice("dataset", experiment.dataset, self.datasets), "dataset")
        dataset = self.datasets[experiment.dataset]
        if dataset.source:  # The modality of the user's files is known only after the fetch stage.
            experiment.check_modality(SOURCE_MODALITIES[dataset.source])
        experiment.check_monitor([TASKS["classification"]] if dataset.source else TASKS.values(), dataset.metric)


def load_study(path: Path) -> StudySettings:
    """Return the settings in the params.yaml at `path`, or raise one error with the line of each invalid setting."""
    try:
        return StudySettings.model_validate(read_params(path))
    except ValidationError as error:
        problems = [
            format_validation_error(detail)
            for detail in error.errors()
            if detail["type"] != "default_factory_not_called"
        ]
        raise StopwellError("\n".join(prefix_location(path, keys, message) for keys, message in problems)) from None


def check_files(study: StudySettings, paths: StudyPaths) -> None:
    """Raise unless the data, the user code and the frameworks that `study` names exist, and DVC watches the files."""
    user_code.make_importable(paths.custom_directory)
    for name, dataset in study.datasets.items():
        with locate_setting_errors(paths.params_file, "datasets", name):
            _check_dataset_files(dataset, paths)
    for name, experiment in study.experiments.items():
        with locate_setting_errors(paths.params_file, "experiments", name):
            _check_experiment_code(experiment, study.datasets[experiment.dataset], paths)


def _check_dataset_files(dataset: Dataset, paths: StudyPaths) -> None:
    for key, path in dataset.files.items():
        with prefix_error_path(key):
            _check_data_path(Path(path), paths)
    if dataset.types:
        dataset.validate_column_types()
    if dataset.user_metric:
        with prefix_error_path("metric"):
            user_code.import_callable(dataset.user_metric)


def _check_experiment_code(experiment: Experiment, dataset: Dataset, paths: StudyPaths) -> None:
    with prefix_error_path("framework"):
        check_installed(experiment.framework)
    for index, callback in enumerate(experiment.callbacks):
        with prefix_error_path("callbacks", index):
            callback.load_callable()
    for key, spec in experiment.training.user_code_specs.items():
        with prefix_error_path("training", key):
            user_code.import_callable(spec.use)
    if experiment.transformer:
        with prefix_error_path("transformer"):
            experiment.transformer.load_callable()
    has_row_weights = bool(dataset.weight or experiment.training.class_weights)
    experiment.network.check_code(paths.custom_directory, has_row_weights)


def _is_external(path: Path) -> bool:
    return path.parts[:1] == ("..",)


def list_external_files(data_paths: Iterable[str], study_directory: Path) -> list[str]:
    """Return the files, directories and archives of `data_paths` outside the study, which `check` depends on."""
    external_paths = [os.path.normpath(study_directory / path) for path in data_paths if _is_external(Path(path))]
    containers = [split_archive_path(Path(path))[0] for path in external_paths]
    return sorted({Path(os.path.relpath(container, study_directory)).as_posix() for container in containers})


def _check_data_path(path: Path, paths: StudyPaths) -> None:
    """Raise unless `path`, which is relative to the study, exists where DVC detects its changes."""
    is_in_raw = path.parts[:1] == (layout.RAW.name,) and ".." not in path.parts
    absolute_path = Path(os.path.normpath(paths.directory.resolve() / path))
    is_in_project = _is_external(path) and absolute_path.is_relative_to(paths.workspace_root)
    # An external path is written into dvc.yaml, where "$" would begin a template expression.
    if not is_in_raw and not (is_in_project and "$" not in str(path)):
        raise SettingError(
            f"put {path} under {layout.RAW}/ and name it from there, so that DVC sees when it changes. "
            "A file elsewhere in the DVC project is named by its path from the study, as in ../data/train.csv."
        )
    try:
        split_archive_path(paths.directory / path)
    except StopwellError:
        raise SettingError(f"there is no {path}. In a new clone, `dvc pull` fetches it.") from None
