"""Ends what would never end: one run of a candidate (`--timeout`), and the search of `fix` (`--time-limit`).

A limit holds for a block, as a listener of `progress` does, so no layer between need pass it on. Two things
enforce it. Whoever waits for native code, in a worker or here, waits no longer than `seconds_left`, and then
calls `check`. And an alarm interrupts Python code, where there can be one: on the main thread, on POSIX.
"""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
import types
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from graphcheck.errors import TimedOut

# Without --timeout, a run is taken to be endless only long after any healthy one would have ended.
PLAIN_SECONDS = 120  # on a CPU, with kernels about as quick as the reference's
SLOW_SECONDS = 1200  # where it may compile first, or use a simulator or unoptimized kernels
TIMES_THE_REFERENCE = 50  # so a large model, or a slow machine, gets longer
# Loading is no run, and may well take longer than a short --timeout.
_LEAST_SECONDS_TO_LOAD = 60
_SECONDS_BETWEEN_ALARMS = 5  # some code swallows any exception; and tidying up must not be cut short at once
_LONGEST_WAIT = 2e6  # seconds; some calls of the system take milliseconds, in 32 bits


@dataclass(frozen=True, eq=False)
class Deadline:
    """A moment on the clock of `time.monotonic`, and what is said once it has passed."""

    moment: float
    error: TimedOut


class Overdue(BaseException):
    """Unwinds the block of a deadline. No `except Exception` on the way may take it for a refusal."""

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline


_deadlines: ContextVar[tuple[Deadline, ...]] = ContextVar("deadlines", default=())


@contextlib.contextmanager
def until(deadline: Deadline) -> Iterator[None]:
    """Stop the block at a deadline, and raise its error."""
    token = _deadlines.set((*_deadlines.get(), deadline))
    try:
        _set_alarm()
        yield
    except Overdue as overdue:
        if overdue.deadline is not deadline:
            raise
        raise deadline.error from None
    finally:
        _deadlines.reset(token)
        _set_alarm()


def seconds_left() -> float | None:
    """Return how long it is to the nearest deadline; None if there is none."""
    if not _deadlines.get():
        return None
    nearest = min(deadline.moment for deadline in _deadlines.get())
    return min(max(nearest - time.monotonic(), 0), _LONGEST_WAIT)


def check() -> None:
    """Raise `Overdue` if a deadline has passed."""
    for deadline in _deadlines.get():
        if deadline.moment <= time.monotonic():
            raise Overdue(deadline)


def _set_alarm() -> None:
    """Set it for the nearest deadline, or give it back. One that the calling program uses is left alone."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGALRM) not in (signal.SIG_DFL, _on_alarm):
        return
    seconds = seconds_left()
    if seconds is None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    else:
        signal.signal(signal.SIGALRM, _on_alarm)
        signal.setitimer(signal.ITIMER_REAL, seconds or _SECONDS_BETWEEN_ALARMS, _SECONDS_BETWEEN_ALARMS)


def _on_alarm(_: int, frame: types.FrameType | None) -> None:
    is_entering_or_leaving_a_block = frame and frame.f_code.co_filename in (__file__, contextlib.__file__)
    if not is_entering_or_leaving_a_block:
        check()


# One run of a candidate.


@dataclass
class _RunLimit:
    timeout: float | None = None  # the user's
    time_limit: float = math.inf  # that of `fix`, which has no use for a file that runs longer
    reference_seconds: float = 0.0  # of its longest run so far


_run_limit: ContextVar[_RunLimit | None] = ContextVar("run_limit", default=None)


@contextlib.contextmanager
def for_runs(timeout: float | None, *, time_limit: float = math.inf) -> Iterator[None]:
    """Give each run inside the block `timeout` seconds, or else the default."""
    token = _run_limit.set(_RunLimit(timeout, time_limit))
    try:
        yield
    finally:
        _run_limit.reset(token)


def note_reference_run(seconds: float) -> None:
    """Let the default grow with the time that the reference has taken for one run."""
    if limit := _run_limit.get():
        limit.reference_seconds = max(limit.reference_seconds, seconds)


def running(what: str, *, is_plain: bool) -> contextlib.AbstractContextManager[None]:
    """Limit one run, which `is_plain` if `PLAIN_SECONDS` will do. `what` reads "X did not run the graph"."""
    limit = _run_limit.get() or _RunLimit()
    seconds = limit.timeout or _default_seconds(limit, is_plain=is_plain)
    flags = "--timeout"
    if limit.timeout is None and is_plain and limit.time_limit < seconds:
        seconds, flags = limit.time_limit, "--time-limit or --timeout"
    advice = f"if it is only slow, give a longer {flags}. Otherwise look for a loop that never ends."
    return _within(seconds, what, advice)


def loading(what: str) -> contextlib.AbstractContextManager[None]:
    """Limit the loading of a candidate, which may compile it."""
    limit = _run_limit.get() or _RunLimit()
    seconds = max(limit.timeout or _default_seconds(limit, is_plain=False), _LEAST_SECONDS_TO_LOAD)
    return _within(seconds, what, "if it is only slow, give a longer --timeout.")


def _default_seconds(limit: _RunLimit, *, is_plain: bool) -> float:
    least = PLAIN_SECONDS if is_plain else SLOW_SECONDS
    return max(least, round(TIMES_THE_REFERENCE * limit.reference_seconds))


def _within(seconds: float, what: str, advice: str) -> contextlib.AbstractContextManager[None]:
    error = TimedOut(f"{what} within {seconds:g} s, and was stopped.", advice)
    return until(Deadline(time.monotonic() + seconds, error))
