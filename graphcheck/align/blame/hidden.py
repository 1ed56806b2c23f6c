"""Places the fault of an output that is wrong or missing, although every layer agrees.

Rows compare values only, each within its own limit. Three faults get past that.

- A wrong shape or dtype holds the right values. It is followed back from the output to its first row.
- A graph that stops with an error leaves nothing to compare. The first step without a partner is blamed.
- An error within one row's limit may be magnified by a later op. The rows are adopted up to some point and
  the rest is replayed; bisecting on that point finds the row. Its invariant is that the output is right with
  the shorter prefix adopted, and spoiled with the longer one.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable

import numpy as np

from graphcheck.align.blame import counterparts
from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.findings import (
    MOST_MODULES,
    finding_at,
    leading_modules,
    moved_to,
    nodes_of,
    with_nodes_and_worst,
)
from graphcheck.align.blame.shapes import known_shape
from graphcheck.align.blame.span_steps import busy_steps
from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.precision import FP32
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Output
from graphcheck.tensors.convert import dtype_name
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Op, Traced


def wrong_form(shadow: Shadow, value: Value, output: Output) -> Cause:
    """Return the cause of an output's wrong shape or dtype, at the first row that has it."""
    is_wrong = _has_wrong_shape if output.kind == "shape" else _has_wrong_dtype
    while True:
        operands = [operand for operand in shadow.operands(value) if operand in shadow.rows and operand.step]
        wrong_operands = [operand for operand in operands if is_wrong(shadow.catalog, shadow.rows[operand])]
        if not wrong_operands:
            break
        value = wrong_operands[-1]

    steps = busy_steps(shadow, value)
    if not steps:  # the value is only handed on, so the steps that made it are blamed
        for operand in operands:
            steps += busy_steps(shadow, operand)
    finding = finding_at(steps[::-1], output.kind, error=output.error, limit=0.0, detail=output.detail)

    row = shadow.rows.get(value)
    if row is None:
        return Cause(finding, shadow, value)
    return Cause(finding, shadow, value, row.partner, row).but(nodes=nodes_of(shadow, row.partner))


def _has_wrong_shape(catalog: Catalog, row: Row) -> bool:
    """Say whether the candidate has a row's tensor in no shape that the reference has it in."""
    shapes = {row.value.shape}
    for step in row.value.users:
        if step.moves and step.op != "output":
            shapes.update(view.shape for view in step.outputs)
    return all(item.shape not in shapes and not item.layout for item in _arrangements(catalog, row))


def _has_wrong_dtype(catalog: Catalog, row: Row) -> bool:
    """Say whether the candidate never has a row's tensor in the reference's dtype."""
    return all(str(item.dtype) != dtype_name(row.value.dtype) for item in _arrangements(catalog, row))


def _arrangements(catalog: Catalog, row: Row) -> list[Traced]:
    """Return a row's partner, and the other tensors that hold the same elements."""
    return [catalog.items[index] for index in catalog.members[catalog.family[row.partner.index]]]


def cause_of_refusal(shadow: Shadow, message: str) -> Cause:
    """Return the cause of the error with which a graph stopped, at the first step that has no partner."""
    steps = _suspects_of_refusal(shadow)
    finding = finding_at(steps[:MOST_MODULES], "shape", error=math.inf, limit=0.0, detail=message)
    cause = Cause(finding, shadow, steps[0].outputs[0] if steps else None)
    failed = shadow.catalog.trace.failed
    if not failed:
        return cause
    cause = cause.but(nodes=[failed])

    # An error in the candidate's own source says by itself where it is; the steps are only what came next.
    raising = counterparts.module_of_node(shadow, failed) if shadow.catalog.trace.has_source else None
    if raising is None or raising == finding.modules[0]:
        return cause
    own_steps = [step for step in steps if step.site.module == raising]
    if own_steps:
        return moved_to(cause, own_steps[0])
    return cause.but(modules=leading_modules([raising, *finding.modules]), op=None)


def _suspects_of_refusal(shadow: Shadow) -> list[Step]:
    """Return the steps for which the refusing node may stand, the likeliest first."""
    trace = shadow.catalog.trace
    missing_outputs = [value for value in shadow.tape.outputs if value not in shadow.rows]
    steps = [
        step for step in shadow.span(*missing_outputs) if step.outputs[0].dynamic and step.op != "output"
    ]
    steps = [step for step in steps if not _ends_a_sound_layer(shadow, step)] or steps

    node_takes_no_sizes = any(
        item.node == trace.failed and Op.SIZED not in item.kind for item in trace.tensors
    )
    if node_takes_no_sizes:  # then it stands for no view
        steps = [step for step in steps if not step.moves] or steps

    # A loop that was unrolled too far fails in a node for which the reference has no step at all.
    noted = trace.module_of(trace.failed) if trace.failed else None
    if noted and not any(step.site.module.startswith(noted) for step in steps):
        steps_of_noted = [step for step in shadow.steps if step.site.module == noted]
        steps = steps_of_noted[-1:] + steps
    return steps


