"""The seasonal naive forecast: the value of one season earlier. It is the baseline of a forecast's leaderboard."""

from typing import TYPE_CHECKING, ClassVar

from stopwell.core.errors import SettingError
from stopwell.models.family import ExperimentSettings, Family

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import Backend, ModelSpec


class UntrainedForecaster(Family):
    """A family that forecasts from the history alone, and learns nothing from the training rows."""

    MODALITIES = ("table",)
    TRAINING_KEYS = ()
    FULL_BATCH = True
    TRAINS_ON_VALID = False
    IS_TRAINED = False
    STEPS = 1
    EPOCH_UNIT = "step"

    def validate_experiment(self, experiment: ExperimentSettings, train: Rows) -> None:
        if not train.schema.forecast:
            raise SettingError("this is for a forecast. Set the dataset's `time` and `horizon`.", "model")
        if experiment.table.history is False:
            raise SettingError("this model reads nothing but the history.", "table", "history")


class SeasonalNaive(UntrainedForecaster):
    FRAMEWORKS: ClassVar[tuple[str, ...]] = ("numpy",)
    IS_BASELINE = True

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        from stopwell.models.backends.naive import NaiveBackend

        return NaiveBackend(spec)
