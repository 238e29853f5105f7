"""A chart's frame, marks and legend as SVG. It needs no script, and ElementTree keeps users' text as text.

A chart takes a seventh of Matplotlib's time, and has hover values too (benchmarks.libraries).
"""

import math
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal
from xml.etree import ElementTree

import numpy as np

from stopwell.core.text import replace_control_characters, truncate_text

# A page sets these variables for its dark theme. A chart on its own has the light one.
INK = "var(--ink,#1f2328)"
MUTED = "var(--muted,#59636e)"
GRID = "var(--line,#e1e5eb)"
PAPER = "var(--card,#fff)"
BLUE = "var(--blue,#2563c9)"
ORANGE = "var(--orange,#b8650f)"
GREEN = "var(--green,#1a7f4b)"
RED = "var(--red,#c93c37)"
YELLOW = "var(--yellow,#e0a800)"
PALETTE = (
    BLUE,
    ORANGE,
    GREEN,
    "var(--purple,#8250df)",
    RED,
    "var(--cyan,#0e93b0)",
    "var(--pink,#d6409f)",
    "var(--olive,#8a8a00)",
    "var(--brown,#7d4e38)",
    INK,
)
WIDTH = 350
"""That of a phone's column, so that text is drawn there at its own size."""
STYLE = ".hover g{visibility:hidden;pointer-events:none}.hover:hover g{visibility:visible}"
CHARACTER_WIDTH = 7.0
DIGIT_WIDTH = 7.7
LINE_HEIGHT = 16
MAX_TITLE_LENGTH = 44
MAX_LINE_LENGTH = 50
GLYPH_WIDTH = 24
BAND_OPACITY = 0.22
DASHES = "4 3"

type Span = tuple[float, float]
type Attribute = str | float
type Marker = Literal["dot", "ring", "diamond"]
type Glyph = Marker | Literal["line", "dashes", "faint line", "band", "arrow", "rule"]


def estimate_text_width(text: str) -> float:
    """Return the width of `text` in pixels, in the widest of the common system fonts."""
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    capital_count = sum(character.isupper() or character in "mw%" for character in text)
    digit_count = sum(character.isdigit() for character in text)
    return len(text) * CHARACTER_WIDTH + 6 * wide_count + 2 * capital_count + 0.7 * digit_count


