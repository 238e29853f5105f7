"""The ``training`` section of an experiment."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from stopwell.core.errors import SettingError
from stopwell.core.settings import Count, Fraction, NonNegative, Positive, Settings, Text, validate_choice
from stopwell.core.user_code import ImportSpec

OPTIMIZERS = ("adamw", "adam", "muon", "sgd", "adagrad", "rmsprop")
DECAYING_OPTIMIZERS = ("adamw", "muon")
PREREQUISITES = {
    "decay": ("schedule", ("exponential",)),
    "weight_decay": ("optimizer", DECAYING_OPTIMIZERS),
    "momentum": ("optimizer", ("sgd",)),
}
"""For each key, the other key and the values without which it has no effect."""


class Training(Settings):
    optimizer: str | ImportSpec = "adamw"
    """One of ``OPTIMIZERS``, or an optimiser class of the experiment's framework."""
    loss: ImportSpec | None = None
    class_weights: dict[Text, Positive] = {}
    learning_rate: Positive = 0.003
    batch_size: Count = 128
    schedule: Literal["constant", "cosine", "linear", "exponential"] = "constant"
    decay: float = Field(default=0.9, gt=0, le=1)
    """The factor that the exponential schedule multiplies the learning rate by after each epoch."""
    warmup_steps: int = Field(default=0, ge=0)
    weight_decay: NonNegative = 0.01
    """The decoupled weight decay of AdamW and Muon, which applies to kernels only."""
    momentum: Fraction = 0.0
    clip_norm: Positive | None = None
    label_smoothing: Fraction = 0.0
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    @field_validator("optimizer", mode="before")
    @classmethod
    def _parse_optimizer(cls, value: object) -> str | ImportSpec:
        if isinstance(value, str) and ":" not in value and "." not in value:
            return validate_choice("optimizer", value, [*OPTIMIZERS, "module:Class"])
        return ImportSpec.model_validate(value)

    @property
    def user_code_specs(self) -> dict[str, ImportSpec]:
        """The settings that name a class or a function, by key."""
        settings = {"optimizer": self.optimizer, "loss": self.loss}
        return {key: value for key, value in settings.items() if isinstance(value, ImportSpec)}

    @property
    def kernel_decay(self) -> float:
        return self.weight_decay if self.optimizer in DECAYING_OPTIMIZERS else 0.0

    @property
    def has_user_loss(self) -> bool:
        return bool(self.loss or self.class_weights)

    @model_validator(mode="after")
    def _reject_ineffective_keys(self) -> Self:
        for key, (required_key, required_values) in PREREQUISITES.items():
            value = getattr(self, key)
            is_customized = value and value != Training.model_fields[key].default
            if is_customized and getattr(self, required_key) not in required_values:
                raise SettingError(f"this has an effect only with {required_key}: {' or '.join(required_values)}.", key)
        if self.loss and self.label_smoothing:
            raise SettingError("this is part of the built-in loss, which `loss` replaces.", "label_smoothing")
        return self
