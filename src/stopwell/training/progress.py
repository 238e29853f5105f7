"""The progress line, which is redrawn on a terminal and printed every few seconds in a log."""

import shutil
import sys
import threading
import time

from stopwell.stopping.stopper import StepDrivenStopper

LOG_INTERVAL_SECONDS = 5
FIELD_SEPARATOR = "  "
CLEAR_TO_LINE_END = "\x1b[K"


def format_status(stopper: StepDrivenStopper, total_epochs: float | None = None) -> str:
    """Return the position and scores of a run. `total_epochs` is for a run of a fixed length, which has no scores."""
    # Any other unit is a single step, so it has no fractions.
    number_format = ".1f" if stopper.epoch_unit == "epoch" else ".0f"
    position = f"{stopper.epoch_unit} {stopper.epoch:{number_format}}"
    if total_epochs:
        return f"{position} of {total_epochs:{number_format}}"
    state = stopper.monitor.state
    fields = [position]
    if state.last:
        fields.append(f"{stopper.monitor.metric} {state.last['value']:.4f}")
    if state.best:
        fields.append(f"best {state.best['value']:.4f}")
    if stopper.status:
        fields.append(stopper.status)
    return FIELD_SEPARATOR.join(fields)


class Progress:
    """A thread-safe display of any number of concurrent runs, each under its label."""

    def __init__(self, quiet_seconds: float = 1) -> None:
        """In a log, a run prints no status during its first `quiet_seconds`."""
        self.is_terminal = sys.stdout.isatty()
        self._quiet_seconds = quiet_seconds
        self._lock = threading.Lock()
        self._lines: dict[str, str] = {}
        self._next_log_times: dict[str, float] = {}

    def show_status(self, label: str, status: str) -> None:
        with self._lock:
            self._lines[label] = f"{label}{FIELD_SEPARATOR}{status}"
            now = time.monotonic()
            if self.is_terminal:
                self._redraw_line()
            elif now >= self._next_log_times.setdefault(label, now + self._quiet_seconds):
                print(self._lines[label], flush=True)
                self._next_log_times[label] = now + max(LOG_INTERVAL_SECONDS, self._quiet_seconds)

    def _redraw_line(self) -> None:
        lines = list(self._lines.values())
        if len(lines) > 1:  # concurrent runs share the line, and show only their labels and positions
            lines = [" ".join(line.split(FIELD_SEPARATOR)[:2]) for line in lines]
        text = " | ".join(lines)[: shutil.get_terminal_size().columns - 1]
        print(f"\r{text}{CLEAR_TO_LINE_END}", end="", flush=True)

    def show_result(self, label: str, sentence: str) -> None:
        """Replace the status of the run `label` with its final `sentence`."""
        with self._lock:
            self._lines.pop(label, None)
            prefix = f"\r{CLEAR_TO_LINE_END}" if self.is_terminal else ""
            print(f"{prefix}{label}: {sentence}", flush=True)
