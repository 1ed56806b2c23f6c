"""The candidate side of a comparison: tensors in execution order, read only when needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Stored:
    """One tensor of a tapped graph or of a dump."""

    name: str  # unique in its store
    shape: tuple[int, ...]  # of what `read` returns
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    node: str = ""  # the node or op that made it
    op: str = ""  # that node's type
    # "result", "input" (of the model), "constant" (a weight), "operand" (an op's recorded input),
    # or "untapped" (only its place in the graph is known)
    role: str = "result"
    # Names of the stored tensors that its node read; None where there is no graph.
    parents: tuple[str, ...] | None = None
    # A name from `graphcheck.layouts` if `read` is in device order with the logical shape lost.
    layout: str | None = None
    provider: str | None = None


@dataclass
class Store:
    """All tensors of one run."""

    tensors: list[Stored] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # names of the model's outputs, where known
