"""Tells how much narrower each result's range is on one sample than on the user's others.

A static quantizer fits one grid to all the samples that it is calibrated on. A quiet sample uses only a few
of that grid's steps, and so loses more than its own range would explain, in a file that is right.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape, Value
from graphcheck.tensors.metrics import MASKED

# Limits allow for a calibrated range of twice the sample's in any case.
_ALLOWED_ANYWAY = 2

_Ranges = dict[object, tuple[float, float]]  # the least and the greatest value, by `_keyed`
_RANGES: weakref.WeakKeyDictionary[Tape, _Ranges] = weakref.WeakKeyDictionary()


def mark_quiet_values(tape: Tape, others: Sequence[Tape]) -> None:
    """Set the `quietness` of each value of a tape, from the runs of the same model on other samples."""
    if not others:
        return
    own = _ranges(tape)
    elsewhere = [_ranges(other) for other in others]
    for key, value in _keyed(tape):
        if key not in own:
            continue
        low, high = own[key]
        ranges = [own[key], *(each[key] for each in elsewhere if key in each)]
        widest = max(top for _, top in ranges) - min(bottom for bottom, _ in ranges)
        if high > low:
            value.quietness = max(1.0, widest / (high - low) / _ALLOWED_ANYWAY)


def _keyed(tape: Tape) -> Iterator[tuple[object, Value]]:
    """Yield each input and result with a key that it also has on another sample."""
    for value in tape.inputs:
        yield value.name, value
    for turn, step in tape.by_turn().items():
        for place, value in enumerate(step.outputs):
            yield (turn, place), value


def _ranges(tape: Tape) -> _Ranges:
    """Return the range of each activation in the plain run, which is replayed for that once."""
    if tape not in _RANGES:
        by_value = {value: _range_of(value, value.data) for value in tape.inputs}
        replay = Replay()
        for step in tape.steps:
            for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
                by_value[value] = _range_of(value, tensor)
        _RANGES[tape] = {key: found for key, value in _keyed(tape) if (found := by_value[value])}
    return _RANGES[tape]


def _range_of(value: Value, tensor: Any) -> tuple[float, float] | None:
    """Return what a grid must hold of an activation, which includes zero; None for any other tensor."""
    is_activation = value.dynamic and value.dtype.is_floating_point and not value.opaque
    if not is_activation or tensor is None or not tensor.numel():
        return None
    low, high = (float(end) for end in torch.aminmax(tensor))
    if not MASKED < low <= high < torch.inf:  # a mask's fill, an infinity or a NaN is no measure of loudness
        return None
    return min(low, 0.0), max(high, 0.0)
