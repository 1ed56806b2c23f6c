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
from graphcheck.check import draws
from graphcheck.check.judge import Judge
from graphcheck.check.pairing import Pairing, is_skipped, pair
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.options import Options
from graphcheck.precision import POLICIES, Tolerance
from graphcheck.reference.model import Case
from graphcheck.results import Gap, Output
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Trace
from graphcheck.verdict import Evidence, State


@dataclass(frozen=True, eq=False)
class Examination:
    """Outputs are known by their position among the reference's."""

    case: Case
    candidate: Candidate
    tolerance: Tolerance
    judge: Judge
    skip: set[int]  # by `--skip-output`
    deployed: Outputs = field(default_factory=dict)
    pairing: Pairing = field(default_factory=Pairing)
    outputs: Mapping[int, Output] = field(default_factory=dict)
    refusal: str | None = None  # why the graph did not run on this sample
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

    def judged(self, outputs: Outputs, *, calibrate: bool = True) -> dict[int, Output]:
        """Judge any run's outputs, paired as the deployed ones are."""
        present = ((position, outputs[name]) for position, name in self.pairs.items() if name in outputs)
        found = {p: self.judge.judge(p, tensor.read(), calibrate=calibrate) for p, tensor in present}
        # A budget is for what the user reads. A cache is held to its layers' limits.
        free = (p for p in self.cached if self.tolerance.budgeted and p in found and found[p].kind == "value")
        return found | {p: dataclasses.replace(found[p], passed=True, limit=None, detail=None) for p in free}

    def paired(self, results: list[np.ndarray] | None = None) -> Pairing:
        """Pair the deployed graph's outputs with the reference's, or with `results` in their place."""
        tape, chosen, ordered = self.case.tape, self.onnx.chosen_names, bool(self.onnx.source.exported)
        shapes, cache = {value.name: value.shape for value in tape.outputs}, self.onnx.cache
        # A cache of another shape is the graph's own business, and the next step shows if it is wrong.
        known = {
            n: own
            for n, own in cache.items()
            if own and n in self.deployed and self.deployed[n].shape == shapes.get(own)
        }
        actual = {
            name: tensor for name, tensor in self.deployed.items() if name in known or name not in cache
        }
        return pair(tape, actual, chosen, ordered=ordered, skip=self.skip, results=results, known=known)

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
        return align(self.case.tape, trace, tolerance, self.pairs, lossy=lossy, foreign=foreign)

    def says_nothing(self, position: int) -> bool:
        """An output that is empty or all NaN agrees with any other such."""
        return bool(np.isnan(as_real(self.case.tape.results[position])).all())

    @property
    def evidence(self) -> Evidence:
        """Account for every output of the reference."""
        case, states, gaps = self.case, [], list(self.gaps)
        for position, value in enumerate(case.tape.outputs):
            states.append(state := self._state(position))
            if state is State.LEFT_OUT:
                why = "has no such output" if position not in self.outputs else "holds one draw of it"
                gaps.append(Gap(value.name, f"the {'graph' if self.candidate.runs else 'dump'} {why}"))
            elif state is State.MATCHED and not case.probe and self.says_nothing(position):
                what = "all NaN" if value.size else "empty"
                gaps.append(Gap(f"{value.name} on {case.label}", f"it is {what} on both sides"))
        gaps += self.alignment.gaps if self.alignment else ()
        if self.pairing.reordered:
            order = ", ".join(f"{case.tape.outputs[p].name} is {name}" for p, name in self.pairs.items())
            gaps.append(Gap("the order of the outputs", f"they agree only in another one: {order}"))
        return Evidence(tuple(states), tuple(cause.finding for cause in self.causes), tuple(gaps))

    def _state(self, position: int) -> State:
        output = self.outputs.get(position)
        if output is None and not self.refusal:
            return State.WAIVED if position in self.skip else State.LEFT_OUT
        if output is None or not output.passed:
            warned = (
                self.case.probe and self.causes and all(c.finding.severity != "error" for c in self.causes)
            )
            return State.WAIVED if warned else State.WRONG
        if output.kind == "distribution":
            return State.IN_DISTRIBUTION if self.candidate.runs else State.LEFT_OUT
        return State.MATCHED


def begin(case: Case, candidate: Candidate, options: Options, *, shallow: bool = False) -> Examination:
    """Return an examination that has seen nothing yet."""
    tolerance = candidate.tolerance(options, case)
    skip = {p for p, value in enumerate(case.tape.outputs) if is_skipped(value.name, options.skip_output)}
    unread = {n: kind for n, kind in case.tape.unread.items() if not is_skipped(n, options.skip_output)}
    gaps = (
        Gap(name, f"it is a {kind}, whose contents graphcheck cannot list") for name, kind in unread.items()
    )
    seen = Examination(case, candidate, tolerance, Judge(case, tolerance, shallow=shallow), skip)
    return seen.adding(gaps=[*case.gaps, *gaps])


def observe(case: Case, candidate: OnnxCandidate, options: Options, *, shallow: bool = False) -> Examination:
    """Run the untapped graph, and judge its outputs. A `shallow` caller makes its own random draws."""
    seen = begin(case, candidate, options, shallow=shallow)
    try:
        seen = seen.but(deployed=candidate.outputs(case))
    except ProviderError as error:
        # A graph that runs on the first sample and not on another one is wrong, not out of order.
        if isinstance(error, ProviderCrash) or not (case.index or case.step or case.probe) or shallow:
            raise
        return seen.but(refusal=error.cause)
    seen = seen.but(pairing=seen.paired())
    seen = seen.but(outputs=seen.judged(seen.deployed, calibrate=shallow))
    if not shallow:
        seen = seen.adding(outputs=draws.judged(case, candidate, seen.pairs, seen.outputs, seen.tolerance))
    # Somebody's file may leave an output out on purpose; an export may not, and no file may leave all out.
    outputs = case.tape.outputs
    missing = [
        i for i, v in enumerate(outputs) if i not in {*seen.pairs, *seen.skip} and v not in case.tape.numbers
    ]
    if not seen.pairs or (missing and candidate.source.exported):
        position = next(iter(missing), 0)
        detail = f"the graph has {len(seen.deployed)} outputs, none of which is {outputs[position].name}"
        lacking = Output(outputs[position].name, case.index, math.inf, 0.0, False, "shape", detail)
        return seen.adding(outputs={position: lacking})
    return seen
