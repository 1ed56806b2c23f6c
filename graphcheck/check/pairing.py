"""Which of a graph's outputs is which of the model's: by name, else by position, else by value."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphcheck.align.shadow import ABOUT_EQUAL
from graphcheck.candidates import Outputs
from graphcheck.graph import names as naming
from graphcheck.reference import sampling
from graphcheck.reference.tape import Tape, span
from graphcheck.tensors.metrics import is_exact

UNRELATED = 0.5  # further apart than this, one stranger is no likelier than another
CLEARLY = 4  # times nearer: noise does not make the wrong one of two so much the better
_ROUNDING = 1e-6  # float32 runs differ by about this, so a smaller distance is no better


@dataclass(frozen=True)
class Pairing:
    """The graph's output for each position among the reference's that has one."""

    names: dict[int, str] = field(default_factory=dict)
    misnamed: dict[int, str] = field(default_factory=dict)  # the output that bears its name, and other values
    reordered: bool = False  # nameless outputs met in another order, where their own would have fitted too


def is_skipped(name: str, patterns: Sequence[str]) -> bool:
    """`--skip-output` names an output by a glob, by its number, or by what holds it."""
    globs = (glob for pattern in patterns for glob in (pattern, f"{pattern}.*", f"output {pattern}"))
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def pair(
    tape: Tape,
    actual: Outputs,
    chosen: Collection[str] = (),
    *,
    ordered: bool,
    skip: Collection[int] = (),
    gate: float = 0.0,
    results: list[np.ndarray] | None = None,
) -> Pairing:
    """Pair them; `chosen` are the names that somebody gave, and `results` stand in for the tape's own."""
    names, expected = list(actual), [*map(sampling.plain_array, results or tape.results)]
    ours = {value.name: position for position, value in enumerate(tape.outputs)}
    named = {
        ours[own]: name for name, own in naming.matching(ours, (n for n in chosen if n in actual)).items()
    }
    tensors = [i for i, value in enumerate(tape.outputs) if value not in tape.numbers]
    in_order = next((p for p in (list(ours.values()), tensors) if ordered and len(p) == len(names)), None)
    if in_order is not None and all(
        dict(zip(in_order, names, strict=True)).get(p) == n for p, n in named.items()
    ):
        return Pairing(dict(zip(in_order, names, strict=True)))
    glimpses = {
        name: sampling.glimpse(actual[name].read()) for name in names if actual[name].dtype.kind != "O"
    }

    def gap(position: int, name: str) -> float:
        if name not in glimpses or math.prod(actual[name].shape) != expected[position].size:
            return math.inf
        return min(
            float(sampling.distances(glimpses[name][None], sampling.glimpse(expected[position]))[0]),
            UNRELATED,
        )

    def cost(position: int, name: str) -> tuple[float, ...]:
        alike = is_exact(expected[position].dtype) == is_exact(actual[name].dtype)
        reshaped, moved = actual[name].shape != expected[position].shape, abs(names.index(name) - position)
        # The name counts for much, and the order for a little; among equals, the form decides.
        credit = CLEARLY if named.get(position) == name else 1 if moved or reshaped else ABOUT_EQUAL
        return min(max(gap(position, name), _ROUNDING), 1.0) / credit, reshaped, not alike, moved

    def possible(position: int, name: str) -> bool:
        fits = gap(position, name) < (UNRELATED if position in skip else math.inf)
        return fits or named.get(position) == name

    pairs: dict[int, str] = {}
    for position, name in sorted(
        ((p, n) for p in range(len(expected)) for n in names if possible(p, n)), key=lambda both: cost(*both)
    ):
        if position not in pairs and name not in pairs.values():
            pairs[position] = name
    # A file's own output that nothing explains may be the missing one in a wrong shape.
    spare = [
        n for n in names if n not in pairs.values() and not _is_intermediate(tape, pairs, actual, n, gate)
    ]
    pairs |= dict(zip((i for i in tensors if i not in pairs and i not in skip), spare, strict=False))
    nameless = sorted(position for position in pairs if position not in named)
    own_order = list(zip(nameless, sorted((pairs[p] for p in nameless), key=names.index), strict=True))
    fitting = all(actual[name].shape == expected[position].shape for position, name in own_order)
    reordered = fitting and any(pairs[position] != name for position, name in own_order)
    misnamed = {position: name for position, name in named.items() if pairs.get(position) != name}
    return Pairing(dict(sorted(pairs.items())), misnamed, reordered)


def _is_intermediate(tape: Tape, pairs: dict[int, str], actual: Outputs, name: str, gate: float) -> bool:
    """A result on the way to a paired output is there for debugging, and stands for no other output."""
    if actual[name].dtype.kind == "O":
        return False
    steps, array = span([tape.outputs[position] for position in pairs], ())[0], actual[name].read()
    results = (value for step in steps for value in step.outputs if value.size == array.size)
    table = [value.glimpse for value in results if value.glimpse is not None and not value.dtype.is_complex]
    return bool(table) and sampling.distances(np.array(table), sampling.glimpse(array)).min() <= gate
