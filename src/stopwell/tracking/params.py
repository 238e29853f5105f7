"""Convert the `params` of a tracked script, whatever their types, to JSON values that are the same in every run."""

import inspect
import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set, Sized
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from os import PathLike
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject

MAX_OBJECT_VALUES = 500
"""An arbitrary object that reaches more values than this is not configuration, and is stored as its class name."""


class _ObjectTooLargeError(Exception):
    pass


def convert_params(params: object) -> JsonObject:
    """Return `params` as nested dictionaries and lists. Credentials are still in it."""
    if params is None:
        return {}
    entries = _get_declared_fields(params)
    if entries is None and not isinstance(params, Sequence | Set | int | float):
        entries = _get_attributes(params)
    if entries is None:
        raise StopwellError(f"params must be a dict, a dataclass or a namespace, got {type(params).__name__}.")
    converter = _Converter()
    return {str(name): converter.convert(value, (id(params),)) for name, value in entries.items()}


def _get_declared_fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the entries of a mapping or of a record type, or None if `value` is neither."""
    if isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(type(value), "to_dict") and not hasattr(value, "shape"):  # ml_collections, Transformers
        return value.to_dict()
    return None


def _get_attributes(value: Any) -> dict[str, Any]:
    """Return the data attributes of an instance or a class, including class attributes and slots."""
    attributes = {}
    for name, static_value in inspect.getmembers_static(value):
        if name.startswith("_"):
            continue
        is_instance_attribute = name in getattr(value, "__dict__", ()) and not isinstance(value, type)
        is_method_or_property = hasattr(type(static_value), "__get__") and not is_instance_attribute
        if inspect.ismemberdescriptor(static_value):
            attributes[name] = getattr(value, name, None)
        elif not is_method_or_property:
            attributes[name] = static_value
    return attributes


def _is_configuration(value: Any) -> bool:
    """Return whether the attributes of `value` describe it better than its name or its text does."""
    if isinstance(value, type):  # `class Config: rate = 0.1` has no methods.
        return not any(inspect.isroutine(member) for base in value.__mro__[:-1] for member in vars(base).values())
    if callable(value) or hasattr(value, "state_dict") or inspect.ismodule(value):
        return False
    if isinstance(value, Enum | PathLike | Sized | Secret | SecretStr | SecretBytes):
        return False
    is_value_type = type(value).__str__ is not object.__str__  # A UUID or a fraction has slots and a text form.
    return hasattr(value, "__dict__") or (hasattr(value, "__slots__") and not is_value_type)


def _format_value(value: Any) -> str:
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-fA-F]+>?", "", str(value))


class _Converter:
    def __init__(self, max_values: float = math.inf) -> None:
        self._remaining_values = max_values

    def convert(self, value: Any, ancestor_ids: tuple[int, ...]) -> Any:
        self._remaining_values -= 1
        if self._remaining_values < 0 or (math.isfinite(self._remaining_values) and len(ancestor_ids) > 20):
            raise _ObjectTooLargeError
        if id(value) in ancestor_ids:
            return type(value).__qualname__
        ancestor_ids = (*ancestor_ids, id(value))
        if (entries := _get_declared_fields(value)) is not None:
            return {str(name): self.convert(item, ancestor_ids) for name, item in entries.items()}
        if hasattr(type(value), "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, Set):
            value = sorted(value, key=str)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
            return [self.convert(item, ancestor_ids) for item in value]
        if _is_configuration(value) and (attributes := _get_attributes(value)):
            return self._convert_object(value, attributes, ancestor_ids)
        return _format_value(value)

    def _convert_object(self, value: Any, attributes: dict[str, Any], ancestor_ids: tuple[int, ...]) -> Any:
        """The class name is kept, since two objects with equal attributes may still be different settings."""
        class_name = getattr(value, "__qualname__", None) or type(value).__qualname__
        entries = {"class": class_name} | attributes
        if math.isfinite(self._remaining_values):
            return self.convert(entries, ancestor_ids)
        with suppress(_ObjectTooLargeError):
            return _Converter(MAX_OBJECT_VALUES).convert(entries, ancestor_ids)
        return class_name
