"""All that is known of one sample on one candidate. Each step of the check returns a fuller one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphcheck.align.alignment import Alignment, align
from graphcheck.align.blame import Cause
from graphcheck.candidates import Candidate, Outputs
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.taps import Tapped
from graphcheck.check.call import acceptance
from graphcheck.interface.pairing import Pairing, pair
from graphcheck.options import Options
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import POLICIES, Tolerance
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Value, descendants
from graphcheck.results import Gap, Output
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Trace
from graphcheck.verdict import Evidence, State, excuses


@dataclass(frozen=True)
class Refusal:
    """Why a graph did not run on a sample."""

    message: str
    traceable: bool = (
        True  # its taps can show where; not so if an input does not fit, or the provider crashed
    )


@dataclass(frozen=True, eq=False)
class Examination:
    """Outputs are known by their position among the reference's."""

    case: Case
    candidate: Candidate
    options: Options
    gauge: Gauge
    skip: set[int]  # by `--skip-output`
    deployed: Outputs = field(default_factory=dict)
    pairing: Pairing = field(default_factory=Pairing)
    outputs: Mapping[int, Output] = field(default_factory=dict)
    refusal: Refusal | None = None
    written: Alignment | None = None  # that of the graph as it is written
    alignment: Alignment | None = None  # the one to report
    faithful: Alignment | None = None  # that of the graph as deployed, where its outputs are others
    causes: tuple[Cause, ...] = ()
    notices: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()

    def but(self, **fields: Any) -> Examination:
        return dataclasses.replace(self, **fields)

    def adding(
        self, *, causes: Any = (), notices: Any = (), gaps: Any = (), outputs: Any = ()
    ) -> Examination:
        return self.but(
            causes=(*self.causes, *causes),
            notices=(*self.notices, *notices),
            gaps=(*self.gaps, *gaps),
            outputs={**self.outputs, **dict(outputs)},
        )

    @property
    def tolerance(self) -> Tolerance:
        return self.gauge.expectation.tolerance

    @property
    def onnx(self) -> OnnxCandidate:
        """The candidate, where it is known to be a graph."""
        assert isinstance(self.candidate, OnnxCandidate)
        return self.candidate

    @property
    def tapped(self) -> Tapped:
        """The trace of the graph as it is written."""
        trace = self.written and self.written.shadow.catalog.trace
        assert isinstance(trace, Tapped)
        return trace

    @property
    def pairs(self) -> dict[int, str]:
        return self.pairing.names

    @property
    def failing(self) -> list[int]:
        return [position for position, output in self.outputs.items() if not output.passed]

    @property
    def reported(self) -> dict[int, Output]:
        """The outputs, or for a sample that the graph refused, one row that says so."""
        if self.refusal is None:
            return dict(self.outputs)
        name = self.case.tape.outputs[0].name
        return {0: Output(name, self.case.index, math.inf, 0.0, False, "shape", self.refusal.message)}

    @property
    def is_suspect(self) -> bool:
        """Whether something is wrong that only the layers can place."""
        return bool(self.failing or self.refusal or self.pairing.misnamed or self.other_numbers)

    @property
    def is_faulty(self) -> bool:
        """Whether a finding of it fails the run."""
        return any(cause.finding.severity == "error" for cause in self.causes)

    @property
    def other_numbers(self) -> list[str]:
        """The Python numbers that the graph has frozen, and for which this sample has another value."""
        return self.other_numbers_in(self.case.inputs)

    def other_numbers_in(self, inputs: Mapping[str, np.ndarray]) -> list[str]:
        """Return the same for the inputs of any sample."""
        frozen = self.candidate.frozen if isinstance(self.candidate, OnnxCandidate) else {}
        return [path for path in frozen if path in inputs and not np.array_equal(inputs[path], frozen[path])]

    def actual(self, position: int) -> np.ndarray:
        """Return the candidate's values for one of the reference's outputs, as deployed."""
        return self.deployed[self.pairs[position]].read()

    def measured(self, outputs: Outputs, *, calibrate: bool = True) -> dict[int, Output]:
        """Measure any run's outputs, paired as the deployed ones are."""
        found, cached = {}, self.cached
        for position, name in self.pairs.items():
            if name not in outputs:
                continue
            output = self.gauge.measure(position, outputs[name].read(), calibrate=calibrate)
            if (
                not output.passed
                and output.kind == "value"
                and self.tolerance.budgeted
                and position in cached
            ):
                output = excuses.granted(output, excuses.cache(output.error))
            found[position] = output
        return found

    def paired(self, results: list[np.ndarray] | None = None) -> Pairing:
        """Pair the deployed graph's outputs with the reference's, or with `results` in their place."""
        tape, cache = self.case.tape, self.onnx.cache
        shapes = {value.name: value.shape for value in tape.outputs}
        known, actual = {}, {}
        for name, tensor in self.deployed.items():
            own = cache.get(name)
            if own and tensor.shape == shapes.get(own):
                known[name] = own
            # A cache of another shape is the graph's own business, and the next step shows if it is wrong.
            if name in known or name not in cache:
                actual[name] = tensor
        ordered = bool(self.onnx.source.exported)
        chosen, listed = self.onnx.chosen_names, self.onnx.source.graph.outputs
        return pair(
            tape, actual, chosen, ordered=ordered, skip=self.skip, results=results, known=known, listed=listed
        )

    @property
    def cached(self) -> list[int]:
        """The outputs that are the graph's cache."""
        cache = self.candidate.cache if isinstance(self.candidate, OnnxCandidate) else {}
        return [position for position, name in self.pairs.items() if name in cache]

    def align(self, trace: Trace, *, as_written: bool) -> Alignment:
        """Run the shadow run against some tapping of the graph."""
        tolerance, lossy = self.tolerance, POLICIES[self.onnx.target.worker.provider.precision].lossy
        if not as_written and not tolerance.declared.bits:  # the optimizer drops the casts that showed it
            tolerance = dataclasses.replace(tolerance, everywhere=tolerance.policy)
        foreign = as_written and self.onnx.source.foreign
        meant = acceptance.Acceptance.of(self.options, tolerance).covers
        return align(self.case.tape, trace, tolerance, self.pairs, lossy=lossy, foreign=foreign, meant=meant)

    def reach(self, cause: Cause) -> set[Value]:
        """Return the values that a fault can spoil."""
        if cause.value is None:
            return set(self.case.tape.outputs)
        spoiled: set[Value] = set()
        for value in cause.values:
            if value not in spoiled:
                spoiled |= {value, *descendants(value)}
        return spoiled

    def is_blank(self, position: int) -> bool:
        """Say whether an output is empty or all NaN, and so agrees with any other such."""
        return bool(np.isnan(as_real(self.case.tape.results[position])).all())

    @property
    def evidence(self) -> Evidence:
        """Account for every output of the reference."""
        states = [self._state(position) for position in range(len(self.case.tape.outputs))]
        gaps = [*self.gaps, *filter(None, map(self._gap, range(len(states)), states))]
        if self.alignment:
            gaps += self.alignment.gaps
        if not self.candidate.runs:  # a dump may hold any part of the layers, and no output at all
            states.append(State.MATCHED)
        findings = tuple(cause.finding for cause in self.causes)
        return Evidence(tuple(states), findings, tuple(gaps), secondary=bool(self.case.probe))

    def _state(self, position: int) -> State:
        output = self.outputs.get(position)
        if output is None and not self.refusal:
            return State.WAIVED if position in self.skip else State.LEFT_OUT
        if output is None or not output.passed:
            only_warned = self.case.probe and self.causes and not self.is_faulty
            return State.WAIVED if only_warned else State.WRONG
        if output.kind == "distribution":
            return State.IN_DISTRIBUTION if self.candidate.runs else State.LEFT_OUT
        return State.BLANK if self.is_blank(position) else State.of(output)

    def _gap(self, position: int, state: State) -> Gap | None:
        """Return what was not checked of an output. A probe adds to the samples, and so leaves no gap."""
        value = self.case.tape.outputs[position]
        if state is State.LEFT_OUT:
            side = "graph" if self.candidate.runs else "dump"
            why = "holds one draw of it" if position in self.outputs else "has no such output"
            return Gap(value.name, f"the {side} {why}")
        if self.case.probe:
            return None
        if state is State.BLANK:
            what = "all NaN" if value.size else "empty"
            return Gap(f"{value.name} on {self.case.label}", f"it is {what} on both sides")
        if state is State.EXCUSED:
            return excuses.gap_of(self.outputs[position], self.case.label)
        return None
