"""Hash the code of a tracked script. Runs with equal hashes are seeds of one result, and a new hash makes it stale."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

from stopwell.core.code_hash import PACKAGE_DIRECTORY, Code, find_reachable_code


def hash_source_file(file: Path) -> str | None:
    """Return the hash of the syntax tree of `file`, or None if it is missing or not valid Python."""
    with suppress(OSError, SyntaxError):
        return Code([file], set()).hash[:16]
    return None


def _find_source_files(entry_files: set[Path], root: Path) -> set[Path]:
    """Return `entry_files`, the modules under `root` that they could import, and those that are imported."""
    files = set(entry_files)
    for entry_file in entry_files:
        if entry_file.is_relative_to(root):
            with suppress(SyntaxError):
                files.update(find_reachable_code([entry_file.stem], entry_file.parent).files)
    module_files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files |= {Path(file) for file in module_files if isinstance(file, str) and file.startswith(str(root))}
    library_directories = [
        directory
        for directory in (PACKAGE_DIRECTORY, Path(sys.prefix).resolve(), Path(sys.prefix))
        if not root.is_relative_to(directory)
    ]
    return {
        file
        for file in files
        if file.suffix == ".py"
        and "site-packages" not in file.parts
        and not any(map(file.is_relative_to, library_directories))
    }


def hash_calling_code(caller: FrameType, root: Path) -> tuple[str, dict[str, str]]:
    """Return the hash of all the code behind `caller`, and the hash of each of its files under `root` by path.

    That code is the calling file, the main module, and the project's modules that they have imported or could import.
    In a notebook, it is the cells that have run.
    """
    cells = caller.f_globals.get("In") if "get_ipython" in caller.f_globals else None
    entry_names = []
    if cells:
        inline_code = sorted(set(cells))
    elif main_file := getattr(sys.modules["__main__"], "__file__", None):
        inline_code = []
        entry_names = [main_file, caller.f_code.co_filename]
    else:  # As in `python -c CODE`.
        inline_code = sys.orig_argv[1:3]
        entry_names = [caller.f_code.co_filename]
    entry_files = {Path(name).resolve() for name in entry_names if Path(name).is_file()}
    files = sorted(_find_source_files(entry_files, root))
    project_hashes = {
        file.relative_to(root).as_posix(): hash_source_file(file) for file in files if file.is_relative_to(root)
    }
    external_hashes = sorted(str(hash_source_file(file)) for file in files if not file.is_relative_to(root))
    code_hash = hashlib.sha256(json.dumps([project_hashes, external_hashes, inline_code]).encode()).hexdigest()[:16]
    return code_hash, {path: file_hash for path, file_hash in project_hashes.items() if file_hash}
