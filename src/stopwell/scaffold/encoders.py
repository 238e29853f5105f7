"""Select pretrained encoders for `stopwell init`: the best ones that embed the data within a time budget."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stopwell.core import system_resources
from stopwell.core.files import JsonObject
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.readers.images import open_image
from stopwell.data.rows import Rows
from stopwell.records.schema import ORIGINALS

type TextEncoders = dict[str, float]
"""The operations per token of sentence-transformers models, from the most accurate to the fastest."""

CORE_FLOPS = 7e10
GPU_FLOPS = 1e13
"""With `CORE_FLOPS`, the operations per second that an encoder achieves."""
SAMPLE_SIZE = 500

ENGLISH_ENCODERS: TextEncoders = {"all-mpnet-base-v2": 1.8e8, "all-MiniLM-L12-v2": 4.6e7, "all-MiniLM-L6-v2": 2.3e7}
MULTILINGUAL_ENCODERS: TextEncoders = {"paraphrase-multilingual-MiniLM-L12-v2": 4.6e7}
ENGLISH_STOP_WORDS = "the|and|of|to|is|it|that|for|with|you|my|this|was|have|not|what|how|be|are|i"
NON_ENGLISH_STOP_WORDS = (
    "de|la|el|que|y|en|los|le|les|et|des|est|un|une|und|der|die|das|ist|ich|che|di|il|uma|het|een|yang|dan"
)
NON_LATIN_CHARACTER = r"[^\x00-\u036f\u2000-\u2bff\U0001f000-\U0010ffff]"
ACCENTED_LETTER = "[\u00c0-\u024f]"
WINDOW_TOKENS = 128
MAX_WINDOWS = 4
TEXT_BUDGET_SECONDS = 120

VIT = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
VIT_PATCH_SIZE = 16
VIT_OPERATIONS_PER_PATCH = 4.5e7
VIT_IMAGE_SIZES = (224, 192, 160)
MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
MOBILENET_IMAGE_SIZE = 160
MOBILENET_OPERATIONS_PER_IMAGE = 5.5e8
MIN_PHOTO_SIZE = 32


@dataclass(frozen=True)
class EncoderCandidate:
    settings: JsonObject
    operation_count: float
    """The floating-point operations that embed all rows."""

    @property
    def estimated_seconds(self) -> float:
        flops = GPU_FLOPS if system_resources.has_gpu() else CORE_FLOPS * system_resources.count_cores()
        return self.operation_count / flops


def _select_within_budget(candidates: list[EncoderCandidate], budget_seconds: float) -> EncoderCandidate:
    """Return the first of `candidates` that takes at most `budget_seconds`, or else the last, which is the fastest."""
    affordable = (candidate for candidate in candidates if candidate.estimated_seconds <= budget_seconds)
    return next(affordable, candidates[-1])


def _find_language_encoders(texts: pd.Series, min_word_count: int) -> TextEncoders | None:
    """Return the encoders for the language of `texts`.

    Return None for codes and names, on which an encoder is no better than a bag of words. Texts that average fewer
    than `min_word_count` words count as language only if they contain stop words.
    """
    if texts.str.count("[A-Za-z]").sum() <= texts.str.count(NON_LATIN_CHARACTER).sum():
        return MULTILINGUAL_ENCODERS
    words = texts.str.lower().str.split().explode().dropna().str.strip("\"'.,;:!?()")
    english_fraction = words.str.fullmatch(ENGLISH_STOP_WORDS).mean()
    non_english_fraction = words.str.fullmatch(NON_ENGLISH_STOP_WORDS).mean()
    is_short = len(words) < min_word_count * len(texts)
    if words.str.isalpha().mean() < 0.6 or (is_short and max(english_fraction, non_english_fraction) < 0.05):
        return None
    accented_fraction = words.str.contains(ACCENTED_LETTER).mean()
    if max(non_english_fraction, accented_fraction) > max(english_fraction, 0.02):
        return MULTILINGUAL_ENCODERS
    return ENGLISH_ENCODERS


def _select_text_encoder(columns: list[pd.Series], row_count: int, min_word_count: int) -> EncoderCandidate | None:
    """Return one encoder for all of `columns`, or None if none of them contains natural language."""
    samples = [column.dropna().iloc[:: len(column) // SAMPLE_SIZE + 1] for column in columns]
    samples = [sample for sample in samples if len(sample)]
    encoders_by_column = [_find_language_encoders(sample, min_word_count) for sample in samples]
    if not any(encoders_by_column):
        return None
    encoders = MULTILINGUAL_ENCODERS if MULTILINGUAL_ENCODERS in encoders_by_column else ENGLISH_ENCODERS
    # A token is about 4 bytes, and each text gets 2 special tokens.
    token_counts = [sample.str.encode("utf-8").str.len().to_numpy() / 4 + 2 for sample in samples]
    has_long_texts = max(counts.max() for counts in token_counts) > 2 * WINDOW_TOKENS

    def build_candidate(name: str, window_count: int) -> EncoderCandidate:
        settings: JsonObject = {"name": f"sentence-transformers/{name}"}
        if has_long_texts:
            settings |= {"tokens": WINDOW_TOKENS, "windows": window_count}
        tokens_per_row = sum(np.minimum(counts, WINDOW_TOKENS * window_count).mean() for counts in token_counts)
        return EncoderCandidate(settings, encoders[name] * tokens_per_row * row_count)

    names = list(encoders)
    if len(names) > 1 and not system_resources.has_gpu():
        names = names[1:]  # The largest model justifies its download only on a GPU.
    candidates = [build_candidate(name, MAX_WINDOWS) for name in names]
    candidates += [build_candidate(names[-1], window_count) for window_count in (2, 1)]
    return _select_within_budget(candidates, TEXT_BUDGET_SECONDS)


def _select_image_encoder(image_count: int) -> EncoderCandidate:
    """Return an encoder and its input size. Small images are upscaled too, to match its pretraining resolution."""
    candidates = []
    for size in VIT_IMAGE_SIZES:
        patch_count = (size // VIT_PATCH_SIZE) ** 2 + 1
        operation_count = VIT_OPERATIONS_PER_PATCH * patch_count * image_count
        candidates.append(EncoderCandidate({"name": VIT, "size": size}, operation_count))
    mobilenet_settings = {"name": MOBILENET, "size": MOBILENET_IMAGE_SIZE}
    candidates.append(EncoderCandidate(mobilenet_settings, MOBILENET_OPERATIONS_PER_IMAGE * image_count))
    return _select_within_budget(candidates, budget_seconds=min(1200, 30 + image_count / 30))


def _has_photos(train: Rows) -> bool:
    """Return whether the images of `train` are large enough for an encoder, which digits and icons are not."""
    schema = train.schema
    size: float
    if schema.has_originals:
        originals = train.inputs[ORIGINALS].dropna().iloc[:SAMPLE_SIZE]
        size = float(np.median([min(open_image(content).size) for content in originals]))
    else:
        size = min(schema.image_shape[:2])
    return size > MIN_PHOTO_SIZE or (size == MIN_PHOTO_SIZE and schema.image_shape[2] == 3)


def _select_columns(rows: Rows, encoding: str) -> list[pd.Series]:
    type_names = rows.schema.columns
    return [rows.inputs[name] for name in type_names if COLUMN_TYPES[type_names[name]].encoding == encoding]


def select_encoders(train: Rows, row_count: int) -> list[EncoderCandidate]:
    """Return up to one image encoder and one text encoder for `train`. `row_count` is the total of all splits."""
    if train.modality.is_visual:
        return [_select_image_encoder(row_count)] if _has_photos(train) else []
    encoders = []
    if photo_columns := _select_columns(train, "photos"):
        encoders.append(_select_image_encoder(row_count * len(photo_columns)))
    min_word_count = 8 if train.modality.is_tabular else 1
    if text_encoder := _select_text_encoder(_select_columns(train, "words"), row_count, min_word_count):
        encoders.append(text_encoder)
    return encoders
