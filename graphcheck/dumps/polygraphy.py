"""Polygraphy's JSON: saved inputs and outputs, with each array as base64."""

from __future__ import annotations

import base64
import functools
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.dumps import arrays, checks, scopes
from graphcheck.dumps.dump import Dump, Entry, Run, attempt, unread
from graphcheck.errors import InputError
from graphcheck.files import StrPath

_SIGNS = (b'"polygraphy_class"', b'"lst"', b'"array": "k05VTVBZ')  # the last is how base64 of .npy starts
_OF_OUTPUTS = (b'"lst"', b'"runner_name"')
_ITERATION = re.compile(r"[0-9]{10}\.json")  # a path without an extension is saved as a folder of these
_PEEK = 4096
_HEADER_CHARACTERS = 16_000


def read_inputs(path: StrPath) -> list[dict[str, np.ndarray]]:
    """Return the feeds of each iteration in a file that `--save-inputs` wrote."""
    file = os.fspath(path)
    feeds, _ = _iterations(file)
    if not feeds:
        raise InputError(f"{file} holds no Polygraphy inputs.", "give the file that --save-inputs wrote.")
    with checks.reading(file, "Polygraphy's JSON"):
        return [{name: _entry(name, value, file).raw() for name, value in _named(feed)} for feed in feeds]


def runs(folder: str, names: list[str]) -> list[Run]:
    """One run for each runner and iteration; where a file has several, `FILE#N` picks one."""
    paths = (os.path.join(folder, name) for name in names if name.lower().endswith(".json"))
    kinds = {file: _kind(file) for file in paths}
    outputs = [file for file, kind in kinds.items() if kind == "result"]
    beside = [file for file, kind in kinds.items() if kind == "input"]
    files = outputs or beside
    # A folder of iterations may be large, and only its first file is likely to be opened.
    later = dict.fromkeys([file for file in files if _number(file) is not None][1:])
    found = [run for file in files if file not in later for run in _runs_of(file, beside)]
    return found + [Run(file, functools.partial(_first, file, beside), not outputs) for file in later]


def _first(file: str, beside: list[str]) -> Dump:
    return _runs_of(file, beside)[0].open()


def _runs_of(file: str, beside: list[str]) -> list[Run]:
    feeds, results = _iterations(file)

    def read(number: int, path: str) -> Dump:
        if feeds:
            return Dump("polygraphy", Path(path), _entries(feeds[number], "input", file))
        iteration, outputs = results[number]
        inputs, notices = _inputs(file, _number(file) or iteration, beside)
        return Dump("polygraphy", Path(path), [*inputs, *_entries(outputs, "result", file)], notices)

    count = len(feeds or results)
    paths = [f"{file}#{number}" if count > 1 else file for number in range(count)]
    return [Run(path, functools.partial(read, n, path), stray=bool(feeds)) for n, path in enumerate(paths)]


def _inputs(outputs: str, iteration: int, beside: list[str]) -> tuple[list[Entry], list[str]]:
    """Find what `--save-inputs` wrote next to what `--save-outputs` wrote. Each may be a file or a folder."""
    saved = Path(outputs).absolute()
    in_folder = _number(outputs) is not None
    home = saved.parent.parent if in_folder else saved.parent
    near = [*home.glob(f"*/{iteration:010}.json"), *(home.glob("*.json") if in_folder else ())]
    files = beside or [str(path) for path in near if path.is_file() and _kind(str(path)) == "input"]
    if len(files) != 1:
        return [], [f"Several files could hold the inputs, so none was read: {', '.join(files)}."] * bool(
            files
        )
    try:
        feeds, _ = _iterations(checks.inside(os.path.dirname(files[0]), os.path.basename(files[0])))
    except InputError as error:
        return [unread("the inputs", error, "input")], []
    feeds = feeds if _number(files[0]) is not None else feeds[iteration:]
    notices = [f"The inputs were read from {files[0]}."] * (not beside and bool(feeds))
    return _entries(feeds[0], "input", files[0]) if feeds else [], notices


def _number(file: str) -> int | None:
    name = os.path.basename(file)
    return int(name[:-5]) if _ITERATION.fullmatch(name) else None


def _kind(file: str) -> str | None:
    """Say from its ends whether a file holds Polygraphy's results or inputs."""
    with checks.reading(file, "JSON"), open(file, "rb") as stream:
        ends = stream.read(_PEEK)
        stream.seek(max(os.fstat(stream.fileno()).st_size - _PEEK, 0))
        ends += stream.read()
    if not any(sign in ends for sign in _SIGNS):
        return None
    return "result" if any(sign in ends for sign in _OF_OUTPUTS) else "input"


def _iterations(file: str) -> tuple[list[Any], list[tuple[int, Any]]]:
    """Return a file's feeds, and its outputs with the number of their iteration."""
    document = checks.read_json(file)
    with checks.reading(file, "Polygraphy's JSON"):
        if isinstance(document, list):
            return document, []
        if "lst" in document:
            return [], [(i, run["outputs"]) for _, each in document["lst"] for i, run in enumerate(each)]
        return ([], [(0, document["outputs"])]) if "runner_name" in document else ([document], [])


def _named(tensors: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in tensors.items() if name != "polygraphy_class"]


def _entries(tensors: Any, role: str, file: str) -> list[Entry]:
    with checks.reading(file, "Polygraphy's JSON"):
        entries = [
            attempt(name, functools.partial(_entry, name, value, file)) for name, value in _named(tensors)
        ]
    for entry in entries:
        entry.role, entry.node, entry.modules = role, entry.name, scopes.from_onnx(entry.name)
    return entries


def _entry(name: str, value: dict[str, Any], file: str) -> Entry:
    label = f"{name} in {file}"
    with checks.reading(label, "an array"):
        value = value.get("values", value)
        if "tensor" in value:  # its shape is inside the archive
            array = arrays.read_pt(io.BytesIO(base64.b64decode(value["tensor"])), label)
            return Entry(name, array.dtype, array.shape, file, lambda: array)
        text = value["array"]
        size = len(text) * 3 // 4 - text[-2:].count("=")
        start = io.BytesIO(base64.b64decode(text[:_HEADER_CHARACTERS]))
        shape, _, dtype = arrays.npy_header(start, size, label)
    return Entry(name, dtype, shape, file, functools.partial(_decode, text, label), packed=True)


def _decode(text: str, label: str) -> np.ndarray:
    with checks.reading(label, "base64"):
        return arrays.npy_from_bytes(base64.b64decode(text), label)
