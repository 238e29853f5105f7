"""`stopwell.track`: a run for a user's own script. It is written to files, which another process mirrors in MLflow."""

import os
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import FrameType

from filelock import FileLock

from stopwell.core import git, layout
from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject
from stopwell.core.names import NAME, NAME_RULE
from stopwell.core.secrets import find_named_secrets, find_process_secrets, redact_params, redact_text
from stopwell.records import events
from stopwell.records.results import CONFUSION_FILE, CURVES_FILE, METRICS_FILE, PAIRING_FILE, SCRIPT_FILE
from stopwell.records.run import RECORD_FILE
from stopwell.records.scripts import ScriptRecord
from stopwell.records.study_paths import StudyPaths
from stopwell.stopping.listeners import LISTENERS
from stopwell.study.scripts import hash_calling_code
from stopwell.tracking.client import Tracker
from stopwell.tracking.params import convert_params
from stopwell.tracking.script_recorder import ScoringOptions, ScriptRecorder
from stopwell.tracking.script_run import Run

RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK", "NODE_RANK")


def track(
    name: str, params: object = None, seed: int = 0, metric: str | None = None, tolerance: float | None = None
) -> AbstractContextManager[Run]:
    """Return a context manager that yields a `Run`, and writes `results/<name>/` if its block raises no error.

        with stopwell.track("net", params={"rate": 0.01}) as run:
            run.log(step, train_loss=loss)
            run.score("valid", ids=ids, labels=labels, logits=logits)

    Args:
        name: The name of the results and of the MLflow run.
        params: The settings, as a dict, a dataclass, a namespace or any object with attributes, nested to any depth.
            They are written to the results, with credentials redacted.
        seed: It labels the run and seeds nothing. If it is 0, a `seed` in `params` is used. Runs that differ only in
            their seed are pooled.
        metric: The metric of the diff's verdict. By default it is accuracy, RMSE or the loss.
        tolerance: The fraction of the baseline's gain whose loss the diff treats as material, above 0 and at most 1.
            By default it is 0.1, with a floor for noise.
    """
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise StopwellError(f"{name!r} cannot name a run: {NAME_RULE}")
    settings = convert_params(params)
    seed = convert_params({"seed": seed})["seed"] or settings.get("seed") or 0
    if not isinstance(seed, int):
        raise StopwellError(f"seed must be an integer, got {seed!r}.")
    scoring = ScoringOptions(metric, tolerance)
    if not _is_first_process():
        return nullcontext(Run(ScriptRecorder(None, scoring)))
    return _record_run(name, settings | {"seed": seed}, scoring, sys._getframe(1))


def _is_first_process() -> bool:
    """Return whether this is the process of rank 0, or the only one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    names = ["RANK"] if "RANK" in os.environ else RANK_VARIABLES
    return all(os.environ.get(name, "") in ("0", "-1", "") for name in names)


def _find_root(script: Path) -> Path:
    """Return the project of the current directory or else of `script`, since Ray runs it from another directory."""
    root = StudyPaths.from_current_directory().workspace_root
    if not layout.is_project(root) and script.is_file():
        script_root = StudyPaths(script.parent).workspace_root
        if layout.is_project(script_root):
            root = script_root
    return root.resolve()


def _check_results_owner(directory: Path) -> None:
    """Refuse to overwrite results in `directory` that a study or the user's own code wrote."""
    names = [name for name in (METRICS_FILE, PAIRING_FILE, CURVES_FILE, CONFUSION_FILE) if (directory / name).exists()]
    if names and not (directory / SCRIPT_FILE).exists():
        raise StopwellError(f"{directory} holds a {names[0]} that no tracked script wrote. Choose another name.")


@contextmanager
def _record_run(name: str, settings: JsonObject, scoring: ScoringOptions, caller: FrameType) -> Iterator[Run]:
    """Yield the run of the script that has the frame `caller`, and record how its block ends."""
    secrets = [*find_named_secrets(settings), *find_process_secrets()]
    script = Path(caller.f_code.co_filename).resolve()
    root = _find_root(script)
    paths = StudyPaths(root)
    _check_results_owner(paths.get_results_directory(name))
    code_hash, code_files = hash_calling_code(caller, root)
    start_time = datetime.now(UTC)
    record = ScriptRecord(
        kind="script",
        key=uuid.uuid4().hex,
        began=start_time.timestamp(),
        experiment=name,
        settings=redact_params(settings, secrets),
        code_hash=code_hash,
        source=next((path for path in code_files if root / path == script), ""),
    )
    run_directory = paths.script_runs_directory.resolve() / name / f"{start_time:%Y%m%d-%H%M%S-%f}-{record.key[:4]}"
    run_directory.mkdir(parents=True)
    # The path is resolved now, since the script may change the working directory.
    results_lock = FileLock(paths.locks_directory.resolve() / f"{name}.results")
    with suppress(StopwellError, OSError):  # Tracking works without git.
        git.exclude_paths(paths.project_root, layout.GITIGNORE_PATTERNS)
    recorder = ScriptRecorder(run_directory, scoring)
    successful_exit = None
    with Tracker(paths) as tracker:
        record.write(run_directory / RECORD_FILE)
        tracker.send(events.BeginEvent(run=run_directory))
        LISTENERS.append(recorder)
        try:
            try:
                yield Run(recorder)
            except SystemExit as system_exit:
                if system_exit.code:
                    raise
                successful_exit = system_exit  # It is raised again once the results are written.
            with results_lock:
                recorder.finish_run(record, code_files, paths.get_results_directory(name))
        except BaseException as error:
            record.state = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            cause = "".join(traceback.format_exception_only(error)).strip()
            record.cause = redact_text(cause, [*secrets, *find_process_secrets()])
            raise
        finally:
            LISTENERS.remove(recorder)
            recorder.close()
            with suppress(OSError):
                record.write(run_directory / RECORD_FILE)
            tracker.send(events.EndEvent())
    if successful_exit:
        raise successful_exit
