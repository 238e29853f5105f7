"""Write values into params.yaml. The text is spliced, since a YAML writer would reformat other lines."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import yaml
from ruamel.yaml import YAML, YAMLError

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject, write_atomically
from stopwell.core.nested_keys import override_values
from stopwell.core.yaml_locations import format_inline_yaml

ALIAS = re.compile(r"\s*:\s*\*[^\s,}\]]+")
REST_OF_LINE = re.compile(r"[^\r\n]*")
COMMENT = re.compile(r"[ \t]#[^\r\n]*(?=\r?\n)")


def parse_params(text: str) -> JsonObject:
    return YAML(typ="safe", pure=True).load(text)


def write_values(path: Path, name: str, values: JsonObject) -> None:
    """Set `values`, by dotted key, in the experiment `name` of the file at `path`, or raise and leave it unchanged."""
    try:
        text = path.read_bytes().decode()
        expected_params = parse_params(text)
        expected_params["experiments"][name] = override_values(expected_params["experiments"][name], values)
        for key in values:
            text = _replace_entry(text, ["experiments", name, *key.split(".")], expected_params)
        is_exact = parse_params(text) == expected_params
    except YAMLError, yaml.YAMLError, KeyError, UnicodeDecodeError:
        is_exact = False
    if not is_exact:
        raise StopwellError(
            f"{path} is unchanged, since an edit of {name} would change other settings. Copy the values by hand."
        )
    write_params_text(path, text)


def write_params_text(path: Path, text: str) -> None:
    """Replace the content of the file at `path`, or of the one that it links to, and keep its permissions."""
    with write_atomically(path.resolve()) as temporary:
        temporary.write_bytes(text.encode())
        shutil.copymode(path, temporary)


def rewrite_params(text: str, params: JsonObject) -> str:
    """Return `text` changed so that it parses as `params`. The entries that already do keep their lines."""
    with suppress(YAMLError, yaml.YAMLError, KeyError):
        for keys, is_removed in _iter_changes(parse_params(text), params):
            text = _remove_entry(text, keys) if is_removed else _replace_entry(text, keys, params)
        if parse_params(text) == params:
            return text
    raise StopwellError("params.yaml is unchanged, since this edit would change other settings too. Edit it by hand.")


def _iter_changes(old: JsonObject, new: JsonObject) -> Iterator[tuple[list[str], bool]]:
    """Yield the keys that lead to each entry that differs, and whether `new` lacks it. Removals come last."""
    for key, value in new.items():
        if key in old and old[key] == value:
            continue
        sections = (old.get(key), value)
        # The splicer finds an entry by its text, so a mapping with other keys than strings is written out whole.
        if all(isinstance(part, dict) and part and all(isinstance(name, str) for name in part) for part in sections):
            yield from (([key, *keys], is_removed) for keys, is_removed in _iter_changes(old[key], value))
        else:
            yield [key], False
    yield from (([key], True) for key in old if key not in new)


def _remove_entry(text: str, keys: list[str]) -> str:
    """Return `text` without the entry at `keys`, which is not the only one of its section."""
    value_node = yaml.compose(text, yaml.BaseLoader)
    for key in keys:
        section = value_node
        key_node, value_node = {entry[0].value: entry for entry in section.value}[key]
    if section.flow_style:
        params = parse_params(text)
        del reduce(getitem, keys[:-1], params)[keys[-1]]
        return _replace_entry(text, keys[:-1], params)
    start = key_node.start_mark.index - key_node.start_mark.column
    _, _, following_lines = text[_find_entry_end(text, key_node, value_node) :].partition("\n")
    return text[:start] + following_lines


def _replace_entry(text: str, keys: list[str], params: JsonObject) -> str:
    """Return `text` with the entry at `keys` as in `params`. An aliased or missing section is written out whole."""
    section = yaml.compose(text, yaml.BaseLoader)
    value = params
    for depth, key in enumerate(keys, start=1):
        value = value[key]
        entries = [(key_node, value_node) for key_node, value_node in section.value if key_node.value == key]
        if not entries:
            return _append_entry(text, section, f"{key}: {format_inline_yaml(value)}")
        key_node, value_node = entries[0]
        start = key_node.end_mark.index
        if depth == len(keys) or not isinstance(value_node, yaml.MappingNode) or ALIAS.match(text, start):
            break
        section = value_node
    end = _find_entry_end(text, key_node, value_node)
    comments = "" if section.flow_style else "".join(COMMENT.findall(text[start:end]))
    return f"{text[:start]}: {format_inline_yaml(value)}{comments}{text[end:]}"


def _append_entry(text: str, section: yaml.MappingNode, entry: str) -> str:
    """Return `text` with `entry` after the last entry of `section`."""
    offset = _find_entry_end(text, *section.value[-1]) if section.value else section.end_mark.index - 1
    if section.flow_style:
        separator = ", " if section.value else ""
    else:
        offset += len(REST_OF_LINE.findall(text, offset)[0])
        newline = "\r\n" if "\r\n" in text else "\n"
        first_key_node, _ = section.value[0]
        separator = newline + " " * first_key_node.start_mark.column
    return f"{text[:offset]}{separator}{entry}{text[offset:]}"


def _find_entry_end(text: str, key_node: yaml.Node, value_node: yaml.Node) -> int:
    """Return the offset in `text` at which an entry ends, before the comments and empty lines that follow it."""
    if alias := ALIAS.match(text, key_node.end_mark.index):
        return alias.end()
    while isinstance(value_node, yaml.CollectionNode) and not value_node.flow_style:
        if isinstance(value_node, yaml.MappingNode):
            return _find_entry_end(text, *value_node.value[-1])
        value_node = value_node.value[-1]
    return len(text[: value_node.end_mark.index].rstrip())
