"""Writes, for a finding, the smallest graph that shows it, its real inputs, and a standalone script."""

from __future__ import annotations

import hashlib
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graphcheck import reproducer
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.candidates.onnx import specification
from graphcheck.check.call.examination import Examination
from graphcheck.errors import ProviderError
from graphcheck.explain import torch_code
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given, own_value
from graphcheck.reference.tape import Value, descendants, span
from graphcheck.runtime.client import TensorFile
from graphcheck.tensors.metrics import difference, is_exact

_WIDER_ROWS = 3  # a fusion spans a few layers at most
_PLAIN, _VISIBLE = (
    10,
    1e-4,
)  # times its limit, and at least: a difference that no other build's rounding gives


@dataclass(kw_only=True)
class _Example(reproducer.Example):
    value: Value
    given: Given  # the torch side's operands


def write(folder: Path, cause: Cause, seen: Examination) -> Path | None:
    """Write a reproducer and return its script; None where no single run can show the fault."""
    finding = cause.finding
    if finding.kind in ("distribution", "interface", "state") or cause.supplied:
        return None
    shown = (e for e in _examples(cause, seen) if _shows(e, seen)) if seen.candidate.runs else _of_dump(cause)
    if (example := next(shown, None)) is None:
        return None
    name = re.sub(r"[^A-Za-z0-9_]+", "_", finding.modules[0])[-60:].strip("_") or "model"
    mark = repr((finding.modules, finding.source, finding.op, finding.provider)).encode()
    home = folder / f"{name}-{hashlib.sha256(mark).hexdigest()[:8]}"
    where = f"{finding.op or 'An op'} in {finding.modules[0] or 'the model'} ({finding.source or 'no line'})"
    facts = {"stage": finding.stage, "hint": finding.hint}
    return reproducer.write(
        home,
        example,
        where + "".join(f"; {label}: {text}" for label, text in facts.items() if text),
        seen.onnx.target.worker if seen.candidate.runs else None,
        dynamo=finding.stage in ("translation", "onnx-optimizer"),
        in_torch=torch_code.function_body(example.value, example.given),
    )


def _of_dump(cause: Cause) -> Iterator[_Example]:
    if (arrays := cause.arrays()) and cause.shadow and cause.value:
        expected, actual = arrays[0], arrays[1].astype(arrays[0].dtype)
        yield _Example(
            expected, cause.finding.limit, actual=actual, value=cause.value, given=cause.shadow.given
        )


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
            limit = (output and output.limit) or seen.gauge.expectation.floor(position)
            value = seen.case.tape.outputs[position]
            yield _Example(expected, limit, model, inputs, opt_level=level, value=value, given={})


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
    return _Example(expected, limit, model, inputs, opt_level=opt_level, value=row.value, given=given)


def _shows(example: _Example, seen: Examination) -> bool:
    """Run an example as its script will, and say whether the fault is still there."""
    assert example.model is not None
    reproducer.widen_ports(example)
    path = Path(tempfile.mkdtemp(dir=seen.onnx.target.scratch), "model.onnx")
    reproducer.save_graph(example.model, path.parent)
    feeds = {name: reproducer.storable(array) for name, array in example.inputs.items()}
    try:
        with seen.onnx.target.worker.open(path, opt_level=example.opt_level, require_nodes=False) as session:
            (result,) = session.run(feeds, path.parent).values()
    except ProviderError:  # which is the fault itself, or else this example is of no use
        return seen.refusal is not None
    expected = reproducer.storable(example.expected)
    if not isinstance(result, TensorFile):
        return False
    alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return not alike or difference(expected, result.read()).error > example.limit
