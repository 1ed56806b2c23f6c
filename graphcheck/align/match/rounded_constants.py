"""Tells a wrong constant from one that a converter worked out in the checkpoint's own 16 bits.

The idea: onnxruntime-genai's builder computes `1 + weight` and `-exp(A_log)` in bf16, and writes Gemma's
scale with two decimals. That costs what running the checkpoint in bf16 costs, and a file in a low precision
has given up as much on purpose. In a float32 file it stays a finding.

The invariant: the rounding must be all of the difference. With it, the pair is held to its ordinary limit.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from graphcheck.align.match import limits
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.span import Span
from graphcheck.precision import BF16
from graphcheck.reference.replay import ReplayMode
from graphcheck.reference.tape import Step
from graphcheck.tensors.metrics import as_real

_ROUNDING = BF16.epsilon / 2  # the most by which bf16 moves a number
_MOST_ERROR = 8 * _ROUNDING  # a span that magnifies it further is not worth a replay


class _ConstantsInBf16(ReplayMode):
    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = step.run(tensors, False)
        if not _computes_a_constant(step):
            return results
        return [result.to(torch.bfloat16).to(result.dtype) for result in results]


def judge_rounding(
    span: Span, expected: np.ndarray, actual: np.ndarray, verdict: Judgement
) -> Judgement | None:
    """Return the verdict of a pair that rounded constants put over its limit; None for any other."""
    if not span.value.dtype.is_floating_point or not verdict.error <= _MOST_ERROR:
        return None
    if any(map(_computes_a_constant, span.steps)):
        explained = span.replayed(_ConstantsInBf16(), expected)
    elif _ends_in_a_scale(span):
        explained = _with_nearest_scale(expected, actual)
    else:
        return None
    rest = limits.judge_span(span, explained, actual, calibrate_below=0.0)
    if not rest.passed:
        return None
    return dataclasses.replace(verdict, limit=max(_ROUNDING + rest.limit, verdict.error), passed=True)


def _computes_a_constant(step: Step) -> bool:
    are_constant_floats = all(not value.dynamic and value.dtype.is_floating_point for value in step.outputs)
    return are_constant_floats and not step.moves


def _ends_in_a_scale(span: Span) -> bool:
    """Say whether a span's last step multiplies its operand by one constant number."""
    busy = [step for step in span.steps if not step.moves]
    if not busy or busy[-1].name != "mul":
        return False
    tensors = [operand for operand in busy[-1].inputs if operand.dynamic or operand.size > 1]
    return len(tensors) == 1


def _with_nearest_scale(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return a result with the scale, of those that rounding can make, which comes nearest to `actual`."""
    ours, theirs = (as_real(array).ravel().astype(np.float64) for array in (expected, actual))
    with np.errstate(all="ignore"):
        gain = np.clip(ours @ theirs / (ours @ ours), 1 - _ROUNDING, 1 + _ROUNDING)
    return as_real(expected) * np.float32(gain)
