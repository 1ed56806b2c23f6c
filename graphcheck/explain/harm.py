"""Measures the harm that each finding does to the outputs, and what a low precision costs them."""

from __future__ import annotations

from collections.abc import Sequence

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import Shown, merged
from graphcheck.check.probes.allowance import work_of
from graphcheck.check.totals import effects
from graphcheck.check.totals.costs import Costs
from graphcheck.check.totals.ledger import badness
from graphcheck.explain import losses
from graphcheck.results import Cost

# Of its budget. Nobody asks where a smaller error comes from, so it is not worth the replays.
_WORTH_A_SEARCH = 0.1
_MOST_WORK_UNASKED = 1 << 35  # of one run, a second or two; the search takes a dozen or more


def measured(examined: Sequence[Examination], search: Costs, *, thorough: bool) -> list[Shown]:
    """Return each fault of the examined calls once, and each loss at the layer that costs most.

    If it is `thorough`, each fault has its effect, and a loss that the faults hide has a cause too.
    """
    shown = merged(examined)
    hidden = losses.behind_faults(shown, examined, search) if thorough else None
    results = [hidden] if hidden else []
    of_faults = effects.Effects(examined)
    for cause, seen in shown:
        if cause.over_budget is not None:
            cause = losses.placed(cause, seen, examined, search)
        elif thorough:
            progress.step("measuring what each finding does to the outputs")
            cause = cause.but(effect=of_faults.of(cause, seen))
        results.append((cause, seen))
    return results


def costs_of(
    examined: Sequence[Examination], causes: Sequence[Cause], search: Costs, notices: list[str]
) -> list[Cost]:
    """Return the layers whose low precision costs the worst output most, unless faults matter more.

    Where that would take long and no finding needs them, one of the `notices` says so instead.
    """
    has_an_error = any(cause.finding.severity == "error" for cause in causes)
    if has_an_error and all(cause.over_budget is None for cause in causes):
        return []

    outputs = []
    for seen in examined:
        if seen.case.probe or not (seen.alignment and seen.tolerance.budgeted):
            continue
        if not any(effects.handed_over(seen, later) for later in examined):  # or that call has the last word
            final = effects.final_outputs(seen)
            outputs += [(output, seen) for position, output in seen.outputs.items() if position in final]
    outputs = [(output, seen) for output, seen in outputs if output.kind == "value"]
    if not outputs:
        return []

    output, seen = max(outputs, key=lambda pair: badness(pair[0]))
    found = search.known(output.name)
    if not found and badness(output) > _WORTH_A_SEARCH:
        if work_of(seen.case.tape.steps) <= _MOST_WORK_UNASKED:
            found = search.costliest(seen, output.name, examined)
        else:
            notices.append(
                "At this size it takes minutes to find the layers that cost most; "
                "a --max-error below the worst error asks for them."
            )
    return [costly.cost for costly in found]
