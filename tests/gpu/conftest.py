"""Tests that need a CUDA GPU. Each starts CUDA in a process of its own, since a later fork could not use it."""

import subprocess
import sys

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def gpus():
    """How many there are. Asking in this process would start the driver."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"]
    count = int(subprocess.check_output(command, timeout=120)) if torch.version.cuda else 0
    if not count:
        pytest.skip("It needs a CUDA GPU.")
    return count
