"""Convert between an estimator and its settings. In `args`, a nested object is ``{use: module:Name, args: {...}}``."""

import inspect
import math
import sys
from typing import TYPE_CHECKING

from stopwell.core.errors import SettingError, StopwellError, format_unknown_choice, prefix_error_path
from stopwell.core.files import JsonObject
from stopwell.core.user_code import ImportSpec, UserCallable, import_callable, relocate_paths
from stopwell.models.frameworks import FRAMEWORK_EXTRAS, check_installed

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

CLASS_WEIGHT_PARAMETERS = ("class_weight", "class_weights")


def _is_nested_spec(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("use"), str) and value.keys() <= {"use", "args"}


def list_nested_specs(value: object) -> list[ImportSpec]:
    """Return the class or function of every object that is nested in `value`, a part of `args`."""
    if isinstance(value, list):
        return [spec for item in value for spec in list_nested_specs(item)]
    if not isinstance(value, dict):
        return []
    specs = list_nested_specs(list(value.values()))
    return [ImportSpec(use=value["use"]), *specs] if _is_nested_spec(value) else specs


def build_estimator(spec: ImportSpec) -> BaseEstimator:
    """Return the unfitted estimator of `spec`. Loading a stored model never calls this, so a record calls nothing."""
    with prefix_error_path("model"):
        factory = _import_factory(spec.use)
    with prefix_error_path("network"):
        estimator = _call_factory(factory, relocate_paths(spec.args))
    # On the class, since an unfitted stacking estimator has no `predict` yet.
    can_predict = any(hasattr(type(estimator), name) for name in ("predict", "predict_proba"))
    if not (can_predict and hasattr(estimator, "fit") and hasattr(estimator, "get_params")):
        raise SettingError(
            f"{spec.use} gives a {type(estimator).__name__}, but an estimator needs the methods fit, predict and "
            "get_params. A class gets the last from sklearn.base.BaseEstimator.",
            "model",
        )
    return estimator


def _import_factory(import_path: str) -> UserCallable:
    library = import_path.partition(":")[0].partition(".")[0]
    if library in FRAMEWORK_EXTRAS:
        check_installed(library)
    return import_callable(import_path)


def _call_factory(factory: UserCallable, args: JsonObject) -> BaseEstimator:
    parameters = inspect.signature(factory).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {}
    for name, value in args.items():
        if name not in parameters and not takes_any_keyword:
            raise SettingError(
                format_unknown_choice(f"parameter of {factory.__name__}", name, parameters), "args", name
            )
        with prefix_error_path("args", name):
            argument = _build_argument(value)
        if name in CLASS_WEIGHT_PARAMETERS and isinstance(argument, dict):  # JSON has made its keys strings
            argument = {int(key) if str(key).isdigit() else key: weight for key, weight in argument.items()}
        # YAML has no tuples, which a parameter such as `ngram_range` requires.
        needs_tuple = name in parameters and isinstance(parameters[name].default, tuple)
        arguments[name] = tuple(argument) if needs_tuple and isinstance(argument, list) else argument
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise SettingError(f"{factory.__name__}: {error}.", "args") from None
    return factory(**arguments)


def _build_argument(value: object) -> object:
    if isinstance(value, list):
        items = [_build_argument(item) for item in value]
        is_named_step = len(value) > 1 and isinstance(value[0], str) and _is_nested_spec(value[1])
        return tuple(items) if is_named_step else items
    if not isinstance(value, dict):
        return value
    if not _is_nested_spec(value):
        return {key: _build_argument(item) for key, item in value.items()}
    factory = _import_factory(value["use"])
    if not inspect.isclass(factory) and "args" not in value:
        return factory  # a function that is itself the argument, such as a `score_func`
    return _call_factory(factory, value.get("args") or {})


def describe_estimator(estimator: BaseEstimator) -> JsonObject:
    """Return the `framework`, `model` and `network` of an experiment that builds an unfitted copy of `estimator`."""
    description = _describe_instance(estimator, type(estimator).__name__)
    settings = {"framework": "sklearn", "model": description["use"]}
    if "args" in description:
        settings["network"] = {"args": description["args"]}
    return settings


def _make_description_error(path: str, reason: str) -> StopwellError:
    return StopwellError(
        f"{path} {reason}, so params.yaml cannot name it. Build the estimator in a function in the study's custom/ "
        "directory, and set `model: module:function` with `framework: sklearn`."
    )


def _get_import_path(target: UserCallable, path: str) -> str:
    """Return ``module:Name`` with the shortest module that exports the class or function `target`."""
    name = getattr(target, "__name__", "")
    module_parts = (getattr(target, "__module__", None) or "").split(".")
    for length in range(1, len(module_parts) + 1):
        module_name = ".".join(module_parts[:length])
        if module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is target:
            return f"{module_name}:{name}"
    raise _make_description_error(path, f"is {name or target}, which no importable module defines")


def _describe_instance(instance: object, path: str) -> JsonObject:
    description: JsonObject = {"use": _get_import_path(type(instance), path)}
    parameters = inspect.signature(type(instance)).parameters
    if hasattr(instance, "get_params"):
        values = instance.get_params(deep=False)
    elif type(instance).__module__.startswith("sklearn.") and all(hasattr(instance, name) for name in parameters):
        values = {name: getattr(instance, name) for name in parameters}  # such as a splitter or a column selector
    else:
        raise _make_description_error(path, f"is a {type(instance).__name__}, which has no get_params")
    try:
        defaults = type(instance)().get_params(deep=False)  # type: ignore[attr-defined]
    except TypeError, AttributeError:
        defaults = {name: parameter.default for name, parameter in parameters.items()}
    args = {
        name: _describe_value(value, f"{path}.{name}")
        for name, value in values.items()
        if name not in defaults or repr(value) != repr(defaults[name])
    }
    return description | {"args": args} if args else description


def _describe_value(value: object, path: str) -> object:
    if hasattr(value, "tolist") and not inspect.isclass(value):  # a NumPy scalar or array, or a pandas Index
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise _make_description_error(path, f"is {value}")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | range):
        return [_describe_value(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict):
        if path.rpartition(".")[2] in CLASS_WEIGHT_PARAMETERS:
            value = {str(int(key) if isinstance(key, bool) else key): weight for key, weight in value.items()}
        if not all(isinstance(key, str) for key in value):
            raise _make_description_error(path, "has keys that are not strings")
        return {key: _describe_value(item, f"{path}[{key!r}]") for key, item in value.items()}
    if inspect.isclass(value):
        if value.__module__ in ("numpy", "builtins") and "dtype" in path:
            return value.__name__  # by which NumPy and pandas also know the type
        raise _make_description_error(path, f"is the class {value.__name__}")
    if callable(value) and hasattr(value, "__name__"):
        return {"use": _get_import_path(value, path)}
    return _describe_instance(value, path)
