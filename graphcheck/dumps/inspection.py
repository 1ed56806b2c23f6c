"""What `inspect` says of a dump and of one tensor, as plain data."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import io
import math
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck import files, layouts
from graphcheck.dumps.checks import NARROW
from graphcheck.dumps.dump import Dump, Entry, tried
from graphcheck.dumps.find import open_dump
from graphcheck.dumps.qnn import graph, shapes
from graphcheck.dumps.statistics import summarize
from graphcheck.errors import InputError
from graphcheck.layouts import Shape
from graphcheck.tensors.metrics import as_real

FORMAT = 1
BINS = 16
MOST_VALUES = 4096  # in JSON; --save has no limit
_LISTED = 5
_LEFT_OPEN = {
    "shape": "A file has no shape and no order, unless the graph of --onnx names it. --shape gives one.",
    "order": "The files do not say how their axes lie; from four axes on, channels were taken to be last.",
    "dtype": "Nothing names the dtype of the _native.raw files, so they are shown as bytes.",
    "scale": "The quantized _native.raw files are shown as integers, since they lack their scale.",
}


@dataclass(frozen=True)
class Shown:
    """One tensor, as the user asked for it."""

    whole: np.ndarray
    part: np.ndarray  # what the slice selects
    in_device_order: bool
    notices: list[str]


def opened(path: str, onnx: str | None, *, thoroughly: bool) -> Dump:
    """Open a dump, and say what its files leave open. Some damage shows only `thoroughly`, by reading all."""
    dump = open_dump(path)
    if onnx is not None and dump.arranged:
        raise InputError(
            f"--onnx gives shapes to a dump of bare files, and {path} has its own.", "leave it out."
        )
    dump = dump if onnx is None else graph.described(dump, onnx)
    dump = dump.but(entries=[*map(tried, dump.entries)]) if thoroughly else dump
    left_open = {entry.bare for entry in dump.results}
    dump.notices += [notice for bare, notice in _LEFT_OPEN.items() if bare in left_open]
    if dump.samples:
        dump.notices.append(
            f"This is the first of {1 + len(dump.samples)} samples; next is {dump.samples[0].path}."
        )
    return dump


def describe(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "role": entry.role,
        "op": entry.op,
        "modules": entry.modules,
        "source": entry.source,
        "shape": entry.shape,
        "dtype": entry.dtype_name,
        "layout": entry.layout,
        "device_shape": entry.stored_shape if entry.layout and (entry.load or entry.shape is None) else None,
        "statistics": entry.statistics,
        "file": entry.file,
    }


def listing(dump: Dump) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "dump": {"path": str(dump.path), "kind": dump.format, "precision": dump.precision},
        "notices": dump.notices,
        "gaps": [dataclasses.asdict(gap) for gap in dump.gaps],
        "tensors": [describe(entry) for entry in dump.entries],
    }


def find(dump: Dump, wanted: str) -> Entry:
    """Return the tensor with this name, number, file or module, or the one that a part or glob picks."""
    tests = (
        lambda i, entry: entry.name == wanted,
        lambda i, entry: str(i) == wanted,
        lambda i, entry: wanted in (entry.node, os.path.basename(entry.file)),
        lambda i, entry: wanted in _file_names(entry),
        lambda i, entry: wanted in entry.modules,
        lambda i, entry: wanted in entry.name or fnmatch.fnmatchcase(entry.name, wanted),
        lambda i, entry: wanted in os.path.basename(entry.file),
    )
    gone = [entry for entry in dump.unread if wanted in (entry.name, entry.node) and entry.role != "operand"]
    for test in tests:
        if gone and test is not tests[0]:
            break
        if found := [entry for i, entry in enumerate(dump.entries) if test(i, entry)]:
            found = [entry for entry in found if entry.role == "result"] or found
            if len(found) == 1:
                return found[0]
            names = ", ".join(entry.name for entry in found[:_LISTED]) + ", ..." * (len(found) > _LISTED)
            raise InputError(f"{wanted} fits {len(found)} tensors: {names}", "give one whole name.")
    for entry in gone or [entry for entry in dump.unread if wanted in entry.name]:
        assert entry.problem
        raise InputError(f"{entry.name} cannot be read: {entry.problem.cause}", entry.problem.next_step)
    close = difflib.get_close_matches(wanted, [entry.name for entry in dump.entries], 1)
    guess = f"did you mean {close[0]}? Or " if close else ""
    raise InputError(f"{dump.path} has no tensor {wanted}.", f"{guess}leave the name out to list them.")


def _file_names(entry: Entry) -> tuple[str, str]:
    """`<file>.output.0` is how CANN's own tools name a tensor."""
    name = os.path.basename(entry.file)
    return os.path.splitext(name)[0], ".".join([name, *entry.name.split(".")[-2:]])


def parse_shape(text: str) -> Shape:
    parts = re.split(r"[,x ]+", text.strip("()[], ").lower())
    if not all(re.fullmatch("[0-9]{1,12}", part) for part in parts):
        raise InputError(f"--shape {text} is not a shape.", "write it as 1,3,224,224.")
    return tuple(map(int, parts))


