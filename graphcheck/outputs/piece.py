"""What a strategy is given, and what it gives back."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from graphcheck.outputs.expectation import Expectation
from graphcheck.outputs.parts import Part
from graphcheck.reference.tape import Value
from graphcheck.results import Excuse
from graphcheck.tensors.metrics import Difference, is_exact


@dataclass(frozen=True, eq=False)
class Piece:
    """One part of one output, on both sides."""

    expectation: Expectation
    position: int
    part: Part
    expected: np.ndarray  # flat
    actual: np.ndarray
    difference: Difference

    @property
    def holds_labels(self) -> bool:
        """Whether its elements are labels, masks or indices, of which each is right or wrong."""
        return is_exact(self.expected.dtype) and not _is_quantity(self.expectation.value(self.position))

    @functools.cached_property
    def loss(self) -> float:
        """What a budget bounds: the share of wrong labels, or else the relative L2 error."""
        if self.holds_labels and self.difference.error:
            return float(np.mean(self.expected != self.actual))
        return self.difference.l2


class Reading(NamedTuple):
    """A piece's error beside its limit."""

    error: float
    limit: float
    within: bool
    excuse: Excuse | None = None  # for being over the limit
    remark: str | None = None  # what was measured, where that is not the plain error

    @property
    def passed(self) -> bool:
        return self.within or self.excuse is not None


class Strategy(Protocol):
    """One way to give a piece its limit."""

    def read(self, piece: Piece, *, calibrate: bool) -> Reading:
        """Measure a piece. Without `calibrate`, a strategy spends no run of the model on its limit."""


def _is_quantity(value: Value) -> bool:
    """Say whether integers were cast from floats, as an image's are."""
    while value.step and value.step.inputs and not any(v.dtype.is_floating_point for v in value.step.inputs):
        value = value.step.inputs[0]
    is_cast = value.step is not None and value.step.name in ("to_copy", "cast")
    return is_cast and value.dtype != torch.bool
