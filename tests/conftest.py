import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import is_hypothesis_test, settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tests run side by side, and threads that wait for a busy core slow them all.
for variable in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
for variable in (
    "MLFLOW_TRACKING_URI",
    "DVC_ROOT",
    "SHELL",
    *(name for name in os.environ if name.startswith("STOPWELL_")),
):
    os.environ.pop(variable, None)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["DVC_NO_ANALYTICS"] = "1"
for role in ("AUTHOR", "COMMITTER"):
    os.environ |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored

gc.set_threshold(200_000)  # a collection scans the objects of every loaded framework

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(params=["torch", "tensorflow"])
def framework(request):
    return request.param


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """An empty git repository as the current directory, with MLflow off."""
    from helpers import Project

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOPWELL_TRACKING", "off")
    project = Project(tmp_path)
    project.run("git", "init", "-q", "-b", "main")
    project.commit()
    return project


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with sync_playwright() as driver:
        offline_flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline_flags)


@pytest.fixture
def study_directory(tmp_path, monkeypatch):
    """An empty study as the current directory. Its modules are removed from `sys.modules` afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("raw", "custom"):
        (tmp_path / name).mkdir()
    yield tmp_path
    for file in (tmp_path / "custom").glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture(scope="session")
def encoders():
    """The directories of a tiny text encoder and a tiny image encoder, by name."""
    from helpers import IMAGE_ENCODER, TEXT_ENCODER
    from stopwell import StopwellError
    from stopwell.features.encoders.hub import fetch_encoder, resolve_revision
    from stopwell.features.encoders.settings import Encoder

    try:
        revisions = {name: resolve_revision(Encoder(name=name))[0] for name in (IMAGE_ENCODER, TEXT_ENCODER)}
        return {name: fetch_encoder(Encoder(name=name, revision=revision)) for name, revision in revisions.items()}
    except StopwellError as error:
        if "the hub cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def restore_subnormal_floats(request):
    """Undo the flushing of subnormals that a PyTorch backend leaves on, under which Hypothesis refuses floats."""
    if is_hypothesis_test(request.function) and "torch" in sys.modules:
        sys.modules["torch"].set_flush_denormal(False)
