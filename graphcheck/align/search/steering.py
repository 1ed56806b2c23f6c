"""Follows a model whose values decide a size, as a speech model's durations decide its length.

A size is a plain number on the tape. After a fault or a random draw the candidate arrives at another one,
and every later layer differs, right or not. Adopting cannot mend that, so here the roles turn round: the
value at which the two sides first part is *pinned*, that is, the candidate runs on from the reference's.
Both then have the recorded sizes, and later layers are compared as ever. The pinned row keeps its verdict.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.align.search import resync
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value, descendants, span
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference, is_exact

_MOST_ROUNDS = 8  # each runs the rest of the graph again; a draw, a fault and a flip in a row take three


@dataclass(frozen=True)
class Followed:
    """An alignment in which a size no longer spoils what follows it."""

    shadow: Shadow
    deciding: frozenset[Value]  # all that the sizes were computed from
    spoiled: tuple[Value, ...]  # the results that those sizes had made to differ
    gaps: tuple[Gap, ...] = ()


def follow(first: Shadow, meant: resync.Meant | None = None) -> Followed | None:
    """Align again past each size that came out otherwise. Returns None if no size explains any trouble."""
    troubled = _troubled(first)
    if not troubled:
        return None
    shadow = _with_read_numbers(first, meant)
    deciding: set[Value] = set()
    for _ in range(_MOST_ROUNDS):
        turn = _first_other_size(shadow)
        if turn is None:
            break
        before = {value for step in span(turn.inputs, ())[0] for value in step.outputs}
        faulty = any(row.value in before for row in shadow.faults)
        if not (faulty or any(value.random for value in turn.inputs)):
            break  # a near tie, which is judged with the outputs
        deciding |= before
        pinned = _pinned(shadow, turn, before, meant)
        if pinned is None:
            # A dump cannot run again. Its fault is found, and what follows the size proves nothing.
            if not faulty:
                return None
            gap = Gap("the later layers", "a fault changed a size that they depend on")
            return Followed(_up_to(shadow, turn), frozenset(deciding), tuple(troubled), (gap,))
        shadow = pinned
    if not deciding:
        return None
    finished = shadow.searched or resync.align(shadow, meant=meant)
    gaps = () if finished else (resync.STOPPED,)
    remaining = _troubled(shadow)
    spoiled = tuple(value for value, error in troubled.items() if remaining.get(value) != error)
    return Followed(shadow, frozenset(deciding), spoiled, gaps) if spoiled else None


def _troubled(shadow: Shadow) -> dict[Value, float]:
    """Return the error of each result that disagrees, or cannot be computed from the candidate's values.

    A random one counts too: at another size it passes for its distribution alone, whatever is wrong near it.
    """
    errors = {value: math.inf for step in shadow.unreplayed for value in step.outputs}
    for value, row in shadow.rows.items():
        if not row.verdict.passed or row.kind == "distribution":
            errors[value] = row.verdict.error
    return errors


def _read_numbers(tape: Tape) -> list[Value]:
    """Return the numbers that Python took out of tensors."""
    return [step.inputs[0] for step in tape.steps if kinds.reads_number(step) and step.inputs[0].dynamic]


def _with_read_numbers(shadow: Shadow, meant: resync.Meant | None) -> Shadow:
    """Return an alignment that also has the layers which lead only to a number that Python reads."""
    numbers = _read_numbers(shadow.tape)
    if shadow.live.issuperset(numbers):
        return shadow
    wider = shadow.anew(shadow.catalog.trace, numbers)
    resync.align(wider, patient=False, meant=meant)
    return wider


def _first_other_size(shadow: Shadow) -> Step | None:
    """Return the first step that reads another number, or gives another shape, with trouble after it."""
    last = max((value.step.index for value in _troubled(shadow) if value.step), default=-1)
    adopted = Replay(shadow.given)
    live = set(shadow.steps)
    for step in shadow.tape.steps[: last + 1]:
        if kinds.reads_number(step) and step.inputs[0].dynamic:
            if _differs(shadow, step.inputs[0], adopted):
                return step
        elif step in live and kinds.sized_by_values(step):
            operands = adopted.get_all(step.inputs)
            if _as_recorded(step.inputs, operands) and not _as_recorded(step.outputs, adopted.compute(step)):
                return step
        if step in live:
            adopted.advance(step)
    return None


def _as_recorded(values: list[Value], tensors: list[object]) -> bool:
    """Say whether each tensor that could be computed has its recorded shape."""
    pairs = zip(values, tensors, strict=True)
    return all(getattr(tensor, "shape", value.shape) == value.shape for value, tensor in pairs)


def _differs(shadow: Shadow, value: Value, adopted: Replay) -> bool:
    ours, theirs = Replay().get(value), adopted.get(value)
    if ours is None or theirs is None:
        return False
    return _are_apart(shadow, value, sampling.plain(ours), sampling.plain(theirs))


def _are_apart(shadow: Shadow, value: Value, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Say whether two runs differ on a value by more than rounding, or at all where it holds choices."""
    if ours.shape != theirs.shape:
        return True
    chosen = is_exact(ours.dtype) or any(map(kinds.is_discrete, shadow.span(value)))
    return difference(ours, theirs).error > (0.0 if chosen else shadow.gate)


