"""Read a table in any supported format, a block of rows at a time, without parsing its cells."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from stopwell.core.errors import StopwellError, format_unknown_choice
from stopwell.data.parsing import TYPED_ATTR, to_stripped_strings
from stopwell.data.readers.containers import (
    InputFile,
    check_size,
    iter_members,
    open_decompressed,
    translate_decode_errors,
)
from stopwell.data.readers.delimited import read_delimited
from stopwell.data.settings import ReadOptions

BLOCK_ROWS = 50_000
PARQUET_SUFFIXES = (".parquet", ".pq")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES, *SPREADSHEET_SUFFIXES, *JSON_LINES_SUFFIXES)
NULLABLE_INTEGER_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
"""With NumPy's dtypes, a column with a missing value would be rounded to floats."""
DATA_FRAME_METADATA = {b"stopwell": b"data_frame"}
"""It marks a Parquet file that was written from a DataFrame, all of whose rows and column names are kept."""
DEFAULT_OPTIONS = ReadOptions()


def read_table(path: Path, options: ReadOptions = DEFAULT_OPTIONS, known_names: Collection[str] = ()) -> pd.DataFrame:
    """Return all the rows that `read_blocks` yields."""
    blocks = list(read_blocks(path, options, known_names))
    if not sum(map(len, blocks)):
        raise StopwellError("found no rows.")
    return pd.concat(blocks)


def read_blocks(path: Path, options: ReadOptions, known_names: Collection[str]) -> Iterator[pd.DataFrame]:
    """Yield blocks of the non-empty rows, indexed by line. `known_names` are column names that the header may hold.

    The columns of a file without a header are numbered from 0. A column with an empty name becomes `Unnamed: N`.
    """
    names = [str(member.name) for member in islice(iter_members(path), 4)]
    if len(names) != 1:
        raise StopwellError(f"expected one table, but found {', '.join(names) or 'no file'}. Name one: {path}/FILE.")
    with closing(iter_members(path)) as members:
        member = next(members)
        if member.content_suffix in PARQUET_SUFFIXES:
            yield from _read_parquet(member)
            return
        if member.content_suffix in JSON_LINES_SUFFIXES:
            blocks = _read_json_lines(member, options.encoding or "utf-8-sig")
        elif member.content_suffix in SPREADSHEET_SUFFIXES:
            csv_options = options.model_copy(update={"separator": ",", "encoding": "utf-8"})
            blocks = read_delimited(_convert_sheet_to_csv(member, options.sheet), csv_options, known_names)
        else:
            blocks = read_delimited(member, options, known_names)
        yield from map(_clean_block, blocks)


def _drop_filler_rows(block: pd.DataFrame) -> pd.DataFrame:
    """Return `block` without empty rows, and without the headers that concatenated files repeat."""
    # Each column narrows down the candidates, and the first usually rules out every row.
    empty_lines = block.index
    header_lines = block.index
    for name, column in block.items():
        empty_lines = empty_lines[to_stripped_strings(column.loc[empty_lines]).isna()]
        header_lines = header_lines[to_stripped_strings(column.loc[header_lines]) == name]
        if empty_lines.empty and header_lines.empty:
            return block
    return block.drop(empty_lines.union(header_lines))


