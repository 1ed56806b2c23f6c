"""Finds float inputs that bring an operand to its aim, by Newton's method.

Some elements of the operand are chosen, and each gets a mark for its target. How far it is from that is its
*miss*. All the float inputs together are one *point*, a vector in float64, and each round moves the point by
the step that would cancel the misses if the chain were linear. Where each element depends on one input
element, each takes its own step. Otherwise a few are steered together, by the shortest step that serves all.

The invariant: a step is kept only if it shrinks the misses, and is halved otherwise. Every point is rounded
to the inputs' own dtypes, so a miss is the one that the model itself would have.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from graphcheck.check.probes.aiming.aim import MarkSide, count_to_mark, repeated
from graphcheck.check.probes.aiming.chain import Chain
from graphcheck.check.probes.probe import TapeInputs
from graphcheck.reference.tape import Value

_MOST_STEERED = 8  # elements that are steered at once through sums; each costs a backward pass in each round
_ROUNDS = 12  # Newton's method doubles its digits in each, and a ReLU on the way costs it a few
_SLOW_ROUNDS = 48  # with one equation for a whole tensor, or on an exponential, it gains a constant factor
_HALVINGS = 6  # of a step that overshoots
_PROGRESS = 0.5  # of the way to a mark, short of which an input is no news
_CANCELLED = 2.0**-20  # what a step leaves of a number that it was meant to cancel


def inputs_for(chain: Chain, on_sample: torch.Tensor, generator: torch.Generator) -> Iterator[TapeInputs]:
    """Yield inputs that come near a chain's aim, given what the chain reads on the sample.

    An operand with fewer elements than there are marks takes them in several inputs.
    """
    aim = chain.aim
    floats = [value for value in chain.free_inputs if value.dtype.is_floating_point]
    if not floats or not on_sample.is_floating_point():
        return
    is_elementwise = chain.is_elementwise()
    if aim.exact and not is_elementwise:
        return

    for first in range(0, len(aim.marks), len(on_sample)):
        marks = torch.tensor(aim.marks[first : first + len(on_sample)], dtype=on_sample.dtype).double()
        chosen = _shuffled_with_zeros_last(on_sample, generator)
        if aim.all_on is None:
            chosen = chosen[: count_to_mark(len(on_sample), len(marks))]

        inputs = None
        if is_elementwise:
            inputs = _Newton(chain, floats, chosen, marks).solve_separately()
        if inputs is None and not aim.exact:
            if aim.all_on is None:
                chosen = chosen[:_MOST_STEERED]
            inputs = _Newton(chain, floats, chosen, marks).solve_together()
        if inputs is not None:
            yield inputs


def _shuffled_with_zeros_last(elements: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return the places of all elements, in the order in which to choose them. Zeros may have no gradient."""
    order = torch.randperm(len(elements), generator=generator)
    is_zero = elements.cpu()[order] == 0
    return order[is_zero.long().argsort(stable=True)]


class _Evaluation(NamedTuple):
    """The misses at one point."""

    point: torch.Tensor
    inputs: TapeInputs  # the point as tensors, which the misses can be differentiated by
    misses: torch.Tensor  # one for each chosen element


