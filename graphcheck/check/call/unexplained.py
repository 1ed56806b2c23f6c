"""Gives each failing output that no layer's fault reaches an excuse, or else a cause."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause, hidden
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.check.call import excusing
from graphcheck.check.call.examination import Examination
from graphcheck.reference.tape import Step, span
from graphcheck.verdict import excuses

_SUDDEN = 1 / 3  # a layer that takes an error from this share of its last size to twice that is its source


def explain(seen: Examination) -> Examination:
    """Account for each failing output."""
    assert seen.alignment
    shadow = seen.alignment.shadow
    for position in seen.failing:
        value = seen.case.tape.outputs[position]
        reaching = [cause for cause in seen.causes if value in seen.reach(cause)]
        if not all(cause.meant for cause in reaching):
            continue
        if excuse := excusing.excuse_for(seen, position, reaching):
            seen = seen.adding(outputs={position: excuses.granted(seen.outputs[position], excuse)})
        elif reaching:
            seen = _no_longer_meant(seen, position, reaching)
        else:
            cause = _cause(seen, shadow, position)
            fused = seen.alignment is not seen.written and cause.value is not None
            seen = seen.adding(causes=[dataclasses.replace(cause, only_deployed=fused)])
    return seen


def _no_longer_meant(seen: Examination, position: int, meant: list[Cause]) -> Examination:
    """Make faults again of deviations that do more to an output than was meant."""
    name, budget = seen.outputs[position].name, excusing.budget_for(seen, position, meant)
    loss = excusing.loss_of(seen, position) if position in seen.pairs else math.inf
    if budget is not None and loss > budget:
        why = f"{name} errs by {loss:.1e}, and its budget of {budget:g} still binds"
    else:
        why = f"{name} differs even where the model goes on from the file's values here"
    causes = []
    for cause in seen.causes:
        if cause in meant:
            cause = dataclasses.replace(cause.adding(why), meant=None)
        causes.append(cause)
    return seen.but(causes=tuple(causes))


def _cause(seen: Examination, shadow: Shadow, position: int) -> Cause:
    output, value, name = seen.outputs[position], seen.case.tape.outputs[position], seen.pairs.get(position)
    steps = [step for step in span([value], ())[0] if not step.moves]
    if output.kind == "distribution":
        rows = [row for row in shadow.rows.values() if row.kind == "distribution" and row.value.step in steps]
        row = max(rows, key=lambda row: row.verdict.error / row.verdict.limit, default=None)
        drawing = [step for step in (shadow.span(row.value) if row else steps) if step.draws]
        finding = blame.finding_at(drawing, "distribution", math.inf, 0.0, f"{output.name}: {output.detail}")
        nodes = blame.nodes_of(shadow, row.partner) if row else []
        return Cause(finding, shadow, drawing[0].outputs[0], row=row).but(nodes=nodes)
    if name is not None:
        same_size = math.prod(seen.deployed[name].shape) == seen.case.tape.results[position].size
        if output.kind == "dtype" or (output.kind == "shape" and same_size):
            return hidden.wrong_form(shadow, value, output)
        budgeted = seen.tolerance.budgeted or output.limit == seen.tolerance.max_error
        if budgeted and output.kind == "value" and output.error > (output.limit or 0.0):
            return _over_budget(seen, shadow, position)
        if row := hidden.spoiling_row(
            shadow, value, lambda actual: not seen.gauge.measure(position, actual).passed
        ):
            return hidden.amplified(shadow, value, output, row)
    detail = output.detail or f"{output.name} differs, and no layer shows why"
    return Cause(
        blame.finding_at(steps[-1:], output.kind, output.error, output.limit or 0.0, detail), shadow, value
    )


def _over_budget(seen: Examination, shadow: Shadow, position: int) -> Cause:
    """Name the layer where most of the error enters or, if it gathers by degrees, the one that loses most."""
    output, value = seen.outputs[position], seen.case.tape.outputs[position]

    def over(share: float) -> Row | None:
        def spoiled(actual: np.ndarray) -> bool:
            return seen.gauge.measure(position, actual, calibrate=False).error > share * output.error

        return hidden.spoiling_row(shadow, value, spoiled)

    row: Row | None
    if (start := over(_SUDDEN)) and start is over(2 * _SUDDEN):
        row, where = start, "most of that enters here"
    else:
        rows = (each for each in shadow.rows.values() if each.value.step)
        row = max(rows, key=lambda each: each.verdict.error, default=None)
        where = "no layer is at fault, and this one loses most"
    asked = seen.tolerance.max_error is not None
    bound = "--max-error" if asked else f"the default budget of {seen.tolerance.policy.name}"
    how = f": {output.detail}" if output.detail else f" errs by more than {bound}"
    detail = f"{output.name}{how}; {where}"
    steps, nodes = (_makers(shadow, row), blame.nodes_of(shadow, row.partner)) if row else ([], [])
    kind = "precision" if asked else "budget"
    finding = blame.finding_at(blame.likeliest_first(steps), kind, output.error, output.limit or 0.0, detail)
    return Cause(finding, shadow, row=row).but(nodes=nodes)


def _makers(shadow: Shadow, row: Row) -> list[Step]:
    """Return the steps of a row. One that only rounds a result, as Q/DQ does, is that result's layer."""
    steps = [step for step in blame.busy_steps(shadow, row.value) if not step.moves]
    for operand in () if steps else shadow.operands(row.value):
        steps += blame.busy_steps(shadow, operand)
    return steps
