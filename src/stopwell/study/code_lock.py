"""The digests of the code that each stage runs, cached in the committed file code.lock.

Computing them parses the whole package, which would be most of the time of `stopwell diff` in a fresh clone. The file
holds for one hash of the package's bytes, so an outdated or damaged one costs time and changes no result.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from stopwell.core.code_hash import PACKAGE_DIRECTORY
from stopwell.core.errors import StopwellError
from stopwell.records.formats import VersionedRecord
from stopwell.records.study_paths import StudyPaths
from stopwell.study.code_dependencies import find_module_code, list_libraries, list_stage_modules
from stopwell.training.settings import Experiment

SOURCE_SUFFIXES = (".py", ".jinja")


class CodeDigest(BaseModel):
    hash: str
    libraries: list[str]
    """The distributions that the code imports and whose version can change a result."""


class CodeLockRecord(VersionedRecord):
    FORMAT = "code"

    source_hash: str
    digests: dict[str, CodeDigest]
    """By the space-separated modules from which the code is reached."""


def _hash_sources(package_directory: Path) -> str:
    source_hash = hashlib.sha256()
    for directory, subdirectories, names in package_directory.walk():
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        prefix = directory.relative_to(package_directory).as_posix()
        for name in sorted(names):
            if name.endswith(SOURCE_SUFFIXES):
                source_hash.update(f"\0{prefix}/{name}\0".encode() + (directory / name).read_bytes())
    return source_hash.hexdigest()


class CodeLock:
    """The digests of the package in `package_directory`, for the study at `paths`."""

    def __init__(
        self, paths: StudyPaths, package_directory: Path = PACKAGE_DIRECTORY, cache_file: Path | None = None
    ) -> None:
        """`cache_file` holds digests that all studies share, so that a new one need not compute them."""
        self._file = paths.code_lock_file
        self._cache_file = cache_file
        self._package_directory = package_directory
        self._source_hash = _hash_sources(package_directory)
        self._stored_digests: dict[str, CodeDigest] = {}
        self._used_digests: dict[str, CodeDigest] = {}
        for file in filter(None, (cache_file, self._file)):
            with suppress(OSError, StopwellError, TypeError):
                record = CodeLockRecord.read(file)
                if record.source_hash == self._source_hash:
                    self._stored_digests |= record.digests

    def get_digest(self, stage: str, *experiments: Experiment) -> CodeDigest:
        """Return the digest of the code that `stage` can run for any of `experiments`."""
        modules = list_stage_modules(stage, *experiments)
        key = " ".join(modules)
        if key not in self._stored_digests:
            code = find_module_code(modules, self._package_directory)
            self._stored_digests[key] = CodeDigest(hash=code.hash, libraries=list_libraries(code))
        self._used_digests[key] = self._stored_digests[key]
        return self._used_digests[key]

    def save(self) -> None:
        """Write the digests that `get_digest` has returned."""
        digests = dict(sorted(self._used_digests.items()))
        CodeLockRecord(source_hash=self._source_hash, digests=digests).write(self._file)
        if self._cache_file:
            with suppress(OSError):
                CodeLockRecord(source_hash=self._source_hash, digests=self._stored_digests).write(self._cache_file)
