"""Arrays with no description: a folder of `.npy` files, or one `.npz`."""

from __future__ import annotations

import functools
import math
import os
import re
import zipfile
from pathlib import Path

import numpy as np

from graphcheck import layouts
from graphcheck.dumps import arrays, ascend, checks
from graphcheck.dumps.dump import Dump, Entry, Run, attempt, set_layout, unread
from graphcheck.errors import InputError

_INPUT = re.compile(r"(\d+[-_.])?inputs?([-_.]?\d+)?", re.IGNORECASE)
_LAYOUT = re.compile(rf"(.+)[-_.]({'|'.join(layouts.NAMES)})", re.IGNORECASE)
# Ascend's tools ask for `{op}.{index}.{timestamp}.npy`. No count of layers has as many digits as a time.
_STAMPED = re.compile(r"(.+)\.([0-9]{10,20})(\.[0-9]{1,9})?")


def runs(folder: str, names: list[str]) -> list[Run]:
    if files := [name for name in names if name.lower().endswith(".npy")]:
        return [Run(folder, lambda: _read_folder(folder, files), stray=True)]
    archives = [name for name in names if name.lower().endswith(".npz")]
    return [
        Run(os.path.join(folder, name), functools.partial(_read_archive, folder, name), stray=True)
        for name in archives
    ]


def _read_folder(folder: str, names: list[str]) -> Dump:
    """Files ran in the order of the timestamps in their names, or else in that of the names."""
    files = ascend.full_names(folder, names)
    stamps = {n: _STAMPED.fullmatch(full[:-4]) for n, full in files.items() if isinstance(full, str)}
    nodes = {stamp[1].rpartition(".")[0] for stamp in stamps.values() if stamp}
    placed = []
    for name, full in files.items():
        stamp, label = stamps.get(name), (full if isinstance(full, str) else name)[:-4]
        if isinstance(full, InputError) and nodes:  # among plain names, one of digits is just a name
            entry = unread(label, full)
        else:
            entry = attempt(label, functools.partial(_read_file, folder, name, label))
        if stamp:
            entry.name, entry.node = stamp[1] + (stamp[3] or ""), stamp[1].rpartition(".")[0] or stamp[1]
            if stamp[3] and "." in entry.node:  # `{type}.{op}.{task}.{timestamp}.{index}`
                entry.op, _, entry.node = entry.node.partition(".")
                entry.name = entry.node + stamp[3]
            # msprobe saves the weights and inputs that a node reads beside its results.
            if entry.node.startswith("input_") and entry.node.removeprefix("input_") in nodes:
                entry.node, entry.role = entry.node.removeprefix("input_"), "operand"
        placed.append(((int(stamp[2]) if stamp else math.inf, checks.natural(label)), entry))
    return _dump(folder, [entry for _, entry in sorted(placed, key=lambda pair: pair[0])])


def _read_file(folder: str, name: str, label: str) -> Entry:
    return arrays.npy_entry(label, checks.inside(folder, name))


def _read_archive(folder: str, name: str) -> Dump:
    file = checks.inside(folder, name)
    with checks.reading(file, "a .npz file"):
        archive = zipfile.ZipFile(file)  # stays open: opening reads the whole index, once for each tensor
    entries = [
        attempt(member.filename.removesuffix(".npy"), functools.partial(_member, archive, member, file))
        for member in archive.infolist()
    ]
    return _dump(file, entries)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: str) -> Entry:
    label = f"{member.filename} in {file}"
    with checks.reading(label, "a .npy file"), archive.open(member) as stream:
        shape, _, dtype = arrays.npy_header(stream, member.file_size, label)
    load = functools.partial(_read_member, archive, member, label)
    return Entry(member.filename.removesuffix(".npy"), dtype, shape, file, load, packed=True)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> np.ndarray:
    with checks.reading(label, "a .npy file"):
        return arrays.npy_from_bytes(archive.read(member), label)


def _dump(path: str, entries: list[Entry]) -> Dump:
    for entry in entries:
        if (named := _LAYOUT.fullmatch(entry.name)) and set_layout(entry, layouts.canonical(named[2])):
            entry.name = named[1] if entry.layout else entry.name
        entry.node = entry.node or entry.name
        entry.role = "input" if _INPUT.fullmatch(entry.node) else entry.role
    return Dump("npy", Path(path), sorted(entries, key=lambda entry: entry.role != "input"))
