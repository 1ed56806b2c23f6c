"""Says how much of a dump an alignment explains, and whether that is enough.

The idea: a result without a partner is no fault, so a dump of another model could align nowhere and show no
fault at all. A result counts as explained if it has a partner, repeats one, or is a step towards one.

The invariant: nothing that was not compared passes. At least half of a dump's results must be explained, and
some computed result must agree.
"""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

import numpy as np

from graphcheck.align import blame
from graphcheck.align.alignment import Alignment
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync
from graphcheck.dumps.dump import Dump, Entry
from graphcheck.dumps.statistics import summarize
from graphcheck.errors import InputError
from graphcheck.precision import FP16, of_dtype
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import is_exact

_SHAPE_LENGTH = 8  # so few integers are a shape
_NEAREST = 8  # the casts and copies of one tensor, which sort next to each other
_MASK_VALUES = 2  # a tensor with no more distinct values is taken for a mask
_FEW_FAULTS = 2  # so many may be a small model's only products; more, and none sound, are other weights


class JudgedShare(NamedTuple):
    """What is reported of an alignment, given how much of the dump it explains."""

    causes: tuple[Cause, ...]
    notice: str | None = None


class _Magnitude(NamedTuple):
    """Two numbers that no order of a tensor's elements, and no padding with zeros, changes."""

    norm: float
    peak: float

    @classmethod
    def of(cls, array: np.ndarray) -> _Magnitude:
        summary = summarize(array)
        peak = max(summary.get("max", 0.0), -summary.get("min", 0.0))
        return cls(summary.get("norm", 0.0), peak)

    def is_close_to(self, other: _Magnitude, slack: float) -> bool:
        has_its_norm = math.isclose(self.norm, other.norm, rel_tol=slack)
        return has_its_norm and math.isclose(self.peak, other.peak, rel_tol=slack)


def judged(alignment: Alignment, dump: Dump, matched: set[str]) -> JudgedShare:
    """Return the alignment's causes or, if it explains too little, one cause that says so.

    `matched` is what `matched_names` gives for it. Raises an `InputError` if there was too little to compare.
    """
    shadow = alignment.shadow
    causes = alignment.causes
    results = [entry.name for entry in counted_results(dump)]

    only_what_has_no_weights_agrees = len(causes) > _FEW_FAULTS and not resync.sound_products(shadow)
    if only_what_has_no_weights_agrees:
        unexplained = results
        some_layer_agrees = False
    else:
        explained = matched | dump.steps_towards(matched)
        unexplained = [name for name in results if name not in explained]
        some_layer_agrees = count_agreeing(shadow) > 0
    share = f"{len(results) - len(unexplained)} of the dump's {len(results)} tensors"

    half_is_explained = 2 * len(unexplained) <= len(results)
    if causes:
        is_enough = some_layer_agrees or not unexplained
    else:
        is_enough = some_layer_agrees and half_is_explained
    if is_enough and unexplained:
        return JudgedShare(causes, f"{share} match the model; the first that does not is {unexplained[0]}.")
    if is_enough:
        return JudgedShare(causes)

    if not causes:
        _refuse_too_little_to_compare(dump, results=len(results), unexplained=len(unexplained))
    if some_layer_agrees:
        detail = f"only {share} match the model; the first that does not is {unexplained[0]}"
    else:
        detail = f"no layer of {dump.path} agrees, so it is of another model, other weights or other inputs"
    return JudgedShare((_cause_at_first_lone_steps(shadow, detail),))


def _refuse_too_little_to_compare(dump: Dump, *, results: int, unexplained: int) -> None:
    """Raise if what was lost might have made up the half, or if the dump only repeats the model's input."""
    if dump.unread and 2 * unexplained <= results + dump.lost_results:
        raise dump.nothing_compared()
    if not unexplained:
        raise InputError(
            f"{dump.path} holds no result that the model computes, so there is nothing to compare.",
            "dump some of the layers.",
        )


def _cause_at_first_lone_steps(shadow: Shadow, detail: str) -> Cause:
    """Return a fault of the whole model, placed at the first steps that found no partner."""
    lone_outputs = [output for output in shadow.tape.outputs if output not in shadow.rows]
    steps = [step for step in shadow.span(*lone_outputs) if not step.moves and step.outputs[0].dynamic]
    return Cause(blame.finding_at(steps[: blame.MOST_MODULES], "value", math.inf, 0.0, detail))


def count_agreeing(shadow: Shadow) -> int:
    """Count the computed results that agree. A mask is no evidence: it agrees with any other of zeros."""
    count = 0
    for value, row in shadow.rows.items():
        is_computed = value.step is not None and value.dynamic
        if is_computed and row.verdict.passed and not _is_like_a_mask(row.value):
            count += 1
    return count


def _is_like_a_mask(value: Value) -> bool:
    sample = value.glimpse
    return sample is not None and sample.size > _MASK_VALUES and len(np.unique(sample)) <= _MASK_VALUES


def counted_results(dump: Dump) -> list[Entry]:
    """Return the results that could have a partner, or all if none could.

    The shapes and lone constants that a graph computes have none.
    """
    results = [entry for entry in dump.results if entry.load]
    return [entry for entry in results if not _is_a_shape_or_a_number(entry)] or results


def _is_a_shape_or_a_number(entry: Entry) -> bool:
    most_elements = _SHAPE_LENGTH if is_exact(entry.dtype) else 1
    return math.prod(entry.stored_shape) <= most_elements


def matched_names(shadow: Shadow, dump: Dump) -> set[str]:
    """Return the names of the tensors that have a partner, or repeat one as a cast or a transpose does."""
    catalog = shadow.catalog
    claimed = {tensor.name for index, tensor in enumerate(catalog.items) if catalog.claimed(index)}
    unclaimed = [entry for entry in counted_results(dump) if entry.name not in claimed]
    if not unclaimed:
        return claimed
    partners = sorted(_Magnitude.of(catalog.read(row.partner)) for row in shadow.rows.values())
    return claimed | {entry.name for entry in unclaimed if _repeats_one_of(entry, partners)}


def _repeats_one_of(entry: Entry, magnitudes: list[_Magnitude]) -> bool:
    """Say whether a result has one of some sorted magnitudes, as nearly as a cast would leave it."""
    magnitude = _Magnitude.of(entry.read())
    slack = max(of_dtype(entry.dtype).epsilon, FP16.epsilon)
    place = bisect.bisect(magnitudes, magnitude)
    neighbours = magnitudes[max(place - _NEAREST, 0) : place + _NEAREST]
    return any(magnitude.is_close_to(neighbour, slack) for neighbour in neighbours)
