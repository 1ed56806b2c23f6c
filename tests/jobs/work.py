"""What the jobs of these tests do."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

calls = []


def warm_up():
    calls.append("warm")


def act(payload):
    action, argument = payload
    calls.append(action)
    if action == "raise":
        raise ValueError(argument)
    if action == "exit":
        sys.exit(argument)
    if action == "signal":
        print("last words", flush=True)
        os.kill(os.getpid(), getattr(signal, argument))
    if action == "kill-server":
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    if action in ("hang", "abandon"):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        announce(argument, f"{os.getpid()} {child.pid} {tempfile.mkdtemp()}")
        if action == "abandon":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    if action == "stall-once" and not Path(argument).exists():
        announce(argument, f"{os.getpid()} {os.environ.get('WORKER')}")
        time.sleep(600)
    return {"calls": calls, "env": os.environ.get(str(argument))}.get(action, argument)


def announce(path, text):
    Path(f"{path}.partial").write_text(text)
    Path(f"{path}.partial").rename(path)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return path.read_text().split()


def parallel_sum(_=None):
    import torch

    return [torch.get_num_threads(), torch.ones(1 << 22).exp().log().sum().round().item()]
