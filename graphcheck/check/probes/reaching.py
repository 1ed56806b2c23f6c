"""Finds inputs that bring an operand to its aim: by Newton's method for floats, by bisection for integers."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

from graphcheck.check.probes.aims import Aim
from graphcheck.check.probes.probe import (
    LARGEST_COUNT,
    Allowance,
    counts_of,
    is_mask,
    is_whole,
    peak,
    work_of,
)
from graphcheck.reference.tape import Step, Value, span

Inputs = dict[Value, torch.Tensor]

_SLOTS = 8  # elements that are steered at once through sums; each costs a backward pass in each round
_ROUNDS = 12  # Newton's method doubles its digits in each, and a ReLU on the way costs it a few
_SLOW_ROUNDS = 48  # with one equation for a whole tensor, or on an exponential, it gains a constant factor
_HALVINGS = 6  # of a step that overshoots
_PROGRESS = 0.5  # of the way to a mark, short of which an input is no news
_CANCELLED = 2.0**-20  # what a step leaves of a number that it was meant to cancel
_MOST_SWEEPS = 64  # probes to go through a whole table
_JITTER = 16  # neighbours of a large integer, so that each remainder of a rounding occurs


class Chain:
    """The steps from the model's inputs to an aim's operands."""

    def __init__(self, aim: Aim, allowance: Allowance, generator: torch.Generator) -> None:
        self._aim, self._allowance, self._generator = aim, allowance, generator
        self._steps, roots = span(aim.operands, ())
        self._leaves = [*roots, *(value for value in aim.operands if value.step is None)]
        free = (v for v in self._leaves if v.dynamic and not (v.opaque or v.grid) and v.size)
        self._free = [value for value in dict.fromkeys(free) if value.size == 1 or not is_mask(value.data)]
        self._work = work_of(self._steps)

    def inputs(self) -> Iterator[Inputs]:
        """Yield the inputs that come near the aim; a small operand takes its marks in several."""
        floats = {v: v.data for v in self._free if v.dtype.is_floating_point}
        with torch.no_grad():
            start = self._read({})
        if start is None or not start.numel():
            return
        if floats and start.is_floating_point():
            yield from filter(None, self._of_floats(floats, start))
        for value in self._free:
            # On a GPU a bad index ends the process, and a table's rows are in no order to search.
            if (
                is_whole(value)
                and value.device.type == "cpu"
                and not any(_looks_up(step) for step in self._steps)
            ):
                yield from self._of_integers(value, start.numel())

    def _read(self, inputs: Inputs) -> torch.Tensor | None:
        if not self._allowance.searched(self._work):
            return None
        held = {value: value.data for value in self._leaves} | inputs
        try:
            with warnings.catch_warnings(action="ignore"):
                for step in self._steps:
                    if any(peak(held[count]) > LARGEST_COUNT for count in counts_of(step)):
                        return None
                    results = step.run([held[value] for value in step.inputs], False)
                    held.update(zip(step.outputs, results, strict=True))
                return self._aim.read(*(held[value] for value in self._aim.operands)).flatten()
        except Exception:  # an op refuses these values, or their gradient, so this is no way to the aim
            return None

    def _gradient(self, result: torch.Tensor, weights: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Return it for all inputs in one vector; zeros where an op has none."""
        self._allowance.searched(2 * self._work)
        tensors = list(inputs.values())
        try:
            found = torch.autograd.grad(
                result, tensors, weights.to(result), retain_graph=True, materialize_grads=True
            )
        except RuntimeError:
            found = [torch.zeros_like(tensor) for tensor in tensors]
        return _flat(found).nan_to_num(0, 0, 0)

    def _of_floats(self, inputs: Inputs, start: torch.Tensor) -> Iterator[Inputs | None]:
        aim, count = self._aim, start.numel()
        simple = all(_is_elementwise(step) for step in self._steps if step.outputs[0].dynamic)
        if aim.exact and not simple:
            return
        for first in range(0, len(aim.marks), count):
            marks = torch.tensor(aim.marks[first : first + count], dtype=start.dtype).double()
            order = torch.randperm(count, generator=self._generator)
            # Half of the elements stay, so that the result keeps its size. Zeros may have no gradient.
            order = order[(start.cpu()[order] == 0).long().argsort(stable=True)]
            chosen = order if aim.every is not None else order[: max(len(marks), (count + 1) // 2)]
            targets = marks.repeat(math.ceil(len(chosen) / len(marks)))[: len(chosen)]
            found = self._one_by_one(inputs, chosen, targets) if simple else None
            if found is None and not aim.exact:
                few = slice(None if aim.every is not None else _SLOTS)
                found = self._together(inputs, chosen[few], targets[few])
            yield found

    def _misses(
        self, flat: torch.Tensor, like: Inputs, chosen: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, Inputs] | None:
        """Return how far the chosen elements are from their targets, and the inputs to differentiate by."""
        inputs = {value: tensor.requires_grad_() for value, tensor in _parted(flat, like).items()}
        with torch.enable_grad():
            result = self._read(inputs)
            if result is None or len(result) <= int(chosen.max()):
                return None
            misses, side = result.cpu()[chosen].double() - targets, self._aim.every
            return (misses * side).clamp(max=0) * side if side else misses, inputs

    def _one_by_one(self, like: Inputs, chosen: torch.Tensor, targets: torch.Tensor) -> Inputs | None:
        """Where each element depends on one input element, all are solved at once, each with its own step."""
        start = best = now = _flat(list(like.values()))
        least, first = torch.full_like(start, math.inf), None
        step = torch.zeros_like(start)
        for _ in range(_SLOW_ROUNDS):
            if (found := self._misses(now, like, chosen, targets)) is None:
                break
            misses, inputs = found
            first = misses.detach() if first is None else first
            slope = self._gradient(misses, torch.ones_like(misses), inputs)
            miss = self._gradient(misses, misses.detach(), inputs) / slope
            # An element without a slope has arrived if all have, and else it has gone too far.
            miss = torch.where(slope != 0, miss, math.inf if misses.isnan().any() or misses.any() else 0.0)
            better = miss.abs() < least
            best, least = torch.where(better, now, best), torch.where(better, miss.abs(), least)
            step = torch.where(better, (-miss / slope).nan_to_num(0, 0, 0), step / 2)
            if torch.equal(now, now := _moved(best, step, like)):
                break
        return self._if_nearer(best, like, chosen, targets, first)

    def _together(self, like: Inputs, chosen: torch.Tensor, targets: torch.Tensor) -> Inputs | None:
        """Take the shortest steps that would meet all targets, giving up on those out of reach."""
        now, whole = _flat(list(like.values())), self._aim.every is not None
        found = self._misses(now, like, chosen, targets)
        first = found[0].detach() if found else None
        kept = torch.ones(len(chosen), dtype=torch.bool)
        for _ in range(_SLOW_ROUNDS if whole or len(chosen) == 1 else _ROUNDS):
            if found is None or not found[0][kept].any():
                break
            (misses, inputs), left = found, found[0].detach().nan_to_num(0, 0, 0) * kept
            rows = left[None] / left.norm() if whole else torch.eye(len(left)).double()[kept]
            slopes = torch.stack([self._gradient(misses, row.nan_to_num(), inputs) for row in rows])
            step = -slopes.T @ (
                torch.linalg.pinv(slopes @ slopes.T, hermitian=True) @ (rows.nan_to_num() @ left)
            )
            for moved in (_moved(now, step / 2**halving, like) for halving in range(_HALVINGS)):
                tried = self._misses(moved, like, chosen, targets)
                if tried and tried[0][kept].norm() < left.norm():
                    now, found = moved, tried
                    break
            else:
                if whole or left.abs().max() <= _CANCELLED * targets.abs().max().clamp(min=1):
                    break
                kept[left.abs().argmax()] = False
        return self._if_nearer(now, like, chosen, targets, first)

    def _if_nearer(
        self,
        flat: torch.Tensor,
        like: Inputs,
        chosen: torch.Tensor,
        targets: torch.Tensor,
        first: torch.Tensor | None,
    ) -> Inputs | None:
        found = self._misses(flat, like, chosen, targets) if flat.isfinite().all() else None
        if found is None or first is None:
            return None
        last = found[0].detach()
        last, first = (last.norm(), first.norm()) if self._aim.every is not None else (last, first)
        return _parted(flat, like) if (last.abs() < _PROGRESS * first.abs()).any() else None

    def _of_integers(self, value: Value, count: int) -> Iterator[Inputs]:
        aim, limits = self._aim, torch.iinfo(value.dtype)

        @functools.cache
        def reached(fill: int) -> float:
            with torch.no_grad():
                result = self._read({value: torch.full_like(value.data, fill)})
            return math.nan if result is None or not len(result) else result[result.abs().argmax()].item()

        marks: Sequence[float] = aim.marks
        if all(limits.min <= m <= limits.max and reached(int(m)) == m for m in (marks[0], marks[-1])):
            fills = [int(m) for m in marks[:: math.ceil(len(marks) / (_MOST_SWEEPS * value.size))]]
            fills = fills if len(fills) == len(marks) else fills[::_MOST_SWEEPS]
        else:
            some = marks[:: math.ceil(len(marks) / _SLOTS)]
            fills = [*dict.fromkeys(f for mark in some for f in _crossing(reached, mark, limits))]
        fills = [fill for fill in fills if limits.min <= fill <= limits.max]
        if aim.spread:
            for fill in fills[-1:]:
                more = torch.randint(
                    min(_JITTER, limits.max - abs(fill) + 1), value.shape, generator=self._generator
                )
                yield {value: (fill + more * (1 if fill > 0 else -1)).to(value.dtype)}
        elif aim.every is not None or count < value.size:
            yield from ({value: torch.full_like(value.data, fill)} for fill in fills[:_SLOTS])
        if not aim.spread and aim.every is None:
            for first in range(0, len(fills), value.size):
                yield {value: scattered(value.data, fills[first : first + value.size], self._generator)}


def scattered(tensor: torch.Tensor, marks: Sequence[float], generator: torch.Generator) -> torch.Tensor:
    """Return a tensor with the marks in half of its places, or in as many as they need."""
    flat, count = tensor.flatten().clone(), tensor.numel()
    places = torch.randperm(count, generator=generator)[: max(len(marks), (count + 1) // 2)]
    repeated = torch.tensor(marks, dtype=tensor.dtype).repeat(math.ceil(len(places) / len(marks)))
    flat[places] = repeated[: len(places)].to(tensor.device)
    return flat.view(tensor.shape)


def _crossing(reached: Callable[[int], float], mark: float, limits: torch.iinfo) -> list[int]:
    """Return the whole number at which a function meets a mark, or the two between which it passes it."""
    if not (start := reached(0) - mark):
        return [0]

    def passed(fill: int) -> bool:
        return (reached(fill) - mark) * start <= 0

    for bits, sign in itertools.product(range(limits.bits - 2), (1, -1) if limits.min else (1,)):
        if passed(sign * 2**bits):
            fill = sign * bisect.bisect_left(
                range(2**bits), True, 2**bits // 2, key=lambda n: passed(sign * n)
            )
            return [fill] if reached(fill) == mark else [fill - sign, fill]
    return []


def _is_elementwise(step: Step) -> bool:
    pointwise = torch.Tag.pointwise in getattr(getattr(step.call, "op", None), "tags", ())
    return step.moves or pointwise or step.name in ("to_copy", "cat", "stack", "flip", "hardtanh")


def _looks_up(step: Step) -> bool:
    return (
        step.name.startswith("embedding")
        and step.outputs[0].dynamic
        and step.outputs[0].dtype.is_floating_point
    )


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def _parted(flat: torch.Tensor, like: Inputs) -> Inputs:
    parts = flat.detach().split([value.size for value in like])
    return {
        v: part.view(v.shape).to(v.device, v.dtype, copy=True) for v, part in zip(like, parts, strict=True)
    }


def _moved(flat: torch.Tensor, step: torch.Tensor, like: Inputs) -> torch.Tensor:
    """Take a step in the inputs' own dtypes; what rounding leaves of a cancelled number becomes 0."""
    moved = flat + step
    moved = torch.where(moved.abs() < _CANCELLED * flat.abs(), 0.0, moved)
    return _flat(list(_parted(moved, like).values()))
