"""Other sizes along the dynamic axes: a few for any model, and those at which this one may change."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphcheck.check.probes import constants, resizing
from graphcheck.check.probes.axes import DynamicAxes, Group
from graphcheck.check.probes.probe import STEP_WORK, Allowance, Probe, arithmetic_of, work_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import Use
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Tape

_MOST_GROUPS = 8  # of axes: batch, height, width and time, each by name and by size
_MOST_GROWN_BYTES = 1 << 30  # of a probe's activations
_SMALL_BYTES = 4 << 20  # a model this small gets more sizes
_LONGEST = 1 << 17  # of an axis; a larger number means "to the end", or is no size
_BLOCKS = (16, 64, 256, 1024, 4096)  # kernels work in blocks, and exporters in tables, of such lengths

Turn = tuple[tuple[int, int], ...]  # places by a landmark: so many times it, and so much more
_AT_AND_PAST: Turn = ((1, 1), (1, 0))
_BEFORE_AND_DOUBLE: Turn = ((1, -1), (2, 0), (2, 1))


class _Axis(NamedTuple):
    """A length inside the model that follows the input's."""

    length: int
    slope: float


def groups(runner: ProbeRunner) -> list[Group]:
    """Return the axes that change together: those of one name, and those of one size and place."""
    axes = DynamicAxes(runner.candidate, runner.first)
    distinct = {tuple(sorted(group)) for group in (*axes.by_name(), *axes.by_place())}
    return sorted(distinct, key=lambda group: (-len(group), group))[:_MOST_GROUPS]


def general(axes: list[Group], runner: ProbeRunner, generator: torch.Generator) -> Iterator[Probe]:
    """Yield the sizes that any model is tried at."""
    bytes_ = sum(runner.first.sizes)
    for group in axes:
        for new in _usual(_size(group, runner.first), bytes_):
            yield _resized(group, new, runner, generator)


def _usual(size: int, bytes_: int) -> list[int]:
    wanted = [1, size + 1 + size % 2, 2 * size, 4 * size + 3]
    if bytes_ < _SMALL_BYTES:
        wanted += [2, 3, *range(size + 1, size + 13), 8 * size, 16 * size + 1]
    return [n for n in dict.fromkeys(wanted) if n != size and bytes_ * (n / size) ** 2 < _MOST_GROWN_BYTES]


