"""Tells a wrong kernel from a wrong graph, by evaluating a span as the ONNX specification says."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graphcheck.align import sampling
from graphcheck.align.blame import Cause
from graphcheck.examine.examination import Examination
from graphcheck.graph.taps import Tapping
from graphcheck.runtime.client import TensorFile
from graphcheck.tensors.metrics import as_real, difference

# onnx.reference loops in Python over each element of these.
_SLOW = (
    "MaxPool",
    "AveragePool",
    "LpPool",
    "Resize",
    "GridSample",
    "ConvTranspose",
    "RoiAlign",
    "LRN",
    "DeformConv",
)
_MOST_SLOW_ELEMENTS = 250_000


def cut(tapping: Tapping, output: str, starts: list[str]) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return the nodes from `starts` to `output` as a model with its weights inside, and its real inputs."""
    graph = tapping.graph
    known: dict[str, Any] = {**tapping.feeds}
    known |= {
        n: v for n in starts if n in graph.varying and isinstance(v := tapping.values.get(n), TensorFile)
    }
    # Sizes that the span reads from earlier tensors are inputs too, or it would hold all that made those.
    for node in graph.needed([output], known):
        if node.op_type in ("Shape", "Size") and isinstance(
            value := tapping.values.get(node.input[0]), TensorFile
        ):
            known.setdefault(node.input[0], value)
    known.pop(output, None) if output in graph.producer else None
    model = graph.part(
        graph.needed([output], known), [output], {n: (v.dtype, v.shape) for n, v in known.items()}
    )
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(graph.weight(tensor.name), tensor.name))
    inputs = {port.name: known[port.name] for port in model.graph.input}
    return model, {name: v.read() if isinstance(v, TensorFile) else v for name, v in inputs.items()}


def clears_graph(cause: Cause, seen: Examination) -> bool:
    """Say whether the graph means what the reference computes, so that only its kernel can be wrong."""
    arrays = cause.arrays()
    if (
        seen.written is None
        or arrays is None
        or cause.partner is None
        or cause.shadow is not seen.written[0].shadow
    ):
        return False
    candidates, tapping = cause.shadow.candidates, seen.written[1]
    item = candidates.items[cause.partner.index]
    if item.name not in tapping.graph.producer or cause.finding.kind == "distribution":
        return False
    model, inputs = cut(
        tapping, item.name, [candidates.items[i].name for i in candidates.span(cause.partner.index)[1]]
    )
    if math.prod(item.shape) > _MOST_SLOW_ELEMENTS and any(
        node.op_type in _SLOW for node in model.graph.node
    ):
        return False
    expected, actual = arrays
    try:
        from onnx.reference import ReferenceEvaluator

        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            meant = np.asarray(ReferenceEvaluator(model).run(None, inputs)[0])  # type: ignore[index]
    except Exception:  # it lacks contrib ops, and some corners of standard ones
        return False
    if meant.size != expected.size or (
        cause.finding.kind in ("shape", "dtype") and (meant.shape, meant.dtype) == (item.shape, item.dtype)
    ):
        return False
    meant = sampling.arrange(meant, expected.shape, cause.partner.order)
    if cause.row is not None and cause.row.verdict.passed:  # magnified later, so small elements count too
        return _elementwise(expected, meant) < _elementwise(expected, actual) / 100
    error = difference(expected, meant, masks=True).error
    return error <= cause.finding.limit or error < min(cause.finding.error / 100, 1e-4)


def _elementwise(expected: np.ndarray, actual: np.ndarray) -> float:
    left, right = as_real(expected), as_real(actual)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(right - left) / np.abs(left), posinf=1.0).max(initial=0))
