"""These tests need the runtimes, so `scripts/test` runs them in an environment of their own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import converters
import pytest

CASES = Path(__file__).with_name("cases")
MODULES = {"openvino": "openvino", "litert": "ai_edge_litert", "executorch": "executorch", "ncnn": "ncnn"}
WITHOUT_GRAPHCHECK = """
import runpy, sys
sys.modules["graphcheck"] = None
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def pytest_ignore_collect(collection_path):
    """A file is named after the runtime that it needs. Under `scripts/test`, a missing one is a failure."""
    for name, module in MODULES.items():
        is_missing = collection_path.name.startswith(f"test_{name}") and not importlib.util.find_spec(module)
        if is_missing and not os.environ.get("GRAPHCHECK_TEST_ALL_PROVIDERS"):
            return True
    return None


@pytest.fixture
def case():
    """A real bug's model and sample. Its module `middle` is at fault."""
    return lambda name: converters.loaded(CASES / f"{name}.py")


@pytest.fixture
def reproduce():
    """Runs a reproducer where graphcheck cannot be imported, and returns the finished process."""

    def reproduce(script):
        command = [sys.executable, "-c", WITHOUT_GRAPHCHECK, str(script)]
        return subprocess.run(command, capture_output=True, text=True)

    return reproduce
