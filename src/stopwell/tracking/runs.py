"""One MLflow run. Only what it lacks is written, so any write can be repeated and the user's edits stay."""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from stopwell.core.directories import list_files
from stopwell.core.files import JsonObject, hash_files
from stopwell.core.nested_keys import flatten_keys
from stopwell.core.secrets import redact_arguments, redact_text
from stopwell.core.text import escape_markdown
from stopwell.records.run import Point
from stopwell.tracking.bulk_metrics import log_metrics
from stopwell.tracking.tags import CAUSE_TAG, DESCRIPTION_TAG, PROCESS_TAG, WRITTEN_TAG

CURVE_PREFIX = "curve/"
"""The table of runs shows a metric's last value, so curves leave the plain names to the kept weights."""
STOP_KEYS = ("stopped_epoch", "best_epoch", "stopped_step", "best_step")
RUNNING = "RUNNING"
FINISHED = "FINISHED"
FAILED = "FAILED"
KILLED = "KILLED"


class CurveValue(NamedTuple):
    name: str
    step: int
    value: float | None
    time: float | None
    """In seconds since 1970; None for now."""


class TrackedRun:
    def __init__(self, client: MlflowClient, run: Run) -> None:
        self.client = client
        self.id = run.info.run_id
        self.experiment_id = run.info.experiment_id
        self.status = run.info.status
        self.start_time = run.info.start_time / 1000
        self.params = dict(run.data.params)
        self.tags = dict(run.data.tags)
        self.metrics = dict(run.data.metrics)
        self.metric_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self.has_inputs = bool(run.inputs and run.inputs.dataset_inputs)
        self.is_changed = False
        self._curves: dict[str, dict[int, Metric]] = {}

    def update(
        self,
        params: Mapping[str, str] | None = None,
        metrics: Mapping[str, float | None] | None = None,
        default_tags: Mapping[str, str | None] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Write what the run lacks. `tags` replace existing values; `default_tags`, which a user may edit, do not."""
        new_params = {key: value for key, value in (params or {}).items() if key not in self.params}
        new_tags = {key: value for key, value in (default_tags or {}).items() if value and key not in self.tags}
        new_tags |= {key: value for key, value in (tags or {}).items() if self.tags.get(key) != value}
        new_metrics = []
        for name, value in (metrics or {}).items():
            key = _sanitize_key(name)
            if value is not None and math.isfinite(value) and self.metrics.get(key) != value:
                # MLflow shows the value with the highest step, so a changed value takes the next one.
                new_metrics.append(Metric(key, value, to_milliseconds(None), self.metric_steps.get(key, -1) + 1))
        if new_params or new_metrics or new_tags:
            self._log_batch(new_metrics, new_params, new_tags)

    def _log_batch(self, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        self.client.log_batch(
            self.id, metrics, [Param(*item) for item in params.items()], [RunTag(*item) for item in tags.items()]
        )
        self.params |= params
        self.tags |= tags
        self.metrics |= {metric.key: metric.value for metric in metrics}
        self.metric_steps |= {metric.key: metric.step for metric in metrics}
        self.is_changed = True

    def clear_metric(self, key: str) -> None:
        """Set the metric `key` to NaN, since MLflow cannot delete one."""
        if math.isfinite(self.metrics.get(key, math.nan)):
            self._log_batch([Metric(key, math.nan, to_milliseconds(None), self.metric_steps[key] + 1)], {}, {})

    def delete_tag(self, key: str) -> None:
        if self.tags.pop(key, None) is not None:
            self.client.delete_tag(self.id, key)

    def set_description(self, markdown: str) -> None:
        """Leave a description that the user has written, perhaps while the run was training."""
        self.tags = dict(self.client.get_run(self.id).data.tags)
        hashes = self._read_written_hashes()
        if DESCRIPTION_TAG not in self.tags or _hash_text(self.tags[DESCRIPTION_TAG]) == hashes.get(""):
            self.update(tags={DESCRIPTION_TAG: markdown, WRITTEN_TAG: json.dumps(hashes | {"": _hash_text(markdown)})})

    def _read_written_hashes(self) -> dict[str, str]:
        return json.loads(self.tags.get(WRITTEN_TAG, "{}"))

    def log_points(self, points: Iterable[Point]) -> None:
        """Log every metric of `points`, each of which has a `step` and perhaps a `time`."""
        self.log_curve_values(
            CurveValue(name, point["step"], value, point.get("time"))
            for point in points
            for name, value in point.items()
            if name not in ("step", "time")
        )

    def log_curve_values(self, values: Iterable[CurveValue], prefix: str = CURVE_PREFIX) -> None:
        """Log those of `values` that the run lacks. Where a step has several, the last one holds."""
        metrics = []
        for item in {(item.name, item.step): item for item in values}.values():
            key = _sanitize_key(prefix + item.name)
            curve = self.get_curve(key)
            value = math.nan if item.value is None else item.value
            timestamp = to_milliseconds(item.time)
            if previous := curve.get(item.step):
                if previous.value == value or not (math.isfinite(previous.value) or math.isfinite(value)):
                    continue
                timestamp = max(timestamp, previous.timestamp + 1)  # On a tie MLflow prefers the larger value.
            curve[item.step] = Metric(key, value, timestamp, item.step)
            metrics.append(curve[item.step])
        if metrics:
            log_metrics(self.client, self.id, metrics)
            self.is_changed = True

    def get_curve(self, key: str) -> dict[int, Metric]:
        """Return the latest value of the metric `key` at each step."""
        if key not in self._curves:
            history = self.client.get_metric_history(self.id, key) if key in self.metrics else []
            self._curves[key] = {metric.step: metric for metric in sorted(history, key=lambda item: item.timestamp)}
        return self._curves[key]

    def log_artifacts(self, paths: list[Path], directory: str | None, group: str = "top") -> None:
        """Upload the files and directories at `paths` if they have changed or are missing.

        They go into the artifact `directory`. At the top level, `group` names the set whose content is compared.
        """
        files = (file for path in paths for file in (list_files(path) if path.is_dir() else [path]))
        content_hash = hash_files(files)[:8]
        group = directory or _hash_text(group)[:6]
        hashes = self._read_written_hashes()
        if hashes.get(group) == content_hash:
            stored_names = {Path(item.path).name for item in self.client.list_artifacts(self.id, directory)}
            paths = [path for path in paths if path.name not in stored_names]
        for path in paths:
            if path.is_dir():
                self.client.log_artifacts(self.id, str(path), f"{directory}/{path.name}" if directory else path.name)
            else:
                self.client.log_artifact(self.id, str(path), directory)
            self.is_changed = True
        self.update(tags={WRITTEN_TAG: json.dumps(hashes | {group: content_hash})})

    def set_status(self, status: str, end_time: float | None = None) -> None:
        """A run that has this `status` already keeps its end time."""
        if status != RUNNING:
            self.delete_tag(PROCESS_TAG)
        if status == self.status:
            return
        if status == RUNNING:
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status, to_milliseconds(max(end_time or time.time(), self.start_time)))
        self.status = status
        self.is_changed = True

    def abort(self, status: str, cause: str, resume_command: str | None = None, end_time: float | None = None) -> None:
        """End the run as FAILED or KILLED, with its `cause` and the command that resumes it, if there is one."""
        cause = redact_text(cause)[:1000]
        hint = f"\n\n`{resume_command}` resumes from its last checkpoint." if resume_command else ""
        self.set_description(f"Did not finish: {escape_markdown(cause)}{hint}")
        self.update(tags={CAUSE_TAG: cause})
        self.set_status(status, end_time)


def format_params(settings: JsonObject) -> dict[str, str]:
    """Return `settings` as MLflow params, by dotted key."""
    # The keys under these are the user's text, which MLflow may refuse as a name.
    opaque_keys = ("args", "types", "label_map", "space", "class_weights")
    params = flatten_keys(redact_arguments(settings), lambda key, _: key in opaque_keys)
    return {
        _sanitize_key(key): (value if isinstance(value, str) else json.dumps(value))[:5000]
        for key, value in params.items()
    }


def format_explanation(text: str) -> str:
    """Return `text`, which may quote the user's code, as one line of Markdown without credentials."""
    return escape_markdown(redact_text(text))


def to_milliseconds(seconds: float | None) -> int:
    """Return the time `seconds` since 1970, or now if it is None, as an MLflow timestamp."""
    return int(1000 * (seconds or time.time()))


@lru_cache(maxsize=1024)
def _sanitize_key(key: str) -> str:
    """Replace what MLflow refuses in a key, which it treats as a path."""
    return re.sub(r"[^\w./ -]|\.(?=\.|/|$)|(?<![^/])[./]|/$", "_", key)[:240]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
