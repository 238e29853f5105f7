"""A column of texts as TF-IDF or word presence, 4 times as fast as scikit-learn's (benchmarks.libraries)."""

import re
import unicodedata
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import regex
from scipy.sparse import csr_matrix

from stopwell.features.settings import TextSettings

type UnicodeForm = Literal["NFC", "NFD", "NFKC", "NFKD"]

STRIP_PATTERNS = {
    # From a first `Name:` line to the first empty one.
    "headers": re.compile(r"\A[\w-]+:.*\n(?:.+\n)*+\n"),
    # From a line of dashes that has at most ten lines after it.
    "footers": re.compile(r"^--+[ \t]*\n(?:.*\n){0,9}+.*\s*\Z", re.MULTILINE),
    "quotes": re.compile(r"^(?:[ \t]*[>|]|In article |.*(?:writes|wrote|says|said):[ \t]*$).*\n?", re.MULTILINE),
}
_UNSPACED_ALPHABETS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED_SCRIPTS = rf"\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Hangul}}ー{_UNSPACED_ALPHABETS}"
_UNSPACED_CHARACTER = rf"(?:[[{_UNSPACED_SCRIPTS}]&&\p{{L}}]\p{{M}}*)"
TOKEN_PATTERNS = [
    rf"[[\p{{L}}\p{{N}}_]--[{_UNSPACED_SCRIPTS}]][[\p{{L}}\p{{N}}\p{{M}}_\u200c\u200d]--[{_UNSPACED_SCRIPTS}]]+"
    rf"|{_UNSPACED_CHARACTER}|\p{{Emoji_Presentation}}",
    rf"(?=({_UNSPACED_CHARACTER}{{2}}))",
    rf"(?=[{_UNSPACED_ALPHABETS}])(?=({_UNSPACED_CHARACTER}{{3}}))",
]
"""The first pattern matches words, with their combining marks, or single characters of a script without spaces.

The others match the bigrams of such characters and, in the alphabetic scripts, their trigrams.
"""
ASCII_WORD_PATTERN = re.compile(r"\w\w+")
"""A faster equivalent of `TOKEN_PATTERNS` for ASCII text."""
UNICODE_FORM: UnicodeForm = "NFKC"
CHARACTER_NGRAM_SIZES = range(2, 6)


def normalize_texts(column: pd.Series, settings: TextSettings, unicode_form: UnicodeForm | None) -> list[str]:
    """Return the texts of `column` in `unicode_form` and lower case, without the parts in `settings.strip`."""
    texts = column.fillna("").tolist()
    if unicode_form:
        texts = [unicodedata.normalize(unicode_form, text) for text in texts]
    for part, pattern in STRIP_PATTERNS.items():
        if part in settings.strip:
            texts = [pattern.sub("", text.replace("\r\n", "\n")) for text in texts]
    return [text.lower() for text in texts]


def _count_strings(string_lists: pa.Array) -> tuple[csr_matrix, pa.Array]:
    """Return the count of each distinct string in each of `string_lists`, and the distinct strings."""
    encoded = string_lists.flatten().dictionary_encode()
    entries = (np.ones(len(encoded), np.float32), encoded.indices.to_numpy(), string_lists.offsets.to_numpy())
    return csr_matrix(entries, (len(string_lists), len(encoded.dictionary))), encoded.dictionary


def _extract_character_ngrams(token: str) -> list[str]:
    padded = f" {token} " if token else ""
    return [padded[start : start + size] for size in CHARACTER_NGRAM_SIZES for start in range(len(padded) - size + 1)]


def _extract_terms(text: str, patterns: list[regex.Pattern], max_ngram_size: int) -> list[str]:
    """Return the words that the first of `patterns` matches, their n-grams, and the matches of the other patterns."""
    other_matches: list[list[str]] = []
    if text.isascii():
        words = ASCII_WORD_PATTERN.findall(text)
    else:
        words, *other_matches = (pattern.findall(text) for pattern in patterns)
    if max_ngram_size == 1 and not other_matches:
        return words
    terms = list(words)
    for size in range(2, max_ngram_size + 1):
        ngrams = zip(*(words[start:] for start in range(size)), strict=False)
        terms.extend(map(" ".join, ngrams))
    terms.extend(chain(*other_matches))
    return terms


