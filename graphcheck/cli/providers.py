"""`graphcheck providers`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from graphcheck.cli.common import Outcome, reporting
from graphcheck.cli.flags import flags, to_options

_FORMAT = 1


@click.command("providers")
@click.option("--ep", metavar="NAME", multiple=True, help="Try only this one; status 3 if it does not run.")
@flags("ep_options", "ep_python")
@reporting
def command(**arguments: Any) -> Outcome:
    """Say which providers run here, and how to get the others."""
    from graphcheck.report.providers import show
    from graphcheck.runtime.providers import TABLE, resolve
    from graphcheck.runtime.survey import survey

    options, asked = to_options(arguments), arguments["ep"]
    names = asked or [entry.short for entry in TABLE]
    found = survey([resolve(name, options.ep_options, options.ep_python) for name in names])
    enough = all if asked else any
    return Outcome(
        {"format": _FORMAT, "providers": [dataclasses.asdict(row) for row in found]},
        lambda console: show(found, console),
        0 if enough(row.available for row in found) else 3,
    )
