"""Hands jobs out, and yields their results as they finish."""

from __future__ import annotations

import json
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self

from graphcheck.errors import InputError
from graphcheck.jobs.slots import JobResult, Slots, SlotSetup

Function = Callable[[Any], Any]
Resources = Mapping[str, float]

PRELOAD = ("torch", "torch.onnx", "torch._dynamo", "onnx", "onnxscript", "onnxscript.optimizer")
_WATCH_SECONDS = 5


class _Backend(Protocol):
    def submit(self, request: str, timeout: float | None, resources: Resources) -> Future[JobResult]:
        """Queue a job."""

    def watch(self) -> None:
        """Raise if jobs wait for something that is not coming."""

    def close(self) -> None: ...


class _Local:
    def __init__(self, setup: SlotSetup) -> None:
        self._slots = Slots(setup)
        self._threads = ThreadPoolExecutor(setup.jobs)

    def submit(self, request: str, timeout: float | None, resources: Resources) -> Future[JobResult]:
        return self._threads.submit(self._slots.run, request, timeout)

    def watch(self) -> None:
        pass

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._slots.close()


class Runner:
    """Runs module-level functions on JSON payloads, each in a process that has its imports already.

    Args:
        jobs: How many run at once on this machine. On a cluster, the workers' threads decide.
        scheduler: The address of a Dask scheduler.
        preload: Modules to import once, before any job.
        warm_up: Called once after that. It must leave no thread or process behind, and not run autograd.
        reuse: Keep a job's process, and so its caches, for later jobs, until one crashes or hangs.
    """

    def __init__(
        self,
        *,
        jobs: int = 1,
        scheduler: str | None = None,
        preload: Iterable[str] = PRELOAD,
        warm_up: Callable[[], object] | None = None,
        reuse: bool = False,
    ) -> None:
        if jobs < 1:
            raise InputError(f"--jobs cannot be {jobs}.", "give 1 or more.")
        setup = SlotSetup(
            tuple(preload), _name(warm_up) if warm_up else None, reuse, 1 if scheduler else jobs
        )
        self._backend: _Backend
        if scheduler:
            from graphcheck.jobs.cluster import Cluster

            self._backend = Cluster(scheduler, setup)
        else:
            self._backend = _Local(setup)
        self._finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._pending: dict[int, Future[JobResult]] = {}
        self._count = 0

    def submit(
        self,
        function: Function,
        payload: Any,
        *,
        timeout: float | None = None,
        resources: Resources | None = None,
    ) -> int:
        """Queue a job, also while iterating over `results`, and return its number; numbers count from 0.

        The timeout runs from the job's start. Resources name what a Dask worker must offer.
        """
        number, self._count = self._count, self._count + 1
        future = self._backend.submit(json.dumps([_name(function), payload]), timeout, resources or {})
        self._pending[number] = future
        future.add_done_callback(lambda _: self._finished.put(number))
        return number

    def results(self) -> Iterator[tuple[int, JobResult]]:
        """Yield each job's number and result as it finishes, until none is left."""
        while self._pending:
            try:
                number = self._finished.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                self._backend.watch()
                continue
            yield number, self._pending.pop(number).result()

    def run(
        self,
        function: Function,
        payloads: Iterable[Any],
        *,
        timeout: float | Sequence[float | None] | None = None,
        resources: Resources | Sequence[Resources | None] | None = None,
    ) -> Iterator[tuple[int, JobResult]]:
        """Run one job for each payload, and yield the payload's index with its result."""
        first = self._count
        for index, payload in enumerate(payloads):
            self.submit(
                function,
                payload,
                timeout=timeout[index] if isinstance(timeout, Sequence) else timeout,
                resources=resources[index] if isinstance(resources, Sequence) else resources,
            )
        return ((number - first, result) for number, result in self.results())

    def close(self) -> None:
        """Drop the queued jobs, and end the running ones."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _name(function: Callable[..., Any]) -> str:
    if "<" in function.__qualname__ or function.__module__ == "__main__":
        raise ValueError(f"Another process cannot import {function.__qualname__}.")
    return f"{function.__module__}:{function.__qualname__}"
