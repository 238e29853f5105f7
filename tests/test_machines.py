"""What differs on other machines: containers, GPUs and platforms."""

import os
import tomllib

import pytest
import torch

from helpers import REPOSITORY, LoopHarness
from stopwell import StopwellError
from stopwell.core import system_resources
from stopwell.core.devices import select_device
from stopwell.models import frameworks
from stopwell.training.workers.resources import Resources

GIB = 1 << 30
CONTAINERS = {
    "version 2": (
        "0::/pod/box",
        {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000", "pod/memory.max": GIB},
    ),
    "version 1": (
        "4:cpu,cpuacct:/box\n5:memory:/box",
        {"cpu,cpuacct/cpu.cfs_quota_us": 15, "cpu,cpuacct/cpu.cfs_period_us": 10, "memory/memory.limit_in_bytes": GIB},
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_workers_and_threads_respect_cgroup_limits(name, tmp_path, monkeypatch):
    membership, files = CONTAINERS[name]
    for path, content in {"membership": membership, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    monkeypatch.setattr(system_resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(system_resources, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    assert Resources().allocate_locally(job_count=5, data_bytes=0) == (1, 2)
    system_resources.apply_cpu_quota()
    assert os.environ["OMP_NUM_THREADS"] == os.environ["TF_NUM_INTRAOP_THREADS"] == "2"


@pytest.mark.parametrize(
    ("framework", "visible_devices", "torch_device_count", "expected"),
    [
        ("torch", None, 1, True),
        ("torch", "1,0", 1, True),
        ("torch", "GPU-8a1f", 1, True),
        ("torch", None, 0, False),
        ("torch", "", 1, False),
        ("tensorflow", "-1", 1, False),
        ("lightgbm", None, 1, False),
        ("sklearn", None, 1, False),
    ],
)
def test_only_a_framework_that_can_use_the_gpu_gets_one_worker(
    framework, visible_devices, torch_device_count, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(system_resources, "GPU_DRIVER_FILES", [tmp_path])
    monkeypatch.setattr(system_resources, "count_cores", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: torch_device_count)
    monkeypatch.setattr(os, "environ", {} if visible_devices is None else {"CUDA_VISIBLE_DEVICES": visible_devices})
    allocation = Resources().allocate_locally(job_count=4, data_bytes=0, uses_gpu=frameworks.can_use_gpu(framework))
    assert allocation == ((1, 4) if expected else (4, 1))


@pytest.mark.parametrize(
    ("statistics", "environment", "expected"),
    [("1000 50 9", {}, None), ("1000 600 9", {}, "passive"), ("1000 600 9", {"OMP_WAIT_POLICY": "active"}, "active")],
)
def test_openmp_threads_sleep_only_on_a_busy_machine(statistics, environment, expected, tmp_path, monkeypatch):
    (tmp_path / "schedstat").write_text(statistics)
    monkeypatch.setattr(system_resources, "SCHEDULER_STATISTICS", tmp_path / "schedstat")
    monkeypatch.setattr(os, "environ", dict(environment))
    system_resources.apply_wait_policy.__wrapped__()
    assert os.environ.get("OMP_WAIT_POLICY") == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_unusable_gpu_falls_back_to_cpu(monkeypatch, capsys):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch, "ones", raise_kernel_error)
        select_device.cache_clear()
        assert LoopHarness("torch").backend.device == "cpu"
    assert "no kernel image is available), so it uses the CPU" in capsys.readouterr().err


def test_missing_openmp_error_names_the_install_command(monkeypatch):
    def raise_load_error(name):
        raise OSError("dlopen(lib_lightgbm.dylib): Library not loaded: @rpath/libomp.dylib")

    monkeypatch.setattr(frameworks, "import_module", raise_load_error)
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(StopwellError, match="brew install libomp"):
        frameworks.check_installed("lightgbm")


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ({"numpy": "2.6.0"}, "needs numpy<2.6, and numpy 2.6.0 is installed"),
        ({"tensorflow-cpu": "2.22.1"}, "overwritten each other's files"),
        ({"nvidia-cudnn-cu12": "9", "nvidia-cudnn-cu13": "9"}, "overwritten each other's files"),
    ],
)
def test_conflicting_tensorflow_installation_is_rejected(monkeypatch, installed, message):
    get_version = frameworks._get_installed_version
    monkeypatch.setattr(frameworks, "_get_installed_version", lambda name: installed.get(name) or get_version(name))
    with pytest.raises(StopwellError, match=message):
        frameworks.check_installed("tensorflow")


def test_dependencies_include_no_conflicting_package():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    requirements = str([project["dependencies"], project["optional-dependencies"]])
    conflicting_names = ("tensorflow-cpu", "and-cuda", "cudnn", "nccl", "nvshmem")
    assert [name for name in conflicting_names if name in requirements] == []
