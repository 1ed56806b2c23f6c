"""`graphcheck compare`."""

from __future__ import annotations

import dataclasses
import itertools
import os
from typing import Any

import click

from graphcheck import collector
from graphcheck.cli import supervise
from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.cli.flags import FLAGS, flags, to_options
from graphcheck.files import command_line
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.report.console import printable
from graphcheck.report.destinations import OUTPUTS
from graphcheck.results import Comparison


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
    from graphcheck.report import saving, terminal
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
    saving.save(comparison, html, junit)
    fix = _fix_command(comparison, options)

    def show(console: Any) -> None:
        terminal.show(comparison, console)
        if fix:
            console.print(f"\nTo search for a file that passes:\n  {printable(fix)}", soft_wrap=True)

    return Outcome(comparison.to_dict(), show, EXIT_STATUS[comparison.verdict])


def _fix_command(comparison: Comparison, options: Options) -> str | None:
    """Return this call as one of `fix`, less its reports. It repairs only ONNX."""
    is_onnx = options.runtime == ONNXRUNTIME and not options.dump
    if comparison.verdict != "mismatch" or not comparison.findings or not is_onnx:
        return None
    context, words = click.get_current_context(), ["graphcheck", "fix"]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if parameter.name in (*OUTPUTS, "json_path", "debug", "runtime") or value is None:
            continue
        if value is False:
            words += parameter.secondary_opts  # such as --no-probe
            continue
        flag = parameter.opts[:1] if isinstance(parameter, click.Option) else []
        for each in value if isinstance(value, tuple) else [value]:
            words += flag if each is True else [*flag, str(each)]
    several = len({binding.file for binding in comparison.bindings}) > 1
    suffix = "" if several or os.path.isdir(options.onnx or "") else ".onnx"  # a folder for a folder
    names = (f"fixed{number or ''}{suffix}" for number in itertools.count())
    return command_line([*words, "--out", next(name for name in names if not os.path.exists(name))])
