"""Repairs one fault after another, in the order in which they run."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx import stages
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.errors import GraphcheckError, first_line
from graphcheck.pipeline import Diagnosis
from graphcheck.precision import FP32
from graphcheck.repair import surgery
from graphcheck.repair.bugs import advice, frozen_inputs, moves
from graphcheck.repair.bugs.faults import Edited, Fault, Move, has_other_sizes
from graphcheck.repair.bugs.generality import Trials
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.workshop import OutOfTime, Repaired, Workshop, discard, quietly, worst_error
from graphcheck.report import wording
from graphcheck.results import Change


class BugSearch:
    """Each move that holds is kept, and the next fault is sought in its result."""

    def __init__(self, shop: Workshop, proof: Proof) -> None:
        self._shop, self._proof = shop, proof
        self._trials = Trials(shop, proof)
        self._changes: list[Change] = []
        self._mended: list[Cause] = []
        self._made: set[object] = set()  # a fault that is back after a move is not given the same move again
        self._worked: dict[object, str] = {}  # the kind of move that repaired each line of the source

    def run(self) -> Repaired | None:
        shop, result = self._shop, self._shop.first
        while fault := self._first_of(result):
            while fault:
                if not (found := self._repaired(fault)):
                    return None
                seen, fault = found, self._next_in(found)
            shop.go_on("checking the result on all samples")
            result = shop.diagnose(seen.candidate)
        if not self._changes:
            if shop.job.options.strict and result.comparison.gaps:
                shop.advice.append("--strict accepts no gap, and no move closes these.")
            return None
        if isinstance(proved := self._proof.concluded(result), Flaw):
            shop.note("the proof of all changes together", proved.said, worst_error(result.comparison))
            return None
        return Repaired(result.examined[0].candidate.source.graph.path, proved, self._changes)

    def has_frozen_input(self) -> bool:
        """Say whether the first fault is an input that the file lacks, which no lowering would give it."""
        fault = self._first_of(self._shop.first)
        return fault is not None and bool(fault.cause.frozen)

    def _counts(self, cause: Cause) -> bool:
        return cause.finding.severity == "error" or self._shop.job.options.strict

    def _first_of(self, result: Diagnosis) -> Fault | None:
        if result.comparison.verdict != "mismatch":
            return None
        if fault := self._frozen_in(result):
            return fault
        causes = sorted(filter(self._counts, result.causes), key=lambda cause: cause.position)
        for cause, seen in itertools.product(causes, result.examined):
            shown = (c.shadow is cause.shadow and c.finding.kind == cause.finding.kind for c in seen.causes)
            if any(shown) and (seen.written or cause.value is None):
                return self._staged(cause, seen)

        first = result.examined[0]
        if self._shop.job.options.strict and first.candidate.frozen:  # each is a gap
            paths = tuple(first.candidate.frozen)
            detail = f"the graph has no input for {', '.join(paths)}, and --strict accepts no frozen number"
            finding = blame.finding_at([], "interface", math.inf, 0.0, detail)
            return Fault(Cause(finding, frozen=paths), first)
        return None

    def _frozen_in(self, result: Diagnosis) -> Fault | None:
        """Return one fault for all inputs that the file lacks. It may explain the other faults."""
        paths = frozen_inputs.named_by(result)
        for seen in result.examined:
            for cause in seen.causes:
                if cause.frozen:
                    return Fault(dataclasses.replace(cause, frozen=paths), seen, result.examined[0])
        return None

    def _next_in(self, seen: Examination[OnnxCandidate]) -> Fault | None:
        cause = min(filter(self._counts, seen.causes), key=lambda c: c.position, default=None)
        return self._staged(cause, seen) if cause else None

    def _staged(self, cause: Cause, seen: Examination[OnnxCandidate]) -> Fault:
        """The first comparison found the stages, which takes further exports."""
        known = (c.finding.stage for c in self._shop.first.causes if same_fault(c, cause))
        stage = cause.finding.stage or stages.evident(cause, seen) or next(known, None)
        fault = Fault(cause.but(stage=stage), seen, self._right_at_first_sizes(seen))
        if paths := cause.frozen or frozen_inputs.behind(fault, self._shop, self._proof):
            return dataclasses.replace(fault, cause=dataclasses.replace(fault.cause, frozen=paths))
        return fault

    def _right_at_first_sizes(self, seen: Examination[OnnxCandidate]) -> Examination[OnnxCandidate] | None:
        """Return the same file on the first sample, if it is right there and `seen` has other sizes."""
        first = self._shop.start
        if not has_other_sizes(seen.case, first.case) or first.case.step is not None:
            return None
        if first.candidate.source is not seen.candidate.source or not first.written:
            with quietly():
                first = examine(observe(first.case, seen.candidate, self._shop.job.options))
        return None if first.is_faulty else first

    def _repaired(self, fault: Fault) -> Examination[OnnxCandidate] | None:
        """Try the moves until one holds. Returns the examination of its result on the fault's sample."""
        shop, finding, others = self._shop, fault.finding, self._trials.around(fault.seen)
        line, place = (finding.source, finding.op), (fault.place, fault.cause.position, finding.sample)
        for move in _preferring(self._worked.get(line), lambda: moves.against(fault, shop, others)):
            if (key := (place, move.kind, move.what)) in self._made:
                continue
            self._made.add(key)
            shop.go_on(f"attempt {len(shop.tried) + 1}: {move.what}")
            if found := self._attempt(fault, move):
                edited, seen = found
                self._changes.append(_change(fault, move, edited, seen))
                self._mended.append(fault.cause)
                self._worked[line] = move.kind
                shop.advice += advice.after_repair(fault, others)
                if edited.advice:
                    shop.advice.append(edited.advice)
                return seen
        shop.advice += advice.for_source(fault, others)
        return None

    def _attempt(self, fault: Fault, move: Move) -> tuple[Edited, Examination[OnnxCandidate]] | None:
        shop, candidate, error = self._shop, None, None
        try:
            with quietly():
                edited = move.apply(surgery.load(fault.graph))
                candidate = shop.candidate(
                    surgery.declaring(edited.model, fault.results), fault.seen.candidate
                )
                # Only a whole comparison shows a fault of the whole model, and feeds a new input.
                if fault.cause.value is None or fault.cause.frozen:
                    result = shop.diagnose(candidate)
                    seen = result.examined[0]
                    flaw = _flaw_of_the_whole(fault, result)
                else:
                    seen = examine(observe(fault.seen.case, candidate, shop.job.options))
                    flaw = self._flaw(fault, edited, seen)
                error = max((output.error for output in seen.outputs.values()), default=None)
                flaw = flaw or self._trials.flaw(seen, [*self._mended, fault.cause])
        except GraphcheckError as refusal:
            flaw = refusal.cause
        except OutOfTime:
            raise
        except Exception as surprise:  # any graph may hold what one move does not expect, and the next may do
            flaw = f"it raised {first_line(surprise)}"
        shop.note(move.what, flaw or "it holds", error)
        if not flaw:
            seen.candidate.close()
            return edited, seen
        if candidate:
            discard(candidate)
        return None

    def _flaw(self, fault: Fault, edited: Edited, seen: Examination[OnnxCandidate]) -> str | None:
        """A later fault may show only now, but none may be left where the move worked."""
        if seen.refusal and not fault.seen.refusal:
            return seen.refusal.message
        if len(seen.causes) >= len(fault.seen.causes) and _gives_the_same(seen, fault.seen):
            return "the fault stays"
        end = max(edited.end, fault.cause.position, *(value.index for value in fault.targets[:1]))
        new = [
            c for c in seen.causes if c.value is None and not any(same_fault(c, o) for o in fault.seen.causes)
        ]
        if left := [c for c in seen.causes if 0 <= c.position <= end and self._counts(c)] + new:
            return "the fault stays" if same_fault(left[0], fault.cause) else "it makes another fault"
        return None


