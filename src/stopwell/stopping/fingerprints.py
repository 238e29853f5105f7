"""Keys that identify validation rows by their model inputs, since a stopper has no row ids."""

import hashlib
from collections.abc import Sequence
from functools import reduce

import numpy as np

from stopwell.core.hashing import hash_strings, mix_hash


def hash_rows(array: np.ndarray, token_mask: np.ndarray | None = None) -> np.ndarray:
    """Return a uint64 hash of each row of `array`, independent of the row's shape, dtype width and padding.

    Padding is trailing zeros, and the positions where `token_mask`, of shape (rows, tokens), is zero.
    """
    if array.dtype.kind not in "biuf":
        return hash_strings(map(repr, array.reshape(len(array), -1).tolist()))
    # Frameworks cast float64 inputs to float32. Adding zero turns -0.0 into 0.0.
    values = array.astype("<f4") + np.float32(0) if array.dtype.kind == "f" else array.astype("<i8")
    rows = values if token_mask is None else (row[mask != 0] for row, mask in zip(values, token_mask, strict=True))
    digests = (hashlib.blake2b(row.tobytes().rstrip(b"\0"), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def combine_keys(keys_by_input: Sequence[np.ndarray]) -> np.ndarray:
    """Return one key per row from the row hashes of several inputs. The order of `keys_by_input` matters."""
    return reduce(mix_hash, keys_by_input)
