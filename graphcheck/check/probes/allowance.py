"""What finding and trying a probe costs, and how much may be spent on that.

Work is counted in multiplications of a product, and is never timed. So every machine tries the same probes.
"""

from __future__ import annotations

from collections.abc import Iterable

from graphcheck.reference import kinds
from graphcheck.reference.tape import Step

STEP_WORK = 1 << 19  # dispatching one op from Python
MOST_WORK = 1 << 35  # for the derived sizes of --probe, and again for its values: a few seconds of one core
LARGEST_COUNT = 1 << 12  # that a probe may ask for, as a size may cost its square
_ELEMENT_WORK = 16  # an elementwise op waits for memory
_RUNS_OF_A_PROBE = 4  # it is recorded, run by the candidate and judged


def work_of(steps: Iterable[Step]) -> int:
    """Return what running some steps once costs."""
    return sum(STEP_WORK + arithmetic_of(step) for step in steps)


def arithmetic_of(step: Step) -> int:
    """Return the part of a step's cost that grows with its tensors."""
    if step.moves:
        return 0
    terms = kinds.reduction_length(step) if kinds.is_product(step) else 0
    elements = sum(value.size for value in step.outputs)
    return elements * (terms + _ELEMENT_WORK)


def price_of_probe(run_work: float) -> float:
    """Return what a probe costs, given the work of its plain run."""
    return run_work * _RUNS_OF_A_PROBE


class Allowance:
    """The work that may still go into finding and trying probes, and how many more there may be."""

    def __init__(self, *, work: float, probes: int) -> None:
        self._work = work
        self._probes = probes
        self.cut = 0  # how many probes it had no room for

    def admits(self, run_work: float) -> bool:
        """Say whether there is room for one more probe, and count it as cut if not."""
        has_room = self._probes > 0 and price_of_probe(run_work) <= self._work
        if not has_room:
            self.cut += 1
        return has_room

    def pay_for_probe(self, run_work: float) -> None:
        """Pay for one probe, whether or not there is room for it."""
        self._work -= price_of_probe(run_work)
        self._probes -= 1

    def buy_probe(self, run_work: float) -> bool:
        """Pay for one more probe if there is room for it, and say whether there was."""
        if not self.admits(run_work):
            return False
        self.pay_for_probe(run_work)
        return True

    def pay_for_search(self, work: int) -> bool:
        """Pay for one step of a search, and say whether the search may go on."""
        self._work -= work
        return self._work > 0
