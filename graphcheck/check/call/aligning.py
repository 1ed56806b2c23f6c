"""Starts the aligner on a trace, with all that an examination knows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from graphcheck.align.alignment import Alignment, align
from graphcheck.align.match.few_bits import adopting
from graphcheck.align.quantized import handing_on
from graphcheck.check.call.acceptance import Acceptance
from graphcheck.check.call.examination import Examination
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.ports import Origin
from graphcheck.reference import ranges
from graphcheck.tensors.trace import Trace


def aligned(seen: Examination[Runnable], trace: Trace, *, as_written: bool) -> Alignment:
    """Return the alignment of the tape with a trace of the candidate, as it is written or as deployed."""
    alignment = _best_alignment(seen, trace, as_written=as_written)
    trace.keep(_tensors_of_findings(alignment))
    return alignment


def _tensors_of_findings(alignment: Alignment) -> Iterator[str]:
    """Yield the names of the faulty tensors and of their operands, which explaining them reads again."""
    for cause in alignment.causes:
        if cause.shadow is None or cause.row is None:
            continue
        shadow = cause.shadow
        operands = [shadow.rows[value] for value in shadow.operands(cause.row.value) if value in shadow.rows]
        for partner in (cause.partner, *(row.partner for row in (cause.row, *operands))):
            if partner is not None:
                yield shadow.catalog.items[partner.index].name


def _best_alignment(seen: Examination[Runnable], trace: Trace, *, as_written: bool) -> Alignment:
    tolerance = seen.tolerance
    if not as_written and not tolerance.declared.bits:  # an optimizer drops the casts that showed it
        tolerance = dataclasses.replace(tolerance, everywhere=tolerance.policy)
    has_grids = tolerance.declared.grid and handing_on.has_calibrated_grids(trace)
    if has_grids and seen.case.probe is None and seen.case.step is None:
        others = [case.tape for case in seen.case.peers() if case is not seen.case]
        ranges.mark_quiet_values(seen.case.tape, others)

    align_with = functools.partial(
        align,
        seen.case.tape,
        tolerance=tolerance,
        outputs=seen.pairs,
        lossy=seen.candidate.arithmetic.computed.lossy,
        foreign=as_written and seen.candidate.interface.origin is Origin.FOREIGN,
        meant=Acceptance.of(seen.options, tolerance).covers,
        outputs_agree=bool(seen.outputs) and not seen.failing and not tolerance.budgeted,
    )
    alignment = align_with(trace)

    # A weight in a few bits may be wrong only because its channels were scaled on purpose.
    if any(adopting.unscaled(weight).factors for weight in alignment.shadow.weights):
        again = align_with(trace, unscaled=True)
        return again if _count_faults(again) < _count_faults(alignment) else alignment

    # A row may fail only because a sound grid has taken much of its operand.
    may_be_rounding = has_grids and alignment.causes and not tolerance.fixed
    rounded = handing_on.with_rounding(alignment.shadow) if may_be_rounding else None
    if rounded is None:
        return alignment
    again = align_with(rounded)
    return again if len(again.causes) < len(alignment.causes) else alignment


def _count_faults(alignment: Alignment) -> int:
    """Count the failing rows and the causes. One cause may stand for many rows, or for none."""
    return len(alignment.shadow.faults) + len(alignment.causes)