def compute_ticks(span: Span, max_count: int, min_step: float = 0) -> dict[float, str]:
    """Return round values within `span`, each with a label that tells it from its neighbours."""
    low, high = span
    power = 10.0 ** math.floor(math.log10((high - low) / max_count))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= max_count)
    step = max(step, min_step)
    values = [index * step for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    if decimals > 5 or max(abs(low), abs(high)) >= 1e8:
        digits = math.ceil(math.log10(max(abs(low), abs(high)) / step)) + 1
        return {value: f"{value:.{digits}g}" for value in values}
    return {value: f"{value:,.{decimals}f}" if value else "0" for value in values}


class Drawing:
    """It grows downwards, by a title, a body, and then its legend."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        label = replace_control_characters(f"{title}: {subtitle}" if subtitle else title)
        self.root.attrib |= {"aria-label": label, "font-size": "12", "font-family": "system-ui, sans-serif"}
        self.height = 2.0
        self._legend_end = float(WIDTH)
        self.add_element("style", STYLE)
        self.add_element("rect", width="100%", height="100%", fill=PAPER)
        self.add_text_line(truncate_text(title, MAX_TITLE_LENGTH), fill=INK, font_weight=600)
        if subtitle:
            self.add_text_line(truncate_text(subtitle, MAX_LINE_LENGTH), fill=MUTED)
        self.height += 10

    def add_element(
        self, tag: str, text: str | None = None, parent: ElementTree.Element | None = None, /, **attributes: Attribute
    ) -> ElementTree.Element:
        formatted = {
            key.rstrip("_").replace("_", "-"): f"{value:.5g}" if isinstance(value, float) else str(value)
            for key, value in attributes.items()
        }
        element = ElementTree.SubElement(self.root if parent is None else parent, tag, formatted)
        element.text = text and replace_control_characters(text)
        return element

    def add_text_line(self, text: str, indent: float = 2, **attributes: Attribute) -> None:
        """Append `text` below all else. It is condensed if it would be wider than the drawing."""
        self.height += LINE_HEIGHT
        if estimate_text_width(text) > 1.2 * (WIDTH - indent):
            attributes |= {"textLength": WIDTH - indent - 2, "lengthAdjust": "spacingAndGlyphs"}
        self.add_element("text", text, x=indent, y=self.height - 4, **attributes)

    def add_caption(self, text: str) -> None:
        for line in textwrap.wrap(text, MAX_LINE_LENGTH):
            self.add_text_line(line, fill=MUTED)
        self.end_legend_line()

    def end_legend_line(self) -> None:
        self._legend_end = WIDTH

    def add_marker(self, marker: Marker, x: float, y: float, color: str) -> None:
        """Draw `marker` at the pixel position `x`, `y`."""
        if marker == "diamond":
            path = f"M{x:.1f} {y - 6:.1f}l6 6l-6 6l-6 -6z"
            self.add_element("path", d=path, fill=color, stroke=PAPER, class_=marker)
        elif marker == "ring":
            self.add_element("circle", cx=x, cy=y, r=3.5, fill=PAPER, stroke=color, stroke_width=1.6, class_=marker)
        else:
            self.add_element("circle", cx=x, cy=y, r=4.5, fill=color, stroke=PAPER, class_=marker)

    def add_arrow(self, start: float, end: float, y: float, color: str) -> None:
        """Draw an arrow that points right, between two pixel positions."""
        path = f"M{start:.1f} {y:.1f}H{end:.1f}m-5 -3.5l5 3.5l-5 3.5"
        self.add_element("path", d=path, fill="none", stroke=color, stroke_width=1.2, class_="arrow")

    def add_legend(self, glyph: Glyph, color: str, text: str) -> None:
        """Explain one kind of mark. Short entries share a line."""
        lines = textwrap.wrap(text, MAX_LINE_LENGTH - 2) or [""]
        width = GLYPH_WIDTH + estimate_text_width(lines[0])
        left = self._legend_end
        if len(lines) > 1 or left + width > WIDTH:
            left = 2
        else:
            self.height -= LINE_HEIGHT
        self._draw_glyph(glyph, left, self.height + LINE_HEIGHT / 2, color)
        for line in lines:
            self.add_text_line(line, left + GLYPH_WIDTH, fill=MUTED)
        self._legend_end = WIDTH if len(lines) > 1 else left + width + 8

    def _draw_glyph(self, glyph: Glyph, left: float, y: float, color: str) -> None:
        right = left + GLYPH_WIDTH - 6
        middle = (left + right) / 2
        match glyph:
            case "dot" | "ring" | "diamond":
                self.add_marker(glyph, middle, y, color)
            case "band":
                self.add_element("rect", x=left, y=y - 6, width=right - left, height=12, fill=color, opacity=0.35)
            case "arrow":
                self.add_arrow(left, right, y, color)
            case "rule":
                self.add_element("path", d=f"M{middle} {y - 6}v13", stroke=color, stroke_dasharray=DASHES)
            case _:
                style: dict[str, Attribute] = {"opacity": 0.3 if glyph == "faint line" else 1}
                if glyph == "dashes":
                    style["stroke_dasharray"] = DASHES
                self.add_element("path", d=f"M{left} {y}H{right}", stroke=color, stroke_width=2, **style)

    def __str__(self) -> str:
        height = f"{self.height + 4:g}"
        self.root.attrib |= {"viewBox": f"0 0 {WIDTH} {height}", "width": str(WIDTH), "height": height}
        return ElementTree.tostring(self.root, encoding="unicode")


def _widen_empty_span(span: Span) -> Span:
    low, high = span
    margin = (abs(low) or 1) / 2
    return span if high - low > 1e-12 * margin else (low - margin, low + margin)


class Plot(Drawing):
    """With two axes. A line is clipped where it leaves them."""

    def __init__(
        self,
        title: str,
        x_title: str,
        x_span: Span,
        y_span: Span,
        subtitle: str = "",
        y_ticks: Mapping[float, str] | None = None,
        body_height: float = 166,
        min_x_step: float = 0,
    ) -> None:
        super().__init__(title, subtitle)
        self.x_span = _widen_empty_span(x_span)
        self.y_span = _widen_empty_span(y_span)
        y_ticks = y_ticks or compute_ticks(self.y_span, 6)
        self.left = max(44.0, *(estimate_text_width(label) + 8 for label in y_ticks.values()))
        self.right = WIDTH - 14.0
        self.top = self.height
        self.bottom = self.top + body_height
        for value, label in y_ticks.items():
            y = self.scale_y(value)
            self.add_element("line", x1=self.left, x2=self.right, y1=y, y2=y, stroke=GRID)
            self.add_element("text", label, x=self.left - 5, y=y + 4, fill=MUTED, text_anchor="end")
        self._draw_x_ticks(min_x_step)
        x_title = truncate_text(x_title, MAX_LINE_LENGTH)
        self.add_element("text", x_title, x=WIDTH / 2, y=self.bottom + 32, fill=MUTED, text_anchor="middle")
        self.height = self.bottom + 40

    def _draw_x_ticks(self, min_step: float) -> None:
        label_width = max(map(len, compute_ticks(self.x_span, 5, min_step).values()), default=1) * DIGIT_WIDTH
        max_count = int(np.clip((self.right - self.left) / (label_width + 14), 2, 6))
        for value, label in compute_ticks(self.x_span, max_count, min_step).items():
            x = self.scale_x(value)
            self.add_element("path", d=f"M{x:.1f} {self.bottom}v4", stroke=MUTED)
            x = min(x, WIDTH - len(label) * DIGIT_WIDTH / 2)
            self.add_element("text", label, x=x, y=self.bottom + 16, fill=MUTED, text_anchor="middle")

    def scale_x(self, value: float) -> float:
        return float(np.interp(value, self.x_span, (self.left, self.right)))

    def scale_y(self, value: float) -> float:
        fraction = float(np.clip((value - self.y_span[0]) / np.ptp(self.y_span), -99, 99))
        return self.bottom - fraction * (self.bottom - self.top)

    def draw_line(self, xs: Iterable[float], ys: Iterable[float], color: str, **attributes: Attribute) -> None:
        points = [f"{self.scale_x(x):.1f},{self.scale_y(y):.1f}" for x, y in zip(xs, ys, strict=True)]
        top = self.top - 2
        height = self.bottom - self.top + 4
        viewport = self.add_element("svg", y=top, width=WIDTH, height=height, viewBox=f"0 {top} {WIDTH} {height}")
        style: dict[str, Attribute] = {"stroke_width": 1.8, "stroke_linejoin": "round"}
        if len(points) == 1:  # A lone point shows as a dot.
            points *= 2
            style |= {"stroke_width": 5, "stroke_linecap": "round"}
            attributes = {}
        style |= attributes
        self.add_element("polyline", None, viewport, points=" ".join(points), fill="none", stroke=color, **style)

    def draw_band(self, span: Span, color: str) -> None:
        left, right = map(self.scale_x, span)
        height = self.bottom - self.top
        self.add_element(
            "rect", x=left, y=self.top, width=right - left, height=height, fill=color, opacity=BAND_OPACITY
        )

    def draw_marker(self, marker: Marker, x: float, y: float, color: str) -> None:
        self.add_marker(marker, self.scale_x(x), self.scale_y(y), color)

    def draw_point(self, x: float, y: float, radius: float, tooltip: str, **attributes: Attribute) -> None:
        circle = self.add_element("circle", cx=self.scale_x(x), cy=self.scale_y(y), r=radius, **attributes)
        self.add_element("title", tooltip, circle)

    def add_tooltips(self, xs: Sequence[float], tooltips: Iterable[list[str]]) -> None:
        """Show under the pointer the lines of the nearest of `xs`. Call it last, so that they cover all else."""
        centers = list(map(self.scale_x, xs))
        bounds = [self.left, *((np.array(centers[1:]) + centers[:-1]) / 2).tolist(), self.right]
        for center, start, end, lines in zip(centers, bounds, bounds[1:], tooltips, strict=False):
            area = self.add_element("g", class_="hover")
            height = self.bottom - self.top
            self.add_element("rect", None, area, x=start, y=self.top, width=end - start, height=height, opacity=0)
            tooltip = self.add_element("g", None, area)
            width = max(map(estimate_text_width, lines)) + 14
            left = max(0.0, min(center + 8, WIDTH - width) if center < WIDTH / 2 else center - 8 - width)
            height = LINE_HEIGHT * len(lines) + 9
            self.add_element("line", None, tooltip, x1=center, x2=center, y1=self.top, y2=self.bottom, stroke=MUTED)
            self.add_element("rect", None, tooltip, x=left, y=self.top, width=width, height=height, rx=5, fill=INK)
            for index, line in enumerate(lines, start=1):
                self.add_element("text", line, tooltip, x=left + 7, y=self.top + LINE_HEIGHT * index, fill=PAPER)
