"""The vendors' providers that scripts/test installs. Under that script, a missing one is a failure."""

import importlib.util
import os
import shlex
import sys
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


def standin(folder):
    """Return an interpreter whose onnxruntime is the stand-in of `standin.py`."""
    if sys.platform == "win32":
        pytest.skip("the stand-in starts through a shell script")
    command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("standin.py"))])
    (python := folder / "python").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    return python
