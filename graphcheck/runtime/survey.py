"""Finds out which providers run here, by loading each one."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from graphcheck.errors import ProviderError
from graphcheck.runtime import default_build
from graphcheck.runtime.client import Workers
from graphcheck.runtime.providers import Provider

_AT_ONCE = 4


@dataclass(frozen=True)
class Availability:
    """Whether one provider loads."""

    name: str
    provider: str
    available: bool
    precision: str
    compiles: bool
    onnxruntime: str | None = None
    reason: str | None = None
    how: str | None = None
    notices: list[str] = field(default_factory=list)
    missing: bool = False  # this onnxruntime has no such provider, as opposed to one that fails to load
    folder: str | None = None  # of its onnxruntime, if graphcheck installed that


def survey(providers: Sequence[Provider]) -> list[Availability]:
    """Load each provider in a process of its own. Being listed by onnxruntime proves nothing."""
    if any(provider.python is None for provider in providers):
        default_build.provide()  # once, and not in each thread
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(_load, providers))


def _load(provider: Provider) -> Availability:
    names, traits = (provider.short, provider.name), (provider.precision, provider.compiles)
    with Workers() as workers:
        worker = workers.get(provider)
        try:
            return Availability(
                *names, True, *traits, worker.version, notices=worker.notices, folder=worker.own_folder
            )
        except ProviderError as error:
            return Availability(
                *names, False, *traits, reason=error.cause, how=error.next_step, missing=worker.is_missing
            )
