"""The probes that run by default: each dynamic axis longer and shorter, and each input with other values.

Those are the *needs*, and each has several ways to be met, of which the model may refuse any. To cost a large
model little, the first way of every need goes into one of two bundles. A need whose bundle was refused is
tried alone, way by way. Further sizes and values follow while a small allowance of work lasts, and then
values that take the model's other branches.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphcheck.check.probes import decisions, resizing, sizes, varying
from graphcheck.check.probes.axes import DynamicAxes, Group
from graphcheck.check.probes.probe import LARGEST_COUNT, STEP_WORK, Allowance, Axis, Probe, work_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.precision import PrecisionPolicy
from graphcheck.reference.model import Case

# For the probes beyond the needs. It pays for two of MiniLM and none of ResNet-50.
_EXTRA_WORK = 1 << 32
_MOST_EXTRAS = 28
_FAR_WORK = _EXTRA_WORK // 4  # for each axis, beside that of dispatching; it pays for none of MiniLM
_MOST_FAR_WAYS = 9  # three long sizes, and past and at three numbers, one of which may be a table's length
_FAR_IN_HALF = 1024  # fp16 counts exactly up to twice that
_MOST_NAMED = 4  # changes in the name of a bundle, which must fit a line or two
# Each dynamic axis changes by another share of its size, so that two sides of an image do not stay equal.
_SHARES = (4, 3, 5)


class Tried(NamedTuple):
    """A probe that the model takes."""

    case: Case
    parts: list[Probe]  # of a bundle, each of which may show by itself what the bundle does


@dataclass(frozen=True, eq=False)
class _Need:
    ways: list[Probe]  # the likeliest to be taken first
    bundle: int


class QuickProbes:
    """Those of one sample."""

    def __init__(self, runner: ProbeRunner, *, policy: PrecisionPolicy, extras: bool = True) -> None:
        self._runner = runner
        self._policy = policy
        self._extras = extras
        self._generator = torch.Generator().manual_seed(runner.reference.seed)
        self.axes = DynamicAxes(runner.candidate, runner.first)

    def __iter__(self) -> Iterator[Tried]:
        of_values = list(self._value_needs())
        needs = [*self._size_needs(), *of_values]
        unmet = []
        for number in (0, 1):
            bundled = [need for need in needs if need.bundle == number]
            parts = [need.ways[0] for need in bundled]
            if parts and (case := self.run(_together(parts))):
                yield Tried(case, parts if len(parts) > 1 else [])
            else:
                unmet += bundled

        for need in unmet:
            case = next(filter(None, map(self.run, need.ways)), None)
            if case:
                yield Tried(case, [])

        allowance = Allowance(_EXTRA_WORK, _MOST_EXTRAS if self._extras else 0)
        for probe, growth in self._further(of_values):
            work = work_of(self._runner.first.tape.steps) * growth
            if allowance.admits(work):
                allowance.tried(work)
                if case := self.run(probe):
                    yield Tried(case, [])

        yield from self._far_sizes()
        yield from self._other_branches()

    def _far_sizes(self) -> Iterator[Tried]:
        dispatching = Allowance.price(2 * STEP_WORK * len(self._runner.first.tape.steps))  # of two runs
        # A grid is calibrated for the lengths that a model is meant for, and 16 bits soon blur positions.
        unprompted = _FAR_IN_HALF if self._policy.lossy else LARGEST_COUNT
        if self._policy.grid:
            unprompted = 0
        for group in self.axes.by_place() if self._extras else ():
            allowance = Allowance(_FAR_WORK + dispatching, _MOST_FAR_WAYS)
            ways = sizes.farthest(group, self._runner, allowance, self._generator, unprompted=unprompted)
            if case := next(filter(None, map(self.run, ways)), None):
                yield Tried(case, [])

    def _other_branches(self) -> Iterator[Tried]:
        tape, allowance = self._runner.first.tape, Allowance(_EXTRA_WORK, _MOST_EXTRAS)
        for probe in decisions.turning(self._runner, allowance, self._generator, in_range=self._policy.lossy):
            allowance.tried(work_of(tape.steps))
            if case := self.run(probe):
                yield Tried(case, [])

    def run(self, probe: Probe) -> Case | None:
        """Return the case of a probe; None if it was tried already, or is no ordinary input of the model."""
        case = self._runner.run_once(probe)
        if case is None or case.degenerate:
            return None
        return dataclasses.replace(case, quick=True)

    def _value_needs(self) -> Iterator[_Need]:
        for path in self._runner.first.inputs:
            if path in self._runner.fixed:
                continue
            ways = [self._with_values(path, tensor) for tensor in self._other_values(path)]
            if ways:
                yield _Need(ways, bundle=0)

    def _other_values(self, path: str) -> list[torch.Tensor]:
        tensor = self._runner.tensor(path)
        if tensor is None:
            return []
        return varying.other_values(
            tensor, self._generator, in_range=self._policy.lossy, boxes=path in self._runner.boxes
        )

    @staticmethod
    def _with_values(path: str, values: torch.Tensor) -> Probe:
        def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return values.clone() if name == path else tensor

        name = f"{path} = {values.item():g}" if values.numel() == 1 else f"other values of {path}"
        return Probe(name, change, changes_numbers=True)

    def _size_needs(self) -> Iterator[_Need]:
        for turn, group in enumerate(self.axes.by_name()):
            size, share = self.axes.size(group[0]), _SHARES[turn % len(_SHARES)]
            # A batch grows where the other axes shrink, so that each bundle costs about one sample.
            is_batch = group[0].number == 0
            longer = self._size_ways(group, _longer(size, share)) + self._all_scaled(group, 2, 1)
            yield _Need(longer, bundle=0 if is_batch else 1)
            if shorter := self._size_ways(group, _shorter(size, share)) + self._all_scaled(group, 1, 2):
                yield _Need(shorter, bundle=1 if is_batch else 0)

    def _size_ways(self, group: Group, wanted: list[int]) -> list[Probe]:
        """Return a group at each size: alone, and then with the axes that the model may tie it to."""
        by_place, by_size = (
            _holding(group, groups) for groups in (self.axes.by_place(), self.axes.by_size())
        )
        ways = {}
        for scope in (group, by_place, by_size):
            for size in wanted:
                # An axis of 1 beside a longer one would be broadcast, which is no size that anybody means.
                axes = by_place if size == 1 and scope is group else scope
                ways[axes, size] = self._resized(dict.fromkeys(axes, size))
        return list(ways.values())

    def _all_scaled(self, group: Group, times: int, over: int) -> list[Probe]:
        """Return the way for a model whose sizes are in proportion, as those of an image and its features."""
        axes = [axis for groups in self.axes.by_place() for axis in groups if axis.number > 0]
        if group[0] not in axes or any(self.axes.size(axis) % over for axis in axes):
            return []
        return [self._resized({axis: self.axes.size(axis) * times // over for axis in (group[0], *axes)})]

    def _resized(self, wanted: dict[Axis, int]) -> Probe:
        return resizing.resized(wanted, self._runner, self._generator)

    def _runs_along_padding(self, group: Group) -> bool:
        """Say whether a single position of these axes may leave a row of a mask with nothing but padding."""
        for path, number in group:
            mask = self._runner.tensor(path)
            if mask is None or not 0 < number == mask.dim() - 1:
                continue
            if varying.is_two_valued(mask) and bool((mask != mask[..., :1]).any()):
                return True
        return False

    def _further(self, of_values: list[_Need]) -> Iterator[tuple[Probe, float]]:
        """Yield the probes that are worth a small model's time, each with its work beside the sample's."""
        groups = self.axes.by_place()
        most = max((len(need.ways) for need in of_values), default=0)
        for rank, size_from in enumerate(_FURTHER_SIZES):
            for group in groups:
                old = self.axes.size(group[0])
                if (new := size_from(old)) > 0 and not (new == 1 and self._runs_along_padding(group)):
                    yield self._resized(dict.fromkeys(group, new)), max(new / old, 1.0)
            if rank < most:
                yield from ((need.ways[-1 - rank], 1.0) for need in of_values if rank < len(need.ways))
        # The two sides of an image change places, so that a landscape becomes a portrait.
        for one, other in itertools.combinations([group for group in groups if group[0].number], 2):
            if one[0].path == other[0].path:
                ones, others = self.axes.size(one[0]), self.axes.size(other[0])
                yield self._resized(dict.fromkeys(one, others) | dict.fromkeys(other, ones)), 1.0


# A size of 1 is a special case of many ops, and a window or a table ends a few times past the sample.
_FURTHER_SIZES = (
    lambda size: 1,
    lambda size: 4 * size + 3,
    lambda size: size + 1,
    lambda size: 2 * size,
    lambda size: size - 1,
)


def _longer(size: int, share: int) -> list[int]:
    """Return an odd size, the next multiple of the power of two that divides this one, and its double."""
    odd = (size + max(size // share, 1)) | 1 if size > 1 else 2
    return list(dict.fromkeys([odd, size + (size & -size), 2 * size, size + 1]))


def _shorter(size: int, share: int) -> list[int]:
    odd = (size - max(size // share, 1) - 1) | 1
    return [new for new in dict.fromkeys([odd, size - (size & -size), size // 2, size - 1]) if 0 < new < size]


def _holding(group: Group, groups: list[Group]) -> Group:
    """Return the wider group that holds this one, with this one's axes first."""
    wider = next(each for each in groups if group[0] in each)
    return tuple(dict.fromkeys((*group, *wider)))


def _together(probes: list[Probe]) -> Probe:
    """Return one probe that makes all these changes: the values first, as they are of the sample's sizes."""
    ordered = sorted(probes, key=lambda probe: probe.resizes)

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda changed, probe: probe.change(path, changed), ordered, tensor)

    name = ", ".join(probe.name for probe in probes[:_MOST_NAMED])
    if len(probes) > _MOST_NAMED:
        name += f" and {len(probes) - _MOST_NAMED} more"
    return Probe(name, change, resizes=any(probe.resizes for probe in probes), changes_numbers=True)
