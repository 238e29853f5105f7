"""An entry of an experiment's `encoder`."""

import hashlib
import json
from pathlib import Path

from pydantic import Field

from stopwell.core.settings import Count, Settings, Text

ENCODERS_DIRECTORY = "encoders"
"""The subdirectory of a model that holds the files of its encoders."""


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


class Encoder(Settings):
    name: str = Field(min_length=1)
    """A model's name on the Hugging Face hub, or a directory."""
    revision: Text | None = None
    size: int | None = Field(default=None, ge=16, le=1024)
    """The side in pixels to which images are resized, in place of the encoder's default."""
    tokens: int | None = Field(default=None, ge=8)
    """The number of tokens in a window, if fewer than the encoder's limit."""
    windows: int = Field(default=4, ge=1, le=256)
    """The maximum number of windows of a long text, which are evenly spaced."""
    components: Count | None = None
    """The number of principal components to which the embeddings are reduced."""

    @property
    def is_local(self) -> bool:
        return self.name.startswith((".", "raw/")) or Path(self.name).is_absolute() or Path(self.name).is_dir()

    @property
    def files_key(self) -> str:
        """A hash of the settings that determine its files."""
        return _hash_values(self.name, self.revision)

    @property
    def embeddings_key(self) -> str:
        """A hash of the settings that determine its embeddings."""
        return _hash_values(self.name, self.revision, self.size, self.tokens, self.windows)
