"""Explains an output that is wrong although every layer agrees."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from graphcheck.align import blame, kinds, sampling
from graphcheck.align.blame import Cause
from graphcheck.align.replay import Replay
from graphcheck.align.shadow import Row, Shadow
from graphcheck.align.tape import Step, Value, span
from graphcheck.results import Output
from graphcheck.tensors.convert import dtype_name
from graphcheck.tensors.metrics import difference, is_exact, worst_element

_JUMP = 1e-3


def wrong_form(shadow: Shadow, value: Value, output: Output) -> Cause:
    """Follow a wrong shape or dtype back from an output, to the first row that has it."""
    candidates = shadow.candidates

    def wrong(row: Row) -> bool:
        items = [candidates.items[i] for i in candidates.members[candidates.family[row.partner.index]]]
        if output.kind == "shape":
            views = (
                v for step in row.value.users if step.moves and step.op != "output" for v in step.outputs
            )
            shapes = {row.value.shape, *(view.shape for view in views)}
            return all(item.shape not in shapes and not item.layout for item in items)
        return all(str(item.dtype) != dtype_name(row.value.dtype) for item in items)

    while True:
        roots = [root for root in span([value], shadow.given)[1] if root in shadow.rows and root.step]
        if not (earlier := [root for root in roots if wrong(shadow.rows[root])]):
            break
        value = earlier[-1]
    steps = blame.busy_steps(shadow, value) or [s for root in roots for s in blame.busy_steps(shadow, root)]
    finding = blame.finding_at(steps[::-1], output.kind, output.error, 0.0, output.detail)
    row = shadow.rows.get(value)
    if row is None:
        return Cause(finding, shadow, value)
    nodes = candidates.nodes(candidates.span(row.partner.index)[0])
    return Cause(dataclasses.replace(finding, nodes=nodes), shadow, value, row.partner, row)


def refused(shadow: Shadow, node: str | None, message: str) -> Cause:
    """Name the first step that has no partner, for a graph that stopped with an error."""
    alone = span([v for v in shadow.tape.outputs if v not in shadow.rows], shadow.given)[0]
    steps = [step for step in alone if step.outputs[0].dynamic and step.op != "output"]
    failed = next((i for i, item in enumerate(shadow.candidates.items) if item.node == node), None)
    if failed is not None and shadow.candidates.items[failed].op not in (
        "Reshape",
        "Squeeze",
        "Split",
        "Expand",
    ):
        steps = [step for step in steps if not step.moves] or steps
    finding = blame.finding_at(steps[:3], "shape", math.inf, 0.0, message)
    return Cause(
        dataclasses.replace(finding, nodes=[node] if node else []),
        shadow,
        steps[0].outputs[0] if steps else None,
    )


def first_jump(shadow: Shadow, value: Value) -> tuple[Step, bool] | None:
    """Return the step at which the adopted run leaves the plain one, and whether noise flipped it."""
    plain, adopted = Replay(), Replay(shadow.given)
    for step in span([value], ())[0]:
        for result, ours, theirs in zip(
            step.outputs, plain.advance(step), adopted.advance(step), strict=True
        ):
            if step.moves or result.opaque or result not in shadow.live or ours is None:
                continue
            row = shadow.rows.get(result)
            theirs = adopted.get(result) if row else theirs
            if theirs is None or ours.shape != theirs.shape:
                return step, kinds.is_discrete(step)
            left = sampling.plain(ours)
            if difference(left, sampling.plain(theirs), masks=True).error > (
                0 if is_exact(left.dtype) else _JUMP
            ):
                return step, kinds.is_discrete(step) or bool(row and row.verdict.excuse)
    return None


def amplified(
    shadow: Shadow, value: Value, output: Output, fails: Callable[[np.ndarray], bool], jump: Step | None
) -> Cause | None:
    """Bisect on how long a prefix is adopted: the row that spoils the output is where the error begins."""
    before = {v for step in span([value], ())[0] for v in step.outputs}
    rows = sorted((row for v, row in shadow.rows.items() if v in before), key=lambda row: row.value.index)

    def spoils(count: int) -> bool:
        tensor = Replay({row.value: shadow.given[row.value] for row in rows[:count]}).get(value)
        return tensor is None or fails(sampling.plain(tensor))

    if not rows or spoils(0) or not spoils(len(rows)):
        return None
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if spoils(middle) else (middle, high)
    row = rows[low]
    steps = blame.busy_steps(shadow, row.value)[::-1]
    where = f"{jump.op} in {jump.site.module or 'the model'}" if jump and jump not in steps else "a later op"
    detail = (
        f"its own error is only {row.verdict.error:.1e}, but {where} magnifies it into that of {output.name}"
    )
    finding = blame.finding_at(
        [*steps, *([jump] if jump else [])], output.kind, output.error, output.limit or 0.0, detail
    )
    cause = Cause(finding, shadow, row.value, row.partner, row)
    nodes = shadow.candidates.nodes(shadow.candidates.span(row.partner.index)[0])
    arrays = cause.arrays()
    cause.update(nodes=nodes, worst=arrays and worst_element(*arrays))
    return cause
