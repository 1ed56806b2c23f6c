"""An output that fails with no layer at fault gets a cause, or is shown to differ by a near tie alone."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from graphcheck.align import blame, hidden
from graphcheck.align.blame import Cause
from graphcheck.align.shadow import Row, Shadow
from graphcheck.check.examination import Examination
from graphcheck.check.judge import Judge
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value, descendants, span
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference

_SUDDEN = 1 / 3  # a layer that takes an error from this share of its last size to twice that is its source


def reach(seen: Examination, cause: Cause) -> set[Value]:
    """Return the values that a fault can spoil."""
    if cause.value is None:
        return set(seen.case.tape.outputs)
    spoiled: set[Value] = set()
    for value in cause.values:
        spoiled |= set() if value in spoiled else {value, *descendants(value)}
    return spoiled


def explain(seen: Examination) -> Examination:
    """Account for each failing output."""
    assert seen.alignment
    shadow, faithful = seen.alignment.shadow, (seen.faithful or seen.alignment).shadow
    for position in seen.failing:
        value = seen.case.tape.outputs[position]
        if any(value in reach(seen, cause) for cause in seen.causes if not cause.harmless):
            continue
        if excused := _excused(seen, faithful, position):
            seen = excused
        else:
            cause = _cause(seen, shadow, position)
            fused = seen.alignment is not seen.written and cause.value is not None
            others = (other for other in seen.causes if not (other.harmless and other.row is cause.row))
            seen = seen.but(causes=(*others, dataclasses.replace(cause, only_deployed=fused)))
    return seen


def _excused(seen: Examination, shadow: Shadow, position: int) -> Examination | None:
    """Rounding may flip a near tie. With the candidate's choices taken over, the output must then agree."""
    output, value, tolerance = seen.outputs[position], seen.case.tape.outputs[position], seen.tolerance
    bound = tolerance.max_error is not None and not output.error <= tolerance.max_error
    if (
        position not in seen.pairs
        or tolerance.fixed
        or bound
        or value.random
        or output.kind not in ("value", "shape")
    ):
        return None
    gaps, reason = [], None
    choices = _choices(shadow, value)
    if (step := next(iter(choices.values()), None)) and _operands_agree(shadow, choices, tolerance.budget):
        reason = f"a tie or a flip in {step.op} ({step.site.module or 'the model'})"
        following = Judge(seen.case, tolerance, given={made: shadow.given[made] for made in choices})
        if following.expected(position) is None:
            gaps = [
                Gap(f"{output.name} on {seen.case.label}", f"the model cannot be replayed after {reason}")
            ]
        elif not following.judge(position, seen.deployed[seen.pairs[position]].read()).passed:
            reason = None
    if not (reason or tolerance.policy.lossy) and seen.judge.is_chaotic(position, output.error):
        reason = "the model's own sensitivity to rounding"
        gaps = [Gap(f"{output.name} on {seen.case.label}", "rounding alone moves it as far as it differs")]
    if reason is None:
        return None
    passed = dataclasses.replace(output, passed=True, limit=None, detail=f"differs by {reason}")
    how = f", with {output.detail}" if output.kind == "shape" else ""
    notice = f"On {seen.case.label}, {output.name} differs by {reason}{how}; every layer agrees."
    return seen.adding(outputs={position: passed}, notices=[notice], gaps=gaps)


def _choices(shadow: Shadow, output: Value) -> dict[Value, Step]:
    """Return each row before an output that holds a choice, from the first that came out otherwise."""
    before = {value for step in span([output], ())[0] for value in step.outputs}
    rows = sorted(before & shadow.rows.keys(), key=lambda value: value.index)
    steps = {value: next(filter(kinds.is_discrete, shadow.span(value)), None) for value in rows}
    # What low precision chooses wrongly without the data, as T5's buckets of positions, is wrong every time.
    choices = [
        value for value in rows if steps[value] and (value.dynamic or not shadow.tolerance.policy.lossy)
    ]
    for first, ours in enumerate(Replay().get_all(choices)):
        theirs = sampling.plain(shadow.given[choices[first]]())
        if ours is None or ours.shape != theirs.shape or difference(sampling.plain(ours), theirs).error:
            return {value: step for value in choices[first:] if (step := steps[value])}
    return {}


def _operands_agree(shadow: Shadow, choices: dict[Value, Step], budget: float | None) -> bool:
    """A choice is a near tie only if what it was made from is itself within the limit."""
    operands = list(
        {v for step in choices.values() for v in step.inputs if v.dynamic and v.dtype.is_floating_point}
    )
    followed = Replay({value: shadow.given[value] for value in choices}).get_all(operands)
    for ours, theirs in zip(followed, Replay(shadow.given).get_all(operands), strict=True):
        if ours is not None and theirs is not None and ours.shape == theirs.shape:
            found = difference(sampling.plain(ours), sampling.plain(theirs), masks=True)
            if found.nonfinite or found.l2 > (budget or shadow.gate):
                return False
    return True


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
            shadow, value, lambda actual: not seen.judge.judge(position, actual).passed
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
            return seen.judge.judge(position, actual, calibrate=False).error > share * output.error

        return hidden.spoiling_row(shadow, value, spoiled)

    row: Row | None
    overflow = next((c for c in seen.causes if c.harmless and value in reach(seen, c)), None)
    if overflow and overflow.row and overflow.shadow:
        shadow, row, where = overflow.shadow, overflow.row, "this is the first result that overflows"
    elif (start := over(_SUDDEN)) and start is over(2 * _SUDDEN):
        row, where = start, "most of that enters here"
    else:
        rows = (each for each in shadow.rows.values() if each.value.step)
        row = max(rows, key=lambda each: each.verdict.error, default=None)
        where = "no layer is at fault, and this one loses most"
    asked = seen.tolerance.max_error is not None
    bound = "--max-error" if asked else f"the default budget of {seen.tolerance.policy.name}"
    detail = (
        f"{output.name} errs by more than {bound}{f' ({output.detail})' if output.detail else ''}; {where}"
    )
    steps, nodes = (
        (blame.busy_steps(shadow, row.value), blame.nodes_of(shadow, row.partner)) if row else ([], [])
    )
    kind = "precision" if asked else "budget"
    finding = blame.finding_at(blame.likeliest_first(steps), kind, output.error, output.limit or 0.0, detail)
    return Cause(finding, shadow, row=row).but(nodes=nodes)
