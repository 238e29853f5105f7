"""CSV and similar files. Arrow reads each cell as a string; the first rows give the separator, title and header."""

import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby, islice
from statistics import median_high, mode
from typing import IO, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.csv
from pyarrow.csv import InvalidRow

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError
from stopwell.core.names import normalize_name
from stopwell.data.parsing import LAYOUT_ATTR, MISSING_MARKERS, SEMICOLONS_ATTR
from stopwell.data.readers.containers import (
    InputFile,
    check_size,
    detect_encoding,
    open_decompressed,
    translate_decode_errors,
)
from stopwell.data.settings import ReadOptions

ENCODING_SAMPLE_BYTES = 1 << 24
BLOCK_CHARACTERS = 1 << 24
MAX_PARALLEL_CHUNKS = 4
MAX_LINES_PER_CELL = 10_000
# Limits on the head of a file, from which its layout is inferred.
HEAD_CHARACTERS = 1 << 21
HEAD_LINES = 2000
HEAD_ROWS = 60
HEAD_CELLS = 10_000
SEPARATORS = ",;\t|"
VALUE_PATTERN = re.compile(r"(?i)[-−+($€£ ]*[.,]?\d[-+\d\s.,:/%$€£)etz]*|true|false")
"""A cell that looks like a number, a date or a boolean, and so not like a column name."""
SENTINEL = "\0"
"""Fills a row that is appended to each chunk. Arrow accepts an unclosed quote, which then absorbs this row."""


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def trimmed_width(self) -> int:
        """The number of cells without the empty ones at the end."""
        return next(index for index in range(len(self.cells), 0, -1) if self.cells[index - 1])


class _UnsplitRow(NamedTuple):
    line_number: int
    text: str
    width: int


class _Layout(NamedTuple):
    separator: str
    header: list[str] | None
    first_row: _Line
    inferred_options: dict[str, Candidate[object]]
    """The read options that were not set and differ from a plain CSV file's."""


class _ParsedChunk(NamedTuple):
    table: pa.Table | None
    """None if the last of `invalid_rows` aborted the parsing."""
    invalid_rows: list[InvalidRow]


class _UnclosedQuoteError(StopwellError):
    def __init__(self, line_number: int) -> None:
        super().__init__(
            f"line {line_number} opens a quote that extends over later rows. "
            "If quotes are ordinary characters, switch the setting `quotes` off."
        )


def read_delimited(member: InputFile, options: ReadOptions, known_names: Collection[str]) -> Iterator[pd.DataFrame]:
    """Yield blocks of rows, indexed by line. The columns of a file without a header are numbered from 0.

    `known_names` are column names that the header may hold.
    """
    with open_decompressed(member) as file:
        encoding = options.encoding or detect_encoding(
            file.read(ENCODING_SAMPLE_BYTES) + file.readline(HEAD_CHARACTERS)
        )
    with translate_decode_errors(encoding), open_decompressed(member) as file:
        stream = io.TextIOWrapper(file, encoding)
        head = (stream.read(HEAD_CHARACTERS) + stream.readline(HEAD_CHARACTERS)).removeprefix("\ufeff")
        if "\0" in head:
            raise StopwellError("this is not a text file, or it needs the setting `encoding`, such as utf-16-le.")
        layout = _infer_layout(head, options, set(map(normalize_name, known_names)))
        head_rows = head.split("\n", layout.first_row.number - 1)[-1]
        for block in _iter_blocks(_iter_chunks(head_rows, stream), layout, options.quotes):
            if layout.separator == ";":
                block.attrs[SEMICOLONS_ATTR] = True
            if layout.inferred_options:
                block.attrs[LAYOUT_ATTR] = layout.inferred_options
            yield block


