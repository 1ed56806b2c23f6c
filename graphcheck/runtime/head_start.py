"""Loads a graph in its worker while this process is still importing torch, which leaves a core idle."""

from __future__ import annotations

import concurrent.futures
from pathlib import Path
from typing import NamedTuple

from graphcheck import time_limits
from graphcheck.runtime.client import Session, Worker


class Loading(NamedTuple):
    """A file, and how it is to be loaded."""

    path: Path
    opt_level: str
    threads: int | None


def begin(worker: Worker, loading: Loading) -> None:
    """Start to load a graph. Closing the worker ends that."""
    thread = concurrent.futures.ThreadPoolExecutor(1)
    session = thread.submit(worker.open, loading.path, opt_level=loading.opt_level, threads=loading.threads)
    thread.shutdown(wait=False)
    worker.head_start = loading, session


def claim(worker: Worker, wanted: Loading) -> Session | None:
    """Return the session that was begun, or raise what loading it raised.

    If another graph is `wanted`, that session is freed. What became of it then says nothing of this one.
    """
    if worker.head_start is None:
        return None
    loading, session = worker.head_start
    worker.head_start = None
    with time_limits.loading(f"{worker.provider.name} did not load the graph"):
        while not concurrent.futures.wait([session], time_limits.seconds_left()).done:
            time_limits.check()
    if loading == wanted:
        return session.result()
    if session.exception() is None:
        session.result().close()
    return None
