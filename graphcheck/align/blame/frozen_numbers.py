"""Finds the step at which an export froze a Python number, from the tapes of two inputs.

The idea: a frozen size often does its harm elsewhere. A view gives a wrong shape that later layers carry
along, or a table of the old length meets a longer tensor in another module. But the step that took the number
has other arguments on the two tapes, and the graph shows what that step gives with those of the first.

The invariant: other arguments alone move no fault, since each dynamic size gives a step other arguments. The
graph must show the old ones, unless Python took the number out of a tensor or made the tensor itself.

A step's *twin* is the step that the same line ran, in the same turn, on the first input.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.findings import frozen_hint, moved_to
from graphcheck.align.blame.frozen_branches import with_frozen_branch
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference import kinds, sampling
from graphcheck.reference.calls import Slot
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step, Tape, Value, span
from graphcheck.tensors.trace import Op, Trace, Traced

_VIEWS = ("view", "unsafe_view")
# torch copies and views as an input's strides require, which is no branch of the model's.
_DEPEND_ON_STRIDES = (*_VIEWS, "clone", "expand", "alias", "t", "as_strided", "reshape_alias")


def moved_to_frozen_number(cause: Cause, first: Tape) -> Cause:
    """Return a fault at the step that froze a number, if one is shown to. The graph is right on `first`."""
    if cause.shadow is None or cause.value is None:
        return cause
    faulty = cause.row.value if cause.row else cause.value
    search = _FrozenStepSearch(cause.shadow, faulty, cause.row, first)
    frozen = search.frozen_view() or search.frozen_in_span()

    branch = _first_new_step(cause.shadow.span(faulty), first)
    if branch is not None and branch.site.module != cause.finding.modules[0]:
        # The sizes that come after a branch follow from it.
        is_branch_first = frozen is None or branch.index < frozen.index
        if is_branch_first:
            return with_frozen_branch(moved_to(cause, branch), first)
    if frozen is None:
        return with_frozen_branch(cause, first)

    culprit = search.source_of_number(frozen) or frozen
    return moved_to(cause, culprit).but(hint=frozen_hint(_what_was_frozen(culprit), cause.shadow))


def _first_new_step(steps: list[Step], first: Tape) -> Step | None:
    """Return the first of these steps that lies on a branch which the first input did not take."""
    reached = {(step.site, step.op) for step in first.steps}
    for step in steps:
        is_models_own = step.name not in _DEPEND_ON_STRIDES and step.op != "output"
        if is_models_own and (step.site, step.op) not in reached:
            return step
    return None


def _what_was_frozen(step: Step) -> str:
    if kinds.made_outside(step):
        return "what the model makes outside torch"
    if kinds.reads_number(step):
        return "a number that Python reads"
    return f"a number that {step.op} takes"


class _FrozenStepSearch:
    """Compares the steps that lead to one faulty value with their twins."""

    def __init__(self, shadow: Shadow, faulty: Value, row: Row | None, first: Tape) -> None:
        self._shadow = shadow
        self._faulty = faulty
        self._row = row
        self._twins = _twins_on(first, of=shadow.tape)
        self._refused = _result_of_failed_node(shadow.catalog.trace)

    def frozen_view(self) -> Step | None:
        """Return the first view that the graph takes with the old sizes, or that refuses them."""
        reference_shapes = {value.shape for value in self._shadow.tape.values}
        graph_shapes = {item.shape for item in self._shadow.catalog.items if item.role == "result"}
        only_in_graph = graph_shapes - reference_shapes

        if self._refused is None:
            steps, _ = span([self._faulty], ())
        else:
            steps = self._shadow.steps
        for step in steps:
            if step.name not in _VIEWS or not self._takes_other_numbers(step) or _serves_a_product(step):
                continue
            operand_shape = step.inputs[0].shape
            old_shape = _shape_viewed_by(self._twins[step], operand_shape)
            if old_shape is None:  # the old sizes do not fit, and the graph's own view must then refuse too
                if self._refused_to_reshape(operand_shape):
                    return step
            elif old_shape in only_in_graph:
                return step
        return None

    def frozen_in_span(self) -> Step | None:
        """Return the first step of the faulty span whose old numbers give what the graph has."""
        for step in self._shadow.span(self._faulty):
            if step.call is None or step.name in _VIEWS:
                continue
            if _takes_number_from_tensor(step) or self._takes_other_data(step):
                return step
            if not self._takes_other_numbers(step):
                continue
            if self._graph_has_old_table(step) or self._agrees_with_old_numbers(step):
                return step
        return None

    def source_of_number(self, taker: Step) -> Step | None:
        """Return the step that took a step's new number out of a tensor which the graph does not compute."""
        twin = self._twins.get(taker)
        if twin is None or not taker.call or not twin.call:
            return None
        new_numbers = _whole_numbers(taker) - _whole_numbers(twin)
        for step in self._shadow.tape.steps[: taker.index]:
            if not kinds.reads_number(step):
                continue
            source = step.inputs[0]
            if source.dynamic and source not in self._shadow.rows:
                number = Replay().get(source)
                if number is not None and number.item() in new_numbers:
                    return step
        return None

    def _takes_other_numbers(self, step: Step) -> bool:
        """Say whether a step has a twin, and other Python arguments than that."""
        twin = self._twins.get(step)
        return twin is not None and repr(step.call) != repr(twin.call)

    def _takes_other_data(self, step: Step) -> bool:
        """Say whether a step takes in a tensor that Python made with other elements this time."""
        twin = self._twins.get(step)
        if twin is None or not (kinds.made_outside(step) and kinds.made_outside(twin)):
            return False
        return not torch.equal(step.inputs[0].data, twin.inputs[0].data)

    def _refused_to_reshape(self, shape: tuple[int, ...]) -> bool:
        """Say whether the graph stopped at a node that takes sizes, on an operand of this shape."""
        refused = self._refused
        if refused is None or Op.SIZED not in refused.kind or not refused.parents:
            return False
        catalog = self._shadow.catalog
        operand = catalog.position.get(refused.parents[0])
        return operand is not None and catalog.items[operand].shape == shape

    def _graph_has_old_table(self, step: Step) -> bool:
        """Say whether a step makes a table without the data, which the graph still has at its old size."""
        if step.outputs[0].dynamic:
            return False
        last = _last_step_of_table(step)
        twin = self._twins.get(last)
        if twin is None:
            return False
        old_size = twin.outputs[0].size
        return old_size != last.outputs[0].size and old_size in self._sizes_read_by_faulty_nodes()

    def _sizes_read_by_faulty_nodes(self) -> set[int]:
        """Return the sizes of the refusing node's operands or, without one, of the faulty span's tensors."""
        catalog = self._shadow.catalog
        if self._refused is not None:
            operands = self._refused.parents or ()
            indices = [catalog.position[name] for name in operands if name in catalog.position]
        elif self._row is not None:
            inside, starts = catalog.span(self._row.partner.index)
            indices = inside + starts
        else:
            indices = []
        return {math.prod(catalog.items[index].shape) for index in indices}

    def _agrees_with_old_numbers(self, step: Step) -> bool:
        """Say whether the faulty row agrees once a step gets the numbers that it had on the first tape."""
        row = self._row
        if row is None:
            return False
        operands = {value: read for value, read in self._shadow.given.items() if value is not row.value}
        tensor = Replay(operands, _WithOldNumbers(step, self._twins[step])).get(row.value)
        if tensor is None or tuple(tensor.shape) != row.partner.shape:
            return False
        return self._shadow.judge(row.value, sampling.plain(tensor), row.partner).passed


