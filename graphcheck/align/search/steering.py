"""Follows a model whose values decide a size, as a speech model's durations decide its length.

A size is a plain number on the tape. After a fault, a random draw or a flipped choice, the candidate arrives
at another one, and every later layer differs, right or not. Adopting cannot mend that, so here the roles turn
round: the value at which the two sides first part is *pinned*, that is, the candidate runs on from the
reference's. Both then have the recorded sizes, and later layers are compared as ever. The pinned row keeps
its verdict.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search import resync
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value, descendants, span
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference, is_exact

_MOST_ROUNDS = 8  # each runs the rest of the graph again; a draw, a fault and a flip in a row take three
_SIZE_CHANGED = Gap("the later layers", "a fault changed a size that they depend on")


@dataclass(frozen=True)
class Followed:
    """An alignment in which a size no longer spoils what follows it."""

    shadow: Shadow
    deciding: frozenset[Value]  # all that the sizes were computed from
    spoiled: tuple[Value, ...]  # the results that those sizes had made to differ
    gaps: tuple[Gap, ...] = ()


@dataclass
class _Pins:
    """The values at which the two sides first part, on the way to a size."""

    tensors: dict[Value, Any] = field(default_factory=dict)  # the reference's own, for each of them
    feeds: dict[str, np.ndarray] = field(default_factory=dict)  # the same, as the candidate takes them
    downstream: set[Value] = field(default_factory=set)  # all that is computed from them


def follow(first: Shadow, meant: resync.Meant | None = None) -> Followed | None:
    """Align again past each size that came out otherwise. Returns None if no size explains any trouble."""
    first_errors = _troubled_values(first)
    if not first_errors:
        return None
    shadow = _with_read_numbers(first, meant)
    deciding: set[Value] = set()
    for _ in range(_MOST_ROUNDS):
        sizing = _first_step_with_other_size(shadow)
        if sizing is None:
            break
        upstream = _values_leading_to(sizing)
        follows_fault = any(fault.value in upstream for fault in shadow.faults)
        follows_draw = any(operand.random for operand in sizing.inputs)
        # A low precision flips some choices, and the layers after their sizes must not be blamed for that.
        spoils_layers = shadow.tolerance.policy.lossy and bool(shadow.faults)
        if not (follows_fault or follows_draw or spoils_layers):
            break  # a near tie, which is judged with the outputs
        deciding |= upstream
        pinned = _realigned_with_pins(shadow, sizing, upstream, meant)
        if pinned is None:
            if not follows_fault:
                return None
            # A dump cannot run again. Its fault is found, and what follows the size proves nothing.
            _drop_faults_from(shadow, sizing)
            return Followed(shadow, frozenset(deciding), tuple(first_errors), (_SIZE_CHANGED,))
        shadow = pinned
    if not deciding:
        return None
    return _finished(shadow, deciding, first_errors, meant)


def _finished(
    shadow: Shadow, deciding: set[Value], first_errors: dict[Value, float], meant: resync.Meant | None
) -> Followed | None:
    """Search a pinned alignment to its end, and return it if the pins changed any of the first errors."""
    reached_the_end = shadow.searched or resync.align(shadow, meant=meant)
    errors = _troubled_values(shadow)
    spoiled = tuple(value for value, error in first_errors.items() if errors.get(value) != error)
    if not spoiled:
        return None
    gaps = () if reached_the_end else (resync.STOPPED,)
    return Followed(shadow, frozenset(deciding), spoiled, gaps)


def _troubled_values(shadow: Shadow) -> dict[Value, float]:
    """Return the error of each result that disagrees, or cannot be computed from the candidate's values.

    A random one counts too: at another size it passes for its distribution alone, whatever is wrong near it.
    """
    errors = {}
    for step in shadow.unreplayed:
        for value in step.outputs:
            errors[value] = math.inf
    for value, row in shadow.rows.items():
        if not row.verdict.passed or row.kind == "distribution":
            errors[value] = row.verdict.error
    return errors


def _number_read_at(step: Step) -> Value | None:
    """Return the tensor that Python takes numbers out of at a step, if it depends on the input.

    `.tolist()` is no op, and shows only as integers that no op reads, such as each expert's count of tokens.
    """
    if kinds.reads_number(step):
        return step.inputs[0] if step.inputs[0].dynamic else None
    if len(step.outputs) != 1 or step.op == "output":
        return None
    (result,) = step.outputs
    is_unread = result.dynamic and not result.users and not result.opaque
    return result if is_unread and result.dtype in (torch.int32, torch.int64) else None


def _with_read_numbers(shadow: Shadow, meant: resync.Meant | None) -> Shadow:
    """Return an alignment that also has the layers which lead only to a number that Python reads."""
    numbers = list(filter(None, map(_number_read_at, shadow.tape.steps)))
    if shadow.live.issuperset(numbers):
        return shadow
    wider = shadow.anew(shadow.catalog.trace, numbers)
    resync.align(wider, patient=False, meant=meant)
    return wider


def _values_leading_to(step: Step) -> set[Value]:
    """Return the results of all steps that a step's operands depend on."""
    earlier_steps, _ = span(step.inputs, ())
    values: set[Value] = set()
    for earlier in earlier_steps:
        values.update(earlier.outputs)
    return values


