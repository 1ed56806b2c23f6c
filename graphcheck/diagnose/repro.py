"""Writes, for a finding, the smallest graph that shows it, its real inputs, and a standalone script."""

from __future__ import annotations

import hashlib
import importlib.resources
import io
import math
import re
import string
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from graphcheck import files
from graphcheck.align import sampling
from graphcheck.align.blame import Cause
from graphcheck.align.replay import Given, own_value
from graphcheck.align.shadow import Row, Shadow
from graphcheck.align.tape import Value, descendants, span
from graphcheck.diagnose import specification, torch_code
from graphcheck.errors import InputError, ProviderError
from graphcheck.examine.run import Run
from graphcheck.examine.summary import environment
from graphcheck.results import Finding
from graphcheck.runtime.client import TensorFile
from graphcheck.tensors.metrics import difference, is_exact

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_WIDER_ROWS = 3
_INLINE_BYTES = 1 << 30


@dataclass
class _Example:
    """Something to run, and what PyTorch makes of the same inputs."""

    value: Value
    given: Given  # the torch side's operands
    expected: np.ndarray
    limit: float
    model: onnx.ModelProto | None = None
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    actual: np.ndarray | None = None  # a dump's own result
    opt_level: str = "none"


def write(folder: Path, finding: Finding, cause: Cause, seen: Run | None) -> Path | None:
    """Write a reproducer and return its script; None where no single run can show the fault."""
    example = (
        _of_dump(cause)
        if seen is None
        else next((e for e in _examples(cause, seen) if _shows(e, seen)), None)
    )
    if example is None or finding.kind == "distribution":
        return None
    body, arrays = torch_code.function_body(example.value, example.given)
    arrays |= {f"input_{i}": torch_code.storable(array) for i, array in enumerate(example.inputs.values())}
    arrays |= {"expected": torch_code.storable(example.expected)}
    arrays |= {} if example.actual is None else {"actual": torch_code.storable(example.actual)}
    script, data = _script(finding, example, seen, body), io.BytesIO()
    np.savez(data, **arrays)  # type: ignore[arg-type]
    name = re.sub(r"[^A-Za-z0-9_]+", "_", finding.modules[0])[-60:].strip("_") or "model"
    mark = repr((finding.modules, finding.source, finding.op, finding.provider)).encode()
    home = folder / f"{name}-{hashlib.sha256(mark).hexdigest()[:8]}"
    if folder.is_file() or (home.exists() and any(home.iterdir()) and not (home / "repro.py").is_file()):
        raise InputError(f"{home} exists, and graphcheck did not write it.", "give --repro another folder.")
    files.write_atomically(home / "repro.py", script)  # first: it is what marks the folder as ours
    files.write_atomically(home / "data.npz", data.getvalue(), lambda _: True)
    if example.model is not None:
        _save(example.model, home)
    return home / "repro.py"


def _of_dump(cause: Cause) -> _Example | None:
    arrays = cause.arrays()
    if arrays is None or cause.shadow is None or cause.value is None:
        return None
    expected, actual = arrays[0], arrays[1].astype(arrays[0].dtype)
    return _Example(cause.value, cause.shadow.given, expected, cause.finding.limit, actual=actual)


def _examples(cause: Cause, seen: Run) -> Iterator[_Example]:
    """Yield ever larger parts of the graph as it is written; a fusion may need a node's neighbours."""
    assert seen.written is not None
    shadow, level = seen.written[0].shadow, seen.target.opt_level
    levels = dict.fromkeys([level] if cause.finding.stage == "runtime-optimizer" else ["none", level])
    anchor = cause.row.value if cause.row else cause.value
    after = {anchor, *descendants(anchor)} if anchor else set()
    rows = sorted(
        (row for value, row in shadow.rows.items() if value in after), key=lambda row: row.value.index
    )
    first = span([anchor], cause.shadow.given if cause.shadow else ())[0] if anchor else []
    inside = {value for step in first for value in step.outputs} | after
    for row in rows[:_WIDER_ROWS] if seen.case.probe is None or not seen.refusal else ():
        given = {value: read for value, read in shadow.given.items() if value not in inside}
        for opt_level in levels:
            if example := _part(shadow, row, given, seen, opt_level):
                yield example
    given = {value: read for value, read in shadow.given.items() if value not in inside}
    for row in rows[:1] * _WIDER_ROWS if not seen.refusal else ():  # or those that come before it
        earlier = {value for value in span([row.value], given)[1] if value.step}
        given = {value: read for value, read in given.items() if value not in earlier}
        if earlier and (example := _part(shadow, row, given, seen, level)):
            yield example
    for position in seen.failing or range(len(seen.case.tape.outputs) * bool(seen.refusal)):
        graph, output = seen.candidate.graph, seen.outputs.get(position)
        name = seen.pairs.get(position, graph.outputs[min(position, len(graph.outputs) - 1)])
        if name in graph.producer:
            model, inputs = specification.cut(seen.written[1], name, [], smallest=False)
            expected = sampling.plain_array(seen.case.tape.results[position])
            limit = (output and output.limit) or seen.judge.floor(position)
            yield _Example(
                seen.case.tape.outputs[position], {}, expected, limit, model, inputs, opt_level=level
            )


