"""What a probe is, and what trying it costs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value

# Work is counted in multiplications of a product, and not timed, so that every machine tries the same probes.
STEP_WORK = 1 << 19  # dispatching one op from Python
MOST_WORK = 1 << 35  # for the derived sizes of --probe, and again for its values: a few seconds of one core
_ELEMENT_WORK = 16  # an elementwise op waits for memory
_RUNS_OF_A_PROBE = 4  # it is recorded, run by the graph and judged
LARGEST_COUNT = 1 << 12  # that a probe may ask for, as a size may cost its square
_COUNTING = ("local_scalar_dense", "repeat_interleave", "bincount", "pack_padded_sequence")

Change = Callable[[str, torch.Tensor], torch.Tensor]


class Axis(NamedTuple):
    """One axis of one of the model's inputs."""

    path: str
    number: int


@dataclass(frozen=True)
class Probe:
    """A change of the first sample, input by input."""

    name: str
    change: Change
    degenerate: bool = False
    in_range: bool = True  # low precision may rightly clip or overflow on values that are not
    resizes: bool = False  # so it also changes the inputs whose values are fixed
    changes_numbers: bool = False  # Python's own, which it gets as tensors without an axis


def replacing(tensors: Mapping[str, torch.Tensor]) -> Change:
    """Return the change that puts these in place of the inputs of their names."""
    return lambda path, tensor: tensors.get(path, tensor)


def is_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all()) and bool(tensor.any())


def is_whole(value: Value) -> bool:
    kind = value.dtype
    return not (kind.is_floating_point or kind.is_complex or kind == torch.bool or value.grid or value.opaque)


def counts_of(step: Step) -> list[Value]:
    """Return the operands that may become a size, or the length of a loop."""
    return [v for v in step.inputs if v.dynamic and is_whole(v)] if step.name in _COUNTING else []


def peak(tensor: torch.Tensor) -> float:
    return float(tensor.detach().double().abs().nan_to_num(posinf=0).max()) if tensor.numel() else 0.0


def work_of(steps: Iterable[Step]) -> int:
    """Return what running some steps once costs."""
    return sum(STEP_WORK + arithmetic_of(step) for step in steps)


def arithmetic_of(step: Step) -> int:
    """Return the part of a step's cost that grows with its tensors."""
    terms = kinds.reduction_length(step) if kinds.is_product(step) else 0
    return 0 if step.moves else sum(value.size for value in step.outputs) * (terms + _ELEMENT_WORK)


class Allowance:
    """The work that may still go into finding and trying probes."""

    def __init__(self, work: float, probes: int) -> None:
        self._work, self._probes = work, probes
        self.cut = 0  # how many it had no room for

    @staticmethod
    def price(work: float) -> float:
        """Return what a probe costs whose plain run costs `work`."""
        return work * _RUNS_OF_A_PROBE

    def admits(self, work: float) -> bool:
        """Say whether there is room for one more probe, and count it as cut if not."""
        room = self._probes > 0 and self.price(work) <= self._work
        self.cut += not room
        return room

    def searched(self, work: int) -> bool:
        """Pay for a step of a search, and say whether it may go on."""
        self._work -= work
        return self._work > 0

    def tried(self, work: float) -> None:
        self._work -= self.price(work)
        self._probes -= 1
