"""Ids that are composed from several columns, such as `1_1_2012-11-02` from `{Store}_{Dept}_{Date:%Y-%m-%d}`."""

import re
from collections.abc import Iterator

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import SettingError
from stopwell.data.columns import list_best_types, parse_column
from stopwell.data.parsing import ValueFormat, to_stripped_strings
from stopwell.data.roles import find_column

FIELD_PATTERN = re.compile(r"\{([^{}]+?)(?::(%[^{}]*))?\}")
"""Its groups are a column's name and, for a date, its format for `strftime`."""
SEPARATORS = "_-|:/. "
DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%Y-%m-%d %H:%M:%S", "%Y-%m")
MAX_PART_COUNT = 5
MAX_CANDIDATE_COUNT = 200


def list_id_columns(id_format: str) -> list[str]:
    return [match[1] for match in FIELD_PATTERN.finditer(id_format)]


def _format_field(column: pd.Series, date_format: str | None, value_format: ValueFormat) -> pd.Series:
    if not date_format:
        return to_stripped_strings(column).fillna("")
    codes, dates = parse_column(column, "date", value_format).factorize(use_na_sentinel=False)
    return pd.Series(dates.strftime(date_format).fillna("")[codes], column.index, "str")


def compose_ids(table: pd.DataFrame, id_format: str, value_format: ValueFormat) -> pd.Series:
    """Return `id_format` for each row of `table`, with each field replaced by that column's cell."""
    prefix, *parts = FIELD_PATTERN.split(id_format)
    if not parts:
        raise SettingError(f"name columns in braces, as in {{Store}}_{{Dept}}, got {id_format!r}.", "id_format")
    ids = pd.Series(prefix, table.index, "str")
    for name, date_format, suffix in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        ids = ids + _format_field(table[find_column(table, name, "id_format")], date_format, value_format) + suffix
    return ids


def _iterate_formats(rest: str, rows: pd.DataFrame, part_count: int) -> Iterator[str]:
    """Yield each format of up to `part_count` of the fields `rows` under which one of `rows` spells `rest`."""
    for field in rows.columns if part_count else ():
        for cell in rows[field].unique():
            if cell and rest == cell:
                yield field
            elif cell and rest.startswith(cell) and rest[len(cell)] in SEPARATORS:
                matching_rows = rows[rows[field] == cell].drop(columns=field)
                for suffix in _iterate_formats(rest[len(cell) + 1 :], matching_rows, part_count - 1):
                    yield f"{field}{rest[len(cell)]}{suffix}"


def infer_id_format(test: pd.DataFrame, sample_ids: pd.Series, value_format: ValueFormat) -> Candidate[str] | None:
    """Return the format under which the rows of `test` have exactly the `sample_ids`, if there is one."""
    expected_ids = to_stripped_strings(sample_ids).fillna("")
    if not expected_ids.str.contains(f"[{re.escape(SEPARATORS)}]").all():
        return None
    fields: dict[str, pd.Series] = {}
    for name, column in test.items():
        if list_best_types(column, value_format) == ["date"]:
            fields |= {f"{{{name}:{form}}}": _format_field(column, form, value_format) for form in DATE_FORMATS}
        fields[f"{{{name}}}"] = _format_field(column, None, value_format)
    example = expected_ids.iloc[len(expected_ids) // 2]
    formats = dict.fromkeys(_iterate_formats(example, pd.DataFrame(fields), MAX_PART_COUNT))
    # Formats that give every row the same id are one candidate. A date's own format comes first: it survives a resave.
    by_ids: dict[tuple[str, ...], Candidate[str]] = {}
    for id_format in list(formats)[:MAX_CANDIDATE_COUNT]:
        ids = compose_ids(test, id_format, value_format).tolist()
        if len(list_id_columns(id_format)) > 1 and set(ids) == set(expected_ids):
            is_in_order = ids == expected_ids.tolist()
            by_ids.setdefault(tuple(ids), Candidate(id_format, "it spells the sample's ids", (is_in_order,)))
    return choose_candidate(by_ids.values(), "the form of the sample's ids", "Name it with the setting `id_format`.")
