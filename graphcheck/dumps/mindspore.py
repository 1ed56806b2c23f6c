"""A `.npy` file for each tensor, described by its name: MindSpore's dumps, and what msaccucmp converts."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from graphcheck.dumps import ascend
from graphcheck.dumps.arrays import npy_entry
from graphcheck.dumps.checks import inside
from graphcheck.dumps.dump import Dump, Entry, Run, attempt, set_layout, unread
from graphcheck.errors import InputError

# After the slot come a format and a dtype, or a shape, or nothing.
_NAME = re.compile(r"(.+\.[0-9]+)\.(input|output)\.([0-9]+(?:\.[0-9]+)*)(?:\.([A-Za-z]\w*))?(?:\.\w+){0,2}")


def runs(folder: str, names: list[str]) -> list[Run]:
    arrays = [name for name in names if name.endswith(".npy")]
    if not any(
        isinstance(full, str) and _fields(full) for full in ascend.full_names(folder, arrays).values()
    ):
        return []
    return [Run(folder, lambda: _read(folder, names))]


def _fields(name: str) -> tuple[ascend.AscendOp, str, str, str] | None:
    parts = _NAME.fullmatch(name.removesuffix(".npy"))
    op = parts and ascend.op_of(parts[1])
    return (op, parts[2], parts[3], parts[4] or "") if parts and op else None


def _read(folder: str, names: list[str]) -> Dump:
    tensors, nameless, others = [], [], []
    for name, full in ascend.full_names(folder, names).items():
        if isinstance(full, InputError):
            nameless += [unread(name, full)] * name.endswith(".npy")
        elif fields := _fields(full):
            entry = attempt(name, functools.partial(_entry, folder, name, fields[3]))
            tensors.append(ascend.placed(entry, *fields[:3]))
        elif name.endswith(".npy"):
            others.append(name)
    notices = [
        f"Arrays that are not named as the dump's were left out ({len(others)}): {n}." for n in others[:1]
    ]
    return Dump("mindspore", Path(folder), [*ascend.in_order(tensors), *nameless], notices)


def _entry(folder: str, name: str, form: str) -> Entry:
    file = inside(folder, name)
    if not name.endswith(".npy"):
        raise InputError(f"{file} holds bare bytes, without a shape.", "dump it as .npy.")
    entry = npy_entry("", file)
    if layout := ascend.layout_of(form, file):
        set_layout(entry, layout)  # with trans_flag on, the array is already logical, and does not fit it
    return entry
