"""Detect credentials by parameter name and by value, and redact them from parameters and free text."""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

REDACTED = "***"
MIN_SECRET_LENGTH = 6
"""A shorter value, such as `1` or `true`, would match unrelated text, so it is redacted only under its own name."""
MIN_RANDOM_LENGTH = 32


def _split_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


SECRET_WORDS = _split_set(
    "password passwd passphrase pgpassword secret credential creds authorization cookie webhook jwt "
    "apikey apitoken accesskey accesstoken authtoken privatekey secretkey"
)
"""A name that contains one of these is that of a secret."""
SECRET_SUFFIXES = _split_set("auth bearer pw pwd")
"""So is a name that ends in one of these."""
AMBIGUOUS_WORDS = _split_set("key token pass pat")
"""These depend on the preceding word: `api_key` is a secret, and `sort_key` is not."""
SECRET_QUALIFIERS = _split_set(
    "access account admin anthropic api app auth aws azure bearer bot client comet databricks db deploy encryption "
    "face gemini gh github gitlab google hf hmac hub huggingface kaggle license master mlflow neptune oauth openai "
    "private refresh sas service signing slack smtp ssh subscription wandb"
)
PUBLIC_QUALIFIERS = _split_set(
    "backward blank bos cache cls class column data end eos feature forward group id image index input join label mask "
    "max metric min monitor n num object output pad padding partition per placeholder primary public s3 sep sort "
    "special start stop target text unk"
)
METADATA_SUFFIXES = _split_set(
    "count dim dir directory env file filename format len length limit method mode name path prob rate ratio size "
    "timeout type var variable weight"
)
"""A name that ends in one of these describes a secret and does not hold it, as `password_file` does."""

_WORD = re.compile(r"[Ss]3|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_ORDINARY_VALUE = re.compile(
    r"\W*|[<\[].*[>\]]|-?\d{1,6}(\.\d+)?|[A-Za-z][a-z]{0,15}\d?([_./ ][A-Za-z][a-z]{0,15}\d?)*"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_URL_SIGNATURE = re.compile(r"(?i)([?&](?:[\w-]*signature|sig|key)=)[^&\s'\"]+")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>--[\w.-]++(?:['"],)?[ ]++(?!--)|[\w.-]++['"]?[ ]*+[=:][ ]*+)"""
    r"""(?=(?P<value>"[^"\n]{0,500}"|'[^'\n]{0,500}'|(?:Bearer |Basic )?[^\s&,;'")}]{1,500}))"""
)
_TOKEN_FORMATS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?s:.*?)(?:END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|(?<=discord\.com/api/webhooks/)[\w/-]+"
    r"|(?<![A-Za-z0-9_-])(?:"
    r"(?:hf|api_org)_[A-Za-z0-9]{30,}"  # Hugging Face
    r"|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"  # GitHub and GitLab
    r"|sk-(?:ant|proj|or|svcacct)-[\w-]{20,}|sk-[A-Za-z0-9]{20,}"  # Anthropic, OpenAI and compatible APIs
    r"|wandb_v1_\w{30,}|dapi[0-9a-f]{32}"  # Weights & Biases and Databricks
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w-]{20,}"  # AWS and Google
    r"|xox[abeprs]-[\w-]{10,}|[rs]k_(?:live|test)_\w{16,}|pypi-AgE[\w-]{30,}"  # Slack, Stripe and PyPI
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"  # JSON Web Tokens
    r")"
)
_BASE64_RUN = re.compile(rf"[A-Za-z0-9+/]{{{MIN_RANDOM_LENGTH},}}={{0,2}}")


def is_secret(name: str, value: object) -> bool:
    """Return whether the parameter `name`, which may be dotted, marks `value` as a credential."""
    if value is None or isinstance(value, bool) or (isinstance(value, str) and value in ("", REDACTED)):
        return False
    words = [word.lower() for word in _WORD.findall(name) if not word.isdigit()]
    if not words or words[-1] in METADATA_SUFFIXES or name in ("PWD", "OLDPWD"):
        return False
    if words[-1] in SECRET_SUFFIXES or any({word, word.removesuffix("s")} & SECRET_WORDS for word in words):
        return True
    for qualifier, word in zip(["", *words], words, strict=False):
        is_plural_count = word == "tokens" and isinstance(value, int)
        if word.removesuffix("s") in ("key", "token") and qualifier in SECRET_QUALIFIERS and not is_plural_count:
            return True
    if words[-1] not in AMBIGUOUS_WORDS or not isinstance(value, str | int):
        return False
    qualifier = words[-2] if len(words) > 1 else ""
    if qualifier in PUBLIC_QUALIFIERS:
        return False
    if qualifier in SECRET_QUALIFIERS or (words[-1] == "token" and len(str(value)) > 1 and str(value)[0].isalpha()):
        return True
    return not _ORDINARY_VALUE.fullmatch(str(value))


