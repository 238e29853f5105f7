"""Import, list and hash the user's code: the classes and functions in ``custom/`` that params.yaml names."""

import hashlib
import inspect
import json
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from pydantic import model_validator

from stopwell.core import layout
from stopwell.core.code_hash import Code, find_reachable_code
from stopwell.core.directories import list_files
from stopwell.core.errors import SettingError, StopwellError, format_unknown_choice
from stopwell.core.file_references import FileReferences, is_hidden, iterate_strings
from stopwell.core.files import JsonObject
from stopwell.core.path_relocation import PathRelocator, RelocatingFinder
from stopwell.core.settings import Settings

DOCUMENTATION_SUFFIXES = (".md", ".rst", ".ipynb")
CODE_DIRECTORIES: list[Path] = []
"""The directories that this process imports user code from."""
DYNAMIC_IMPORTERS = frozenset({"importlib", "runpy"})

type UserCallable = Callable[..., Any]
"""A class or function of the user's, whose signature is known only at run time."""

_active_relocator: ContextVar[PathRelocator | None] = ContextVar("relocator", default=None)


def split_import_path(use: str) -> tuple[str, str]:
    module, _, name = use.rpartition(":" if ":" in use else ".")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise SettingError(f"expected module:Name, such as callbacks:StopAtAccuracy, not {use!r}.")
    return module, name


def make_importable(directory: Path) -> None:
    if not directory.is_dir():
        return
    directory = directory.resolve()
    CODE_DIRECTORIES.append(directory)
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


def is_imported() -> bool:
    """Return whether this process has imported any user code."""
    return IsolatedImporter.was_activated or any(map(_is_user_module, list(sys.modules.values())))


def _is_user_module(module: object) -> bool:
    # Through `__dict__`, because attribute access makes a lazy module import its contents.
    attributes = getattr(module, "__dict__", {})
    namespace_directories = getattr(attributes.get("__path__"), "_path", ())
    location = str(attributes.get("__file__") or next(iter(namespace_directories), ""))
    return location.startswith(tuple(map(str, CODE_DIRECTORIES)))


def import_callable(use: str) -> UserCallable:
    """Return the class or function that `use` names as ``module:Name``."""
    module_name, name = split_import_path(use)
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise SettingError(f"{error}. A study's own modules go in {layout.CUSTOM}/.") from None
    target = getattr(module, name, None)
    if callable(target):
        return target
    if _is_user_module(module) or not hasattr(module, "__file__"):
        choices = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise SettingError(format_unknown_choice("name", name, choices))
    raise SettingError(f"{module_name} is {module.__file__}, which has no {name}. Is your file named like a library?")


def find_code(uses: Iterable[ImportSpec | str], directory: Path) -> Code:
    """Return the Python files in `directory` that define `uses`, and those that they import."""
    import_paths = [use if isinstance(use, str) else use.use for use in uses]
    return _find_modules([split_import_path(import_path)[0] for import_path in import_paths], directory)


def _find_modules(module_names: list[str], directory: Path) -> Code:
    try:
        return find_reachable_code(module_names, directory)
    except SyntaxError as error:
        raise StopwellError(f"a file in {directory} is not valid Python: line {error.lineno}: {error.msg}.") from None


def _list_files(directory: Path) -> dict[PurePosixPath, Path]:
    """Return the files under `directory` by their relative paths, without bytecode."""
    files = {PurePosixPath(file.relative_to(directory).as_posix()): file for file in list_files(directory)}
    return {path: file for path, file in files.items() if "__pycache__" not in path.parts}


def list_model_files(uses: Sequence[ImportSpec | str], directory: Path) -> list[Path]:
    """Return the files in `directory` that a model holds: the code of `uses`, and what that code or its args name."""
    code = find_code(uses, directory)
    if not code.files:
        return []
    arguments = [string for use in uses if isinstance(use, ImportSpec) for string in iterate_strings(use.args)]
    files = _list_files(directory)
    references = FileReferences.parse(directory, code.files, arguments)
    while code.libraries & DYNAMIC_IMPORTERS:
        named_modules = (path for path in files if path.suffix == ".py" and references.names_module(path))
        module_names = [".".join(path.with_suffix("").parts) for path in (*references.modules, *named_modules)]
        wider_code = _find_modules(module_names, directory)
        if wider_code.files == code.files:
            break
        code = wider_code
        references = FileReferences.parse(directory, code.files, arguments)
    selected = references.select_files(list(files))
    return [file for path, file in files.items() if path in selected or file in code.files]


