"""Any scikit-learn-compatible estimator or Pipeline, which `model` names as ``module:Name``."""

import sys
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stopwell.core.errors import SettingError
from stopwell.core.user_code import ImportSpec, find_code
from stopwell.features.settings import NETWORK_TABLE_DEFAULTS, TableSettings, TextSettings
from stopwell.models.estimators.args import build_estimator, list_nested_specs
from stopwell.models.family import ExperimentSettings, Family, Sections

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import Backend, ModelSpec


class Estimator(Family, ImportSpec):
    """`use` is an estimator's class or a function that returns an estimator, and `args` are its arguments."""

    MODALITIES = ("table", "text")
    FRAMEWORKS = ("sklearn",)
    TRAINING_KEYS = ("class_weights",)
    STOPPING_DEFAULTS = {"policy": "classic", "max_steps": 1}
    FULL_BATCH = True
    CALIBRATES = True
    STEPS = 1
    EPOCH_UNIT = "fit"

    inputs: Literal["auto", "encoded", "table"] = "auto"
    """A matrix of numbers, or the DataFrame. `auto` is `table` for an estimator that selects or encodes columns."""

    @property
    def reads_frame(self) -> bool:
        if self.inputs != "auto":
            return self.inputs == "table"
        from stopwell.models.estimators.traits import needs_frame

        return needs_frame(build_estimator(self))

    @property
    def code_specs(self) -> list[ImportSpec]:
        return [self, *list_nested_specs(self.args)]

    def list_libraries(self, code_directory: Path) -> list[str]:
        modules = find_code(self.code_specs, code_directory).libraries
        modules -= {*sys.stdlib_module_names, "stopwell", "sklearn", "numpy", "pandas", "scipy"}  # these always count
        distributions = packages_distributions() if modules else {}
        return sorted({name for module in modules for name in distributions.get(module, ())})

    def check_code(self, code_directory: Path, has_row_weights: bool) -> None:
        from stopwell.models.estimators.checks import check_estimator

        check_estimator(self, has_row_weights)

    def validate_experiment(self, experiment: ExperimentSettings, train: Rows) -> None:
        from stopwell.models.estimators.checks import check_task

        check_task(self, train.task)
        if not self.reads_frame:
            return
        preprocessing_sections = {
            "table": experiment.table != TableSettings(),
            "text": experiment.text != TextSettings(),
            "transformer": experiment.transformer is not None,
            "encoder": bool(experiment.encoder),
        }
        for section, is_set in preprocessing_sections.items():
            if is_set:
                raise SettingError(
                    f"this has no effect, since {self.use} reads the table itself. "
                    "Remove it, or set `inputs: encoded` under network.",
                    section,
                )

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        if self.reads_frame:
            return {"network": {"inputs": "table"}}
        return {
            "network": {"inputs": "encoded"},
            "table": {key: NETWORK_TABLE_DEFAULTS[key] for key in ("scaling", "statistics", "dates")},
            "text": {"min_texts": 2, "max_words": 5000},
        }

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        from stopwell.models.estimators.backend import UserEstimatorBackend

        return UserEstimatorBackend(spec)
