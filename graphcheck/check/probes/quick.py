"""The probes that run by default: each dynamic axis longer and shorter, and each input with other values.

Those are the *needs*, and each has several ways to be met, of which the model may refuse any. To cost a large
model little, the first way of every need goes into one of two bundles. A need whose bundle was refused is
tried alone, way by way. Further sizes and values follow while a small allowance of work lasts, and then
values that take the model's other branches.

The invariant: every need is tried, however large the model is. Only the extras depend on its cost.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from graphcheck.check.probes import decisions, varying
from graphcheck.check.probes.allowance import LARGEST_COUNT, STEP_WORK, Allowance, price_of_probe, work_of
from graphcheck.check.probes.probe import Probe
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes import far
from graphcheck.check.probes.sizes.axes import DynamicAxes
from graphcheck.check.probes.sizes.nearby import FURTHER_ROUNDS, NearbySizes
from graphcheck.precision import PrecisionPolicy
from graphcheck.reference.model import Case

# For the probes beyond the needs. It pays for two of MiniLM and none of ResNet-50.
_EXTRA_WORK = 1 << 32
_MOST_EXTRAS = 28
_FAR_WORK = _EXTRA_WORK // 4  # for each axis, beside that of dispatching; it pays for none of MiniLM
_MOST_FAR_WAYS = 9  # three long sizes, and past and at three numbers, one of which may be a table's length
_FAR_IN_HALF = 1024  # fp16 counts exactly up to twice that
_MOST_NAMED = 4  # changes in the name of a bundle, which must fit a line or two


class Tried(NamedTuple):
    """A probe that the model takes."""

    case: Case
    parts: Sequence[Probe] = ()  # of a bundle, each of which may show by itself what the bundle does


class _Bundle(enum.Enum):
    """A batch grows where the other axes shrink, so that each bundle costs about one sample."""

    LARGER_BATCH = enum.auto()  # with the other axes shorter, and with other values
    SMALLER_BATCH = enum.auto()  # with the other axes longer


class _Need(NamedTuple):
    ways: list[Probe]  # the likeliest to be taken first
    bundle: _Bundle


class _Extra(NamedTuple):
    probe: Probe
    relative_work: float = 1.0  # of its run, beside the sample's


class QuickProbes:
    """The default probes of one sample. Without `extras`, no sizes are tried beyond the needs."""

    def __init__(self, runner: ProbeRunner, *, policy: PrecisionPolicy, extras: bool = True) -> None:
        self._runner = runner
        self._policy = policy
        self._extras = extras
        self._generator = torch.Generator().manual_seed(runner.reference.seed)
        self._sample_work = work_of(runner.first.tape.steps)
        self.axes = DynamicAxes(runner)
        self._nearby = NearbySizes(self.axes, runner, self._generator)

    def __iter__(self) -> Iterator[Tried]:
        value_needs = self._value_needs()
        yield from self._meet(self._size_needs() + value_needs)
        if self._extras:
            yield from self._affordable_extras(value_needs)
            yield from self._swapped_sides()
            yield from self._far_sizes()
        yield from self._other_branches()

    def _first_taken(self, ways: Iterable[Probe]) -> Iterator[Tried]:
        """Yield the first of these probes that the model takes, if it takes any."""
        for probe in ways:
            case = self._runner.run_quick(probe)
            if case is not None:
                yield Tried(case)
                return

    # The needs.

    def _size_needs(self) -> list[_Need]:
        needs = []
        for turn, group in enumerate(self.axes.by_name):
            is_batch = group[0].number == 0
            longer = self._nearby.longer(group, turn)
            needs.append(_Need(longer, _Bundle.LARGER_BATCH if is_batch else _Bundle.SMALLER_BATCH))
            shorter = self._nearby.shorter(group, turn)
            if shorter:
                needs.append(_Need(shorter, _Bundle.SMALLER_BATCH if is_batch else _Bundle.LARGER_BATCH))
        return needs

    def _value_needs(self) -> list[_Need]:
        needs = []
        for path in self._runner.first.inputs:
            if path in self._runner.fixed:
                continue
            ways = [_with_values(path, values) for values in self._other_values(path)]
            if ways:
                needs.append(_Need(ways, _Bundle.LARGER_BATCH))
        return needs

    def _other_values(self, path: str) -> list[torch.Tensor]:
        tensor = self._runner.tensor(path)
        if tensor is None:
            return []
        return varying.other_values(
            tensor, self._generator, in_range=self._policy.lossy, boxes=path in self._runner.boxes
        )

    def _meet(self, needs: list[_Need]) -> Iterator[Tried]:
        """Yield the two bundles, and then one by one the needs of a bundle that the model refused."""
        unmet = []
        for bundle in _Bundle:
            bundled = [need for need in needs if need.bundle is bundle]
            if not bundled:
                continue
            parts = [need.ways[0] for need in bundled]
            case = self._runner.run_quick(_bundled(parts))
            if case is None:
                unmet += bundled
            elif len(parts) > 1:
                yield Tried(case, parts)
            else:
                yield Tried(case)

        for need in unmet:
            yield from self._first_taken(need.ways)

    # The extras.

    def _affordable_extras(self, value_needs: list[_Need]) -> Iterator[Tried]:
        allowance = Allowance(work=_EXTRA_WORK, probes=_MOST_EXTRAS)
        for extra in self._further_probes(value_needs):
            if allowance.buy_probe(self._sample_work * extra.relative_work):
                yield from self._first_taken([extra.probe])

    def _further_probes(self, value_needs: list[_Need]) -> Iterator[_Extra]:
        """Yield the probes that are worth a small model's time. Sizes and values take turns."""
        for round_number in range(FURTHER_ROUNDS):
            for probe, growth in self._nearby.further(round_number):
                yield _Extra(probe, relative_work=max(growth, 1.0))
            for need in value_needs:
                if round_number < len(need.ways):
                    yield _Extra(need.ways[-1 - round_number])  # the least ordinary first

    def _swapped_sides(self) -> Iterator[Tried]:
        """Yield other shapes with as many elements, which fool a table that is kept by its length."""
        allowance = Allowance(work=_EXTRA_WORK, probes=_MOST_EXTRAS)
        for probe in self._nearby.with_sides_swapped():
            if allowance.buy_probe(self._sample_work):
                yield from self._first_taken([probe])

    def _far_sizes(self) -> Iterator[Tried]:
        """Yield for each group of axes the longest size that is affordable, and that the model takes."""
        dispatching = price_of_probe(2 * STEP_WORK * len(self._runner.first.tape.steps))  # of two runs
        longest = self._longest_unprompted_size()
        for group in self.axes.by_place:
            allowance = Allowance(work=_FAR_WORK + dispatching, probes=_MOST_FAR_WAYS)
            ways = far.probes(group, self._runner, allowance, self._generator, longest_unprompted=longest)
            yield from self._first_taken(ways)

    def _longest_unprompted_size(self) -> int:
        """Return how long an axis may get where no number of the model's points to that size."""
        if self._policy.grid:  # it is calibrated for the lengths that the model is meant for
            return 0
        if self._policy.lossy:  # 16 bits soon blur positions
            return _FAR_IN_HALF
        return LARGEST_COUNT

    def _other_branches(self) -> Iterator[Tried]:
        allowance = Allowance(work=_EXTRA_WORK, probes=_MOST_EXTRAS)
        for probe in decisions.probes(self._runner, allowance, self._generator, in_range=self._policy.lossy):
            allowance.pay_for_probe(self._sample_work)
            yield from self._first_taken([probe])
        allowance = Allowance(work=_EXTRA_WORK, probes=_MOST_EXTRAS)
        in_range = self._policy.lossy
        yield from map(
            Tried, decisions.by_python(self._runner, allowance, self._generator, in_range=in_range)
        )


def _with_values(changed_path: str, values: torch.Tensor) -> Probe:
    """Return the probe that gives one input these values."""

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        return values.clone() if path == changed_path else tensor

    if values.numel() == 1:
        name = f"{changed_path} = {values.item():g}"
    else:
        name = f"other values of {changed_path}"
    return Probe(name, change, changes_numbers=True)


def _bundled(probes: list[Probe]) -> Probe:
    """Return one probe that makes all these changes: the values first, as they are of the sample's sizes."""
    values_first = sorted(probes, key=lambda probe: probe.resizes)

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        for probe in values_first:
            tensor = probe.change(path, tensor)
        return tensor

    name = ", ".join(probe.name for probe in probes[:_MOST_NAMED])
    if len(probes) > _MOST_NAMED:
        name += f" and {len(probes) - _MOST_NAMED} more"
    return Probe(name, change, resizes=any(probe.resizes for probe in probes), changes_numbers=True)
