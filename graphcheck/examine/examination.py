"""Examines one sample on one provider."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from graphcheck import progress
from graphcheck.align import blame, hidden
from graphcheck.align.alignment import Alignment, adopted_outputs, align
from graphcheck.align.blame import Cause
from graphcheck.align.limits import Tolerance
from graphcheck.align.noise import EPSILON
from graphcheck.align.outputs import Judge, pair_outputs
from graphcheck.align.tape import descendants
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.examine.candidate import Candidate
from graphcheck.examine.cases import Case
from graphcheck.examine.merging import same_fault
from graphcheck.graph.taps import Tapping
from graphcheck.graph.target import Outputs, Target
from graphcheck.results import Output
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.tensors.store import Store

_MUCH_WORSE = 3


@dataclass
class Examination:
    """The outputs are judged on creation; `localize` adds the layers and the causes."""

    case: Case
    candidate: Candidate
    target: Target
    tolerance: Tolerance
    max_error: float | None = None
    shallow: bool = False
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
        missing = [
            v.name for i, v in enumerate(tape.outputs) if i not in self.pairs and v not in tape.numbers
        ]
        if missing and not self.refusal:
            self.notices.append(f"The graph has no output for {_some(missing)}, which was not compared.")
            if not self.pairs or self.candidate.exported:
                position = next(i for i in range(len(tape.outputs)) if i not in self.pairs)
                detail = f"the graph has {len(self.deployed)} outputs, and the reference {len(tape.outputs)}"
                self.outputs[position] = Output(
                    missing[0], self.case.index, math.inf, 0.0, False, "shape", detail
                )

    def judged(self, outputs: Outputs, *, calibrate: bool = True) -> dict[int, Output]:
        """Judge a run's outputs, paired as the deployed ones are."""
        pairs = {position: name for position, name in self.pairs.items() if name in outputs}
        return {
            p: self.judge.judge(p, outputs[n].read(), self.case.index, calibrate=calibrate)
            for p, n in pairs.items()
        }

    @property
    def failing(self) -> list[int]:
        return [position for position, output in self.outputs.items() if not output.passed]

    def calibrate(self) -> None:
        """Give a measured limit to each output that is over its floor."""
        for position in self.failing:
            gross = bool(self.causes) and self.outputs[position].error > 0.05
            if position in self.pairs and not gross:
                actual = self.deployed[self.pairs[position]].read()
                self.outputs[position] = self.judge.judge(position, actual, self.case.index)

    def localize(self) -> Examination:
        """Run the shadow run, on the optimized graph too if the deployed outputs ask for that."""
        progress.step(f"comparing layers on {self.case.label}")
        store, tapping = self.target.tap(self.feeds, self.case.sizes)
        self._pair_again(store)
        self.alignment = self._align(store, foreign=self.candidate.foreign)
        self.written = (self.alignment, tapping)
        self.causes = list(self.alignment.causes)
        if self.refusal:
            self.causes = self.causes or [hidden.refused(self.alignment.shadow, tapping.failed, self.refusal)]
            _update(self.causes[0], stage=None if tapping.failed else "runtime-optimizer")
        else:
            self.calibrate()
            parted = self._parted(tapping.outputs())
            if parted and all(cause.value for cause in self.causes):  # a fault of the whole model says enough
                self._follow_deployed(parted)
            self._explain_outputs()
        self._weigh()
        self.notices += self.alignment.notices
        return self

    def _pair_again(self, store: Store) -> None:
        """After a gross fault, values cannot tell nameless outputs of one size apart; adopted values can."""
        sizes = [math.prod(output.shape) for output in self.deployed.values()]
        ours = [result.size for result in self.case.tape.results]
        alike = len(set(sizes)) < len(sizes) or len(set(ours)) < len(ours)
        if self.candidate.foreign and alike and any(output.error > 0.1 for output in self.outputs.values()):
            results = adopted_outputs(self.case.tape, store, self.tolerance)
            self.pairs = pair_outputs(self.case.tape, self.deployed, ordered=False, results=results)
            self.outputs = self.judged(self.deployed, calibrate=False)

    def _align(self, store: Store, *, foreign: bool = False) -> Alignment:
        lossy = self.target.worker.provider.precision != "fp32"
        return align(self.case.tape, store, self.tolerance, self.pairs, lossy=lossy, foreign=foreign)

    def _shift(self, position: int, other: Outputs) -> float:
        name = self.pairs[position]
        if name not in other or other[name].shape != self.deployed[name].shape:
            return math.inf
        return difference(other[name].read(), self.deployed[name].read()).error

    def _parted(self, tapped: Outputs) -> list[int]:
        """Return the outputs on which the deployed run is not the tapped one, beyond noise."""
        theirs, parted = self.judged(tapped, calibrate=False), []
        for position in self.pairs:
            ours, shift = self.outputs[position], self._shift(position, tapped)
            if self.case.tape.outputs[position].random or not shift:
                continue
            if self.tolerance.precision == "fp32" or self.tolerance.fixed or ours.kind != "value":
                wrong = not ours.passed or (
                    position in theirs and not theirs[position].passed and self.causes
                )
                if wrong and shift > (ours.limit or 0) / 2:
                    parted.append(position)
            elif not is_exact(self.case.tape.results[position].dtype):
                noise = EPSILON.get(self.tolerance.precision, 0.01) * (8 if self.tolerance.rough else 1)
                if position not in theirs or ours.error > _MUCH_WORSE * theirs[position].error + 2 * noise:
                    detail = "much worse as deployed than with its layers tapped"
                    self.outputs[position] = dataclasses.replace(ours, passed=False, detail=detail)
                    parted.append(position)
        if self.target.worker.provider.compiles and (
            shift := max((self._shift(p, tapped) for p in self.pairs), default=0)
        ):
            if (parted or not self.case.index) and not any(value.random for value in self.case.tape.outputs):
                self.notices.append(
                    f"Tapping moved the outputs by {shift:.1e}; the verdict is from the untapped run."
                )
        return parted

    def _follow_deployed(self, parted: list[int]) -> None:
        """The taps changed the graph, so look again in a way that does not."""
        target, compiles = self.target, self.target.worker.provider.compiles
        if not compiles and target.opt_level == "none" and self.tolerance.precision == "fp32":
            return
        progress.step("comparing the layers of the graph as deployed")
        try:
            if compiles or target.opt_level == "none":
                slack = {p: min(self.outputs[p].error, 1.0) / _MUCH_WORSE for p in parted}
                store, _ = target.tap_sparingly(
                    self.feeds, lambda got: all(self._shift(p, got) <= slack[p] for p in parted)
                )
            else:
                store, _ = target.tap_optimized(self.feeds, self.case.sizes)
        except ProviderError as error:
            self.notices.append(f"The graph as deployed could not be tapped: {error.cause}")
            return
        assert self.alignment is not None
        deployed = self._align(store)
        new = [c for c in deployed.causes if not any(same_fault(c, old, loosely=True) for old in self.causes)]
        kept = [
            c for c in self.causes if any(same_fault(c, other, loosely=True) for other in deployed.causes)
        ]
        for cause in new:
            _update(cause, stage="kernel" if compiles or target.opt_level == "none" else "runtime-optimizer")
        if new or len(kept) < len(self.causes) or not self.causes:
            self.alignment = deployed
        self.causes = sorted([*kept, *new], key=lambda cause: cause.value.index if cause.value else -1)

    def _explain_outputs(self) -> None:
        """Every failing output gets a cause, or is shown to fail by noise alone."""
        tape = self.case.tape
        for position in self.failing:
            value, output = tape.outputs[position], self.outputs[position]
            if any(
                cause.value in (None, value) or value in descendants(cause.value)
                for cause in self.causes
                if cause.value
            ) or any(cause.value is None for cause in self.causes):
                continue
            if output.limit == self.max_error is not None and output.kind == "value" and not output.detail:
                detail = f"no layer is at fault, but {output.name} errs by more than --max-error allows"
                self.causes.append(
                    Cause(
                        blame.finding_at(
                            self._worst_steps(), "precision", output.error, output.limit or 0, detail
                        )
                    )
                )
            elif cause := self._hidden(position):
                if (
                    self.written
                    and self.alignment is not self.written[0]
                    and not self.target.worker.provider.compiles
                ):
                    _update(cause, stage="runtime-optimizer")
                self.causes.append(cause)

    def _worst_steps(self) -> list:
        assert self.alignment is not None
        shadow = self.alignment.shadow
        rows = [row for row in shadow.rows.values() if row.value.step]
        return blame.busy_steps(shadow, max(rows, key=lambda row: row.verdict.error).value) if rows else []

    def _hidden(self, position: int) -> Cause | None:
        assert self.alignment is not None
        shadow, value, output = (
            self.alignment.shadow,
            self.case.tape.outputs[position],
            self.outputs[position],
        )
        same_size = (
            position in self.pairs
            and math.prod(self.deployed[self.pairs[position]].shape) == self.case.tape.results[position].size
        )
        if output.kind == "dtype" or (output.kind == "shape" and same_size):
            return hidden.wrong_form(shadow, value, output)
        jump = (
            hidden.first_jump(shadow, value)
            if position in self.pairs and not output.detail or output.kind in ("shape", "nonfinite")
            else None
        )
        if not self.tolerance.fixed and position in self.pairs:
            if jump and jump[1]:
                self._excuse(
                    position,
                    f"a tie or a rounding flip in {jump[0].op} ({jump[0].site.module or 'the model'})",
                )
                return None
            if output.kind == "value" and not output.detail and self.judge.is_chaotic(position, output.error):
                self._excuse(position, "the model's own sensitivity to rounding")
                return None

        def fails(actual: np.ndarray) -> bool:
            return not self.judge.judge(position, actual, self.case.index).passed

        cause = hidden.amplified(shadow, value, output, fails, jump[0] if jump else None)
        if cause is None:
            steps = [
                s
                for s in self.case.tape.steps[::-1]
                if not s.moves and s.outputs and value in descendants(s.outputs[0])
            ][:1]
            detail = output.detail or f"{output.name} differs, and no layer shows why"
            cause = Cause(
                blame.finding_at(steps, output.kind, output.error, output.limit or 0.0, detail), shadow, value
            )
        return cause

    def _excuse(self, position: int, reason: str) -> None:
        output = self.outputs[position]
        self.outputs[position] = dataclasses.replace(
            output, passed=True, limit=None, detail=f"differs by {reason}"
        )
        self.notices.append(f"On {self.case.label}, {output.name} differs by {reason}; every layer agrees.")

    def _weigh(self) -> None:
        """A fault is a warning where every output that it reaches was shown to be unharmed."""
        tape = self.case.tape
        unproven = {
            tape.outputs[p] for p, output in self.outputs.items() if not output.passed or output.limit is None
        }
        low = self.tolerance.precision != "fp32" and not self.tolerance.fixed
        for cause in self.causes:
            reached = {cause.value, *descendants(cause.value)} if cause.value else set(tape.outputs)
            harmful = (
                low or bool(self.refusal) or bool(unproven & reached) or cause.finding.kind == "precision"
            )
            lenient = self.case.degenerate or (self.case.probe is not None and self.refusal is not None)
            _update(
                cause,
                severity="error" if harmful and not lenient else "warning",
                sample=self.case.index,
                probe=self.case.probe,
                provider=cause.finding.provider or self.target.worker.name,
            )


def _update(cause: Cause, **fields: object) -> None:
    cause.finding = dataclasses.replace(cause.finding, **fields)  # type: ignore[arg-type]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
