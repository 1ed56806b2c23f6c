"""The sizes of the quick probes near the sample's: a little longer, shorter, or a few times as long."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import torch

from graphcheck.check.probes import contents
from graphcheck.check.probes.probe import Axis, Probe
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes import resizing
from graphcheck.check.probes.sizes.axes import DynamicAxes, Group

# Each dynamic axis changes by another share of its size, so that two sides of an image do not stay equal.
_DIVISORS = (4, 3, 5)


def past_a_few_times(size: int) -> int:
    """Return an odd size a few times this one, by which a window or a table has often ended."""
    return 4 * size + 3


def _further_sizes(size: int) -> list[int]:
    """Return one size for each round of extra probes. A size of 1 is a special case of many ops."""
    return [1, past_a_few_times(size), size + 1, 2 * size, size - 1]


FURTHER_ROUNDS = len(_further_sizes(1))


class FurtherSize(NamedTuple):
    """A probe of another size."""

    probe: Probe
    growth: float  # the new size, over the sample's


class NearbySizes:
    """Makes such probes of one sample."""

    def __init__(self, axes: DynamicAxes, runner: ProbeRunner, generator: torch.Generator) -> None:
        self._axes = axes
        self._runner = runner
        self._generator = generator

    def longer(self, group: Group, turn: int) -> list[Probe]:
        """Return the ways to make a group longer, the likeliest first. `turn` is the group's number."""
        sizes = _longer_sizes(self._axes.size(group[0]), _DIVISORS[turn % len(_DIVISORS)])
        return self._ways_to(sizes, group) + self._all_scaled(group, Fraction(2))

    def shorter(self, group: Group, turn: int) -> list[Probe]:
        """Return the ways to make it shorter, of which there may be none."""
        sizes = _shorter_sizes(self._axes.size(group[0]), _DIVISORS[turn % len(_DIVISORS)])
        return self._ways_to(sizes, group) + self._all_scaled(group, Fraction(1, 2))

    def further(self, round_number: int) -> Iterator[FurtherSize]:
        """Yield each group at the size that one of the `FURTHER_ROUNDS` gives it."""
        for group in self._axes.by_place:
            old = self._axes.size(group[0])
            new = _further_sizes(old)[round_number]
            if new <= 0 or (new == 1 and self._runs_along_padding(group)):
                continue
            yield FurtherSize(self._resized(dict.fromkeys(group, new)), growth=new / old)

    def with_sides_swapped(self) -> Iterator[Probe]:
        """Yield each two axes of an input at each other's size, so that a landscape becomes a portrait."""
        sides = [group for group in self._axes.by_place if group[0].number > 0]
        for one, other in reversed(list(itertools.combinations(sides, 2))):  # an image's sides come last
            differ = self._axes.size(one[0]) != self._axes.size(other[0])
            if one[0].path == other[0].path and differ:
                sizes = dict.fromkeys(one, self._axes.size(other[0]))
                sizes |= dict.fromkeys(other, self._axes.size(one[0]))
                yield self._resized(sizes)

    def _ways_to(self, sizes: list[int], group: Group) -> list[Probe]:
        """Return a group at each size: alone, and then with the axes that the model may tie it to."""
        of_its_place = _widened(group, self._axes.by_place)
        of_its_size = _widened(group, self._axes.by_size)
        # An axis of 1 beside a longer one would be broadcast, which is no size that anybody means.
        ways = [(of_its_place if size == 1 else group, size) for size in sizes]
        ways += [(of_its_place, size) for size in sizes]
        ways += [(of_its_size, size) for size in sizes]
        return [self._resized(dict.fromkeys(axes, size)) for axes, size in dict.fromkeys(ways)]

    def _all_scaled(self, group: Group, factor: Fraction) -> list[Probe]:
        """Return the way for a model whose sizes are in proportion, as those of an image and its features.

        There is none for a batch, or where some size would not be whole.
        """
        beside_the_batch = [axis for axis in itertools.chain(*self._axes.by_place) if axis.number > 0]
        if group[0] not in beside_the_batch:
            return []
        # The group's own axis comes first, as it names the probe.
        scaled = {axis: self._axes.size(axis) * factor for axis in (group[0], *beside_the_batch)}
        if any(size.denominator > 1 for size in scaled.values()):
            return []
        return [self._resized({axis: int(size) for axis, size in scaled.items()})]

    def _runs_along_padding(self, group: Group) -> bool:
        """Say whether a single position of these axes may leave a row of a mask with nothing but padding."""
        for path, number in group:
            tensor = self._runner.tensor(path)
            if tensor is None or number == 0 or number != tensor.dim() - 1:
                continue
            if contents.may_be_mask(tensor) and (tensor != tensor[..., :1]).any():
                return True
        return False

    def _resized(self, sizes: dict[Axis, int]) -> Probe:
        return resizing.resized(sizes, self._runner, self._generator)


def _longer_sizes(size: int, divisor: int) -> list[int]:
    """Return an odd size, the next one that is as well aligned, the double, and the next one of all."""
    if size > 1:
        first = _odd_at_least(size + max(size // divisor, 1))
    else:
        first = 2
    return list(dict.fromkeys([first, size + _alignment(size), 2 * size, size + 1]))


def _shorter_sizes(size: int, divisor: int) -> list[int]:
    """Return the like of `_longer_sizes` downwards, as far as they are sizes."""
    odd = _odd_at_least(size - max(size // divisor, 1) - 1)
    sizes = dict.fromkeys([odd, size - _alignment(size), size // 2, size - 1])
    return [new for new in sizes if 0 < new < size]


def _odd_at_least(number: int) -> int:
    return number | 1


def _alignment(size: int) -> int:
    """Return the largest power of two that divides a size."""
    return size & -size


def _widened(group: Group, wider_groups: list[Group]) -> Group:
    """Return the wider group that holds this one, with this one's axes first."""
    holder = next(wider for wider in wider_groups if group[0] in wider)
    return tuple(dict.fromkeys((*group, *holder)))
