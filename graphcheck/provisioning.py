"""`providers install`: gets a provider or a runtime into an environment of graphcheck's own."""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck import backend_registry, progress
from graphcheck.backends.client import environment_of
from graphcheck.errors import InputError, ProviderError
from graphcheck.runtime import default_build, providers
from graphcheck.runtime.environments import Environment, InstallError


@dataclass(frozen=True)
class Wanted:
    """One environment to make, and the option that then finds it."""

    name: str
    is_provider: bool  # for --ep, and otherwise for --runtime
    environment: Environment
    requirements: tuple[str, ...]


def wanted_for(name: str) -> list[Wanted]:
    """Return what a name stands for. `openvino` is both a runtime and a provider."""
    name = name.strip().lower()
    backend = backend_registry.find(name)
    entry = providers.known(name)
    wanted = []
    if backend and backend.requirements:
        wanted.append(Wanted(name, False, environment_of(backend), backend.requirements))
    if entry and entry.environment:
        wanted.append(Wanted(entry.short, True, entry.environment, entry.requirements()))
    if wanted:
        return wanted

    if backend:
        raise ProviderError(f"graphcheck cannot install {name}.", f"run `{backend.install}`.")
    if entry:
        raise ProviderError(f"PyPI has no package for {name}.", f"{entry.needs}.")
    names = [entry.short for entry in providers.TABLE if entry.package] + list(backend_registry.BUILT_IN)
    raise InputError(
        f"There is no provider or runtime {name!r} to install.",
        f"choose one of {', '.join(dict.fromkeys(names))}.",
    )


def install(wanted: Wanted) -> None:
    """Make its environment, unless that is there."""
    progress.step(f"installing {' '.join(wanted.requirements)} into {wanted.environment.folder}")
    try:
        wanted.environment.install(wanted.requirements)
    except InstallError as error:
        raise InstallError(f"{wanted.name} was not installed. {error.cause}", error.next_step) from error
    if wanted.is_provider:
        default_build.provide()  # a fault's stage is found on the CPU, perhaps with no network by then
