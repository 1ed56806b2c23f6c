"""Runs a plan's jobs, here or on a cluster."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from graphcheck.errors import InputError
from graphcheck.jobs import JobResult, Runner
from graphcheck.jobs.runner import PRELOAD
from graphcheck.loading import specs
from graphcheck.results import Comparison
from graphcheck.runtime import default_build
from graphcheck.zoo import job as inside
from graphcheck.zoo import shipping
from graphcheck.zoo.plan import ZooJob

Result = dict[str, Any]  # what `job.check` returns

# Files wait in our memory and in the scheduler's until their job has run.
_BYTES_IN_FLIGHT = 1 << 30


def make_runner(jobs: list[ZooJob], *, parallel: int = 1, scheduler: str | None = None) -> Runner:
    """Return a runner whose servers have prepared what several of these jobs need."""
    if scheduler is None and any("ep" in job.options and not job.options.get("ep_python") for job in jobs):
        default_build.provide()  # here, where the user is told, and no job's time runs
    warm_up = None
    if sum(map(_uses_hubs, jobs)) > 1:
        warm_up = inside.warm_up_with_hubs
    elif len(jobs) > 1:
        warm_up = inside.warm_up
    return Runner(
        jobs=parallel, scheduler=scheduler, preload=(*PRELOAD, "graphcheck.pipeline"), warm_up=warm_up
    )


def _uses_hubs(job: ZooJob) -> bool:
    file = specs.file_of(job.model)[0]
    if module := specs.module_of(job.model):
        return module.partition(".")[0] in inside.HUB_PACKAGES
    return file is None or (file.suffix == ".py" and bool(shipping.mentions(file)[0] & inside.HUB_PACKAGES))


def run(runner: Runner, jobs: list[ZooJob], *, ship: bool = False) -> Iterator[tuple[ZooJob, Result]]:
    """Yield each job with its result, as they finish."""
    waiting = collections.deque(jobs)
    running: dict[int, tuple[ZooJob, int]] = {}
    in_flight = 0
    while waiting or running:
        while waiting and in_flight < _BYTES_IN_FLIGHT:
            job = waiting.popleft()
            try:
                parcel = shipping.pack(job) if ship else None
            except (InputError, OSError) as error:
                yield job, _failure(str(error))
                continue
            size = sum(map(len, parcel["contents"].values())) if parcel else 0
            payload = {"model": job.model, "options": job.options, "parcel": parcel, "folder": job.folder}
            running[runner.submit(inside.check, payload, timeout=job.timeout, resources=job.resources)] = (
                job,
                size,
            )
            in_flight += size
        if running:
            number, outcome = next(runner.results())
            job, size = running.pop(number)
            in_flight -= size
            yield job, _result(outcome)


def _result(outcome: JobResult) -> Result:
    message = outcome.message
    if outcome.status == "timeout":
        message += "\nNext: if it is only slow, give a longer --timeout, or `timeout` in the manifest."
    result = outcome.value if outcome.ok else _failure(message)
    result["summary"]["seconds"] = round(outcome.seconds, 2)
    return result


def _failure(message: str) -> Result:
    return {"summary": inside.summarize(Comparison("error", error=message)), "page": None}
