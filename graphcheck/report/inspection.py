"""Prints what `inspect` found. Plain lines, since a rich table of 10,000 rows takes seconds."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcheck.report.console import printable

_BAR = 40
_WIDEST = 72  # a longer name pushes its own row out, and not the whole column


def listing_text(document: dict[str, Any]) -> str:
    dump, tensors = document["dump"], document["tensors"]
    rows = [("#", "name", "role", "dtype", "shape", "layout", "min", "max", "op", "module", "source")]
    for number, tensor in enumerate(tensors):
        recorded = tensor["statistics"] or {}
        low, high = (f"{recorded[key]:.4g}" if key in recorded else "" for key in ("min", "max"))
        shape = "?" if tensor["shape"] is None else _shape(tensor["shape"])
        place = (tensor["op"], ", ".join(tensor["modules"]), tensor["source"] or "")
        rows.append(
            (
                str(number),
                tensor["name"],
                tensor["role"],
                tensor["dtype"],
                shape,
                _layout(tensor),
                low,
                high,
                *place,
            )
        )
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [min(max(map(len, column)), _WIDEST) for column in columns]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    count = f"{len(tensors)} tensor{'s' * (len(tensors) != 1)}"
    title = printable(f"{dump['path']}: {dump['kind']} dump, {count}, {dump['precision']}")
    gaps = [printable(f"not read: {gap['what']}: {gap['why']}") for gap in document["gaps"]]
    return "\n".join([title, *table, *gaps, *_notes(document)])


def tensor_text(document: dict[str, Any], values: np.ndarray | None, slices: str | None) -> str:
    tensor = document["tensor"]
    shape = "unknown" if tensor["shape"] is None else _shape(tensor["shape"])
    numbers = ", ".join(f"{key} {value:.6g}" for key, value in (tensor["statistics"] or {}).items())
    padded = tensor.get("order") == "device" and "with padding: "
    facts = {
        "tensor": f"{tensor['dtype']} {shape}, {tensor['role']}",
        "layout": _layout(tensor),
        "op": tensor["op"],
        "module": ", ".join(tensor["modules"]),
        "source": tensor["source"],
        "file": tensor["file"],
        "statistics": numbers and f"{padded or ''}{numbers}",
    }
    lines = [printable(tensor["name"])]
    lines += [printable(f"  {label:<11}{text}") for label, text in facts.items() if text]
    if histogram := tensor.get("histogram"):
        edges, most = histogram["edges"], max(histogram["counts"])
        lines += ["", "histogram"]
        for low, high, count in zip(edges, edges[1:], histogram["counts"], strict=False):
            lines.append(
                f"  {low:>10.4g} to {high:<10.4g} {count:>9} {'#' * -(-count * _BAR // most)}".rstrip()
            )
    if values is not None:
        lines += ["", *_values(values, slices, tensor["order"])]
    return "\n".join([*lines, *_notes(document)])


def _values(values: np.ndarray, slices: str | None, order: str) -> list[str]:
    most = 4096 if slices else 64
    if not slices and values.ndim > 2 and values.size > most:
        slices, values = ",".join("0" * (values.ndim - 2)), values[(0,) * (values.ndim - 2)]
    if values.dtype.kind not in "biuc" and values.dtype.itemsize < 4:
        values = values.astype(np.float32)
    text = np.array2string(values, max_line_width=118, precision=4, threshold=most, edgeitems=4)
    return [
        printable(f"values{f' [{slices}]' if slices else ''}, {_shape(values.shape)}, in {order} order"),
        text,
    ]


def _shape(shape: tuple[int, ...]) -> str:
    return f"({','.join(map(str, shape))})"


def _layout(tensor: dict[str, Any]) -> str:
    device = f" {_shape(tensor['device_shape'])}" if tensor["device_shape"] else ""
    return f"{tensor['layout'] or ''}{device}"


def _notes(document: dict[str, Any]) -> list[str]:
    return [f"note: {printable(notice)}" for notice in document["notices"]]
