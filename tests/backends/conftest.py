"""These tests need the runtimes, so `scripts/test` runs them in an environment of their own."""

import subprocess
import sys
from pathlib import Path

import converters
import pytest

CASES = Path(__file__).with_name("cases")
WITHOUT_GRAPHCHECK = """
import runpy, sys
sys.modules["graphcheck"] = None
runpy.run_path(sys.argv[1], run_name="__main__")
"""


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
