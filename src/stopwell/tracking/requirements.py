"""The distributions that a stored model needs in order to predict."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

from stopwell.core.code_hash import find_reachable_code, get_library_versions
from stopwell.core.user_code import split_import_path
from stopwell.records.run import Record
from stopwell.records.study_paths import StudyPaths
from stopwell.study.code_lock import CodeLock
from stopwell.training.settings import Experiment

BASE_LIBRARIES = ("charset-normalizer", "numpy", "pandas", "pillow", "pyarrow", "regex", "scipy")
"""What any model may need to read its input."""
SUPPORT_MODULES = ("huggingface_hub", "packaging", "psutil", "pydantic", "safetensors", "threadpoolctl", "tqdm")
"""What the prediction code imports besides. A test derives them from that code, which takes too long for every run."""


def list_requirements(records: Iterable[Record], code_directories: Iterable[Path], paths: StudyPaths) -> list[str]:
    """Return pinned requirements for the experiments of `records`, whose user code is in `code_directories`."""
    names = set(BASE_LIBRARIES)
    modules = set(SUPPORT_MODULES)
    code_lock = CodeLock(paths)
    for record in records:
        # The model is logged with today's code, which may need more than the code that trained it.
        experiment = Experiment.model_validate(record.settings)
        names.update(code_lock.get_digest("train", experiment).libraries)
        modules |= {split_import_path(spec.use)[0].partition(".")[0] for spec in experiment.model_code}
    for directory in code_directories:
        user_modules = (".".join(file.relative_to(directory).with_suffix("").parts) for file in directory.rglob("*.py"))
        modules = modules | find_reachable_code(user_modules, directory).libraries
    for module in modules - sys.stdlib_module_names - {"stopwell"}:
        names.update([module] if get_library_versions([module]) else _map_modules_to_distributions().get(module, ()))
    return [f"{name}=={version}" for name, version in get_library_versions(sorted(names)).items()]


_map_modules_to_distributions = cache(packages_distributions)
