"""Finds, for a reproducer, the smallest part of a graph that still shows a fault, with its real inputs."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphcheck import reproducer
from graphcheck.align.blame import Cause
from graphcheck.align.match.state import Row
from graphcheck.candidates.onnx import cutting
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.check.call.examination import Examination
from graphcheck.errors import ProviderError
from graphcheck.explain.explainer import TorchExample
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given, own_value
from graphcheck.reference.tape import descendants, span
from graphcheck.reproducer import graph_file
from graphcheck.runtime.client import TensorFile
from graphcheck.tensors.metrics import difference, is_exact

Seen = Examination[OnnxCandidate]

_WIDER_ROWS = 3  # a fusion spans a few layers at most
# A difference that no other build's rounding gives is so many times its limit, and at least so large.
_PLAINLY_OVER = 10
_LEAST_VISIBLE = 1e-4


def smallest(cause: Cause, seen: Seen) -> TorchExample | None:
    """Return the first of ever larger parts of the graph that shows the fault when it runs alone."""
    for example in _ever_larger(cause, seen):
        if example and _shows_a_fault(example, seen):
            example.worker = seen.candidate.loaded.worker
            example.dynamo = cause.finding.stage in ("translation", "onnx-optimizer")
            return example
    return None


def _ever_larger(cause: Cause, seen: Seen) -> Iterator[TorchExample | None]:
    """Yield the faulty layer, then that with its neighbours, which a fusion may need, and then the whole."""
    assert seen.written
    shadow = seen.written.shadow
    deployed_level = seen.candidate.loaded.opt_level
    levels = [deployed_level]
    if cause.finding.stage != "runtime-optimizer" and deployed_level != "none":
        levels.insert(0, "none")

    anchor = cause.row.value if cause.row else cause.value
    if anchor:
        later = {anchor, *descendants(anchor)}
        rows = [
            shadow.rows[value] for value in sorted(later & shadow.rows.keys(), key=lambda value: value.index)
        ]
        own_steps, _ = span([anchor], cause.shadow.given if cause.shadow else ())
        computed = later.union(*(step.outputs for step in own_steps))
        given = {value: read for value, read in shadow.given.items() if value not in computed}

        if not (seen.case.probe and seen.refusal):
            for row in rows[:_WIDER_ROWS]:
                for level in levels:
                    yield _part(row, given, seen, level)
        if rows and not seen.refusal:
            yield from _with_earlier_layers(rows[0], given, seen)
    yield from _whole_graphs(seen)


def _with_earlier_layers(row: Row, given: Given, seen: Seen) -> Iterator[TorchExample | None]:
    for _ in range(_WIDER_ROWS):
        _, operands = span([row.value], given)
        earlier = {value for value in operands if value.step}
        if not earlier:
            return
        given = {value: read for value, read in given.items() if value not in earlier}
        yield _part(row, given, seen, seen.candidate.loaded.opt_level)


def _whole_graphs(seen: Seen) -> Iterator[TorchExample]:
    """Yield all that leads to each output that fails, or that the graph refused to compute."""
    tape = seen.case.tape
    graph = seen.candidate.source.graph
    positions = range(len(tape.outputs)) if seen.refusal else seen.failing
    for position in positions:
        name = seen.pairs.get(position, graph.outputs[min(position, len(graph.outputs) - 1)])
        if name not in graph.producer:
            continue
        model, inputs = cutting.cut(tapped_of(seen).tapping, name, [], smallest=False)
        output = seen.outputs.get(position)
        limit = (output and output.limit) or seen.gauge.expectation.floor(position)
        expected = sampling.plain_array(tape.results[position])
        level = seen.candidate.loaded.opt_level
        yield TorchExample(
            expected, limit, model, inputs, opt_level=level, value=tape.outputs[position], given={}
        )


def _part(row: Row, given: Given, seen: Seen, opt_level: str) -> TorchExample | None:
    """Return the nodes from the `given` values to a row's; None if the two cannot be compared plainly."""
    assert seen.written
    shadow = seen.written.shadow
    catalog = shadow.catalog
    tapping = tapped_of(seen).tapping
    result = catalog.items[row.partner.index]
    expected = own_value(given, row.value)
    if expected is None or result.name not in tapping.graph.producer or row.partner.order or result.layout:
        return None
    stored = tapping.tensor(result.name)
    if stored is None or stored.dtype != result.dtype:  # it is read through its scale
        return None

    starts = []
    for operand in span([row.value], given)[1]:
        if operand in shadow.rows:
            starts.append(catalog.items[catalog.family[shadow.rows[operand].partner.index]].name)
    model, inputs = cutting.cut(tapping, result.name, starts)

    if not _form_matters(row, seen) and expected.size == math.prod(result.shape):
        is_wrong_integer = is_exact(expected.dtype) and not row.verdict.passed
        keeps_its_dtype = is_wrong_integer and expected.itemsize <= result.dtype.itemsize
        expected = expected.reshape(result.shape).astype(expected.dtype if keeps_its_dtype else result.dtype)
    limit = row.verdict.limit
    if row.verdict.passed and limit:  # it is here only for a fusion or for a magnified error
        limit = max(limit * _PLAINLY_OVER, _LEAST_VISIBLE)
    return TorchExample(expected, limit, model, inputs, opt_level=opt_level, value=row.value, given=given)


def _form_matters(row: Row, seen: Seen) -> bool:
    """Say whether a row's shape and dtype count. Between layers, layout and width are no fault."""
    if row.value in seen.case.tape.outputs:
        return True
    return any(cause.finding.kind in ("shape", "dtype") and cause.value is row.value for cause in seen.causes)


def _shows_a_fault(example: TorchExample, seen: Seen) -> bool:
    """Run an example as its script will, and say whether the fault is still there."""
    with tempfile.TemporaryDirectory(dir=seen.candidate.loaded.scratch, ignore_cleanup_errors=True) as folder:
        return _shows_a_fault_in(Path(folder), example, seen)


def _shows_a_fault_in(folder: Path, example: TorchExample, seen: Seen) -> bool:
    assert example.model is not None
    loaded = seen.candidate.loaded
    graph_file.widen_ports(example)
    graph_file.save_graph(example.model, folder)
    feeds = {name: reproducer.storable(array) for name, array in example.inputs.items()}
    try:
        with loaded.worker.open(
            folder / "model.onnx", opt_level=example.opt_level, require_nodes=False
        ) as session:
            (result,) = session.run(feeds, folder).values()
    except ProviderError:  # which is the fault itself, or else this example is of no use
        return seen.refusal is not None
    if not isinstance(result, TensorFile):
        return False
    expected = reproducer.storable(example.expected)
    same_form = (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return not same_form or difference(expected, result.read()).error > example.limit
