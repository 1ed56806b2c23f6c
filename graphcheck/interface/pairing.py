"""Decides which of a candidate's outputs is which of the model's.

A conversion that was made here keeps the model's order. For any other candidate, values decide, and names and
places settle what values leave open. So a swapped pair is found as a swap, and not as two wrong outputs.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphcheck.align.match.lookalikes import ABOUT_EQUAL
from graphcheck.interface import names as naming
from graphcheck.reference import sampling
from graphcheck.reference.tape import Tape
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import is_exact

UNRELATED = 0.5  # further apart than this, one stranger is no likelier than another
CLEARLY = 4  # times nearer: noise does not make the wrong one of two so much the better
_ROUNDING = 1e-6  # float32 runs differ by about this, so a smaller distance is no better


@dataclass(frozen=True)
class Pairing:
    """The candidate's output for each position among the model's that has one."""

    names: dict[int, str] = field(default_factory=dict)
    misnamed: dict[int, str] = field(default_factory=dict)  # the output that bears its name, and other values
    reordered: bool = False  # whoever reads the nameless outputs in turn gets others


def pair(
    tape: Tape,
    actual: Outputs,
    chosen: Collection[str] = (),
    *,
    ordered: bool,
    skip: Collection[int] = (),
    results: list[np.ndarray] | None = None,
    known: Mapping[str, str] | None = None,
    listed: Sequence[str] = (),
) -> Pairing:
    """Return the pairing of one run.

    Args:
        tape: The model's run.
        actual: The candidate's outputs.
        chosen: Those of their names that somebody chose.
        ordered: The candidate was made from this model, so its order can be trusted.
        skip: Positions of the model's outputs that the candidate may leave out.
        results: Stand in for the tape's own.
        known: The model's name for outputs that a convention explains, as that of a cache does.
        listed: The candidate's outputs as declared. One is there twice if the model returns a tensor twice.
    """
    if set(actual) <= set(listed):
        names = [name for name in listed if name in actual]
    else:
        names = list(actual)
    position_of = {value.name: position for position, value in enumerate(tape.outputs)}
    same_names = naming.matching(position_of, [name for name in chosen if name in actual]) | dict(known or {})
    named = {position_of[own]: name for name, own in same_names.items()}
    tensors = [position for position, value in enumerate(tape.outputs) if value not in tape.numbers]

    if ordered:
        for positions in (list(position_of.values()), tensors):  # a converter may drop Python numbers
            in_order = dict(zip(positions, names, strict=False))
            if len(positions) == len(names) and named.items() <= in_order.items():
                return Pairing(in_order)

    pairs, spare = _Likeness(results or tape.results, actual, names, named).cheapest_pairs(skip)
    # An output that nothing explains may be the missing one in a wrong shape.
    missing = [position for position in tensors if position not in pairs and position not in skip]
    pairs.update(zip(missing, spare, strict=False))

    misnamed = {position: name for position, name in named.items() if pairs.get(position) != name}
    return Pairing(dict(sorted(pairs.items())), misnamed, _is_reordered(pairs, names, named))


class _Likeness:
    """How well each of the candidate's outputs would do for each of the model's."""

    def __init__(
        self, expected: list[np.ndarray], actual: Outputs, names: list[str], named: dict[int, str]
    ) -> None:
        self._expected = [sampling.plain_array(array) for array in expected]
        self._actual = actual
        self._names = names
        self._named = named
        self._expected_glimpses = [sampling.glimpse(array) for array in self._expected]
        numeric = [name for name in names if actual[name].dtype.kind != "O"]
        self._actual_glimpses = {name: sampling.glimpse(actual[name].read())[None] for name in numeric}

    def cheapest_pairs(self, skip: Collection[int]) -> tuple[dict[int, str], list[str]]:
        """Return the pairs that result from taking the best ones first, and the names that are left."""
        possible = []
        for position in range(len(self._expected)):
            farthest = UNRELATED if position in skip else math.inf
            for name in self._names:
                if self._distance(position, name) < farthest or self._named.get(position) == name:
                    possible.append((position, name))

        pairs: dict[int, str] = {}
        spare = list(self._names)
        for position, name in sorted(possible, key=lambda option: self._cost(*option)):
            if position not in pairs and name in spare:
                pairs[position] = name
                spare.remove(name)
        return pairs, spare

    def _distance(self, position: int, name: str) -> float:
        same_size = math.prod(self._actual[name].shape) == self._expected[position].size
        if name not in self._actual_glimpses or not same_size:
            return math.inf
        distances = sampling.distances(self._actual_glimpses[name], self._expected_glimpses[position])
        return min(float(distances[0]), UNRELATED)

    def _cost(self, position: int, name: str) -> tuple[float, ...]:
        """The name counts for much, and the place for a little. Among equals, the form decides."""
        expected, actual = self._expected[position], self._actual[name]
        is_reshaped = actual.shape != expected.shape
        is_of_another_kind = is_exact(expected.dtype) != is_exact(actual.dtype)
        places_moved = abs(self._names.index(name) - position)

        credit: float = 1
        if self._named.get(position) == name:
            credit = CLEARLY
        elif not places_moved and not is_reshaped:
            credit = ABOUT_EQUAL
        distance = min(max(self._distance(position, name), _ROUNDING), 1.0)
        return distance / credit, is_reshaped, is_of_another_kind, places_moved


def _is_reordered(pairs: dict[int, str], names: list[str], named: dict[int, str]) -> bool:
    """Say whether the outputs that no name pairs come in another order than the model's."""
    in_turn = list(names)
    for name in set(named.values()).intersection(names):
        in_turn.remove(name)
    nameless = sorted(position for position in pairs if position not in named)
    return any(pairs[position] != name for position, name in zip(nameless, in_turn, strict=False))
