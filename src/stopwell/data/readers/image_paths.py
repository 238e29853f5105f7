"""A table's column of image paths, and the file that each cell names within a directory or archive."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import copy
from pathlib import Path, PurePosixPath
from typing import Self

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError, prefix_errors
from stopwell.data.parsing import MISSING_MARKERS, is_untyped, to_stripped_strings
from stopwell.data.readers import images
from stopwell.data.readers.containers import iter_members
from stopwell.data.readers.directories import FileCollection

SAMPLE_ROWS = 200
_SUFFIX_PATTERN = "|".join(map(re.escape, images.SUFFIXES))
PATH_LIST_PATTERN = re.compile(rf"(?is)(.*?(?:{_SUFFIX_PATTERN}))['\"]?[\s;,|+:].*(?:{_SUFFIX_PATTERN})")
"""A cell with several paths. Its group is the first."""

type PathKey = tuple[str, ...]


def list_paths(column: pd.Series, missing: Collection[str] = ()) -> pd.Series:
    """Return the cells of `column` that name a file, with forward slashes and without list brackets or separators.

    `missing` are the user's markers for no value.
    """
    cells = to_stripped_strings(column).dropna()
    cells = cells[~cells.str.lower().isin([*MISSING_MARKERS, *map(str.lower, missing), "[]"])]
    return cells.str.replace(r"^\[\s*['\"](.*)['\"]\s*\]$", r"\1", regex=True).str.rstrip(" ;,|").str.replace("\\", "/")


def is_image_path_column(column: pd.Series) -> bool:
    if not is_untyped(column):
        return False
    cells = column.dropna().iloc[:SAMPLE_ROWS]
    if isinstance(cells.dtype, pd.StringDtype) and not cells.str.contains(r"\.[A-Za-z]").any():
        return False
    paths = list_paths(cells)
    return bool(len(paths) and paths.str.lower().str.endswith(images.SUFFIXES).mean() > 0.5)


def _make_key(path: str) -> PathKey:
    return tuple(part for part in posixpath.normpath(path.lower()).split("/") if part not in ("", ".", ".."))


class ImagePathResolver:
    """The image files in the directory or archive `path`, or only those of them in `names`.

    No other file is read, whatever a cell names.
    """

    def __init__(self, path: Path, names: Iterable[PurePosixPath] | None = None) -> None:
        self.path = path
        self.resolved_files: dict[PurePosixPath, PathKey] = {}
        """Each file that a cell has named so far, with the path in that cell."""
        self._by_path: dict[PathKey, list[PurePosixPath]] = defaultdict(list)
        self._by_path_end: dict[PathKey, list[PurePosixPath]] = defaultdict(list)
        names = (member.name for member in iter_members(path)) if names is None else names
        for name in sorted({name for name in names if name.suffix.lower() in images.SUFFIXES}):
            for key in (_make_key(str(name)), _make_key(str(name.with_suffix("")))):
                self._by_path[key].append(name)
                for start in range(1, len(key)):
                    self._by_path_end[key[start:]].append(name)

    def copy(self) -> Self:
        """Return a copy whose look-ups leave `found_files` as it is here."""
        duplicate = copy(self)
        duplicate.resolved_files = dict(self.resolved_files)
        return duplicate

    def _list_matches(self, cell: str, key: PathKey) -> list[PurePosixPath]:
        """Return the files at the path `key`, else those whose path ends with it, else those that it ends with."""
        relative_key = key[1:] if key[:1] == (self.path.name.lower(),) else key
        matches = self._by_path.get(key) or self._by_path.get(relative_key) or self._by_path_end.get(key)
        if matches:
            return matches
        if PATH_LIST_PATTERN.fullmatch(cell):
            raise StopwellError("this lists several images, but a cell holds one. Give each a column of its own.")
        return next(filter(None, (self._by_path.get(key[start:]) for start in range(1, len(key)))), [])

    def find_file(self, cell: str) -> PurePosixPath:
        """Return the file that `cell` names, relative to `path`."""
        key = _make_key(cell)
        candidates = [
            Candidate(str(name), "its path matches", (name.name == posixpath.basename(cell),))
            for name in self._list_matches(cell, key)
        ]
        hint = "Write more of the path, or name each table's directory with the settings `images` and `test_images`."
        chosen = choose_candidate(candidates, "this", hint)
        if chosen is None:
            raise StopwellError(f"there is no such file in {self.path}.")
        name = PurePosixPath(chosen.value)
        earlier_key = self.resolved_files.setdefault(name, key)
        if any(part != other for part, other in zip(key[-2::-1], earlier_key[-2::-1], strict=False)):
            raise StopwellError(
                f"this and {'/'.join(earlier_key)!r} are different paths, but {self.path} has only {name} for both. "
                "Check the settings `images` and `test_images`."
            )
        return name

    def find_files(self, paths: pd.Series) -> dict[str, PurePosixPath]:
        """Return the file for each distinct one of `paths`, which come from `list_paths`. An error names its line."""
        files = {}
        for line, cell in paths.drop_duplicates().items():
            with prefix_errors(f"line {line}: {paths.name} {cell!r}"):
                files[cell] = self.find_file(cell)
        return files

    def read(self, column: pd.Series, missing: Collection[str] = ()) -> pd.Series:
        """Return `column` with each file's content instead of its path. An error names its line."""
        paths = list_paths(column, missing)
        files = self.find_files(paths)
        first_cells = {files[cell]: (line, cell) for line, cell in paths.drop_duplicates()[::-1].items()}
        collection = FileCollection(self.path, "image", list(reversed(first_cells)), 0, [])
        contents = {}
        for index, content in collection.iter_contents():
            name = collection.names[index]
            line, cell = first_cells[name]
            with prefix_errors(f"line {line}: {column.name} {cell!r}"):
                contents[name] = images.make_encoder_copy(content)
                images.load_image(contents[name], 1)  # reports a damaged file while its line is known
        by_line = {line: contents[files[cell]] for line, cell in paths.items()}
        return pd.Series(list(map(by_line.get, column.index)), column.index, object, column.name)
