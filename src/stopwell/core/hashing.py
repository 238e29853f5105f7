"""64-bit hashes that are the same on every machine and in every release, since splits and pairing depend on them."""

import hashlib
from collections.abc import Iterable

import numpy as np


def mix_hash(values: np.ndarray, other: np.ndarray | int = 0) -> np.ndarray:
    """Return SplitMix64's finaliser of `values` combined with `other`."""
    with np.errstate(over="ignore"):
        bits = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(other, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def hash_strings(texts: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def hash_numbers(values: np.ndarray) -> np.ndarray:
    """Hash `values` without their last 10 bits, which a program that reads and saves a file may change."""
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    return mix_hash((bits + np.uint64(1 << 9)) >> np.uint64(10))


def deduplicate_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return `hashes` with each repeated value mixed with its occurrence index; first occurrences are unchanged."""
    order = np.argsort(hashes, kind="stable")
    occurrences = np.empty(len(hashes), np.uint64)
    occurrences[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return np.where(occurrences, mix_hash(hashes, occurrences), hashes)


def compute_digest(*arrays: np.ndarray) -> str:
    """Return 12 hexadecimal digits of the SHA-256 of `arrays`."""
    return hashlib.sha256(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()[:12]
