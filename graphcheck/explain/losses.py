"""Explains what a low precision loses although no layer is at fault: where most of it enters, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from graphcheck.align.blame import Cause
from graphcheck.check.call import unexplained
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import Shown
from graphcheck.check.totals import costs, effects, lossy_layers
from graphcheck.check.totals.costs import Costly, Costs
from graphcheck.explain import shared_scale

_MOST = 0.5  # of an output's error


def placed(cause: Cause, seen: Examination, examined: Sequence[Examination], search: Costs) -> Cause:
    """Return the cause of an exceeded budget or bound at the layer that costs most, with any reason."""
    assert cause.over_budget is not None
    found = search.costliest(seen, cause.over_budget, examined)
    if not found:
        return cause
    is_placed_by_its_metric = cause.finding.effect is not None
    if not is_placed_by_its_metric:
        cause = _at(cause, found[0])

    shared = shared_scale.of(found[0])
    if shared:
        return cause.but(hint=shared.hint)
    if is_placed_by_its_metric and _is_at_a_fault(found[0]):  # whose own finding says more
        return dataclasses.replace(cause.but(effect=None), over_budget=None)
    return cause


def _at(cause: Cause, costly: Costly) -> Cause:
    if costly.cost.effect >= _MOST * cause.finding.error:
        return costs.placed(cause, costly).adding("this layer causes most of that")
    return costs.placed(cause, costly).adding("it adds up over many layers, and this one costs most")


def behind_faults(shown: Sequence[Shown], examined: Sequence[Examination], search: Costs) -> Shown | None:
    """Return the cause of a loss that would fail an output without any of the faults, if none stands for it.

    A failing output that some fault reaches gets no cause of its own, however little that fault does to it.
    Only the first such call is looked into, as each costs a search, and most repeat the first.
    """
    if any(cause.value is None and not cause.finding.probe for cause, _ in shown):
        return None  # that is such a cause, or one that spoils every layer
    for seen in examined:
        if seen.case.probe or not (seen.tolerance.budgeted and seen.alignment and seen.causes):
            continue
        final = effects.final_outputs(seen)
        over = [place for place in seen.failing if place in final and seen.outputs[place].kind == "value"]
        if over:
            worst = max(over, key=lambda position: seen.outputs[position].error)
            cause = _loss_beside_faults(seen, worst, examined, search)
            return None if cause is None else (cause, seen)
    return None


def _loss_beside_faults(
    seen: Examination, position: int, examined: Sequence[Examination], search: Costs
) -> Cause | None:
    """Return the cause at a shared scale that ruins an output, or at rounding that does so alone."""
    assert seen.alignment
    case, output = seen.case, seen.outputs[position]
    cause = unexplained.over_budget(seen, seen.alignment.shadow, position).but(
        provider=seen.candidate.provider,
        sample=case.index,
        sample_name=case.sample.name or None,
        step=case.step,
    )

    is_due_to_rounding = _is_due_to_rounding(seen, position)
    if not (is_due_to_rounding or seen.tolerance.policy.grid):
        return None
    found = search.costliest(seen, output.name, examined)
    for costly in found:
        shared = shared_scale.of(costly)
        if shared and shared.effect > cause.finding.limit:
            return _at(cause, costly).but(hint=shared.hint, effect=shared.effect)
    if is_due_to_rounding and found and not _is_at_a_fault(found[0]):
        return _at(cause, found[0])
    return None


def _is_due_to_rounding(seen: Examination, position: int) -> bool:
    """Say whether the faults of a call leave an output within its budget, and the other layers do not.

    After a graver fault, sound layers clip and round values that they should never have got.
    """
    budget = seen.outputs[position].limit or 0.0
    by_fault = [effects.losses_of(cause) for cause in seen.causes]
    route = effects.Route(seen, [position], ())
    if not all(by_fault) or not route.is_faithful:
        return False
    of_faults = [loss for losses in by_fault for loss in losses]
    effect_of_faults = route.effect(of_faults)
    if effect_of_faults is None or effect_of_faults > budget:
        return False

    faulty = {loss.value for loss in of_faults}
    layers = lossy_layers.layers_of(seen, route.runs[-1].steps)
    of_the_rest = [loss for layer in layers for loss in layer.losses if loss.value not in faulty]
    return (route.effect(of_the_rest) or 0.0) > budget


def _is_at_a_fault(costly: Costly) -> bool:
    """Say whether a layer has a finding of its own."""
    values = {row.value for row in costly.layer.rows}
    for cause in costly.layer.seen.causes:
        for occurrence in cause.occurrences:
            if occurrence.value is not None and occurrence.row and occurrence.row.value in values:
                return True
    return False
