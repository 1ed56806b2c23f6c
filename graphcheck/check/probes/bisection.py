"""Closes in on the place between two inputs at which some result of the model changes.

The inputs in between lie on the straight line from the start to the end, each at a share of the way. The
caller runs the model on the middle one, and says whether the result has changed there.

The invariant: at the lower share the result is still that of the start, and at the upper one it is not.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, TypeVar

import torch

K = TypeVar("K")  # what the caller knows an input by


class Bisection(Generic[K]):
    """The stretch of the way from `start` to `end` that holds a change. Only the inputs in `end` move."""

    def __init__(self, *, start: Mapping[K, torch.Tensor], end: Mapping[K, torch.Tensor]) -> None:
        self._start = start
        self._end = end
        self._lower = 0.0
        self._upper = 1.0

    def middle(self) -> dict[K, torch.Tensor]:
        """Return the inputs to try next."""
        return self._at(self._middle_share)

    def halve(self, *, changed_at_middle: bool) -> None:
        """Keep the half of the stretch that holds the change."""
        if changed_at_middle:
            self._upper = self._middle_share
        else:
            self._lower = self._middle_share

    def just_before(self) -> dict[K, torch.Tensor]:
        """Return inputs a little before the change."""
        return self._at(max(self._lower - self._margin, 0.0))

    def just_after(self) -> dict[K, torch.Tensor]:
        """Return inputs a little after the change."""
        return self._at(min(self._upper + self._margin, 1.0))

    @property
    def _middle_share(self) -> float:
        return (self._lower + self._upper) / 2

    @property
    def _margin(self) -> float:
        """How far to stay from the stretch, as either end may lie within rounding of the change."""
        return self._upper - self._lower

    def _at(self, share: float) -> dict[K, torch.Tensor]:
        return {key: torch.lerp(self._start[key], end, share) for key, end in self._end.items()}