def _first_step_with_other_size(shadow: Shadow) -> Step | None:
    """Return the first step that reads another number, or gives another shape, with trouble after it."""
    troubled_steps = [value.step.index for value in _troubled_values(shadow) if value.step]
    last_troubled = max(troubled_steps, default=-1)
    adopted = Replay(shadow.given)
    live_steps = set(shadow.steps)
    for step in shadow.tape.steps[: last_troubled + 1]:
        number = _number_read_at(step)
        if number is not None:
            if _is_other_number(shadow, number, adopted):
                return step
        elif step in live_steps and kinds.sized_by_values(step) and _gives_other_shape(step, adopted):
            return step
        if step in live_steps:
            adopted.advance(step)
    return None


def _is_other_number(shadow: Shadow, number: Value, adopted: Replay) -> bool:
    """Say whether a number that Python reads is another when computed from the candidate's values."""
    recorded = Replay().get(number)
    replayed = adopted.get(number)
    if recorded is None or replayed is None:
        return False
    return _are_apart(shadow, number, sampling.plain(recorded), sampling.plain(replayed))


def _gives_other_shape(step: Step, adopted: Replay) -> bool:
    """Say whether, on the candidate's values, a step's operands keep their shapes and its results do not."""
    if not _have_recorded_shapes(step.inputs, adopted.get_all(step.inputs)):
        return False
    return not _have_recorded_shapes(step.outputs, adopted.compute(step))


def _have_recorded_shapes(values: list[Value], tensors: list[Any]) -> bool:
    """Say whether each tensor that could be computed has its recorded shape."""
    for value, tensor in zip(values, tensors, strict=True):
        if hasattr(tensor, "shape") and tensor.shape != value.shape:
            return False
    return True


def _are_apart(shadow: Shadow, value: Value, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Say whether two runs differ on a value by more than rounding, or at all where it holds choices."""
    if expected.shape != actual.shape:
        return True
    holds_choices = is_exact(expected.dtype) or any(map(kinds.is_discrete, shadow.span(value)))
    limit = 0.0 if holds_choices else shadow.gate
    return difference(expected, actual).error > limit


def _realigned_with_pins(
    shadow: Shadow, sizing: Step, upstream: set[Value], meant: resync.Meant | None
) -> Shadow | None:
    """Return a new alignment, with the candidate run on from the reference's values where the two part.

    Returns None if nothing can be pinned, or if the candidate cannot run again.
    """
    catalog = shadow.catalog
    pins = _choose_pins(shadow, sizing)
    if not pins.feeds:
        return None
    trace = catalog.trace.run_on(pins.feeds)
    if trace is None:
        return None

    realigned = shadow.anew(trace)
    for value, row in shadow.rows.items():
        if value in pins.tensors:
            realigned.pin(row, pins.tensors[value])
        elif value in shadow.pinned:
            realigned.pin(row, shadow.given[value]())
        elif value in upstream and value not in pins.downstream:
            was_run_again = trace.tensors[row.partner.index] is not catalog.items[row.partner.index]
            if not was_run_again:
                realigned.adopt(row)
    resync.align(realigned, patient=False, meant=meant)
    return realigned


def _choose_pins(shadow: Shadow, sizing: Step) -> _Pins:
    """Return the earliest values on the way to a size whose partners are apart from the recorded run's."""
    pins = _Pins()
    recorded = Replay()
    steps, _ = span(sizing.inputs, ())
    for step in steps:
        for value, tensor in zip(step.outputs, recorded.advance(step), strict=True):
            row = shadow.rows.get(value)
            if row is None or tensor is None or value in pins.downstream or value in shadow.pinned:
                continue
            array = sampling.plain(tensor)
            if not _can_be_pinned(shadow, row, array):
                continue
            if _are_apart(shadow, value, array, shadow.catalog.read(row.partner)):
                pins.tensors[value] = tensor
                pins.feeds |= _as_feeds(shadow, row, array)
                pins.downstream |= descendants(value)
    return pins


def _can_be_pinned(shadow: Shadow, row: Row, array: np.ndarray) -> bool:
    """Say whether a row's partner can be replaced by `array`.

    It must have the same size, and stand for no earlier value too, as it does after a dropped step.
    """
    catalog = shadow.catalog
    holders = catalog.claims[catalog.family[row.partner.index]]
    if any(holder.index < row.value.index for holder in holders):
        return False
    item = catalog.items[row.partner.index]
    return item.replaceable and array.shape == row.partner.shape and math.prod(item.shape) == array.size


def _as_feeds(shadow: Shadow, row: Row, array: np.ndarray) -> dict[str, np.ndarray]:
    """Return `array` under the name of a row's partner, and of those of its family that only reshape it."""
    catalog = shadow.catalog
    partner = row.partner
    if partner.order is not None:
        array = array.transpose(partner.order)
    partner_bytes = catalog.items[partner.index].read().tobytes()
    feeds = {}
    for member in catalog.members[catalog.family[partner.index]]:
        item = catalog.items[member]
        if item.replaceable and item.read().tobytes() == partner_bytes:
            feeds[item.name] = array.reshape(item.shape).astype(item.dtype)
    return feeds


def _drop_faults_from(shadow: Shadow, step: Step) -> None:
    """Take back the faults at a step and after it."""
    for fault in shadow.faults:
        if fault.value.step and fault.value.step.index >= step.index:
            shadow.drop(fault)
