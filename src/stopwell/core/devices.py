"""Choose the device that PyTorch runs on."""

import os
import sys
import warnings
from functools import cache

import torch


@cache
def select_device() -> str:
    """Return `cuda` if a kernel runs there. A GPU that is too old for PyTorch's wheel still counts as available."""
    if not torch.cuda.is_available():
        return "cpu"
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Makes matrix products deterministic.
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(2, 2, device="cuda")
            (ones @ ones).sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        print(f"warning: this PyTorch cannot run on the GPU ({cause}), so it uses the CPU.", file=sys.stderr)
        return "cpu"
    return "cuda"
