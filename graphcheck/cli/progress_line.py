"""Shows progress on standard error: one line that rewrites itself on a terminal, and plain lines in a log."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from graphcheck import progress
from graphcheck.cli import supervise
from graphcheck.report.console import printable

SILENT_SECONDS = 15  # a log that has been silent so long makes its reader wonder whether the run hangs
_USUAL_COLUMNS = 80


class LiveLine:
    """The current line of a terminal. It uses no codes, as Windows' old console lacks them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def show(self, step: progress.Announcement) -> None:
        self._draw(_text_of(step))

    def close(self) -> None:
        self._draw("")

    def _draw(self, text: str) -> None:
        from rich.cells import set_cell_size  # a character may be two cells wide

        self._stream.write(f"\r{set_cell_size(text, self._columns() - 1)}\r")
        self._stream.flush()

    def _columns(self) -> int:
        """Return this stream's own width, since standard output may well be a pipe."""
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        except (OSError, ValueError):  # it only acts as a terminal, as an editor's console may
            return _USUAL_COLUMNS


class Log:
    """A line for each step, and one for how far a step has come whenever the log has long been silent."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream
        self._clock = clock
        self._written = clock()

    def show(self, step: progress.Announcement) -> None:
        if step.is_update and self._clock() - self._written < SILENT_SECONDS:
            return
        self._stream.write(f"{_text_of(step)}\n")
        self._stream.flush()
        self._written = self._clock()

    def close(self) -> None:
        """Leave the lines as they are."""


@contextlib.contextmanager
def showing() -> Iterator[None]:
    """Show the progress of the block."""
    display = LiveLine(sys.stderr) if sys.stderr.isatty() else Log(sys.stderr)

    def hear(step: progress.Announcement) -> None:
        if not step.is_update:
            supervise.note(step)
        display.show(step)

    with contextlib.closing(display), progress.listening(hear):
        yield


def _text_of(step: progress.Announcement) -> str:
    """Return one line, in which no name from a model can steer the terminal."""
    return printable(step.text) if step.is_update else f"{printable(step.text)}..."
