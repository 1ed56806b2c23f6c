"""Finds the constant that a model adds to an output last, such as a head's bias or a unit's mean."""

from __future__ import annotations

import numpy as np
import torch

from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import HUGE, as_real


def offset_of(output: Value) -> np.ndarray | None:
    """Return what an output would be if its last layers got only zeros; None if they do not run on those."""
    replay = Replay()
    for value in _last_operands(output):
        replay.held[value] = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    tensor = replay.get(output)
    if tensor is None or tuple(tensor.shape) != output.shape:
        return None
    offset = as_real(sampling.plain(tensor))
    return np.where(np.abs(offset) < HUGE, offset, 0)  # the logarithm of zero is no offset


def _last_operands(output: Value) -> set[Value]:
    """Return the values from which only weights and constants lead to an output, with one product at most."""
    operands: set[Value] = set()
    pending, visited = [output], {output}
    while pending:
        value = pending.pop()
        step = value.step
        read = {operand for operand in step.inputs if operand.dynamic} if step else set()
        all_floats = all(operand.dtype.is_floating_point and not operand.opaque for operand in read)
        if step is None or not read or not all_floats or (len(read) > 1 and not kinds.arranges(step)):
            operands.add(value)
        elif kinds.is_product(step):
            operands |= read
        else:
            pending += read - visited
            visited |= read
    return {value for value in operands if value.dynamic}
