"""The operands and settings of a node that keeps weights in a few bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from graphcheck.graph.file import Graph


@dataclass(frozen=True)
class NodeOperands:
    """They are known by their positions, and one that the node leaves out has no name."""

    graph: Graph
    names: list[str]
    settings: dict[str, Any]
    node: str
    gathered: bool  # rows are looked up in the node's result

    def name(self, position: int) -> str:
        return self.names[position] if position < len(self.names) else ""

    def stored(self, *positions: int) -> bool:
        """Say whether each of these operands is an initializer, or is left out."""
        return all(name in self.graph.weights for name in map(self.name, positions) if name)

    def shape(self, position: int) -> tuple[int, ...]:
        return tuple(self.graph.weights[self.name(position)].dims)

    def dtype(self, position: int) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.graph.weights[self.name(position)].data_type)

    def read(self, position: int) -> np.ndarray:
        return self.graph.weight(self.name(position))

    def optional(self, position: int) -> np.ndarray | None:
        """Read an operand that may be left out."""
        return self.read(position) if self.name(position) else None
