"""What the search knows of a way to lower a float graph."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from graphcheck.repair.lowering.products import is_product
from graphcheck.repair.surgery import Editor

OUTPUTS = ""  # among names of nodes, it stands for the graph's outputs, as a node that reads them

# Adds the nodes that round a tensor, and returns their result.
Rounder = Callable[[Editor, ir.Value], ir.Value]
# How each operand of a node is rounded, by its position. A constant has its rounded values here.
OperandRoundings = dict[int, np.ndarray | Rounder]


class Improvement(enum.Enum):
    """A way to lose less with no node returned to float. Its value is what the report calls it."""

    CORRECTED_BIASES = "corrected biases"
    MOVED_OUTLIERS = "outliers moved into the weights"
    TIGHTER_RANGES = "tighter ranges"
    WIDER_RANGES = "wider ranges"  # only samples outside the calibration can show that this helps


class RecipeStep(NamedTuple):
    """A change, as the report lists it."""

    what: str
    why: str
    nodes: Sequence[str] = ()
    code: str | None = None  # does the like in the user's own script
    nodes_in_code: Sequence[str] = ()  # those of `nodes` that the code refers to by name


@dataclass(frozen=True, eq=False)
class Recipe:
    """A float graph, and how each of its nodes would be lowered."""

    model: ir.Model
    roundings: Mapping[str, OperandRoundings]  # for each node that may be low, by its name
    build: Callable[[Collection[str]], ir.Model]  # returns the low graph, with these nodes left in float
    steps: Sequence[RecipeStep]

    @property
    def products(self) -> list[str]:
        """The products among the nodes that may be low."""
        products = self._all_products()
        return [name for name in self.roundings if name in products]

    @property
    def between_products(self) -> list[str]:
        """The other nodes that may be low."""
        products = self._all_products()
        return [name for name in self.roundings if name not in products]

    def _all_products(self) -> set[str]:
        return {node.name for node in self.model.graph if is_product(node.op_type)}

    def is_all_float(self, in_float: Collection[str]) -> bool:
        """Say whether leaving these nodes in float undoes the whole lowering."""
        return bool(in_float) and len(in_float) == len(self.roundings)


class Lowering(Protocol):
    """One kind of low precision."""

    @property
    def improvements(self) -> Sequence[Improvement]:
        """Those to try, in this order. Each may help or harm."""

    @property
    def weight_bytes(self) -> int:
        """What one element of a low weight takes."""

    def recipe(self, improvements: Collection[Improvement]) -> Recipe | None:
        """Return the recipe with these improvements; None if one of them has nothing to change."""

    def code_for_floats(self, in_float: Sequence[str]) -> str:
        """Return the line that leaves these nodes in float, in the user's own script."""

    def as_scripted(self, in_float: Sequence[str]) -> ir.Model:
        """Return what that script makes, with that line and with those of the first recipe's steps."""


def as_python_list(names: Collection[str]) -> str:
    """Spell names as a Python list; whatever they hold stays text."""
    return repr(list(names))
