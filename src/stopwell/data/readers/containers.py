"""Read the bytes of a file, a compressed file, a directory or an archive. Nothing is extracted to disk."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from stopwell.core.directories import list_files
from stopwell.core.errors import StopwellError

MAX_UNCOMPRESSED_BYTES = 20 * 10**9
MAX_MEMBERS = 2_000_000
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], object]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ZIP_SUFFIXES = (".zip", ".npz")
ARCHIVE_SUFFIXES = (*ZIP_SUFFIXES, ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD)
ZIP_ENCRYPTED_FLAG = 1
SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
CORRUPTION_ERRORS = (EOFError, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""The candidates for detection. Among all encodings, a few accented letters too often match another language's."""
MAX_CHAOS = 0.2
"""The limit on charset-normalizer's `chaos`, its measure of implausible character sequences."""


class InputFile(NamedTuple):
    name: PurePosixPath
    size: int
    open: Callable[[], IO[bytes]]

    @property
    def content_suffix(self) -> str:
        """The lowercase suffix without that of a compression: `.csv` for `train.CSV.gz`."""
        name = PurePosixPath(self.name.name.lower())
        return (name.with_suffix("") if name.suffix in DECOMPRESSORS else name).suffix


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES)


def is_hidden(name: PurePosixPath) -> bool:
    return any(part.startswith(".") or part.lower() in SYSTEM_FILES for part in name.parts)


def check_size(byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise StopwellError(f"this is too large: the limit is {MAX_UNCOMPRESSED_BYTES / 10**9:g} GB, uncompressed.")


def split_archive_path(path: Path) -> tuple[Path, PurePosixPath]:
    """Return the file or directory on disk that `path` names, and the rest of `path` if it leads into an archive."""
    for disk_path in (path, *path.parents):
        if disk_path.exists():
            if disk_path == path or is_archive(disk_path):
                return disk_path, PurePosixPath(path.relative_to(disk_path).as_posix())
            break
    raise StopwellError("there is no such file or directory.")


def _open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def _iter_directory(path: Path) -> Iterator[InputFile]:
    for file in list_files(path):
        yield InputFile(PurePosixPath(file.relative_to(path).as_posix()), 0, partial(_open_binary, file))


def _iter_zip(path: Path) -> Iterator[InputFile]:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            if entry.flag_bits & ZIP_ENCRYPTED_FLAG:
                raise StopwellError("the archive has a password. Extract it first.")
            if entry.compress_type not in ZIP_METHODS:
                method = zipfile.compressor_names.get(entry.compress_type, entry.compress_type)  # type: ignore[attr-defined]
                raise StopwellError(
                    f"the archive is compressed with {method}, which Python cannot read. Extract it first."
                )
            if not entry.is_dir():
                yield InputFile(PurePosixPath(entry.filename), entry.file_size, partial(archive.open, entry))


def _iter_tar(path: Path) -> Iterator[InputFile]:
    with tarfile.open(path) as archive:
        for entry in archive:
            if entry.isfile():  # this excludes links, which could lead out of the archive
                open_entry = cast("Callable[[], IO[bytes]]", partial(archive.extractfile, entry))
                yield InputFile(PurePosixPath(entry.name), entry.size, open_entry)


def _iter_container(path: Path) -> Iterator[InputFile]:
    if path.is_dir():
        return _iter_directory(path)
    return _iter_zip(path) if path.suffix.lower() in ZIP_SUFFIXES else _iter_tar(path)


def iter_members(path: Path) -> Generator[InputFile]:
    """Yield the files at or under `path`, except hidden ones. Each can be opened only until the next is yielded."""
    disk_path, inner_path = split_archive_path(path)
    if disk_path.is_file() and not is_archive(disk_path):
        yield InputFile(PurePosixPath(disk_path.name), disk_path.stat().st_size, partial(_open_binary, disk_path))
        return
    total_size = 0
    with _translate_corruption_errors():
        for member_count, member in enumerate(_iter_container(disk_path), start=1):
            total_size += member.size
            check_size(total_size)
            if member_count > MAX_MEMBERS:
                raise StopwellError(f"this holds too many files: the limit is {MAX_MEMBERS:,}.")
            if is_hidden(member.name):
                continue
            if inner_path in (member.name, member.name.with_suffix("")) and inner_path.parts:
                yield member._replace(name=PurePosixPath(member.name.name))
            elif member.name.is_relative_to(inner_path):
                yield member._replace(name=member.name.relative_to(inner_path))


def select_members(path: Path, names: Collection[PurePosixPath]) -> Iterator[InputFile]:
    """Yield the files `names` under `path`: from a directory without listing it, and from an archive in its order."""
    if path.is_dir():
        return (InputFile(name, 0, partial(_open_binary, path / name)) for name in names)
    return (member for member in iter_members(path) if member.name in names)


@contextmanager
def _translate_corruption_errors() -> Iterator[None]:
    try:
        yield
    except CORRUPTION_ERRORS as error:
        raise StopwellError(f"the file is damaged or truncated ({error}).") from None


@contextmanager
def open_decompressed(member: InputFile) -> Iterator[IO[bytes]]:
    decompress = DECOMPRESSORS.get(member.name.suffix.lower())
    with _translate_corruption_errors(), member.open() as file:
        yield cast("IO[bytes]", decompress(file)) if decompress else file


def detect_encoding(content: bytes, lenient: bool = False) -> str:
    """Return the text encoding of `content`.

    With `lenient`, the best match is accepted however implausible its text is. That suits a single document, which may
    be all symbols and in which a wrong letter costs little.
    """
    from charset_normalizer import from_bytes

    encodings = [*ENCODINGS, "latin_1"] if lenient else list(ENCODINGS)
    matches = from_bytes(content, cp_isolation=encodings, threshold=99, preemptive_behaviour=False)
    # Text in another encoding is almost never valid UTF-8, so UTF-8 wins however odd its symbols look.
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8"
    for match in matches:
        if lenient or match.chaos < MAX_CHAOS:
            return match.encoding
    raise StopwellError(
        "this is not text in UTF-8, UTF-16 or Windows-1252. If it is text, name it with the setting `encoding`."
    )


@contextmanager
def translate_decode_errors(encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise StopwellError(f"this is not valid {encoding}. Name its encoding with the setting `encoding`.") from None
