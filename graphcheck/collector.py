"""Spares Python's garbage collector the millions of objects that imports and exports make, and keep."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 100_000  # between two collections; at Python's own 700, a tenth of the start-up goes to them


@contextlib.contextmanager
def seldom() -> Iterator[None]:
    """Collect seldom in the block, since each full collection visits every living object."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _NEW_OBJECTS) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