def _find_head_rows(head: str, separator: str, options: ReadOptions) -> list[_UnsplitRow]:
    """Return the first rows of `head` that are not blank.

    The text is read as one column, so Arrow reports every wider row as invalid, with its text and its width.
    """
    skip = options.skip or 0
    text = "\n".join(head.split("\n", skip + HEAD_LINES)[skip : skip + HEAD_LINES]) + "\n"
    wide_rows: dict[int, InvalidRow] = {}

    def record_wide_row(row: InvalidRow) -> str:
        wide_rows[row.number] = row
        return "skip"

    single_cells = _read_csv(text, separator, options.quotes, 1, record_wide_row)[0].to_pylist()
    remaining_cells = iter(single_cells)
    rows: list[_UnsplitRow] = []
    line_number = skip + 1
    for row_number in range(1, len(single_cells) + len(wide_rows) + 1):
        if row_number in wide_rows:
            row = _UnsplitRow(line_number, wide_rows[row_number].text, wide_rows[row_number].actual_columns)
        else:
            row = _UnsplitRow(line_number, next(remaining_cells) or "", 1)
        if row.text.strip(f' "{separator}\t\n') and len(rows) < min(HEAD_ROWS, 10 + HEAD_CELLS // row.width):
            rows.append(row)
        line_number += 1 + row.text.count("\n")
    return rows


def _split_head(head: str, separator: str, options: ReadOptions) -> list[_Line]:
    """Return the first rows of `head` that have a non-empty cell, split at `separator`."""
    lines: list[_Line] = []
    for width, rows in groupby(_find_head_rows(head, separator, options), lambda row: row.width):
        line_numbers, texts, _ = zip(*rows, strict=True)
        columns = [texts]
        if width > 1:
            table = _read_csv("\n".join(texts) + "\n", separator, options.quotes, width, lambda row: "skip")
            columns = list(table.to_pydict().values())
        cells = ([(cell or "").strip() for cell in row] for row in zip(*columns, strict=True))
        lines += map(_Line, line_numbers, texts, cells, strict=False)
    return [line for line in lines if line.filled_count]


def _count_known_names(line: _Line, known_names: set[str]) -> int:
    return len(known_names.intersection(map(normalize_name, line.cells)))


def _choose_separator(lines_by_separator: dict[str, list[_Line]], known_names: set[str]) -> Candidate[str]:
    """Return the separator that gives the most lines one width, then finds the most `known_names`, then is widest."""
    candidates = []
    for separator, lines in lines_by_separator.items():
        width, line_count = Counter(len(line.cells) for line in lines).most_common(1)[0]
        if width > 1:
            known_count = max(_count_known_names(line, known_names) for line in lines)
            evidence = f"it gives {line_count} of the first {len(lines)} lines {width} cells"
            candidates.append(Candidate(separator, evidence, (line_count, known_count, width)))
    chosen = choose_candidate(candidates, "its separator", "Name it with the setting `separator`.")
    return chosen or Candidate(next(iter(lines_by_separator)), "it has one column")


def _is_header(top: _Line, *rows: _Line) -> bool:
    """Return True unless some columns of `rows` hold values, and `top` has a value or a gap above each of those."""
    agreements = []
    for index, top_cell in enumerate(top.cells):
        cells = [row.cells[index] for row in rows or [top] if index < len(row.cells)]
        cells = [cell for cell in cells if cell.lower() not in MISSING_MARKERS]
        if cells and all(map(VALUE_PATTERN.fullmatch, cells)):
            agreements.append(bool(VALUE_PATTERN.fullmatch(top_cell)) or top_cell.lower() in MISSING_MARKERS)
    if not agreements or not all(agreements):
        return True
    # pandas leaves the name of its index empty, which looks like a gap above a column of values.
    return not top.cells[0] and not any(map(VALUE_PATTERN.fullmatch, top.cells))


def _count_title_lines(lines: list[_Line]) -> int:
    """Count the first `lines` that do not fit the table below them or, above a header, fill only their first cell."""
    width = mode(len(line.cells) for line in reversed(lines))
    trimmed_width = median_high(line.trimmed_width for line in lines)
    fitting_indices = (
        index for index, line in enumerate(lines) if len(line.cells) >= trimmed_width and line.trimmed_width <= width
    )
    start = next(fitting_indices, 0)
    wide_start = next((index for index in range(start, len(lines)) if lines[index].trimmed_width > 1), start)
    return wide_start if _is_header(*lines[wide_start:]) else start


def _find_table_start(lines: list[_Line], options: ReadOptions, known_names: set[str]) -> tuple[int, bool]:
    """Return the index in `lines` at which the table starts, and whether that line is a header."""
    # A line with two of `known_names`, or with the only one, is the header.
    known_counts = [_count_known_names(line, known_names) for line in lines]
    if known_names and max(known_counts) >= min(2, len(known_names)) and options.header is not False:
        return (known_counts.index(max(known_counts)) if options.skip is None else 0), True
    start = _count_title_lines(lines) if options.skip is None else 0
    return start, (_is_header(*lines[start:]) if options.header is None else options.header)


def _infer_layout(head: str, options: ReadOptions, known_names: set[str]) -> _Layout:
    lines_by_separator = {}
    for separator in options.separator or [mark for mark in SEPARATORS if mark == "," or mark in head]:
        if lines := _split_head(head, separator, options):
            lines_by_separator[separator] = lines
    if not lines_by_separator:
        raise StopwellError("found no rows.")
    chosen = _choose_separator(lines_by_separator, known_names)
    separator = chosen.value
    lines = lines_by_separator[separator]
    inferred_options: dict[str, Candidate[object]] = {}
    if not options.separator and separator != ",":
        inferred_options["separator"] = chosen

    start, has_header = _find_table_start(lines, options, known_names)
    top, *rows = lines[start:]
    if start:
        inferred_options["skip"] = Candidate(top.number - 1, "they do not fit the table below them")
    if not has_header:
        if not options.separator and separator == "," and re.search(r"\d[;\t|]-?\d", top.text):
            raise StopwellError(f"line {top.number} has two possible separators. Name the setting `separator`.")
        if options.header is None:
            inferred_options["header"] = Candidate(False, "the first line holds values, like those below it")
        return _Layout(separator, None, top, inferred_options)
    if not rows:
        raise StopwellError("found no rows under the header.")
    first_row = rows[0]
    is_padded_title = top.filled_count == 1 < first_row.filled_count and len(top.cells) > 2
    if is_padded_title or 2 * top.filled_count < first_row.filled_count:
        raise StopwellError(
            f"line {top.number} names too few of the columns. If it is a title, use the setting `skip`."
        )
    header = [re.sub(r'^"(.*)"$', r"\1", name) for name in top.cells]
    return _Layout(separator, header, first_row, inferred_options)


def _iter_chunks(prefix: str, stream: IO[str]) -> Iterator[str]:
    """Yield `prefix` and the rest of `stream` in chunks of whole lines.

    A chunk is extended until its count of quotes is even, which normally means that it ends with a whole row.
    """
    total_size = 0
    while chunk := prefix + stream.read(BLOCK_CHARACTERS) + stream.readline(HEAD_CHARACTERS):
        quote_count = chunk.count('"') if '"' in chunk else 0  # `in` is much faster than `count`
        lines = [chunk]
        while quote_count % 2 and len(lines) < MAX_LINES_PER_CELL:
            line = stream.readline(HEAD_CHARACTERS)
            if not line:
                break
            quote_count += line.count('"')
            lines.append(line)
        total_size += sum(map(len, lines))
        check_size(total_size)
        prefix = ""
        yield "".join(lines)


def _iter_blocks(chunks: Iterator[str], layout: _Layout, quotes: bool) -> Iterator[pd.DataFrame]:
    """Yield the rows of each of `chunks`, indexed by line and named by the header of `layout`."""
    names = layout.header or []
    named_width = max((index for index, name in enumerate(names, start=1) if name), default=0)
    width = len(layout.first_row.cells) if len(layout.first_row.cells) >= named_width else len(names)
    parse_chunk = partial(_parse_chunk, separator=layout.separator, quotes=quotes, width=width)
    line_number = layout.first_row.number
    pending_text = ""
    pending_error = None
    for chunk, parsed in _parse_in_parallel(parse_chunk, chunks):
        if pending_text:
            parsed = parse_chunk(pending_text + chunk)
        try:
            block, line_number = _index_by_line(parsed, line_number, width)
        except _UnclosedQuoteError as error:
            # A literal quote may have upset the count in `_iter_chunks`, in which case the next chunk ends the row.
            pending_text += chunk
            if len(pending_text) > 8 * BLOCK_CHARACTERS:
                raise
            pending_error = error
            continue
        pending_text = ""
        pending_error = None
        _check_block(block, layout.separator, len(names))
        yield block.iloc[:, : len(names)].set_axis(names[:width], axis=1) if names else block
    if pending_error:
        raise pending_error


def _check_block(block: pd.DataFrame, separator: str, header_width: int) -> None:
    """Refuse rows that were joined by quotes, and non-empty cells beyond the header."""
    if separator != "\t" and not 0 < header_width < block.shape[1]:
        return
    for index, column in block.items():
        if separator == "\t":  # such files often leave quotes unescaped, and two would join the rows between them
            is_joined = column.str.contains(r"\n.*\t")
            if is_joined.any():
                raise _UnclosedQuoteError(is_joined.idxmax())
        if 0 < header_width <= index:
            is_filled = column.str.strip().str.len() > 0
            if is_filled.any():
                raise StopwellError(f"line {is_filled.idxmax()} has more cells than the header.")


def _parse_in_parallel(
    parse_chunk: Callable[[str], _ParsedChunk], chunks: Iterator[str]
) -> Iterator[tuple[str, _ParsedChunk]]:
    """Yield each of `chunks` with its parsed rows, in order. Arrow's built-in threads would lose the line numbers."""
    thread_count = min(MAX_PARALLEL_CHUNKS, pa.cpu_count())
    with ThreadPoolExecutor(thread_count) as pool:
        while batch := list(islice(chunks, thread_count)):
            yield from zip(batch, pool.map(parse_chunk, batch), strict=True)


def _read_csv(
    text: str, separator: str, quotes: bool, width: int, on_invalid_row: Callable[[InvalidRow], str]
) -> pa.Table:
    """Return `text` as `width` string columns. `on_invalid_row` returns `skip` or `error` for any other row."""
    content = text.encode()
    names = list(map(str, range(width)))
    # Small blocks stay in the CPU cache, but a row that an unclosed quote extends must fit in one block.
    block_size = len(content) + 1 if b'"' in content else max(2 * HEAD_CHARACTERS, width << 13)
    return pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quotes else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.large_string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _parse_chunk(text: str, separator: str, quotes: bool, width: int) -> _ParsedChunk:
    """Parse `text` followed by a row of `SENTINEL`. A row of another `width` is skipped if blank, and else aborts."""
    invalid_rows = []

    def record_invalid_row(row: InvalidRow) -> str:
        invalid_rows.append(row)
        return "error" if row.text.replace(separator, "").strip() else "skip"

    text = text.removesuffix("\n") + "\n" + separator.join([SENTINEL] * width)
    try:
        table = _read_csv(text, separator, quotes, width, record_invalid_row)
    except pa.ArrowInvalid:
        table = None
    return _ParsedChunk(table, invalid_rows)


def _index_by_line(parsed: _ParsedChunk, first_line: int, width: int) -> tuple[pd.DataFrame, int]:
    """Return the rows of a chunk that starts at `first_line`, and the number of the line after them.

    Line breaks within a cell are not counted.
    """
    table, invalid_rows = parsed
    invalid_lines = [first_line + row.number - 1 for row in invalid_rows]
    if table is None:
        if SENTINEL in invalid_rows[-1].text:
            raise _UnclosedQuoteError(invalid_lines[-1])
        raise StopwellError(
            f"line {invalid_lines[-1]} has {invalid_rows[-1].actual_columns} cells where the table has {width}. "
            "Correct it, or check the settings `separator` and `skip`. A cell that holds the separator needs quotes."
        )
    lines = pd.RangeIndex(first_line, first_line + len(table) + len(invalid_rows)).difference(invalid_lines)
    if table.column(width - 1)[-1].as_py() != SENTINEL:
        raise _UnclosedQuoteError(lines[-1])
    block = table.slice(0, len(table) - 1).to_pandas()
    return block.set_axis(lines[:-1]).set_axis(range(width), axis=1), lines[-1]
