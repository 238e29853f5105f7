"""Store a fitted estimator or transformer with skops, and load only the classes and functions that one has a use for.

XGBoost, LightGBM and CatBoost give skops their trees as bytes in their own formats.
"""

import inspect
import io
import json
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from stopwell.core.errors import SettingError
from stopwell.core.user_code import CODE_DIRECTORIES, relocate_paths, split_import_path

DATA_CLASS_MODULES = (
    "collections",
    "datetime",
    "numpy.dtypes",
    "numpy.random",
    "scipy.interpolate",
    "scipy.sparse",
    "scipy.stats",
    "sklearn",
)
"""The modules whose classes a file may construct with arguments."""
DATA_TYPE_NAMES = (
    "builtins.dict",
    "builtins.frozenset",
    "builtins.object",
    "builtins.range",
    "functools.partial",
    "numpy.dtype",
    "numpy.number",
)
FUNCTION_MODULES = {
    "model": ("sklearn.feature_selection", "sklearn.metrics", "sklearn.preprocessing", "sklearn.utils.validation"),
    "transformer": ("scipy.sparse", "sklearn"),
}
"""The modules whose functions a file may name, by setting. A transformer of format 2 may hold any of its list."""
SIDE_EFFECT_MODULES = (
    "scipy.sparse._matrix_io",
    "sklearn.datasets",
    "sklearn.externals",
    "sklearn.tree._export",
    "sklearn.utils._testing",
)
"""The parts of the trusted modules that use files, the network or other processes."""
NUMPY_FUNCTIONS = ("asarray", "clip", "max", "mean", "median", "min", "nan_to_num", "ravel", "squeeze", "sum")
CONSTRUCTING_LOADERS = ("ConstructorFromReduceNode", "DictNode", "ListNode", "SetNode", "TupleNode")
"""The skops loaders that call what a node names, with arguments from the file."""


def _make_storage_error(import_path: str, setting: str, cause: str) -> SettingError:
    return SettingError(
        f"{import_path} holds what cannot be stored without pickle: {cause}. It may hold plain data, NumPy arrays, "
        "objects of scikit-learn or its own library, and classes and named functions of custom/, but no lambda.",
        setting,
    )


def serialize_fitted(fitted: object, import_path: str, setting: str) -> bytes:
    """Return the content of a file that holds `fitted`. An error names the `import_path` that `setting` has."""
    import skops.io

    try:
        return skops.io.dumps(fitted, compression=ZIP_DEFLATED, compresslevel=1)
    except (TypeError, ValueError, RecursionError, skops.io.exceptions.UnsupportedTypeException) as error:
        raise _make_storage_error(import_path, setting, str(error).rstrip(".")) from None


def load_fitted(content: bytes, import_path: str, setting: str) -> Any:
    """Return the object in `content`, or raise `SettingError` if it names an untrusted class or function.

    What the module of `import_path` defines is trusted, since that module has already run.
    """
    import skops.io

    type_names = skops.io.get_untrusted_types(data=content)
    with ZipFile(io.BytesIO(content)) as archive:
        nodes = set(_iterate_nodes(json.loads(archive.read("schema.json"))))
    targets = {name: _resolve_name(name) for name in {name for name, _ in nodes}.union(type_names)}
    estimator_libraries = {
        _get_module(target).partition(".")[0] for target in targets.values() if _is_estimator(target)
    }
    constructed_names = {name for name, loader in nodes if loader in CONSTRUCTING_LOADERS}

    def is_trusted(name: str) -> bool:
        target = targets[name]
        if target is None or _is_in_modules(target, SIDE_EFFECT_MODULES):
            return False
        if name in DATA_TYPE_NAMES or _is_user_code(target) or _get_module(target) == split_import_path(import_path)[0]:
            return True
        if inspect.isclass(target) and _is_in_modules(target, DATA_CLASS_MODULES):
            return True
        if name in constructed_names:
            return False
        if inspect.isclass(target):
            return _is_in_modules(target, tuple(estimator_libraries - sys.stdlib_module_names))
        return _is_in_modules(target, FUNCTION_MODULES[setting]) or name.removeprefix("numpy.") in NUMPY_FUNCTIONS

    untrusted_names = [name for name in type_names if not is_trusted(name)]
    if untrusted_names:
        raise _make_storage_error(import_path, setting, ", ".join(untrusted_names))
    return relocate_paths(skops.io.loads(content, trusted=type_names))


def _iterate_nodes(value: object) -> Iterator[tuple[str, str]]:
    """Yield the type name and the loader of each node in a part of a skops schema."""
    if isinstance(value, dict):
        if isinstance(value.get("__loader__"), str):
            yield f"{value['__module__']}.{value['__class__']}", value["__loader__"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iterate_nodes(item)


def _resolve_name(name: str) -> object:
    """Return the object `module.Name`, or None if no module has it, as for a lambda or a bound method."""
    module_name, _, attribute = name.rpartition(".")
    if "__main__" in module_name:
        return None
    try:
        return getattr(import_module(module_name), attribute, None)
    except ModuleNotFoundError as error:
        if "." not in str(error.name):  # The whole library is missing.
            raise
        return None


def _get_module(target: object) -> str:
    """Return the module that defines `target`. The module in its stored name may merely import it."""
    return getattr(target, "__module__", None) or ""


def _is_in_modules(target: object, module_names: tuple[str, ...]) -> bool:
    return f"{_get_module(target)}.".startswith(tuple(f"{name}." for name in module_names))


def _is_estimator(target: object) -> bool:
    return inspect.isclass(target) and hasattr(target, "fit") and hasattr(target, "get_params")


def _is_user_code(target: object) -> bool:
    file = getattr(sys.modules.get(_get_module(target)), "__file__", None)
    return file is not None and any(map(Path(file).is_relative_to, CODE_DIRECTORIES))
