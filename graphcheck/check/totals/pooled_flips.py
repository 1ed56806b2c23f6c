"""Holds flips to the budget over all samples: a lone label may be a near tie, but not most of them."""

from __future__ import annotations

import collections
import dataclasses

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.totals.checked import Checked
from graphcheck.outputs.rounding import steps_before
from graphcheck.reference import kinds
from graphcheck.results import Output
from graphcheck.verdict import excuses
from graphcheck.verdict.excuses import NEAR_TIE, TIGHT, Flips


def with_pooled_flips(checked: Checked) -> Checked:
    """Withdraw the near ties of each output that has too many, and give that a finding."""
    first = checked.examined[0]
    samples = [seen for seen in checked.examined if not seen.case.probe and seen.case.step is None]
    rows = collections.defaultdict(list)
    for output in (*(output for seen in samples for output in seen.outputs.values()), *checked.outputs):
        if output.count == 1:  # the others are the worst of many, and no fair draw
            rows[output.name].append(output)

    causes, names = [], set()
    for name, outputs in rows.items():
        shares = [output.excuse.amount for output in outputs if output.excuse and _is_near_tie(output)]
        flips = Flips(sum(shares), len(outputs), first.tolerance.budget or TIGHT)
        if not flips.are_few:
            names.add(name)
            causes.append(_cause(first, name, flips))
    if not names:
        return checked

    def reconsidered(output: Output) -> Output:
        return excuses.withdrawn(output) if output.name in names and _is_near_tie(output) else output

    examined = [
        seen if seen.case.probe else seen.but(outputs={p: reconsidered(o) for p, o in seen.outputs.items()})
        for seen in checked.examined
    ]
    examined[0] = examined[0].adding(causes=causes)
    return dataclasses.replace(checked, examined=examined, outputs=list(map(reconsidered, checked.outputs)))


def _is_near_tie(output: Output) -> bool:
    return output.excuse is not None and output.excuse.reason == NEAR_TIE


def _cause(first: Examination, name: str, flips: Flips) -> Cause:
    outputs = [value for value in first.case.tape.outputs if value.name == name]
    choosing = [step for value in outputs for step in steps_before(value) if kinds.is_discrete(step)]
    detail = (
        f"{flips.share:.0%} of the choices for {name} flip over {flips.made} samples; no layer is at fault"
    )
    finding = blame.finding_at(choosing[-1:], "budget", flips.share, flips.budget, detail)
    return Cause(finding).but(provider=first.candidate.provider)
