"""The benchmarks are too slow to run in the test suite, but their imports must resolve."""

import importlib

import pytest

from helpers import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("benchmarks/**/[!_]*.py")), ids=lambda file: file.stem)
def test_benchmark_imports_and_has_docstring(file):
    module_name = ".".join(file.relative_to(REPOSITORY).with_suffix("").parts)
    assert importlib.import_module(module_name).__doc__