def _part(shadow: Shadow, row: Row, given: Given, seen: Run, opt_level: str) -> _Example | None:
    assert seen.written is not None
    items, tapping = shadow.candidates.items, seen.written[1]
    item, expected = items[row.partner.index], own_value(given, row.value)
    if expected is None or item.name not in tapping.graph.producer or row.partner.order or item.layout:
        return None
    roots = [shadow.rows[value] for value in span([row.value], given)[1] if value in shadow.rows]
    starts = [items[shadow.candidates.family[root.partner.index]].name for root in roots]
    model, inputs = specification.cut(tapping, item.name, starts)
    raw = tapping.values.get(item.name)
    if not isinstance(raw, TensorFile) or raw.dtype != item.dtype:  # quantized, and read through its scale
        return None
    formal = row.value in seen.case.tape.outputs or any(
        c.finding.kind in ("shape", "dtype") and c.value is row.value for c in seen.causes
    )
    if not formal and expected.size == math.prod(item.shape):  # layout and width are no fault between layers
        expected = expected.reshape(item.shape)
        expected = (
            expected
            if is_exact(expected.dtype)
            and not row.verdict.passed
            and expected.itemsize <= item.dtype.itemsize
            else expected.astype(item.dtype)
        )
    # An agreeing row is here only for a fusion or for a magnified error, which must then be plain to see.
    limit = (
        row.verdict.limit
        if not row.verdict.passed
        else max(row.verdict.limit * 10, 1e-4 * bool(row.verdict.limit))
    )
    return _Example(row.value, given, expected, limit, model, inputs, opt_level=opt_level)


def _shows(example: _Example, seen: Run) -> bool:
    """Run an example as its script will, and say whether the fault is still there."""
    assert example.model is not None
    _widen_ports(example)
    home = Path(tempfile.mkdtemp(dir=seen.target.scratch))
    _save(example.model, home)
    try:
        with seen.target.worker.open(
            home / "model.onnx", opt_level=example.opt_level, require_nodes=False
        ) as session:
            feeds = {name: torch_code.storable(array) for name, array in example.inputs.items()}
            (result,) = session.run(feeds, home).values()
    except ProviderError:
        return seen.refusal is not None
    expected = torch_code.storable(example.expected)
    if not isinstance(result, TensorFile):
        return False
    return (result.shape, result.dtype) != (expected.shape, expected.dtype) or difference(
        expected, result.read()
    ).error > example.limit


def _widen_ports(example: _Example) -> None:
    """numpy has no bfloat16 or float8, so such inputs and outputs cross as float32, through a Cast."""
    assert example.model is not None
    graph = example.model.graph
    for port in graph.input:
        if example.inputs[port.name].dtype.isbuiltin != 1:
            narrow, name = port.type.tensor_type.elem_type, port.name
            port.name, port.type.tensor_type.elem_type = f"{name}_float32", onnx.TensorProto.FLOAT
            graph.node.insert(0, helper.make_node("Cast", [port.name], [name], to=narrow))
            example.inputs[port.name] = example.inputs.pop(name)
    expected, (port,) = torch_code.storable(example.expected), graph.output
    if example.expected.dtype.isbuiltin != 1:
        graph.node.append(
            helper.make_node("Cast", [port.name], [f"{port.name}_float32"], to=onnx.TensorProto.FLOAT)
        )
        port.name, example.expected = f"{port.name}_float32", expected
    # A bug report's file should pass onnx.checker, which wants a type for each output.
    if example.model.ByteSize() < _INLINE_BYTES:
        inferred = onnx.shape_inference.infer_shapes(example.model).graph
        known = [
            v
            for v in (*inferred.output, *inferred.value_info)
            if v.name == port.name and v.type.tensor_type.elem_type
        ]
        for value in known[:1]:
            axes = [None] * (
                len(value.type.tensor_type.shape.dim)
                if value.type.tensor_type.HasField("shape")
                else expected.ndim
            )
            port.CopyFrom(helper.make_tensor_value_info(port.name, value.type.tensor_type.elem_type, axes))


def _save(model: onnx.ModelProto, home: Path) -> None:
    if model.ByteSize() < _INLINE_BYTES:
        files.write_atomically(home / "model.onnx", model.SerializeToString(), lambda _: True)
        return
    (home / "model.data").unlink(missing_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save_model(copy, home / "model.onnx", save_as_external_data=True, location="model.data")


def _script(finding: Finding, example: _Example, seen: Run | None, body: str) -> str:
    worker = seen.target.worker if seen else None
    where = f"{finding.op or 'An op'} in {finding.modules[0] or 'the model'} ({finding.source or 'no line'})"
    constants = {
        "finding": where
        + "".join(
            f"; {label}: {text}" for label, text in (("stage", finding.stage), ("hint", finding.hint)) if text
        ),
        "versions": environment(
            worker.version if worker else None, finding.stage in ("translation", "onnx-optimizer")
        ),
        "provider": worker and worker.name,
        "plugin": worker and worker.provider.entry.plugin,
        "options": worker.options if worker else {},
        "opt_level": _LEVELS[example.opt_level],
        "inputs": list(example.inputs),
        "limit": float(example.limit) if math.isfinite(example.limit) else 0.0,
    }
    template = importlib.resources.files(__package__).joinpath("repro_script.txt").read_text(encoding="utf-8")
    return string.Template(template).substitute(
        {key: ascii(value) for key, value in constants.items()}, torch=body
    )
