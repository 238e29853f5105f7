"""The base class of a model family, which owns its settings (an experiment's ``network``), defaults and builder."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from stopwell.core.code_hash import import_object
from stopwell.core.settings import Settings
from stopwell.models import BACKENDS
from stopwell.models.frameworks import translate_import_errors

if TYPE_CHECKING:  # `stopwell diff` reads settings without pandas
    from stopwell.core.user_code import ImportSpec
    from stopwell.data.rows import Rows
    from stopwell.features.encoders.settings import Encoder
    from stopwell.features.settings import TableSettings, TextSettings
    from stopwell.models.backends.base import Backend, ModelSpec
    from stopwell.models.settings import Training
    from stopwell.stopping.settings import Stopping

type Section = dict[str, object]
"""Unvalidated values for one section of an experiment, such as ``training``."""
type Sections = dict[str, Section]


class ExperimentSettings(Protocol):
    """The sections of an experiment that a family reads."""

    training: Training
    stopping: Stopping
    text: TextSettings
    table: TableSettings
    encoder: list[Encoder]
    transformer: ImportSpec | None


def get_effort_default(experiment: ExperimentSettings, effort: float) -> Section:
    """Return the ``stopping`` section that sets `effort`, or an empty one for the classic policy, which has none."""
    return {"effort": effort} if experiment.stopping.policy == "auto" else {}


def reads_history(experiment: ExperimentSettings, train: Rows) -> bool:
    """Return whether `experiment` forecasts `train` from the past of each series."""
    return bool(train.schema.forecast) and experiment.table.history is not False


class Family(Settings):
    """A kind of model. Its fields are the keys of ``network``, and its class variables say what it supports."""

    MODALITIES: ClassVar[tuple[str, ...]] = ("image", "table", "text")
    FRAMEWORKS: ClassVar[tuple[str, ...]] = ("torch", "tensorflow")
    """The first is the default."""
    TRAINING_KEYS: ClassVar[tuple[str, ...] | None] = None
    """The keys of ``training`` that it accepts, or None for all."""
    TRAINING_DEFAULTS: ClassVar[Section] = {}
    """Defaults for ``training`` that also apply under ``defaults: plain``."""
    STOPPING_DEFAULTS: ClassVar[Section] = {}
    """Defaults for ``stopping``, for a family whose steps do not suit the auto policy."""
    FOR_TREES: ClassVar[bool] = False
    """Whether it reads numbers unscaled, and categories as integer codes."""
    FOR_TUNING: ClassVar[bool] = False
    """Whether it reads raw texts or images, and runs the encoder itself."""
    NEEDS_ENCODER: ClassVar[bool] = False
    CALIBRATES: ClassVar[bool] = False
    """Whether a temperature is fitted under the classic policy too."""
    TRAINS_ON_VALID: ClassVar[bool] = True
    """Whether its cooldown can train on train + validation, as ``stopping.give_back`` asks."""
    IS_TRAINED: ClassVar[bool] = True
    """Whether its weights depend on the training rows."""
    FULL_BATCH: ClassVar[bool] = False
    """Whether every step reads all rows."""
    IS_BASELINE: ClassVar[bool] = False
    """Whether the report measures the other models against it, so that no time limit skips it."""
    STEPS: ClassVar[int | None] = None
    """A fixed number of steps: 1 for a model that fits in one call."""
    EPOCH_UNIT: ClassVar[str] = "epoch"
    """What messages call one pass over the training rows."""

    @classmethod
    def from_settings(cls, settings: object) -> Family:
        """Validate `settings`, an experiment's ``network`` section."""
        return cls.model_validate(settings)

    @property
    def min_batch_size(self) -> int:
        """The number of rows that a training step needs to reach every member of the network."""
        return 1

    @property
    def reads_frame(self) -> bool:
        """Whether it reads the parsed table as a DataFrame, in place of encoded rows."""
        return False

    @property
    def code_specs(self) -> list[ImportSpec]:
        """The classes and functions that its settings name, whose code a stored model needs."""
        return []

    @property
    def pretrained_models(self) -> list[Encoder]:
        """Those whose files a stored model needs, beside the experiment's `encoder`."""
        return []

    def list_libraries(self, code_directory: Path) -> list[str]:
        """Return the distributions that its settings name, directly or through the user's code in `code_directory`."""
        return []

    def check_code(self, code_directory: Path, has_row_weights: bool) -> None:
        """Raise `SettingError` for what would fail on any data. It may import a framework, and the user's code."""

    def validate_experiment(self, experiment: ExperimentSettings, train: Rows) -> None:
        """Raise `SettingError` if this family cannot learn from `train` with the settings of `experiment`."""

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        """Return the defaults that suit `train`, by section.

        Any key that `experiment` sets overrides them. They must hold no key that its settings leave without effect.
        """
        return {}

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        """Return the backend of `framework`, holding an untrained model of `spec`."""
        with translate_import_errors():
            return import_object(BACKENDS[framework])(spec)
