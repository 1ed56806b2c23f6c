"""`graphcheck providers`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from graphcheck import backend_registry
from graphcheck.cli.common import Outcome, reporting
from graphcheck.cli.flags import flags, to_options
from graphcheck.errors import InputError

_FORMAT = 1


@click.command("providers")
@click.option("--ep", metavar="NAME", multiple=True, help="Try only this one; status 3 if it does not run.")
@click.option(
    "--runtime", "runtimes", type=str.lower, metavar="NAME", multiple=True, help="Likewise, such as litert."
)
@flags("ep_options", "ep_python", "device", "runtime_python")
@reporting
def command(
    runtimes: tuple[str, ...], device: str | None, runtime_python: str | None, **arguments: Any
) -> Outcome:
    """Say which providers and runtimes run here, and how to get the others."""
    from graphcheck.backends import survey as backends
    from graphcheck.report.providers import show
    from graphcheck.runtime.providers import TABLE, resolve
    from graphcheck.runtime.survey import survey

    for name in runtimes:
        if name not in backend_registry.names():
            known = ", ".join(backend_registry.names())
            raise InputError(f"There is no runtime {name} to try.", f"choose one of {known}.")
    options = to_options(arguments)
    is_asked = bool(arguments["ep"] or runtimes)
    names = arguments["ep"] if is_asked else [entry.short for entry in TABLE]
    providers = survey([resolve(name, options.ep_options, options.ep_python) for name in names])
    states = backends.survey(runtimes if is_asked else backend_registry.names(), runtime_python, device)

    running = [row.available for row in providers] + [row.available for row in states]
    return Outcome(
        {
            "format": _FORMAT,
            "providers": [dataclasses.asdict(row) for row in providers],
            "runtimes": [dataclasses.asdict(row) for row in states],
        },
        lambda console: show(providers, states, console),
        0 if (all(running) if is_asked else any(running)) else 3,
    )
