"""Survives a crash in native code: the work goes on in a forked child, and the parent only waits."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import signal
import sys
import tempfile
import threading
from typing import NoReturn

from graphcheck import temporary
from graphcheck.errors import RunError
from graphcheck.progress import Announcement
from graphcheck.runtime.process import end_with_the_parent

_PAGE_BYTES = 1024
# A child that was told to stop has so long to tidy up. Then it is killed, since it may hang in native code.
# CI services and container runtimes wait 7.5 to 10 s before they kill us all.
_TIDYING_SECONDS = 5

# The child shares one page with the parent. These are its places.
_STATUS = 0  # one more than the exit status, once that is known
_RUNS_EXPORTER = 1  # whether the current step does
_TEXT = 2  # of the current step, up to a zero byte
_page: mmap.mmap | None = None
_scratch: temporary.TemporaryFolder | None = None  # kept, as a lock that is collected frees itself


def start() -> None:
    """Fork. The child returns; the parent exits as the child did, or raises `RunError` if it died.

    Does nothing inside another program, such as a test runner, where forking is not safe. Nor on
    Windows, which cannot fork, so that a crash there ends the process without a report.
    """
    global _page, _scratch
    embedded = "torch" in sys.modules or sys.stdout is not sys.__stdout__ or threading.active_count() > 1
    if embedded or _page is not None or not hasattr(os, "fork"):
        return
    page = mmap.mmap(-1, _PAGE_BYTES)
    _scratch = temporary.TemporaryFolder()  # a child that dies cannot tidy up
    stopping = _stopping_signals()
    sys.stdout.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stopping)  # until each side has its handlers
    child = os.fork()
    if not child:
        _page, tempfile.tempdir = page, str(_scratch.path)
        end_with_the_parent()
        _unwind_on(stopping)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    received = _forward(stopping, child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        _scratch.remove()
    if page[_STATUS]:
        os._exit(page[_STATUS] - 1)
    if received:
        os._exit(128 + received[0])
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


def _stopping_signals() -> list[int]:
    """Return those that ask us to stop, less any that our caller ignores, as nohup does."""
    asking = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    return [number for number in asking if signal.getsignal(number) != signal.SIG_IGN]


def _unwind_on(numbers: list[int]) -> None:
    """Treat the first of these signals as Ctrl-C, so that all is tidied up, and pass over any further one.

    A signal to the process group comes twice, as the parent forwards it. The second would cut that short.
    """
    is_stopping = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            raise KeyboardInterrupt

    usual = {number: signal.signal(number, stop) for number in numbers}

    def restore() -> None:  # a model's own forks, such as a pool's, count on the usual handlers
        for number, handler in usual.items():
            signal.signal(number, handler)

    os.register_at_fork(after_in_child=restore)


def _forward(numbers: list[int], child: int) -> list[int]:
    """Pass these signals on to the child, and kill it if it then lingers. Return the list that gets them."""
    received: list[int] = []

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    def forward(number: int, _: object) -> None:
        if not received:
            send(number)
            signal.setitimer(signal.ITIMER_REAL, _TIDYING_SECONDS)
        received.append(number)

    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    for number in numbers:
        signal.signal(number, forward)
    return received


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
