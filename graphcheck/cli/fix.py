"""`graphcheck fix`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

import click

from graphcheck import collector
from graphcheck.cli import supervise
from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.cli.flags import FLAGS, flags, to_options
from graphcheck.repair import request


@click.command("fix")
@click.argument("model")
@click.option("--out", metavar="PATH", required=True, help="The ONNX file to write; for a folder, a folder.")
@click.option("--max-size", type=float, metavar="MB", help="The most that the result may take.")
@click.option(
    "--time-limit",
    type=float,
    default=request.SECONDS,
    metavar="SECONDS",
    help=f"For the search (default {request.SECONDS}). All else gets twice that, and at least 30.",
)
@click.option("--against", metavar="PATH", help="Repair this ONNX file or folder, as with --onnx.")
@flags(*(name for name in FLAGS if name not in ("against", "dump", "runtime", "device", "save")))
@reporting
def command(
    model: str,
    out: str,
    max_size: float | None,
    time_limit: float,
    html: str | None,
    junit: str | None,
    **arguments: Any,
) -> Outcome:
    """Write an ONNX file of MODEL that passes compare.

    It repairs a conversion bug, or brings an int8, int4 or fp16 file within --max-error or a --metric bound.
    MODEL and the other options are those of compare. With no repair, nothing is written and the status is 1.
    """
    from graphcheck import preflight
    from graphcheck.report import saving, terminal
    from graphcheck.runtime import default_build
    from graphcheck.runtime.client import Workers

    options = dataclasses.replace(to_options(arguments), pictures=html is not None)
    asked = request.FixRequest(Path(out), time_limit, max_size)
    asked.check(model, options)
    with Workers() as workers:
        preflight.begin(model, options, workers)
        default_build.imported()  # whose quantizer `run` imports
        with collector.seldom():
            from graphcheck.loading import models
            from graphcheck.repair import run

            subject = models.load(model, options)
            supervise.keep_loaded()
        comparison = run.fix(subject, options, asked, workers)
    show = functools.partial(terminal.show, comparison)
    save = functools.partial(saving.save, comparison, html, junit)
    return Outcome(comparison.to_dict(), show, EXIT_STATUS[comparison.verdict], save)
