"""Finds out which backends run here, by loading each one and its converter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphcheck import backend_registry
from graphcheck.backends.client import BackendWorker, DriverError
from graphcheck.errors import ProviderError, RunError
from graphcheck.files import StrPath
from graphcheck.runtime.client import Workers


@dataclass(frozen=True)
class RuntimeState:
    """Whether one backend runs its files, and whether it converts."""

    name: str
    available: bool
    converts: bool = False
    version: str | None = None
    suffixes: Sequence[str] = ()
    reason: str | None = None  # why it does not run, or else why it does not convert
    how: str | None = None
    missing: bool = False  # it is not installed, as opposed to one that fails to load


def survey(names: Sequence[str], python: StrPath | None, device: str | None) -> list[RuntimeState]:
    """Return the state of each backend. They load side by side, each in a process of its own."""
    states: dict[str, RuntimeState] = {}
    started: dict[str, BackendWorker] = {}
    with Workers() as workers:
        for name in names:
            try:
                backend = backend_registry.find(name)
            except RunError as error:
                states[name] = RuntimeState(name, False, reason=error.cause, how=error.next_step)
                continue
            assert backend is not None
            started[name] = BackendWorker.among(workers, backend, python, device)
            started[name].expect_conversion()
        states |= {name: _state_of(name, worker) for name, worker in started.items()}
    return [states[name] for name in names]


def _state_of(name: str, worker: BackendWorker) -> RuntimeState:
    backend = worker.backend
    version = None
    try:
        version = worker.version
        worker.require_converter()
    except ProviderError as error:
        is_missing = isinstance(error, DriverError) and error.kind == ModuleNotFoundError.__name__
        return RuntimeState(
            name,
            available=version is not None,
            version=version,
            suffixes=backend.suffixes,
            reason=error.cause,
            how=backend.install if is_missing else error.next_step,
            missing=is_missing and version is None,
        )
    return RuntimeState(name, True, backend.converts, version, backend.suffixes)
