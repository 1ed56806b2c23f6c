"""Tells whoever listens which long step is running. The library itself prints nothing."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

_REDRAW_SECONDS = 0.1


class Announcement(NamedTuple):
    """A step that begins now."""

    text: str
    runs_exporter: bool = False  # so a crash in it is the exporter's


Listener = Callable[[Announcement], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def step(text: str, *, runs_exporter: bool = False) -> None:
    """Announce a step, such as "running the reference"."""
    if hear := _listener.get():
        hear(Announcement(text, runs_exporter=runs_exporter))


def listener() -> Listener | None:
    """Return whoever hears the steps now."""
    return _listener.get()


def redraw(text: str) -> str:
    """Return what overwrites the terminal's current line, without codes that Windows' old console lacks."""
    width = shutil.get_terminal_size().columns - 1
    return f"\r{text[:width]:{width}}\r"


@contextlib.contextmanager
def listening(hear: Listener | None) -> Iterator[None]:
    """Send the steps inside the block to `hear`."""
    token = _listener.set(hear)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def counting(total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each sample. It draws a bar if somebody listens, on a terminal."""
    if not (_listener.get() and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import progress as bars
    from rich.console import Console

    console, drawn = Console(stderr=True), -math.inf
    if console.legacy_windows:
        console = Console(stderr=True, color_system=None)
    clock = bars.TimeRemainingColumn() if total else bars.TimeElapsedColumn()
    bar = bars.Progress("samples", bars.BarColumn(), bars.MofNCompleteColumn(), clock, console=console)
    task = bar.add_task("", total=total, completed=done)

    def advance() -> None:
        nonlocal drawn
        bar.advance(task)
        if time.monotonic() - drawn >= _REDRAW_SECONDS:
            # It shares one line with the steps, so rich only renders it, and runs no display of its own.
            with console.capture() as capture:
                console.print(bar.get_renderable())
            sys.stderr.write(f"{redraw('')}{capture.get().rstrip()}\r")
            sys.stderr.flush()
            drawn = time.monotonic()

    yield advance
