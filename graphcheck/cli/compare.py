"""`graphcheck compare`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import click

from graphcheck import collector
from graphcheck.cli import supervise
from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.cli.flags import FLAGS, flags, to_options


@click.command("compare")
@click.argument("model")
@flags(*FLAGS)
@reporting
def command(model: str, html: str | None, junit: str | None, **arguments: Any) -> Outcome:
    """Name the layer of MODEL that converted wrongly.

    MODEL is model.py (with get_model and get_inputs), model.py:Name, package.module:Name, hf:ID, timm:NAME,
    torchvision:NAME, model.pt2 or model.onnx.
    """
    from graphcheck import preflight
    from graphcheck.loading import specs
    from graphcheck.report import next_command, saving, terminal
    from graphcheck.runtime.client import Workers

    options = dataclasses.replace(to_options(arguments), pictures=html is not None)
    with Workers() as workers:
        kind = preflight.begin(model, options, workers)
        if specs.on_hub(model):  # whereas a model file may write the candidate as it runs
            kind.look_ahead()
        with collector.seldom():
            from graphcheck import pipeline
            from graphcheck.loading import models

            subject = models.load(model, options)
            supervise.keep_loaded()
        comparison = pipeline.compare(subject, options, kind=kind)
    comparison = next_command.with_next(comparison, model, options)
    show = functools.partial(terminal.show, comparison)
    save = functools.partial(saving.save, comparison, html, junit)
    return Outcome(comparison.to_dict(), show, EXIT_STATUS[comparison.verdict], save)