def _clean_block(block: pd.DataFrame) -> pd.DataFrame:
    names = [name if name != "" else f"Unnamed: {index}" for index, name in enumerate(block.columns)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise StopwellError(f"there are two columns named {duplicates[0]}. Rename one.")
    block = _drop_filler_rows(block.set_axis(names, axis=1))
    if len(names) > 2:
        # pandas writes unnamed columns under the header 0, 1, 2..., which may have been read as names or as a row.
        default_header = [str(index) for index in range(len(names))]
        if names == default_header:
            return block.set_axis(range(len(names)), axis=1)
        if block.index[:1].tolist() == [1] and block.iloc[0].tolist() == default_header:
            return block.iloc[1:]
    return block


def _flatten_lists(column: pa.Array, name: str) -> pa.Array:
    """Return `column`, with lists of labels as JSON text, which is how a CSV or JSON Lines file holds them."""
    if not pa.types.is_nested(column.type):
        return column
    item_type = getattr(column.type, "value_type", pa.float64())
    if pa.types.is_nested(item_type) or pa.types.is_floating(item_type) or pa.types.is_fixed_size_list(column.type):
        raise StopwellError(f"{name} holds vectors or records. Give each value a column of its own.")
    cells = [
        None if items is None else json.dumps([str(item) for item in items if item is not None], ensure_ascii=False)
        for items in column.to_pylist()
    ]
    return pa.array(cells, pa.large_string())


def _read_parquet(member: InputFile) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet

    first_line = 1
    try:
        with open_decompressed(member) as file:
            parquet_file = pyarrow.parquet.ParquetFile(file)
            is_data_frame = DATA_FRAME_METADATA.items() <= (parquet_file.schema_arrow.metadata or {}).items()
            for batch in parquet_file.iter_batches(BLOCK_ROWS):
                columns = list(map(_flatten_lists, batch.columns, batch.column_names, strict=True))
                batch = pa.record_batch(columns, batch.column_names)
                block = batch.to_pandas(
                    ignore_metadata=True, date_as_object=False, types_mapper=NULLABLE_INTEGER_DTYPES.get
                )
                block.attrs[TYPED_ATTR] = True
                block = block.set_axis(range(first_line, first_line + len(batch)))
                yield block if is_data_frame else _clean_block(block)
                first_line += len(batch)
    except pa.ArrowException as error:
        raise StopwellError(f"this is not a Parquet file ({error}).") from None


def _parse_json_line(line_number: int, line: str) -> dict[str, str | None]:
    """Return the object on `line` with every value as a string. Numbers keep their digits."""
    try:
        items = json.loads(line, parse_int=str, parse_float=str).items()
    except ValueError, AttributeError, RecursionError:
        raise StopwellError(f"line {line_number} is not a JSON object. JSON Lines has one on each line.") from None
    return {key: value if value is None or isinstance(value, str) else json.dumps(value) for key, value in items}


def _read_json_lines(member: InputFile, encoding: str) -> Iterator[pd.DataFrame]:
    with translate_decode_errors(encoding), open_decompressed(member) as file:
        stream = io.TextIOWrapper(file, encoding)
        numbered_lines = ((number, line) for number, line in enumerate(stream, start=1) if line.strip())
        columns: list[str] = []
        while lines := dict(islice(numbered_lines, BLOCK_ROWS)):
            block = pd.DataFrame([_parse_json_line(number, line) for number, line in lines.items()], list(lines))
            columns += [name for name in block if name not in columns]
            yield block.reindex(columns=columns).astype("str")


def _convert_sheet_to_csv(member: InputFile, sheet_name: str | None) -> InputFile:
    """Return the sheet `sheet_name`, or the only non-empty one, as CSV, so that its layout is inferred like a CSV's."""
    from python_calamine import CalamineError

    with open_decompressed(member) as file:
        content = io.BytesIO(file.read())
    if zipfile.is_zipfile(content):
        check_size(10 * sum(entry.file_size for entry in zipfile.ZipFile(content).infolist()))
    content.seek(0)
    try:
        sheets = pd.read_excel(content, None, engine="calamine", header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise StopwellError(f"this is not a spreadsheet ({error}).") from None
    non_empty_names = [name for name, sheet in sheets.items() if sheet.size]
    if sheet_name is not None and sheet_name not in sheets:
        raise StopwellError(format_unknown_choice("sheet", sheet_name, sheets))
    if sheet_name is None and len(non_empty_names) != 1:
        choices = ", ".join(non_empty_names) or "all are empty"
        raise StopwellError(f"choose a sheet with the setting `sheet`: {choices}.")
    csv_content = sheets[sheet_name or non_empty_names[0]].to_csv(index=False, header=False).encode()
    return member._replace(name=member.name.with_name("sheet.csv"), open=lambda: io.BytesIO(csv_content))
