"""Holds flips to the budget over all samples: a lone label may be a near tie, but not most of them."""

from __future__ import annotations

import collections

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.totals.logbook import Logbook
from graphcheck.outputs.rounding import steps_before
from graphcheck.reference import kinds
from graphcheck.reference.tape import Step
from graphcheck.results import Output
from graphcheck.verdict import excuses
from graphcheck.verdict.excuses import NEAR_TIE, TIGHT, Flips


def withdraw_too_many(log: Logbook) -> None:
    """Withdraw the near ties of each output that has too many, and give that output a finding."""
    too_many = {name: flips for name, flips in _flips_by_output(log).items() if not flips.are_few}
    if not too_many:
        return

    def reconsidered(output: Output) -> Output:
        if output.name in too_many and output.excuse and output.excuse.reason == NEAR_TIE:
            return excuses.withdrawn(output)
        return output

    log.ledger.revise(reconsidered)
    for index, seen in enumerate(log.examined):
        if not seen.case.probe:
            outputs = {position: reconsidered(output) for position, output in seen.outputs.items()}
            log.examined[index] = seen.but(outputs=outputs)
    first = log.examined[0]
    log.examined[0] = first.adding(causes=[_cause(first, name, flips) for name, flips in too_many.items()])


def _flips_by_output(log: Logbook) -> dict[str, Flips]:
    """Return, for each output, the flipped shares of its samples added up, beside their number."""
    rows: list[Output] = []
    for seen in log.examined:
        if not seen.case.probe and seen.case.step is None:  # the rows of steps are in the ledger
            rows += seen.outputs.values()
    rows += log.outputs

    shares = collections.defaultdict(list)
    for row in rows:
        if row.count == 1:  # the others are the worst of many, and no fair draw
            flipped = row.excuse.amount if row.excuse and row.excuse.reason == NEAR_TIE else 0.0
            shares[row.name].append(flipped)
    budget = log.examined[0].tolerance.budget or TIGHT
    return {name: Flips(sum(flipped), len(flipped), budget) for name, flipped in shares.items()}


def _cause(first: Examination, name: str, flips: Flips) -> Cause:
    choosing: list[Step] = []
    for value in first.case.tape.outputs:
        if value.name == name:
            choosing += filter(kinds.is_discrete, steps_before(value))
    detail = (
        f"{flips.share:.0%} of the choices for {name} flip over {flips.made} samples; no layer is at fault"
    )
    finding = blame.finding_at(choosing[-1:], "budget", flips.share, flips.budget, detail)
    return Cause(finding).but(provider=first.candidate.provider)
