"""`graphcheck inspect`."""

from __future__ import annotations

import click

from graphcheck.cli.common import EXIT_STATUS, Outcome, reporting
from graphcheck.errors import InputError


@click.command("inspect")
@click.argument("path")
@click.argument("name", required=False)
@click.option("--slice", "slices", metavar="INDEX", help="The part to show or save, as in numpy: 0,:3,2:4")
@click.option("--raw", is_flag=True, help="Keep the device's order and padding.")
@click.option("--shape", metavar="N,C,H,W", help="The logical shape, where the file has lost it.")
@click.option("--layout", metavar="NAME", help="The device layout, where the file does not name it.")
@click.option("--groups", type=click.IntRange(1), metavar="N", help="The groups of a weight in FRACTAL_Z.")
@click.option(
    "--onnx", metavar="FILE", help="The graph that gives qnn-net-run's files their order and shapes."
)
@click.option("--strict", is_flag=True, help="Read every tensor of a list, and fail if one cannot be read.")
@click.option("--save", metavar="F.npy", help="Write the tensor as a .npy file.")
@reporting
def command(
    path: str,
    name: str | None,
    slices: str | None,
    raw: bool,
    shape: str | None,
    layout: str | None,
    groups: int | None,
    onnx: str | None,
    strict: bool,
    save: str | None,
) -> Outcome:
    """List a dump of any known format, or show one tensor.

    NAME is a tensor's name, a part of it, its module, or its number in the list.
    """
    from graphcheck.dumps import inspection
    from graphcheck.report.inspection import listing_text, tensor_text

    dump = inspection.opened(path, onnx, thoroughly=strict and name is None)
    wants_values = any((slices, raw, shape, layout, groups, save))
    if name is None and not wants_values and not (path.endswith(".npy") and len(dump.entries) == 1):
        listing, status = (
            inspection.listing(dump),
            EXIT_STATUS["mismatch" if strict and dump.unread else "pass"],
        )
        return Outcome(listing, lambda console: click.echo(listing_text(listing), console.file), status)
    only = dump.results or dump.entries
    if name is None and len(only) != 1:
        raise InputError(f"{path} holds {len(dump.entries)} tensors.", "add the name of one, after the path.")
    entry = only[0] if name is None else inspection.find(dump, name)
    entry = inspection.with_shape(entry, inspection.parse_shape(shape) if shape else None, layout, groups)
    tensor, values = inspection.describe(entry), None
    if entry.load or wants_values:
        shown = inspection.select(entry, raw, slices)
        if save and shown.in_device_order and not raw:
            raise InputError(
                f"{entry.file} has lost its logical shape.", "give --shape, or --raw for device order."
            )
        if save:
            inspection.save(save, shown.part)
        tensor, values = tensor | inspection.details(shown), shown.part
        dump.notices += shown.notices
    document = {"format": inspection.FORMAT, "notices": dump.notices, "tensor": tensor}
    return Outcome(document, lambda console: click.echo(tensor_text(document, values, slices), console.file))
