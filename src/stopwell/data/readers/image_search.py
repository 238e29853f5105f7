"""Find the directory near a table that holds the image files that its cells name."""

import filecmp
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError
from stopwell.core.names import split_words
from stopwell.data.readers.containers import is_hidden, split_archive_path
from stopwell.data.readers.image_paths import PATH_LIST_PATTERN, SAMPLE_ROWS, ImagePathResolver, list_paths

PROBE_CELLS = 10
GENERIC_WORDS = {"image", "images", "img", "imgs", "photo", "photos", "pictures", "pics", "data", "files", "set"}
GENERIC_WORDS |= {"jpg", "jpeg", "png"}
SYNONYMS = {"training": "train", "testing": "test"}


def _get_specific_words(name: object) -> set[str]:
    return {SYNONYMS.get(word, word) for word in split_words(name)} - GENERIC_WORDS


def _list_subdirectories(directory: Path) -> list[Path]:
    with suppress(OSError), os.scandir(directory) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return []


def _list_bases(table_directory: Path) -> Iterator[Path]:
    """Yield each directory that the paths in a table within `table_directory` could be relative to."""
    yield table_directory
    yield table_directory.parent
    for child in _list_subdirectories(table_directory):
        yield child
        yield from _list_subdirectories(child)


def _are_files_equal(first: Path, second: Path, cells: list[str]) -> bool:
    expected = [cell for cell in cells if (first / cell).is_file() or (second / cell).is_file()]
    return len(filecmp.cmpfiles(first, second, expected, shallow=False)[0]) == len(expected)


def _get_first_path(cell: str) -> str:
    """Return the first path in `cell`. Once it is located, reading the column can report that `cell` is a list."""
    match = PATH_LIST_PATTERN.fullmatch(cell)
    return match[1] if match else cell


def _sample_cells(paths: pd.Series) -> list[str]:
    distinct_paths = paths.drop_duplicates()
    return list(map(_get_first_path, distinct_paths.iloc[:: len(distinct_paths) // SAMPLE_ROWS + 1]))


def _score_location(relative_base: str, cells: list[str], role: str) -> int:
    """Return how usual it is for `cells` to be relative to `relative_base`, itself relative to their table.

    Other tables often lie beside the training images, so for them only a path with a directory points anywhere.
    """
    if relative_base == ".":
        return 2 if role == "train" or any("/" in cell for cell in cells) else 0
    return int(role == "train" and relative_base.lower() in GENERIC_WORDS)


def _list_candidates(table_directory: Path, cells: list[str], table_words: set[str], role: str) -> list[Candidate[str]]:
    probes = cells[:: len(cells) // PROBE_CELLS + 1]
    candidates = []
    for base in _list_bases(table_directory):
        if not any((base / cell).is_file() for cell in probes):
            continue
        coverage = sum((base / cell).is_file() for cell in cells) / len(cells)
        relative_base = os.path.relpath(base, table_directory)
        words = _get_specific_words(relative_base)
        # The name outranks the coverage, so that one missing file cannot make another table's directory win.
        is_named = bool(words) and words <= table_words and coverage >= 0.5
        evidence = f"it has {coverage:.0%} of the files that were looked for"
        if is_named:
            evidence += ", and is named like the table or its column"
        rank = (is_named, coverage >= 0.9, _score_location(relative_base, cells, role))
        candidates.append(Candidate(str(base), evidence, rank))
    return candidates


def _choose_base(table_path: Path, paths: pd.Series, role: str) -> Candidate[str] | None:
    """Return the directory that `paths`, a column of the table at `table_path`, are relative to."""
    table_directory = table_path if table_path.is_dir() else split_archive_path(table_path)[0].parent
    table_directory = Path(os.path.abspath(table_directory))  # noqa: PTH100
    cells = _sample_cells(paths)
    table_words = _get_specific_words(f"{table_path.name.partition('.')[0]} {paths.name} {role}")
    candidates = _list_candidates(table_directory, cells, table_words, role)
    if candidates:  # directories with the same files, such as a copy or a link, are one candidate
        leader = max(candidates, key=lambda candidate: candidate.rank)
        candidates = [
            leader
            if other.rank == leader.rank and _are_files_equal(Path(leader.value), Path(other.value), cells)
            else other
            for other in candidates
        ]
    hint = f"Name it with the setting `{'test_images' if role == 'test' else 'images'}`."
    return choose_candidate(candidates, f"the directory of the files in the {role or 'new'} rows' {paths.name}", hint)


def _check_lookup(resolver: ImagePathResolver, expected_files: list[tuple[str, Path]]) -> None:
    """Check that each cell leads to its expected file from `resolver.path` alone, as it must in the pipeline."""
    for cell, expected in expected_files:
        if not expected.is_file():
            continue
        actual = resolver.path / resolver.find_file(cell)
        if actual != expected:
            raise StopwellError(f"{cell!r} could be {expected} or {actual}. Write the directory into each cell.")


def find_image_files(table_path: Path, table: pd.DataFrame, role: str = "") -> Candidate[ImagePathResolver] | None:
    """Return the image files that the columns of `table` name, or None if there are none near `table_path`.

    `role` is `train` or `test` for a dataset's tables. The result holds only the files of the directories that cells
    name, however far apart those are. The first item of its rank is whether the directory is named like the table.
    """
    directories: set[Path] = set()
    expected_files: list[tuple[str, Path]] = []
    chosen = None
    for _, column in table.items():
        paths = list_paths(column)
        base = None if paths.empty else _choose_base(table_path, paths, role)
        if base is None:
            continue
        chosen = chosen or base
        for parent in {posixpath.dirname(_get_first_path(cell)) for cell in paths.unique()}:
            directories.add(Path(os.path.normpath(Path(base.value, parent))))
        expected_files += [(cell, Path(os.path.normpath(Path(base.value, cell)))) for cell in _sample_cells(paths)]
    if chosen is None:
        return None
    directories = set(filter(os.path.isdir, directories))
    root = Path(os.path.commonpath(directories))
    names = [
        PurePosixPath(file.relative_to(root).as_posix()) for directory in directories for file in directory.iterdir()
    ]
    names = [name for name in names if not is_hidden(name)]
    _check_lookup(ImagePathResolver(root, names), expected_files)
    return Candidate(ImagePathResolver(root, names), chosen.evidence, chosen.rank)
