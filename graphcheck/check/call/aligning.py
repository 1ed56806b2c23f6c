"""Starts the aligner on a trace, with all that an examination knows."""

from __future__ import annotations

import dataclasses

from graphcheck.align.alignment import Alignment, align
from graphcheck.check.call.acceptance import Acceptance
from graphcheck.check.call.examination import Examination
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.ports import Origin
from graphcheck.tensors.trace import Trace


def aligned(seen: Examination[Runnable], trace: Trace, *, as_written: bool) -> Alignment:
    """Return the alignment of the tape with a trace of the candidate, as it is written or as deployed."""
    tolerance = seen.tolerance
    if not as_written and not tolerance.declared.bits:  # an optimizer drops the casts that showed it
        tolerance = dataclasses.replace(tolerance, everywhere=tolerance.policy)
    return align(
        seen.case.tape,
        trace,
        tolerance,
        seen.pairs,
        lossy=seen.candidate.arithmetic.computed.lossy,
        foreign=as_written and seen.candidate.interface.origin is Origin.FOREIGN,
        meant=Acceptance.of(seen.options, tolerance).covers,
        outputs_agree=bool(seen.outputs) and not seen.failing and not tolerance.budgeted,
    )
