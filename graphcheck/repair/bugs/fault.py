"""A fault to repair, and what the alignment says about its place in the graph and on the tape."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from graphcheck.align.blame import Cause
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.check.call.examination import Examination
from graphcheck.graph.file import Graph
from graphcheck.options import Options
from graphcheck.outputs.unrecorded import decides_by_values
from graphcheck.reference import sampling
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Finding, spelled_module
from graphcheck.runtime import tensor_files
from graphcheck.tensors.trace import Traced

RUNTIME_STAGES = ("kernel", "runtime-optimizer")  # the file is right, and onnxruntime runs it wrongly
SOURCE_STAGES = ("capture", "export", None)  # a line of the model may be to blame


class FaultySpan(NamedTuple):
    """The steps that the graph may have got wrong on its way to one result."""

    steps: list[Step]
    roots: list[Value]  # what they start from: inputs, weights, and results that both sides agree on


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
    def module(self) -> str:
        """The likeliest module; "" is the model itself."""
        return self.finding.modules[0]

    @property
    def place(self) -> str:
        """What messages call that module."""
        return spelled_module(self.module) or "the model itself"

    @property
    def is_over_budget(self) -> bool:
        """Whether the model as a whole loses too much precision, with no one layer to blame."""
        return self.cause.value is None and self.finding.kind in ("budget", "precision")

    def on_first_sample(self) -> Fault:
        """Return the same place on the sample where the file is right.

        There the graph holds every tensor, also those after the node that refuses the other sample.
        """
        assert self.sound
        value = self.cause.value
        twin = None
        if value is not None and value.step is not None:
            turn_of = {step: turn for turn, step in self.seen.case.tape.by_turn().items()}
            twin_step = self.sound.case.tape.by_turn().get(turn_of[value.step])
            if twin_step and twin_step.outputs:
                twin = twin_step.outputs[0]
        return Fault(Cause(self.finding, value=twin), self.sound)

    # Its place in the graph.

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
        trace = tapped_of(self.seen)
        constants = {tensor.name: tensor for tensor in trace.tensors if tensor.role == "constant"}
        return {**constants, **trace.tapping.feeds, **tensor_files.flatten(trace.tapping.values)}

    def graph_tensor(self, value: Value) -> Traced:
        """Return the graph's tensor for an aligned value."""
        return self.shadow.catalog.items[self.shadow.rows[value].partner.index]

    def span_node_names(self, partner: Partner) -> list[str]:
        """Return the names of all nodes of a partner's span."""
        catalog = self.shadow.catalog
        names = [catalog.items[index].node for index in catalog.span(partner.index)[0]]
        return list(dict.fromkeys(name for name in names if name))

    def span_nodes(self, value: Value) -> list[onnx.NodeProto]:
        """Return the nodes of an aligned value's span, as far as the main graph has them."""
        names = self.span_node_names(self.shadow.rows[value].partner)
        nodes = [self.graph.node(name) for name in names]
        return [node for node in nodes if node is not None]

    @property
    def misshapen_outputs(self) -> dict[str, np.ndarray]:
        """The model's outputs that the fault gives another shape or dtype, by the graph's names."""
        seen = self.seen
        outputs = {}
        for position in seen.failing:
            if position in seen.pairs and seen.outputs[position].kind in ("shape", "dtype"):
                outputs[seen.pairs[position]] = sampling.plain_array(seen.case.tape.results[position])
        return outputs

    # Its place on the tape.

    @property
    def targets(self) -> list[Value]:
        """The aligned results from which the graph may be right again, nearest first."""
        cause = self.cause
        values = [cause.value]
        if cause.row:
            values.append(cause.row.value)
        if cause.value:
            values.append(self._next_aligned_after(cause.value))

        targets = []
        for value in dict.fromkeys(values):
            if value and value.step and value.dynamic and value in self.shadow.rows:
                targets.append(value)
        return targets

    @property
    def nearest_target(self) -> Value | None:
        targets = self.targets
        return targets[0] if targets else None

    def _next_aligned_after(self, value: Value) -> Value | None:
        """Return the first aligned result that follows from a value. At a fork it goes the first way."""
        while True:
            results = []
            for step in value.users:
                results += step.outputs
            if not results:
                return None
            for result in results:
                if result in self.shadow.rows:
                    return result
            value = results[0]

    def span_to(self, target: Value) -> FaultySpan:
        """Return the steps that lead to a target from results which both sides agree on."""
        cause = self.cause
        rows = self.shadow.rows
        agreed = set()
        for value, row in rows.items():
            if value.dynamic and row.verdict.passed and value is not cause.value:
                agreed.add(value)
        if cause.row and cause.row.operand and cause.value in rows:
            agreed.add(cause.value)  # it is right, and its reader gets something else
        steps, roots = span([target], agreed - {target})
        return FaultySpan(steps, roots)

    @property
    def decisions(self) -> list[Step]:
        """The steps of the faulty module at which Python read a number that the model computed."""
        own_steps = [step for step in self.seen.case.tape.steps if step.site.module == self.module]
        return [step for step in own_steps if decides_by_values(step)]


def needs_repair(cause: Cause, options: Options) -> bool:
    """Say whether a cause fails the run, as under --strict a warning does too."""
    return cause.finding.severity == "error" or options.strict


def has_other_sizes(case: Case, like: Case) -> bool:
    """Say whether an input has another shape in one case than in the other."""
    return _input_shapes(case) != _input_shapes(like)


def _input_shapes(case: Case) -> list[tuple[int, ...]]:
    return [array.shape for array in case.inputs.values()]
