"""What a train stage under `time_limit` leaves in the scratch directory for the schedule of later ones."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from stopwell.core.files import format_json, read_json, write_text
from stopwell.records.run import Record
from stopwell.records.study_paths import StudyPaths
from stopwell.study.locks import compute_md5, read_locked_stages


class TrainingHistory(BaseModel):
    """The latest training of one experiment on this machine."""

    prediction_seconds: float = 0.0
    """The time that its evaluation takes to predict the test rows."""
    inputs_hash: str = ""
    complete_key: str | None = None
    """The key of its run, if its checkpoints hold every member."""


def _get_history_file(name: str, paths: StudyPaths) -> Path:
    return paths.scratch_directory / "timings" / paths.path_in_project / f"{name}.json"


def _hash_inputs(name: str, paths: StudyPaths) -> str:
    """Return a hash of all that the train stage of `name` depends on, except `time_limit`."""
    plan = read_json(paths.get_plan_file("train", name))
    plan.pop("time_limit", None)
    split_stage = read_locked_stages(paths.directory).get(f"split@{plan['settings']['dataset']}", {})
    inputs = {"plan": plan, "code": read_json(paths.get_code_plan_file("train", name)), "data": split_stage.get("outs")}
    return compute_md5(format_json(inputs).encode())


def save_history(record: Record, prediction_seconds: float, is_complete: bool, paths: StudyPaths) -> None:
    history = TrainingHistory(
        prediction_seconds=prediction_seconds,
        inputs_hash=_hash_inputs(record.experiment, paths),
        complete_key=record.key if is_complete else None,
    )
    write_text(_get_history_file(record.experiment, paths), history.model_dump_json())


def read_history(name: str, paths: StudyPaths) -> TrainingHistory:
    """Return the history of the experiment `name`, which is empty if it is missing or was made from other inputs."""
    with suppress(OSError, ValueError):
        history = TrainingHistory.model_validate_json(_get_history_file(name, paths).read_bytes())
        if history.inputs_hash == _hash_inputs(name, paths):
            return history
    return TrainingHistory()


def is_restorable(name: str, paths: StudyPaths) -> bool:
    """Return whether the train stage of `name` only has to restore its members from their checkpoints."""
    key = read_history(name, paths).complete_key
    return key is not None and any(paths.checkpoints_directory.glob(f"*-{key}"))
