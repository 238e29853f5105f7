"""A pretrained encoder with a linear head. The encoder is frozen or fine-tuned."""

from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from stopwell.core.errors import SettingError
from stopwell.models.family import ExperimentSettings, Family
from stopwell.models.linear import Linear
from stopwell.models.network import NeuralFamily

if TYPE_CHECKING:
    from stopwell.data.rows import Rows
    from stopwell.models.backends.base import Backend, ModelSpec


class Pretrained(Linear):
    """A linear model on the embeddings of a frozen encoder."""

    FRAMEWORKS = ("torch",)
    NEEDS_ENCODER = True

    tune: int = Field(default=0, ge=0, le=0)

    @classmethod
    def from_settings(cls, settings: object) -> Family:
        """Validate `settings`, as `FineTuned` if they set ``tune``."""
        if isinstance(settings, dict) and settings.get("tune"):
            return FineTuned.model_validate(settings)
        return cls.model_validate(settings)

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        from stopwell.models.backends.sklearn import LinearBackend

        return LinearBackend(spec)


class FineTuned(NeuralFamily):
    """An encoder whose last layers train together with the head."""

    FRAMEWORKS = ("torch",)
    TRAINING_DEFAULTS = {"learning_rate": 5e-5, "batch_size": 32, "warmup_steps": 20, "clip_norm": 1.0}
    NEEDS_ENCODER = True
    FOR_TUNING = True

    tune: int | str
    """How many of the encoder's last layers train, or ``all``."""

    @field_validator("tune", mode="plain")
    @classmethod
    def _parse_tune(cls, value: object) -> int | str:
        if type(value) is int and value > 0:
            return value
        if str(value).lower() == "all":
            return "all"
        raise SettingError(f"this is a number of layers, or all, not {value!r}.")

    @property
    def tuned_layer_count(self) -> int | None:
        """The number of layers that train, or None for all."""
        return self.tune if isinstance(self.tune, int) else None

    def is_faster_in_bf16(self, feature_shape: tuple[int, ...]) -> bool:
        return True

    def validate_experiment(self, experiment: ExperimentSettings, train: Rows) -> None:
        has_missing_values = train.modality.is_tabular and train.inputs.isna().any(axis=None)
        if len(train.schema.columns) > 1 or len(experiment.encoder) > 1 or experiment.transformer or has_missing_values:
            raise SettingError(
                "fine-tuning takes one encoder and one column, which holds a text or an image in every row. "
                "List the others under `ignore`, or leave the encoder frozen.",
                "network",
                "tune",
            )
        if experiment.encoder[0].components:
            raise SettingError("`components` is for a frozen encoder.", "encoder")

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        from stopwell.models.backends.torch_tuning import FineTuningBackend

        return FineTuningBackend(spec)
