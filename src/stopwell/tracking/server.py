"""Check that a tracking server is reachable, which MLflow's client is slow to find out, and report its errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from stopwell.core.errors import StopwellError
from stopwell.core.secrets import redact_text
from stopwell.tracking import silence_mlflow

CONNECT_TIMEOUT_SECONDS = 3


def get_server_uri() -> str | None:
    """Return `MLFLOW_TRACKING_URI` if it names an HTTP server."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    return uri if uri.startswith(("http://", "https://")) else None


def check_reachable() -> None:
    """Raise unless the server responds. Any response counts: MLflow's client handles logins and certificates."""
    if uri := get_server_uri():
        import requests

        try:
            requests.get(f"{uri.rstrip('/')}/health", timeout=CONNECT_TIMEOUT_SECONDS)
        except requests.exceptions.SSLError:
            return
        except requests.RequestException:
            raise ConnectionError(f"no answer from {uri}") from None


@contextmanager
def translate_mlflow_errors() -> Iterator[None]:
    """Check that the store answers, and raise any error of MLflow's as a `StopwellError` without credentials."""
    silence_mlflow()
    try:
        check_reachable()
        yield
    except StopwellError:
        raise
    except Exception as error:
        raise StopwellError(f"MLflow could not be brought up to date: {redact_text(str(error))[:500]}") from None
