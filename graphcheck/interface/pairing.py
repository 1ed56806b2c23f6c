"""Which of a graph's outputs is which of the model's: by name, else by position, else by value."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphcheck.align.match.shadow import ABOUT_EQUAL
from graphcheck.candidates import Outputs
from graphcheck.graph import names as naming
from graphcheck.reference import sampling
from graphcheck.reference.tape import Tape
from graphcheck.tensors.metrics import is_exact

UNRELATED = 0.5  # further apart than this, one stranger is no likelier than another
CLEARLY = 4  # times nearer: noise does not make the wrong one of two so much the better
_ROUNDING = 1e-6  # float32 runs differ by about this, so a smaller distance is no better


@dataclass(frozen=True)
class Pairing:
    """The graph's output for each position among the reference's that has one."""

    names: dict[int, str] = field(default_factory=dict)
    misnamed: dict[int, str] = field(default_factory=dict)  # the output that bears its name, and other values
    reordered: bool = False  # whoever reads the nameless outputs in turn gets others


def is_nameless(name: str) -> bool:
    """Say whether an output of the model has only its place in a tuple or a list."""
    return all(word.isdigit() for word in name.removeprefix("output ").split("."))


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
    """Pair them; `chosen` are the names that somebody gave, and `results` stand in for the tape's own.

    Names that a convention makes `known` count as the model's. The outputs as the graph has `listed` them may
    hold one twice, where the model returns one tensor twice.
    """
    names = [name for name in listed if name in actual] if set(actual) <= set(listed) else list(actual)
    expected = [*map(sampling.plain_array, results or tape.results)]
    ours = {value.name: position for position, value in enumerate(tape.outputs)}
    alike = naming.matching(ours, (name for name in chosen if name in actual)) | dict(known or {})
    named = {ours[own]: name for name, own in alike.items()}
    tensors = [i for i, value in enumerate(tape.outputs) if value not in tape.numbers]
    for positions in (list(ours.values()), tensors) if ordered else ():
        if len(positions) == len(names) and named.items() <= set(zip(positions, names, strict=True)):
            return Pairing(dict(zip(positions, names, strict=True)))
    numeric = [name for name in names if actual[name].dtype.kind != "O"]
    glimpses = {name: sampling.glimpse(actual[name].read())[None] for name in numeric}
    own_glimpses = [*map(sampling.glimpse, expected)]

    def gap(position: int, name: str) -> float:
        if name not in glimpses or math.prod(actual[name].shape) != expected[position].size:
            return math.inf
        return min(float(sampling.distances(glimpses[name], own_glimpses[position])[0]), UNRELATED)

    def cost(position: int, name: str) -> tuple[float, ...]:
        same_kind = is_exact(expected[position].dtype) == is_exact(actual[name].dtype)
        reshaped, moved = actual[name].shape != expected[position].shape, abs(names.index(name) - position)
        # The name counts for much, and the order for a little; among equals, the form decides.
        credit = CLEARLY if named.get(position) == name else 1 if moved or reshaped else ABOUT_EQUAL
        return min(max(gap(position, name), _ROUNDING), 1.0) / credit, reshaped, not same_kind, moved

    def possible(position: int, name: str) -> bool:
        fits = gap(position, name) < (UNRELATED if position in skip else math.inf)
        return fits or named.get(position) == name

    pairs: dict[int, str] = {}
    options = [(p, name) for p in range(len(expected)) for name in names if possible(p, name)]
    spare = list(names)
    for position, name in sorted(options, key=lambda option: cost(*option)):
        if position not in pairs and name in spare:
            pairs[position] = name
            spare.remove(name)
    # A file's own output that nothing explains may be the missing one in a wrong shape.
    pairs |= dict(zip((i for i in tensors if i not in pairs and i not in skip), spare, strict=False))
    nameless = sorted(position for position in pairs if position not in named)
    in_turn = list(names)
    for name in set(named.values()).intersection(names):
        in_turn.remove(name)
    reordered = any(pairs[position] != name for position, name in zip(nameless, in_turn, strict=False))
    misnamed = {position: name for position, name in named.items() if pairs.get(position) != name}
    return Pairing(dict(sorted(pairs.items())), misnamed, reordered)
