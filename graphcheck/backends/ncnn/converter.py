"""Runs pnnx's program. Its Python package would import torch, and hides the program's failures."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import ncnn

from graphcheck.backends.driver import Captured
from graphcheck.backends.ncnn.graph import ParamGraph

Shapes = Sequence[Sequence[int]]

_TYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c", "bool": "bool"}
_LAST_WORDS = 3  # lines of its log


def program() -> Path:
    """Return where pnnx is."""
    package = importlib.util.find_spec("pnnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'pnnx'")
    return Path(package.origin).with_name("pnnx.exe" if os.name == "nt" else "pnnx")


def convert(model: Captured, folder: Path) -> Path:
    """Return the `.param` file that pnnx writes at its defaults, if ncnn takes it."""
    # It writes beside the model, and looks there for an ONNX file's external weights.
    for source in filter(Path.is_file, (model.path, Path(f"{model.path}.data"))):
        _link(source, folder / source.name)

    path = folder / "model.ncnn.param"
    command = [str(program()), model.path.name]
    command += [f"ncnnparam={path.name}", "ncnnbin=model.ncnn.bin", "ncnnpy=model_ncnn.py"]
    if model.inputs and all(port.shape for port in model.inputs):  # no scalar can be spelled; a trace has it
        command.append(f"inputshape={_spelled(model.shapes[0], model)}")
        if (others := _other_shapes(model)) is not None:
            command.append(f"inputshape2={_spelled(others, model)}")
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    log = done.stderr.decode(errors="replace").strip().splitlines()
    if done.returncode or not path.is_file():
        said = [line for line in log if "what():" in line or "Error:" in line] or log[-_LAST_WORDS:]
        raise RuntimeError(f"pnnx ended with status {done.returncode}: {' '.join(said)}")

    # pnnx reports success whatever it left out.
    ParamGraph(path)  # which names the ops that ncnn lacks
    if ncnn.Net().load_param(str(path)):
        said = [line for line in log if "unsupported" in line or "not supported" in line]
        raise RuntimeError(f"it refuses the file that pnnx wrote. {'; '.join(dict.fromkeys(said))}")
    return path


def _link(source: Path, target: Path) -> None:
    try:
        target.symlink_to(source.absolute())
    except OSError:  # Windows allows few users that
        shutil.copyfile(source, target)


def _other_shapes(model: Captured) -> Shapes | None:
    """Return shapes that differ from the first in every dynamic axis, which is how pnnx learns of those."""
    first = model.shapes[0]
    axes = []
    for position, port in enumerate(model.inputs):
        axes += [(position, axis) for axis, size in enumerate(port.shape or ()) if not isinstance(size, int)]
    if not axes:
        return None

    def unchanged_in(shapes: Shapes) -> list[tuple[int, int]]:
        return [
            (position, axis) for position, axis in axes if shapes[position][axis] == first[position][axis]
        ]

    of_its_ranks = [shapes for shapes in model.shapes if list(map(len, shapes)) == list(map(len, first))]
    others = [list(shape) for shape in min(of_its_ranks, key=lambda shapes: len(unchanged_in(shapes)))]
    for position, axis in unchanged_in(others):
        others[position][axis] *= 2  # which keeps it a multiple of whatever the model needs
    return others


def _spelled(shapes: Shapes, model: Captured) -> str:
    """Return shapes with the inputs' types, as in [1,3,8,8]f32,[1,5]i64."""
    parts = []
    for shape, port in zip(shapes, model.inputs, strict=True):
        family = str(port.dtype).rstrip("0123456789")
        parts.append(f"[{','.join(map(str, shape))}]{str(port.dtype).replace(family, _TYPES[family])}")
    return ",".join(parts)
