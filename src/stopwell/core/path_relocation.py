"""Point a stored model's relative ``custom/...`` paths at the model's own copy of that directory.

Changing the working directory would do the same, but for every thread of the caller's process. So the paths are made
absolute where they enter: in the literals of the user's modules, in their arguments, and in a fitted transformer.
"""

import ast
import re
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

from stopwell.core import layout
from stopwell.core.directories import list_files

RELATIVE_PATH = re.compile(rf"(?:\./)?{layout.CUSTOM}(?:/(?P<rest>.*))?")
WILDCARD = re.compile(r"[{%*?\[]")
PATH_FUNCTIONS = frozenset({"Path", "PurePath", "join", "joinpath", "listdir", "scandir", "walk", "abspath"})


class PathRelocator:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._relative_paths = [file.relative_to(directory).as_posix() for file in list_files(directory)]

    def relocate_string(self, text: str, is_path: bool = False) -> str:
        """Return `text` as an absolute path if it begins the path of a file in the directory, and else unchanged.

        The bare word "custom" may be anything, so it is relocated only with `is_path`.
        """
        match = RELATIVE_PATH.fullmatch(text)
        if not match or (text == str(layout.CUSTOM) and not is_path):
            return text
        prefix = WILDCARD.split(match["rest"] or "")[0]
        if not any(path.startswith(prefix) for path in self._relative_paths):
            return text
        return str(self.directory) + text.removeprefix("./").removeprefix(str(layout.CUSTOM))

    def relocate_value(self, value: Any, visited: set[int] | None = None) -> Any:
        """Return `value` with its paths relocated. Containers are copied, and objects are changed in place."""
        visited = set() if visited is None else visited
        if type(value) is str:
            return self.relocate_string(value)
        if isinstance(value, PurePath):
            return type(value)(self.relocate_string(value.as_posix(), is_path=True))
        if type(value) in (list, tuple):
            return type(value)(self.relocate_value(item, visited) for item in value)
        if type(value) is dict:
            return {key: self.relocate_value(item, visited) for key, item in value.items()}
        if hasattr(value, "transform") and type(getattr(value, "__dict__", None)) is dict and id(value) not in visited:
            visited.add(id(value))
            vars(value).update(self.relocate_value(vars(value), visited))
        return value

    def relocate_literals(self, tree: ast.AST) -> None:
        """Relocate the string literals of `tree` in place."""
        path_nodes = _find_path_expressions(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = self.relocate_string(node.value, is_path=node in path_nodes)


def _get_identifier(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _find_path_expressions(tree: ast.AST) -> set[ast.AST]:
    """Return the expressions of `tree` that begin a path, and those that are assigned to a name which begins one."""
    expressions: set[ast.AST] = set()
    assignments: list[tuple[str | None, ast.AST | None]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=function, args=[first, *_]) if _get_identifier(function) in PATH_FUNCTIONS:
                expressions.add(first)
            case ast.BinOp(left=left, op=ast.Add(), right=ast.Constant(value=str(suffix))) if suffix.startswith("/"):
                expressions.add(left)
            case ast.JoinedStr(values=[ast.FormattedValue(value=first), ast.Constant(value=str(suffix)), *_]):
                if suffix.startswith("/"):
                    expressions.add(first)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                assignments.append((_get_identifier(target), value))
            case ast.arguments(args=parameters, defaults=defaults):
                names = [parameter.arg for parameter in reversed(parameters)]
                assignments += zip(names, reversed(defaults), strict=False)
    path_names = set(map(_get_identifier, expressions)) - {None}
    return expressions | {value for name, value in assignments if value and name in path_names}


class RelocatingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, relocator: PathRelocator) -> None:
        super().__init__(name, path)
        self._relocator = relocator

    def get_code(self, fullname: str) -> CodeType:
        """Compile the source anew, so that no bytecode is read from or written to the model's directory."""
        tree = ast.parse(self.get_data(self.path), self.path)
        self._relocator.relocate_literals(tree)
        return compile(tree, self.path, "exec", dont_inherit=True)


class RelocatingFinder(MetaPathFinder):
    """Gives a `RelocatingLoader` to the modules in the relocator's directory, whose top-level names are `names`."""

    def __init__(self, relocator: PathRelocator, names: set[str]) -> None:
        self._relocator = relocator
        self._names = names

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target) if fullname.partition(".")[0] in self._names else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        if Path(spec.loader.path).is_relative_to(self._relocator.directory):
            spec.loader = RelocatingLoader(fullname, spec.loader.path, self._relocator)
        return spec
