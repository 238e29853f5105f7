"""The base class of the families of boosted trees: monotone constraints, and further parameters for the library."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import field_validator

from stopwell.core.code_hash import import_object
from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.core.files import JsonObject
from stopwell.core.settings import Text
from stopwell.models import BACKENDS
from stopwell.models.family import ExperimentSettings, Family

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

type MonotoneDirection = Literal["increasing", "decreasing"]

LEARNING_RATE_KEY = "`training.learning_rate`"
ROUND_COUNT_KEY = "`stopping.max_steps`"
EARLY_STOPPING_KEY = "`stopping`"
SEED_KEY = "the experiment's `seed`"
OBJECTIVE_KEY = "the dataset's `task` and `metric`"
CLASS_WEIGHTS_KEY = "`training.class_weights`"
CATEGORIES_KEY = "the dataset's `types`"
MONOTONE_KEY = "`network.monotone`, as in {age: increasing}"


class TreeFamily(Family):
    MODALITIES = ("table", "text")
    TRAINING_KEYS = ("learning_rate", "schedule", "decay", "warmup_steps", "class_weights")
    FOR_TREES = True
    FULL_BATCH = True
    EPOCH_UNIT = "round"

    LIBRARY_ARGS: ClassVar[tuple[str, ...]]
    """The library's parameters that `args` accepts.

    The others would be ignored, refer to columns by an internal index, or break the selection of the best round.
    """
    ARG_ALIASES: ClassVar[dict[str, str]] = {}
    RESERVED_ARGS: ClassVar[dict[str, tuple[str, ...]]]
    """For each of Stopwell's settings, the library's parameters that it sets, with their aliases."""

    monotone: dict[Text, MonotoneDirection] = {}
    """By numeric column, the direction in which the prediction moves as that column rises."""
    args: JsonObject = {}
    """Further parameters, under the library's names."""

    @field_validator("args")
    @classmethod
    def _validate_arg_names(cls, args: JsonObject) -> JsonObject:
        spellings: dict[str, str] = {}
        for name in args:
            for setting, reserved_names in cls.RESERVED_ARGS.items():
                if name in reserved_names:
                    raise SettingError(f"Stopwell sets this parameter. Use {setting}.", name)
            canonical_name = cls.ARG_ALIASES.get(name, name)
            if canonical_name not in cls.LIBRARY_ARGS:
                raise SettingError(format_unknown_choice("parameter", name, cls.LIBRARY_ARGS), name)
            if spellings.setdefault(canonical_name, name) != name:
                raise SettingError(f"this is an alias of {spellings[canonical_name]}, which is set too.", name)
        return args

    @property
    def canonical_args(self) -> JsonObject:
        """`args` with its aliases resolved."""
        return {self.ARG_ALIASES.get(name, name): value for name, value in self.args.items()}

    def check_code(self, code_directory: Path, has_row_weights: bool) -> None:
        if self.args:
            import_object(BACKENDS[self.FRAMEWORKS[0]]).check_args(self)

    def validate_experiment(self, experiment: ExperimentSettings, train: Rows) -> None:
        if not self.monotone:
            return
        task = train.task
        if task.loss_name == "cross_entropy" and task.outputs > 2:
            raise SettingError(
                f"this needs a number, ordered classes or two classes, but {train.schema.target} has "
                f"{task.outputs} unordered classes.",
                "network",
                "monotone",
            )
        if task.loss_name == "absolute":
            raise SettingError(
                "the absolute loss of the metric `mae` refits each leaf to a median, which breaks the constraint.",
                "network",
                "monotone",
            )
