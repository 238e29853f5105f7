"""The benchmark's networks that Stopwell has no family for, and the token ids that two of them read."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stopwell.features.base import Features

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
MAX_TOKEN_COUNT = 24
VOCABULARY_SIZE = 4096


@cache
def _load_tokenizer() -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(ENCODER)


class TokenFeatures(Features):
    def transform(self, raw: pd.DataFrame) -> np.ndarray:
        settings = {"padding": "max_length", "truncation": True, "max_length": MAX_TOKEN_COUNT, "return_tensors": "np"}
        return _load_tokenizer()(raw.iloc[:, 0].tolist(), **settings)["input_ids"]


def _build_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first = _build_convolution(inputs, outputs, 3, stride)
        second = _build_convolution(outputs, outputs, 3, 1)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = nn.Identity() if stride == 1 else _build_convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.branch(images) + self.shortcut(images)).relu()


class ResNet(nn.Sequential):
    def __init__(self, outputs: int) -> None:
        stem = (_build_convolution(3, 16, 3, 2), nn.ReLU(inplace=True))
        head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, outputs))
        super().__init__(*stem, ResidualBlock(16, 32, 2), ResidualBlock(32, 64, 2), *head)
        self.to(memory_format=torch.channels_last)


def _compute_mean_state(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _build_token_mask(tokens: Tensor) -> Tensor:
    """Return which of `tokens` are not padding. The first always counts, so that a blank row has a mean."""
    return (tokens != 0) | (torch.arange(tokens.shape[1]) == 0)


class Transformer(nn.Module):
    """A small transformer. Token ids are taken modulo `VOCABULARY_SIZE`, since only a few thousand occur."""

    def __init__(self, outputs: int, width: int = 48) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY_SIZE, width)
        self.positions = nn.Parameter(torch.zeros(MAX_TOKEN_COUNT, width))
        nn.init.normal_(self.words.weight, std=0.1)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.dropout(self.words(tokens.long() % VOCABULARY_SIZE) + self.positions)
        mask = _build_token_mask(tokens)
        return self.head(self.dropout(_compute_mean_state(self.layers(states, src_key_padding_mask=~mask), mask)))


class Encoder(nn.Module):
    """A pretrained BERT, of which all but the word embeddings is fine-tuned."""

    def __init__(self, outputs: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)
        self.encoder.get_input_embeddings().requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(self.encoder.config.hidden_size, outputs))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = _build_token_mask(tokens)
        return self.head(_compute_mean_state(self.encoder(tokens.long(), mask.long()).last_hidden_state, mask))
