"""Places the fault of an output that is wrong although every layer agrees."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.precision import FP32
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Given, Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Output
from graphcheck.tensors.convert import dtype_name
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Op


def wrong_form(shadow: Shadow, value: Value, output: Output) -> Cause:
    """Follow a wrong shape or dtype back from an output, to the first row that has it."""
    catalog = shadow.catalog

    def wrong(row: Row) -> bool:
        items = [catalog.items[i] for i in catalog.members[catalog.family[row.partner.index]]]
        if output.kind == "shape":
            views = (
                v for step in row.value.users if step.moves and step.op != "output" for v in step.outputs
            )
            shapes = {row.value.shape, *(view.shape for view in views)}
            return all(item.shape not in shapes and not item.layout for item in items)
        return all(str(item.dtype) != dtype_name(row.value.dtype) for item in items)

    while True:
        roots = [root for root in shadow.operands(value) if root in shadow.rows and root.step]
        if not (earlier := [root for root in roots if wrong(shadow.rows[root])]):
            break
        value = earlier[-1]
    steps = blame.busy_steps(shadow, value) or [s for root in roots for s in blame.busy_steps(shadow, root)]
    finding = blame.finding_at(steps[::-1], output.kind, output.error, 0.0, output.detail)
    if row := shadow.rows.get(value):
        return Cause(finding, shadow, value, row.partner, row).but(nodes=blame.nodes_of(shadow, row.partner))
    return Cause(finding, shadow, value)


def refused(shadow: Shadow, message: str) -> Cause:
    """Name the first step that has no partner, for a graph that stopped with an error."""
    node = shadow.catalog.trace.failed
    alone = shadow.span(*(value for value in shadow.tape.outputs if value not in shadow.rows))
    steps = [step for step in alone if step.outputs[0].dynamic and step.op != "output"]
    steps = [step for step in steps if not _ends_a_sound_layer(shadow, step)] or steps
    if any(item.node == node and Op.SIZED not in item.kind for item in shadow.catalog.items):
        steps = [step for step in steps if not step.moves] or steps
    # A loop that was unrolled too far fails in a node for which the reference has no step at all.
    if (noted := node and shadow.catalog.trace.module_of(node)) and not any(
        s.site.module.startswith(noted) for s in steps
    ):
        steps = [step for step in shadow.steps if step.site.module == noted][-1:] + steps
    finding = blame.finding_at(steps[: blame.MOST_MODULES], "shape", math.inf, 0.0, message)
    return Cause(finding, shadow, steps[0].outputs[0] if steps else None).but(nodes=[node] if node else [])


def is_only_cut_off(cause: Cause) -> bool:
    """Say whether a pair is a guess among what a refusal left unfinished, and no operand of the refusal."""
    if cause.shadow is None or cause.row is None:
        return False
    if cause.row.sure and cause.finding.kind != "shape":  # a pair of two shapes has no values to bear it out
        return False
    catalog = cause.shadow.catalog
    failed = catalog.trace.failed
    pending = [index for index, item in enumerate(catalog.items) if failed and item.node == failed]
    before_it = set(pending)
    while pending:
        fresh = set(catalog.parents[pending.pop()]) - before_it
        before_it |= fresh
        pending += fresh
    return bool(before_it) and cause.row.partner.index not in before_it


def _ends_a_sound_layer(shadow: Shadow, step: Step) -> bool:
    """Say whether a step is the view with which a layer that agrees, such as a Linear, restores its shape."""
    if not (step.moves and step.inputs and step.inputs[0] in shadow.rows):
        return False
    maker = step.inputs[0].step
    is_alone = len(step.inputs[0].users) == 1 and step.outputs[0].shape == blame.known_shape(step.inputs[0])
    return maker is not None and maker.site == step.site and kinds.is_product(maker) and is_alone


def first_jump(shadow: Shadow, value: Value, given: Given, within: float) -> Step | None:
    """Return the step at which the adopted run leaves the one that has adopted only what is `given`."""
    plain, adopted = Replay(given), Replay(shadow.given)
    for step in span([value], ())[0]:
        results = zip(step.outputs, plain.advance(step), adopted.advance(step), strict=True)
        for result, ours, theirs in results:
            if step.moves or result.opaque or result not in shadow.live or result in given or ours is None:
                continue
            theirs = adopted.get(result) if result in shadow.rows else theirs
            if theirs is None or ours.shape != theirs.shape:
                return step
            if difference(sampling.plain(ours), sampling.plain(theirs), masks=True).error > within:
                return step
    return None


def spoiling_row(shadow: Shadow, value: Value, spoiled: Callable[[np.ndarray], bool]) -> Row | None:
    """Bisect on how long a prefix is adopted: the row that spoils the output is where the error begins."""
    before = {v for step in span([value], ())[0] for v in step.outputs}
    rows = sorted((row for v, row in shadow.rows.items() if v in before), key=lambda row: row.value.index)

    def spoils(count: int) -> bool:
        tensor = Replay({row.value: shadow.given[row.value] for row in rows[:count]}).get(value)
        return tensor is None or spoiled(sampling.plain(tensor))

    if not rows or spoils(0) or not spoils(len(rows)):
        return None
    return rows[bisect.bisect_left(range(len(rows) + 1), True, 1, len(rows), key=spoils) - 1]


def amplified(shadow: Shadow, value: Value, output: Output, row: Row) -> Cause:
    """Describe a row that agrees, and whose small error spoils an output."""
    steps, jump = blame.busy_steps(shadow, row.value)[::-1], first_jump(shadow, value, {}, FP32.gate)
    where = f"{jump.op} in {jump.site.module or 'the model'}" if jump and jump not in steps else "a later op"
    detail = (
        f"its own error is only {row.verdict.error:.1e}, but {where} magnifies it into that of {output.name}"
    )
    steps += [jump] if jump else []
    finding = blame.finding_at(steps, output.kind, output.error, output.limit or 0.0, detail)
    return blame.located(Cause(finding, shadow, row.value, row.partner, row))
