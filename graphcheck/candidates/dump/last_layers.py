"""Guesses which of a dump's last results is an output of the model that has found no partner.

The idea: no later layer can confirm a fault in the last one. That its result is the model's output has to,
and most dumps do not say so. A result without a partner is taken for such an output by its place in the dump
and by its shape.

The invariant: each result is taken for one output at most. An unmarked result of another shape is taken only
if it cannot be a step on the output's way, so that a dump that was merely cut short is not blamed.
"""

from __future__ import annotations

import math
import operator

import numpy as np

from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.dump.outputs import source_of
from graphcheck.dumps.dump import Dump
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import as_real, is_exact

_ROUNDED_COPY = 0.02  # of a tensor's norm, which rounding to 8 bits changes by less


def guessed_outputs(shadow: Shadow, dump: Dump, matched: set[str]) -> dict[int, str]:
    """Return the dump's name for each output, by position; nothing unless one of them is a new guess.

    `matched` names the dump's tensors that have a partner, or repeat one.
    """
    spare = _SpareResults(shadow, dump, matched)
    known = {}
    guessed = {}
    for position, output in enumerate(shadow.tape.outputs):
        source = source_of(shadow, output)
        row = shadow.rows.get(source)
        if row is None:
            name = spare.take_for(output)
            if name:
                guessed[position] = name
        elif row.partner.order is None and source.shape == output.shape:
            known[position] = shadow.catalog.items[row.partner.index].name
    if not guessed:
        return {}
    return dict(sorted((known | guessed).items()))


class _SpareResults:
    """The results that an alignment leaves over: the dump's marked outputs, or else any, the last first."""

    def __init__(self, shadow: Shadow, dump: Dump, matched: set[str]) -> None:
        self._shadow = shadow
        self._marked = dump.outputs
        self._results = [entry.name for entry in dump.results if entry.load]

        index_of = shadow.catalog.position
        self._last_matched = max((index_of[name] for name in self._results if name in matched), default=-1)
        self._aligned_steps = {step for value in shadow.rows for step in shadow.span(value)}

        explained = matched | (dump.steps_towards(matched) - set(self._marked))
        offered = self._marked or self._results[::-1]
        self._names = [name for name in offered if name in index_of and name not in explained]

    def take_for(self, output: Value) -> str | None:
        """Return the name of the first result that may be an output, which is then spare no more."""
        for name in self._names:
            if self._may_be(name, output):
                self._names.remove(name)
                return name
        return None

    def _may_be(self, name: str, output: Value) -> bool:
        if name in self._marked:
            return True
        shadow = self._shadow
        index = shadow.catalog.position[name]
        if index <= self._last_matched:
            return self._may_be_an_earlier_head(index, output)
        if shadow.catalog.fits(index, output.shape):
            return True
        ends_the_dump = name == self._results[-1]
        if ends_the_dump and _can_only_be_the_last_layer(shadow, index, output):
            return True
        return _is_resized_on_one_axis(shadow, index, output)

    def _may_be_an_earlier_head(self, index: int, output: Value) -> bool:
        """Say whether a tensor may be one of several heads, which ends before the others do."""
        source = source_of(self._shadow, output)
        if source.step in self._aligned_steps:  # an output that a later layer bears out is no head
            return False
        follows_its_operands = index > max(self._shadow.roots(source), default=-1)
        return follows_its_operands and self._shadow.catalog.fits(index, output.shape)


def _is_resized_on_one_axis(shadow: Shadow, index: int, output: Value) -> bool:
    """Say whether a tensor differs from an output in one axis, and fits nothing else in its one layer."""
    catalog = shadow.catalog
    shape = catalog.items[index].shape
    if len(shape) != len(output.shape) or sum(map(operator.ne, shape, output.shape)) != 1:
        return False
    steps = shadow.span(output)
    if kinds.count_products(steps) > 1:  # more than one layer was left to run
        return False
    for step in steps:
        for value in (*step.inputs, *step.outputs):
            if value.dynamic and catalog.fits(index, value.shape):
                return False
    return True


def _can_only_be_the_last_layer(shadow: Shadow, index: int, output: Value) -> bool:
    """Say whether the tensor that ends a dump is the last layer's, whatever its size.

    All that the layer reads has been found, so a dump that was cut short could only end with a step on the
    layer's way: one of its own results, a copy of an operand, or a scale.
    """
    tensor = shadow.catalog.items[index]
    steps = shadow.span(output)
    busy = [step for step in steps if not step.moves and step.outputs[0].dynamic]
    may_be_a_scale = math.prod(tensor.shape) < 2
    is_another_kind_of_number = is_exact(tensor.dtype) == output.dtype.is_floating_point
    if not busy or may_be_a_scale or is_another_kind_of_number:
        return False

    # Any other op may be taken apart into reductions, which drop an axis.
    starts_with_its_product = kinds.is_product(busy[0]) and kinds.count_products(steps) == 1
    is_lone_op = len(busy) == 1 and len(tensor.shape) == len(output.shape)
    if not (starts_with_its_product or is_lone_op):
        return False
    return not _fits_a_result(shadow, index, busy) and not _copies_an_operand(shadow, index, busy)


def _fits_a_result(shadow: Shadow, index: int, steps: list[Step]) -> bool:
    return any(shadow.catalog.fits(index, value.shape) for step in steps for value in step.outputs)


def _copies_an_operand(shadow: Shadow, index: int, steps: list[Step]) -> bool:
    tensor = shadow.catalog.items[index]
    operands = [value for step in steps for value in step.inputs]
    for operand in Replay(shadow.given).get_all(operands):
        if operand is not None and _has_the_elements_of(tensor.read(), sampling.plain(operand)):
            return True
    return False


def _has_the_elements_of(array: np.ndarray, operand: np.ndarray) -> bool:
    """Say whether an array has an operand's elements, in any order, rounded or padded with zeros."""
    operand_norm = _norm(operand)
    return array.size >= operand.size and abs(_norm(array) - operand_norm) <= _ROUNDED_COPY * operand_norm


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(as_real(array).ravel()))
