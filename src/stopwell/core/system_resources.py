"""The cores and memory that this process may use, which in a container are not the host's."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
SCHEDULER_STATISTICS = Path("/proc/self/schedstat")
MAX_IDLE_WAIT_RATIO = 0.3
"""A process that waits for a core longer than this fraction of its CPU time competes with other programs."""
GPU_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
"""On Linux, and under WSL2."""
ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")


def _read_cgroup_limits(controller: str, *file_names: str) -> list[list[int]]:
    """Return the numbers in `file_names`, for this process's control group and each ancestor that sets them."""
    if not MEMBERSHIP.exists():
        return []
    limits = []
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for group_path in (Path(group), *Path(group).parents):
            directory = CGROUPS / controllers / group_path.relative_to("/")
            with suppress(OSError, ValueError):  # The file is missing, or holds the word `max`.
                limits.append([int(word) for name in file_names for word in (directory / name).read_text().split()])
    return [numbers for numbers in limits if min(numbers) > 0]


def get_cpu_quota() -> float:
    quotas = [
        *_read_cgroup_limits("cpu", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min((math.ceil(quota / period) for quota, period in quotas), default=math.inf)


def count_cores() -> int:
    import psutil

    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(limit))
    return int(min(psutil.cpu_count(logical=False) or math.inf, os.process_cpu_count() or 1, get_cpu_quota()))


def measure_idle_cores(seconds: float) -> float:
    """Return how many of the cores that this process may use no program used during the next `seconds`."""
    import psutil

    return count_cores() - sum(psutil.cpu_percent(seconds, percpu=True)) / 100


def get_memory_limit() -> int:
    import psutil

    limits = [*_read_cgroup_limits("memory", "memory.max"), *_read_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def has_gpu() -> bool:
    """Return whether an NVIDIA driver is present and no variable hides its GPUs, without importing a framework."""
    first_device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    is_visible = first_device.isdigit() or first_device.startswith(("GPU-", "MIG-"))
    return is_visible and any(file.exists() for file in GPU_DRIVER_FILES)


def get_thread_variables(threads: int) -> dict[str, str]:
    """Return the environment variables that limit libraries to `threads`. They are read on import."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
    return dict.fromkeys(names, str(threads)) | {"TF_NUM_INTEROP_THREADS": str(min(threads, 2))}


def apply_cpu_quota() -> None:
    """Limit threads to the container's CPU quota. Call this before importing libraries, which count host cores."""
    if get_cpu_quota() < (os.process_cpu_count() or 1):
        os.environ.update(get_thread_variables(count_cores()) | dict(os.environ))


@cache
def apply_wait_policy() -> None:
    """Make OpenMP's idle threads sleep if this process has had to wait for a core. Call it before a framework's import.

    They spin by default, which is faster on an idle machine. On a busy one they spin away the time slices of the
    threads that they wait for. Only the first call decides, since later waits are caused by Stopwell's own workers.
    """
    with suppress(OSError):
        cpu_nanoseconds, wait_nanoseconds, *_ = map(int, SCHEDULER_STATISTICS.read_text().split())
        if wait_nanoseconds > MAX_IDLE_WAIT_RATIO * cpu_nanoseconds:
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def limit_threads(threads: int) -> None:
    """Limit the libraries that are loaded, and those that will be, to `threads`."""
    from threadpoolctl import threadpool_limits

    os.environ.update(get_thread_variables(threads))
    threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


@cache
def has_bf16_cpu() -> bool:
    """Return whether oneDNN, which runs both frameworks' kernels, may use this CPU's bf16 instructions."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if max_isa.upper() in ISAS_WITHOUT_BF16:
        return False
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())
