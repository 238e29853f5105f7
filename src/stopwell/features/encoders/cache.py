"""The study's cache of embeddings: an SQLite file that maps the hash of a cell to its unit vector."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

LOCK_TIMEOUT_SECONDS = 600
NORM_TOLERANCE = 0.002
"""Half precision rounds a unit vector's norm by less than this."""
CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _parse_vector(content: object) -> np.ndarray | None:
    """Return None if `content` is damaged. SQLite keeps no checksum of a value."""
    if not isinstance(content, bytes) or len(content) % 2:
        return None
    vector = np.frombuffer(content, np.float16)
    return vector if abs(np.linalg.norm(vector.astype(np.float32)) - 1) < NORM_TOLERANCE else None


@dataclass(frozen=True)
class EmbeddingCache:
    """Everything in it can be recomputed, so a corrupt entry counts as missing."""

    file: Path

    def read(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        vectors = {}
        if self.file.exists():
            with suppress(sqlite3.DatabaseError), closing(self._connect()) as connection:
                for key in keys:
                    row = connection.execute("SELECT numbers FROM cells WHERE key = ?", [key]).fetchone()
                    vector = _parse_vector(row[0]) if row else None
                    if vector is not None:
                        vectors[key] = vector
        return vectors

    def write(self, vectors: dict[bytes, np.ndarray]) -> None:
        try:
            self._insert(vectors)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in CORRUPTION_CODES:
                raise
            self.file.unlink(missing_ok=True)
            self._insert(vectors)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.file, timeout=LOCK_TIMEOUT_SECONDS)

    def _insert(self, vectors: dict[bytes, np.ndarray]) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with closing(self._connect()) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS cells (key BLOB PRIMARY KEY, numbers BLOB)")
            rows = ((key, vector.tobytes()) for key, vector in vectors.items())
            connection.executemany("REPLACE INTO cells VALUES (?, ?)", rows)
