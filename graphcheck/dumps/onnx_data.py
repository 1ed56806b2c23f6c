"""ONNX test-data folders: `input_<i>.pb` and `output_<i>.pb`, each a serialized TensorProto."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

import numpy as np

from graphcheck.dumps import checks, scopes
from graphcheck.dumps.dump import Dump, Entry, Run, attempt
from graphcheck.errors import InputError
from graphcheck.files import StrPath

_NAME = re.compile(r"(input|output)_\d+\.pb")


def read_inputs(path: StrPath) -> list[tuple[str, np.ndarray]]:
    """Return the inputs of a `test_data_set_N` folder in order; a name may be empty."""
    with checks.reading(path, "a folder"):
        names = [name for name in _in_order(os.listdir(path)) if name.startswith("input")]
    if not names:
        raise InputError(f"{path} has no input_0.pb.", "give a test_data_set_N folder.")
    return [_tensor(checks.inside(path, name)) for name in names]


def runs(folder: str, names: list[str]) -> list[Run]:
    names = _in_order(names)
    return [Run(folder, lambda: _read(folder, names))] if names else []


def _in_order(names: list[str]) -> list[str]:
    return sorted(filter(_NAME.fullmatch, names), key=checks.natural)


def _read(folder: str, names: list[str]) -> Dump:
    entries = []
    for name in names:
        role = "input" if name.startswith("input") else "result"
        entries.append(attempt(Path(name).stem, functools.partial(_entry, folder, name, role), role))
    dump = Dump("onnx-test-data", Path(folder), entries)
    dump.outputs = [entry.name for entry in dump.results]
    return dump


def _entry(folder: str, file_name: str, role: str) -> Entry:
    file = checks.inside(folder, file_name)
    name, array = _tensor(file)
    name = name or Path(file).stem
    modules = scopes.from_onnx(name)
    return Entry(name, array.dtype, array.shape, file, lambda: _tensor(file)[1], role, name, modules=modules)


def _tensor(file: str) -> tuple[str, np.ndarray]:
    import onnx

    with checks.reading(file, "an ONNX tensor"):
        proto = onnx.TensorProto.FromString(Path(file).read_bytes())
        if proto.data_location == proto.EXTERNAL:
            raise InputError(
                f"{file} keeps its data in another file.", "save the tensor with its data inside."
            )
        checks.checked_shape(proto.dims, file)
        checks.known_dtype(onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name, file)
        return str(proto.name), onnx.numpy_helper.to_array(proto)