def _hash_files(files: list[Path], directory: Path) -> str | None:
    if not files:
        return None
    names = [file.relative_to(directory).as_posix() for file in files]
    return hashlib.sha256(json.dumps([names, Code(files, set()).hash]).encode()).hexdigest()


def hash_model_files(uses: Sequence[ImportSpec | str], directory: Path) -> str | None:
    """Return the hash of the files that a model of `uses` holds."""
    return _hash_files(list_model_files(uses, directory), directory)


def hash_dependencies(uses: Sequence[ImportSpec | str], directory: Path) -> str | None:
    """Return the hash of the code of `uses`, and of every file in `directory` that it could read as data."""
    code = find_code(uses, directory)
    if not code.files:
        return None
    source = b"".join(file.read_bytes() for file in code.files)
    ignored_suffixes = (
        DOCUMENTATION_SUFFIXES if code.libraries & DYNAMIC_IMPORTERS else (*DOCUMENTATION_SUFFIXES, ".py")
    )
    files = [
        file
        for path, file in _list_files(directory).items()
        if file in code.files
        or path.name.encode() in source
        or not (is_hidden(path) or path.suffix in ignored_suffixes)
    ]
    return _hash_files(files, directory)


def relocate_paths[Value](value: Value) -> Value:
    """Return `value` with its ``custom/...`` paths pointing into the stored model whose code is in use, if one is."""
    relocator = _active_relocator.get()
    return relocator.relocate_value(value) if relocator else value


class IsolatedImporter:
    """The copy of the user code in a stored model.

    While it is active, its modules replace those of the same names, and ``custom/...`` paths point into `directory`.
    """

    was_activated = False
    _lock = threading.RLock()

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._modules: dict[str, ModuleType] = {}
        self._names = {path.parts[0].removesuffix(".py") for path in _list_files(directory) if path.suffix == ".py"}
        self._relocator = PathRelocator(self.directory)

    def _pop_modules(self) -> dict[str, ModuleType]:
        """Remove and return the user modules that have this model's names, but never a library of such a name."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in names if _is_user_module(sys.modules[name])}

    @contextmanager
    def activate(self) -> Iterator[None]:
        finder = RelocatingFinder(self._relocator, self._names)
        with self._lock, _active_relocator.set(self._relocator):
            if self.directory not in CODE_DIRECTORIES:
                CODE_DIRECTORIES.append(self.directory)
            shadowed_modules = self._pop_modules()
            sys.modules.update(self._modules)
            sys.path.insert(0, str(self.directory))
            sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
            IsolatedImporter.was_activated = True
            invalidate_caches()
            try:
                yield
            except FileNotFoundError as error:
                raise StopwellError(
                    f"the code in {self.directory} cannot open a file: {error}. A model holds only the files of "
                    f"{layout.CUSTOM}/ that its code or its `args` name. Name this one in the module, as in "
                    "DATA_FILES = ['table.csv'], and open it by its path from __file__."
                ) from error
            finally:
                sys.meta_path.remove(finder)
                sys.path.remove(str(self.directory))
                self._modules = self._pop_modules()
                sys.modules.update(shadowed_modules)


class ImportSpec(Settings):
    """A class or function of the user's, with the keyword arguments to call it with."""

    use: str
    """``module:Name``."""
    args: JsonObject = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_import_path(cls, raw_value: object) -> object:
        return {"use": raw_value} if isinstance(raw_value, str) else raw_value

    def load_callable(self, **optional_arguments: object) -> UserCallable:
        """Return the class or function, after checking that it accepts the arguments that `call` would pass."""
        target = import_callable(self.use)
        try:
            inspect.signature(target).bind(**self._build_arguments(target, optional_arguments))
        except TypeError as error:
            raise SettingError(f"{split_import_path(self.use)[1]}: {error}.", "args") from None
        return target

    def _build_arguments(self, target: UserCallable, optional_arguments: dict[str, object]) -> dict[str, object]:
        parameters = inspect.signature(target).parameters
        accepted = {name: value for name, value in optional_arguments.items() if name in parameters}
        return accepted | relocate_paths(self.args)

    def call(self, **optional_arguments: object) -> Any:
        """Call the class or function with `args`, and with those `optional_arguments` that it has parameters for."""
        target = self.load_callable(**optional_arguments)
        return target(**self._build_arguments(target, optional_arguments))
