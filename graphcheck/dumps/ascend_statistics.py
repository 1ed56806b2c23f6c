"""Ascend's statistics: a CSV file for each op from CANN, or one `statistic.csv` from MindSpore or msprobe."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from graphcheck.dumps import ascend, checks, tables
from graphcheck.dumps.dump import Dump, Entry, Run, attempt, set_layout, unread
from graphcheck.errors import InputError

_PEEK = 1024  # the header, and any title above it
_SPELLINGS = {"io": "inputoutput", "index": "slot", "l2normvalue": "l2norm"}
_OF_TENSOR = {"inputoutput": "Input/Output", "slot": "Slot", "datatype": "Data Type", "shape": "Shape"}
_OF_OP = {"optype": "Op Type", "opname": "Op Name", "timestamp": "Timestamp"}
_STATISTICS = {"minvalue": "min", "maxvalue": "max", "avgvalue": "mean", "l2norm": "norm"}
_COUNTS = {"nan": ("nancount",), "inf": ("negativeinfcount", "positiveinfcount")}
_DTYPES = {"float": "float32", "double": "float64", "bf16": "bfloat16"}
_NOT_GIVEN = ("", "-", "null", "n/a", "none")


def runs(folder: str, names: list[str]) -> list[Run]:
    files = ascend.full_names(folder, [name for name in names if name.lower().endswith(".csv")])
    of_ops = {n: full for n, full in files.items() if not isinstance(full, str) or ascend.op_of(full[:-4])}
    if any(b"input/output" in _head(folder, name) for name in of_ops):
        return [Run(folder, lambda: _read_ops(folder, of_ops))]
    return [
        Run(os.path.join(folder, name), functools.partial(_read_whole, folder, name))
        for name in files
        if name.lower() == "statistic.csv" or re.search(rb"op.?name.*data.?size", _head(folder, name))
    ]


def _head(folder: str, name: str) -> bytes:
    return checks.head(os.path.join(folder, name), _PEEK).lower()


def _read_whole(folder: str, name: str) -> Dump:
    file = checks.inside(folder, name)
    return Dump("mindspore", Path(file), ascend.in_order(_tensors(file, None)))


def _read_ops(folder: str, files: dict[str, str | InputError]) -> Dump:
    tensors: list[ascend.AscendTensor] = []
    lost = []
    for name, full in files.items():
        if isinstance(full, InputError):
            lost.append(unread(name, full))
        elif op := ascend.op_of(full[:-4]):
            try:
                tensors += _tensors(checks.inside(folder, name), op)
            except InputError as error:
                tensors.append(ascend.placed(unread(name, error), op, "output", "0"))
    return Dump("cann", Path(folder), [*ascend.in_order(tensors), *lost])


def _tensors(file: str, op: ascend.AscendOp | None) -> Iterator[ascend.AscendTensor]:
    """Read a table. Without an `op`, each row names its own."""
    table = tables.read(file)
    header, lines = _split(table, file, _OF_TENSOR if op else _OF_OP | _OF_TENSOR)
    rows = {line: dict(zip(header, cells, strict=False)) for line, cells in lines.items()}
    for row in rows.values():  # pandas may write whole numbers as reals
        row |= {key: re.sub(r"[.,]0+$", "", row[key]) for key in ("slot", "timestamp") if key in row}
    # A spreadsheet rounds timestamps, and the rows were written in their order.
    timed = all(re.fullmatch("[0-9]{1,20}", row.get("timestamp", "")) for row in rows.values())
    for line, row in rows.items():
        when = int(row["timestamp"]) if timed else line
        label = f"{file}, line {line},"
        whole = len(lines[line]) >= len(list(filter(None, header)))
        entry = attempt(label[:-1], functools.partial(_entry, row, whole, table, file, label))
        if row.get("slot") and (op or row.get("opname")):
            own = op or ascend.AscendOp(row.get("optype", ""), row["opname"], when)
            yield ascend.placed(entry, own, row.get("inputoutput", ""), row["slot"])
        else:
            yield ascend.AscendTensor(op.when if op else when, True, [], entry)


def _split(table: tables.Table, file: str, needed: dict[str, str]) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header's keys, and the rows below it. Writers that append repeat the header."""
    lines = iter(table.rows.items())
    header = next((keys for _, cells in lines if "datatype" in (keys := _keys(cells))), [])
    if missing := [title for key, title in needed.items() if key not in header]:
        raise InputError(f"{file} has no column {missing[0]!r}.", "use the file as the tool wrote it.")
    at, first = header.index("shape"), header[0]
    rows = {line: _mended(cells, at) for line, cells in lines if _keys(cells[:1]) != [first] or not first}
    if not rows:
        raise checks.damaged(file, "it has a header and no rows")
    return header, rows


def _keys(cells: list[str]) -> list[str]:
    keys = (re.sub(r"[\W_]", "", cell.lower()) for cell in cells)
    return [_SPELLINGS.get(key, key) for key in keys]


def _mended(cells: list[str], at: int) -> list[str]:
    """msprobe does not quote a shape, so its commas cut it into cells."""
    if len(cells) <= at or not cells[at].startswith("("):
        return cells
    end = at + len(list(itertools.takewhile(lambda cell: not cell.endswith(")"), cells[at:]))) + 1
    return [*cells[:at], ",".join(cells[at:end]), *cells[end:]]


def _entry(row: dict[str, str], whole: bool, table: tables.Table, file: str, label: str) -> Entry:
    if not whole:
        raise checks.damaged(label, "it is truncated")
    if row["inputoutput"].lower() not in ("input", "output") or "" in (row["slot"], row.get("opname")):
        raise checks.damaged(label, "it names no input or output of an op")
    with checks.reading(label, "a row of statistics"):
        sizes = () if row["shape"] == "-" else re.split("[,x]", row["shape"].strip("()[]").lower())
        shape = checks.checked_shape((int(size) for size in sizes if size.strip()), label)
        dtype = row["datatype"].lower().removeprefix("dt_")
        entry = Entry("", checks.known_dtype(_DTYPES.get(dtype, dtype), label), shape, file)
        cells = {key: text.lower() for key, text in row.items() if text.lower() not in _NOT_GIVEN}
        numbers = {
            name: _number(table.number(cells[key])) for key, name in _STATISTICS.items() if key in cells
        }
        counts = {name: sum(float(cells.get(key, 0)) for key in keys) for name, keys in _COUNTS.items()}
    entry.statistics = numbers | {name: count for name, count in counts.items() if count}
    if layout := ascend.layout_of(row.get("format", ""), label):
        set_layout(entry, layout)
    return entry


def _number(text: str) -> float:
    return float(text == "true" if text in ("true", "false") else text)
