"""Read and write nested settings by dotted key, such as `training.learning_rate`."""

from collections.abc import Callable, Mapping
from copy import deepcopy

from stopwell.core.files import JsonObject


def flatten_keys(nested: JsonObject, is_leaf: Callable[[str, JsonObject], bool] = lambda *_: False) -> JsonObject:
    """Return the values of `nested` by dotted key. A mapping stays whole where `is_leaf(key, mapping)` is true."""
    flat: JsonObject = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and not is_leaf(key, dict(value)):
            for inner_key, inner_value in flatten_keys(dict(value), is_leaf).items():
                flat[f"{key}.{inner_key}"] = inner_value
        else:
            flat[str(key)] = value
    return flat


def get_nested_values(nested: JsonObject, keys: list[str]) -> JsonObject:
    """Return the values of those dotted `keys` that are set in `nested`."""
    values = {}
    for key in keys:
        node = nested
        for part in key.split("."):
            if not isinstance(node, Mapping) or part not in node:
                break
            node = node[part]
        else:
            values[key] = node
    return values


def override_values(nested: Mapping[str, object], values: Mapping[str, object]) -> JsonObject:
    """Return a copy of `nested` with `values` set by dotted key."""
    result: JsonObject = deepcopy(dict(nested))
    for key, value in values.items():
        _set_value(result, key, value)
    return result


def _set_value(nested: JsonObject, key: str, value: object) -> None:
    *sections, last_key = key.split(".")
    for section in sections:
        current = nested.get(section)
        if isinstance(current, Mapping):
            nested[section] = dict(current)
        elif isinstance(current, str):  # A bare name is short for `{use: name}`.
            nested[section] = {"use": current}
        else:
            nested[section] = {}
        nested = nested[section]
    nested[last_key] = deepcopy(value)
