"""Which axis of a result holds its channels, for the hints and the page's map alike."""

from __future__ import annotations

import re

from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import usual_channel_axis

_SPATIAL = re.compile(r"conv(?!ert)|pool|upsample|resize|(batch|group|instance)_?norm")
_FEATURES = re.compile(r"layer_?norm|rms_?norm|embedding")
_SWAPS = ("permute", "transpose")
_REACH = 32  # steps; a norm and an activation that are written out by hand take about a dozen


def is_spatial(step: Step) -> bool:
    """An op that takes its channels on axis 1, and positions after them."""
    return bool(_SPATIAL.search(step.name))


def channel_axis(value: Value) -> int | None:
    """The shape cannot tell a Conv1d's result from a sequence, so ask the layer that made the channels."""
    rank, made, swapped = len(value.shape), value, False
    for _ in range(_REACH if rank > 2 else 0):
        if (step := made.step) is None or len(made.shape) < 2:
            break
        if (first := is_spatial(step)) or kinds.is_product(step) or _FEATURES.search(step.name):
            count = made.shape[1 if first else -1]
            axes = (1, rank - 1) if first != swapped else (rank - 1, 1)
            return next((axis for axis in axes if value.shape[axis] == count), usual_channel_axis(rank))
        if not (operands := [operand for operand in step.inputs if operand.dynamic]):
            break
        made, swapped = max(operands, key=lambda operand: operand.size), swapped != (step.name in _SWAPS)
    return usual_channel_axis(rank)
