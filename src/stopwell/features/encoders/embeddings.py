"""A frozen encoder's embeddings of texts or images. Each is computed once, and cached under a hash of its input."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import import_module
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from tqdm import tqdm

from stopwell.core.code_hash import import_object
from stopwell.core.process import mark_used
from stopwell.core.system_resources import count_cores
from stopwell.features.encoders import EMBEDDING_VERSION, NETWORKS
from stopwell.features.encoders.cache import EmbeddingCache
from stopwell.features.encoders.hub import detect_encoder_type
from stopwell.features.encoders.settings import Encoder
from stopwell.records.study_paths import StudyPaths

MAX_MEMORY_CACHE_SIZE = 100_000
MIN_CHUNK_SIZE = 16
TARGET_CHUNK_COUNT = 32
"""Enough chunks for all cores to finish at about the same time."""

type Cell = str | bytes | np.ndarray
"""A text, the content of an image file, or an image's pixels."""
type Vectors = dict[bytes, np.ndarray]
"""Embeddings by the hash of their cell."""
type UntypedNetwork = Any
"""An `EncoderNetwork`. Importing that class, even for typing, would add PyTorch to every stage's dependencies."""


def _hash_cell(cell: Cell) -> bytes:
    if isinstance(cell, np.ndarray):
        content = str(cell.shape).encode() + cell.tobytes()
    elif isinstance(cell, str):
        content = cell.encode(errors="surrogatepass")
    else:
        content = cell
    return hashlib.sha256(content).digest()[:16]


class Embeddings:
    """An encoder as a function from cells to unit vectors.

    The vectors are rounded to half precision, whether they come from the network or from the study's cache.
    """

    _shared: ClassVar[dict[tuple[str, int], Embeddings]] = {}

    def __init__(self, encoder: Encoder, directory: Path, version: int = EMBEDDING_VERSION) -> None:
        """`directory` holds the files of `encoder`."""
        self.encoder = encoder
        self.directory = directory
        self.version = version
        self.encoder_type = detect_encoder_type(directory)
        self._memory_cache: Vectors = {}

    @classmethod
    def get_shared(cls, encoder: Encoder, directory: Path, version: int = EMBEDDING_VERSION) -> Embeddings:
        """Return the instance that all folds and blend members with this `encoder` and `version` share."""
        key = (encoder.embeddings_key, version)
        if key not in cls._shared or not cls._shared[key].directory.exists():
            cls._shared[key] = cls(encoder, directory, version)
        return cls._shared[key]

    @property
    def is_text_encoder(self) -> bool:
        return self.encoder_type == "text"

    @property
    def input_noun(self) -> str:
        return "texts" if self.is_text_encoder else "images"

    @property
    def column_encodings(self) -> tuple[str, ...]:
        """The encodings of the column types that it embeds."""
        return ("words",) if self.is_text_encoder else ("pixels", "photos")

    def load_network(self) -> UntypedNetwork:
        """Return a new, frozen copy of the network, in evaluation mode."""
        mark_used()
        if self.version == 1:
            load_network = import_object("stopwell.features.encoders.version_1:LOADERS")[self.encoder_type]
        else:
            load_network = import_object(NETWORKS[self.encoder_type])
        return load_network(self.encoder, self.directory).eval().requires_grad_(False)

    @cached_property
    def _network(self) -> UntypedNetwork:
        return self.load_network().to(import_object("stopwell.core.devices:select_device")())

    @property
    def _disk_cache(self) -> EmbeddingCache:
        directory = StudyPaths.from_current_directory().scratch_directory / "embeddings"
        return EmbeddingCache(directory / f"{self.encoder.embeddings_key}-{self.version}.db")

    def _compute_chunks(self, cells: dict[bytes, Cell]) -> Iterator[Vectors]:
        """Yield the embeddings of `cells` a chunk at a time.

        Each chunk runs on one core. That is faster than all cores on one chunk, and independent of the core count.
        """
        torch = import_module("torch")
        network = self._network

        def embed_chunk(keys: tuple[bytes, ...]) -> Vectors:
            with torch.inference_mode():
                vectors = torch.nn.functional.normalize(network([cells[key] for key in keys]))
            return dict(zip(keys, vectors.half().cpu().numpy(), strict=True))

        keys_by_length = sorted(cells, key=lambda key: -len(cells[key]))
        chunk_size = max(MIN_CHUNK_SIZE, min(network.MAX_CHUNK_SIZE, len(cells) // TARGET_CHUNK_COUNT))
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        pool = ThreadPoolExecutor(count_cores())
        try:
            yield from pool.map(embed_chunk, batched(keys_by_length, chunk_size, strict=False))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    def precompute(self, cells: Sequence[Cell]) -> None:
        """Add to the study's cache the embeddings of `cells` that it lacks, with a progress bar.

        Each chunk is written as it finishes, so a killed run keeps its work.
        """
        missing_cells = {_hash_cell(cell): cell for cell in cells}
        for key in self._disk_cache.read(list(missing_cells)):
            del missing_cells[key]
        if not missing_cells:
            return
        warning = self._network.describe_truncation(list(missing_cells.values()))
        if warning:
            print(f"{self.encoder.name}: {warning}", flush=True)
        refresh_seconds = 0.2 if sys.stderr.isatty() else 10
        with tqdm(
            desc=self.encoder.name, total=len(missing_cells), unit=f" {self.input_noun}", mininterval=refresh_seconds
        ) as progress:
            for vectors in self._compute_chunks(missing_cells):
                self._disk_cache.write(vectors)
                progress.update(len(vectors))

    def __call__(self, cells: Sequence[Cell]) -> np.ndarray:
        """Return a row for each of `cells`. Nothing is written to disk, so a served model stores no trace of them."""
        keys = list(map(_hash_cell, cells))
        cells_by_key = dict(zip(keys, cells, strict=True))
        memory_cache = self._memory_cache  # replaced and never mutated, since threads share it
        vectors = {key: memory_cache[key] for key in cells_by_key if key in memory_cache}
        vectors |= self._disk_cache.read([key for key in cells_by_key if key not in vectors])
        missing_cells = {key: cell for key, cell in cells_by_key.items() if key not in vectors}
        if missing_cells:
            for chunk in self._compute_chunks(missing_cells):
                vectors |= chunk
        self._memory_cache = memory_cache | vectors if len(memory_cache) < MAX_MEMORY_CACHE_SIZE else vectors
        return np.array([vectors[key] for key in keys], np.float32)
