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
from graphcheck.align.blame import Cause
from graphcheck.align.shadow import Row, Shadow
from graphcheck.check.examination import Examination
from graphcheck.errors import InputError, ProviderError
from graphcheck.explain import specification, torch_code
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given, own_value
from graphcheck.reference.tape import Value, descendants, span
from graphcheck.results import Finding
from graphcheck.runtime.client import TensorFile
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.versions import environment

_WIDER_ROWS = 3  # a fusion spans a few layers at most
_INLINE_BYTES = 1 << 30  # half of protobuf's limit
_PLAIN, _VISIBLE = (
    10,
    1e-4,
)  # times its limit, and at least: a difference that no other build's rounding gives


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


def write(folder: Path, cause: Cause, seen: Examination) -> Path | None:
    """Write a reproducer and return its script; None where no single run can show the fault."""
    finding = cause.finding
    if finding.kind in ("distribution", "interface", "state"):
        return None
    shown = (e for e in _examples(cause, seen) if _shows(e, seen)) if seen.candidate.runs else _of_dump(cause)
    if (example := next(shown, None)) is None:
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


def _of_dump(cause: Cause) -> Iterator[_Example]:
    if (arrays := cause.arrays()) and cause.shadow and cause.value:
        expected, actual = arrays[0], arrays[1].astype(arrays[0].dtype)
        yield _Example(cause.value, cause.shadow.given, expected, cause.finding.limit, actual=actual)


def _examples(cause: Cause, seen: Examination) -> Iterator[_Example]:
    """Yield ever larger parts of the graph as it is written; a fusion may need a node's neighbours."""
    assert seen.written is not None
    shadow, level = seen.written.shadow, seen.onnx.target.opt_level
    levels = dict.fromkeys([level] if cause.finding.stage == "runtime-optimizer" else ["none", level])
    anchor = cause.row.value if cause.row else cause.value
    after = {anchor, *descendants(anchor)} if anchor else set()
    rows = [shadow.rows[value] for value in sorted(after & shadow.rows.keys(), key=lambda value: value.index)]
    first = span([anchor], cause.shadow.given if cause.shadow else ())[0] if anchor else []
    inside = {value for step in first for value in step.outputs} | after
    given = {value: read for value, read in shadow.given.items() if value not in inside}
    for row in rows[:_WIDER_ROWS] if seen.case.probe is None or not seen.refusal else ():
        yield from filter(None, (_part(shadow, row, given, seen, opt_level) for opt_level in levels))
    for row in rows[:1] * _WIDER_ROWS if not seen.refusal else ():  # or those that come before it
        earlier = {value for value in span([row.value], given)[1] if value.step}
        given = {value: read for value, read in given.items() if value not in earlier}
        if earlier and (example := _part(shadow, row, given, seen, level)):
            yield example
    for position in seen.failing or range(len(seen.case.tape.outputs) * bool(seen.refusal)):
        graph, output = seen.onnx.source.graph, seen.outputs.get(position)
        name = seen.pairs.get(position, graph.outputs[min(position, len(graph.outputs) - 1)])
        if name in graph.producer:
            model, inputs = specification.cut(seen.tapped.tapping, name, [], smallest=False)
            expected = sampling.plain_array(seen.case.tape.results[position])
            limit = (output and output.limit) or seen.judge.floor(position)
            value = seen.case.tape.outputs[position]
            yield _Example(value, {}, expected, limit, model, inputs, opt_level=level)


