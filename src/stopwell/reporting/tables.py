"""Tables that render both as plain text and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tabulate import tabulate

from stopwell.core.text import replace_control_characters

MAX_UNWRAPPED_LENGTH = 14
MAX_WORD_LENGTH = 24
"""A longer word may break anywhere. No number is as long."""
PARAGRAPH_LENGTH = 60
CHARACTER_PIXELS = 8.8
"""The width of a digit in the widest of the common system fonts."""
CELL_PADDING_PIXELS = 16
GRAPHIC_LENGTH = 10
BREAKPOINTS = (300, 360, 440, 520, 600, 700, 800, 900, 1000, 1100, 9999)
"""Widths in pixels, below one of which a table stacks the cells of each row."""


@dataclass(frozen=True)
class IntervalBar:
    """Positions from 0 to 1 on an axis that the rows of a table share."""

    low: float
    value: float
    high: float
    zero: float


@dataclass(frozen=True)
class Cell:
    text: str = ""
    detail: str = ""
    """A muted line under `text`."""
    style: str = ""
    """A CSS class."""
    link: str = ""
    image: str = ""
    """A `data:` URI."""
    bar: float | None = None
    """The fraction of the cell that is shaded."""
    interval: IntervalBar | None = None

    @property
    def is_unwrapped(self) -> bool:
        return max(len(self.text), len(self.detail)) <= MAX_UNWRAPPED_LENGTH

    @property
    def _longest_word_length(self) -> int:
        return max(map(len, f"{self.text} {self.detail}".split()), default=0)

    @property
    def has_long_word(self) -> bool:
        return self._longest_word_length > MAX_WORD_LENGTH

    @property
    def word_length(self) -> int:
        """The width in characters of its longest part that cannot break."""
        return min(MAX_WORD_LENGTH, self._longest_word_length)

    @property
    def min_length(self) -> int:
        """The width in characters at which no number breaks, and a long text stays readable."""
        if self.image or self.interval:
            return GRAPHIC_LENGTH
        length = max(len(self.text), len(self.detail))
        if self.is_unwrapped:
            return length
        if length > PARAGRAPH_LENGTH:
            return MAX_WORD_LENGTH
        return max(self.word_length, MAX_UNWRAPPED_LENGTH)


@dataclass(frozen=True)
class Table:
    title: str
    description: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str | Cell]] = ()
    empty_text: str = ""
    """What stands in place of a table without rows."""
    is_gallery: bool = False
    """Whether each row is one image, in its last cell, with the other cells as its caption."""

    @cached_property
    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    @property
    def header_cells(self) -> list[Cell]:
        return list(map(Cell, self.header))

    @property
    def breakpoint(self) -> int:
        """The least of `BREAKPOINTS` that fits all columns side by side."""
        lengths = [
            max([header_cell.word_length, *(row[index].min_length for row in self.cells)])
            for index, header_cell in enumerate(self.header_cells)
        ]
        pixels = sum(lengths) * CHARACTER_PIXELS + len(lengths) * CELL_PADDING_PIXELS
        return next((width for width in BREAKPOINTS if width >= pixels), BREAKPOINTS[-1])

    def format_text(self) -> str:
        lines = [
            [replace_control_characters(f"{cell.text} {cell.detail}".strip()) for cell in row] for row in self.cells
        ]
        body = (
            tabulate(lines, list(map(replace_control_characters, self.header)), disable_numparse=True)
            if lines
            else self.empty_text
        )
        return f"{replace_control_characters(self.title)}\n{replace_control_characters(self.description)}\n\n{body}"
