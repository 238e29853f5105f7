"""The number of workers and the resources of each. They depend on the machine, so they are not in params.yaml."""

import math
import os
from collections.abc import Mapping
from typing import Self

from pydantic import ValidationError

from stopwell.core import system_resources
from stopwell.core.errors import StopwellError
from stopwell.core.settings import Count, NonNegative, Settings, format_validation_error

FRAMEWORK_BYTES = 1 << 30
DATA_COPIES_PER_WORKER = 4
"""A worker holds the raw rows, a fold's subset of them, and their features."""


class Resources(Settings):
    workers: Count | None = None
    threads: Count | None = None
    """Threads per worker."""
    gpus: NonNegative = 0
    """GPUs per worker, which may be a fraction."""
    ray: str | None = None
    """The address of a Ray cluster."""

    @classmethod
    def from_options(cls, options: Mapping[str, object] | None = None) -> Self:
        """Return the resources in a command's `options`, with defaults from variables such as `STOPWELL_WORKERS`."""
        options = dict(options or {})
        variables = {key: os.environ.get(f"STOPWELL_{key.upper()}") for key in cls.model_fields}
        defaults = {key: value for key, value in variables.items() if value}
        try:
            resources = cls.model_validate(defaults | options, strict=False)
        except ValidationError as error:
            (key,), message = format_validation_error(error.errors()[0])
            name = f"--{key}" if key in options else f"STOPWELL_{str(key).upper()}"
            raise StopwellError(f"{name}: {message}") from None
        if resources.gpus and not resources.ray:
            raise StopwellError("only Ray allocates GPUs. Start a cluster, and set STOPWELL_RAY to its address.")
        return resources

    def allocate_on_nodes(self, job_count: int, nodes: list[dict[str, float]]) -> tuple[int, int]:
        """Return the number of workers and the threads of each. `nodes` give their capacities as "CPU" and "GPU"."""
        min_threads = self.threads or 1
        worker_count = min(job_count, self.workers or self._count_slots(nodes, min_threads))
        if not worker_count:
            raise StopwellError(
                f"no node has {min_threads} CPUs and {self.gpus:g} GPUs for a worker. "
                "If the cluster autoscales, set STOPWELL_WORKERS."
            )
        if self.threads:
            return worker_count, self.threads
        max_threads = int(max(node.get("CPU", 0) for node in nodes))
        for thread_count in range(max_threads, 1, -1):
            if self._count_slots(nodes, thread_count) >= worker_count:
                return worker_count, thread_count
        return worker_count, 1

    def _count_slots(self, nodes: list[dict[str, float]], thread_count: int) -> int:
        """Return how many workers with `thread_count` threads each fit on `nodes`."""
        slot_count = 0
        for node in nodes:
            gpu_slots = node.get("GPU", 0) / self.gpus if self.gpus else math.inf
            slot_count += int(min(node.get("CPU", 0) / thread_count, gpu_slots))
        return slot_count

    def allocate_locally(self, job_count: int, data_bytes: int, uses_gpu: bool = False) -> tuple[int, int]:
        """Return as many workers as cores and memory allow, or one if they would share a GPU, and their threads."""
        core_count = max(system_resources.count_cores(), self.threads or 1)
        if not self.workers:
            worker_bytes = FRAMEWORK_BYTES + DATA_COPIES_PER_WORKER * data_bytes
            memory_slots = max(1, system_resources.get_memory_limit() // worker_bytes)
            job_count = min(job_count, 1 if uses_gpu else memory_slots)
        return self.allocate_on_nodes(job_count, [{"CPU": core_count}])
