"""Gives each failing output that no layer's fault reaches an excuse, or else a cause."""

from __future__ import annotations

import dataclasses
import math

from graphcheck.align import blame
from graphcheck.align.blame import Cause, hidden
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.check.call import excusing
from graphcheck.check.call.examination import C, Examination
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Detail
from graphcheck.verdict import excuses


def explained(seen: Examination[C]) -> Examination[C]:
    """Return an aligned call in which every failing output is accounted for."""
    assert seen.alignment
    shadow = seen.alignment.shadow
    for position in seen.failing:
        value = seen.case.tape.outputs[position]
        reaching = [cause for cause in seen.causes if value in seen.reach(cause)]
        if any(not cause.meant for cause in reaching):
            continue

        excuse = excusing.excuse_for(seen, position, reaching)
        if excuse:
            seen = seen.adding(outputs={position: excuses.granted(seen.outputs[position], excuse)})
        elif reaching:
            seen = _no_longer_meant(seen, position, reaching)
        else:
            cause = _cause(seen, shadow, position)
            is_of_a_fusion = seen.alignment is not seen.written and cause.value is not None
            seen = seen.adding(causes=[dataclasses.replace(cause, only_deployed=is_of_a_fusion)])
    return seen


def _no_longer_meant(seen: Examination[C], position: int, meant: list[Cause]) -> Examination[C]:
    """Return the call with deviations made faults again, which do more to an output than was meant."""
    name = seen.outputs[position].name
    budget = excusing.budget_for(seen, position, meant)
    loss = excusing.loss_of(seen, position) if position in seen.pairs else math.inf
    if budget is not None and loss > budget:
        why = f"{name} is off by {loss:.1e}, and even an intended deviation must stay within {budget:g}"
    else:
        why = f"{name} still differs when PyTorch goes on from this layer's converted result"

    causes = []
    for cause in seen.causes:
        if cause in meant:
            cause = dataclasses.replace(cause.adding(why), meant=None)
        causes.append(cause)
    return seen.but(causes=tuple(causes))


def _cause(seen: Examination, shadow: Shadow, position: int) -> Cause:
    """Return the likeliest cause of an output that is wrong although every layer agrees."""
    output = seen.outputs[position]
    value = seen.case.tape.outputs[position]
    if output.kind == "distribution":
        return _at_the_draw(shadow, value, f"{output.name}: {output.detail}")

    if position in seen.pairs:
        their_size = math.prod(seen.deployed[seen.pairs[position]].shape)
        is_only_reshaped = output.kind == "shape" and their_size == seen.case.tape.results[position].size
        if output.kind == "dtype" or is_only_reshaped:
            return hidden.wrong_form(shadow, value, output)

        has_a_budget = seen.tolerance.budgeted or output.limit == seen.tolerance.max_error
        if has_a_budget and output.kind == "value" and output.error > (output.limit or 0.0):
            return over_budget(seen, shadow, position)

        row = hidden.spoiling_row(
            shadow, value, lambda actual: not seen.gauge.measure(position, actual).passed
        )
        if row:
            return hidden.amplified(shadow, value, output, row)

    detail = output.detail or f"{output.name} differs, and no layer shows why"
    last_step = _computing_steps(value)[-1:]
    return Cause(
        blame.finding_at(last_step, output.kind, output.error, output.limit or 0.0, detail), shadow, value
    )


def _computing_steps(output: Value) -> list[Step]:
    steps, _ = span([output], ())
    return [step for step in steps if not step.moves]


def _at_the_draw(shadow: Shadow, output: Value, detail: str) -> Cause:
    """Return the cause at the random op before an output whose one draw looks least likely."""
    steps = _computing_steps(output)
    rows = [row for row in shadow.rows.values() if row.kind == "distribution" and row.value.step in steps]
    row = max(rows, key=lambda row: row.verdict.error / row.verdict.limit, default=None)
    nodes = []
    if row:
        steps = shadow.span(row.value)
        nodes = blame.nodes_of(shadow, row.partner)
    drawing = [step for step in steps if step.draws]
    finding = blame.finding_at(drawing, "distribution", math.inf, 0.0, detail)
    return Cause(finding, shadow, drawing[0].outputs[0], row=row).but(nodes=nodes)


def over_budget(seen: Examination, shadow: Shadow, position: int) -> Cause:
    """Return the cause of an output that loses more than its budget, at the row with the largest own error.

    Which layer costs it most takes many replays to tell, so `explain/losses.py` finds that once for a report.
    """
    output = seen.outputs[position]
    computed = [other for other in shadow.rows.values() if other.value.step]
    row = max(computed, key=lambda other: other.verdict.error, default=None)

    if seen.tolerance.max_error is None:
        kind, bound = "budget", f"the default budget of {seen.tolerance.policy.name}"
    else:
        kind, bound = "precision", "--max-error"
    if output.detail:
        detail = Detail.of(output.detail).about(output.name)
    else:
        detail = Detail(f"{output.name} errs by more than {bound}")

    steps = blame.likeliest_first(_makers(shadow, row)) if row else []
    nodes = blame.nodes_of(shadow, row.partner) if row else []
    finding = blame.finding_at(steps, kind, output.error, output.limit or 0.0, detail)
    return Cause(finding, shadow, row=row, over_budget=output.name).but(nodes=nodes)


def _makers(shadow: Shadow, row: Row) -> list[Step]:
    """Return the steps of a row. One that only rounds a result, as Q/DQ does, is that result's layer."""
    steps = [step for step in blame.busy_steps(shadow, row.value) if not step.moves]
    if not steps:
        for operand in shadow.operands(row.value):
            steps += blame.busy_steps(shadow, operand)
    return steps
