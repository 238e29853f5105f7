"""A real Ray cluster on loopback. Ray would replace 127.0.0.1 with the external address, so nodes use 127.0.0.2 up."""

import os
import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from helpers import WAIT_TIMEOUT_SECONDS, find_free_port, wait_until

COMMON_OPTIONS = (
    "--object-store-memory=200000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
)


def kill_node(node):
    with suppress(psutil.Error):
        for process in [*psutil.Process(node.pid).children(recursive=True), node]:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
    node.wait(WAIT_TIMEOUT_SECONDS)


@contextmanager
def start_cluster(*node_options):
    """Start a node for each string of `ray start` options, the head first. Yield a driver's variables and the nodes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, ExitStack() as stack:
        # Without this file, a head queries the cloud providers' metadata services.
        Path(directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        port = find_free_port()
        variables = {
            "HOME": directory,
            "RAY_TMPDIR": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_health_check_period_ms": "1000",
            "STOPWELL_RAY": f"127.0.0.2:{port}",
        }
        nodes = []
        for index, options in enumerate(node_options):
            role = f"--address=127.0.0.2:{port}" if index else f"--head --port={port} --include-dashboard=false"
            command = f"ray start --block --node-ip-address=127.0.0.{2 + index} {COMMON_OPTIONS} {role} {options}"
            log_path = Path(directory, f"node-{index}.log")
            log = stack.enter_context(log_path.open("w"))
            node = subprocess.Popen(command.split(), cwd=directory, env=os.environ | variables, stdout=log, stderr=log)
            nodes.append(node)
            stack.callback(kill_node, node)
            wait_until(partial(_has_started, node, log_path))
        yield variables, nodes


def _has_started(node, log_path):
    assert node.poll() is None, log_path.read_text()
    return "Ray runtime started" in log_path.read_text()
