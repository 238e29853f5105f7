"""Check that a framework can run on this machine, and say how to install it if not."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec

from stopwell.core.errors import SettingError
from stopwell.core.system_resources import has_gpu
from stopwell.models import BACKENDS

TENSORFLOW_INSTALL_HINT = "Run: pip install 'stopwell[tensorflow]'" + (
    ", under Python 3.14 if TensorFlow has no build for this one. Or choose the framework torch."
    if sys.version_info >= (3, 15)
    else ""
)
CONFLICTING_PACKAGES = (("tensorflow", "tensorflow-cpu"), ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"))
"""Pairs of distributions that install the same files."""
FRAMEWORK_EXTRAS = {"xgboost": "XGBoost", "catboost": "CatBoost", "chronos": "Chronos"}
"""The title of each optional library. Its extra, its module and its framework have the same name."""


def list_preloadable_modules(framework: str) -> list[str]:
    """Return the modules of `framework` that a process shared between experiments may import in advance.

    TensorFlow has none, because importing it fixes settings that differ between experiments.
    """
    if framework == "tensorflow" or framework not in BACKENDS:
        return []
    return [BACKENDS[framework].partition(":")[0]]


def can_use_gpu(framework: str) -> bool:
    """Return whether `framework` would train on a GPU here. It does not initialize CUDA, which forks cannot inherit."""
    if framework not in ("torch", "tensorflow") or not has_gpu():
        return False
    if framework == "torch":
        return import_module("torch").cuda.device_count() > 0
    # Importing TensorFlow would fix settings that differ between experiments.
    return _get_installed_version("tensorflow-cpu") is None


def enable_onednn() -> None:
    """Turn on oneDNN, which TensorFlow leaves off without AVX-512.

    It makes convolutions 1.5 times as fast, and dense layers slower.
    """
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def _get_installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def is_installed(framework: str) -> bool:
    """Return whether the module of `framework` can be found, without importing it."""
    return find_spec(framework) is not None


def _make_missing_extra_error(framework: str) -> SettingError:
    title = FRAMEWORK_EXTRAS[framework]
    hint = f"Run: pip install 'stopwell[{framework}]'"
    if framework == "catboost" and sys.version_info >= (3, 15):
        hint += f", under Python 3.14 if {title} has no build for this one."
    return SettingError(f"this model needs {title}, which is not installed. {hint}")


def check_installed(framework: str) -> None:
    """Raise `SettingError` if `framework` cannot run here. TensorFlow is checked without its slow import."""
    if framework in FRAMEWORK_EXTRAS and not is_installed(framework):
        raise _make_missing_extra_error(framework)
    if framework == "lightgbm" and sys.platform == "darwin":  # where the wheel lacks OpenMP
        with translate_import_errors():
            import_module("lightgbm")
    if framework == "tensorflow":
        _check_tensorflow_requirements()
        _check_package_conflicts()


def _check_tensorflow_requirements() -> None:
    from packaging.requirements import Requirement

    for requirement in map(Requirement, requires("stopwell") or ()):
        if not requirement.marker or not requirement.marker.evaluate({"extra": "tensorflow"}):
            continue
        name = requirement.name
        installed_version = _get_installed_version(name) or _get_installed_version(f"{name}-cpu")
        if installed_version is None or not requirement.specifier.contains(installed_version, prereleases=True):
            status = f"{name} {installed_version} is installed" if installed_version else f"{name} is not installed"
            raise SettingError(f"this needs {name}{requirement.specifier}, and {status}. {TENSORFLOW_INSTALL_HINT}")


def _check_package_conflicts() -> None:
    for pair in CONFLICTING_PACKAGES:
        if all(map(_get_installed_version, pair)):
            raise SettingError(
                f"{' and '.join(pair)} are both installed, and have overwritten each other's files. "
                "Make a new environment, and install stopwell[tensorflow] or stopwell[cuda] into it."
            )


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Turn a missing extra or OpenMP library into a `SettingError` that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name in FRAMEWORK_EXTRAS:
            raise _make_missing_extra_error(error.name) from None
        if error.name not in ("tensorflow", "keras"):
            raise
        raise SettingError(f"this model needs TensorFlow, which is not installed. {TENSORFLOW_INSTALL_HINT}") from None
    except OSError as error:
        if "libomp" in str(error):
            command = "brew install libomp"
        elif "libgomp" in str(error):
            command = "apt-get install libgomp1, or your system's equivalent"
        else:
            raise
        raise SettingError(f"LightGBM needs the OpenMP library, which is not installed. Run: {command}") from None
