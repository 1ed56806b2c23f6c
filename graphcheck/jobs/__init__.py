"""Isolated jobs, on this machine or on a Dask cluster: a crash, hang or out-of-memory kill costs one job."""

from graphcheck.jobs.runner import Runner
from graphcheck.jobs.server import Spoiled
from graphcheck.jobs.slots import JobResult

__all__ = ["JobResult", "Runner", "Spoiled"]