def derived(
    axes: list[Group], runner: ProbeRunner, allowance: Allowance, generator: torch.Generator
) -> Iterator[Probe]:
    """Yield the sizes that bring some length in the model to a number that it holds, likeliest first."""
    first, model, candidate = runner.first, runner.reference.subject.module, runner.candidate
    wanted = []
    for group in axes:
        size = _size(group, first)
        twins = (
            runner.run(_resized(group, n, runner, generator)) for n in (2 * size, size // 2, size + 1) if n
        )
        if twin := next(filter(None, twins), None):
            growth = _Growth(first.tape, twin.tape, size, _size(group, twin))
            usual = {size, *_usual(size, sum(first.sizes))}
            fresh = (
                n
                for n in dict.fromkeys(growth.sizes(model, candidate))
                if 0 < n <= _LONGEST and n not in usual
            )
            wanted += [(rank, group, new, growth) for rank, new in enumerate(fresh)]
    for _, group, new, growth in sorted(wanted, key=lambda entry: entry[0]):
        if allowance.admits(work := growth.work(new)):
            allowance.tried(work)
            yield _resized(group, new, runner, generator)


def farthest(
    group: Group, runner: ProbeRunner, allowance: Allowance, generator: torch.Generator, *, unprompted: int
) -> Iterator[Probe]:
    """Yield long sizes, and those by the numbers that the model holds, the largest affordable one first.

    One that the model takes is enough, as it lies past every lower threshold too, however that is spelled.
    Sizes that no number of the model's points to go up to `unprompted`.
    """
    first, size = runner.first, _size(group, runner.first)
    if not allowance.admits(work := 2 * work_of(first.tape.steps)):
        return
    allowance.searched(work)
    twin = runner.run(_resized(group, 2 * size, runner, generator))
    if twin is None:
        return
    growth = _Growth(first.tape, twin.tape, size, 2 * size)
    marked = set(growth.marked(runner.reference.subject.module, runner.candidate, _AT_AND_PAST))
    marked.update(block + 1 for block in _BLOCKS if block <= unprompted)
    for new in sorted((new for new in marked if 4 * size + 3 < new <= _LONGEST), reverse=True):
        if allowance.admits(growth.work(new)):
            allowance.tried(0)  # the model refuses most sizes at once, and one that it takes is the last
            yield _resized(group, new, runner, generator)


class _Growth:
    """How a run grows with one group of axes, as the tapes of two sizes show."""

    def __init__(self, tape: Tape, twin: Tape, size: int, other: int) -> None:
        self._size, self._other = size, other
        ours, theirs = tape.by_turn(), twin.by_turn()
        self._pairs = [(step, theirs[key]) for key, step in ours.items() if key in theirs]
        self._called = tape.calls()
        self._steps, self._more_steps = len(ours), (len(theirs) - len(ours)) / (other - size)

    def work(self, new: int) -> float:
        """Foresee the cost of a run; it is infinite where the activations would not fit."""
        work, bytes_ = STEP_WORK * (self._steps + self._more_steps * max(new - self._size, 0)), 0.0
        for step, twin in self._pairs:
            if (before := arithmetic_of(step)) and (after := arithmetic_of(twin)):
                power = round(math.log(after / before) / math.log(self._other / self._size))
                factor = (new / self._size) ** power
                work += before * factor
                bytes_ += factor * sum(value.size * value.dtype.itemsize for value in step.outputs)
        return work if bytes_ < _MOST_GROWN_BYTES else math.inf

    def sizes(self, model: Any, candidate: Runnable) -> Iterator[int]:
        """Yield the input's sizes just past each landmark, then at it and before it, then at its double."""
        for turn in (_AT_AND_PAST, _BEFORE_AND_DOUBLE):
            yield from self.marked(model, candidate, turn)
            yield from (block + 1 for block in _BLOCKS)
        yield from range(min(self._size, _BLOCKS[0]))

    def marked(self, model: Any, candidate: Runnable, turn: Turn) -> Iterator[int]:
        """Yield the input's sizes that bring a length in the model to each such place by each landmark."""
        for mark, axis in dict.fromkeys(self._landmarks(model, candidate)):
            if 1 < mark <= _LONGEST and mark % 1 == 0:
                for times, more in turn:
                    yield self._size + math.ceil((times * mark + more - axis.length) / axis.slope)

    def _landmarks(self, model: Any, candidate: Runnable) -> Iterator[tuple[float, _Axis]]:
        whole = _Axis(self._size, 1.0)
        by_module: dict[str, list[_Axis]] = {"": [whole]}
        others: list[int] = []
        for step, twin in self._pairs:
            tensors = zip((*step.inputs, *step.outputs), (*twin.inputs, *twin.outputs), strict=False)
            lengths = [pair for a, b in tensors for pair in zip(a.shape, b.shape, strict=False)]
            if not (axes := self._following(lengths)):
                continue
            if step.site.module not in by_module or len(by_module[step.site.module]) == 1:
                counts = [(a.size, b.size) for a, b in zip(step.inputs, twin.inputs, strict=False)]
                by_module[step.site.module] = [whole, *axes, *self._following(counts)]
            fixed = [a for a, b in lengths if a == b]
            others += fixed
            if step.name not in ("view", "unsafe_view", "expand"):
                numbers = zip(constants.of_call(step), constants.of_call(twin), strict=False)
                marks = [abs(a) for a, b in numbers if a == b]
                # Positions are cut from a table, or looked up in one.
                table = step.inputs and not step.inputs[0].dynamic
                if table and step.name in ("slice", "embedding", "index", "index_select", "gather"):
                    marks += step.inputs[0].shape
                yield from ((mark, axis) for mark in marks for axis in axes)
        for module in self._called:  # one that only chooses among others has no step of its own
            by_module.setdefault(module, [whole])
        for module, axes in by_module.items():
            yield from ((mark, axis) for mark in constants.of_module(model, module) for axis in axes)
        yield from ((abs(mark), whole) for mark in constants.of_candidate(candidate, Use.SIZE))
        yield from ((mark, whole) for mark in others)  # two equal lengths let a wrong axis broadcast

    def _following(self, lengths: list[tuple[int, int]]) -> list[_Axis]:
        slopes = ((a, (b - a) / (self._other - self._size)) for a, b in lengths)
        return list(dict.fromkeys(_Axis(length, slope) for length, slope in slopes if slope > 0))


def _size(group: Group, case: Case) -> int:
    path, axis = group[0]
    return int(case.inputs[path].shape[axis])


def _resized(group: Group, size: int, runner: ProbeRunner, generator: torch.Generator) -> Probe:
    return resizing.resized(dict.fromkeys(group, size), runner, generator)
