"""Lists the few tensors that one result may be, likeliest first.

The list is defined by `Shortlist.whole`, which ranks every look-alike. In a *crowd*, such as a deep residual
stream or the zeros of an untrained model, those are a share of the whole graph, for each of its results.
But only the nearest few bear on the list, and nearly always its first is taken. So a crowd is asked for its
`leaders`, then for its `nearest`, and only then as a whole.

The invariant: each of those gives a beginning of the whole list. So a crowd changes nothing but the time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from graphcheck.align.match import ranking, wiring
from graphcheck.align.match.catalog import NEXT_NODES, UNCLAIMED
from graphcheck.align.match.lookalikes import Lookalike, Surroundings
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.sample_table import Equals
from graphcheck.align.match.state import ShadowState
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import is_exact

_MANY_EQUALS = 32  # ranking fewer costs less than a walk through the graph that thins them out


class Shortlist:
    """The look-alikes of a value that computes to `array`, from operands whose partners are the `roots`."""

    def __init__(self, state: ShadowState, value: Value, array: np.ndarray, roots: frozenset[int]) -> None:
        self._state = state
        self._catalog = state.catalog
        self._value = value
        self._array = array
        self._roots = roots
        self._holds_floats = not is_exact(array.dtype)
        self._around = state.catalog.around(array, constants=not value.dynamic)

    def __iter__(self) -> Iterator[Lookalike]:
        if not self._around.is_crowded(self._state.gate):
            yield from self.whole()
            return
        leaders = self.leaders()
        yield from leaders
        nearest = self.nearest()
        yield from (self.whole() if nearest is None else nearest)[len(leaders) :]

    def whole(self) -> list[Lookalike]:
        """Return the list, from a ranking of every tensor within the gate."""
        lookalikes = self._around.lookalikes(self._state.gate)
        lookalikes = [lookalike for lookalike in lookalikes if self._has_its_type(lookalike.partner.index)]
        lookalikes += self._transposed_if_needed(lookalikes)
        lookalikes = [lookalike for lookalike in lookalikes if not self._is_early(lookalike.partner.index)]
        return ranking.likeliest(self._state, self._value, self._array, lookalikes, self._roots)

    def _has_its_type(self, index: int) -> bool:
        """Say whether a tensor's type could be the result's; the integers from before a cast are not."""
        return not (self._holds_floats and self._catalog.is_exact(index))

    def _is_early(self, index: int) -> bool:
        """Say whether an operand may have taken a later look-alike of a tensor, which the search repairs."""
        return self._state.has_wide_gate and self._catalog.leads_to(index, self._roots)

    def _transposed_if_needed(self, lookalikes: list[Lookalike]) -> list[Lookalike]:
        """Return the next few tensors that look alike in another axis order, if all of these are claimed."""
        catalog = self._catalog
        if self._value.dynamic and all(catalog.claimed(lookalike.partner.index) for lookalike in lookalikes):
            next_tensors = catalog.frontier(self._roots)[:NEXT_NODES]
            return catalog.transposed(self._array, next_tensors, self._state.gate)
        return []

    def leaders(self) -> list[Lookalike]:
        """Return as much of the list as the tensors that are about as near as the nearest show, if any."""
        least_gap = self._least_gap()
        if least_gap is None:
            return []
        reach = min(ranking.reach_of_first_place(self._state, least_gap), self._state.gate)

        rivals = []
        needs_wiring = False  # some equals were left out only because they have other operands
        for group in self._maybe_due.groups(reach):
            if self._is_thinned_by_wiring(group):
                rivals += self._contenders(group.gap, self._successors_among(group))
                needs_wiring = True
            else:
                rivals += self._contenders(group.gap, self._worth_ranking(group))

        has_the_nearest = bool(rivals) and rivals[0].gap == least_gap
        if not has_the_nearest or self._transposed_if_needed(rivals):
            return []
        if not needs_wiring:
            return self._ranked(rivals)
        if self._state.has_wide_gate and reach > ranking.ONE_ROUNDING:
            return []  # whole errors decide among the first few, wherever those lie
        return list(itertools.takewhile(self._has_the_same_operands, self._ranked(rivals)))

    def nearest(self) -> list[Lookalike] | None:
        """Return the list, from as many tensors as it takes to fill it; None if they do not settle it."""
        contenders: list[Lookalike] = []
        families: set[int] = set()
        for group in self._maybe_due.outwards(self._state.gate):
            if len(families) >= ranking.WHOLE_READS:
                reach = ranking.reach_of_first_place(self._state, contenders[0].gap)
                if group.gap > max(reach, contenders[-1].gap):
                    break
            for contender in self._contenders(group.gap, self._worth_ranking(group)):
                contenders.append(contender)
                families.add(self._catalog.family[contender.partner.index])

        if self._transposed_if_needed(contenders):
            return None
        if contenders or not self._turns.are_telling:
            return self._ranked(contenders)
        groups = self._around.outwards(self._state.gate)
        others = (index for group in groups for index in map(int, group.indices))
        eligible = (index for index in others if self._has_its_type(index) and not self._is_early(index))
        return [] if self._turns.tell_apart(eligible) else None

    def _least_gap(self) -> float | None:
        """Return the gap of the nearest tensor that contends; None if none does."""
        for group in self._maybe_due.outwards(self._state.gate):
            likely = self._successors_among(group) if self._is_thinned_by_wiring(group) else []
            if any(map(self._contends, itertools.chain(likely, map(int, group.indices)))):
                return group.gap
        return None

    def _ranked(self, contenders: list[Lookalike]) -> list[Lookalike]:
        return ranking.ranked(self._state, self._value, self._array, sorted(contenders), self._roots)

    def _contenders(self, gap: float, indices: Iterable[int]) -> list[Lookalike]:
        return [
            Lookalike(gap, Partner(index, self._array.shape)) for index in filter(self._contends, indices)
        ]

    def _contends(self, index: int) -> bool:
        """Say whether a look-alike is ranked, given that some look-alike is due now."""
        if not self._has_its_type(index):
            return False
        is_due = not self._turns.are_telling or self._turns.of(index) == self._turns.own
        return is_due and not self._is_early(index)

    @functools.cached_property
    def _turns(self) -> ranking.Turns:
        return ranking.Turns(self._state, self._value, self._array.shape, self._roots)

    @functools.cached_property
    def _maybe_due(self) -> Surroundings:
        return self._around.among(self._turns.may_be_due()) if self._turns.are_telling else self._around

    def _is_thinned_by_wiring(self, group: Equals) -> bool:
        """Say whether there are many equals, of which those that are made from the roots are ranked first."""
        return len(group.indices) > _MANY_EQUALS and self._catalog.has_graph and bool(self._roots)

    @functools.cached_property
    def _successors(self) -> np.ndarray:
        return np.array(sorted(wiring.successors(self._catalog, self._roots)))

    def _successors_among(self, group: Equals) -> list[int]:
        """Return the equals that may be made from the roots alone. They are looked up, as equals are many."""
        positions = np.searchsorted(group.indices, self._successors).clip(max=len(group.indices) - 1)
        return self._successors[group.indices[positions] == self._successors].tolist()

    def _has_the_same_operands(self, lookalike: Lookalike) -> bool:
        place = wiring.misplacement(self._catalog, lookalike.partner.index, self._value.step, self._roots)
        return not place.has_other_operands

    def _worth_ranking(self, group: Equals) -> list[int]:
        """Return some equals; without roots, only the first unclaimed ones, if those fill the list."""
        if len(group.indices) > _MANY_EQUALS and not self._roots:
            unclaimed = group.indices[self._catalog.last_holders[group.indices] == UNCLAIMED]
            earliest: dict[int, int] = {}  # by family
            for index in filter(self._has_its_type, map(int, unclaimed)):
                earliest.setdefault(self._catalog.family[index], index)
                if len(earliest) == ranking.WHOLE_READS:
                    return list(earliest.values())
        return group.indices.tolist()
