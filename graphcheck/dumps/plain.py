"""Arrays with no description: a folder of `.npy` files in the order of their names, or one `.npz`."""

from __future__ import annotations

import functools
import os
import re
import zipfile
from pathlib import Path

import numpy as np

from graphcheck import layouts
from graphcheck.dumps import arrays, checks
from graphcheck.dumps.dump import Dump, Entry, Run, set_layout

_INPUT = re.compile(r"(\d+[-_.])?inputs?([-_.]?\d+)?", re.IGNORECASE)
_LAYOUT = re.compile(rf"(.+)[-_.]({'|'.join(layouts.NAMES)})", re.IGNORECASE)


def runs(folder: str, names: list[str]) -> list[Run]:
    if files := [name for name in names if name.lower().endswith(".npy")]:
        return [Run(folder, lambda: _read_folder(folder, files))]
    archives = [name for name in names if name.lower().endswith(".npz")]
    return [
        Run(os.path.join(folder, name), functools.partial(_read_archive, folder, name)) for name in archives
    ]


def _read_folder(folder: str, names: list[str]) -> Dump:
    in_order = sorted(names, key=lambda name: checks.natural(name[:-4]))
    return _dump(folder, [arrays.npy_entry(name[:-4], checks.inside(folder, name)) for name in in_order])


def _read_archive(folder: str, name: str) -> Dump:
    file, entries = checks.inside(folder, name), []
    with checks.reading(file, "a .npz file"):
        archive = zipfile.ZipFile(file)  # stays open: opening reads the whole index, once for each tensor
        for member in archive.infolist():
            label = f"{member.filename} in {file}"
            with archive.open(member) as stream:
                shape, _, dtype = arrays.npy_header(stream, member.file_size, label)
            load = functools.partial(_read_member, archive, member, label)
            entries.append(Entry(member.filename.removesuffix(".npy"), dtype, shape, file, load))
    return _dump(file, entries)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> np.ndarray:
    with checks.reading(label, "a .npy file"):
        return arrays.npy_from_bytes(archive.read(member), label)


def _dump(path: str, entries: list[Entry]) -> Dump:
    for entry in entries:
        if (named := _LAYOUT.fullmatch(entry.name)) and set_layout(entry, layouts.canonical(named[2])):
            entry.name = named[1] if entry.layout else entry.name
        entry.node, entry.role = entry.name, "input" if _INPUT.fullmatch(entry.name) else "result"
    return Dump("npy", Path(path), sorted(entries, key=lambda entry: entry.role != "input"))
