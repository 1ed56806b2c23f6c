"""`graphcheck dump`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from graphcheck.cli.common import Outcome, reporting
from graphcheck.cli.flags import flags, to_options
from graphcheck.options import ONNXRUNTIME
from graphcheck.report.console import printable

_OF_A_CANDIDATE = ("onnx", "against", "runtime", "ep", "opt_level", "exporter", "opset")


@click.command("dump")
@click.argument("model")
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, or an earlier dump.")
@click.option(
    "--side",
    type=click.Choice(("torch", "onnx", "candidate", "both"), case_sensitive=False),
    help="The model (torch) or the candidate, which is the default once an option names it. "
    "With both: DIR/torch and DIR/onnx, or DIR/candidate for another runtime.",
)
@click.option("--layout", metavar="NAME", help="Write a device layout, such as NC1HWC0.")
@click.option(
    "--only", metavar="PATTERN", multiple=True, help="A module, or a glob of names, modules or ops."
)
@click.option("--stats", is_flag=True, help="Keep statistics and no values.")
@flags(
    "onnx",
    "against",
    "runtime",
    "device",
    "runtime_python",
    "precision",
    "ep",
    "ep_options",
    "ep_python",
    "custom_ops",
    "opt_level",
    "exporter",
    "opset",
    "inputs",
    "arg",
    "weights",
    "seed",
    "timeout",
    "no_cache",
)
@reporting
def command(
    model: str,
    out: str,
    side: str | None,
    layout: str | None,
    only: tuple[str, ...],
    stats: bool,
    **arguments: Any,
) -> Outcome:
    """Write every layer's tensor as .npy files, with a manifest."""
    from graphcheck import layouts
    from graphcheck.dumps import writer

    layout = layouts.canonical(layout) if layout else None
    options = to_options(arguments)
    if side is None:
        names_a_candidate = model.lower().endswith(".onnx") or any(map(arguments.get, _OF_A_CANDIDATE))
        side = "candidate" if names_a_candidate else "torch"
    other_side = "onnx" if options.runtime == ONNXRUNTIME else "candidate"
    sides = {"torch": ("torch",), "both": ("torch", other_side)}.get(side, (other_side,))
    optimized = arguments["opt_level"] not in (None, "none")
    with writer.staged(Path(out), sides) as folders:  # before torch is imported, which takes seconds
        from graphcheck import dump_command

        request = dump_command.DumpRequest(Path(out), sides, layout, only, not stats, optimized)
        document = dump_command.dump_into(folders, model, options, request)

    def show(console: Any) -> None:
        for written in document["sides"]:
            what = "statistics of " * stats + f"{written['tensors']} tensors"
            console.print(printable(f"{written['side']}: {what} in {written['path']}"), soft_wrap=True)
        for notice in document["notices"]:
            console.print(f"note: {printable(notice)}", soft_wrap=True)

    return Outcome(document, show)
