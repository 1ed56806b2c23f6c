"""A slot runs one job at a time through a server of its own (`server.py`)."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import psutil

from graphcheck import disk, temporary
from graphcheck.jobs.server import EVENT
from graphcheck.runtime.process import describe_exit

# macOS has fork, but its system libraries do not survive it.
CAN_FORK = sys.platform == "linux"
_LOG_TAIL_BYTES = 4000
_BOOT = (
    "import json, sys; sys.path[:], setup = json.loads(sys.argv[1]); "
    "from graphcheck.jobs.server import main; main(setup)"
)


@dataclass(frozen=True)
class JobResult:
    """How a job ended."""

    status: str  # "ok", "error" (it raised), "crash" or "timeout"
    value: Any = None
    message: str = ""
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class SlotSetup:
    """What all jobs of one runner share. Functions are named `module:name`."""

    preload: tuple[str, ...]
    warm_up: str | None
    reuse: bool
    jobs: int


class JobSlot:
    """One server, and the folder through which jobs reach it."""

    def __init__(self, setup: SlotSetup) -> None:
        self._temporary = temporary.TemporaryFolder()
        self._folder = self._temporary.path
        self._setup = setup
        self._lock = threading.Lock()
        self._closed = False
        self._server: subprocess.Popen[bytes] | None = None
        self._lifeline: tuple[int, ...] = ()

    def run(self, request: str, timeout: float | None) -> JobResult:
        """Run a job, given as JSON of its function's name and its payload."""
        (self._folder / "request.json").write_text(request)
        (self._folder / "log").write_bytes(b"")
        result = self._attempt(timeout)
        if result is None:  # an idle server may have been killed, and one that cannot fork ends after its job
            result = self._attempt(timeout)
        if result is None:
            reason = self._log().strip().rpartition("\n")[2]
            result = JobResult("crash", message=f"The process for jobs did not start. {reason}".strip())
        if result.status == "crash":  # as when its result cannot be written; no later job would do better
            disk.raise_if_full(self._log())
        return result

    def _attempt(self, timeout: float | None) -> JobResult | None:
        with self._lock:
            if self._closed:
                return None
            server = self._server = self._server or self._start()
        assert server.stdin and server.stdout
        with contextlib.suppress(OSError):  # a dead server ends its output, which is reported below
            server.stdin.write(b"!")
            server.stdin.flush()
        clock: _Clock | None = None
        for line in server.stdout:
            event, _, number = line.decode(errors="replace").strip().partition(" ")
            if event == f"{EVENT}started":
                clock = _Clock(int(number), timeout)
            elif event == f"{EVENT}done" and clock and clock.stop():
                return JobResult(
                    **json.loads((self._folder / "result.json").read_text()), seconds=clock.seconds
                )
            elif event == f"{EVENT}ended" and clock:
                return clock.failure(int(number))
        status = server.wait()
        result = clock.failure(status) if clock else None
        if clock:
            clock.kill()  # its server is no longer there to do it
        self._stop()
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        self._lifeline = os.pipe() if sys.platform == "linux" else ()
        setup = dataclasses.asdict(self._setup) | {
            "folder": str(self._folder),
            "fork": CAN_FORK,
            "lifeline": self._lifeline[0] if self._lifeline else None,
        }
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps([list(map(str, sys.path)), setup])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=self._lifeline[:1],
                start_new_session=True,  # Ctrl-C is for the parent
            )

    def _log(self) -> str:
        with (self._folder / "log").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")

    def _stop(self) -> None:
        with self._lock:
            server, self._server = self._server, None
            ends, self._lifeline = self._lifeline, ()
        if server and server.poll() is None:
            _kill_tree(psutil.Process(server.pid))
        for end in ends:
            os.close(end)
        if server:
            server.wait()
            for pipe in filter(None, (server.stdin, server.stdout)):
                with contextlib.suppress(OSError):  # what is left to flush has no reader
                    pipe.close()

    def close(self) -> None:
        """End the server and any running job."""
        self._closed = True
        self._stop()
        self._temporary.remove()


class _Clock:
    """Times a running job, and kills it past its limit."""

    def __init__(self, pid: int, timeout: float | None) -> None:
        self.seconds = 0.0
        self._start, self._timeout, self._expired = time.monotonic(), timeout, False
        self._timer = threading.Timer(min(timeout or 0, threading.TIMEOUT_MAX), self._expire)
        self._timer.daemon = True
        self._job: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):  # a quick job is over already
            self._job = psutil.Process(pid)
        if timeout is not None:
            self._timer.start()

    def _expire(self) -> None:
        self._expired = True
        self.kill()

    def kill(self) -> None:
        if self._job:
            _kill_tree(self._job)

    def stop(self) -> bool:
        """Say whether the job kept its limit."""
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        self.seconds = time.monotonic() - self._start
        return not self._expired

    def failure(self, status: int) -> JobResult:
        if self.stop():
            return JobResult("crash", None, f"The job's process {describe_exit(status)}.", self.seconds)
        return JobResult("timeout", None, f"The job ran past its limit of {self._timeout:g} s.", self.seconds)


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Slots:
    """As many slots as there are threads that run jobs at once."""

    def __init__(self, setup: SlotSetup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._all: list[JobSlot] = []
        self._idle: list[JobSlot] = []
        self._closed = False

    def run(self, request: str, timeout: float | None) -> JobResult:
        """Run a job in an idle slot, or in a new one."""
        with self._lock:
            if self._closed:
                return JobResult("error", message="The run was stopped.")
            if not self._idle:
                self._all.append(JobSlot(self._setup))
                self._idle.append(self._all[-1])
            slot = self._idle.pop()
        try:
            return slot.run(request, timeout)
        finally:
            with self._lock:
                self._idle.append(slot)

    def close(self) -> None:
        """End all servers and running jobs."""
        with self._lock:
            self._closed = True
        for slot in self._all:
            slot.close()
