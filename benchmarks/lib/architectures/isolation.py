"""Runs a job in a forked child, so that a crash or a hang costs only that job, and imports cost nothing."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

_Progress = TypeVar("_Progress")


class Stopped(Exception):
    """The child died, or took too long."""


def in_child(steps: Iterator[_Progress], seconds: float, log: Path) -> Iterator[_Progress]:
    """Yield a copy of each item of a generator, which runs in a child and prints to the log.

    Raises:
        Stopped: The child died, or took more than `seconds` over one item.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_each, args=(steps, receiver, sender, log))
    child.start()
    sender.close()
    try:
        while True:
            if not receiver.poll(seconds):
                raise Stopped(f"took more than {seconds:g} s")
            try:
                yield receiver.recv()
            except EOFError:
                break
        child.join(seconds)
        if child.exitcode != 0:
            raise Stopped(f"the process ended with status {child.exitcode}")
    finally:
        child.kill()  # if it still runs; the workers of `compare` end with their parent
        child.join()
        receiver.close()


def _send_each(steps: Iterator[object], receiver: Connection, sender: Connection, log: Path) -> None:
    receiver.close()  # so that the next send ends this child if its parent is gone
    with log.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    for progress in steps:
        sender.send(progress)
