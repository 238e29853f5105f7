"""Locate a setting's line in params.yaml for an error message, and format a value for that file."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stopwell.core.errors import SettingError, StopwellError


def format_inline_yaml(value: object) -> str:
    """Return `value` as one line of YAML. A string such as `yes` or `12:30`, which YAML 1.1 converts, is quoted."""
    from ruamel.yaml import YAML, ScalarNode
    from ruamel.yaml.representer import SafeRepresenter
    from ruamel.yaml.resolver import VersionedResolver

    string_tag = "tag:yaml.org,2002:str"
    resolver = VersionedResolver(version=(1, 1))

    class Representer(SafeRepresenter):
        def represent_str(self, data: str) -> ScalarNode:
            is_plain = resolver.resolve(ScalarNode, data, (True, False)) == string_tag
            return self.represent_scalar(string_tag, data, style=None if is_plain else "'")

    Representer.add_representer(str, Representer.represent_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = Representer
    text = io.StringIO()
    yaml.default_flow_style = True
    yaml.width = 1 << 20
    yaml.allow_unicode = True
    yaml.dump({"key": value}, text)
    return text.getvalue().strip().removeprefix("{key: ")[:-1]


def prefix_location(path: Path, keys: Sequence[str | int], message: str) -> str:
    """Return `message` prefixed with `path`, the line of the setting at `keys`, and its dotted key."""
    from ruamel.yaml import YAML

    node = YAML().load(path)
    line = 0
    for key in keys:
        try:
            line = node.lc.data[key][0]
            node = node[key]
        except AttributeError, KeyError, TypeError:
            break  # a default, or a value merged from an anchor
    return ": ".join(filter(None, (f"{path}:{line + 1}", ".".join(map(str, keys)), message)))


@contextmanager
def locate_setting_errors(path: Path, *keys: str | int) -> Iterator[None]:
    """Prefix a `SettingError` with its location under `keys` in `path`, for checks that need the data or the code."""
    try:
        yield
    except SettingError as error:
        raise StopwellError(prefix_location(path, (*keys, *error.path), str(error))) from None
