"""Find the files in ``custom/`` that the user's code refers to, from its string literals and its arguments.

A model is uploaded with these files, so a file that nothing refers to, such as a credential, must not be among them.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from stopwell.core import layout

MAX_FRAGMENT_COUNT = 5
"""The number of fragments that one computed file name may be concatenated from."""
SEPARATOR = re.compile(r"[/\\]")
PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[\w.()]*?[sd]")
RECURSIVE_LISTINGS = frozenset({"rglob", "walk"})


def iterate_strings(value: object) -> Iterator[str]:
    """Yield each string in `value`, which may nest lists and dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(item)


def iterate_literals(tree: ast.AST) -> Iterator[str]:
    """Yield each string literal of `tree` that is not a docstring."""
    statement_values = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in statement_values:
            yield node.value


def is_hidden(path: PurePosixPath) -> bool:
    return any(part.startswith(".") or part.endswith("~") for part in path.parts)


@dataclass(frozen=True)
class FileReferences:
    """All paths are relative to ``custom/``. Strings are matched without regard to case."""

    modules: list[PurePosixPath]
    strings: set[str]
    lists_recursively: bool

    @classmethod
    def parse(cls, directory: Path, modules: list[Path], arguments: Iterable[str]) -> FileReferences:
        """Collect the strings of `modules`, which are Python files in `directory`, and those in `arguments`."""
        trees = [ast.parse(module.read_bytes()) for module in modules]
        strings = {*arguments, *(literal for tree in trees for literal in iterate_literals(tree))}
        attributes = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        return cls(
            [PurePosixPath(module.relative_to(directory).as_posix()) for module in modules],
            {string.casefold() for string in strings},
            not attributes.isdisjoint(RECURSIVE_LISTINGS),
        )

    @cached_property
    def _path_parts(self) -> set[str]:
        return {part for string in self.strings for part in SEPARATOR.split(string)}

    @cached_property
    def _fragments(self) -> set[str]:
        module_parts = {part.casefold() for module in self.modules for part in module.with_suffix("").parts}
        return module_parts | {fragment for part in self._path_parts for fragment in PLACEHOLDER.split(part)}

    def _can_compose(self, name: str, fragment_count: int = MAX_FRAGMENT_COUNT) -> bool:
        """Return whether `name` is a concatenation of at most `fragment_count` fragments and runs of digits."""
        if not name or not fragment_count:
            return not name
        prefixes = (name[:length] for length in range(len(name), 0, -1))
        return any(
            self._can_compose(name.removeprefix(prefix), fragment_count - 1)
            for prefix in prefixes
            if prefix.casefold() in self._fragments or prefix.isdigit()
        )

    def _names_path(self, path: PurePosixPath) -> bool:
        # A hidden name, or one of digits alone, could be composed by accident.
        needs_literal = path.name.startswith(".") or path.name.isdigit()
        if needs_literal and path.name.casefold() not in self._path_parts:
            return False
        return all(map(self._can_compose, path.parts))

    def names_module(self, path: PurePosixPath) -> bool:
        """Return whether the strings spell the Python file `path` as a file name or as a dotted module name."""
        module = path.parent if path.name == "__init__.py" else path.with_suffix("")
        dotted_name = ".".join(module.parts)
        return self._names_path(path) or self._can_compose(dotted_name) or f".{module.name.casefold()}" in self.strings

    def _match_pattern(self, pattern: str, paths: list[PurePosixPath]) -> list[PurePosixPath]:
        if "/" in pattern:
            relative_pattern = pattern.removeprefix(".").removeprefix("/").removeprefix(f"{layout.CUSTOM}/")
            return [path for path in paths if path.full_match(relative_pattern, case_sensitive=False)]
        matches = [path for path in paths if path.match(pattern, case_sensitive=False)]
        # The pattern applies to a subdirectory if the code names one that has a match.
        in_named_directory = [path for path in matches if path.parent.parts and self._names_path(path.parent)]
        return in_named_directory or [path for path in matches if self.lists_recursively or not path.parent.parts]

    def select_files(self, paths: list[PurePosixPath]) -> set[PurePosixPath]:
        """Return those of `paths` that are named, that match a glob pattern, or that lie in a named directory.

        A directory counts whole only if it holds no module, and the code refers to none of its files.
        """
        selected = set(filter(self._names_path, paths))
        visible = [path for path in paths if not is_hidden(path)]
        for string in self.strings:
            # Without a letter or a digit, "*" is more often an operator or a regular expression.
            if "*" in string and any(map(str.isalnum, string)):
                selected.update(self._match_pattern(string, visible))
        partly_used = {parent for path in (*selected, *self.modules) for parent in path.parents}
        directories = {parent for path in visible for parent in path.parents} - partly_used
        wholly_used = set(filter(self._names_path, directories))
        return selected | {path for path in visible if not wholly_used.isdisjoint(path.parents)}
