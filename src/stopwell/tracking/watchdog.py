"""Tell a store that is slow from one that has stalled, so that a finished stage does not wait for ever."""

import os
import sys
import time

SERVER_STALL_TIMEOUT_SECONDS = 12
FILE_STALL_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.5
MIN_BUSY_FRACTION = 0.02
"""Of one core. Above it the process is working, as in an import or a file copy, and not waiting."""
MIN_BYTES_PER_SECOND = 100_000
"""The rate at which socket buffers and the server are assumed to pass on what was sent."""


class Watchdog:
    """Progress is an event that was handled, a block that was sent over HTTP, or CPU time."""

    def __init__(self) -> None:
        self._progress_time = time.monotonic()
        self._request_bytes = 0

    def record_progress(self) -> None:
        self._progress_time = time.monotonic()

    def _on_audit_event(self, event: str, arguments: tuple[object, ...]) -> None:
        data = arguments[1] if event == "http.client.send" else None
        if isinstance(data, bytes | bytearray):
            is_new_request = data.startswith((b"GET /", b"POST /", b"PUT /", b"PATCH /", b"DELETE /"))
            self._request_bytes = 0 if is_new_request else self._request_bytes + len(data)
            self.record_progress()

    def wait_for_stall(self, run_count: int) -> None:
        """Return once there has been no progress for the timeout, which is multiplied by `run_count`."""
        uri = os.environ.get("MLFLOW_TRACKING_URI", "sqlite:")
        timeout = FILE_STALL_TIMEOUT_SECONDS
        if not uri.startswith("sqlite:"):
            timeout = SERVER_STALL_TIMEOUT_SECONDS
            sys.addaudithook(self._on_audit_event)
        self.record_progress()
        while time.monotonic() - self._progress_time < run_count * timeout + self._request_bytes / MIN_BYTES_PER_SECOND:
            cpu_seconds = time.process_time()
            time.sleep(POLL_INTERVAL_SECONDS)
            if time.process_time() - cpu_seconds > MIN_BUSY_FRACTION * POLL_INTERVAL_SECONDS:
                self.record_progress()
