"""Runs Python in a process that has the stand-in device of `standin_device/`."""

import os
import subprocess
import sys
from pathlib import Path

PLUGIN = Path(__file__).parent / "standin_device"
ON_THE_DEVICE = ("--runtime", "torch", "--device", "standin")


def python(*arguments, faults=""):
    search_path = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "STANDIN_FAULTS": faults}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def graphcheck(*arguments, faults=""):
    return python("-m", "graphcheck", *arguments, *ON_THE_DEVICE, faults=faults)
