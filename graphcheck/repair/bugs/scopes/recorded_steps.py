"""Cuts out the smallest scope: the recorded steps that lead to one result.

A tape holds sizes as numbers, and one side of each branch. So steps can stand in for the model's code only if
they are the same on every input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphcheck.reference.model import Case
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.repair.bugs.fault import Fault, has_other_sizes
from graphcheck.repair.bugs.scopes.examples import differing_axes
from graphcheck.repair.bugs.scopes.scope import Replayed, Scope
from graphcheck.repair.surgery import Unfit


def of_steps(fault: Fault, target: Value, others: Sequence[Case]) -> Scope:
    """Return the steps that lead to a target. `others` are further inputs, which show what varies."""
    steps, all_roots = fault.span_to(target)
    dynamic_steps = [step for step in steps if _is_dynamic(step)]
    roots = [value for value in all_roots if value.dynamic]
    if any(step.draws for step in steps) or not all(root in fault.shadow.rows for root in roots):
        raise Unfit("it reads something that the graph does not hold")
    _check_no_branch(fault, steps)
    _check_borders(fault, roots, target)
    axes = _dynamic_axes(fault, steps, roots, others)
    if any(axes) and any(fault.graph_tensor(value).shape != value.shape for value in (*roots, target)):
        raise Unfit("the graph holds its tensors in other shapes")

    *root_tensors, result = Replay().get_all([*roots, target])
    example = []
    for root, tensor in zip(roots, root_tensors, strict=True):
        example.append(tensor.detach().reshape(fault.graph_tensor(root).shape).clone())
    shape = _shape_of_result(fault, target)
    return Scope(
        label=_label(fault, steps),
        module=fault.module,
        function=Replayed(dynamic_steps, roots, target, shape),
        example=tuple(example),
        axes=axes,
        inputs=[fault.graph_tensor(root).name for root in roots],
        outputs={fault.graph_tensor(target).name: result.reshape(shape)},
        steps=steps,
    )


def _is_dynamic(step: Step) -> bool:
    return step.outputs[0].dynamic


def _check_no_branch(fault: Fault, steps: Sequence[Step]) -> None:
    """Raise `Unfit` if the faulty module may have branched on a number that it computed.

    A tape follows a number that Python read into the op that gets it. One that no step gets went elsewhere.
    """
    floats_read: set[Value] = set()
    for step in steps:
        floats_read.update(value for value in step.inputs if value.dtype.is_floating_point)
    for decision in fault.decisions:
        if not floats_read.issuperset(decision.inputs):
            raise Unfit("its module branches on what it computes")


def _check_borders(fault: Fault, roots: Sequence[Value], target: Value) -> None:
    """Raise `Unfit` if the graph has a border in another axis order, or one tensor for operand and result."""
    has_other_order = any(fault.shadow.rows[value].partner.order for value in (*roots, target))
    result_is_an_operand = any(fault.graph_tensor(root) is fault.graph_tensor(target) for root in roots)
    if has_other_order or result_is_an_operand:
        raise Unfit("the graph has no tensor of its own for its result")


def _dynamic_axes(
    fault: Fault, steps: Sequence[Step], roots: Sequence[Value], others: Sequence[Case]
) -> list[set[int]]:
    """Return the axes of each root whose size varies; raise `Unfit` if the steps vary with them."""
    resized_tapes = []
    for case in others:
        if case.tape.steps and has_other_sizes(case, fault.seen.case):
            resized_tapes.append(case.tape)
    for tape in resized_tapes:
        if not _runs_the_same(tape, fault.shadow.tape, first=steps[0].index, last=steps[-1].index):
            raise Unfit("its steps depend on the sizes of the inputs")

    axes = []
    for root in roots:
        dynamic_axes: set[int] = set()
        for tape in resized_tapes:
            dynamic_axes |= differing_axes(tape.values[root.index].shape, root.shape)
        axes.append(dynamic_axes)
    return axes


def _runs_the_same(tape: Tape, like: Tape, *, first: int, last: int) -> bool:
    """Say whether a tape has the same steps as another between two indices, as far as it goes."""
    for step, twin in zip(tape.steps[first : last + 1], like.steps[first : last + 1], strict=False):
        if step.op != twin.op or repr(step.call) != repr(twin.call):
            return False
        if _shapes_of_constants(step) != _shapes_of_constants(twin):
            return False
    return True


def _shapes_of_constants(step: Step) -> list[tuple[int, ...]]:
    return [value.shape for value in (*step.inputs, *step.outputs) if not value.dynamic]


def _shape_of_result(fault: Fault, target: Value) -> tuple[int, ...]:
    """Return the shape that the graph's later nodes expect, unless that shape is itself wrong."""
    in_graph = fault.graph_tensor(target).shape
    if fault.finding.kind != "shape" and math.prod(in_graph) == target.size:
        return in_graph
    return target.shape


def _label(fault: Fault, steps: Sequence[Step]) -> str:
    """Return what the report calls some steps: the ops that are exported, and those that become constants."""
    computing = [step for step in steps if not step.moves]
    exported_ops = _listed_ops([step for step in computing if _is_dynamic(step)])
    folded_ops = _listed_ops([step for step in computing if not _is_dynamic(step)])
    label = f"the recorded {exported_ops or steps[-1].op} of {fault.place}"
    if folded_ops:
        label += f" ({folded_ops} computed by torch)"
    return label


def _listed_ops(steps: Sequence[Step]) -> str:
    return ", ".join(dict.fromkeys(step.op for step in steps))
