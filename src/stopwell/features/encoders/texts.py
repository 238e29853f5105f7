"""A text encoder of transformers. Texts are batched by length, and a long one is read in windows."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from stopwell.core.errors import SettingError
from stopwell.features.encoders.hub import MODULES_FILE, POOLING_DIRECTORY
from stopwell.features.encoders.network import (
    SAFE_LOAD_OPTIONS,
    EncoderNetwork,
    load_transformers_model,
    translate_load_errors,
)
from stopwell.features.encoders.settings import Encoder

BATCH_TOKENS = {"cpu": 768, "cuda": 32_768}
"""The tokens in a batch, by device type. On a CPU, about as many as fit in its cache."""
DEFAULT_TOKEN_COUNT = 512
TRUNCATION_SAMPLE_SIZE = 1000

type Pool = Callable[[Tensor, Tensor], Tensor]
"""From a batch's token states and its attention mask to a vector for each row."""


def compute_mean_state(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def get_position_count(config: PreTrainedConfig) -> float:
    position_count = getattr(config, "max_position_embeddings", -1)
    return position_count if position_count > 0 else math.inf


class TextNetwork(EncoderNetwork[str]):
    MAX_CHUNK_SIZE = 512

    def __init__(
        self, encoder: Encoder, model: nn.Module, tokenizer: PreTrainedTokenizerBase, pool: Pool, prompt: str = ""
    ) -> None:
        """`prompt` begins every window. Call `set_window_size` before use."""
        super().__init__()
        if encoder.size:
            raise SettingError(f"`size` is for images, and {encoder.name} reads texts.", "encoder")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, every word would be unknown
            raise SettingError(f"{encoder.name} has no tokenizer.json or vocabulary.", "encoder")
        self.model = model
        self.tokenizer = tokenizer
        self.pool = pool
        self.prompt = prompt
        self.max_window_count = encoder.windows
        self.padding_token = tokenizer.pad_token_id or 0
        self.leading_tokens, self.trailing_tokens = self._find_special_tokens()
        if tokenizer.is_fast:
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        self.prompt_length = len(self._tokenize([prompt.rstrip()])[0])

    def _find_special_tokens(self) -> tuple[list[int], list[int]]:
        """Return the tokens that the tokenizer puts before a text, and those that it puts after."""
        text_tokens = self.tokenizer.encode("a", add_special_tokens=False)
        all_tokens = self.tokenizer.encode("a")
        start = all_tokens.index(text_tokens[0])
        return all_tokens[:start], all_tokens[start + len(text_tokens) :]

    def set_window_size(self, token_count: float) -> None:
        """`token_count` includes the special tokens and the prompt."""
        reserved_count = len(self.leading_tokens) + len(self.trailing_tokens) + self.prompt_length
        self.window_capacity = int(token_count) - reserved_count
        if self.window_capacity < 1:
            raise SettingError(
                f"`tokens` is {token_count}, but the prompt and special tokens take {reserved_count}.",
                "encoder",
            )

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            return self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _tokenize_with_prompt(self, texts: Sequence[str]) -> list[list[int]]:
        return self._tokenize([self.prompt + text for text in texts])

    def _split_into_windows(self, prompted_tokens: list[int]) -> list[list[int]]:
        """Return windows of equal length, evenly spaced from the first token to the last, so that none is very short.

        They leave gaps if `max_window_count` windows cannot cover the text.
        """
        prefix = [*self.leading_tokens, *prompted_tokens[: self.prompt_length]]
        tokens = prompted_tokens[self.prompt_length :]
        window_count = min(self.max_window_count, max(1, math.ceil(len(tokens) / self.window_capacity)))
        length = min(self.window_capacity, math.ceil(len(tokens) / window_count))
        windows = []
        for index in range(window_count):
            start = round(index * (len(tokens) - length) / max(1, window_count - 1))
            window = [*prefix, *tokens[start : start + length], *self.trailing_tokens]
            windows.append(window or [self.padding_token])
        return windows

    def describe_truncation(self, cells: Sequence[str]) -> str:
        sample = cells[:: len(cells) // TRUNCATION_SAMPLE_SIZE + 1]
        max_token_count = self.window_capacity * self.max_window_count
        truncated_fraction = np.mean([len(tokens) > max_token_count for tokens in self._tokenize_with_prompt(sample)])
        if not truncated_fraction:
            return ""
        coverage = "their start" if self.max_window_count == 1 else f"{self.max_window_count} evenly spaced windows"
        return (
            f"{truncated_fraction:.1%} of the texts have over {max_token_count:,} tokens, and it reads {coverage}. "
            "For more, raise `windows`."
        )

    def _group_by_length(self, windows: list[list[int]]) -> Iterator[list[int]]:
        """Yield the indices in `windows` of each batch, in ascending order of length."""
        batch: list[int] = []
        for index in sorted(range(len(windows)), key=lambda index: len(windows[index])):
            if batch and (len(batch) + 1) * len(windows[index]) > BATCH_TOKENS[self.device.type]:
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _embed_windows(self, windows: list[list[int]]) -> Tensor:
        """Return a vector for each of `windows`, of which the last must be the longest."""
        width = len(windows[-1])
        padded = [window + [self.padding_token] * (width - len(window)) for window in windows]
        lengths = torch.tensor(list(map(len, windows)), device=self.device)
        mask = torch.arange(width, device=self.device) < lengths[:, None]
        states = self.model(input_ids=torch.tensor(padded, device=self.device), attention_mask=mask).last_hidden_state
        return self.pool(states, mask)

    def forward(self, cells: Sequence[str]) -> Tensor:
        """Return the mean vector of each text's windows."""
        windows_by_text = list(map(self._split_into_windows, self._tokenize_with_prompt(cells)))
        windows = [window for text_windows in windows_by_text for window in text_windows]
        batches = list(self._group_by_length(windows))
        vectors = torch.cat([self._embed_windows([windows[index] for index in batch]) for batch in batches])
        vectors = vectors[np.concatenate(batches).argsort()]
        if len(windows) == len(cells):
            return vectors
        window_counts = list(map(len, windows_by_text))
        return torch.stack([text_vectors.mean(0) for text_vectors in vectors.split(window_counts)])


def load_plain_network(encoder: Encoder, directory: Path, token_count: int = DEFAULT_TOKEN_COUNT) -> TextNetwork:
    """Return the mean of a transformer's token states, in windows of at most `token_count` by default."""
    model, _ = load_transformers_model(encoder, directory)
    with translate_load_errors(encoder):
        tokenizer = AutoTokenizer.from_pretrained(directory, **SAFE_LOAD_OPTIONS)
        network = TextNetwork(encoder, model, tokenizer, compute_mean_state)
    limit = min(tokenizer.model_max_length, get_position_count(model.config))
    network.set_window_size(min(encoder.tokens or token_count, limit))
    return network


def load_text_network(encoder: Encoder, directory: Path) -> TextNetwork:
    if not (directory / MODULES_FILE).exists() and not (directory / POOLING_DIRECTORY).exists():
        return load_plain_network(encoder, directory)
    from stopwell.features.encoders.sentence_models import load_sentence_network

    return load_sentence_network(encoder, directory)
