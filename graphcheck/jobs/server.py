"""The process that imports torch once, and forks a child for each job.

It shares a folder with its `Slot`. A byte on standard input says that `request.json` is ready; events go back
as lines: `started PID`, `done` (see `result.json`), and `ended STATUS` when a child is gone. Where forking is
unsafe, the server runs the job itself, and the slot starts another.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

from graphcheck.errors import GraphcheckError, first_line

EVENT = "graphcheck-job:"
_PR_SET_CHILD_SUBREAPER = 36


class Spoiled(BaseException):
    """A job fails, and leaves its process unfit for another, as a device does that stays in error."""


class _Server:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.folder = Path(setup["folder"])
        self.requests, self.events = os.dup(0), os.dup(1)
        self.warm_up = setup["warm_up"]
        self.threads = 0
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def prepare(self) -> bool:
        """Import and warm up, and say whether it is still safe to fork."""
        self._die_with_parent()
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the usual check breaks CUDA in a fork
        for name in self.setup["preload"]:
            importlib.import_module(name)
        if torch := sys.modules.get("torch"):
            self.threads = max(1, torch.get_num_threads() // self.setup["jobs"])
            torch.set_num_threads(1)  # once OpenMP has started its threads, a fork waits for them for ever
        if not (torch and torch.cuda.is_available()):  # an export may touch the GPU, so there each child does
            self._warm_up()
        gc.freeze()  # the collector would visit, and so copy, every page in every child
        return self.setup["fork"] and not (torch and torch.cuda.is_initialized())

    def _warm_up(self) -> None:
        name, self.warm_up = self.warm_up, None
        if name:
            pkgutil.resolve_name(name)()

    def fork_for_ever(self) -> NoReturn:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a job's orphans become ours to end
        while True:
            if not (child := os.fork()):
                os.setsid()
                self._die_with_parent()
                with contextlib.suppress(OSError):  # short of memory, the kernel should take the job
                    Path("/proc/self/oom_score_adj").write_text("1000")
                self.serve()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            self._die_with_parent()
            while orphans := psutil.Process().children():
                for orphan in orphans:
                    orphan.kill()
                    os.waitpid(orphan.pid, 0)
            shutil.rmtree(self.folder / "scratch", ignore_errors=True)
            try:
                self._announce(f"ended {status}")
            except BrokenPipeError:  # the parent was killed, so nobody else will tidy up
                shutil.rmtree(self.folder, ignore_errors=True)
                os._exit(0)

    def serve(self) -> NoReturn:
        try:
            scratch = self.folder / "scratch"
            scratch.mkdir(exist_ok=True)
            os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
            faulthandler.enable()
            if self.threads:
                sys.modules["torch"].set_num_threads(self.threads)
            while os.read(self.requests, 1):
                self._announce(f"started {os.getpid()}")
                (self.folder / "result.json").write_text(self._run())
                sys.stdout.flush()
                self._announce("done")
                if not self.setup["reuse"]:
                    break
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _run(self) -> str:
        try:
            function, payload = json.loads((self.folder / "request.json").read_text())
            self._warm_up()
            return json.dumps({"status": "ok", "value": pkgutil.resolve_name(function)(payload)})
        except BaseException as error:  # a model file may call sys.exit
            traceback.print_exc()
            if isinstance(error, Spoiled):
                self.setup["reuse"] = False
            message = str(error) if isinstance(error, GraphcheckError | Spoiled) else first_line(error)
            return json.dumps({"status": "error", "message": message})

    def _announce(self, event: str) -> None:
        os.write(self.events, f"\n{EVENT}{event}\n".encode())

    def _die_with_parent(self) -> None:
        """Have the kernel end this process group with SIGIO once the parent's end of the lifeline closes."""
        if (lifeline := self.setup["lifeline"]) is not None:
            import fcntl

            signal.signal(signal.SIGIO, signal.SIG_DFL)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(setup: dict[str, Any]) -> NoReturn:
    """Serve jobs until the slot is closed."""
    server = _Server(setup)
    if server.prepare():
        server.fork_for_ever()
    server.serve()
