"""Multiplies a result whose every element is off by one simple ratio."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Editor
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.tensors.trace import Traced

_LARGEST_DENOMINATOR = 1024  # a factor that a translation drops is a ratio of counts, such as a window's size


def moves(fault: Fault) -> Iterator[Move]:
    """Yield the move, if one ratio brings the faulty result within its limit."""
    cause = fault.cause
    arrays = cause.arrays()
    if not (arrays and cause.partner and cause.shadow is fault.shadow):
        return
    expected, actual = arrays
    tensor = fault.shadow.catalog.items[cause.partner.index]
    if expected.shape != actual.shape or is_exact(tensor.dtype):
        return
    ratio = _simple_ratio(_as_vector(expected), _as_vector(actual), cause.finding.limit)
    if ratio is not None:
        what = f"multiplied the result of {tensor.node} by {ratio}"
        yield Move("factors", what, functools.partial(_multiply, tensor, ratio))


def _as_vector(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64).ravel()


def _simple_ratio(expected: np.ndarray, actual: np.ndarray, limit: float) -> Fraction | None:
    """Return the ratio, other than 1, that brings `actual` within the limit of `expected`, if one does."""
    with np.errstate(all="ignore"):
        best_factor = float(expected @ actual / (actual @ actual))  # by least squares
    if not np.isfinite(best_factor):
        return None
    ratio = Fraction(best_factor).limit_denominator(_LARGEST_DENOMINATOR)
    if ratio != 1 and difference(expected, actual * float(ratio)).error <= limit:
        return ratio
    return None


def _multiply(tensor: Traced, ratio: Fraction, model: ir.Model) -> Edited:
    """Return the graph in which all readers of a tensor get it times a ratio."""
    editor = Editor(model)
    old = editor[tensor.name]
    readers = tuple(old.uses())
    factor = editor.constant(np.asarray(float(ratio), tensor.dtype), "factor")
    editor.replace(old, editor.add("Mul", [old, factor], tensor.node), readers)
    return Edited(model, [tensor.node])
