"""msprobe's PyTorch dumps: `dump.json` lists the calls, with statistics and the names of tensor files."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.dumps import arrays, checks
from graphcheck.dumps.dump import Dump, Entry, Run

_MODULE = re.compile(r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.forward\.\d+")
_API = re.compile(r"[^.]+\.(.+)\.\d+\.forward")
_FRAME = re.compile(r"File (.+), line (\d+), in ")
_LIBRARY = re.compile(r"(^|[/\\])(torch|torch_npu|msprobe|mindspore)[/\\]")
_STATISTICS = {"Min": "min", "Max": "max", "Mean": "mean", "Norm": "norm"}


def runs(folder: str, names: list[str]) -> list[Run]:
    return [Run(folder, lambda: _read(folder))] if "dump.json" in names else []


def _read(folder: str) -> Dump:
    file = checks.inside(folder, "dump.json")
    document = checks.read_json(file)
    parents, sources = _beside(folder, "construct.json"), _sources(folder)
    tensors = checks.subfolder(folder, "dump_tensor_data")
    entries, data = [], {}
    with checks.reading(file, "an msprobe dump"):
        recorded = document["data"].items()
        calls = [(key, call) for key, call in recorded if _MODULE.fullmatch(key) or _API.fullmatch(key)]
        for key, call in calls:
            op, modules = _place(key, parents)
            for name, role, record in _tensors(key, call):
                entry = _entry(name, role, record, tensors, file)
                entry.node, entry.op, entry.modules, entry.source = key, op, modules, sources.get(key)
                entries.append(entry)
                if entry.load:
                    data[record.get("data_name") or record["datapath"]] = entry
    notices = []
    if left_out := len(recorded) - len(calls):
        notices.append(f"Only the forward pass is read: {left_out} other records of {file} were left out.")
    return Dump("msprobe", Path(folder), entries, notices, calls=calls, data=data)


def _beside(folder: str, name: str) -> dict[str, Any]:
    """Read one of the optional files, which msprobe creates empty and fills at the end."""
    path = os.path.join(folder, name)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return {}
    with checks.reading(path, "part of an msprobe dump"):
        return dict(checks.read_json(checks.inside(folder, name)))


def _sources(folder: str) -> dict[str, str]:
    """Return the innermost line of the user's own code for each call."""
    sources: dict[str, str] = {}
    with checks.reading(os.path.join(folder, "stack.json"), "msprobe's stacks"):
        for key, value in _beside(folder, "stack.json").items():
            keys, frames = value if key.isdigit() else ([key], value)  # older versions repeat each stack
            for found in filter(None, map(_FRAME.match, frames or ())):
                if not _LIBRARY.search(found[1]):
                    sources |= dict.fromkeys(keys, f"{os.path.basename(found[1])}:{found[2]}")
                    break
    return sources


def _place(key: str, parents: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    """Return a call's op and the module that it ran in."""
    if module := _MODULE.fullmatch(key):
        return module[2], (module[1] or "",)
    parent = parents.get(key)
    module = _MODULE.fullmatch(str(parent[0] if isinstance(parent, list) else parent))
    return key.rsplit(".", 2)[0], (module[1] or "",) if module else ()


def _tensors(key: str, call: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    outputs = list(_leaves(f"{key}.output", call.get("output")))
    # With autograd off, only weights still require a gradient.
    inference = not any(record.get("requires_grad") for _, record in outputs)
    for prefix, field in (("input", "input_args"), ("kwargs", "input_kwargs"), ("parameters", "parameters")):
        for name, record in _leaves(f"{key}.{prefix}", call.get(field)):
            weight = record["type"].endswith("Parameter") or (inference and record.get("requires_grad"))
            yield name, "constant" if weight or field == "parameters" else "operand", record
    for name, record in outputs:
        yield name, "result", record


def _leaves(name: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        if "shape" in value and "dtype" in value:
            yield name, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)


def _entry(name: str, role: str, record: dict[str, Any], tensors: str, listing: str) -> Entry:
    dtype, shape = (
        checks.known_dtype(record["dtype"], listing),
        checks.checked_shape(record["shape"], listing),
    )
    entry = Entry(name, dtype, shape, listing, role=role)
    entry.statistics = {
        ours: float(record[theirs]) for theirs, ours in _STATISTICS.items() if record.get(theirs) is not None
    }
    if "norm" in entry.statistics:  # a scalar's is recorded with its sign
        entry.statistics["norm"] = abs(entry.statistics["norm"])
    # An old `datapath` is a path on the writer's machine.
    data_name = record.get("data_name") or os.path.basename(record.get("datapath") or "")
    if data_name and data_name != "-1":
        entry.file = checks.inside(tensors, data_name, listing)
        if not data_name.endswith(".npy"):
            arrays.check_pt(entry.file, entry.file)
        entry.load = functools.partial(_load, entry)
    return entry


def _load(entry: Entry) -> np.ndarray:
    is_npy = entry.file.endswith(".npy")
    array = arrays.npy_entry("", entry.file).raw() if is_npy else arrays.read_pt(entry.file, entry.file)
    if array.shape != entry.stored_shape:
        raise checks.damaged(
            entry.file, f"it has shape {array.shape}, and dump.json says {entry.stored_shape}"
        )
    return array.astype(entry.dtype, copy=False)