class _WithOldNumbers(ReplayMode):
    """Runs one step as its twin, and the others as recorded."""

    def __init__(self, step: Step, twin: Step) -> None:
        self._step = step
        self._twin = twin

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        return super().run(self._twin if step is self._step else step, tensors)


def _twins_on(first: Tape, *, of: Tape) -> dict[Step, Step]:
    """Return the twin on the `first` tape of each step that has one."""
    first_steps = first.by_turn()
    return {step: first_steps[turn] for turn, step in of.by_turn().items() if turn in first_steps}


def _result_of_failed_node(trace: Trace) -> Traced | None:
    """Return the tensor that a node should have made, if one refused its operands."""
    if trace.failed:
        for item in trace.tensors:
            if item.node == trace.failed:
                return item
    return None


def _shape_viewed_by(view: Step, operand_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape that a view makes of an operand of this shape; None if its sizes do not fit."""
    try:
        results = ReplayMode().run(view, [torch.empty(operand_shape, device="meta")])
    except RuntimeError:
        return None
    return tuple(results[0].shape)


def _last_step_of_table(step: Step) -> Step:
    """Follow a result that is made without the data, to the last step before it meets the data."""
    while True:
        readers = [user for user in step.outputs[0].users if user.outputs and not user.outputs[0].dynamic]
        if not readers:
            return step
        step = readers[0]


def _takes_number_from_tensor(step: Step) -> bool:
    """Say whether a step takes a number that the model made of a tensor, as with `item()`."""
    return any(isinstance(argument, Slot) and argument.scalar for argument in step.call.args)


def _whole_numbers(step: Step) -> set[int]:
    """Return the integers among a step's arguments, without the truth values."""
    return {leaf for leaf in tree_leaves(step.call.args) if type(leaf) is int}


def _serves_a_product(view: Step) -> bool:
    """Say whether a view flattens the batch before a product, or restores it after.

    torch adds those views by itself, and no graph has them.
    """
    neighbours = [view.inputs[0].step, *view.outputs[0].users]
    return any(step and kinds.is_product(step) and step.site == view.site for step in neighbours)
