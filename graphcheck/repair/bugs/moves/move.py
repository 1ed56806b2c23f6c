"""What a move against a fault is, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Edited:
    """A graph after a move, with what the report says about the change."""

    model: ir.Model
    nodes: list[str]  # those that were changed or replaced
    code: str | None = None  # what does the like in the user's own script
    what: str | None = None  # in place of the move's own words, where more is known after it than before
    modules: list[str] | None = None  # where those are not the finding's
    advice: str | None = None  # what the user must know of it
    last_position: int = -1  # the index of the last value on the tape that it computes anew


@dataclass(frozen=True)
class Move:
    """One general way to change a graph, aimed at one fault.

    The search takes two moves against a fault for the same if they have the same `kind` and `what`, and skips
    the second. So different moves need different words, which also tell them apart in the report.
    """

    kind: Hashable  # equal for the like move against another fault
    what: str  # for the report, in the past tense
    apply: Callable[[ir.Model], Edited]  # gets a copy of the graph to change; raises `Unfit` if it cannot
