"""The events that a stage sends to the MLflow writer process. A child is a member or a sweep's trial."""

import json
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from stopwell.records.run import Member, Point, Record


class Event(BaseModel):
    time: float = Field(default_factory=time.time)
    """The Unix time of the event. The writer may handle it much later."""

    def serialize(self) -> str:
        return f'["{type(self).__name__}", {self.model_dump_json()}]'

    @staticmethod
    def parse(line: str) -> Event:
        name, fields = json.loads(line)
        event_types = {event_type.__name__: event_type for event_type in Event.__subclasses__()}
        return event_types[name].model_validate(fields)


class LifecycleEvent(Event):
    """A change in a stage's lifecycle. It controls the writer, and is not written to the store."""

    moment: Literal["stage begins", "tracking begins", "outputs are written", "stage ends", "close"]
    runs: int = 1


class BeginEvent(Event):
    """The start of a training run, or of the sweep or the script run in the directory `run`."""

    run: Record | Path


class ChildStartEvent(Event):
    index: int


class CurvePointEvent(Event):
    index: int
    point: Point


class ChildFinishEvent(Event):
    index: int
    cost: dict[str, float] = {}
    device: str | None = None
    member: Member | None = None


class EndEvent(Event):
    pass


class AbortEvent(Event):
    status: Literal["FAILED", "KILLED"] = "KILLED"
    cause: str = "its process was killed."
    is_resumable: bool = True


class SyncEvent(Event):
    """Bring an experiment's run up to date with its files."""

    experiment: str
    parts: list[str]


class ReconcileEvent(Event):
    """Mark the runs whose processes have died, and which runs are current."""
