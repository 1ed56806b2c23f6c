"""Keeps an exporter's prints, warnings and logs, in Python and in C++, off the terminal."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator


class _Sink(io.TextIOBase):
    def __init__(self, listener: Callable[[str], None] | None) -> None:
        self._listener = listener

    def write(self, text: str) -> int:
        if self._listener:
            self._listener(text)
        return len(text)


@contextlib.contextmanager
def quiet(on_print: Callable[[str], None] | None = None) -> Iterator[None]:
    """Discard all output of the block; `on_print` hears what Python code prints."""
    with contextlib.ExitStack() as stack:
        null = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        _flush()
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):  # closed by whoever started us
                saved = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(null.fileno(), descriptor)
        stack.callback(_flush)
        # sys.stderr stays: libraries that are imported in the block keep it for their log handlers.
        stack.enter_context(contextlib.redirect_stdout(_Sink(on_print)))  # type: ignore[type-var]
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__)):
        stream.flush()
