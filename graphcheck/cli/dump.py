"""`graphcheck dump`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from graphcheck.cli.common import Outcome, reporting
from graphcheck.cli.flags import flags, to_options
from graphcheck.report.console import printable


@click.command("dump")
@click.argument("model")
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, or an earlier dump.")
@click.option(
    "--side",
    type=click.Choice(("torch", "onnx", "both"), case_sensitive=False),
    help="Default torch, or onnx with --onnx or --ep. With both: DIR/torch and DIR/onnx.",
)
@click.option("--layout", metavar="NAME", help="Write a device layout, such as NC1HWC0.")
@click.option(
    "--only", metavar="PATTERN", multiple=True, help="A module, or a glob of names, modules or ops."
)
@click.option("--stats", is_flag=True, help="Keep statistics and no values.")
@flags(
    "onnx",
    "ep",
    "ep_options",
    "ep_python",
    "opt_level",
    "exporter",
    "opset",
    "inputs",
    "arg",
    "weights",
    "seed",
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

    # Both are checked before torch is imported, which takes seconds.
    writer.check_destination(Path(out))
    layout = layouts.canonical(layout) if layout else None
    from graphcheck import dump_command

    if side is None:
        on_onnx = ("onnx", "ep", "opt_level", "exporter", "opset")
        side = "onnx" if model.lower().endswith(".onnx") or any(map(arguments.get, on_onnx)) else "torch"
    sides = writer.SIDES if side == "both" else (side,)
    optimized = arguments["opt_level"] not in (None, "none")
    request = dump_command.DumpRequest(Path(out), sides, layout, only, not stats, optimized)
    document = dump_command.dump(model, to_options(arguments), request)

    def show(console: Any) -> None:
        for written in document["sides"]:
            what = "statistics of " * stats + f"{written['tensors']} tensors"
            console.print(printable(f"{written['side']}: {what} in {written['path']}"), soft_wrap=True)
        for notice in document["notices"]:
            console.print(f"note: {printable(notice)}", soft_wrap=True)

    return Outcome(document, show)
