"""Finds where the NaN in one of the reference's own outputs starts."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape, Value, span


def origin_of_nan(tape: Tape, output: Value) -> str:
    """Name the input, weight or op from which an output has its NaN.

    It goes back from the output, so a NaN that the model masks out on the way is not named.
    """
    with_nan, with_infinity = _nonfinite_values(output)
    value = output
    while value.step is not None:
        spoiled = [operand for operand in value.step.inputs if operand in with_nan]
        if not spoiled:
            break
        value = spoiled[0]

    step = value.step
    if step is None:
        return _name_of_leaf(tape, value)
    place = f"{step.op} in {step.site.place}"
    if step.site.source:
        place += f" ({step.site.source})"
    if with_infinity.intersection(step.inputs):
        place += ", which gets infinite values"
    return place


def _nonfinite_values(output: Value) -> tuple[set[Value], set[Value]]:
    """Return the values on the way to an output that hold NaN, and those that hold an infinity."""
    with_nan: set[Value] = set()
    with_infinity: set[Value] = set()

    def note(value: Value, tensor: Any) -> None:
        can_be_nonfinite = value.dtype.is_floating_point or value.dtype.is_complex
        if tensor is None or value.opaque or not can_be_nonfinite:
            return
        array = sampling.plain(tensor)
        if np.isnan(array).any():
            with_nan.add(value)
        if np.isinf(array).any():
            with_infinity.add(value)

    steps, leaves = span([output], ())
    for leaf in leaves:
        note(leaf, leaf.data)
    replay = Replay()
    for step in steps:
        for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
            note(value, tensor)
    return with_nan, with_infinity


def _name_of_leaf(tape: Tape, leaf: Value) -> str:
    if leaf in tape.inputs:
        return f"the input {leaf.name}"
    if leaf.name:
        return f"the weight {leaf.name}"
    return f"a constant that {leaf.users[0].site.place} reads"
