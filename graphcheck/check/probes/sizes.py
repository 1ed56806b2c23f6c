"""Other sizes along the dynamic axes: a few for any model, and those at which this one may change."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.probes import constants
from graphcheck.check.probes.probe import STEP_WORK, Allowance, Probe, arithmetic_of, is_mask
from graphcheck.graph.file import Graph
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Step, Tape

_MOST_GROUPS = 8  # of axes: batch, height, width and time, each by name and by size
_MOST_GROWN_BYTES = 1 << 30  # of a probe's activations
_SMALL_BYTES = 4 << 20  # a model this small gets more sizes
_LONGEST = 1 << 17  # of an axis; a larger number means "to the end", or is no size
_BLOCKS = (16, 64, 256, 1024, 4096)  # kernels work in blocks, and exporters in tables, of such lengths
_SIZED_NODES = ("Slice", "Split", "Range", "Min", "Max", "Clip", "Less", "Greater", "Mod", "Div", "Trilu")

Group = tuple[tuple[str, int], ...]  # axes that change together, each by its input's path


class _Axis(NamedTuple):
    """A length inside the model that follows the input's."""

    length: int
    slope: float


def groups(candidate: OnnxCandidate, first: Case) -> list[Group]:
    """Axes of one name change together, as do those of one size."""
    found: dict[object, set[tuple[str, int]]] = collections.defaultdict(set)
    given = candidate.feeds(first)
    for port in candidate.source.graph.inputs:
        if (path := candidate.way.get(port.name)) not in first.inputs:
            continue
        ours, theirs = first.inputs[path].shape, given[port.name].shape
        for axis, size in enumerate(port.shape or ()):
            same = (
                [axis] if ours == theirs else [a for a, length in enumerate(ours) if length == theirs[axis]]
            )
            for own in same * (not isinstance(size, int)):
                found[size or (path, own)].add((path, own))
                found[own, ours[own]].add((path, own))
    # Nobody gives a mask that does not fit its tokens, though a model may take one.
    for mask, ids in ((path, path.replace("attention_mask", "input_ids")) for path in first.inputs):
        if ids in first.inputs and first.inputs[ids].shape == first.inputs[mask].shape:
            for axes in found.values():
                axes |= {(each, axis) for path, axis in axes if path in (mask, ids) for each in (mask, ids)}
    distinct = {tuple(sorted(axes)) for axes in found.values()}
    ordered = sorted(distinct, key=lambda axes: (-len(axes), axes))[:_MOST_GROUPS]
    return [group for group in ordered if _size(group, first)]


def general(axes: list[Group], first: Case, generator: torch.Generator) -> Iterator[Probe]:
    """Yield the sizes that any model is tried at."""
    bytes_ = sum(first.sizes)
    for group in axes:
        size = _size(group, first)
        for new in _usual(size, bytes_):
            yield _resized(group, new, generator)


def _usual(size: int, bytes_: int) -> list[int]:
    wanted = [1, size + 1 + size % 2, 2 * size, 4 * size + 3]
    if bytes_ < _SMALL_BYTES:
        wanted += [2, 3, *range(size + 1, size + 13), 8 * size, 16 * size + 1]
    return [n for n in dict.fromkeys(wanted) if n != size and bytes_ * (n / size) ** 2 < _MOST_GROWN_BYTES]


def derived(
    axes: list[Group],
    first: Case,
    model: Any,
    graph: Graph,
    run: Callable[[Probe], Case | None],
    allowance: Allowance,
    generator: torch.Generator,
) -> Iterator[Probe]:
    """Yield the sizes that bring some length in the model to a number that it holds, likeliest first."""
    wanted = []
    for group in axes:
        size = _size(group, first)
        twins = (run(_resized(group, n, generator)) for n in (2 * size, size // 2, size + 1) if n)
        if twin := next(filter(None, twins), None):
            growth = _Growth(first.tape, twin.tape, size, _size(group, twin))
            usual = {size, *_usual(size, sum(first.sizes))}
            fresh = (
                n for n in dict.fromkeys(growth.sizes(model, graph)) if 0 < n <= _LONGEST and n not in usual
            )
            wanted += [(rank, group, new, growth) for rank, new in enumerate(fresh)]
    for _, group, new, growth in sorted(wanted, key=lambda entry: entry[0]):
        if allowance.admits(work := growth.work(new)):
            allowance.tried(work)
            yield _resized(group, new, generator)


class _Growth:
    """How a run grows with one group of axes, as the tapes of two sizes show."""

    def __init__(self, tape: Tape, twin: Tape, size: int, other: int) -> None:
        self._size, self._other = size, other
        ours, theirs = _by_turn(tape), _by_turn(twin)
        self._pairs = [(step, theirs[key]) for key, step in ours.items() if key in theirs]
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

    def sizes(self, model: Any, graph: Graph) -> Iterator[int]:
        """Yield the input's sizes just past each landmark, then at it and before it, then at its double."""
        marks = list(dict.fromkeys(self._landmarks(model, graph)))
        marks = [(int(mark), axis) for mark, axis in marks if 1 < mark <= _LONGEST and mark % 1 == 0]
        for turn in (((1, 1), (1, 0)), ((1, -1), (2, 0), (2, 1))):
            for mark, axis in marks:
                for times, more in turn:
                    yield self._size + math.ceil((times * mark + more - axis.length) / axis.slope)
            yield from (block + 1 for block in _BLOCKS)
        yield from range(min(self._size, _BLOCKS[0]))

    def _landmarks(self, model: Any, graph: Graph) -> Iterator[tuple[float, _Axis]]:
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
        for module, axes in by_module.items():
            yield from ((mark, axis) for mark in constants.of_module(model, module) for axis in axes)
        yield from ((abs(mark), whole) for mark in constants.of_graph(graph, _SIZED_NODES))
        yield from ((mark, whole) for mark in others)  # two equal lengths let a wrong axis broadcast

    def _following(self, lengths: list[tuple[int, int]]) -> list[_Axis]:
        slopes = ((a, (b - a) / (self._other - self._size)) for a, b in lengths)
        return list(dict.fromkeys(_Axis(length, slope) for length, slope in slopes if slope > 0))


def _by_turn(tape: Tape) -> dict[object, Step]:
    """Key each step by its line and its turn there, which a longer loop leaves as they are."""
    turns: collections.Counter[object] = collections.Counter()
    keyed: dict[object, Step] = {}
    for step in tape.steps:
        turns[step.site, step.op] += 1
        keyed[step.site, step.op, turns[step.site, step.op]] = step
    return keyed


def _size(group: Group, case: Case) -> int:
    path, axis = group[0]
    return int(case.inputs[path].shape[axis])


def _resized(group: Group, size: int, generator: torch.Generator) -> Probe:
    def resize(path: str, tensor: torch.Tensor) -> torch.Tensor:
        varied = tensor.is_floating_point() and not is_mask(tensor)
        for axis in (axis for name, axis in group if name == path):
            old = tensor.shape[axis]
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % old)
            if varied and size > old:  # repeats would hide a wrong index
                tensor = tensor * (1 - torch.rand(tensor.shape, generator=generator) / 4).to(tensor.device)
        return tensor

    return Probe(f"size {size} on axis {group[0][1]} of {group[0][0]}", resize)
