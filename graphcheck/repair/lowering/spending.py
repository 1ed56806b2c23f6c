"""Chooses the cheapest upgrades with which a file holds its budget.

An *upgrade* gives some nodes more precision. It takes away their *harm*, which is their part of the outputs'
squared error, and it costs bytes, or work that is no longer low. Upgrades are ranked by harm for cost. The
harms only say where to look: whether some upgrades are enough is always measured.

The invariant: each set that is tried fits in the bytes that `--max-size` leaves.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from graphcheck.repair.lowering.scoring import AIM, Score
from graphcheck.repair.lowering.tuners import NOTICEABLE
from graphcheck.repair.workshop import OutOfTime, Workshop

# Costs are shares: of the file's bytes that are added, plus of its work that is no longer low.
_NEGLIGIBLE_COST = 0.01  # to save less is not worth another attempt
_MOST_FOR_ROOM = 0.1  # that is spent on inputs which no sample shows
_ROUNDS_FOR_ROOM = 4  # each aims further than the last, since the harms have misled that one
_WORTH_AN_ATTEMPT = 0.8  # another choice is tried if it costs at most this share of one upgrade
_HARM_LEFT_BY_A_LEAP = 0.5  # at most; it is squared with each leap that falls short
_HARM_LEFT_BY_A_RETREAT = 0.8  # so the error falls by a tenth; likewise squared


class Upgrade(Protocol):
    """More precision for some nodes."""

    @property
    def harm(self) -> float: ...
    @property
    def cost(self) -> float: ...
    @property
    def added_bytes(self) -> int: ...


U = TypeVar("U", bound=Upgrade)


class Purse(Generic[U]):
    """The upgrades on offer, and those that were taken."""

    def __init__(
        self,
        shop: Workshop,
        ranked: Sequence[U],
        spare_bytes: float,
        score_with: Callable[[Sequence[U]], Score],
    ) -> None:
        """`ranked` has the best bargain first, and `score_with` measures a file with some of them."""
        self._shop = shop
        self.ranked = ranked
        self._spare_bytes = spare_bytes
        self._score_with = score_with
        self._passing: list[list[U]] = []
        self._harm_left_by_a_retreat = _HARM_LEFT_BY_A_RETREAT
        self.taken: list[U] = []

    def spend(self) -> None:
        """Take the cheapest upgrades that pass, with some room if that is cheap; or else all that fit."""
        try:
            self.taken = self._cheapest()
            if self.taken in self._passing:
                self._buy_room()
        except OutOfTime:
            if not self._passing:
                raise
            self._shop.advice.append("Time was up before the search was done; --time-limit gives it longer.")
            self.taken = min(self._passing, key=_cost_of)

    @property
    def is_short_of_bytes(self) -> bool:
        """Whether `--max-size` rules some upgrades out."""
        return _bytes_of(self.ranked) > self._spare_bytes

    def retreat(self, is_blamed: Callable[[U], bool]) -> bool:
        """Take the blamed upgrades after a failed proof, or else the next few. Say whether any were left."""
        on_offer = self._on_offer(self.taken)
        further = [upgrade for upgrade in on_offer if is_blamed(upgrade)]
        if not further:
            further = _first_that_leave(on_offer, self._harm_left_by_a_retreat)
            self._harm_left_by_a_retreat **= 2
        self.taken = [*self.taken, *further]
        return bool(further)

    def _on_offer(self, taken: Collection[U]) -> list[U]:
        """Return the other upgrades in their order, less those for which the earlier ones leave no bytes."""
        spare_bytes = self._spare_bytes - _bytes_of(taken)
        affordable = []
        for upgrade in self.ranked:
            if upgrade not in taken and upgrade.added_bytes <= spare_bytes:
                affordable.append(upgrade)
                spare_bytes -= upgrade.added_bytes
        return affordable

    def _passes(self, upgrades: Sequence[U]) -> bool:
        passed = self._score_with(upgrades).passed
        if passed:
            self._passing.append(list(upgrades))
        return passed

    # The cheapest that pass.

    def _cheapest(self) -> list[U]:
        """Leap along the ranking until the files pass, and then go back as far as they still do."""
        ranked = self._on_offer(())
        too_few = count = 0
        harm_left = _HARM_LEFT_BY_A_LEAP
        while not self._passes(ranked[:count]):
            if count == len(ranked):
                return ranked
            too_few = count
            load = self._score_with(ranked[:count]).measured_load
            needed = 1 / load**2 if 1 < load < math.inf else 1.0  # a metric or a NaN does not say
            count += len(_first_that_leave(ranked[count:], min(harm_left, needed)))
            harm_left **= 2
        return self._without_overshoot(self._shortest_start(ranked, too_few, count), ranked)

    def _shortest_start(self, upgrades: Sequence[U], too_few: int, enough: int) -> list[U]:
        """Return about the fewest of the first upgrades that pass, given two counts around that."""
        costs = [0.0, *itertools.accumulate(upgrade.cost for upgrade in upgrades)]
        while enough - too_few > 1 and costs[enough] - costs[too_few] > _NEGLIGIBLE_COST:
            middle = bisect.bisect(costs, (costs[too_few] + costs[enough]) / 2, too_few + 1, enough - 1)
            if self._passes(upgrades[:middle]):
                enough = middle
            else:
                too_few = middle
        return list(upgrades[:enough])

    def _without_overshoot(self, chosen: list[U], ranked: Sequence[U]) -> list[U]:
        """Return a cheaper choice, if the last upgrade was a dear one that did more than was needed.

        Cheaper ones from further down may do in its place. Or else it may make earlier ones needless.
        """
        if not chosen or chosen[-1].cost <= _NEGLIGIBLE_COST:
            return chosen
        *earlier, last = chosen
        substitutes = _within_cost(ranked[len(chosen) :], _WORTH_AN_ATTEMPT * last.cost)
        instead = [*earlier, *substitutes]
        if substitutes and self._passes(instead):
            return self._shortest_start(instead, len(earlier), len(instead))
        if _cost_of(earlier) < last.cost:  # so it is most of the choice
            return self._shortest_start([last, *earlier], 0, len(chosen))
        return chosen

    # Room for other inputs.

    def _buy_room(self) -> None:
        allowance = _MOST_FOR_ROOM
        for rounds_so_far in range(_ROUNDS_FOR_ROOM):
            score = self._score_with(self.taken)
            if score.has_room:
                return
            on_offer = self._on_offer(self.taken)
            share = min((AIM / score.load) ** 2, _HARM_LEFT_BY_A_LEAP**rounds_so_far)
            further = _within_cost(_first_that_leave(on_offer, share), allowance)
            harm_left = sum(upgrade.harm for upgrade in self.ranked if upgrade not in self.taken)
            is_noticeable = sum(upgrade.harm for upgrade in further) > (1 - NOTICEABLE**2) * harm_left
            if not is_noticeable:
                return
            roomier = [*self.taken, *further]
            if not self._passes(roomier):
                return
            self.taken = roomier
            allowance -= _cost_of(further)


def _cost_of(upgrades: Iterable[Upgrade]) -> float:
    return sum(upgrade.cost for upgrade in upgrades)


def _bytes_of(upgrades: Iterable[Upgrade]) -> int:
    return sum(upgrade.added_bytes for upgrade in upgrades)


def _first_that_leave(upgrades: Sequence[U], share: float) -> list[U]:
    """Return the first upgrades, one at least, after which only a share of the harm of all is left."""
    harm_so_far = list(itertools.accumulate(upgrade.harm for upgrade in upgrades))
    if not harm_so_far or not harm_so_far[-1]:  # the harms give no hint, so all of them go
        return list(upgrades)
    last = bisect.bisect_left(harm_so_far, (1 - share) * harm_so_far[-1])
    return list(upgrades[: last + 1])


def _within_cost(upgrades: Iterable[U], allowance: float) -> list[U]:
    """Return the upgrades in their order, less those for which the earlier ones leave too little."""
    affordable = []
    for upgrade in upgrades:
        if upgrade.cost <= allowance:
            affordable.append(upgrade)
            allowance -= upgrade.cost
    return affordable
