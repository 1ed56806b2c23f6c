"""`graphcheck providers`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from graphcheck import backend_registry
from graphcheck.cli.common import Outcome, reporting
from graphcheck.cli.flags import flags, to_options
from graphcheck.errors import InputError
from graphcheck.options import Options

_FORMAT = 1


@click.command("providers")
@click.argument("words", nargs=-1, metavar="[install NAME...]")
@click.option("--ep", metavar="NAME", multiple=True, help="Try only this one; status 3 if it does not run.")
@click.option(
    "--runtime", "runtimes", type=str.lower, metavar="NAME", multiple=True, help="Likewise, such as litert."
)
@flags("ep_options", "ep_python", "device", "runtime_python")
@reporting
def command(
    words: tuple[str, ...],
    runtimes: tuple[str, ...],
    device: str | None,
    runtime_python: str | None,
    **arguments: Any,
) -> Outcome:
    """Say which providers and runtimes run here, or install one.

    `graphcheck providers install cuda` (or openvino, litert, ...) puts it in a folder of graphcheck's own,
    where --ep and --runtime find it. Your environment is not changed.
    """
    from graphcheck.runtime.providers import TABLE

    for name in runtimes:
        if name not in backend_registry.names():
            known = ", ".join(backend_registry.names())
            raise InputError(f"There is no runtime {name} to try.", f"choose one of {known}.")
    options = to_options(arguments)
    is_asked = bool(arguments["ep"] or runtimes)
    if words:
        names_others = is_asked or options.ep_python or runtime_python
        if words[0] != "install" or len(words) == 1 or names_others:
            raise InputError(
                "providers takes either `install NAME`, or options that say what to try.",
                "write it as in `graphcheck providers install cuda` or `graphcheck providers --ep cuda`.",
            )
        return _install(words[1:], options, device)

    names = arguments["ep"] if is_asked else [entry.short for entry in TABLE]
    outcome = _survey(
        names, runtimes if is_asked else backend_registry.names(), options, runtime_python, device
    )
    running = [row["available"] for row in outcome.document["providers"] + outcome.document["runtimes"]]
    is_enough = all(running) if is_asked else any(running)
    return dataclasses.replace(outcome, status=0 if is_enough else 3)


def _install(names: Sequence[str], options: Options, device: str | None) -> Outcome:
    """The status is 0 even if one does not run yet, since an image is often built where there is no GPU."""
    from graphcheck import provisioning
    from graphcheck.report.providers import show_installed

    wanted = [each for name in dict.fromkeys(names) for each in provisioning.wanted_for(name)]
    for each in wanted:
        provisioning.install(each)
    providers = [each.name for each in wanted if each.is_provider]
    runtimes = [each.name for each in wanted if not each.is_provider]
    outcome = _survey(providers, runtimes, options, None, device)

    def show(console: Any) -> None:
        show_installed(wanted, console)
        outcome.show(console)

    return dataclasses.replace(outcome, show=show)


def _survey(
    names: Sequence[str], runtimes: Sequence[str], options: Options, python: str | None, device: str | None
) -> Outcome:
    from graphcheck.backends import survey as backends
    from graphcheck.report.providers import show
    from graphcheck.runtime.providers import named_by
    from graphcheck.runtime.survey import survey

    providers = survey([named_by(options, name) for name in names])
    states = backends.survey(runtimes, python, device)
    document = {
        "format": _FORMAT,
        "providers": [dataclasses.asdict(row) for row in providers],
        "runtimes": [dataclasses.asdict(row) for row in states],
    }
    return Outcome(document, lambda console: show(providers, states, console))
