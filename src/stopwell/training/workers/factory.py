"""Choose and start the workers for a set of jobs."""

from importlib.util import find_spec

from stopwell.core.errors import StopwellError
from stopwell.records.study_paths import StudyPaths
from stopwell.training.data import TrainingData
from stopwell.training.workers.base import Workers
from stopwell.training.workers.local import ProcessWorkers
from stopwell.training.workers.resources import Resources


def start_workers(
    data: TrainingData,
    job_count: int,
    resources: Resources,
    libraries: dict[str, str],
    paths: StudyPaths,
    isolate: bool = False,
    uses_gpu: bool = False,
) -> Workers:
    """Return workers for `job_count` jobs. Ray nodes must have the versions in `libraries`.

    A single worker is this process, unless `isolate` is set so that this process survives the crash of a job.
    With `uses_gpu`, there is one local worker by default.
    """
    if resources.ray:
        if not find_spec("ray"):
            raise StopwellError("Ray is not installed. Run: pip install 'stopwell[ray]'")
        from stopwell.training.workers.cluster import RayWorkers

        return RayWorkers(data, job_count, resources, paths.custom_directory, libraries)
    can_run_in_process = not isolate and not resources.threads
    if can_run_in_process and job_count == 1:
        return Workers(data)
    worker_count, thread_count = resources.allocate_locally(job_count, data.cached_bytes, uses_gpu)
    if can_run_in_process and worker_count == 1:
        return Workers(data)
    return ProcessWorkers(data, worker_count, thread_count, paths.custom_directory)
