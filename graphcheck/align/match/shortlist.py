"""Lists the few tensors that one result may be, likeliest first.

The list is defined by `Shortlist.whole`, which ranks every look-alike. In a *crowd*, such as a deep residual
stream or the zeros of an untrained model, those are a share of the whole graph, for each of its results.
But nearly always the first of the list is taken, and only the nearest few bear on which one that is.

The invariant: the shortcut gives the first of the whole list, or nothing. So a crowd changes only the time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from graphcheck.align.match import ranking, wiring
from graphcheck.align.match.catalog import NEXT_NODES
from graphcheck.align.match.lookalikes import Lookalike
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
        first = self.first_by_shortcut() if self._around.is_crowded(self._state.gate) else None
        if first is None:
            yield from self.whole()
        else:
            yield first
            yield from self.whole()[1:]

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

    def first_by_shortcut(self) -> Lookalike | None:
        """Return the first of the list; None if the nearest tensors do not show which that is."""
        least_gap = self._least_gap()
        if least_gap is None:
            return None
        reach = min(ranking.reach_of_first_place(self._state, least_gap), self._state.gate)

        rivals = []
        needs_wiring = False  # some equals were left out only because they have other operands
        for group in self._around.groups(reach):
            indices: Iterable[int] = group.indices
            if len(group.indices) > _MANY_EQUALS and self._is_wired:
                indices = self._successors_among(group)
                needs_wiring = True
            elif len(group.indices) > _MANY_EQUALS and not self._roots:
                indices = self._earliest_among(group)
            for index in filter(self._contends, indices):
                rivals.append(Lookalike(group.gap, Partner(index, self._array.shape)))

        has_the_nearest = bool(rivals) and rivals[0].gap == least_gap
        if not has_the_nearest or self._transposed_if_needed(rivals):
            return None
        first, *_ = ranking.ranked(self._state, self._value, self._array, sorted(rivals), self._roots)
        if needs_wiring and not self._wins_by_wiring(first, reach):
            return None
        return first

    def _least_gap(self) -> float | None:
        """Return the gap of the nearest tensor that contends; None if none does."""
        for group in self._around.outwards(self._state.gate):
            is_large = len(group.indices) > _MANY_EQUALS
            likely = self._successors_among(group) if is_large and self._is_wired else []
            if any(map(self._contends, itertools.chain(likely, group.indices))):
                return group.gap
        return None

    def _contends(self, index: int) -> bool:
        """Say whether a look-alike is ranked, given that some look-alike is due now."""
        if not self._has_its_type(index):
            return False
        is_due = not self._turns.are_telling or self._turns.of(index) == self._turns.own
        return is_due and not self._is_early(index)

    @functools.cached_property
    def _turns(self) -> ranking.Turns:
        return ranking.Turns(self._state, self._value, self._array.shape, self._roots)

    @property
    def _is_wired(self) -> bool:
        """Whether equals are ranked by how they are made from the roots."""
        return self._catalog.has_graph and bool(self._roots)

    @functools.cached_property
    def _successors(self) -> set[int]:
        return wiring.successors(self._catalog, self._roots)

    def _successors_among(self, group: Equals) -> list[int]:
        return sorted(index for index in self._successors if index in group.indices)

    def _earliest_among(self, group: Equals) -> list[int]:
        """Return the equals that can be ranked where there are no roots: the first few that are unclaimed.

        Where all but fewer are claimed, those are ranked too.
        """
        families, claims = self._catalog.family, self._catalog.claims
        earliest: dict[int, int] = {}  # by family
        for index in group.indices:
            if families[index] not in claims and self._has_its_type(index):
                earliest.setdefault(families[index], index)
                if len(earliest) == ranking.WHOLE_READS:
                    return list(earliest.values())
        return list(group.indices)

    def _wins_by_wiring(self, first: Lookalike, reach: float) -> bool:
        """Say whether a tensor is ranked before all that are about as near and have other operands."""
        if self._state.has_wide_gate and reach > ranking.ONE_ROUNDING:
            return False  # whole errors decide among the first few, wherever those lie
        place = wiring.misplacement(self._catalog, first.partner.index, self._value.step, self._roots)
        return not place.has_other_operands
