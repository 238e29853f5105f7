"""An encoder's files, from the Hugging Face hub or a directory. Only settings, vocabularies and safetensors count."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from stopwell.core.errors import SettingError
from stopwell.core.files import hash_files, read_json
from stopwell.features.encoders.settings import Encoder

WEIGHT_PATTERNS = ["model.safetensors", "model-*-of-*.safetensors"]
MODULES_FILE = "modules.json"
"""The list of a sentence-transformers model's modules, whose directories match `MODULE_DIRECTORY_PATTERN`."""
MODULE_DIRECTORY_PATTERN = "[0-9]*_*"
POOLING_DIRECTORY = "1_Pooling"
FILE_PATTERNS = [
    *WEIGHT_PATTERNS,
    "model.safetensors.index.json",
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    # The tokenizer.
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tokenizer.model",
    # The modules of sentence-transformers.
    MODULES_FILE,
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    f"{MODULE_DIRECTORY_PATTERN}/config.json",
    f"{MODULE_DIRECTORY_PATTERN}/model.safetensors",
]
COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}")
REQUEST_TIMEOUT_SECONDS = 10
OFFLINE_HINT = "download it elsewhere, put its directory under raw/, and set `encoder` to that path."
RECEIVED_DIRECTORIES: dict[str, Path] = {}
"""A cluster worker's copy of each of the driver's local encoders, by `Encoder.files_key`."""


def list_encoder_files(directory: Path) -> list[Path]:
    return sorted({file for pattern in FILE_PATTERNS for file in directory.glob(pattern)})


def _matches_any(file_name: str, patterns: list[str]) -> bool:
    return any(fnmatch(file_name, pattern) for pattern in patterns)


def _check_files(encoder: Encoder, file_names: list[str]) -> None:
    if "config.json" not in file_names:
        raise SettingError(f"{encoder.name} has no config.json, so it is not a timm or transformers model.", "encoder")
    if not any(_matches_any(name, WEIGHT_PATTERNS) for name in file_names):
        raise SettingError(
            f"{encoder.name} has no model.safetensors. Other formats can run code, and are not loaded.", "encoder"
        )


def _get_local_directory(encoder: Encoder) -> Path:
    directory = Path(encoder.name)
    if not directory.is_dir():
        raise SettingError(
            f"there is no directory {directory}. In a new clone, `dvc pull` fetches what raw/ holds.", "encoder"
        )
    _check_files(encoder, [file.name for file in directory.iterdir()])
    return directory


@contextmanager
def _translate_hub_errors(encoder: Encoder) -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    name = encoder.name
    try:
        yield
    except errors.HFValidationError:
        raise SettingError(f"{name!r} is neither a directory nor a name such as owner/model.", "encoder") from None
    except errors.RevisionNotFoundError:
        raise SettingError(f"{name} has no revision {encoder.revision}.", "encoder") from None
    except (OSError, httpx.HTTPError) as error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            message = f"the hub has no {name} that you may read. Check the name, log in with `hf auth login`"
        else:
            first_line = str(error).partition("\n")[0]
            message = f"the hub cannot be reached for {name} ({first_line[:200]}). Try again"
        raise SettingError(f"{message}, or {OFFLINE_HINT}", "encoder") from None


def resolve_revision(encoder: Encoder) -> tuple[str, int]:
    """Return the commit of `encoder`, or the hash of a local one, and the number of bytes left to download."""
    if encoder.is_local:
        return hash_files(list_encoder_files(_get_local_directory(encoder)))[:40], 0
    from huggingface_hub import model_info, try_to_load_from_cache

    with _translate_hub_errors(encoder):
        info = model_info(encoder.name, revision=encoder.revision, timeout=REQUEST_TIMEOUT_SECONDS, files_metadata=True)
    file_sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    _check_files(encoder, list(file_sizes))
    download_size = sum(
        size
        for name, size in file_sizes.items()
        if _matches_any(name, FILE_PATTERNS) and not try_to_load_from_cache(encoder.name, name, revision=info.sha)
    )
    return str(info.sha), download_size


def fetch_encoder(encoder: Encoder) -> Path:
    """Return the directory that holds the files of `encoder`, after downloading those that are not cached."""
    if encoder.files_key in RECEIVED_DIRECTORIES:
        return RECEIVED_DIRECTORIES[encoder.files_key]
    if encoder.is_local:
        return _get_local_directory(encoder).resolve()
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    download_snapshot = partial(
        snapshot_download, encoder.name, revision=encoder.revision, allow_patterns=FILE_PATTERNS, max_workers=1
    )
    with suppress(OSError, ValueError, errors.CachedRepoTreeNotFoundError):
        # Without the repository's listing, the cache may hold only the files that some other program needed.
        listing = get_cached_repo_tree(encoder.name, revision=encoder.revision)
        _check_files(encoder, [file.path for file in listing])
        return Path(download_snapshot(local_files_only=True))
    resolve_revision(encoder)  # it fails sooner than the download does, and with the cause
    with _translate_hub_errors(encoder):
        return Path(download_snapshot())


def detect_encoder_type(directory: Path) -> str:
    """Return the key in `NETWORKS` of the encoder in `directory`."""
    if {"pretrained_cfg", "architecture"} & read_json(directory / "config.json").keys():
        return "timm"
    if (directory / MODULES_FILE).exists():
        return "text"
    processor_file = directory / "processor_config.json"
    has_image_processor = processor_file.exists() and "image_processor" in read_json(processor_file)
    return "image" if has_image_processor or (directory / "preprocessor_config.json").exists() else "text"