def _count_terms(
    texts: list[str], unit: str, settings: TextSettings, patterns: list[str], terms: list[str] | None
) -> tuple[csr_matrix, pa.Array]:
    """Return the count of each term in each text, and the terms. With `terms` None, count all in sorted order."""
    list_type = pa.large_list(pa.large_string())
    compiled_patterns = [regex.compile(pattern, regex.V1) for pattern in patterns]
    extract_terms = partial(_extract_terms, patterns=compiled_patterns, max_ngram_size=settings.ngrams)
    if unit == "words" and settings.ngrams > 1:
        counts, seen_terms = _count_strings(pa.array(map(extract_terms, texts), list_type))
    else:
        # Each distinct token between spaces is analysed once, and not each time that it occurs.
        token_counts, tokens = _count_strings(pa.compute.utf8_split_whitespace(pa.array(texts, pa.large_string())))
        analyze_token = extract_terms if unit == "words" else _extract_character_ngrams
        counts_per_token, seen_terms = _count_strings(pa.array(map(analyze_token, tokens.to_pylist()), list_type))
        counts = token_counts @ counts_per_token

    output_terms = seen_terms.sort() if terms is None else pa.array(terms, pa.large_string())
    output_indices = pa.compute.index_in(seen_terms, output_terms).fill_null(-1).to_numpy()
    seen_indices = np.flatnonzero(output_indices >= 0)
    ones = np.ones(len(seen_indices), np.float32)
    selection = csr_matrix((ones, (seen_indices, output_indices[seen_indices])), (len(seen_terms), len(output_terms)))
    return counts @ selection, output_terms


@dataclass(frozen=True)
class Vocabulary:
    """The terms of one text column, with the tokenisation that they were fitted under."""

    column: str
    unit: str
    """`words` or `characters`."""
    terms: list[str]
    idf: np.ndarray
    patterns: list[str]
    unicode_form: UnicodeForm | None
    """The argument of `normalize_texts` for the texts that it transforms."""

    @classmethod
    def fit(cls, column: str, unit: str, texts: list[str], settings: TextSettings) -> tuple[Self, csr_matrix]:
        """Return the vocabulary of the normalised `texts`, and their term matrix."""
        counts, terms = _count_terms(texts, unit, settings, TOKEN_PATTERNS, terms=None)
        document_frequency = np.bincount(counts.indices, minlength=counts.shape[1])
        selected = np.argsort(-document_frequency, kind="stable")[: settings.max_words]
        selected = np.sort(selected[document_frequency[selected] >= settings.min_texts])
        idf = (np.log((1 + len(texts)) / (1 + document_frequency[selected])) + 1).astype(np.float32)
        vocabulary = cls(column, unit, terms.take(selected).to_pylist(), idf, TOKEN_PATTERNS, UNICODE_FORM)
        return vocabulary, vocabulary._apply_weighting(counts[:, selected], settings)

    def transform(self, texts: list[str], settings: TextSettings) -> csr_matrix:
        counts, _ = _count_terms(texts, self.unit, settings, self.patterns, self.terms)
        return self._apply_weighting(counts, settings)

    def _apply_weighting(self, counts: csr_matrix, settings: TextSettings) -> csr_matrix:
        """Turn `counts`, in place, into 0/1 values or into sublinear TF-IDF rows of unit length."""
        counts.sort_indices()
        if settings.weighting == "presence":
            counts.data[:] = 1
            return counts
        counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
        row_indices = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        counts.data /= np.sqrt(np.bincount(row_indices, counts.data**2))[row_indices]
        return counts
