"""Finds integer inputs that bring an operand to its aim, by bisection.

Integers have no gradient. So one input at a time is filled with a single number, its *fill*, which makes the
operand's largest element a function of that number. Often the function changes nothing, and the marks are
their own fills. Otherwise the fill is doubled until the function passes a mark, and then bisected.

The invariant: the bisection stays between a fill that has not passed the mark and one that has. So it finds
a crossing even where the function does not only rise or fall.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

import torch

from graphcheck.check.probes.aiming.aim import scattered
from graphcheck.check.probes.aiming.chain import Chain
from graphcheck.check.probes.contents import holds_integers
from graphcheck.check.probes.probe import TapeInputs
from graphcheck.reference.tape import Value

_MOST_SEARCHED = 8  # marks of one aim, as each costs a bisection
_MOST_FILLED = 8  # inputs for one aim that hold one number throughout, as each is a probe
_MOST_SWEEPS = 64  # probes to go through a whole table
_JITTER = 16  # neighbours of a large integer, so that each remainder of a rounding occurs


def inputs_for(chain: Chain, on_sample: torch.Tensor, generator: torch.Generator) -> Iterator[TapeInputs]:
    """Yield inputs that come near a chain's aim, given what the chain reads on the sample."""
    for value in chain.free_inputs:
        # On a GPU a bad index ends the process, and a table's rows are in no order to search.
        if not holds_integers(value) or value.device.type != "cpu" or chain.has_embedding():
            continue
        fills = _FillSearch(chain, value).fills()
        if chain.aim.spread:
            if fills:
                yield {value: _just_past(fills[-1], value, generator)}
            continue

        is_reduced = len(on_sample) < value.size  # so a few changed elements may not show in the operand
        if chain.aim.all_on is not None or is_reduced:
            for fill in fills[:_MOST_FILLED]:
                yield {value: torch.full_like(value.data, fill)}
        if chain.aim.all_on is None:
            for first in range(0, len(fills), value.size):
                yield {value: scattered(value.data, fills[first : first + value.size], generator)}


def _just_past(fill: int, value: Value, generator: torch.Generator) -> torch.Tensor:
    """Return an input of random numbers from a fill on, away from zero."""
    room = torch.iinfo(value.dtype).max - abs(fill) + 1
    distances = torch.randint(min(_JITTER, room), value.shape, generator=generator)
    numbers = fill + distances if fill > 0 else fill - distances
    return numbers.to(value.dtype)


class _FillSearch:
    """The search for the fills of one input."""

    def __init__(self, chain: Chain, value: Value) -> None:
        self._chain = chain
        self._value = value
        self._limits = torch.iinfo(value.dtype)
        self._reached_by_fill: dict[int, float] = {}

    def fills(self) -> list[int]:
        """Return the fills that bring the operand to the aim's marks, or to either side of them."""
        marks = self._chain.aim.marks
        if self._is_its_own_fill(marks[0]) and self._is_its_own_fill(marks[-1]):
            fills = self._marks_as_fills()
        else:
            crossings = []
            for mark in marks[:: math.ceil(len(marks) / _MOST_SEARCHED)]:
                crossings += self._crossing(mark)
            fills = list(dict.fromkeys(crossings))
        return [fill for fill in fills if self._fits(fill)]

    def _fits(self, number: float) -> bool:
        return self._limits.min <= number <= self._limits.max

    def _is_its_own_fill(self, mark: float) -> bool:
        return self._fits(mark) and self._reached(int(mark)) == mark

    def _marks_as_fills(self) -> list[int]:
        """Return all marks or, if they would take too many probes, as many as one probe holds."""
        marks = self._chain.aim.marks
        stride = math.ceil(len(marks) / (_MOST_SWEEPS * self._value.size))
        if stride > 1:
            marks = marks[:: stride * _MOST_SWEEPS]
        return [int(mark) for mark in marks]

    def _crossing(self, mark: float) -> list[int]:
        """Return the fill at which the operand meets a mark, or the two between which it passes it."""
        miss_at_zero = self._reached(0) - mark
        if miss_at_zero == 0:
            return [0]

        def has_passed(fill: int) -> bool:
            return (self._reached(fill) - mark) * miss_at_zero <= 0

        def first_to_pass(sign: int, bound: int) -> int:
            return sign * bisect.bisect_left(
                range(bound), True, bound // 2, key=lambda n: has_passed(sign * n)
            )

        signs = (1, -1) if self._limits.min < 0 else (1,)
        for bits in range(self._limits.bits - 2):
            for sign in signs:
                if has_passed(sign * 2**bits):
                    fill = first_to_pass(sign, bound=2**bits)
                    return [fill] if self._reached(fill) == mark else [fill - sign, fill]
        return []

    def _reached(self, fill: int) -> float:
        """Return the operand's element of the largest magnitude for a fill; NaN if there is none."""
        if fill not in self._reached_by_fill:
            with torch.no_grad():
                elements = self._chain.read({self._value: torch.full_like(self._value.data, fill)})
            if elements is None or not len(elements):
                self._reached_by_fill[fill] = math.nan
            else:
                self._reached_by_fill[fill] = elements[elements.abs().argmax()].item()
        return self._reached_by_fill[fill]
