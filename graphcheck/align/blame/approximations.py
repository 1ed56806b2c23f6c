"""Approximations that converters make on purpose. One is named only where a replay with it agrees."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step

_GELU_CUBE = 0.044715  # the tanh form is x/2 (1 + tanh(sqrt(2/pi) (x + this x^3)))
_CLEARLY = 8  # the approximation must leave this much less of the difference than there was


class Approximation(NamedTuple):
    """One step of the reference, as the candidate computes it."""

    step: Step
    description: str
    compute: Callable[[torch.Tensor], torch.Tensor]


def shown_by(shadow: Shadow, row: Row) -> Approximation | None:
    """Return the known approximation that makes a faulty row agree."""
    if row.verdict.passed or row.kind != "value" or row.operand:
        return None
    for step in shadow.span(row.value):
        known = _known_for(step)
        if known is None:
            continue
        replay = Replay({v: read for v, read in shadow.given.items() if v is not row.value}, _With(known))
        tensor = replay.get(row.value)
        if tensor is None:
            continue
        verdict = shadow.judge(row.value, sampling.plain(tensor), row.partner)
        if verdict.error <= row.verdict.limit and verdict.error < row.verdict.error / _CLEARLY:
            return known
    return None


def _known_for(step: Step) -> Approximation | None:
    with_tanh = "the file has the tanh approximation of GELU, and the model the exact one"
    if step.name == "erf":
        return Approximation(step, with_tanh, _erf_by_tanh)
    if step.name != "gelu":
        return None
    if step.call is not None and step.call.argument("approximate") == "tanh":
        description = "the model has the tanh approximation of GELU, and the file the exact one"
        return Approximation(step, description, torch.nn.functional.gelu)
    return Approximation(step, with_tanh, lambda x: torch.nn.functional.gelu(x, approximate="tanh"))


def _erf_by_tanh(operand: torch.Tensor) -> torch.Tensor:
    """Return what the tanh form of GELU has in the place of erf(x / sqrt(2))."""
    x = operand * math.sqrt(2)
    return torch.tanh(math.sqrt(2 / math.pi) * (x + _GELU_CUBE * x**3))


class _With(ReplayMode):
    """Runs one step as its approximation."""

    def __init__(self, known: Approximation) -> None:
        self._known = known

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        if step is self._known.step:
            return [self._known.compute(tensors[0])]
        return step.run(tensors, False)
