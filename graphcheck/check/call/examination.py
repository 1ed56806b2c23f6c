"""All that is known of one call on one candidate. Variables of this type are called `seen`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self

import numpy as np
from typing_extensions import TypeVar

from graphcheck.align.alignment import Alignment
from graphcheck.align.blame import Cause
from graphcheck.interface.candidate import Candidate, Observation, Refusal, Runnable
from graphcheck.interface.pairing import Pairing
from graphcheck.options import Options
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import Tolerance
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Value, descendants
from graphcheck.results import Gap, Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import as_real
from graphcheck.verdict import Evidence, State, excuses

# The candidate's own type, so that a kind gets back examinations of what it put in.
C = TypeVar("C", bound=Candidate, default=Candidate, covariant=True)
R = TypeVar("R", bound=Runnable)


@dataclass(frozen=True, eq=False)
class Examination(Generic[C]):
    """It never changes: each step of the check returns a fuller one.

    Outputs are known by their position among the reference's.
    """

    case: Case
    candidate: C
    options: Options
    gauge: Gauge  # measures any values for an output against the reference's
    skip: set[int]  # by `--skip-output`
    observation: Observation = field(default_factory=Observation)
    pairing: Pairing = field(default_factory=Pairing)
    outputs: Mapping[int, Output] = field(default_factory=dict)
    written: Alignment | None = None  # of the candidate as it is written, before any fusion
    fused: Alignment | None = None  # of the candidate as deployed, where its outputs are others
    alignment: Alignment | None = None  # the one of those two that is reported
    causes: tuple[Cause, ...] = ()
    notices: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()

    def but(self, **fields: Any) -> Self:
        """Return it with other fields."""
        return dataclasses.replace(self, **fields)

    def adding(
        self,
        *,
        causes: Iterable[Cause] = (),
        notices: Iterable[str] = (),
        gaps: Iterable[Gap] = (),
        outputs: Mapping[int, Output] | None = None,
    ) -> Self:
        """Return it with more known. The `outputs` replace those at their positions."""
        return self.but(
            causes=(*self.causes, *causes),
            notices=(*self.notices, *notices),
            gaps=(*self.gaps, *gaps),
            outputs={**self.outputs, **(outputs or {})},
        )

    def led_by(self, cause: Cause) -> Self:
        """Return it with a further cause, which comes before the others."""
        return self.but(causes=(cause, *self.causes))

    def released(self) -> Self:
        """Return it without its layers, and delete their tensors, or many calls would fill the disk."""
        for alignment in (self.written, self.alignment, self.fused):
            if alignment:
                alignment.shadow.catalog.trace.discard()
        gaps = self.alignment.gaps if self.alignment else ()
        return self.but(written=None, alignment=None, fused=None).adding(gaps=gaps)

    # The outputs.

    @property
    def tolerance(self) -> Tolerance:
        return self.gauge.expectation.tolerance

    @property
    def deployed(self) -> Outputs:
        """The candidate's outputs in its untapped run."""
        return self.observation.outputs

    @property
    def refusal(self) -> Refusal | None:
        return self.observation.refusal

    @property
    def pairs(self) -> dict[int, str]:
        """The candidate's name for each output that it has."""
        return self.pairing.names

    @property
    def failing(self) -> list[int]:
        """The outputs that are over their limits, and have no excuse."""
        return [position for position, output in self.outputs.items() if not output.passed]

    @property
    def cached(self) -> list[int]:
        """The outputs that are the candidate's cache."""
        if not isinstance(self.candidate, Runnable):
            return []
        return [position for position, name in self.pairs.items() if name in self.candidate.cache]

    @property
    def reported(self) -> dict[int, Output]:
        """The outputs or, for a call that the candidate refused, one row that says so."""
        if self.refusal:
            name = self.case.tape.outputs[0].name
            return {0: Output(name, self.case.index, math.inf, 0.0, False, "shape", self.refusal.message)}
        rows = dict(self.outputs)
        for position, output in self.outputs.items():
            if output.passed and not output.error and self.is_blank(position):
                rows[position] = dataclasses.replace(output, incomparable=self._why_blank(position))
        return rows

    def actual(self, position: int) -> np.ndarray:
        """Return the candidate's values for one of the reference's outputs, as deployed."""
        return self.deployed[self.pairs[position]].read()

    def measured(self, outputs: Outputs, *, calibrate: bool = True) -> dict[int, Output]:
        """Return the measurements of any run's outputs, paired as the deployed ones are."""
        measurements = {}
        cached = self.cached
        for position, name in self.pairs.items():
            if name not in outputs:
                continue
            output = self.gauge.measure(position, outputs[name].read(), calibrate=calibrate)
            is_over_budget = self.tolerance.budgeted and output.kind == "value" and not output.passed
            if is_over_budget and position in cached:
                output = excuses.granted(output, excuses.cache(output.error))
            measurements[position] = output
        return measurements

    def is_blank(self, position: int) -> bool:
        """Say whether an output is empty or all NaN, and so agrees with any other such."""
        return bool(np.isnan(as_real(self.case.tape.results[position])).all())

    def _why_blank(self, position: int) -> str:
        what = "all NaN" if self.case.tape.outputs[position].size else "empty"
        return f"it is {what} on both sides"

    # What is wrong.

    @property
    def is_suspect(self) -> bool:
        """Whether something is wrong that only the layers can place."""
        return bool(self.failing or self.refusal or self.pairing.misnamed or self.other_numbers)

    @property
    def is_faulty(self) -> bool:
        """Whether one of its findings fails the run."""
        return any(cause.finding.severity == "error" for cause in self.causes)

    @property
    def other_numbers(self) -> list[str]:
        """The Python numbers that the candidate has frozen, and for which this call has another value."""
        return self.other_numbers_in(self.case.inputs)

    def other_numbers_in(self, inputs: Mapping[str, np.ndarray]) -> list[str]:
        """Return the same for the inputs of any call."""
        if not isinstance(self.candidate, Runnable):
            return []
        paths = []
        for path, frozen in self.candidate.frozen.items():
            if path in inputs and not np.array_equal(inputs[path], frozen):
                paths.append(path)
        return paths

    def reach(self, cause: Cause) -> set[Value]:
        """Return the values that a fault can spoil."""
        if cause.value is None:
            return set(self.case.tape.outputs)
        spoiled: set[Value] = set()
        for value in cause.values:
            if value not in spoiled:
                spoiled |= {value, *descendants(value)}
        return spoiled

    # What the verdict gets.

    @property
    def evidence(self) -> Evidence:
        """The state of every output of the reference, the findings, and what was not checked."""
        states = []
        gaps = list(self.gaps)
        for position in range(len(self.case.tape.outputs)):
            states.append(self._state(position))
            gap = self._gap(position, states[-1])
            if gap:
                gaps.append(gap)
        if self.alignment:
            gaps += self.alignment.gaps
        if not isinstance(self.candidate, Runnable):  # a dump may hold any layers, and no output at all
            states.append(State.MATCHED)
        findings = tuple(cause.finding for cause in self.causes)
        return Evidence(tuple(states), findings, tuple(gaps), secondary=bool(self.case.probe))

    def _state(self, position: int) -> State:
        output = self.outputs.get(position)
        if output is None and not self.refusal:
            return State.WAIVED if position in self.skip else State.LEFT_OUT
        if output is None or not output.passed:
            only_warned_of = self.case.probe and self.causes and not self.is_faulty
            return State.WAIVED if only_warned_of else State.WRONG
        if output.kind == "distribution":  # which one recorded draw cannot show
            return State.IN_DISTRIBUTION if isinstance(self.candidate, Runnable) else State.LEFT_OUT
        if self.is_blank(position):
            return State.BLANK
        return State.of(output)

    def _gap(self, position: int, state: State) -> Gap | None:
        """Return what was not checked of an output."""
        value = self.case.tape.outputs[position]
        if state is State.LEFT_OUT:
            noun = self.candidate.interface.noun if isinstance(self.candidate, Runnable) else "dump"
            why = (
                "holds only one draw of this random output"
                if position in self.outputs
                else "has no such output"
            )
            return Gap(value.name, f"the {noun} {why}")
        if self.case.probe:  # a probe only adds to the samples
            return None
        if state is State.BLANK:
            return Gap(f"{value.name} on {self.case.label}", self._why_blank(position))
        if state is State.EXCUSED:
            return excuses.gap_of(self.outputs[position], self.case.label)
        return None
