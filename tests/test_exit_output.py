"""What a command writes to standard error as its process exits."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import atexit, sys
from stopwell import StopwellError
from stopwell.core.process import run_as_command

atexit.register(lambda: print("from an exit handler", file=sys.stderr))
with run_as_command():
    import triton
    raise StopwellError("the cause")
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")
def test_exit_prints_the_error_and_no_leak_report():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert process.stderr.splitlines() == ["error: the cause", "from an exit handler"]
