"""Tells a wrong layer from one whose values a sound grid has rounded or clipped more than usual.

The idea: a grid is calibrated on the float model's values. In the candidate, each layer gets values that all
earlier layers have moved, so a few leave the range, or shrink into a few of its steps. And a layer that takes
a small difference of two rounded values magnifies what any grid loses. Neither is that layer's fault, and the
outputs' budget counts both. So the arithmetic is judged on the candidate's grids, and each grid is judged by
itself, where it was calibrated: on the plain run.

The invariant: a pair agrees only if the reference's steps, rounded to the candidate's own grids, give the
candidate's result, and each of those grids is sound for the plain run's values.
"""

from __future__ import annotations

import math

import numpy as np

from graphcheck.align.match import grid_limits, limits
from graphcheck.align.match.grids import step_shown_by
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.span import Span
from graphcheck.align.match.span_grids import SpanGrids
from graphcheck.align.match.state import ShadowState
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import as_real, is_exact

_MOST_STEPS = 24  # more than a fused block holds; a longer span is a search gone astray, and costs much
_SAME_STEP = 1e-3  # steps that are read from float32 values agree so well


def judge_on_own_grids(
    state: ShadowState, span: Span, partner: Partner, expected: np.ndarray, actual: np.ndarray
) -> Judgement | None:
    """Return the verdict of a pair that only sound grids put over its limit; None for any other."""
    if is_exact(expected.dtype) or not expected.size or not state.catalog.has_graph:
        return None
    if len(span.steps) > _MOST_STEPS:
        return None
    grids = SpanGrids(state, span, partner)
    if not grids.of_values or grids.is_misread:
        return None
    verdict = judge_rounded(span, grids, expected, actual, calibrate_below=state.gate)
    if not verdict.passed:
        return None
    if state.tolerance.uncalibrated:  # a derived input says nothing of a grid; the samples have judged it
        return verdict

    values = [
        value
        for value, levels in grids.of_values.items()
        if not is_on_its_operands_grid(state, value, levels.step)
    ]
    for value, tensor in zip(values, state.plain_run.get_all(values), strict=True):
        if tensor is None or grid_limits.spoils(grids.of_values[value], value, tensor):
            return None
    return verdict


def is_on_its_operands_grid(state: ShadowState, value: Value, grid_step: float) -> bool:
    """Say whether an average is kept on its operand's grid, as integer kernels often require.

    That grid was never meant to fit the average's narrower range, and is judged at the operand.
    """
    if not is_an_average(value):
        return False
    rows = [state.rows[operand] for operand in state.operands(value) if operand in state.rows]
    steps = [step_shown_by(state.catalog.read(row.partner)) for row in rows]
    return any(math.isclose(own, grid_step, rel_tol=_SAME_STEP) for own in steps if own)


def is_an_average(value: Value) -> bool:
    return value.step is not None and (value.step.name == "mean" or "avg_pool" in value.step.name)


def judge_rounded(
    span: Span, grids: SpanGrids, expected: np.ndarray, actual: np.ndarray, *, calibrate_below: float
) -> Judgement:
    """Judge what is left of a pair's error once the reference rounds to the candidate's grids."""
    rounded = span.replayed(grids, expected)
    left = as_real(actual) - rounded
    # That is laid on the unrounded result, whose noise makes the limit, unless rounding has mended a NaN.
    basis = expected if np.isfinite(expected).all() else rounded
    return limits.judge_span(
        span, basis, basis + np.where(actual == rounded, 0, left), calibrate_below=calibrate_below
    )
