"""Says what one of torch's ops does, in the terms that the aligner knows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graphcheck.graph.ops import kind_of
from graphcheck.tensors.trace import Op

_COPIES = frozenset({"clone", "contiguous", "lift_fresh_copy", "unsafe_view", "to_copy"})
_SIZED = frozenset({"view", "unsafe_view", "reshape", "expand", "split", "split_with_sizes"})
_SORTS = frozenset({"sort", "topk"})
_AFFINE = frozenset({"add", "mul"})


def name_of(op: Any) -> str:
    """Return an op's name without its namespace, its overload or its in-place mark."""
    return getattr(op, "overloadpacket", op).__name__.strip("_")


def kind_of_call(op: Any, operands: Sequence[torch.Tensor], result: torch.Tensor) -> Op:
    """Return what an op did to make one of its results."""
    name = name_of(op)
    kind = kind_of(name)
    if name in _SIZED:
        kind |= Op.SIZED
    if name == "expand" and result.numel() != operands[0].numel():
        return kind | Op.EXPANDS
    if _only_rearranges(op, name, operands, result):
        return kind | Op.REARRANGES

    if name in _SORTS:
        kind |= Op.SORTS
    if name in _AFFINE or "batch_norm" in name:
        kind |= Op.AFFINE
    if "attention" in name:
        kind |= Op.ATTENDS
    if getattr(op, "namespace", "") in ("quantized", "torchao") or any(
        map(is_quantized, (*operands, result))
    ):
        kind |= Op.QUANTIZED
    return kind


def _only_rearranges(op: Any, name: str, operands: Sequence[torch.Tensor], result: torch.Tensor) -> bool:
    if not operands or not (getattr(op, "is_view", False) or name in _COPIES):
        return False
    return (result.numel(), result.dtype) == (operands[0].numel(), operands[0].dtype)


def is_quantized(tensor: torch.Tensor) -> bool:
    """Say whether a tensor holds scaled integers or 8-bit floats, itself or inside a subclass as torchao's.

    Plain unsigned bytes do not count: they are images and masks more often than not.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return any(not part.is_floating_point() or is_quantized(part) for part in inner)
    is_float8 = tensor.is_floating_point() and tensor.dtype.itemsize == 1
    return tensor.is_quantized or is_float8 or tensor.dtype == torch.int8
