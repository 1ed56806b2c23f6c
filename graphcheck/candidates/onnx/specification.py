"""Tells a wrong kernel from a wrong graph, by evaluating a span as the ONNX specification says.

The idea: a faulty span is cut out of the graph, and `onnx.reference` evaluates it on the operands that the
runtime had. If that gives the reference's result, the graph means the right thing, and the kernel is wrong.

The invariant: a graph is cleared only by an evaluation. One that is too slow, or fails, clears nothing.
"""

from __future__ import annotations

import math

import numpy as np
import onnx

from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx import cutting, one_plane, opsets
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.check.call.examination import Examination
from graphcheck.reference import sampling
from graphcheck.tensors.metrics import as_real, difference
from graphcheck.tensors.trace import Traced
from graphcheck.verdict.excuses import TIGHT

# onnx.reference loops in Python over each element of these; past so many, it takes over a few seconds.
_MOST_ELEMENTS = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool", "Resize", "ConvTranspose", "LRN"), 100_000),
    **dict.fromkeys(("GridSample", "RoiAlign", "DeformConv"), 2_000),
}
_MOST_BYTES = 256 << 20  # it keeps every result in memory
_BYTES_PER_ELEMENT = 4  # of float32, for a guess at a result's elements from its size
_FAR_BETTER = 100  # numpy's own rounding differs from torch's, but by nothing like the fault


def clears_graph(cause: Cause, seen: Examination[OnnxCandidate]) -> bool | None:
    """Say whether the graph means what the reference computes, so that only its kernel can be wrong.

    None says that the evaluation would take too long.
    """
    if seen.written is None or cause.shadow is not seen.written.shadow or cause.partner is None:
        return False
    catalog = cause.shadow.catalog
    tapping = tapped_of(seen).tapping
    result = catalog.items[cause.partner.index]
    if result.name not in tapping.graph.producer or cause.finding.kind == "distribution":
        return False
    arrays = cause.arrays()
    if arrays is None:
        return False
    expected, actual = arrays

    starts = [catalog.items[index].name for index in catalog.span(cause.partner.index).starts]
    model, inputs = cutting.cut(tapping, result.name, starts)
    if _is_too_slow(model, math.prod(result.shape)):
        return _clears_worst_plane(cause, model, inputs, expected=expected, actual=actual)
    evaluated = opsets.evaluate(model, inputs)
    if evaluated is None:
        return False
    specified = evaluated[0]
    if specified.size != expected.size or _wrong_form_is_specified(cause, result, model, specified):
        return False
    specified = sampling.arrange(specified, expected.shape, cause.partner.order)
    return _is_clearly_nearer(cause, expected=expected, specified=specified, actual=actual)


def _clears_worst_plane(
    cause: Cause,
    model: onnx.ModelProto,
    inputs: dict[str, np.ndarray],
    *,
    expected: np.ndarray,
    actual: np.ndarray,
) -> bool | None:
    """Say the same as `clears_graph` of the plane in which the kernel is furthest off."""
    assert cause.partner
    if cause.finding.kind in ("shape", "dtype"):
        return False
    if cause.partner.order is not None or expected.shape != actual.shape:
        return None
    with np.errstate(all="ignore"):
        worst = np.unravel_index(np.abs(as_real(expected) - as_real(actual)).argmax(), expected.shape)
    plane = one_plane.around(model, inputs, tuple(map(int, worst)), expected.shape)
    if plane is None:
        return None
    expected, actual = expected[plane.window], actual[plane.window]
    evaluated = _evaluate(plane.model, plane.inputs, elements=expected.size)
    if evaluated is None or evaluated[0].shape != expected.shape:
        return None
    return _is_clearly_nearer(cause, expected=expected, specified=evaluated[0], actual=actual)


def _wrong_form_is_specified(
    cause: Cause, result: Traced, model: onnx.ModelProto, specified: np.ndarray
) -> bool:
    """Say whether a finding is about a shape or a dtype that the graph itself asks for."""
    kind = cause.finding.kind
    has_the_kernels_form = specified.shape == result.shape and specified.dtype == result.dtype
    if kind in ("shape", "dtype") and has_the_kernels_form:
        return True
    return kind == "shape" and opsets.inferred_shape(model) == result.shape


def _is_clearly_nearer(
    cause: Cause, *, expected: np.ndarray, specified: np.ndarray, actual: np.ndarray
) -> bool:
    """Say whether the specification's result is the reference's, in a way that the kernel's is not."""
    is_magnified_later = cause.row is not None and cause.row.verdict.passed
    if is_magnified_later:  # so small elements count too
        kernel_error = _worst_relative_error(expected, actual)
        return _worst_relative_error(expected, specified) < kernel_error / _FAR_BETTER

    error = difference(expected, specified, masks=True).error
    kernel_error = math.inf
    if expected.shape == actual.shape:
        kernel_error = difference(expected, actual, masks=True).error
    # A grid's limit is for another measure, which the kernel's own result may be within too.
    is_within_the_limit = error <= cause.finding.limit and error < kernel_error / 2
    return is_within_the_limit or error < min(cause.finding.error, TIGHT / 2) / _FAR_BETTER


def _worst_relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the largest error of an element against its own size. Any error of a zero counts as 1."""
    expected = as_real(expected)
    actual = as_real(actual)
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / np.abs(expected)
        return float(np.nan_to_num(errors, posinf=1.0).max(initial=0))


def outputs_agree(candidate: OnnxCandidate, seen: Examination[OnnxCandidate]) -> bool | None:
    """Say whether a whole graph means what the reference computes; None if that cannot be told."""
    if sum(seen.case.sizes) > _MOST_BYTES:
        return None
    model = onnx.load_model(candidate.source.graph.path)
    inputs = dict(candidate.feeds(seen.case).arrays)
    results = _evaluate(model, inputs, elements=max(seen.case.sizes, default=0) // _BYTES_PER_ELEMENT)
    if results is None or len(results) != len(seen.pairs):
        return None
    by_position = zip(seen.pairs, results, strict=True)
    return all(seen.gauge.measure(position, result).passed for position, result in by_position)


def _evaluate(
    model: onnx.ModelProto, inputs: dict[str, np.ndarray], *, elements: int
) -> list[np.ndarray] | None:
    """Return the specified outputs; None if results of so many `elements` take too long, or it fails."""
    return None if _is_too_slow(model, elements) else opsets.evaluate(model, inputs)


def _is_too_slow(model: onnx.ModelProto, elements: int) -> bool:
    return any(elements > _MOST_ELEMENTS.get(node.op_type, math.inf) for node in model.graph.node)
