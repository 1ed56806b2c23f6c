"""graphcheck's own dumps: `manifest.json`, and a `.npy` file for each tensor."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from graphcheck import files, layouts
from graphcheck.dumps import arrays, checks
from graphcheck.dumps.dump import Dump, Entry, Run, attempt
from graphcheck.errors import InputError
from graphcheck.options import PRECISIONS

FORMAT = 1
MANIFEST = "manifest.json"
STAMP = files.STAMP
STAGING = ".graphcheck-partial"  # the folder that a dump is written to, until it is whole
SWAPPING = "swapping"  # a file in it, while it replaces the earlier dump
_ROLES = ("result", "input", "constant", "operand")


def runs(folder: str, names: list[str]) -> list[Run]:
    if MANIFEST in names and (
        STAMP in names or files.MARK.encode() in checks.head(f"{folder}/{MANIFEST}", 2048)
    ):
        return [Run(folder, lambda: _read(folder))]
    if STAMP in names:
        raise incomplete(folder)
    return []


def incomplete(folder: str) -> InputError:
    return InputError(
        f"{folder} is an incomplete dump: writing it was interrupted, or its {MANIFEST} was lost.",
        "run `graphcheck dump` again.",
    )


def _read(folder: str) -> Dump:
    file = checks.inside(folder, MANIFEST)
    manifest = checks.read_json(file)
    with checks.reading(file, "a graphcheck manifest"):
        if manifest["format"] != FORMAT:
            raise InputError(
                f"{file} has format {manifest['format']}, and this graphcheck reads format {FORMAT}.",
                "upgrade graphcheck.",
            )
        entries = [
            attempt(str(record["name"]), functools.partial(_entry, record, folder, file), record["role"])
            for record in manifest["tensors"]
        ]
        return Dump(
            "graphcheck",
            Path(folder),
            entries,
            outputs=list(map(str, manifest.get("outputs", ()))),
            calls=[(str(call["op"]), call) for call in manifest.get("calls", ())],
            data={entry.name: entry for entry in entries if entry.load},
            stated_precision=manifest.get("precision")
            if manifest.get("precision") in PRECISIONS[1:]
            else None,
        )


def _entry(record: dict[str, Any], folder: str, manifest: str) -> Entry:
    name, shape = str(record["name"]), checks.checked_shape(record["shape"], manifest)
    entry = Entry(name, checks.known_dtype(record["dtype"], manifest), shape, manifest, role=record["role"])
    if entry.role not in _ROLES:
        raise checks.damaged(manifest, f"{name} has the unknown role {entry.role!r}")
    entry.node, entry.op = str(record.get("node") or name), str(record.get("op") or "")
    entry.modules = tuple(map(str, record.get("modules", ())))
    entry.source = str(record["source"]) if record.get("source") else None
    entry.parents = tuple(map(str, record["parents"])) if record.get("parents") is not None else None
    entry.statistics = {key: float(value) for key, value in record.get("statistics", {}).items()}
    if record.get("layout") not in (None, *layouts.HOST):
        if record["layout"] not in layouts.NAMES:
            raise InputError(
                f"{manifest} gives {name} the unknown layout {record['layout']!r}.", "upgrade graphcheck."
            )
        entry.layout, entry.logical_shape, entry.groups = (
            record["layout"],
            shape,
            int(record.get("groups", 1)),
        )
    if record.get("file"):
        _attach(entry, arrays.npy_entry(name, checks.inside(folder, record["file"], manifest)), shape)
    return entry


def _attach(entry: Entry, stored: Entry, shape: layouts.Shape) -> None:
    if not layouts.fits(stored.stored_shape, entry.layout or "ND", shape, entry.groups):
        described = f"{shape} in {entry.layout}" if entry.layout else shape
        raise checks.damaged(
            stored.file, f"it has shape {stored.stored_shape}, and the manifest says {described}"
        )
    entry.file, entry.stored_shape = stored.file, stored.stored_shape
    if entry.dtype_name in checks.NARROW:  # kept as float32, which holds them exactly
        entry.load = lambda: stored.raw().astype(entry.dtype)
    else:
        entry.dtype, entry.load = stored.dtype, stored.load
