"""Tells whoever listens which long step is running, and how far it has come. The library prints nothing."""

from __future__ import annotations

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

_UPDATE_SECONDS = 0.1  # nobody reads faster, and layers and samples may take far less
_BAR_CELLS = 20


class Announcement(NamedTuple):
    """A step that begins now, or how far it has come."""

    text: str
    runs_exporter: bool = False  # so a crash in it is the exporter's
    is_update: bool = False  # it only says how far, and the next one outdates it


Listener = Callable[[Announcement], None]


@dataclass
class _Audience:
    """A listener, and where the run is. The places are words for it, and empty outside their loops."""

    hear: Listener
    sample: str = ""
    step: str = ""
    updated: float = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.updated >= _UPDATE_SECONDS

    def update(self, detail: str = "") -> None:
        self.hear(Announcement(", ".join(filter(None, (self.sample, self.step, detail))), is_update=True))
        self.updated = time.monotonic()


_audience: ContextVar[_Audience | None] = ContextVar("audience", default=None)


def step(text: str, *, runs_exporter: bool = False) -> None:
    """Announce a step, such as "running the reference"."""
    if audience := _audience.get():
        audience.hear(Announcement(text, runs_exporter=runs_exporter))
        audience.updated = -math.inf


def update(detail: str) -> None:
    """Say how far the current step has come."""
    if audience := _audience.get():
        audience.update(detail)


def at_layer(doing: str, module: str, share: float | None = None) -> None:
    """Say which module a pass over the layers has reached, and what share of the pass is done, if known."""
    audience = _audience.get()
    if audience and audience.is_due:
        done = "" if share is None else f" ({share:.0%})"
        audience.update(f"{doing}{done} at {module or 'the model'}")


def listener() -> Listener | None:
    """Return whoever hears the steps now."""
    audience = _audience.get()
    return audience.hear if audience else None


@contextlib.contextmanager
def listening(hear: Listener | None) -> Iterator[None]:
    """Send the steps inside the block to `hear`."""
    token = _audience.set(None if hear is None else _Audience(hear))
    try:
        yield
    finally:
        _audience.reset(token)


@contextlib.contextmanager
def stepping(total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call as each step of a generation begins, with the number that are done."""
    audience = _audience.get() or _Audience(_ignore)

    def begin(done: int) -> None:
        if done < total:
            audience.step = f"step {done + 1}/{total}"
            audience.update()

    try:
        yield begin
    finally:
        audience.step = ""


@contextlib.contextmanager
def counting(total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each sample, of which so many are `done` already."""
    audience = _audience.get() or _Audience(_ignore)
    began, done_before = time.monotonic(), done

    def name_next_sample() -> None:
        may_be_the_only_one = total == 1 or not (total or done)
        if not may_be_the_only_one:
            audience.sample = f"sample {min(done + 1, total)}/{total}" if total else f"sample {done + 1}"

    def advance() -> None:
        nonlocal done
        done += 1
        name_next_sample()
        if audience.is_due and done != total:
            each = (time.monotonic() - began) / (done - done_before)
            audience.update(_bar(done, total, each) if total and done < total else "")

    name_next_sample()
    try:
        yield advance
    finally:
        audience.sample = ""


def _bar(done: int, total: int, seconds_each: float) -> str:
    """Return a bar with the time that is left, in characters that every console has."""
    filled = "#" * (_BAR_CELLS * done // total)
    left = datetime.timedelta(seconds=round(seconds_each * (total - done)))
    return f"[{filled:.<{_BAR_CELLS}}] {left} left"


def _ignore(_: Announcement) -> None:
    """Stand in for a listener where there is none."""
