"""List directories through links. The stage launcher imports this, so it must not import NumPy as files.py does."""

from pathlib import Path


def list_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the sorted files under `directory`, following links except those that lead back to one of `ancestors`."""
    real_path = directory.resolve()
    if real_path in ancestors or not directory.is_dir():
        return []
    _, subdirectories, names = next(directory.walk(follow_symlinks=True), (directory, [], []))
    files = [directory / name for name in names if (directory / name).is_file()]
    for name in subdirectories:
        files += list_files(directory / name, ancestors | {real_path})
    return sorted(files)


def has_linked_directory(directory: Path) -> bool:
    return any((parent / name).is_dir() for parent, _, names in directory.walk() for name in names)
