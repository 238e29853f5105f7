"""A pretrained forecaster of the Chronos family (Ansari et al., 2025), which is used as it is."""

from typing import TYPE_CHECKING, ClassVar

from stopwell.core.settings import Count, Text
from stopwell.features.encoders.settings import Encoder
from stopwell.models.frameworks import translate_import_errors
from stopwell.models.seasonal_naive import UntrainedForecaster

if TYPE_CHECKING:
    from stopwell.models.backends.base import Backend, ModelSpec

DEFAULT_NAME = "amazon/chronos-2"


class Chronos(UntrainedForecaster):
    FRAMEWORKS: ClassVar[tuple[str, ...]] = ("chronos",)

    name: Text = DEFAULT_NAME
    """The model's name on the Hugging Face hub, or a directory."""
    revision: Text | None = None
    context: Count = 1024
    """The number of past steps that it reads."""

    @property
    def pretrained_models(self) -> list[Encoder]:
        return [Encoder(name=self.name, revision=self.revision)]

    def build(self, framework: str, spec: ModelSpec) -> Backend:
        with translate_import_errors():
            from stopwell.models.backends.chronos import ChronosBackend

        return ChronosBackend(spec)
