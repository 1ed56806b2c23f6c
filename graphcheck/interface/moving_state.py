"""Reads the numbers that a model's modules hold, to tell which of them every call moves on."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

_GROWING = (list, dict, set, collections.deque)
_COUNTING = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
_MOST_SUMMED = 1 << 12  # elements of one tensor, spread over it


class Holder(NamedTuple):
    """An attribute or a buffer of one module."""

    module: torch.nn.Module
    name: str


Snapshot = Mapping[Holder, float]


def snapshot(model: torch.nn.Module) -> Snapshot:
    """Return one number for each attribute and buffer: its value, its sum or its length."""
    numbers = {}
    for module in model.modules():
        attributes = {name: held for name, held in vars(module).items() if "hook" not in name}
        for name, held in (attributes | dict(module._buffers)).items():
            number = _summary(held)
            if number is not None:
                numbers[Holder(module, name)] = number
    return numbers


def _summary(held: Any) -> float | None:
    if type(held) in (int, float):
        return None if math.isnan(held) else held
    if type(held) in _GROWING:
        return len(held)
    is_plain = type(held) is torch.Tensor and held.layout == torch.strided
    if is_plain and held.dtype in _COUNTING and not (held.is_meta or held.is_nested):
        some = held.detach().flatten()[:: held.numel() // _MOST_SUMMED + 1]
        return float(some.cpu().double().nan_to_num(posinf=0, neginf=0).sum())
    return None


def moved(before: Snapshot, after: Snapshot) -> list[Holder]:
    """Return what both snapshots have, with other numbers."""
    return [holder for holder, number in after.items() if before.get(holder, number) != number]


def skip_ahead(before: Snapshot, after: Snapshot, calls: int) -> None:
    """Move each single number on as so many more calls would, if each moved it as the last one did."""
    for holder in moved(before, after):
        held = getattr(holder.module, holder.name)
        change = (after[holder] - before[holder]) * calls
        if type(held) in (int, float):
            setattr(holder.module, holder.name, held + change)
        elif isinstance(held, torch.Tensor) and held.numel() == 1:
            setattr(holder.module, holder.name, (held + change).to(held.dtype))