def _part(shadow: Shadow, row: Row, given: Given, seen: Examination, opt_level: str) -> _Example | None:
    items, tapping = shadow.catalog.items, seen.tapped.tapping
    item, expected = items[row.partner.index], own_value(given, row.value)
    if expected is None or item.name not in tapping.graph.producer or row.partner.order or item.layout:
        return None
    roots = [shadow.rows[value] for value in span([row.value], given)[1] if value in shadow.rows]
    starts = [items[shadow.catalog.family[root.partner.index]].name for root in roots]
    model, inputs = specification.cut(tapping, item.name, starts)
    raw = tapping.values.get(item.name)
    if not isinstance(raw, TensorFile) or raw.dtype != item.dtype:  # quantized, and read through its scale
        return None
    formal = row.value in seen.case.tape.outputs or any(
        c.finding.kind in ("shape", "dtype") and c.value is row.value for c in seen.causes
    )
    if not formal and expected.size == math.prod(item.shape):  # layout and width are no fault between layers
        kept = (
            is_exact(expected.dtype) and not row.verdict.passed and expected.itemsize <= item.dtype.itemsize
        )
        expected = expected.reshape(item.shape).astype(expected.dtype if kept else item.dtype)
    limit = row.verdict.limit
    if row.verdict.passed and limit:  # it is here only for a fusion or for a magnified error
        limit = max(limit * _PLAIN, _VISIBLE)
    return _Example(row.value, given, expected, limit, model, inputs, opt_level=opt_level)


def _shows(example: _Example, seen: Examination) -> bool:
    """Run an example as its script will, and say whether the fault is still there."""
    assert example.model is not None
    _widen_ports(example)
    path = Path(tempfile.mkdtemp(dir=seen.onnx.target.scratch), "model.onnx")
    _save(example.model, path.parent)
    feeds = {name: torch_code.storable(array) for name, array in example.inputs.items()}
    try:
        with seen.onnx.target.worker.open(path, opt_level=example.opt_level, require_nodes=False) as session:
            (result,) = session.run(feeds, path.parent).values()
    except ProviderError:  # which is the fault itself, or else this example is of no use
        return seen.refusal is not None
    expected = torch_code.storable(example.expected)
    if not isinstance(result, TensorFile):
        return False
    alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return not alike or difference(expected, result.read()).error > example.limit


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
        name, port.name, example.expected = port.name, f"{port.name}_float32", expected
        graph.node.append(helper.make_node("Cast", [name], [port.name], to=onnx.TensorProto.FLOAT))
    # A bug report's file should pass onnx.checker, which wants a type for each output.
    if example.model.ByteSize() < _INLINE_BYTES:
        inferred = onnx.shape_inference.infer_shapes(example.model).graph
        types = (v.type.tensor_type for v in (*inferred.output, *inferred.value_info) if v.name == port.name)
        if known := next((each for each in types if each.elem_type), None):
            rank = len(known.shape.dim) if known.HasField("shape") else expected.ndim
            port.CopyFrom(helper.make_tensor_value_info(port.name, known.elem_type, [None] * rank))


def _save(model: onnx.ModelProto, home: Path) -> None:
    if model.ByteSize() < _INLINE_BYTES:
        files.write_atomically(home / "model.onnx", model.SerializeToString(), lambda _: True)
        return
    (home / "model.data").unlink(missing_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save_model(copy, home / "model.onnx", save_as_external_data=True, location="model.data")


def _script(finding: Finding, example: _Example, seen: Examination, body: str) -> str:
    worker = seen.onnx.target.worker if seen.candidate.runs else None
    where = f"{finding.op or 'An op'} in {finding.modules[0] or 'the model'} ({finding.source or 'no line'})"
    facts = {"stage": finding.stage, "hint": finding.hint}
    constants = {
        "finding": where + "".join(f"; {label}: {text}" for label, text in facts.items() if text),
        "versions": environment(
            worker.version if worker else None, finding.stage in ("translation", "onnx-optimizer")
        ),
        "provider": worker and worker.name,
        "plugin": worker and worker.provider.entry.plugin,
        "options": worker.options if worker else {},
        "opt_level": "ORT_DISABLE_ALL"
        if example.opt_level == "none"
        else f"ORT_ENABLE_{example.opt_level.upper()}",
        "inputs": list(example.inputs),
        "limit": float(example.limit) if math.isfinite(example.limit) else 0.0,
    }
    template = importlib.resources.files(__package__).joinpath("repro_script.txt").read_text(encoding="utf-8")
    literals = {key: ascii(value) for key, value in constants.items()}
    return string.Template(template).substitute(literals, torch=body)
