"""A text encoder that sentence-transformers builds from its settings: its pooling, dense layers and default prompt.

Stopwell replaces only the tokenising and batching, for the windows of long texts and for speed.
"""

import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from torch import Tensor, nn

from stopwell.core.errors import SettingError
from stopwell.core.files import read_json
from stopwell.features.encoders.hub import MODULE_DIRECTORY_PATTERN, MODULES_FILE, POOLING_DIRECTORY
from stopwell.features.encoders.network import (
    SAFE_LOAD_OPTIONS,
    WEIGHT_OPTIONS,
    check_weights,
    silence_transformers,
    translate_load_errors,
)
from stopwell.features.encoders.settings import Encoder
from stopwell.features.encoders.texts import DEFAULT_TOKEN_COUNT, TextNetwork, get_position_count

PROBE_TEXTS = ["A b c", "Is it 12?"]
MAX_RELATIVE_ERROR = 1e-3
MAX_TOKEN_COUNT = 10**6
"""Above this, a tokenizer's limit means that it has none."""


class SentenceHead(nn.Module):
    """The modules that follow the transformer."""

    def __init__(self, model: SentenceTransformer, prompt_length: int | None) -> None:
        super().__init__()
        modules = list(model)[1:]
        if isinstance(modules[-1], Normalize):  # a text is normalised after its windows are averaged
            modules.pop()
        self.steps = nn.Sequential(*modules)
        self.width = model.truncate_dim
        self.prompt_features = {"prompt_length": prompt_length} if prompt_length else {}

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        features = {"token_embeddings": states, "attention_mask": mask.long(), **self.prompt_features}
        return self.steps(features)["sentence_embedding"][:, : self.width]


def _check_module_files(encoder: Encoder, directory: Path) -> None:
    """Raise if a module needs a file that a model would not hold."""
    modules: Any = read_json(directory / MODULES_FILE)
    for index, module in enumerate(modules):
        path = module["path"]
        if not fnmatch(path, MODULE_DIRECTORY_PATTERN if index else ""):
            raise SettingError(
                f"{encoder.name} keeps module {index} in {path!r}. Save it again with sentence-transformers.", "encoder"
            )
        if (directory / path / "pytorch_model.bin").exists() and not any((directory / path).glob("*.safetensors")):
            raise SettingError(
                f"{encoder.name} has no {path}/model.safetensors. Other formats can run code, and are not loaded.",
                "encoder",
            )


def _load_model(encoder: Encoder, directory: Path) -> SentenceTransformer:
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    silence_transformers()
    options: dict[str, Any] = {"model_kwargs": dict(WEIGHT_OPTIONS), **SAFE_LOAD_OPTIONS}
    if (directory / MODULES_FILE).exists():
        _check_module_files(encoder, directory)
        return SentenceTransformer(str(directory), device="cpu", **options)
    # Without the list of modules, the library would ignore the settings of the pooling.
    transformer = Transformer.load(str(directory), **options)
    pooling_settings = Pooling.load_config(str(directory), subfolder=POOLING_DIRECTORY, local_files_only=True)
    pooling = Pooling(transformer.get_embedding_dimension(), pooling_settings.get("pooling_mode", "mean"))
    return SentenceTransformer(modules=[transformer, pooling], device="cpu", **SAFE_LOAD_OPTIONS)


@torch.no_grad()
def load_sentence_network(encoder: Encoder, directory: Path) -> TextNetwork:
    """Raise unless the network gives the library's embeddings of `PROBE_TEXTS`."""
    unsupported = f"{encoder.name} has sentence-transformers settings that Stopwell does not reproduce"
    with translate_load_errors(encoder):
        model = _load_model(encoder, directory)
        transformer = model[0]
        if not isinstance(transformer, Transformer) or transformer.tokenizer is None or len(model) < 2:
            raise SettingError(f"{unsupported}: it must be a text transformer followed by a pooling.", "encoder")
        # The library does not say which weights were missing, and so are random.
        _, report = type(transformer.model).from_pretrained(
            directory, config=transformer.config, output_loading_info=True, **WEIGHT_OPTIONS, **SAFE_LOAD_OPTIONS
        )
        check_weights(encoder, report["missing_keys"])
        expected = model.encode(PROBE_TEXTS, batch_size=1, convert_to_tensor=True, normalize_embeddings=True)
        prompt = model.prompts.get(model.default_prompt_name) or ""
        head = SentenceHead(model, model.preprocess(PROBE_TEXTS[:1], prompt=prompt).get("prompt_length"))

        position_count = min(get_position_count(transformer.config), DEFAULT_TOKEN_COUNT)
        token_count = model.max_seq_length if model.max_seq_length < MAX_TOKEN_COUNT else position_count
        network = TextNetwork(encoder, transformer.model, transformer.tokenizer, head, prompt).eval()
        network.set_window_size(token_count)
        actual = nn.functional.normalize(network(PROBE_TEXTS))
    if actual.shape != expected.shape or (actual - expected).norm(dim=1).max() > MAX_RELATIVE_ERROR:
        raise SettingError(f"{unsupported}, such as a chat template or `processing_kwargs`.", "encoder")
    if encoder.tokens:
        network.set_window_size(min(encoder.tokens, max(token_count, position_count)))
    return network
