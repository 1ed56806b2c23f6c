"""A finding together with its evidence, which is what the later stages pass to each other."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Value
from graphcheck.results import Detail, Finding


@dataclass(frozen=True, eq=False)
class Cause:
    """A finding, with the evidence from which it is later explained. Only the finding gets into a report."""

    finding: Finding
    shadow: Shadow | None = None  # the alignment that shows it
    value: Value | None = None  # where the two sides part; None for a fault of the whole model
    partner: Partner | None = None  # what the candidate has for that value
    row: Row | None = None  # the span that shows it; for a wrong operand, the step that read it
    meant: str | None = None  # why the deviation is no fault: the user accepts it, or it is a known one
    only_deployed: bool = False  # the graph has it as deployed, and not as it is written
    training: bool = False  # a node is in training mode, which only some optimizers take out
    supplied: bool = False  # the fault is in the user's `to_onnx_inputs`, and not in the candidate
    maybe_supplied: bool = False  # that hook and the candidate do not fit together, and either may be wrong
    frozen: tuple[str, ...] = ()  # inputs that the graph lacks: tensors, and Python numbers that differ here
    over_budget: str | None = None  # the output that loses too much, although no layer's fault reaches it
    computes_like: str | None = None  # the lower precision within whose limits the layers agree
    twins: tuple[Cause, ...] = ()  # where the same fault shows again
    workaround_code: str | None = None  # its finding's workaround, as a line of the user's own script

    @property
    def occurrences(self) -> tuple[Cause, ...]:
        """This cause and its twins."""
        return (self, *self.twins)

    @property
    def values(self) -> list[Value]:
        """All the values at which this fault makes the two sides part."""
        return [occurrence.value for occurrence in self.occurrences if occurrence.value]

    @property
    def position(self) -> int:
        """Its place in execution order; a fault of the whole model comes first."""
        return self.value.index if self.value else -1

    def but(self, **fields: Any) -> Cause:
        """Return a copy whose finding has other values in these fields."""
        return dataclasses.replace(self, finding=dataclasses.replace(self.finding, **fields))

    def adding(self, detail: str) -> Cause:
        """Return a copy whose finding's detail ends with this further one."""
        if not self.finding.detail:
            return self.but(detail=detail)
        return self.but(detail=Detail.of(self.finding.detail).adding(detail))

    def with_twin(self, other: Cause) -> Cause:
        """Return a copy that also stands for another cause, and for that one's twins."""
        return dataclasses.replace(self, twins=(*self.twins, *other.occurrences))

    def arrays(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the reference's and the candidate's values, computed from the same operands.

        Returns None if the cause has no pair, or the reference's step refuses those operands.
        """
        if self.shadow is None or self.value is None or self.partner is None:
            return None
        is_wrong_operand = self.row is not None and self.row.operand is not None
        expected = own_value(self.shadow.given, self.value, adopted=is_wrong_operand)
        if expected is None:
            return None
        return expected, self.shadow.catalog.read(self.partner)
