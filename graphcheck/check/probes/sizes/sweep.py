"""The sizes of `--probe`: the usual ones for any model, and those at which this one may change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphcheck.check.probes.allowance import Allowance
from graphcheck.check.probes.probe import Probe
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes.axes import DynamicAxes, Group, size_of
from graphcheck.check.probes.sizes.growth import (
    BEFORE_AND_DOUBLE,
    BLOCKS,
    LONGEST,
    MOST_GROWN_BYTES,
    PAST_AND_AT,
    Growth,
)
from graphcheck.check.probes.sizes.nearby import past_a_few_times
from graphcheck.check.probes.sizes.resizing import group_resized
from graphcheck.reference.model import Case

_MOST_GROUPS = 8  # of axes: batch, height, width and time, each by name and by size
_SMALL_BYTES = 4 << 20  # a model this small gets more sizes
_CONSECUTIVE_SIZES = 12  # which meet every remainder of a stride or a window up to that


class _WantedSize(NamedTuple):
    rank: int  # among the sizes of its group, the likeliest first
    group: Group
    size: int
    growth: Growth


def groups_of(runner: ProbeRunner) -> list[Group]:
    """Return the axes that change together, by name and by size and place, the largest group first."""
    axes = DynamicAxes(runner)
    distinct = {tuple(sorted(group)) for group in (*axes.by_name, *axes.by_place)}
    return sorted(distinct, key=lambda group: (-len(group), group))[:_MOST_GROUPS]


def usual_probes(groups: list[Group], runner: ProbeRunner, generator: torch.Generator) -> Iterator[Probe]:
    """Yield the sizes that any model is tried at."""
    for group in groups:
        for size in _usual_sizes(group, runner.first):
            yield group_resized(group, size, runner, generator)


def landmark_probes(
    groups: list[Group], runner: ProbeRunner, allowance: Allowance, generator: torch.Generator
) -> Iterator[Probe]:
    """Yield the sizes that bring some length in the model to a number that it holds, likeliest first."""
    wanted_sizes = []
    for group in groups:
        growth = _measured_growth(group, runner, generator)
        if growth is None:
            continue
        for rank, size in enumerate(_unusual_sizes(group, runner.first, growth)):
            wanted_sizes.append(_WantedSize(rank, group, size, growth))

    wanted_sizes.sort(key=lambda wanted: wanted.rank)  # so the groups take turns
    for wanted in wanted_sizes:
        if allowance.buy_probe(wanted.growth.work_at(wanted.size)):
            yield group_resized(wanted.group, wanted.size, runner, generator)


def _usual_sizes(group: Group, first: Case) -> list[int]:
    """Return the sizes for any model, as far as its activations would fit if they grew with the square."""
    size = size_of(group, first)
    activation_bytes = sum(first.sizes)
    next_odd = size + 1 + size % 2
    sizes = [1, next_odd, 2 * size, past_a_few_times(size)]
    if activation_bytes < _SMALL_BYTES:
        consecutive = range(size + 1, size + 1 + _CONSECUTIVE_SIZES)
        sizes += [2, 3, *consecutive, 8 * size, 16 * size + 1]

    def fits(new: int) -> bool:
        return activation_bytes * (new / size) ** 2 < MOST_GROWN_BYTES

    return [new for new in dict.fromkeys(sizes) if new != size and fits(new)]


def _measured_growth(group: Group, runner: ProbeRunner, generator: torch.Generator) -> Growth | None:
    """Return how the run grows with a group; None if the model takes no second size to show that."""
    size = size_of(group, runner.first)
    for other_size in (2 * size, size // 2, size + 1):
        if not other_size:
            continue
        twin = runner.run(group_resized(group, other_size, runner, generator))
        if twin is not None:
            return Growth(runner, twin.tape, size=size, twin_size=size_of(group, twin))
    return None


def _unusual_sizes(group: Group, first: Case, growth: Growth) -> list[int]:
    """Return the sizes by the model's landmarks and by kernels' blocks, and last the small ones."""
    size = size_of(group, first)
    sizes = [
        *growth.sizes_by_landmarks(PAST_AND_AT),
        *(block + 1 for block in BLOCKS),
        *growth.sizes_by_landmarks(BEFORE_AND_DOUBLE),
        *range(min(size, BLOCKS[0])),
    ]
    tried = {size, *_usual_sizes(group, first)}
    return [new for new in dict.fromkeys(sizes) if 0 < new <= LONGEST and new not in tried]
