"""Finds the step at which an export froze a Python number, from the tapes of two inputs.

A frozen size often does its harm elsewhere: a view gives a wrong shape that later layers carry along, or a
table of the old length meets a longer tensor in another module. But the step that took the number has other
arguments on the two tapes, and the graph shows what that step gives with those of the first.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.reference import kinds, sampling
from graphcheck.reference.calls import Slot
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step, Tape, Value, span
from graphcheck.tensors.trace import Op

_VIEWS = ("view", "unsafe_view")
_AS_STRIDES_REQUIRE = (*_VIEWS, "clone", "expand", "alias", "t", "as_strided", "reshape_alias")


def relocated(cause: Cause, first: Tape) -> Cause:
    """Return a fault at the step that froze a number, if one is shown to. The graph is right on `first`."""
    if cause.shadow is None or cause.value is None:
        return cause
    search = _Search(cause, cause.shadow, cause.row.value if cause.row else cause.value, first)
    step = search.frozen_view() or search.frozen_in_the_span()
    branch = search.on_another_branch()
    if branch and (step is None or branch.index < step.index):  # later sizes follow from the branch
        return blame.moved_to(cause, branch)
    if step is None:
        return cause
    step = search.read_for(step) or step
    if kinds.made_outside(step):
        what = "what the model makes outside torch"
    elif kinds.reads_number(step):
        what = "a number that Python reads"
    else:
        what = f"a number that {step.op} takes"
    hint = f"{what} here was frozen at export, and holds for that sample only"
    return blame.moved_to(cause, step).but(hint=hint)


class _Search:
    def __init__(self, cause: Cause, shadow: Shadow, value: Value, first: Tape) -> None:
        self._cause = cause
        self._shadow = shadow
        before = first.by_turn()
        self._twins = {step: before[turn] for turn, step in shadow.tape.by_turn().items() if turn in before}
        self._lines = {(step.site, step.op) for step in first.steps}
        self._value = value
        items, failed = shadow.catalog.items, shadow.catalog.trace.failed
        self._refusing = next((item for item in items if failed and item.node == failed), None)

    def frozen_view(self) -> Step | None:
        """Return the first view that the graph takes with the old sizes, or that refuses them."""
        known = {value.shape for value in self._shadow.tape.values}
        strange = {item.shape for item in self._shadow.catalog.items if item.role == "result"} - known
        steps = self._shadow.steps if self._refusing else span([self._value], ())[0]
        for step in steps:
            if step.name not in _VIEWS or not self._takes_other_numbers(step) or _serves_a_product(step):
                continue
            operand = step.inputs[0]
            try:
                shape = self._twins[step].run([torch.empty(operand.shape, device="meta")], False)[0].shape
            except RuntimeError:  # the old sizes do not fit, and the graph's own view must then refuse too
                if self._refuses_to_arrange(operand.shape):
                    return step
            else:
                if tuple(shape) in strange:
                    return step
        return None

    def frozen_in_the_span(self) -> Step | None:
        """Return the first step of the faulty span whose old numbers give what the graph has."""
        for step in self._shadow.span(self._value):
            if step.call is None or step.name in _VIEWS:
                continue
            if any(isinstance(leaf, Slot) and leaf.scalar for leaf in step.call.args):
                return step  # it takes a number that the model made of a tensor, as with item()
            if self._takes_other_data(step):
                return step
            if self._takes_other_numbers(step) and (
                self._left_its_table(step) or self._agrees_as_before(step)
            ):
                return step
        return None

    def read_for(self, taker: Step) -> Step | None:
        """Return the step that took a step's new number out of a tensor which the graph does not compute."""
        twin = self._twins.get(taker)
        if twin is None or not (taker.call and twin.call):
            return None
        new = _whole_numbers(taker) - _whole_numbers(twin)
        for step in filter(kinds.reads_number, self._shadow.tape.steps[: taker.index]):
            source = step.inputs[0]
            if source.dynamic and source not in self._shadow.rows:
                number = Replay().get(source)
                if number is not None and number.item() in new:
                    return step
        return None

    def on_another_branch(self) -> Step | None:
        """Return the faulty span's first step that the first input did not reach, unless it is blamed."""
        blamed = self._cause.finding.modules[0]
        new = [step for step in self._shadow.span(self._value) if (step.site, step.op) not in self._lines]
        # torch copies and views as an input's strides require, which is no branch of the model's.
        new = [step for step in new if step.name not in _AS_STRIDES_REQUIRE and step.op != "output"]
        return None if not new or new[0].site.module == blamed else new[0]

    def _takes_other_numbers(self, step: Step) -> bool:
        twin = self._twins.get(step)
        return twin is not None and repr(step.call) != repr(twin.call)

    def _takes_other_data(self, step: Step) -> bool:
        """Say whether a step takes in a tensor that Python made otherwise this time."""
        twin = self._twins.get(step)
        if twin is None or not (kinds.made_outside(step) and kinds.made_outside(twin)):
            return False
        return not torch.equal(step.inputs[0].data, twin.inputs[0].data)

    def _refuses_to_arrange(self, shape: tuple[int, ...]) -> bool:
        if self._refusing is None or Op.SIZED not in self._refusing.kind or not self._refusing.parents:
            return False
        catalog = self._shadow.catalog
        operand = catalog.position.get(self._refusing.parents[0])
        return operand is not None and catalog.items[operand].shape == shape

    def _left_its_table(self, step: Step) -> bool:
        """Say whether a step makes a table without the data, which the graph still has at its old size."""
        if step.outputs[0].dynamic:
            return False
        while later := [u for u in step.outputs[0].users if u.outputs and not u.outputs[0].dynamic]:
            step = later[0]
        twin = self._twins.get(step)
        if twin is None or twin.outputs[0].size == step.outputs[0].size:
            return False
        return twin.outputs[0].size in self._sizes_read()

    def _sizes_read(self) -> set[int]:
        """Return the sizes of what the faulty nodes read."""
        catalog = self._shadow.catalog
        if self._refusing is not None:
            read = [
                catalog.position[name] for name in self._refusing.parents or () if name in catalog.position
            ]
        elif self._cause.row is not None:
            inside, starts = catalog.span(self._cause.row.partner.index)
            read = [*inside, *starts]
        else:
            read = []
        return {math.prod(catalog.items[index].shape) for index in read}

    def _agrees_as_before(self, step: Step) -> bool:
        """Say whether the faulty row agrees once a step gets the numbers that it had on the first tape."""
        row, shadow = self._cause.row, self._shadow
        if row is None:
            return False
        given = {value: read for value, read in shadow.given.items() if value is not row.value}
        tensor = Replay(given, _AsBefore(step, self._twins[step])).get(row.value)
        if tensor is None or tuple(tensor.shape) != row.partner.shape:
            return False
        return shadow.judge(row.value, sampling.plain(tensor), row.partner).passed


class _AsBefore(ReplayMode):
    """Runs one step as its twin."""

    def __init__(self, step: Step, twin: Step) -> None:
        self._step = step
        self._twin = twin

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        return (self._twin if step is self._step else step).run(tensors, False)


def _whole_numbers(step: Step) -> set[int]:
    return {leaf for leaf in tree_leaves(step.call.args) if type(leaf) is int}


def _serves_a_product(step: Step) -> bool:
    """torch flattens the batch before a product and restores it after, and no graph has those views."""
    neighbours = [step.inputs[0].step, *step.outputs[0].users]
    return any(other and kinds.is_product(other) and other.site == step.site for other in neighbours)
