"""The code that a module can reach, and a hash of it that comments, docstrings and layout leave unchanged."""

import ast
import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parents[1]
MAX_CACHED_FILES = 1000

type ParsedFile = tuple[str, list[tuple[int, list[str], bool]]]
"""A hash of a file's syntax, and each import's level, its dotted name, and whether it only serves type checking."""


def get_library_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Return the versions of the installed `libraries`, without a build label such as +cpu."""
    return {name: version for library in libraries for name, version in _find_distributions(library).items()}


@cache
def _find_distributions(library: str) -> dict[str, str]:
    """Cached, since it parses each distribution's whole metadata."""
    entries = (distribution.metadata for distribution in distributions(name=library))
    return {entry["Name"]: entry["Version"].partition("+")[0] for entry in entries}


def import_object(name: str) -> Any:
    """Import `module:Name`. A table of such names keeps each entry's code out of the other entries' hashes."""
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


@dataclass(frozen=True)
class Code:
    files: list[Path]
    libraries: set[str]
    """The other top-level modules that those files import."""

    @property
    def hash(self) -> str:
        total = hashlib.sha256()
        for file in self.files:
            content = file.read_bytes()
            if file.suffix == ".py":
                total.update(bytes.fromhex(_parse_source(content)[0]))
            else:
                total.update(hashlib.sha256(content).digest())
        return total.hexdigest()


def find_reachable_code(modules: Iterable[str], root: Path, is_followed: Callable[[Path], bool] = bool) -> Code:
    """Return the files of `modules` under `root`, and those that they import anywhere, for which `is_followed`."""
    files = set()
    visited = set()
    pending = [tuple(module.split(".")) for module in modules]
    while pending:
        parts = pending.pop()
        if not parts or parts in visited:
            continue
        visited.add(parts)
        pending.append(parts[:-1])
        # Strings, since building a Path for every name that is no module would be most of the time.
        stem = "/".join((str(root), *parts))
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if not os.path.isfile(name) or not is_followed(Path(name)):  # noqa: PTH113
                continue
            file = Path(name)
            files.add(file)
            package = file.parent.relative_to(root).parts
            for level, names, is_type_only in _parse_source(file.read_bytes())[1]:
                # Stored models hash the user's code with its type-only imports, so only Stopwell's are skipped.
                if is_type_only and package[:1] == (PACKAGE_DIRECTORY.name,):
                    continue
                parent = package[: len(package) - level + 1] if level else ()
                pending.append((*parent, *names))
    local_names = {file.relative_to(root).parts[0] for file in files}
    return Code(sorted(files), {parts[0] for parts in visited} - local_names)


@lru_cache(MAX_CACHED_FILES)
def _parse_source(source: bytes) -> ParsedFile:
    """Hash the syntax tree in a form that, unlike `ast.dump`, is the same in every Python version."""
    tokens = []
    imports = []
    tree = ast.parse(source)
    type_only_nodes = {
        node
        for statement in tree.body
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"
        for node in statement.body
    }
    pending: list[object] = [tree]
    while pending:
        node = pending.pop()
        match node:
            case ast.Constant():
                tokens.append(ascii(node.value))
            case ast.AST():
                if isinstance(node, ast.Import | ast.ImportFrom):
                    level = getattr(node, "level", 0)
                    module = getattr(node, "module", None) or ""
                    for alias in node.names:
                        names = f"{module}.{alias.name}".strip(".").split(".")
                        imports.append((level, names, node in type_only_nodes))
                fields = [(name, value) for name in node._fields if (value := _get_field(node, name))]
                tokens.append(type(node).__name__)
                pending += [")", *(part for name, value in fields for part in (value, name))]
            case list():
                pending += ["]", *node]
            case _:
                tokens.append(str(node))
    return hashlib.sha256(" ".join(tokens).encode()).hexdigest(), imports


def _get_field(node: ast.AST, field: str) -> object:
    """Return a field of `node`, without docstrings if it is a list of statements."""
    value = getattr(node, field, None)
    return [item for item in value if not _is_docstring(item)] if isinstance(value, list) else value


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
