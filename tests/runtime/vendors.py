"""The vendors' providers that scripts/test installs. Under that script, a missing one is a failure."""

import importlib.util
import os
from pathlib import Path

import pytest

_REQUIRED = "GRAPHCHECK_TEST_ALL_PROVIDERS" in os.environ

needs_qnn = pytest.mark.skipif(
    not _REQUIRED and not importlib.util.find_spec("onnxruntime_qnn"),
    reason="onnxruntime-qnn is not installed",
)


def environment(name):
    python = Path(__file__).parents[2] / f".venv-{name}/bin/python"
    if not _REQUIRED and not python.exists():
        pytest.skip(f"scripts/test makes .venv-{name}")
    return python
