"""`graphcheck diff`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import click

from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.cli.flags import flags, to_options


@click.command("diff")
@click.argument("reference", metavar="A")
@click.argument("candidate", metavar="B")
@click.option(
    "--onnx", metavar="FILE", help="The graph that gives qnn-net-run's files their order and shapes."
)
@flags("precision", "rtol", "atol", "strict", "html", "junit")
@reporting
def command(reference: str, candidate: str, html: str | None, junit: str | None, **arguments: Any) -> Outcome:
    """Find where two dumps first differ.

    A is the reference. Each may be in any known format and layout, with values or only statistics.
    """
    from graphcheck.dumps import open_dump
    from graphcheck.dumps.diff import diff_all
    from graphcheck.report import saving, terminal

    options = dataclasses.replace(to_options(arguments), pictures=html is not None)
    comparison = diff_all(open_dump(reference), open_dump(candidate), options)
    save = functools.partial(saving.save, comparison, html, junit)
    show = functools.partial(terminal.show, comparison)
    return Outcome(comparison.to_dict(), show, EXIT_STATUS[comparison.verdict], save)