def _is_random(text: str) -> bool:
    """Return whether `text` looks like random base 62 or base 64. Hexadecimal hashes and CamelCase names do not."""
    if not (re.search("[G-Z]", text) and re.search("[g-z]", text)):
        return False
    frequencies = [count / len(text) for count in Counter(text).values()]
    entropy = -sum(frequency * math.log2(frequency) for frequency in frequencies)
    words = _WORD.findall(text)
    uppercase_fraction = sum(map(str.isupper, text)) / len(text)
    return entropy > 4 and len(text) / len(words) < 3 and uppercase_fraction > 0.28


def _redact_assignments(text: str) -> str:
    """Redact the value in each `name=value`, `name: value` and `--name value` whose name marks a secret."""
    parts = []
    position = 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= position and is_secret(match["name"], match["value"].strip("'\"")):
            parts += [text[position : match.start("value")], REDACTED]
            position = match.end("value")
    return "".join([*parts, text[position:]])


def find_process_secrets() -> list[str]:
    """Return the credentials in this process's environment and command line."""
    secrets = [value for name, value in os.environ.items() if is_secret(name, value) and not value.startswith("/")]
    for value in os.environ.values():
        for login in _URL_LOGIN.findall(value):
            password = login.removesuffix("@").partition(":")[2]
            secrets += [password, unquote(password)]
    for previous, argument in zip(["", *sys.argv], sys.argv, strict=False):
        name, _, value = argument.partition("=")
        if is_secret(name, value):
            secrets.append(value)
        if previous.startswith("--") and "=" not in previous and is_secret(previous, argument):
            secrets.append(argument)
    return secrets


def redact_text(text: str, known_secrets: Collection[str] | None = None) -> str:
    """Return `text` without credentials. `known_secrets` are literal values; by default, those of this process."""
    text = _URL_SIGNATURE.sub(rf"\1{REDACTED}", _URL_LOGIN.sub("", text))
    for secret in sorted(find_process_secrets() if known_secrets is None else known_secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, REDACTED)
    text = _redact_assignments(_TOKEN_FORMATS.sub(REDACTED, text))
    return _BASE64_RUN.sub(lambda match: REDACTED if _is_random(match[0]) else match[0], text)


def _list_leaves(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _list_leaves(item)
    elif value is not None:
        yield str(value)


def _name_items(name: str, items: list[Any]) -> Iterator[tuple[str, Any]]:
    """Pair each of `items` with its name: the preceding `--option` in a command line, otherwise the list's `name`."""
    for previous, item in zip([None, *items], items, strict=False):
        follows_option = isinstance(previous, str) and re.fullmatch(r"--[\w.-]+", previous)
        yield (str(previous) if follows_option and not str(item).startswith("--") else name), item


def find_named_secrets(value: Any, name: str = "") -> Iterator[str]:
    """Yield each value in the JSON-like `value` that its name marks as a credential."""
    if is_secret(name, value):
        yield from _list_leaves(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_named_secrets(item, _join_name(name, key))
    elif isinstance(value, list):
        for item_name, item in _name_items(name, value):
            yield from find_named_secrets(item, item_name)


def _join_name(parent_name: str, key: object) -> str:
    """Qualify a bare `key` or `token` by its parent, so that `wandb.key` is matched as `wandb_key` is."""
    return f"{parent_name}.{key}" if str(key).lower() in AMBIGUOUS_WORDS else str(key)


def redact_params(params: Mapping[str, Any], known_secrets: Collection[str] | None = None) -> dict[str, Any]:
    """Return the JSON-like `params` with each credential replaced, wherever it occurs, by `***`."""
    secrets = {*find_named_secrets(params), *(find_process_secrets() if known_secrets is None else known_secrets)}

    def redact(name: str, value: Any) -> Any:
        if is_secret(name, value):
            return REDACTED
        if isinstance(value, Mapping):
            return {redact_text(str(key), ()): redact(_join_name(name, key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [redact(*item) for item in _name_items(name, value)]
        return redact_text(value, secrets) if isinstance(value, str) else value

    return redact("", params)


def redact_arguments(settings: Any) -> Any:
    """Return a study's `settings` with credentials redacted under each `args`. Other keys may name data columns."""
    if isinstance(settings, list):
        return [redact_arguments(item) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    return {
        key: redact_params({key: value}, ()).popitem()[1] if "args" in str(key).split(".") else redact_arguments(value)
        for key, value in settings.items()
    }
