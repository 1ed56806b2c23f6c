"""Compares the layers of an observed call, and accounts for all that differs.

Afterwards each failing output has an excuse or a cause that reaches it, and each cause has a severity.
"""

from __future__ import annotations

import dataclasses
import math

from graphcheck import progress
from graphcheck.align.alignment import adopted_outputs
from graphcheck.align.blame import hidden, processing
from graphcheck.check.call import frozen_numbers, output_order, tap_shift, unexplained, weighing
from graphcheck.check.call.acceptance import Acceptance
from graphcheck.check.call.aligning import aligned
from graphcheck.check.call.examination import C, Examination, R
from graphcheck.check.call.observing import calibrated, paired
from graphcheck.errors import ProviderError
from graphcheck.interface.binding import interface_fault
from graphcheck.interface.candidate import Refusal, Runnable
from graphcheck.interface.ports import Origin
from graphcheck.results import Gap
from graphcheck.tensors.trace import Trace
from graphcheck.verdict.excuses import TIGHT

_NOT_DETERMINISTIC = (
    "The provider gave other values when it ran again, so all tensors stayed in the temporary folder."
)


def examine(seen: Examination[R]) -> Examination[R]:
    """Return an observed call with its layers and its causes."""
    examined = _examined(seen)
    alignments = filter(None, (examined.written, examined.fused))
    if all(alignment.shadow.catalog.trace.is_of_one_run for alignment in alignments):
        return examined
    # A row that mixes two runs has more than its own error. From now on, no tensor is dropped.
    examined.released()
    return _examined(seen).adding(notices=[_NOT_DETERMINISTIC])


def _examined(seen: Examination[R]) -> Examination[R]:
    if seen.refusal:
        return weighing.weighed(_with_cause_of(seen.refusal, seen))

    trace = _trace(seen)
    if trace is None:
        gap = Gap("the layers", f"the {seen.candidate.interface.noun} shows only its outputs")
        return accounted(calibrated(_with_layers(seen, Trace())).adding(gaps=[gap]))

    seen = _with_layers(_paired_again(seen, trace), trace)
    seen = tap_shift.followed(calibrated(seen), trace.results())
    return accounted(seen)


def accounted(seen: Examination[C]) -> Examination[C]:
    """Return an aligned call with an excuse or a cause for each failing output, and its causes weighed."""
    seen = seen.but(causes=Acceptance.of(seen.options, seen.tolerance).marked(seen.causes))
    seen = unexplained.explained(seen)
    if isinstance(seen.candidate, Runnable) and seen.candidate.interface.origin is Origin.FOREIGN:
        seen = seen.but(causes=processing.recognized(seen.causes))
    seen = output_order.checked(seen)
    seen = frozen_numbers.checked(seen)
    return weighing.weighed(seen)


def _trace(seen: Examination) -> Trace | None:
    progress.step(f"comparing layers on {seen.case.label}")
    return seen.candidate.trace(seen.case)


def _with_layers(seen: Examination[R], trace: Trace) -> Examination[R]:
    written = aligned(seen, trace, as_written=True)
    return seen.but(written=written, alignment=written, causes=written.causes)


def _with_cause_of(refusal: Refusal, seen: Examination[R]) -> Examination[R]:
    """Return a call on which the candidate stopped, with the first wrong layer or the one that stopped."""
    unplaced = seen.but(causes=(interface_fault(refusal.message),))
    try:
        trace = _trace(seen) if refusal.is_traceable else None
    except ProviderError as error:
        return unplaced.adding(gaps=[Gap(f"the layers on {seen.case.label}", error.cause)])
    if trace is None:
        return unplaced

    seen = _with_layers(seen, trace)
    assert seen.written
    marked = Acceptance.of(seen.options, seen.tolerance).marked(seen.causes)
    faults = [cause for cause in marked if not cause.meant and not hidden.is_only_cut_off(cause)]
    first, *others = faults or [hidden.cause_of_refusal(seen.written.shadow, refusal.message)]
    if trace.failed:  # before a node that refuses its operands, their wrong shapes are one story
        others = [cause for cause in others if cause.finding.kind != "shape"]
    return seen.but(causes=(dataclasses.replace(first, only_deployed=not trace.failed), *others))


def _paired_again(seen: Examination[R], trace: Trace) -> Examination[R]:
    """Return the call with its outputs paired anew, where a gross fault left their values no guide.

    With every fault adopted, the reference's outputs are the candidate's own, and tell them apart again.
    """
    if not _pairing_is_in_doubt(seen):
        return seen
    adopted = adopted_outputs(seen.case.tape, trace, seen.tolerance)
    again = seen.but(pairing=paired(seen, adopted))

    random = {position: output for position, output in seen.outputs.items() if output.kind == "distribution"}
    if any(again.pairs.get(position) != seen.pairs[position] for position in random):
        return seen  # their many draws were of the first pairing
    return again.but(outputs=again.measured(seen.deployed, calibrate=False) | random)


def _pairing_is_in_doubt(seen: Examination[R]) -> bool:
    if seen.candidate.interface.origin is not Origin.FOREIGN or seen.cached:
        return False
    their_sizes = [math.prod(output.shape) for output in seen.deployed.values()]
    our_sizes = [result.size for result in seen.case.tape.results]
    two_are_of_one_size = any(len(set(sizes)) < len(sizes) for sizes in (their_sizes, our_sizes))
    failing = [seen.outputs[position] for position in seen.failing]
    return two_are_of_one_size and any(output.kind == "value" and output.error > TIGHT for output in failing)
