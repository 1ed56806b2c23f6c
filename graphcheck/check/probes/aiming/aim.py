"""What an aim is: some operands of a step, and the numbers, or *marks*, that their elements should take."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from graphcheck.reference.tape import Value


class MarkSide(enum.Enum):
    """Where elements lie, seen from a mark. The value is the sign of their distance from it."""

    ABOVE = 1
    BELOW = -1
    AT = 0


@dataclass(frozen=True)
class Aim:
    """Values that some operands of a step should take."""

    what: str  # starts the name of its probes
    operands: tuple[Value, ...]
    marks: Sequence[float]  # of one size, as a large one would hide the others
    _: KW_ONLY
    read: Callable[..., torch.Tensor] = lambda tensor: tensor  # makes one tensor of the operands
    all_on: MarkSide | None = None  # every element goes to this side of the one mark
    exact: bool = False  # only where no sum lies on the way, whose rounding would decide the result
    named: bool = False  # the model itself holds this number, so inputs that reach it are not far-fetched
    spread: bool = False  # any numbers just past the mark will do


def count_to_mark(elements: int, marks: int) -> int:
    """Return how many elements get a mark: half, so that the result keeps its size, or one for each mark."""
    return max(marks, (elements + 1) // 2)


def repeated(marks: torch.Tensor, count: int) -> torch.Tensor:
    """Return the marks over and over, for so many elements."""
    return marks.repeat(math.ceil(count / len(marks)))[:count]


def scattered(tensor: torch.Tensor, marks: Sequence[float], generator: torch.Generator) -> torch.Tensor:
    """Return a tensor with the marks in half of its places, or in as many as they need."""
    flat = tensor.flatten().clone()
    places = torch.randperm(len(flat), generator=generator)[: count_to_mark(len(flat), len(marks))]
    flat[places] = repeated(torch.tensor(marks, dtype=tensor.dtype), len(places)).to(tensor.device)
    return flat.view(tensor.shape)
