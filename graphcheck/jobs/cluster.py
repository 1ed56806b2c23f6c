"""Jobs on Dask distributed. Each worker thread gets a slot, so a crash never reaches the worker itself."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from graphcheck._version import __version__
from graphcheck.errors import InputError, RunError, first_line
from graphcheck.jobs.slots import JobResult, Slots, SlotSetup

CONNECT_SECONDS = 10
PATIENCE_SECONDS = 120  # for a worker to join, or to come back
_IDLE_SECONDS = 600  # after which a worker ends the servers of a client that vanished


class Cluster:
    """The client's side."""

    def __init__(self, address: str, setup: SlotSetup) -> None:
        try:
            import distributed
        except ImportError as error:
            raise RunError(
                "--scheduler needs Dask distributed.", 'run `pip install ".[cluster]"` in the clone.'
            ) from error
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"--scheduler {address} is not an address: {first_line(error)}",
                "write it as tcp://HOST:PORT.",
            ) from error
        except OSError as error:
            raise RunError(
                f"No Dask scheduler answers at {address}.",
                "start one with `dask scheduler`, or fix the address.",
            ) from error
        self._address, self._setup, self._run = address, setup, uuid.uuid4().hex
        self._waiting: dict[Future[JobResult], tuple[Any, Mapping[str, float]]] = {}
        self._last_served = time.monotonic()

    def submit(
        self, request: str, timeout: float | None, resources: Mapping[str, float]
    ) -> Future[JobResult]:
        task = self._client.submit(
            _run_on_worker,
            _Job(self._run, self._setup, request, timeout, __version__),
            key=f"graphcheck-{uuid.uuid4().hex}",
            resources=dict(resources) or None,
        )
        future: Future[JobResult] = Future()
        self._waiting[future] = (task, resources)
        task.add_done_callback(lambda _: self._collect(future))
        return future

    def _collect(self, future: Future[JobResult]) -> None:
        if waiting := self._waiting.get(future):
            try:
                result = waiting[0].result()  # if its worker has died since, this waits for the job's rerun
            except Exception as error:  # such as Dask giving up on a job whose workers keep dying
                result = JobResult("crash", message=first_line(error))
            self._finish(future, result)

    def _finish(self, future: Future[JobResult], result: JobResult) -> None:
        if self._waiting.pop(future, None):
            self._last_served = time.monotonic()
            future.set_result(result)

    def watch(self) -> None:
        """Give up on the jobs that no worker has been able to take for a long time."""
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        offers = [worker["resources"] for worker in workers.values()]
        waiting = dict(self._waiting)
        if any(_fits(needs, offer) for _, needs in waiting.values() for offer in offers):
            self._last_served = time.monotonic()
        elif time.monotonic() - self._last_served > PATIENCE_SECONDS:
            if not offers:
                raise RunError(
                    f"The scheduler at {self._address} has had no worker for {PATIENCE_SECONDS} s.",
                    f"start one with `dask worker {self._address}`.",
                )
            for future, (_, needs) in waiting.items():
                spelled = ",".join(f"{name}={amount:g}" for name, amount in needs.items())
                message = f"No worker offers {spelled}; start one with `--resources {spelled}`."
                self._finish(future, JobResult("error", message=message))

    def close(self) -> None:
        tasks = [task for task, _ in list(self._waiting.values())]
        self._waiting.clear()
        if self._client.status == "running":
            with contextlib.suppress(OSError):  # a scheduler that is gone has nothing left to cancel
                self._client.cancel(tasks)
                self._client.run(_release, self._run, on_error="ignore")
        self._client.close()


def _fits(needs: Mapping[str, float], offer: Mapping[str, float]) -> bool:
    return all(offer.get(name, 0) >= amount for name, amount in needs.items())


@dataclass(frozen=True)
class _Job:
    run: str
    setup: SlotSetup
    request: str
    timeout: float | None
    version: str


@dataclass
class _Lease:
    """What a worker keeps for one client's run."""

    slots: Slots
    busy: int = 0
    timer: threading.Timer | None = None


_leases: dict[str, _Lease] = {}
_lock = threading.Lock()


def _run_on_worker(job: _Job) -> JobResult:
    if job.version != __version__:
        return JobResult("error", message=f"A worker has graphcheck {__version__}, not {job.version}.")
    with _lock:
        lease = _leases.setdefault(job.run, _Lease(Slots(job.setup)))
        lease.busy += 1
        if lease.timer:
            lease.timer.cancel()
    try:
        return lease.slots.run(job.request, job.timeout)
    finally:
        with _lock:
            lease.busy -= 1
            if not lease.busy and job.run in _leases:
                lease.timer = threading.Timer(_IDLE_SECONDS, _release, (job.run,))
                lease.timer.daemon = True
                lease.timer.start()


def _release(run: str) -> None:
    with _lock:
        lease = _leases.pop(run, None)
    if lease:
        if lease.timer:
            lease.timer.cancel()
        lease.slots.close()
