"""A fault to repair, and what a move against it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphcheck.align.blame import Cause
from graphcheck.align.match.catalog import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.check.call.examination import Examination
from graphcheck.graph.file import Graph
from graphcheck.outputs.unrecorded import decides_by_values
from graphcheck.reference import sampling
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Finding
from graphcheck.runtime import tensor_files


@dataclass(frozen=True)
class Fault:
    """A cause, with the examination that shows it."""

    cause: Cause
    seen: Examination[OnnxCandidate]
    # The same file on the first sample, where only other sizes or a frozen input show the fault.
    sound: Examination[OnnxCandidate] | None = None

    @property
    def finding(self) -> Finding:
        return self.cause.finding

    @property
    def graph(self) -> Graph:
        return self.seen.candidate.source.graph

    @property
    def shadow(self) -> Shadow:
        """The alignment with the graph as it is written, whose tensors have the file's own names."""
        assert self.seen.written
        return self.seen.written.shadow

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """What the graph holds on this sample, by name: things with a shape and a dtype."""
        tapping = tapped_of(self.seen).tapping
        return {item.name: item for item in tapped_of(self.seen).tensors if item.role == "constant"} | {
            **tapping.feeds,
            **tensor_files.flatten(tapping.values),
        }

    @property
    def results(self) -> dict[str, np.ndarray]:
        """The model's outputs that the fault gives another shape or dtype, by the graph's names."""
        seen = self.seen
        wrong = (p for p in seen.failing if p in seen.pairs and seen.outputs[p].kind in ("shape", "dtype"))
        return {seen.pairs[p]: sampling.plain_array(seen.case.tape.results[p]) for p in wrong}

    @property
    def on_first_sample(self) -> Fault:
        """The same place where the file is right, and so holds every tensor, also those after a refusal."""
        assert self.sound
        value, twin = self.cause.value, None
        if value is not None and value.step is not None:
            turns = {step: turn for turn, step in self.seen.case.tape.by_turn().items()}
            step = self.sound.case.tape.by_turn().get(turns[value.step])
            twin = next(iter(step.outputs), None) if step else None
        return Fault(Cause(self.finding, value=twin), self.sound)

    @property
    def place(self) -> str:
        return self.finding.modules[0] or "the model itself"

    @property
    def targets(self) -> list[Value]:
        """The results from which the graph may be right again, nearest first."""
        cause = self.cause
        values = (cause.value, cause.row.value if cause.row else None, *self._later(cause.value))
        return [v for v in dict.fromkeys(values) if v and v.step and v.dynamic and v in self.shadow.rows]

    def _later(self, value: Value | None) -> list[Value]:
        pending = [value] if value else []
        while pending:
            fresh = [result for step in pending.pop(0).users for result in step.outputs]
            if paired := [result for result in fresh if result in self.shadow.rows]:
                return paired[:1]
            pending += fresh[:1]
        return []

    @property
    def decisions(self) -> list[Step]:
        """The steps of the faulty module at which Python read a number that it computed."""
        own = (step for step in self.seen.case.tape.steps if step.site.module == self.finding.modules[0])
        return [*filter(decides_by_values, own)]

    def cut(self, target: Value) -> tuple[list[Step], list[Value]]:
        """Return the steps that lead to a target from results which both sides agree on, and those."""
        rows = self.shadow.rows
        sound = {
            v for v, row in rows.items() if v.dynamic and row.verdict.passed and v is not self.cause.value
        }
        if self.cause.row and self.cause.row.operand and self.cause.value in rows:
            sound.add(self.cause.value)  # it is right, and its reader gets something else
        return span([target], sound - {target})

    def nodes(self, partner: Partner) -> list[str]:
        """Name all nodes of a partner's span."""
        catalog = self.shadow.catalog
        return [*dict.fromkeys(filter(None, (catalog.items[i].node for i in catalog.span(partner.index)[0])))]


def has_other_sizes(case: Case, like: Case) -> bool:
    """Say whether an input has another shape in one case than in the other."""
    return [array.shape for array in case.inputs.values()] != [array.shape for array in like.inputs.values()]


@dataclass(frozen=True)
class Edited:
    """A graph after a move."""

    model: ir.Model
    nodes: list[str]  # those that were changed or replaced
    code: str | None = None
    what: str | None = None  # where more is known than before the move
    modules: list[str] | None = None  # where those are not the finding's
    advice: str | None = None  # what the user must know of it
    end: int = -1  # the last result of the tape that it computes anew


@dataclass(frozen=True)
class Move:
    """One general way to change a graph, aimed at one fault."""

    kind: str  # the same for its like at another fault
    what: str
    apply: Callable[[ir.Model], Edited]
