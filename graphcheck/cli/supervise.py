"""Survives a crash in native code: the work goes on in a forked child, and the parent only waits."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import shutil
import signal
import sys
import tempfile
import threading
from typing import NoReturn

from graphcheck.errors import RunError
from graphcheck.progress import Announcement

_PAGE_BYTES = 1024
_PR_SET_PDEATHSIG = 1

# The child shares one page with the parent. These are its places.
_STATUS = 0  # one more than the exit status, once that is known
_RUNS_EXPORTER = 1  # whether the current step does
_TEXT = 2  # of the current step, up to a zero byte
_page: mmap.mmap | None = None


def start() -> None:
    """Fork. The child returns; the parent exits as the child did, or raises `RunError` if it died.

    Does nothing inside another program, such as a test runner, where forking is not safe.
    """
    global _page
    embedded = "torch" in sys.modules or sys.stdout is not sys.__stdout__ or threading.active_count() > 1
    if embedded or _page is not None or not hasattr(os, "fork"):
        return
    page = mmap.mmap(-1, _PAGE_BYTES)
    scratch = tempfile.mkdtemp(prefix="graphcheck-")  # a child that dies cannot tidy up
    sys.stdout.flush()
    child = os.fork()
    if not child:
        _page, tempfile.tempdir = page, scratch
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    try:
        code, interrupted = _wait(child)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if page[_STATUS]:
        os._exit(page[_STATUS] - 1)
    if interrupted:
        os._exit(128 + interrupted)
    text = page[_TEXT:].partition(b"\0")[0].decode(errors="replace")
    raise _death(code, Announcement(text, runs_exporter=bool(page[_RUNS_EXPORTER])))


def note(step: Announcement) -> None:
    """Record the step that is running, for the message if it turns out to be the last."""
    if _page is not None:
        text = step.text.encode(errors="replace")[: _PAGE_BYTES - _TEXT - 1] + b"\0"
        _page[_TEXT : _TEXT + len(text)] = text
        _page[_RUNS_EXPORTER] = int(step.runs_exporter)


def keep_loaded() -> None:
    """In a process of our own, the libraries and the model stay, so no collection need visit them again."""
    if _page is not None:
        gc.freeze()


def settle(status: int) -> None:
    """Record the exit status: whatever happens after this, the result has been given."""
    if _page is not None:
        _page[_STATUS] = status + 1
        gc.freeze()  # spares the last collection, which takes most of a second once torch is loaded


def leave(status: int) -> NoReturn:
    """Exit with a status that is final."""
    settle(status)
    sys.exit(status)


def _wait(child: int) -> tuple[int, int]:
    """Return the child's exit code, and the signal that somebody sent to stop us, or 0."""
    received = [0]

    def forward(number: int, _: object) -> None:
        received.append(number)
        # Ctrl-C has reached the child already, and a second one would cut its tidying short.
        if not (number == signal.SIGINT and _in_foreground()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), received[-1]


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _death(code: int, step: Announcement) -> RunError:
    how = f"died by {signal.Signals(-code).name}" if code < 0 else f"ended abruptly with status {code}"
    if code == -signal.SIGKILL:
        advice = "it probably ran out of memory; try smaller inputs or a larger machine."
    elif step.runs_exporter:
        advice = "try the other --exporter or another --opset, and report the crash to PyTorch."
    else:
        advice = "run again with PYTHONFAULTHANDLER=1 to see the line that crashed."
    who = "The exporter" if step.runs_exporter else "The process"
    return RunError(f"{who} {how} while {step.text or 'starting'}. The check was not finished.", advice)