class _Newton:
    """The search for values of the inputs `floats` that bring the `chosen` elements to the marks."""

    def __init__(self, chain: Chain, floats: list[Value], chosen: torch.Tensor, marks: torch.Tensor) -> None:
        self._chain = chain
        self._floats = floats
        self._chosen = chosen
        self._targets = repeated(marks, len(chosen))
        self._all_on = chain.aim.all_on
        self._start = _as_point(value.data for value in floats)

    def solve_separately(self) -> TapeInputs | None:
        """Return nearer inputs for an elementwise chain. All are solved at once, each with its own step."""
        point = self._start
        best = self._start  # for each input element, the value with the least miss so far
        least_miss = torch.full_like(point, math.inf)
        step = torch.zeros_like(point)
        first_misses = None
        for _ in range(_SLOW_ROUNDS):
            here = self._evaluate(point)
            if here is None:
                break
            if first_misses is None:
                first_misses = here.misses.detach()

            slope = self._gradient(here, weights=torch.ones_like(here.misses))
            miss = self._miss_by_input_element(here, slope)
            is_better = miss.abs() < least_miss
            best = torch.where(is_better, point, best)
            least_miss = torch.where(is_better, miss.abs(), least_miss)
            step = torch.where(is_better, _finite(-miss / slope), step / 2)

            next_point = self._moved(best, step)
            if torch.equal(point, next_point):
                break
            point = next_point
        return self._inputs_if_nearer(best, first_misses)

    def _miss_by_input_element(self, here: _Evaluation, slope: torch.Tensor) -> torch.Tensor:
        """Return for each input element the miss of the operand's element that depends on it."""
        miss = self._gradient(here, weights=here.misses.detach()) / slope
        # An element without a slope has arrived if all have, and else it has gone too far.
        have_all_arrived = not (here.misses.isnan().any() or here.misses.any())
        return torch.where(slope != 0, miss, 0.0 if have_all_arrived else math.inf)

    def solve_together(self) -> TapeInputs | None:
        """Return nearer inputs for any chain, giving up on the targets that are out of reach."""
        here = self._evaluate(self._start)
        if here is None:  # so there is nothing to be nearer than
            return self._inputs_if_nearer(self._start, first_misses=None)
        first_misses = here.misses.detach()
        is_one_equation = self._all_on is not None or len(self._chosen) == 1
        is_pursued = torch.ones(len(self._chosen), dtype=torch.bool)

        for _ in range(_SLOW_ROUNDS if is_one_equation else _ROUNDS):
            if not here.misses[is_pursued].any():
                break
            remaining = torch.where(is_pursued, _finite(here.misses.detach()), 0.0)
            step = self._shortest_step(here, remaining, is_pursued)
            nearer = self._nearer_along(step, here, remaining, is_pursued)
            if nearer is not None:
                here = nearer
            elif self._all_on is not None or self._is_only_rounding(remaining):
                break
            else:
                is_pursued[remaining.abs().argmax()] = False
        return self._inputs_if_nearer(here.point, first_misses)

    def _shortest_step(
        self, here: _Evaluation, remaining: torch.Tensor, is_pursued: torch.Tensor
    ) -> torch.Tensor:
        """Return the shortest step that would cancel the remaining misses, if the chain were linear."""
        # Each equation is a row of weights for the misses, and costs a backward pass.
        if self._all_on is not None:
            equations = (remaining[None] / remaining.norm()).nan_to_num()  # one for the whole tensor
        else:
            equations = torch.eye(len(remaining)).double()[is_pursued]
        slopes = torch.stack([self._gradient(here, weights) for weights in equations])
        inverse = torch.linalg.pinv(slopes @ slopes.T, hermitian=True)
        return -slopes.T @ (inverse @ (equations @ remaining))

    def _nearer_along(
        self, step: torch.Tensor, here: _Evaluation, remaining: torch.Tensor, is_pursued: torch.Tensor
    ) -> _Evaluation | None:
        """Return where a step leads, halved until the misses shrink; None if they never do."""
        for halvings in range(_HALVINGS):
            there = self._evaluate(self._moved(here.point, step / 2**halvings))
            if there is not None and there.misses[is_pursued].norm() < remaining.norm():
                return there
        return None

    def _is_only_rounding(self, misses: torch.Tensor) -> bool:
        return bool(misses.abs().max() <= _CANCELLED * self._targets.abs().max().clamp(min=1))

    def _inputs_if_nearer(self, point: torch.Tensor, first_misses: torch.Tensor | None) -> TapeInputs | None:
        """Return a point as inputs, if it is enough nearer to some target than the sample is."""
        if not point.isfinite().all():
            return None
        here = self._evaluate(point)
        if here is None or first_misses is None:
            return None
        last_misses = here.misses.detach()
        if self._all_on is not None:
            is_nearer = last_misses.norm() < _PROGRESS * first_misses.norm()
        else:
            is_nearer = (last_misses.abs() < _PROGRESS * first_misses.abs()).any()
        return self._as_inputs(point) if is_nearer else None

    def _evaluate(self, point: torch.Tensor) -> _Evaluation | None:
        """Return how far the chosen elements are from their targets; None if the chain does not give them."""
        inputs = {value: tensor.requires_grad_() for value, tensor in self._as_inputs(point).items()}
        with torch.enable_grad():
            elements = self._chain.read(inputs)
            if elements is None or len(elements) <= int(self._chosen.max()):
                return None
            misses = elements.cpu()[self._chosen].double() - self._targets
            # An element that lies on the wanted side of its mark has no miss.
            if self._all_on is MarkSide.ABOVE:
                misses = misses.clamp(max=0)
            elif self._all_on is MarkSide.BELOW:
                misses = misses.clamp(min=0)
        return _Evaluation(point, inputs, misses)

    def _gradient(self, here: _Evaluation, weights: torch.Tensor) -> torch.Tensor:
        """Return the gradient of a weighted sum of the misses, as one vector like the point."""
        return _finite(_as_point(self._chain.gradient(here.misses, weights, here.inputs)))

    def _moved(self, point: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        """Take a step in the inputs' own dtypes; what rounding leaves of a cancelled number becomes 0."""
        moved = point + step
        moved = torch.where(moved.abs() < _CANCELLED * point.abs(), 0.0, moved)
        return _as_point(self._as_inputs(moved).values())

    def _as_inputs(self, point: torch.Tensor) -> TapeInputs:
        parts = point.detach().split([value.size for value in self._floats])
        inputs = {}
        for value, part in zip(self._floats, parts, strict=True):
            inputs[value] = part.view(value.shape).to(value.device, value.dtype, copy=True)
        return inputs


def _as_point(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with zeros in place of NaN and infinity."""
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0)
