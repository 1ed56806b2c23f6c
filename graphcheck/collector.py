"""Spares Python's garbage collector the millions of objects that imports and exports make, and keep."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

_NEW_OBJECTS = 100_000  # between two collections; at Python's own 700, a tenth of the start-up goes to them
_OLDEST = 2  # the generation whose collection visits every living object
_REST = 25  # times as long as a full collection took, until the next: so they take 4% of the time at most
_NEVER = 2**30  # as a threshold
_pacing = threading.Lock()  # the collector is the whole process's, so one block at a time paces it


@contextlib.contextmanager
def seldom() -> Iterator[None]:
    """Collect seldom in the block, since each full collection visits every living object."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _NEW_OBJECTS) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def paced() -> Iterator[None]:
    """Let full collections take only a small share of the block's time.

    Left alone, they take a quarter of a long graph's check, and find little. They must not stop, since tapes
    are cycles that hold tensors. Where objects are few or tensors large, they come about as often as ever.
    """
    if not _pacing.acquire(blocking=False):
        yield
        return
    usual = gc.get_threshold()[_OLDEST]
    began = rests_until = 0.0

    def set_oldest(threshold: int) -> None:
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, threshold)

    def pace(phase: str, facts: dict[str, int]) -> None:
        nonlocal began, rests_until
        now = time.monotonic()
        if phase == "start":
            began = now
            return
        if facts["generation"] == _OLDEST:
            rests_until = now + _REST * (now - began)
        set_oldest(_NEVER if now < rests_until else usual)

    gc.callbacks.append(pace)
    try:
        yield
    finally:
        gc.callbacks.remove(pace)
        set_oldest(usual)
        _pacing.release()
