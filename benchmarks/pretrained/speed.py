"""STOPWELL_DATA=... python -m benchmarks.pretrained.speed, with sentence-transformers installed.

Embeddings per second beside the scripts of timm's and sentence-transformers' manuals, without loading the model. The
two run in alternating rounds, and must agree on the embeddings.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image

from benchmarks.harness import format_median_range, get_data_path, print_table
from stopwell.features.encoders.embeddings import Cell, Embeddings
from stopwell.features.encoders.hub import fetch_encoder
from stopwell.features.encoders.settings import Encoder
from stopwell.scaffold.encoders import MOBILENET, VIT

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROUND_COUNT = 3

type Embedder = Callable[[], np.ndarray]


def make_stopwell_embedder(name: str, load_cells: Callable[[], Sequence[Cell]]) -> Embedder:
    encoder = Encoder(name=name)
    embeddings = Embeddings(encoder, fetch_encoder(encoder))

    def embed_cells() -> np.ndarray:
        embeddings._memory_cache = {}
        return embeddings(load_cells())

    return embed_cells


def compare_on_images(name: str, image_count: int) -> list[str]:
    files = sorted(get_data_path("images/ants-bees/train").glob("*/*.jpg"))[:image_count]
    embed_with_stopwell = make_stopwell_embedder(name, lambda: [file.read_bytes() for file in files])
    model = timm.create_model(f"local-dir:{fetch_encoder(Encoder(name=name))}", True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.no_grad()
    def embed_with_timm() -> np.ndarray:
        batches = torch.stack([transform(Image.open(file).convert("RGB")) for file in files]).split(32)
        return torch.nn.functional.normalize(torch.cat(list(map(model, batches)))).numpy()

    return compare_embedders(name, embed_with_timm, embed_with_stopwell)


def compare_on_texts(name: str) -> list[str]:
    from sentence_transformers import SentenceTransformer

    texts = pd.read_csv(get_data_path("text/banking77-test.csv"))["text"].drop_duplicates().tolist()[::2]
    embed_with_stopwell = make_stopwell_embedder(name, lambda: texts)
    model = SentenceTransformer(str(fetch_encoder(Encoder(name=name))))
    return compare_embedders(name, lambda: model.encode(texts, normalize_embeddings=True), embed_with_stopwell)


def measure_throughput(embed: Embedder) -> float:
    start = time.perf_counter()
    row_count = len(embed())
    return row_count / (time.perf_counter() - start)


def compare_embedders(name: str, embed_with_library: Embedder, embed_with_stopwell: Embedder) -> list[str]:
    mean_cosine = (embed_with_library() * embed_with_stopwell()).sum(axis=1).mean()  # which also warms both up
    library_rates = []
    stopwell_rates = []
    for _ in range(ROUND_COUNT):
        library_rates.append(measure_throughput(embed_with_library))
        stopwell_rates.append(measure_throughput(embed_with_stopwell))
    return [
        name,
        format_median_range(library_rates, ",.0f"),
        format_median_range(stopwell_rates, ",.0f"),
        f"{np.median(stopwell_rates) / np.median(library_rates):.2f}",
        f"{mean_cosine:.4f}",
    ]


if __name__ == "__main__":
    rows = [compare_on_images(MOBILENET, 224), compare_on_images(VIT, 64), compare_on_texts(MINILM)]
    print_table(rows, "Encoder", "Plain, per s", "Stopwell, per s", "Ratio", "Mean cosine")
