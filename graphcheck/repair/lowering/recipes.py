"""What the search knows of a way to lower a float graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from graphcheck.repair.surgery import Editor

OUTPUTS = ""  # stands for the graph's outputs, as a node that reads them
WIDER = "wider ranges"  # an improvement that only samples outside the calibration can show

# How an operand is rounded: a constant's rounded values, or a function that adds the nodes for it.
Rounding = np.ndarray | Callable[[Editor, ir.Value], ir.Value]


class RecipeStep(NamedTuple):
    """A change, as the report lists it."""

    what: str
    why: str
    nodes: Sequence[str] = ()
    code: str | None = None


@dataclass(frozen=True)
class Recipe:
    """A float graph, and how each of its nodes would be lowered."""

    model: ir.Model
    roundings: Mapping[str, Mapping[int, Rounding]]  # by node and operand, of the nodes that may be low
    build: Callable[[Collection[str]], ir.Model]  # with these nodes left in float
    steps: Sequence[RecipeStep]


class Lowering(Protocol):
    """One kind of low precision."""

    @property
    def improvements(self) -> Sequence[str]:
        """Each may help or harm, so each is tried."""

    def recipe(self, improvements: Collection[str]) -> Recipe | None:
        """Return None if one of these has nothing to change."""

    def code(self, floats: Sequence[str]) -> str:
        """Return the line that leaves these nodes in float."""


def listed(names: Collection[str]) -> str:
    """Spell names as a Python list; whatever they hold stays text."""
    return repr([*names])
