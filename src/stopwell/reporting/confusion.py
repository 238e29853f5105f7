"""A confusion matrix, from the rows or from the committed confusion.csv, and its chart."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from stopwell.core.files import translate_read_errors
from stopwell.metrics.classification import compute_confusion_matrix
from stopwell.reporting.history import unescape_cell
from stopwell.reporting.svg import BLUE, DIGIT_WIDTH, GRID, INK, MUTED, RED, WIDTH, Drawing, estimate_text_width
from stopwell.tasks import Task

MAX_CLASSES = 10
MAX_NAME_WIDTH = 130
MAX_CELL_SIZE = 64.0


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    counts: np.ndarray
    """By actual class and then by predicted class."""
    is_multilabel: bool = False
    """Then a cell counts the rows that missed one label and wrongly got another, and the last name is for no label."""

    @classmethod
    def from_rows(cls, task: Task, decisions: np.ndarray, labels: np.ndarray) -> Self:
        predicted, actual, names = task.get_confusion_indices(decisions, labels)
        return cls(
            names, compute_confusion_matrix(predicted, actual, len(names)), task.is_multi_output and bool(task.classes)
        )

    @classmethod
    def read_csv(cls, path: Path, names: list[str], is_multilabel: bool) -> Self:
        """Read the file at `path`. The classes that it has beyond `names` follow them in sorted order."""
        with translate_read_errors(path), path.open(encoding="utf-8", newline="") as file:
            rows = [
                (unescape_cell(actual), unescape_cell(predicted), int(count))
                for actual, predicted, count in list(csv.reader(file))[1:]
            ]
        names = names + sorted({name for row in rows for name in row[:2]} - set(names))
        indices = {name: index for index, name in enumerate(names)}
        counts = np.zeros((len(names), len(names)), int)
        for actual, predicted, count in rows:
            counts[indices[actual], indices[predicted]] = count
        return cls(names, counts, is_multilabel)

    @property
    def mistakes(self) -> np.ndarray:
        return self.counts - np.diag(self.counts.diagonal())


def _select_worst_classes(matrix: ConfusionMatrix) -> list[int]:
    """Return the classes with the lowest F1, each followed by the one that it is most often taken for."""
    counts = matrix.counts
    mistakes = matrix.mistakes
    f1_scores = 2 * counts.diagonal() / (counts.sum(axis=0) + counts.sum(axis=1)).clip(min=1)
    f1_scores[counts.sum(axis=1) == 0] = np.inf
    if matrix.is_multilabel:
        f1_scores[-1] = np.inf
    indices = []
    for index in np.argsort(f1_scores, kind="stable").tolist():
        indices += [index, int(mistakes[index].argmax())] if mistakes[index].any() else [index]
    return list(dict.fromkeys(indices))[: MAX_CLASSES - 1]


def _shorten_name(name: str) -> str:
    """Classes often differ only at the end of their names, so the middle goes."""
    length = min(9, len(name) // 2)
    shortened = name
    while estimate_text_width(shortened) > MAX_NAME_WIDTH:
        shortened = f"{name[:length]}…{name[-length:]}"
        length -= 1
    return shortened


def _describe_cell(count: int, actual: str, predicted: str, is_multilabel: bool) -> str:
    if actual == predicted:
        return f"{count:,} of {actual} predicted correctly"
    if is_multilabel:
        return f"{count:,} with {actual} missed and {predicted} wrongly predicted"
    return f"{count:,} of {actual} taken for {predicted}"


def draw_confusion(matrix: ConfusionMatrix, subtitle: str = "") -> Drawing:
    """Draw `matrix`; of many classes the worst, with a column for all the others so that each row is whole."""
    counts = matrix.counts
    row_names = column_names = matrix.names
    title = "Confusion"
    if len(row_names) > MAX_CLASSES + matrix.is_multilabel:
        selected = _select_worst_classes(matrix)
        others = np.delete(counts[selected], selected, axis=1).sum(axis=1)
        counts = np.column_stack([counts[np.ix_(selected, selected)], others])
        class_count = len(row_names) - matrix.is_multilabel
        selected_count = sum(index < class_count for index in selected)
        title += f": {selected_count} of {class_count:,} {'labels' if matrix.is_multilabel else 'classes'}"
        row_names = [row_names[index] for index in selected]
        column_names = [*row_names, "(others)"]
    drawing = Drawing(title, subtitle or "actual by row, predicted by column")
    labels = list(map(_shorten_name, column_names))
    label_width = max(map(estimate_text_width, labels))
    size = min(MAX_CELL_SIZE, (WIDTH - label_width - 14) / len(labels))
    left = max(label_width + 10, (WIDTH - size * len(labels)) / 2)
    top = drawing.height
    bottom = top + size * len(row_names)
    is_slanted = label_width > size
    drawing.add_element("rect", x=left, y=top, width=size * len(labels), height=bottom - top, fill="none", stroke=GRID)
    for index, label in enumerate(labels):
        middle = (index + 0.5) * size
        if index < len(row_names):
            drawing.add_element("text", label, x=left - 6, y=top + middle + 4, text_anchor="end", fill=MUTED)
        if is_slanted:
            transform = f"translate({left + middle + 3:.1f} {bottom + 11:.1f}) rotate(-45)"
            drawing.add_element("text", label, transform=transform, text_anchor="end", fill=MUTED)
        else:
            drawing.add_element("text", label, x=left + middle, y=bottom + 15, text_anchor="middle", fill=MUTED)
    for row, column in np.argwhere(counts).tolist():
        count = int(counts[row, column])
        x = left + column * size
        y = top + row * size
        group = drawing.add_element("g")
        tooltip = _describe_cell(count, row_names[row], column_names[column], matrix.is_multilabel)
        drawing.add_element("title", tooltip, group)
        opacity = 0.12 + 0.45 * float(count / counts[row].sum()) ** 0.6
        color = BLUE if row == column else RED
        drawing.add_element(
            "rect", None, group, x=x + 0.5, y=y + 0.5, width=size - 1, height=size - 1, fill=color, opacity=opacity
        )
        text = str(count) if len(str(count)) * DIGIT_WIDTH < size or count < 1000 else f"{count / 1000:.0f}k"
        font_size = min(12.0, 12 * size / (len(text) * DIGIT_WIDTH + 1))
        drawing.add_element(
            "text", text, group, x=x + size / 2, y=y + size / 2 + 4, text_anchor="middle", fill=INK, font_size=font_size
        )

    drawing.height = bottom + (0.72 * label_width + 16 if is_slanted else 24)
    drawing.add_legend("band", BLUE, "correct")
    drawing.add_legend("band", RED, "wrong")
    caption = "A stronger shade is a larger part of its row."
    if row_names is not matrix.names:
        caption += " These are the worst, each with what it is most often taken for."
    if matrix.is_multilabel:
        caption += (
            " A red cell counts the rows in which one label was missed and another wrongly predicted, so a row with"
            " several mistakes is in several cells."
        )
    drawing.add_caption(caption)
    return drawing
