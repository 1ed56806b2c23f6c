"""One sample on one provider, as deployed: its outputs, and room for what the shadow run finds."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

from graphcheck.align.alignment import Alignment, align
from graphcheck.align.blame import Cause
from graphcheck.align.limits import Tolerance
from graphcheck.align.outputs import Judge, pair_outputs
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.examine.candidate import Candidate
from graphcheck.examine.cases import Case
from graphcheck.graph.taps import Tapping
from graphcheck.graph.target import Outputs, Target
from graphcheck.results import Output
from graphcheck.tensors.store import Store

_GROSS = 0.05


@dataclass
class Run:
    """Creating one runs the untapped graph and judges its outputs."""

    case: Case
    candidate: Candidate
    target: Target
    tolerance: Tolerance
    max_error: float | None = None
    shallow: bool = False  # only the outputs will be looked at
    outputs: dict[int, Output] = field(default_factory=dict)  # by position among the reference's
    causes: list[Cause] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    alignment: Alignment | None = None  # the one to report
    written: tuple[Alignment, Tapping] | None = None  # that of the graph as it is written
    refusal: str | None = None  # why the graph did not run on this sample

    def __post_init__(self) -> None:
        tape = self.case.tape
        self.feeds = self.candidate.feeds(self.case)
        self.judge = Judge(tape, self.tolerance, self.max_error, shallow=self.shallow)
        self.deployed: Outputs = {}
        try:
            self.deployed = self.target.run(self.feeds)
        except ProviderError as error:
            # A graph that runs on the first sample and not on another one is wrong, not out of order.
            if isinstance(error, ProviderCrash) or not (self.case.index or self.case.probe) or self.shallow:
                raise
            self.refusal = error.cause
        self.pairs = pair_outputs(tape, self.deployed, ordered=self.candidate.exported is not None)
        self.outputs = self.judged(self.deployed, calibrate=self.shallow)
        if not self.refusal:
            self._note_missing()

    def _note_missing(self) -> None:
        """Somebody's file may leave an output out on purpose; an export may not."""
        tape = self.case.tape
        missing = [
            i for i, value in enumerate(tape.outputs) if i not in self.pairs and value not in tape.numbers
        ]
        if not missing:
            return
        names = [tape.outputs[position].name for position in missing]
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        self.notices.append(f"The graph has no output for {listed}, which was not compared.")
        if not self.pairs or self.candidate.exported:
            detail = f"the graph has {len(self.deployed)} outputs, and the reference {len(tape.outputs)}"
            self.outputs[missing[0]] = Output(
                names[0], self.case.index, math.inf, 0.0, False, "shape", detail
            )

    @property
    def failing(self) -> list[int]:
        return [position for position, output in self.outputs.items() if not output.passed]

    def judged(self, outputs: Outputs, *, calibrate: bool = True) -> dict[int, Output]:
        """Judge any run's outputs, paired as the deployed ones are."""
        return {
            position: self.judge.judge(position, outputs[name].read(), self.case.index, calibrate=calibrate)
            for position, name in self.pairs.items()
            if name in outputs
        }

    def calibrate(self) -> None:
        """Give a measured limit to each output that is over its floor, unless a fault plainly spoils it."""
        for position in self.failing:
            if position in self.pairs and not (self.causes and self.outputs[position].error > _GROSS):
                actual = self.deployed[self.pairs[position]].read()
                self.outputs[position] = self.judge.judge(position, actual, self.case.index)

    def align(self, store: Store, *, as_written: bool) -> Alignment:
        """Run the shadow run against some tapping of the graph."""
        lossy = self.target.worker.provider.precision != "fp32"
        tolerance, foreign = self.tolerance, as_written and self.candidate.foreign
        if not as_written and tolerance.declared != "int8":  # the optimizer drops the casts that showed it
            tolerance = dataclasses.replace(tolerance, everywhere=tolerance.precision)
        return align(self.case.tape, store, tolerance, self.pairs, lossy=lossy, foreign=foreign)