def _pinned(shadow: Shadow, turn: Step, before: set[Value], meant: resync.Meant | None) -> Shadow | None:
    """Return a new alignment, with the candidate run on from the reference's values where the two part."""
    catalog = shadow.catalog
    pins: dict[Value, object] = {}
    arrays: dict[str, np.ndarray] = {}
    after: set[Value] = set()
    plain = Replay()
    for step in span(turn.inputs, ())[0]:
        for value, tensor in zip(step.outputs, plain.advance(step), strict=True):
            row = shadow.rows.get(value)
            if row is None or tensor is None or value in after or value in shadow.pinned:
                continue
            ours = sampling.plain(tensor)
            if _can_be_pinned(shadow, row, ours) and _are_apart(
                shadow, value, ours, catalog.read(row.partner)
            ):
                pins[value] = tensor
                arrays |= _as_the_candidate_has_it(shadow, row, ours)
                after |= descendants(value)
    trace = catalog.trace.run_on(arrays) if arrays else None
    if trace is None:
        return None
    again = shadow.anew(trace)
    for value, row in shadow.rows.items():
        index = row.partner.index
        if value in pins or value in shadow.pinned:
            again.pin(row, pins[value] if value in pins else shadow.given[value]())
        elif value in before and value not in after and trace.tensors[index] is catalog.items[index]:
            again.adopt(row)
    resync.align(again, patient=False, meant=meant)
    return again


def _can_be_pinned(shadow: Shadow, row: Row, ours: np.ndarray) -> bool:
    """The partner must have the same size, and stand for no earlier value too, as for a dropped step's."""
    catalog = shadow.catalog
    holders = catalog.claims[catalog.family[row.partner.index]]
    item = catalog.items[row.partner.index]
    own = all(holder.index >= row.value.index for holder in holders)
    return own and ours.shape == row.partner.shape and math.prod(item.shape) == ours.size and item.replaceable


def _as_the_candidate_has_it(shadow: Shadow, row: Row, ours: np.ndarray) -> dict[str, np.ndarray]:
    """Return the reference's value for the partner, and for those of its family that reshape it."""
    catalog, partner = shadow.catalog, row.partner
    ordered = ours if partner.order is None else ours.transpose(partner.order)
    elements = catalog.items[partner.index].read().tobytes()
    family = (catalog.items[member] for member in catalog.members[catalog.family[partner.index]])
    return {
        item.name: ordered.reshape(item.shape).astype(item.dtype)
        for item in family
        if item.replaceable and item.read().tobytes() == elements
    }


def _up_to(shadow: Shadow, turn: Step) -> Shadow:
    """Return an alignment without the faults that come after a step."""
    for row in shadow.faults:
        if row.value.step and row.value.step.index >= turn.index:
            shadow.drop(row)
    return shadow
