"""The code and the libraries that each stage depends on, so that a harmless edit reruns nothing."""

import os
from functools import cache
from pathlib import Path

from stopwell.core.code_hash import PACKAGE_DIRECTORY, Code, find_reachable_code
from stopwell.features.encoders import NETWORKS
from stopwell.models import BACKENDS, get_family_path
from stopwell.training.settings import Experiment

UNHASHED_PATHS = (
    "__init__.py",
    "core/errors.py",
    "core/process.py",
    "core/system_resources.py",
    "core/yaml_locations.py",
    "models/__init__.py",
    "models/frameworks.py",
    "records/events.py",
    "study",
    "tracking",
    "training/progress.py",
    "training/workers",
)
"""These decide what is shown, or where and whether a stage runs, but never what it writes."""
DISTRIBUTIONS = {
    "PIL": "pillow",
    "catboost": "catboost",
    "charset_normalizer": "charset-normalizer",
    "chronos": "chronos-forecasting",
    "keras": "keras",
    "lightgbm": "lightgbm",
    "numpy": "numpy",
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    "python_calamine": "python-calamine",
    "regex": "regex",
    "scipy": "scipy",
    "sentence_transformers": "sentence-transformers",
    "sklearn": "scikit-learn",
    "skops": "skops",
    "tensorflow": "tensorflow",
    "timm": "timm",
    "torch": "torch",
    "transformers": "transformers",
    "xgboost": "xgboost",
}
"""The libraries whose version can change a result, by import name."""
CPU_DISTRIBUTIONS = {"xgboost": "xgboost-cpu"}
"""The second distribution that may provide such a library."""


@cache
def find_module_code(modules: tuple[str, ...], package_directory: Path = PACKAGE_DIRECTORY) -> Code:
    """Return the hashed files of the package that `modules` reach."""
    unhashed_prefixes = tuple(f"{package_directory / name}{os.sep}" for name in UNHASHED_PATHS)

    def is_hashed(file: Path) -> bool:
        path = f"{file}{os.sep}"
        # The parent directory of an installed package holds all other libraries too.
        return path.startswith(f"{package_directory}{os.sep}") and not path.startswith(unhashed_prefixes)

    code = find_reachable_code(modules, package_directory.parent, is_hashed)
    templates = [template for file in code.files for template in sorted(file.parent.glob(f"{file.stem}.*.jinja"))]
    return Code(code.files + templates, code.libraries)


def list_stage_modules(stage: str, *experiments: Experiment) -> tuple[str, ...]:
    """Return the modules from which `stage` runs. Of the families and backends, it has only those of `experiments`."""
    import_paths = [f"stopwell.stages.{stage}"]
    for experiment in experiments:
        import_paths.append(get_family_path(experiment.model, experiment.framework))
        if experiment.framework in BACKENDS:
            import_paths.append(BACKENDS[experiment.framework])
        if experiment.encoder:
            import_paths += NETWORKS.values()
    return tuple(dict.fromkeys(path.partition(":")[0] for path in import_paths))


def list_libraries(code: Code) -> list[str]:
    """Return the distributions that `code` imports and whose version can change a result."""
    tables = (DISTRIBUTIONS, CPU_DISTRIBUTIONS)
    return sorted(table[name] for table in tables for name in code.libraries & table.keys())
