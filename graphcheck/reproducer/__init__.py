"""Writes a folder that shows one difference without graphcheck: a script, its data and a graph."""

from __future__ import annotations

import importlib.resources
import inspect
import io
import math
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
from onnx import helper

from graphcheck import files
from graphcheck.errors import InputError
from graphcheck.runtime.client import Worker
from graphcheck.tensors.metrics import as_real
from graphcheck.versions import environment, of_onnx

_INLINE_BYTES = 1 << 30  # half of protobuf's limit
_NO_TORCH = '    sys.exit("This part of the model cannot be written as torch calls; run without --torch.")'
_BY_VALUE = "difference(expected, np.asarray(run()[0]))"
_IMPORTS_OF_OURS = re.compile(r"^from (__future__|graphcheck)\b\S* import .*\n", re.MULTILINE)


@dataclass
class Example:
    """Something to run, and what PyTorch makes of the same inputs."""

    expected: np.ndarray
    limit: float
    model: onnx.ModelProto | None = None
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    actual: np.ndarray | None = None  # a dump's own result
    opt_level: str = "none"
    output: int | None = 0  # the position of the one that shows it; None where a `Judge` reads them all
    worker: Worker | None = None  # whose provider runs the graph; None for recorded values
    dynamo: bool = False  # the version of onnxscript matters


@dataclass(frozen=True)
class Judge:
    """A check that takes the place of comparing values."""

    expression: str  # of `expected` and `run()`; it gives what is wrong, or None
    modules: Sequence[ModuleType] = ()  # copied into the script, so they need only numpy and each other


def write(
    home: Path,
    example: Example,
    finding: str,
    *,
    in_torch: tuple[str, Mapping[str, np.ndarray]] | None = None,
    judge: Judge | None = None,
) -> Path:
    """Write a reproducer into `home`, and return its script.

    Args:
        home: A new folder, or an earlier reproducer's.
        example: What the script runs.
        finding: The line that it starts with.
        in_torch: The body of `run_torch(data)`, and the arrays that it reads.
        judge: How a result is judged, if not by its values.
    """
    if home.parent.is_file() or (home.exists() and any(home.iterdir()) and not (home / "repro.py").is_file()):
        raise InputError(f"{home} exists, and graphcheck did not write it.", "give --repro another folder.")
    if example.model is not None:
        widen_ports(example)
    body, operands = in_torch or (_NO_TORCH, {})
    arrays = {f"input_{i}": array for i, array in enumerate(example.inputs.values())}
    arrays |= {"expected": example.expected, **operands}
    arrays |= {} if example.actual is None else {"actual": example.actual}
    np.savez_compressed(data := io.BytesIO(), **{name: storable(array) for name, array in arrays.items()})  # type: ignore[arg-type]
    script = _script(example, finding, body, judge or Judge(_BY_VALUE))
    files.write_atomically(home / "repro.py", script)  # first: it is what marks the folder as ours
    files.write_atomically(home / "data.npz", data.getvalue(), lambda _: True)
    if example.model is not None:
        save_graph(example.model, home)
    return home / "repro.py"


def storable(array: np.ndarray) -> np.ndarray:
    """Return an array that numpy alone can load: bfloat16 and the like become float32."""
    return array if array.dtype.isbuiltin == 1 else as_real(array)


def widen_ports(example: Example) -> None:
    """numpy has no bfloat16 or float8, so such inputs and outputs cross as float32, through a Cast."""
    assert example.model is not None
    graph = example.model.graph
    for port in graph.input:
        if port.name in example.inputs and example.inputs[port.name].dtype.isbuiltin != 1:
            narrow, name = port.type.tensor_type.elem_type, port.name
            port.name, port.type.tensor_type.elem_type = f"{name}_float32", onnx.TensorProto.FLOAT
            graph.node.insert(0, helper.make_node("Cast", [port.name], [name], to=narrow))
            example.inputs[port.name] = example.inputs.pop(name)
    expected, port = storable(example.expected), graph.output[example.output or 0]
    if example.expected.dtype.isbuiltin != 1:
        name, port.name, example.expected = port.name, f"{port.name}_float32", expected
        graph.node.append(helper.make_node("Cast", [name], [port.name], to=onnx.TensorProto.FLOAT))
    # A bug report's file should pass onnx.checker, which wants a type for each output.
    if example.model.ByteSize() < _INLINE_BYTES:
        try:
            inferred = onnx.shape_inference.infer_shapes(example.model).graph
        except onnx.shape_inference.InferenceError:  # a shape that the graph declares wrongly may be the bug
            inferred = graph
        types = (v.type.tensor_type for v in (*inferred.output, *inferred.value_info) if v.name == port.name)
        if known := next((each for each in types if each.elem_type), None):
            rank = len(known.shape.dim) if known.HasField("shape") else expected.ndim
            port.CopyFrom(helper.make_tensor_value_info(port.name, known.elem_type, [None] * rank))


def save_graph(model: onnx.ModelProto, home: Path) -> None:
    """Write `model.onnx`, with large weights in a file beside it."""
    if model.ByteSize() < _INLINE_BYTES:
        files.write_atomically(home / "model.onnx", model.SerializeToString(), lambda _: True)
        return
    (home / "model.data").unlink(missing_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save_model(copy, home / "model.onnx", save_as_external_data=True, location="model.data")


def _script(example: Example, finding: str, body: str, judge: Judge) -> str:
    worker = example.worker
    level, outputs = example.opt_level, example.model.graph.output if example.model else ()
    constants = {
        "finding": finding,
        "versions": environment() | of_onnx(worker.version if worker else None, dynamo=example.dynamo),
        "provider": worker and worker.name,
        "plugin": worker and worker.plugin,
        "options": dict(worker.options) if worker else {},
        "opt_level": "ORT_DISABLE_ALL" if level == "none" else f"ORT_ENABLE_{level.upper()}",
        "inputs": list(example.inputs),
        "outputs": [port.name for at, port in enumerate(outputs) if example.output in (at, None)],
        "limit": float(example.limit) if math.isfinite(example.limit) else 0.0,
    }
    copies = "".join(f"{_IMPORTS_OF_OURS.sub('', inspect.getsource(each))}\n\n" for each in judge.modules)
    template = importlib.resources.files(__package__).joinpath("script.txt").read_text(encoding="utf-8")
    literals = {key: ascii(value) for key, value in constants.items()}
    return string.Template(template).substitute(literals, torch=body, copies=copies, judge=judge.expression)
