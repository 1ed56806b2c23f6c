"""Gathers what `verdict/severity.py` needs to make each cause an error or a warning."""

from __future__ import annotations

import math

from graphcheck.align.blame import Cause
from graphcheck.check.call import acceptance
from graphcheck.check.call.examination import C, Examination
from graphcheck.interface.candidate import Runnable
from graphcheck.verdict.excuses import TIGHT
from graphcheck.verdict.severity import Circumstances, why_only_a_warning

# Of the budget. An overflow did no harm only if the outputs are as good as a healthy file's.
_AFTER_OVERFLOW = 0.1


def weighed(seen: Examination[C]) -> Examination[C]:
    """Return the call with each cause given its severity, and the call that shows it."""
    case = seen.case
    causes = []
    for cause in seen.causes:
        circumstances = Circumstances(
            accepted=cause.meant == acceptance.ACCEPTED,
            approximation=cause.meant == acceptance.APPROXIMATION,
            degenerate_input=case.degenerate,
            refused_size=bool(case.probe and seen.refusal and seen.refusal.at_undeclared_size),
            budget_on_probe=bool(case.probe) and cause.finding.kind == "budget",
            outputs_unharmed=_spares_the_outputs(seen, cause),
        )
        leniency = why_only_a_warning(circumstances)
        causes.append(
            cause.but(
                severity="warning" if leniency else "error",
                leniency=leniency,
                provider=cause.finding.provider or seen.candidate.provider,
                sample=case.index,
                probe=case.probe,
                step=case.step,
                file=case.file,
            )
        )
    return seen.but(causes=tuple(causes))


def _spares_the_outputs(seen: Examination, cause: Cause) -> bool:
    """Say whether some output was shown to be unharmed, and every one that a fault reaches is such."""
    if not isinstance(seen.candidate, Runnable):  # a dump's one input shows too little to clear any fault
        return False
    if cause.value is None or cause.training:
        return False
    overflows = cause.finding.kind == "nonfinite" and seen.tolerance.policy.largest < math.inf
    doubted = set()
    for position in seen.outputs:
        if not _is_cleared(seen, position, after_overflow=overflows):
            doubted.add(seen.case.tape.outputs[position])
    return len(doubted) < len(seen.outputs) and doubted.isdisjoint(seen.reach(cause))


def _is_cleared(seen: Examination, position: int, *, after_overflow: bool) -> bool:
    """Say whether an output agrees so closely that no fault can have harmed it."""
    output = seen.outputs[position]
    tolerance = seen.tolerance
    if not output.passed or output.excuse or output.limit is None or seen.is_blank(position):
        return False
    if tolerance.budgeted:
        return after_overflow and output.error <= _AFTER_OVERFLOW * (tolerance.policy.budget or 0.0)
    return tolerance.fixed or output.limit <= TIGHT
