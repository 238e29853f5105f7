"""Cells that list several labels, and the separator that they use."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from typing import TYPE_CHECKING

from stopwell.core.candidates import Candidate, choose_candidate

if TYPE_CHECKING:
    import pandas as pd

SEPARATORS = ",;|+ "
QUOTED_LABEL = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
QUOTED_LIST = re.compile(rf"[\[{{(]\s*(?:(?:{QUOTED_LABEL.pattern})[\s,]*)+[\]}})]")
"""A list as JSON, Python or NumPy writes it."""
MIN_LIST_COUNT = 3


class Support(IntEnum):
    """How strongly the cells show that a character separates labels, rather than being part of a class's name."""

    NONE = 0
    AMBIGUOUS = 1
    CLEAR = 2


def _unquote_label(literal: str) -> str:
    if literal.startswith('"'):
        with suppress(ValueError):
            return json.loads(literal)
    return re.sub(r"\\(.)", r"\1", literal[1:-1])


def split_cell(cell: str, separator: str) -> list[str]:
    """Return the labels in `cell`, without brackets and quotes. A quoted label may contain `separator`."""
    if QUOTED_LIST.fullmatch(cell):
        labels = [_unquote_label(literal).strip() for literal in QUOTED_LABEL.findall(cell)]
    else:
        labels = [label.strip(" '\"") for label in cell.strip("[]{}").split(separator)]
    return [label for label in labels if label]


def split_cells(cells: pd.Series, separator: str) -> pd.Series:
    """Return a Series with an entry for each label in `cells`, indexed like the cell that lists it."""
    present = cells.dropna().astype(object)
    labels_by_cell = {cell: split_cell(cell, separator) for cell in present.unique()}
    return present.map(labels_by_cell.__getitem__).explode().dropna().astype("str")


def _is_positional(lists: list[list[str]]) -> bool:
    """Return whether each word always has the same index, as in compound names such as `North East`."""
    for step in (1, -1):
        positions = {(word, index) for words in lists for index, word in enumerate(words[::step])}
        if len(positions) == len({word for word, _ in positions}):
            return True
    return False


def _are_freely_combined(lists: list[list[str]], row_counts: list[int]) -> bool:
    """Return whether `lists` vary more than a fixed set of two-word class names would."""
    label_count = len(set(chain.from_iterable(lists)))
    return (
        sum(len(labels) > 2 for labels in lists) > 1
        or len(lists) >= min(2 * label_count + 1, math.comb(label_count, 2))
        or 3 * row_counts.count(1) >= len(row_counts)
    )


def _rate_separator(row_counts: Counter[str], separator: str, is_numeric: bool) -> Candidate[str]:
    """Return `separator` with its evidence. `row_counts` has the number of rows for each distinct cell."""
    labels_by_cell = {cell: split_cell(cell, separator) for cell in row_counts}
    lists = {cell: labels for cell, labels in labels_by_cell.items() if len(labels) > 1}
    label_count = len(set(chain.from_iterable(labels_by_cell.values())))
    evidence = f"{separator!r} splits {len(row_counts):,} distinct cells into {label_count:,} labels"
    support = Support.NONE
    repeating_count = sum(len(set(labels)) < len(labels) for labels in lists.values())  # as in `North North East`
    if len(lists) >= MIN_LIST_COUNT and (separator != " " or repeating_count <= 0.2 * len(lists)):
        lone_labels = {labels[0] for labels in labels_by_cell.values() if len(labels) == 1}
        listed_labels = list(chain.from_iterable(lists.values()))
        occur_alone = sum(label in lone_labels for label in listed_labels) >= 0.9 * len(listed_labels)
        cells_per_label = len(row_counts) / label_count
        is_positional = _is_positional(list(lists.values()))
        if separator != " ":
            if occur_alone or (cells_per_label > 1 and not is_positional and not is_numeric):
                support = Support.CLEAR
            elif cells_per_label >= 1.5 and lone_labels and not is_numeric:
                support = Support.AMBIGUOUS
        elif occur_alone and not is_positional:
            is_free = _are_freely_combined(list(lists.values()), [row_counts[cell] for cell in lists])
            support = Support.CLEAR if is_free else Support.AMBIGUOUS
        elif cells_per_label >= 2 and not is_positional and not is_numeric:
            support = Support.CLEAR if cells_per_label >= 3 else Support.AMBIGUOUS
    # A label may contain spaces, so punctuation comes first. A wrong separator leaves fragments, and so more labels.
    return Candidate(separator, evidence, (support, separator != " ", -label_count))


def list_separator_candidates(cells: pd.Series, separators: Iterable[str], is_numeric: bool) -> list[Candidate[str]]:
    """Return a candidate for each of `separators` that `cells` contain. The first item of its rank is a `Support`.

    `is_numeric` says that the cells also parse as numbers.
    """
    present = cells.dropna()
    separators = [separator for separator in separators if present.str.contains(separator, regex=False).any()]
    if not separators:
        return []
    row_counts = Counter(present.str.lower().tolist())
    quoted_lists = [split_cell(cell, ",") for cell in row_counts if QUOTED_LIST.fullmatch(cell)]
    if any(len(labels) > 1 for labels in quoted_lists):
        characters = set("".join(chain.from_iterable(quoted_lists)))
        unused = next((separator for separator in SEPARATORS if separator not in characters), "\t")
        return [Candidate(unused, "the cells are lists of quoted labels", (Support.CLEAR,))]
    if any(re.search(r"\+(\s*[+,;|]|$)|^\+", cell) for cell in row_counts):  # part of a label, as in `c++` or `A+`
        separators = [separator for separator in separators if separator != "+"]
    # Spaces can only be thousands marks if every group has three digits.
    has_short_groups = any(re.search(r"\d (\d\d?|\d{4,})\b", cell) for cell in row_counts)
    return [
        _rate_separator(row_counts, separator, is_numeric and not (separator == " " and has_short_groups))
        for separator in separators
    ]


def choose_separator(candidates: list[Candidate[str]], cells: pd.Series) -> Candidate[str]:
    """Return the clear best of `candidates` for `cells`, which are known to list labels."""
    subject = f"the separator of the labels in {cells.name}"
    hint = "Use one separator throughout, and name it with the setting `label_separator`."
    chosen = choose_candidate(candidates, subject, hint)
    if chosen is None:
        return Candidate(",", "no cell lists several labels")
    labels = set(split_cells(cells.drop_duplicates().str.lower(), chosen.value))
    competitors = [
        replace(other, rank=chosen.rank)
        for other in candidates
        if other.value != " " and _has_compound_label(labels, other.value)
    ]
    return choose_candidate([chosen, *competitors], subject, hint) or chosen


def _has_compound_label(labels: set[str], separator: str) -> bool:
    """Return whether `separator` splits one of `labels` into others of them."""
    split_labels = (split_cell(label, separator) for label in labels)
    return any(len(parts) > 1 and set(parts) <= labels for parts in split_labels)