def with_shape(entry: Entry, shape: Shape | None, layout: str | None, groups: int | None) -> Entry:
    """Return an entry with what the user says of it, and its file does not."""
    if entry.bare not in ("shape", "order") or not (shape := shape or (layout and entry.shape) or None):
        _apply_shape(entry, shape, layout, groups)
        return entry
    name = layouts.canonical(layout) if layout else shapes.usual_layout(shape)
    name = None if name in layouts.HOST else name
    if math.prod(needed := layouts.device_shape(shape, name or "ND")) != math.prod(entry.stored_shape):
        cause = shapes.misfit(entry, f"{shape} takes {math.prod(needed)}").cause
        raise InputError(cause, "give the logical shape in torch's order.")
    return shapes.reshaped(entry, shape, name)


def _apply_shape(entry: Entry, shape: Shape | None, layout: str | None, groups: int | None) -> None:
    """Tell an entry what its file does not."""
    layout = layouts.canonical(layout) if layout else entry.layout
    groups = groups or entry.groups
    if layout is None and shape not in (None, entry.stored_shape):
        fitting = layouts.fitting(entry.stored_shape, shape or ())
        if len(fitting) != 1:
            raise InputError(
                f"{entry.name} has shape {entry.stored_shape} and names no layout; "
                f"{' and '.join(fitting) or 'no layout'} would make it from {shape}.",
                "check --shape, and give --layout.",
            )
        layout = fitting[0]
    if layout is None or layout in layouts.HOST:
        entry.layout = None
        return
    if shape is None and layout == entry.layout:
        return
    if shape is None and not layouts.pads(layout):
        shape = layouts.padded_shape(entry.stored_shape, layout)
    if shape is not None and not layouts.fits(entry.stored_shape, layout, shape, groups):
        largest = layouts.padded_shape(entry.stored_shape, layout)
        raise InputError(
            f"{entry.file} has shape {entry.stored_shape}, which is not {shape} in {layout}.",
            "give the logical shape in torch's order"
            + (f"; with its padding it is {largest}." if largest else "."),
        )
    entry.layout, entry.logical_shape, entry.groups = layout, shape, groups


def select(entry: Entry, raw: bool, slices: str | None) -> Shown:
    array, notices = entry.raw(), []
    if entry.layout and entry.logical_shape is not None:
        if dirty := layouts.dirty_padding(array, entry.layout, entry.logical_shape, entry.groups):
            notices.append(f"Non-zero padding: {dirty} positions. Padding is never compared.")
        if not raw:
            array = layouts.to_logical(array, entry.layout, entry.logical_shape, entry.groups)
    elif entry.layout and not raw:
        notices.append("The file has lost its logical shape, so this is device order. Give it with --shape.")
    device = bool(entry.layout) and (raw or entry.shape is None)
    return Shown(array, _sliced(array, slices) if slices else array, device, notices)


def _sliced(array: np.ndarray, text: str) -> np.ndarray:
    def index(part: str) -> Any:
        if part == "...":
            return ...
        return slice(*(int(n) if n.strip() else None for n in part.split(":"))) if ":" in part else int(part)

    try:
        return np.asarray(array[tuple(index(part.strip()) for part in text.strip("[], ").split(","))])
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(
            f"--slice {text} does not fit shape {array.shape}: {error}.", "write it as in numpy: 0,:3,2:4"
        ) from error


def details(shown: Shown) -> dict[str, Any]:
    """Return the whole tensor's statistics and histogram, and the selected values if they are few."""
    summary = summarize(shown.whole)
    histogram = None
    if "min" in summary:
        low, high = summary["min"], summary["max"]
        bins = BINS if high > low else 1
        counts, flat = np.zeros(bins, np.int64), shown.whole.reshape(-1)
        for start in range(0, flat.size, 1 << 20):
            with np.errstate(invalid="ignore"):  # a signalling NaN
                values = as_real(flat[start : start + (1 << 20)]).astype(np.float64)
            share = (values[np.isfinite(values)] / 2 - low / 2) / (
                (high / 2 - low / 2) or 1
            )  # halved: no overflow
            counts += np.bincount((share * bins).astype(int).clip(0, bins - 1), minlength=bins)
        edges = [low * (1 - i / bins) + high * (i / bins) for i in range(bins + 1)]
        histogram = {"edges": edges, "counts": counts.tolist()}
    part = as_real(shown.part) if shown.part.dtype.kind not in "biu" else shown.part
    return {
        "order": "device" if shown.in_device_order else "logical",
        "statistics": {**summary, "zeros": shown.whole.size - layouts.nonzero(shown.whole)},
        "histogram": histogram,
        "values": part.tolist() if 0 < part.size <= MOST_VALUES else None,
    }


def save(path: str, array: np.ndarray) -> None:
    """Write a `.npy` file whose header ends in our mark, as a comment, so that it may be written again."""
    array = array.astype(np.float32) if array.dtype.name in NARROW else array
    described = {
        "descr": np.lib.format.dtype_to_descr(array.dtype),
        "fortran_order": False,
        "shape": array.shape,
    }
    header = f"{described} # {files.MARK}"
    header += " " * (-(len(header) + 11) % 64) + "\n"
    stream = io.BytesIO()
    stream.writelines(
        [np.lib.format.magic(1, 0), len(header).to_bytes(2, "little"), header.encode(), array.tobytes()]
    )
    files.write_atomically(path, stream.getvalue())
