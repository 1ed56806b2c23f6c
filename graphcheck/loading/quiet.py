"""Keeps an exporter's prints, warnings and logs, in Python and in C++, off the terminal."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from graphcheck import progress


class _Muted:
    """Stands in for a stream. A library that is imported meanwhile may keep it, so it can be unmuted."""

    def __init__(self, stream: Any, listener: Callable[[str], None] | None) -> None:
        self._stream, self._listener, self.muted = stream, listener, True

    def write(self, text: str) -> int:
        if not self.muted:
            return self._stream.write(text)
        if self._listener:
            self._listener(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet(on_print: Callable[[str], None] | None = None) -> Iterator[None]:
    """Discard all output of the block but its progress; `on_print` hears what Python code prints."""
    with contextlib.ExitStack() as stack:
        null = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        _flush()
        outside = {}
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):  # closed by whoever started us
                saved = outside[descriptor] = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(null.fileno(), descriptor)
        stack.callback(_flush)
        if hear := progress.listener():
            stack.enter_context(progress.listening(functools.partial(_aloud, hear, outside, null.fileno())))
        for name, listener in (("stdout", on_print), ("stderr", None)):
            muted = _Muted(getattr(sys, name), listener)
            stack.callback(setattr, muted, "muted", False)
            stack.callback(setattr, sys, name, getattr(sys, name))
            setattr(sys, name, muted)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


def _aloud(hear: progress.Listener, outside: dict[int, int], null: int, step: progress.Announcement) -> None:
    """Show a step on the real descriptors. A Windows console's stream raises while its own points at NUL."""
    _flush()
    for descriptor, saved in outside.items():
        os.dup2(saved, descriptor)
    try:
        hear(step)
    finally:
        for descriptor in outside:
            os.dup2(null, descriptor)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__)):
        stream.flush()
