"""Recognizes the approximations that converters make on purpose.

The idea: replay the failing span with one step computed as a converter is known to approximate it.
The invariant: an approximation is named only where that replay agrees with the candidate.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step

_GELU_CUBE = 0.044715  # the tanh form is x/2 (1 + tanh(sqrt(2/pi) (x + this x^3)))
_LEAST_IMPROVEMENT = 8  # the approximation must shrink the error so many times, to be clearly its reason

_CANDIDATE_HAS_TANH = "the {candidate} has the tanh approximation of GELU, and the model the exact one"
_MODEL_HAS_TANH = "the model has the tanh approximation of GELU, and the {candidate} the exact one"


class Approximation(NamedTuple):
    """One step of the reference, as the candidate computes it."""

    step: Step
    description: str
    compute: Callable[[torch.Tensor], torch.Tensor]


def shown_by(shadow: Shadow, row: Row) -> Approximation | None:
    """Return the known approximation that makes a faulty row agree."""
    if row.verdict.passed or row.kind != "value" or row.operand:
        return None
    if shadow.rows.get(row.value, row).verdict.passed:
        return None  # the row agrees as it is, and its fault was measured in another way, as a gain is
    for step in shadow.span(row.value):
        approximation = _known_approximation(step)
        if approximation is not None and _agrees_with(shadow, row, approximation):
            trace = shadow.catalog.trace
            candidate = trace.noun if trace.has_source else "file"
            return approximation._replace(description=approximation.description.format(candidate=candidate))
    return None


def _known_approximation(step: Step) -> Approximation | None:
    """Return the other way in which a converter may compute a step, if one is known."""
    if step.name == "erf":
        return Approximation(step, _CANDIDATE_HAS_TANH, _erf_by_tanh)
    if step.name == "tanh":
        return Approximation(step, _MODEL_HAS_TANH, _tanh_by_erf)
    if step.name != "gelu":
        return None
    if step.call is not None and step.call.argument("approximate") == "tanh":
        return Approximation(step, _MODEL_HAS_TANH, torch.nn.functional.gelu)
    return Approximation(step, _CANDIDATE_HAS_TANH, _gelu_by_tanh)


def _agrees_with(shadow: Shadow, row: Row, approximation: Approximation) -> bool:
    """Say whether a row is within its limit, and clearly nearer, once its span uses an approximation."""
    operands = {value: read for value, read in shadow.given.items() if value is not row.value}
    tensor = Replay(operands, _Approximating(approximation)).get(row.value)
    if tensor is None:
        return False
    error = shadow.judge(row.value, sampling.plain(tensor), row.partner).error
    return error <= row.verdict.limit and error < row.verdict.error / _LEAST_IMPROVEMENT


def _gelu_by_tanh(operand: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(operand, approximate="tanh")


def _erf_by_tanh(operand: torch.Tensor) -> torch.Tensor:
    """Return what the tanh form of GELU has in the place of erf(x / sqrt(2))."""
    x = operand * math.sqrt(2)
    return torch.tanh(math.sqrt(2 / math.pi) * (x + _GELU_CUBE * x**3))


def _tanh_by_erf(operand: torch.Tensor) -> torch.Tensor:
    """Return what the exact GELU has in the place of the tanh, whose operand is a cubic in x."""
    cubic = operand.double() / math.sqrt(2 / math.pi)
    scale = math.sqrt(3 * _GELU_CUBE)
    x = 2 / scale * torch.sinh(torch.asinh(1.5 * scale * cubic) / 3)  # the cubic's one real root
    return torch.erf(x / math.sqrt(2)).to(operand.dtype)


class _Approximating(ReplayMode):
    """Runs one step as its approximation, and the others as recorded."""

    def __init__(self, approximation: Approximation) -> None:
        self._approximation = approximation

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        if step is self._approximation.step:
            return [self._approximation.compute(tensors[0])]
        return super().run(step, tensors)
