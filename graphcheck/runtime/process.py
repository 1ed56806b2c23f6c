"""The worker's process: requests in, replies out, and what is known of its death."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from graphcheck import time_limits

_SCRIPT = Path(__file__).with_name("worker.py")
_REPLY = b"graphcheck-reply:"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A time stamp, then "[E:onnxruntime:Default, file.cc:12 Function]".
_LOG_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d [\d:.]+ \[([A-Z]):[^\]]*\] *")
_PR_SET_PDEATHSIG = 1
# They do what `Entry.caches` do.
_CACHE_VARIABLES = ("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "ORT_MIGRAPHX_MODEL_CACHE_PATH")


class Refused(Exception):
    """The worker raised an exception, and lives."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind  # the name of that exception's class


class Died(Exception):
    """The worker is gone; the message completes "The process ..."."""


class Faulted(Died):
    """A signal of its own making ended it, and no lack of memory or time."""


def describe_exit(status: int) -> str:
    """Say how a process ended, given its return code."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")


def is_own_fault(status: int) -> bool:
    """Say whether a process ended by a signal of its own making, given its return code."""
    return -status in (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)


def end_with_the_parent() -> None:
    """Have the kernel kill this forked process when the thread that forked it ends, however that does."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Process:
    """One run of a worker's script. Replies come in the order of the requests."""

    def __init__(self, python: str, description: str, script: Path = _SCRIPT) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log_start = 0
        self._lifeline = os.pipe() if sys.platform == "linux" else ()
        # numpy only moves bytes there, so it needs no pool of threads.
        environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ, "OPENBLAS_NUM_THREADS": "1"}
        environment = {name: value for name, value in environment.items() if name not in _CACHE_VARIABLES}
        environment["TMPDIR"] = tempfile.gettempdir()  # a command's own, which goes with all that is in it
        try:
            self._child = subprocess.Popen(
                [python, str(script), description, *map(str, self._lifeline[:1])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=self._lifeline[:1],
                env=environment,
            )
        except OSError:
            self._release()
            raise

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def send(self, method: str, **arguments: Any) -> None:
        """Queue a request. If the worker is dead, `receive` says so."""
        assert self._child.stdin
        with contextlib.suppress(OSError, ValueError):
            if method in ("open", "run"):
                self.mark_log()
            self._child.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            self._child.stdin.flush()

    def mark_log(self) -> None:
        """Make `log` start with what is printed from now on."""
        self._log_start = os.fstat(self._log.fileno()).st_size

    def receive(self, timeout: float | None = None) -> Any:
        """Wait for the next reply; past the timeout or any deadline, the worker is killed."""
        assert self._child.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._child.kill()

        limits = [seconds for seconds in (timeout, time_limits.seconds_left()) if seconds is not None]
        timer = threading.Timer(min(limits, default=0), expire)
        timer.daemon = True
        if limits:
            timer.start()
        try:
            # A sitecustomize may print before the worker has taken the pipe for itself.
            line = next((line for line in self._child.stdout if line.startswith(_REPLY)), b"")
        except ValueError:  # another thread has stopped the worker
            line = b""
        except BaseException:  # after Ctrl-C, a late reply would answer the wrong request
            self._child.kill()
            self._child.wait()
            raise
        finally:
            timer.cancel()
        if not line.endswith(b"\n"):
            status = self._child.wait()
            if expired.is_set():
                time_limits.check()
                raise Died(f"gave no answer in {min(limits):g} s")
            raise (Faulted if is_own_fault(status) else Died)(describe_exit(status))
        reply = json.loads(line.removeprefix(_REPLY))
        if "error" in reply:
            raise Refused(reply["error"].strip(), reply["kind"])
        return reply["result"]

    def log(self, *, verbose: bool = False) -> list[str]:
        """Return the lines that the provider printed for the latest graph or run."""
        if self._log.closed:
            return []
        self._log.seek(self._log_start)
        # On Windows, onnxruntime writes its log in wide characters.
        text = _COLOUR.sub("", self._log.read().replace(b"\0", b"").decode(errors="replace"))
        lines = ((_LOG_PREFIX.match(line), line) for line in map(str.strip, text.splitlines()) if line)
        return [
            line[prefix.end() :] if prefix else line
            for prefix, line in lines
            if verbose or not prefix or prefix[1] not in "VI"
        ]

    def stop(self) -> None:
        """End the worker; it holds nothing worth saving."""
        self._child.kill()
        self._child.wait()
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with contextlib.suppress(OSError):  # what is left to flush has no reader
                pipe.close()
        self._release()

    def _release(self) -> None:
        self._log.close()
        ends, self._lifeline = self._lifeline, ()
        for end in ends:
            os.close(end)