def _ends_a_sound_layer(shadow: Shadow, step: Step) -> bool:
    """Say whether a step is the view with which a layer that agrees, such as a Linear, restores its shape."""
    if not (step.moves and step.inputs):
        return False
    operand = step.inputs[0]
    maker = operand.step
    if operand not in shadow.rows or maker is None:
        return False
    restores_shape = len(operand.users) == 1 and step.outputs[0].shape == known_shape(operand)
    return restores_shape and maker.site == step.site and kinds.is_product(maker)


def is_only_cut_off(cause: Cause) -> bool:
    """Say whether a pair is a guess among what a refusal left unfinished, and no operand of the refusal."""
    if cause.shadow is None or cause.row is None:
        return False
    # A pair of two shapes has no values to bear it out.
    is_a_guess = not cause.row.sure or cause.finding.kind == "shape"
    if not is_a_guess:
        return False
    leading_to_refusal = _leading_to_refusal(cause.shadow.catalog)
    return bool(leading_to_refusal) and cause.row.partner.index not in leading_to_refusal


def _leading_to_refusal(catalog: Catalog) -> set[int]:
    """Return the refusing node's results and all that they depend on; nothing if no node refused."""
    failed = catalog.trace.failed
    if not failed:
        return set()
    pending = [index for index, item in enumerate(catalog.items) if item.node == failed]
    reached = set(pending)
    while pending:
        fresh = set(catalog.parents[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    return reached


def spoiling_row(shadow: Shadow, value: Value, spoiled: Callable[[np.ndarray], bool]) -> Row | None:
    """Return the row whose adoption makes an output `spoiled`, which is where the output's error begins.

    Returns None if the output is spoiled with no row adopted, or is not spoiled with all of them.
    """
    steps, _ = span([value], ())
    upstream: set[Value] = set()
    for step in steps:
        upstream.update(step.outputs)
    rows = [row for row in shadow.rows.values() if row.value in upstream]
    rows.sort(key=lambda row: row.value.index)

    def is_spoiled_by_first(count: int) -> bool:
        adopted = {row.value: shadow.given[row.value] for row in rows[:count]}
        tensor = Replay(adopted).get(value)
        return tensor is None or spoiled(sampling.plain(tensor))

    if not rows or is_spoiled_by_first(0) or not is_spoiled_by_first(len(rows)):
        return None
    counts = range(len(rows) + 1)
    fewest_spoiling = bisect.bisect_left(counts, x=True, lo=1, hi=len(rows), key=is_spoiled_by_first)
    return rows[fewest_spoiling - 1]


def amplified(shadow: Shadow, value: Value, output: Output, row: Row) -> Cause:
    """Return the cause at a row that agrees, and whose small error spoils an output."""
    steps = busy_steps(shadow, row.value)[::-1]
    magnifier = "a later op"
    jump = _first_jump(shadow, value)
    if jump is not None:
        if jump not in steps:
            magnifier = f"{jump.op} in {jump.site.place}"
        steps.append(jump)

    own_error = row.verdict.error
    detail = f"this layer is off by only {own_error:.1e}, but {magnifier} magnifies that in {output.name}"
    finding = finding_at(steps, output.kind, error=output.error, limit=output.limit or 0.0, detail=detail)
    return with_nodes_and_worst(Cause(finding, shadow, row.value, row.partner, row))


def _first_jump(shadow: Shadow, value: Value) -> Step | None:
    """Return the first step on the way to a value at which the adopted run clearly leaves the plain one."""
    plain_run = Replay()
    adopted_run = Replay(shadow.given)
    steps, _ = span([value], ())
    for step in steps:
        results = zip(step.outputs, plain_run.advance(step), adopted_run.advance(step), strict=True)
        for result, plain, adopted in results:
            if step.moves or result.opaque or result not in shadow.live or plain is None:
                continue
            if result in shadow.rows:
                adopted = adopted_run.get(result)
            if adopted is None or plain.shape != adopted.shape:
                return step
            if difference(sampling.plain(plain), sampling.plain(adopted), masks=True).error > FP32.gate:
                return step
    return None
