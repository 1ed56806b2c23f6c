"""`execution_metadata.yaml`, in which newer versions of `qnn-net-run` list what they wrote."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphcheck.dumps import checks
from graphcheck.errors import InputError
from graphcheck.layouts import Shape

NAME = "execution_metadata.yaml"
MAX_BYTES = 16 << 20  # a tensor takes 150 bytes
_DATATYPE = re.compile(r"QNN_DATATYPE_(B?FLOAT|U?INT|BOOL|[US]FIXED_POINT)_(\d+)")
_FIXED = {"UFIXED_POINT": "uint", "SFIXED_POINT": "int"}


@dataclass(frozen=True)
class Declared:
    """A tensor as the device has it."""

    name: str
    dtype: str  # as numpy spells it, where it can
    quantized: bool
    shape: Shape


@dataclass(frozen=True)
class Metadata:
    file: str = ""
    command: list[str] = field(default_factory=list)
    inputs: list[Declared] = field(default_factory=list)
    outputs: list[Declared] = field(default_factory=list)  # with `--debug`, every layer's

    def option(self, flag: str) -> str | None:
        """Return the value that the command gave an option."""
        return dict(zip(self.command, self.command[1:], strict=False)).get(flag)


def beside(results: Path) -> Metadata:
    """Read the file that belongs to a Result folder. Of several graphs, each has a folder of those."""
    for folder, graph in ((results.parent, None), (results.parent.parent, results.parent.name)):
        if (folder / NAME).is_file():
            return _read(checks.inside(folder, NAME), graph)
    return Metadata()


def _read(file: str, name: str | None) -> Metadata:
    with checks.reading(file, "qnn-net-run's metadata"):
        if Path(file).stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_BYTES >> 20} MB.", "dump fewer tensors.")
        document = _parsed(Path(file).read_bytes())
        graphs = [graph for graph in document.get("graphs") or () if name in (None, graph["graph_name"])]
        if len(graphs) != 1:
            return Metadata()
        sides = (
            [_declared(t, file) for t in graphs[0].get(f"{s}_tensors") or ()] for s in ("input", "output")
        )
        return Metadata(file, re.split(r"[\s=]+", document.get("command", "")), *sides)


@functools.lru_cache(1)  # each sample asks for it
def _parsed(text: bytes) -> Any:
    import yaml

    return yaml.load(text, yaml.BaseLoader)  # which makes only text, lists and mappings


def _declared(tensor: dict[str, Any], file: str) -> Declared:
    parts = _DATATYPE.fullmatch(tensor["datatype"])
    kind, bits = parts.groups() if parts else (tensor["datatype"], "")
    dtype = "bool" if kind == "BOOL" else _FIXED.get(kind, kind.lower()) + bits
    shape = checks.checked_shape(map(int, tensor["dimensions"]), file)
    return Declared(str(tensor["tensor_name"]), dtype, kind in _FIXED, shape)
