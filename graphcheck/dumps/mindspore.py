"""MindSpore dumps: a `.npy` file for each tensor, described by its name, or one `statistic.csv`."""

from __future__ import annotations

import csv
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from graphcheck import layouts
from graphcheck.dumps import scopes
from graphcheck.dumps.arrays import npy_entry
from graphcheck.dumps.checks import checked_shape, damaged, head, inside, known_dtype, reading
from graphcheck.dumps.dump import Dump, Entry, Run, set_layout
from graphcheck.errors import InputError

# msaccucmp names the files that it converts in the same way, with no format.
_NAME = re.compile(
    r"([^.]+)\.(.+?)(?:\.\d+){1,2}\.(\d+)\.(input|output)\.(\d+)(?:\.([A-Za-z]\w*))?(?:\.\w+)?\.npy"
)
_WEIGHT = re.compile(r"(weight|bias|gamma|beta|moving_mean|moving_variance|embedding_table)$")
_HOST = ("DEFAULTFORMAT", "DEFAULT", *layouts.HOST)
_ALIASES = {"FRACZ": "FRACTAL_Z", "NC1HWC0_C04": "NC1HWC0"}
_ONE_ACTIVATION = ("BatchNorm", "FusedBatchNorm", "BNTrainingUpdate")
_COLUMNS = ("op type", "op name", "timestamp", "io", "slot", "data type", "shape")
_STATISTICS = {"min value": "min", "max value": "max", "avg value": "mean", "l2norm value": "norm"}


class _Tensor(NamedTuple):
    when: int
    is_output: bool
    slot: int
    entry: Entry


def runs(folder: str, names: list[str]) -> list[Run]:
    if any(_NAME.fullmatch(name) for name in names):
        return [Run(folder, lambda: _in_order(folder, list(_files(folder, names))))]
    tables = [os.path.join(folder, name) for name in names if name.lower().endswith(".csv")]
    return [
        Run(file, lambda file=file: _in_order(file, _rows(file)))  # type: ignore[misc]
        for file in tables
        if os.path.basename(file) == "statistic.csv" or b"op type" in head(file, 64).lower()
    ]


def _files(folder: str, names: list[str]) -> Iterator[_Tensor]:
    for name in names:
        if parts := _NAME.fullmatch(name):
            op, node, when, side, slot, layout = parts.groups()
            tensor = _describe(npy_entry("", inside(folder, name)), op, node, when, side, slot)
            if layout and layout.upper() not in _HOST:
                # With trans_flag on, the array is already logical, and so does not fit the layout.
                set_layout(tensor.entry, _layout(layout, tensor.entry.file))
            yield tensor


def _layout(name: str, file: str) -> str:
    try:
        return layouts.canonical(_ALIASES.get(name.upper(), name))
    except layouts.LayoutError:
        raise InputError(
            f"{file} is in the unknown layout {name}.", "dump with trans_flag on, or move this file away."
        ) from None


def _rows(file: str) -> list[_Tensor]:
    with reading(file, "MindSpore's statistics"), open(file, encoding="utf-8-sig", newline="") as stream:
        rows = csv.reader(stream, skipinitialspace=True)
        filled = (row for row in rows if any(cell.strip() for cell in row))
        header = [cell.strip().lower() for cell in next(filled, [])]
        if missing := [column for column in _COLUMNS if column not in header]:
            raise InputError(
                f"{file} has no column {missing[0]!r}.",
                "use the file as MindSpore wrote it: the header first, and commas between columns.",
            )
        tensors = []
        for row in filled:
            if len(row) < len(list(filter(None, header))):
                raise damaged(file, f"line {rows.line_num} is truncated")
            with reading(f"{file}, line {rows.line_num},", "a row of statistics"):
                tensors.append(_row(dict(zip(header, map(str.strip, row), strict=False)), file))
        return tensors


def _row(row: dict[str, str], file: str) -> _Tensor:
    shape = checked_shape((int(n) for n in row["shape"].strip("()[]").split(",") if n.strip()), file)
    entry = Entry("", known_dtype(row["data type"], file), shape, file)
    recorded = {name: row.get(column, "").lower() for column, name in _STATISTICS.items()}
    entry.statistics = {
        name: float(text == "true" if text in ("true", "false") else text)
        for name, text in recorded.items()
        if text not in ("", "null", "n/a")
    }
    return _describe(entry, *(row[column] for column in _COLUMNS[:5]))


def _describe(entry: Entry, op: str, node: str, when: str, side: str, slot: str) -> _Tensor:
    is_output = side.lower() == "output"
    entry.name, entry.node, entry.op = f"{node}.{side.lower()}.{slot}", node, op
    entry.modules = scopes.from_mindspore(node)
    if op == "Parameter":  # the network's inputs are parameters too
        entry.role = "constant" if _WEIGHT.search(node) else "operand"
    elif not is_output:
        entry.role = "operand"
    elif int(slot) and op.startswith(_ONE_ACTIVATION):
        entry.role = "scratch"
    return _Tensor(int(when), is_output, int(slot), entry)


def _in_order(path: str, tensors: list[_Tensor]) -> Dump:
    """Every file has its own timestamp, and streams interleave: gather each execution of an op."""
    running: dict[str, dict[str, _Tensor]] = {}
    groups = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.entry.op == "Parameter", *tensor[:3])):
        entry = tensor.entry
        if entry.node not in running or entry.name in running[entry.node]:
            running[entry.node] = {}
            groups.append(running[entry.node])
        running[entry.node][entry.name] = tensor
    executions = [sorted(group.values(), key=lambda tensor: tensor[1:3]) for group in groups]
    return Dump("mindspore", Path(path), [tensor.entry for tensor in itertools.chain(*executions)])
