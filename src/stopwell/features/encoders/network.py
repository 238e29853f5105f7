"""The base class of encoder networks, and the safe loading of their weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from stopwell.core.errors import SettingError
from stopwell.features.encoders.settings import Encoder

SAFE_LOAD_OPTIONS = {"trust_remote_code": False, "local_files_only": True}
WEIGHT_OPTIONS = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": None}
"""An attention implementation in an encoder's settings could name code to fetch."""


class EncoderNetwork[CellT](nn.Module):
    """A pretrained network with its preprocessing, which maps raw cells to a vector for each."""

    MAX_CHUNK_SIZE: int
    """The maximum number of cells in one call. Each thread makes one call at a time."""
    model: nn.Module

    def forward(self, cells: Sequence[CellT]) -> Tensor:
        raise NotImplementedError

    def describe_truncation(self, cells: Sequence[CellT]) -> str:
        """Return a warning if parts of `cells` are not read, and "" otherwise."""
        return ""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def group_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters of each layer, in order. Those after the last block belong to that block."""
        module_lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        blocks = max(module_lists, key=len, default=())
        first_parameter_ids = {id(next(block.parameters(), None)) for block in blocks}
        groups: list[list[nn.Parameter]] = [[]]
        for parameter in self.model.parameters():
            if id(parameter) in first_parameter_ids:
                groups.append([])
            groups[-1].append(parameter)
        return groups


@contextmanager
def translate_load_errors(encoder: Encoder) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except (ValueError, OSError, KeyError, TypeError, RuntimeError, AssertionError, SafetensorError) as error:
        needs_code = "custom code" in str(error) or "third-party code" in str(error)
        cause = "it needs custom code, which is never run" if needs_code else str(error)[:300]
        raise SettingError(f"{encoder.name} cannot be loaded: {cause}.", "encoder") from None


def silence_transformers() -> None:
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def check_weights(encoder: Encoder, missing_keys: Iterable[str]) -> None:
    """Raise if `missing_keys` include a weight that an embedding depends on."""
    required_keys = sorted(key for key in missing_keys if "pooler" not in key and not key.startswith("decoder."))
    if required_keys:
        raise SettingError(
            f"{encoder.name} lacks weights that its architecture requires, such as {required_keys[0]}.", "encoder"
        )


def load_transformers_model(encoder: Encoder, directory: Path) -> tuple[nn.Module, bool]:
    """Return the model in `directory` without any decoder, and whether its weights include those of its pooler."""
    from transformers import AutoConfig, AutoModel

    silence_transformers()
    with translate_load_errors(encoder):
        config = AutoConfig.from_pretrained(directory, **SAFE_LOAD_OPTIONS)
        config._attn_implementation = None
        if config.model_type == "vit_mae":  # which hides random patches at inference too
            config.mask_ratio = 0.0
        model, report = AutoModel.from_pretrained(
            directory, config=config, output_loading_info=True, **WEIGHT_OPTIONS, **SAFE_LOAD_OPTIONS
        )
    check_weights(encoder, report["missing_keys"])
    has_decoder = config.is_encoder_decoder or hasattr(model, "decoder")
    has_pooler_weights = not any("pooler" in key for key in report["missing_keys"])
    return model.get_encoder() if has_decoder else model, has_pooler_weights
