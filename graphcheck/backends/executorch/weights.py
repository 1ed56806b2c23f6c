"""Reads a method's constants as the numbers that they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphcheck.backends.driver import FileWeight
from graphcheck.backends.executorch.program import KernelCall, PteTensor

_TABLE_BITS = {"embedding_byte": 8, "embedding_4bit": 4, "embedding_2bit": 2}


@dataclass(frozen=True)
class PteWeight:
    """A constant. If it has `steps`, those are shared by equal runs of it along the `axis` and after it."""

    tensor: PteTensor
    steps: np.ndarray | None = None
    zero_points: np.ndarray | int = 0
    axis: int = 0
    bits: int = 0
    gathered: bool = False
    is_packed: bool = False  # each of the tensor's bytes holds several numbers

    def read(self, name: str) -> FileWeight:
        values = elements_of(self.tensor)
        if self.steps is None:
            return FileWeight(name, values, gathered=self.gathered)
        if self.is_packed:
            # A table of 4 bits has its first number in a byte's upper half, and one of 2 bits the other way.
            values = _unpacked(values, self.bits, highest_first=self.bits == 4)

        runs = values.reshape(math.prod(values.shape[: self.axis]), self.steps.size, -1).astype(np.float32)
        runs -= np.reshape(self.zero_points, (-1, 1))
        runs *= self.steps.reshape(-1, 1)
        block = runs.shape[-1] if self.axis == 0 and self.steps.size > 1 else 0
        return FileWeight(name, runs.reshape(values.shape), self.bits, block, self.gathered)


def as_declared(tensor: PteTensor) -> PteWeight:
    """Return a constant with the scales that it has itself. A bias of 32 bits counts as not rounded."""
    bits = tensor.bits if tensor.bits <= 8 else 0
    if tensor.scale:
        return PteWeight(
            tensor, np.array([tensor.scale.step], np.float32), tensor.scale.zero_point, bits=bits
        )
    if tensor.steps is not None:
        return PteWeight(tensor, tensor.steps, axis=tensor.channel_axis, bits=bits)
    return PteWeight(tensor)


def as_scaled_by(call: KernelCall) -> PteWeight | None:
    """Return the weight that a kernel dequantizes or looks rows up in, if it does so with constants."""
    op = call.op.removeprefix("quantized_decomposed::")
    if op not in ("dequantize_per_tensor", "dequantize_per_channel", *_TABLE_BITS):
        return None
    integers, steps, zero_points = call.operands[:3]
    if any(isinstance(each, PteTensor) and each.data is None for each in (integers, steps, zero_points)):
        return None
    steps, zero_points = (
        elements_of(each) if isinstance(each, PteTensor) else np.array(each or 0)
        for each in (steps, zero_points)
    )

    if op in _TABLE_BITS:
        bits = _TABLE_BITS[op]
        return PteWeight(integers, steps, zero_points, bits=bits, gathered=True, is_packed=bits < 8)
    axis, least, greatest = call.operands[3:6] if op == "dequantize_per_channel" else (0, *call.operands[3:5])
    bits = (greatest - least).bit_length()
    return PteWeight(
        integers, steps, zero_points, axis % max(len(integers.shape), 1), bits if bits <= 8 else 0
    )


def elements_of(tensor: PteTensor) -> np.ndarray:
    """Return a constant's elements, in float32 if they are bfloat16. None are known of a foreign type."""
    assert tensor.data is not None
    if not tensor.dtype:
        return np.zeros(0, bool)
    if tensor.dtype == "int4":
        *rows, width = tensor.shape
        pairs = np.frombuffer(tensor.data, np.uint8, math.prod(rows) * math.ceil(width / 2))
        return _unpacked(pairs.reshape(*rows, -1), 4, highest_first=False)[..., :width]
    if tensor.dtype == "bfloat16":
        flat = (np.frombuffer(tensor.data, np.uint16, tensor.size).astype(np.uint32) << 16).view(np.float32)
    else:
        flat = np.frombuffer(tensor.data, tensor.dtype, tensor.size)
    if tensor.order:
        return flat.reshape([tensor.shape[axis] for axis in tensor.order]).transpose(np.argsort(tensor.order))
    return flat.reshape(tensor.shape)


def _unpacked(packed: np.ndarray, bits: int, *, highest_first: bool) -> np.ndarray:
    """Return the signed numbers that lie side by side in each byte, each raised by half its range."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    raised = (packed[..., None] >> (shifts[::-1] if highest_first else shifts)) & ((1 << bits) - 1)
    return (raised.astype(np.int8) - (1 << bits - 1)).reshape(*packed.shape[:-1], -1)
