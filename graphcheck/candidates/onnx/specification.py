"""Tells a wrong kernel from a wrong graph, by evaluating a span as the ONNX specification says."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx import opsets
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.candidates.onnx.taps import Tapping
from graphcheck.check.call.examination import Examination
from graphcheck.reference import sampling
from graphcheck.runtime.client import TensorFile
from graphcheck.tensors.metrics import as_real, difference
from graphcheck.verdict.excuses import TIGHT

# onnx.reference loops in Python over each element of these; past so many, it takes over a few seconds.
_MOST_ELEMENTS = dict.fromkeys(("MaxPool", "AveragePool", "LpPool", "Resize", "ConvTranspose", "LRN"), 10**5)
_MOST_ELEMENTS |= dict.fromkeys(("GridSample", "RoiAlign", "DeformConv"), 2_000)
_MOST_BYTES = 256 << 20  # it keeps every result in memory
_FAR_BETTER = 100  # numpy's own rounding differs from torch's, but by nothing like the fault


def cut(
    tapping: Tapping, output: str, starts: list[str], *, smallest: bool = True
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return the nodes from `starts` to `output` as a model with its weights inside, and its real inputs."""
    graph = tapping.graph
    tapped = {n: v for n, v in tapping.values.items() if isinstance(v, TensorFile) and n in graph.varying}
    tapped.pop(output, None)
    known: dict[str, Any] = {**tapping.feeds, **{name: tapped[name] for name in starts if name in tapped}}
    known |= {name: array for name, array in tapping.pinned.items() if name != output}
    # A tensor of which only the shape is read is an input too, or the span would hold all that made it.
    computed, pending = set(), [output]
    while pending and smallest:
        node = None if (name := pending.pop()) in known or name in computed else graph.producer.get(name)
        computed.add(name)
        pending += graph.reads[node.name] if node and node.op_type not in ("Shape", "Size") else []
    for node in graph.needed([output], known) if smallest else ():
        if node.op_type in ("Shape", "Size") and node.input[0] in tapped and node.input[0] not in computed:
            known[node.input[0]] = tapped[node.input[0]]
    forms = {name: (value.dtype, value.shape) for name, value in known.items()}
    model = graph.part(graph.needed([output], known), [output], forms)
    declared = {port.name: port for port in graph.model.graph.input}
    for port in model.graph.input:  # a fusion may depend on an axis being dynamic
        port.CopyFrom(declared.get(port.name, port) if not smallest else port)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(graph.weight(tensor.name), tensor.name))
    inputs = {port.name: known[port.name] for port in model.graph.input}
    return model, {name: v.read() if isinstance(v, TensorFile) else v for name, v in inputs.items()}


def clears_graph(cause: Cause, seen: Examination[OnnxCandidate]) -> bool:
    """Say whether the graph means what the reference computes, so that only its kernel can be wrong."""
    arrays = cause.arrays()
    if not (seen.written and arrays and cause.partner and cause.shadow is seen.written.shadow):
        return False
    catalog, tapping = cause.shadow.catalog, tapped_of(seen).tapping
    item = catalog.items[cause.partner.index]
    if item.name not in tapping.graph.producer or cause.finding.kind == "distribution":
        return False
    starts = [catalog.items[i].name for i in catalog.span(cause.partner.index)[1]]
    model, inputs = cut(tapping, item.name, starts)
    results = _evaluate(model, inputs, math.prod(item.shape))
    if results is None:
        return False
    (expected, actual), meant = arrays, results[0]
    if meant.size != expected.size or (
        cause.finding.kind in ("shape", "dtype") and (meant.shape, meant.dtype) == (item.shape, item.dtype)
    ):
        return False
    if cause.finding.kind == "shape" and opsets.inferred_shape(model) == item.shape:
        return False
    meant = sampling.arrange(meant, expected.shape, cause.partner.order)
    if cause.row is not None and cause.row.verdict.passed:  # magnified later, so small elements count too
        return _elementwise(expected, meant) < _elementwise(expected, actual) / _FAR_BETTER
    error = difference(expected, meant, masks=True).error
    # A grid's limit is for another measure, which the kernel's own result may be within too.
    kernels = difference(expected, actual, masks=True).error if expected.shape == actual.shape else math.inf
    within = error <= cause.finding.limit and error < kernels / 2
    return within or error < min(cause.finding.error, TIGHT / 2) / _FAR_BETTER


def outputs_agree(candidate: OnnxCandidate, seen: Examination[OnnxCandidate]) -> bool | None:
    """Say whether a whole graph means what the reference computes; None if that cannot be told."""
    if sum(seen.case.sizes) > _MOST_BYTES:
        return None
    model, elements = onnx.load_model(candidate.source.graph.path), max(seen.case.sizes, default=0) // 4
    results = _evaluate(model, dict(candidate.feeds(seen.case).arrays), elements)
    if results is None or len(results) != len(seen.pairs):
        return None
    return all(seen.gauge.measure(p, result).passed for p, result in zip(seen.pairs, results, strict=True))


def _evaluate(
    model: onnx.ModelProto, inputs: dict[str, np.ndarray], elements: int
) -> list[np.ndarray] | None:
    if any(elements > _MOST_ELEMENTS.get(node.op_type, math.inf) for node in model.graph.node):
        return None
    return opsets.evaluate(model, inputs)


def _elementwise(expected: np.ndarray, actual: np.ndarray) -> float:
    left, right = as_real(expected), as_real(actual)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(right - left) / np.abs(left), posinf=1.0).max(initial=0))
