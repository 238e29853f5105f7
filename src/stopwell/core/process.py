"""Set up the process of a short-lived command: signals, garbage collection and exit codes."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stopwell.core.errors import StopwellError
from stopwell.core.system_resources import apply_cpu_quota

PR_SET_PDEATHSIG = 1

_state = {"fresh": False}


def mark_fresh() -> None:
    _state["fresh"] = True


def mark_used() -> None:
    _state["fresh"] = False


def can_fork() -> bool:
    """Return whether this process has run no framework, so that workers can be forked and skip their imports."""
    return _state["fresh"]


def raise_gc_threshold() -> None:
    """Collect garbage less often.

    Frameworks create millions of objects on import. Searching them for cycles takes a quarter of a
    short stage's time and finds nothing.
    """
    gc.set_threshold(200_000)


def get_subprocess_environment() -> dict[str, str]:
    """Return the environment for another Python that must import this copy of Stopwell."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def exit_with_parent(parent_pid: int) -> None:
    """Have Linux kill this process when `parent_pid` dies. An orphan would go on training unseen."""
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)


def _exit_on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal would interrupt the clean-up.
    sys.exit(128 + signal.SIGTERM)


@contextmanager
def run_as_command() -> Iterator[None]:
    """Exit with a message and no traceback on an error that the user can fix."""
    raise_gc_threshold()
    apply_cpu_quota()
    signal.signal(signal.SIGTERM, _exit_on_sigterm)
    try:
        yield
    except StopwellError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EACCES, errno.EROFS):
            raise
        sys.exit(f"error: {error}. Nothing is left half written, so fix that and run this again.")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()
        if "triton" in sys.modules:
            atexit.register(_suppress_native_stderr)


def _suppress_native_stderr() -> None:
    """Redirect file descriptor 2 to the null device, and keep `sys.stderr` working.

    Triton's bindings report every object that `gc.freeze` kept alive as a leak, after the interpreter has finalized.
    """
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard what compiled code writes to standard error."""
    saved_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
