"""msprobe's PyTorch dumps: `dump.json` lists the calls, with statistics and the names of tensor files."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.dumps import arrays, call_order, checks
from graphcheck.dumps.dump import Dump, Entry, Run, attempt
from graphcheck.errors import InputError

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
    parents, stacks = _parents(folder), _stacks(folder)
    tensors, sources = checks.subfolder(folder, "dump_tensor_data"), _sources(stacks)
    entries, data, notices = [], {}, []
    with checks.reading(file, "an msprobe dump"):
        recorded, saved = document["data"], document.get("task") == "tensor"
        keys = [key for key in recorded if _MODULE.fullmatch(key) or _API.fullmatch(key)]
        # msprobe writes `task` first, and the calls as they end.
        if _is_sorted(recorded) or list(document)[1:].count("task"):
            seen = [key for side in (parents, stacks) if not _is_sorted(side) for key in side]
            listed, flows = keys, {key: _flow(key, recorded[key]) for key in keys}
            keys = call_order.restored(flows, parents or _parents_by_name(keys), seen)
            moved = (
                f"The keys of {file} were sorted or shuffled, so the calls were ordered by what they read."
            )
            notices += [moved] * (keys != listed)
        calls = [(key, recorded[key]) for key in keys]
        for key, call in calls:
            op, modules = _place(key, parents)
            for name, role, record in _tensors(key, call):
                entry = attempt(
                    name, functools.partial(_entry, name, role, record, tensors, file, saved), role
                )
                entry.node, entry.op, entry.modules, entry.source = key, op, modules, sources.get(key)
                entries.append(entry)
                if entry.load and (named := record.get("data_name") or record.get("datapath")):
                    data[named] = entry
    if left_out := len(recorded) - len(calls):
        notices.append(f"Only the forward pass is read: {left_out} other records of {file} were left out.")
    return Dump("msprobe", Path(folder), entries, notices, calls=calls, data=data)


def _is_sorted(mapping: dict[str, Any]) -> bool:
    return list(mapping) == sorted(mapping)


def _flow(key: str, call: dict[str, Any]) -> call_order.Flow:
    flow = call_order.Flow(set(), set())
    for _, role, record in _tensors(key, call):
        if role != "constant" and record.get("Max") != record.get("Min"):  # any op may make zeros
            mark = str([record.get(name) for name in _STATISTICS])
            (flow.makes if role == "result" else flow.reads).add(mark)
    return flow


def _beside(folder: str, name: str) -> dict[str, Any]:
    """Read one of the optional files, which msprobe creates empty and fills at the end."""
    path = os.path.join(folder, name)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return {}
    with checks.reading(path, "part of an msprobe dump"):
        return dict(checks.read_json(checks.inside(folder, name)))


def _parents(folder: str) -> dict[str, str]:
    """Return the call of a module that each call ran in."""
    with checks.reading(os.path.join(folder, "construct.json"), "msprobe's modules"):
        listed = _beside(folder, "construct.json").items()
        return {key: str(parent[0] if isinstance(parent, list) else parent) for key, parent in listed}


def _parents_by_name(keys: list[str]) -> dict[str, str]:
    """Without construct.json, `a.b` ran in `a`: in its one call, or in the call of the same number."""
    calls: dict[str, list[str]] = {}
    for key in sorted(keys, key=checks.natural):
        if module := _MODULE.fullmatch(key):
            calls.setdefault(module[1] or "", []).append(key)
    parents: dict[str, str] = {}
    for name, own in calls.items():
        outer = name
        while outer and (outer := outer.rpartition(".")[0]) not in calls:
            pass  # a list of modules is never called
        around = calls.get(outer, []) if name else []
        if len(around) in (1, len(own)):
            parents.update(zip(own, itertools.cycle(around)))
    return parents


def _stacks(folder: str) -> dict[str, tuple[str, ...]]:
    """Return each call's frames. Stacks are numbered as they first occur; older versions repeat each."""
    stacks: dict[str, tuple[str, ...]] = {}
    with checks.reading(os.path.join(folder, "stack.json"), "msprobe's stacks"):
        listed = _beside(folder, "stack.json")
        for key in sorted(listed, key=lambda key: int(key) if key.isdigit() else 0):
            keys, frames = listed[key] if key.isdigit() else ([key], listed[key])
            stacks |= dict.fromkeys(keys, tuple(map(str, frames or ())))
    return stacks


def _sources(stacks: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """Return the innermost line of the user's own code for each call."""
    sources = {}
    for key, frames in stacks.items():
        own = (found for found in map(_FRAME.match, frames) if found and not _LIBRARY.search(found[1]))
        if found := next(own, None):
            sources[key] = f"{os.path.basename(found[1])}:{found[2]}"
    return sources


def _place(key: str, parents: dict[str, str]) -> tuple[str, tuple[str, ...]]:
    """Return a call's op and the module that it ran in."""
    if module := _MODULE.fullmatch(key):
        return module[2], (module[1] or "",)
    module = _MODULE.fullmatch(parents.get(key, ""))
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


def _entry(name: str, role: str, record: dict[str, Any], tensors: str, listing: str, saved: bool) -> Entry:
    """Describe a record; in a dump whose tensors were `saved`, it must have a file."""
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
        entry.file = _saved_file(tensors, data_name, listing, bool(entry.statistics))
        entry.load, entry.packed = functools.partial(_load, entry), True
    elif saved and not math.prod(shape):
        entry.load = functools.partial(np.empty, shape, dtype)
    elif saved:
        raise InputError(f"{listing} names no file for it.", "leave this call out of the dump.")
    return entry


def _saved_file(tensors: str, name: str, listing: str, summarized: bool) -> str:
    if not summarized and os.path.basename(name) == name and not os.path.lexists(os.path.join(tensors, name)):
        raise InputError(
            f"{os.path.join(tensors, name)} is missing, as are its statistics: "
            "msprobe saves neither for a tensor in FRACTAL_NZ.",
            "cast the tensor to ND with torch_npu.npu_format_cast, if it is needed.",
        )
    file = checks.inside(tensors, name, listing)
    if not name.endswith(".npy"):
        arrays.check_pt(file, file)
    return file


def _load(entry: Entry) -> np.ndarray:
    is_npy = entry.file.endswith(".npy")
    array = arrays.npy_entry("", entry.file).raw() if is_npy else arrays.read_pt(entry.file, entry.file)
    if array.shape != entry.stored_shape:
        raise checks.damaged(
            entry.file, f"it has shape {array.shape}, and dump.json says {entry.stored_shape}"
        )
    return array.astype(entry.dtype, copy=False)
