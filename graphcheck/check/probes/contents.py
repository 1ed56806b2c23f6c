"""Guesses from its values what an input holds: a mask, positions, boxes or measurements.

A probe must keep to that kind, or it is no input that a user could give.
"""

from __future__ import annotations

import torch

from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import MASKED

_CORNER_COLUMNS = 4  # the two corners of a box
_BOX_COLUMNS = range(_CORNER_COLUMNS, 7)  # perhaps with an image's number, or with a score and a class
_SHORTEST_COUNT = 3  # any two numbers are one step apart


def is_integer_type(dtype: torch.dtype) -> bool:
    """Say whether a type is one of whole numbers. That of truth values is not."""
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def holds_integers(value: Value) -> bool:
    """Say whether a value of the tape is a plain tensor of integers, and not a quantized or sparse one."""
    return is_integer_type(value.dtype) and not (value.grid or value.opaque)


def is_binary_mask(tensor: torch.Tensor) -> bool:
    """Say whether a tensor holds only zeros and ones, and at least one 1."""
    return not tensor.is_complex() and _has_only_zeros_and_ones(tensor) and bool(tensor.any())


def may_be_mask(tensor: torch.Tensor) -> bool:
    """Say whether a tensor may be a mask of any kind: zeros and ones, or zeros and a fill far below them."""
    if tensor.is_complex():
        return False
    if not tensor.is_floating_point():
        return _has_only_zeros_and_ones(tensor)
    tensor = tensor.float()
    if not tensor.any():
        return False
    is_additive = bool(((tensor == 0) | (tensor <= MASKED)).all())
    return is_additive or _has_only_zeros_and_ones(tensor)


def _has_only_zeros_and_ones(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def holds_measurements(tensor: torch.Tensor) -> bool:
    """Say whether a tensor holds measurements, which may stand in any order."""
    is_plain_float = tensor.is_floating_point() and tensor.itemsize >= 2 and tensor.layout == torch.strided
    if not is_plain_float or tensor.numel() < 2:
        return False
    tensor = tensor.detach().float()
    if (tensor <= MASKED).any() or has_no_fractions(tensor):
        return False
    return not (is_sorted(tensor) or is_symmetric(tensor))


def holds_boxes(tensor: torch.Tensor) -> bool:
    """Say whether each row has a first corner, and then a second one that lies beyond it."""
    if not tensor.is_floating_point() or not tensor.dim() or tensor.shape[-1] not in _BOX_COLUMNS:
        return False
    for start in range(tensor.shape[-1] - _CORNER_COLUMNS + 1):
        first_corner = tensor[..., start : start + 2]
        second_corner = tensor[..., start + 2 : start + 4]
        if (second_corner >= first_corner).all() and (second_corner >= 0).all():
            return True
    return False


def counting_step(tensor: torch.Tensor) -> int | None:
    """Return the step of integers that count up along the last axis, as positions do; None for others."""
    if not is_integer_type(tensor.dtype) or not tensor.dim() or tensor.shape[-1] < _SHORTEST_COUNT:
        return None
    steps = tensor.long().diff().unique()
    if len(steps) == 1 and int(steps) > 0:
        return int(steps)
    return None


def has_no_fractions(tensor: torch.Tensor) -> bool:
    """Say whether floats are all whole numbers, as ids, counts and pixels are."""
    return bool((tensor.float() % 1 == 0).all())


def is_sorted(tensor: torch.Tensor) -> bool:
    """Say whether all rows ascend, or all descend."""
    if not tensor.dim():
        return True
    steps = tensor.diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def is_symmetric(tensor: torch.Tensor) -> bool:
    """Say whether the last two axes hold symmetric matrices."""
    is_square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] > 1
    return is_square and torch.allclose(tensor, tensor.mT)
