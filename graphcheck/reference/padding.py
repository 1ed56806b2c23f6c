"""Which positions of an output are padding, known from what the model does with a mask.

A mask is an input with two values. One of them marks padding if, at a position that has it, the model hides
what is there from all other positions, which do see it under the other value. A length for each row is tried
in the same way. Names play no part, and a model that lets padding leak has none: all of its positions count.
So do those of a model that also hides the others from such a position, or puts a weight there, as for a
query: it has said what is to be there.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from graphcheck.errors import GraphcheckError
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.tensors.metrics import as_real, is_exact

Inputs = Mapping[str, np.ndarray]
Rows = tuple[int, int]  # the batch and the length
Run = Callable[[Inputs], list[np.ndarray]]  # the model's outputs on these inputs; its refusal is an error

_PLACE = 1  # the position that is tried: a causal model has one before it, and the others after it
_SHORTEST = _PLACE + 2
_HIDDEN = 1e-3  # of how far a position moves the others when they see it; rounding moves them far less
# Steps whose result is still the mask, in another type, layout or polarity.
_RESTATING = re.compile(
    r"to_copy|cast|(bitwise_|logical_)?not|r?sub|eq|equal|ne|[gl][te]|unsqueeze|expand|reshape"
)
# Steps that can put another operand where a mask says.
_PLACING = re.compile(r"where|mul|embedding|gather|index_put|masked_scatter|lerp")


class _Moved(NamedTuple):
    """How far one output moved when the input at one position was changed."""

    there: float  # at the position that is tried
    elsewhere: float


class _Reading(NamedTuple):
    """One way in which an input may mark padding."""

    mark: float | None  # a mask's value for it; None for lengths
    keeping: np.ndarray  # the input that keeps every position
    hiding: np.ndarray  # the one that hides the position that is tried, and keeps the one before


class Padding:
    """What each mask of one model does. Finding out takes a few runs, on the first padded sample."""

    def __init__(self) -> None:
        # For a set of inputs and one of them: how it marks padding, for each output that has any.
        self._marks: dict[tuple[tuple[str, ...], str], dict[int, float | None]] = {}

    def counted(
        self, position: int, shape: tuple[int, ...], inputs: Inputs, run: Run, filled: Callable[[], set[str]]
    ) -> np.ndarray:
        """Return False at the padded elements of an output of this shape. `filled` inputs mark none."""
        if len(shape) < 2 or shape[1] < _SHORTEST:
            return np.ones(shape, bool)
        rows = shape[0], shape[1]
        for path, array in inputs.items():
            if not (readings := _readings(array, rows)) or path in filled():
                continue
            key = tuple(inputs), path
            if key not in self._marks:
                self._marks[key] = _marks_of(path, readings, rows, inputs, run)
            if position in self._marks[key]:
                kept = _kept(array, self._marks[key][position], rows)
                kept |= ~kept.any(axis=1, keepdims=True)  # what a model makes of nothing is read too
                return np.broadcast_to(kept.reshape(rows + (1,) * (len(shape) - 2)), shape)
        return np.ones(shape, bool)


def placing_weights(tape: Tape) -> set[str]:
    """Return the inputs that say where the model puts a weight."""
    restated = {value: value.name for value in tape.inputs}
    found = set()
    for step in tape.steps:
        operands = [value for value in step.inputs if value.dynamic]
        paths = [restated[value] for value in operands if value in restated]
        if _PLACING.fullmatch(step.name) and any(map(_is_weight, step.inputs)):
            found.update(paths)
        elif len(paths) == len(operands) == 1 and _restates(step):
            restated.update(dict.fromkeys(step.outputs, paths[0]))
    return found


def _restates(step: Step) -> bool:
    return step.moves or bool(_RESTATING.fullmatch(step.name))


def _is_weight(value: Value) -> bool:
    """A vector or table of the model's, or a view of one. A single number is a fill."""
    while value.step and value.step.inputs and _restates(value.step):
        value = value.step.inputs[0]
    is_the_models = value.step is None and bool(value.name) and not value.dynamic
    return is_the_models and value.dtype.is_floating_point and value.size > 1


def _readings(array: np.ndarray, rows: Rows) -> list[_Reading]:
    """Return the ways in which an input may mark some positions of [batch, length] as padding."""
    batch, length = rows
    are_lengths = array.shape == (batch,) and array.dtype.kind in "iu"
    if are_lengths and 0 <= array.min() < length and _SHORTEST <= array.max() <= length:
        # It may be an index instead, which stays in its table if no value is larger than the sample's.
        return [_Reading(None, np.full_like(array, array.max()), np.full_like(array, _PLACE))]

    # Any axes between a mask's first and last are only for broadcasting.
    is_mask = array.ndim > 1 and (array.shape[0], array.shape[-1]) == rows and array.size == batch * length
    if not is_mask or (values := np.unique(array)).size != 2:
        return []
    readings = []
    for mark, keep in (values, values[::-1]):
        keeping = np.full_like(array, keep)
        hiding = keeping.copy()
        hiding[..., _PLACE] = mark
        readings.append(_Reading(float(mark), keeping, hiding))
    return readings


def _kept(array: np.ndarray, mark: float | None, rows: Rows) -> np.ndarray:
    return np.arange(rows[1]) < array[:, None] if mark is None else array.reshape(rows) != mark


def _marks_of(
    path: str, readings: list[_Reading], rows: Rows, inputs: Inputs, run: Run
) -> dict[int, float | None]:
    """Return how an input marks padding, for each output that has any."""
    contents = [other for other, array in inputs.items() if other != path and array.shape[:2] == rows]
    contents.sort(key=lambda other: -np.unique(inputs[other]).size)  # tokens, before their types

    for content in contents:
        for mark, keeping, hiding in readings:
            hidden = _moves(content, {**inputs, path: hiding}, rows, run)
            if not any(moved.there > moved.elsewhere / _HIDDEN for moved in hidden.values()):
                continue
            seen = _moves(content, {**inputs, path: keeping}, rows, run)
            reading = _moves(content, {**inputs, path: hiding}, rows, run, at=_PLACE - 1)
            padded = []
            for position in hidden.keys() & seen.keys() & reading.keys():
                is_hidden = hidden[position].elsewhere < _HIDDEN * seen[position].elsewhere
                sees_others = reading[position].there > _HIDDEN * seen[position].elsewhere
                if hidden[position].there and is_hidden and sees_others:
                    padded.append(position)
            if padded:
                return dict.fromkeys(padded, mark)
    return {}


def _moves(content: str, inputs: Inputs, rows: Rows, run: Run, at: int = _PLACE) -> dict[int, _Moved]:
    """Change an input at one position, and return how far each output with such positions moves."""
    array = inputs[content]
    changed = array.copy()
    # Only values that it holds already, so that an index stays in its table.
    changed[:, at] = np.where(array[:, at] == array.max(), array.min(), array.max())
    if not is_exact(array.dtype):  # a norm would make nothing of a constant vector
        changed[:, at] = array[:, _PLACE + 1]
    try:
        before, after = run(inputs), run({**inputs, content: changed})
    except GraphcheckError:  # it refuses such a mask, so nothing is shown to be padding, and all is judged
        return {}

    found = {}
    for position, (old, new) in enumerate(zip(before, after, strict=False)):
        if old.shape == new.shape and old.shape[:2] == rows:
            moved = np.abs(as_real(new) - as_real(old))
            found[position] = _Moved(float(moved[:, _PLACE].max()), float(np.delete(moved, _PLACE, 1).max()))
    return found
