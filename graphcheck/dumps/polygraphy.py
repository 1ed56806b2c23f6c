"""Polygraphy's JSON: saved inputs and outputs, with each array as base64."""

from __future__ import annotations

import base64
import functools
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.dumps import arrays, checks, scopes
from graphcheck.dumps.dump import Dump, Entry, Run
from graphcheck.errors import InputError
from graphcheck.files import StrPath

_SIGNS = (b'"polygraphy_class"', b'"lst"', b'"array": "k05VTVBZ')  # the last is how base64 of .npy starts
_PEEK = 4096
_HEADER_CHARACTERS = 16_000


def read_inputs(path: StrPath) -> list[dict[str, np.ndarray]]:
    """Return the feeds of each iteration in a file that `--save-inputs` wrote."""
    file = os.fspath(path)
    feeds, _ = _iterations(file)
    if not feeds:
        raise InputError(f"{file} holds no Polygraphy inputs.", "give the file that --save-inputs wrote.")
    return [{entry.name: entry.raw() for entry in _entries(feed, "input", file)} for feed in feeds]


def runs(folder: str, names: list[str]) -> list[Run]:
    """One run for each runner and iteration; where a file has several, `FILE#N` picks one."""
    paths = (os.path.join(folder, name) for name in names if name.lower().endswith(".json"))
    files = {file: _iterations(file) for file in paths if _is_polygraphy(file)}
    inputs = [(file, feeds) for file, (feeds, _) in files.items() if feeds]
    found = []
    for file, (_, results) in files.items():
        for number, (iteration, outputs) in enumerate(results):
            parts = [(outputs, "result", file)]
            if len(inputs) == 1 and iteration < len(inputs[0][1]):
                parts.insert(0, (inputs[0][1][iteration], "input", inputs[0][0]))
            found.append(_run(file, number, len(results), parts))
    return found or [
        _run(file, number, len(feeds), [(feed, "input", file)])
        for file, feeds in inputs
        for number, feed in enumerate(feeds)
    ]


def _run(file: str, number: int, count: int, parts: list[tuple[Any, str, str]]) -> Run:
    path = f"{file}#{number}" if count > 1 else file
    return Run(path, lambda: Dump("polygraphy", Path(path), [e for part in parts for e in _entries(*part)]))


def _is_polygraphy(file: str) -> bool:
    with checks.reading(file, "JSON"), open(file, "rb") as stream:
        ends = stream.read(_PEEK)
        stream.seek(max(os.fstat(stream.fileno()).st_size - _PEEK, 0))
        ends += stream.read()
    return any(sign in ends for sign in _SIGNS)


def _iterations(file: str) -> tuple[list[Any], list[tuple[int, Any]]]:
    """Return a file's feeds, and its outputs with the number of their iteration."""
    document = checks.read_json(file)
    with checks.reading(file, "Polygraphy's JSON"):
        if isinstance(document, list):
            return document, []
        if "lst" in document:
            return [], [(i, run["outputs"]) for _, each in document["lst"] for i, run in enumerate(each)]
        return ([], [(0, document["outputs"])]) if "runner_name" in document else ([document], [])


def _entries(tensors: Any, role: str, file: str) -> list[Entry]:
    with checks.reading(file, "Polygraphy's JSON"):
        entries = [_entry(name, value, file) for name, value in tensors.items() if name != "polygraphy_class"]
    for entry in entries:
        entry.role, entry.node, entry.modules = role, entry.name, scopes.from_onnx(entry.name)
    return entries


def _entry(name: str, value: dict[str, Any], file: str) -> Entry:
    value, label = value.get("values", value), f"{name} in {file}"
    if "tensor" in value:  # its shape is inside the archive
        array = arrays.read_pt(io.BytesIO(base64.b64decode(value["tensor"])), label)
        return Entry(name, array.dtype, array.shape, file, lambda: array)
    text = value["array"]
    size = len(text) * 3 // 4 - text[-2:].count("=")
    shape, _, dtype = arrays.npy_header(io.BytesIO(base64.b64decode(text[:_HEADER_CHARACTERS])), size, label)
    return Entry(name, dtype, shape, file, functools.partial(_decode, text, label))


def _decode(text: str, label: str) -> np.ndarray:
    with checks.reading(label, "base64"):
        return arrays.npy_from_bytes(base64.b64decode(text), label)