def _flaw_of_the_whole(fault: Fault, result: Diagnosis) -> str | None:
    first = result.examined[0]
    if first.refusal and not (fault.seen.refusal and fault.seen.case is first.case):
        return first.refusal.message
    if fault.cause.frozen:  # an export may take an input in one place, and freeze it in the next
        faulty = next((seen for seen in result.examined if seen.is_faulty), None)
        return f"it is wrong on {faulty.case.label}" if faulty else None
    if any(same_fault(fault.cause, cause) for cause in result.causes):
        return "the fault stays"
    return None


def _change(fault: Fault, move: Move, edited: Edited, seen: Examination[OnnxCandidate]) -> Change:
    what = edited.what or move.what
    before = surgery.opset_of(fault.graph.model)
    after = surgery.opset_of(seen.candidate.source.graph.model)
    if before != after:
        what += f", which raised the file's opset from {before} to {after}"
    finding = fault.finding
    code = edited.code or fault.cause.workaround_code  # where the move has no line of its own
    return Change(edited.modules or finding.modules, edited.nodes, what, wording.reason(finding), code)


def _gives_the_same(one: Examination[OnnxCandidate], other: Examination[OnnxCandidate]) -> bool:
    """Where a move changes nothing, the blame may still go to a later layer."""
    errors = ((one.outputs[p].error, other.outputs[p].error) for p in other.failing if p in one.outputs)
    return (
        bool(one.failing)
        and one.failing == other.failing
        and all(math.isclose(*two, rel_tol=FP32.gate) and math.isfinite(two[0]) for two in errors)
    )


def _preferring(kind: str | None, found: Callable[[], Iterator[Move]]) -> Iterator[Move]:
    """A fault that is in every layer takes the same move in each."""
    yield from itertools.islice((move for move in found() if move.kind == kind), 1) if kind else ()
    yield from found()
