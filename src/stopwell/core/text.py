"""Format counts, lists and numbers, and escape users' text for Markdown, a spreadsheet and a terminal."""

import re
from collections.abc import Iterable

FORMULA = re.compile(r"[=@]|[-+](?![\d.]*(e[-+]?\d+)?$)")
"""The start of a cell that a spreadsheet would evaluate."""


def escape_csv_formula(text: str) -> str:
    """Return `text` as a cell that a spreadsheet displays and does not evaluate."""
    return f"'{text}" if FORMULA.match(text) else text


def format_count(count: float, noun: str) -> str:
    return f"{count:.10g} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[object]) -> str:
    """Join `names` with commas, abbreviating more than eight."""
    items = list(map(str, names))
    if len(items) > 8:
        items = [*items[:4], f"... ({len(items) - 5:,} more)", items[-1]]
    return ", ".join(items)


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def escape_markdown(text: object) -> str:
    """Return `text` on one line, with nothing that Markdown, HTML or GitHub would act on."""
    line = " ".join(str(text).split())
    escaped = re.sub(
        r"[\\`*\[\]<>|~&$!#]|(?<![^\W_])_|_(?![^\W_])",
        lambda match: f"&#{ord(match[0])};" if match[0] in "<>&|" else f"\\{match[0]}",
        line,
    )
    # GitHub makes mentions, references, links and emoji of the text after parsing it, so these need breaking.
    return re.sub(r"(@|\\#|:(?=\S)|(?i:www)(?=\.))", "\\1\u200b", escaped)


def replace_control_characters(text: str) -> str:
    """Replace line breaks and terminal control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
