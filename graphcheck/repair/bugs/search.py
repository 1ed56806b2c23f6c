"""Repairs one fault after another, in the order in which they run."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.examination import Examination
from graphcheck.check.examine import examine
from graphcheck.check.merging import same_fault
from graphcheck.check.observing import observe
from graphcheck.errors import GraphcheckError, first_line
from graphcheck.explain import stages
from graphcheck.pipeline import Diagnosis
from graphcheck.precision import FP32
from graphcheck.repair import surgery
from graphcheck.repair.bugs import advice, moves
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.bugs.generality import Trials
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.workshop import OutOfTime, Repaired, Workshop, discard, quietly, worst_error
from graphcheck.report import wording
from graphcheck.results import Change, Finding


class Search:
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
            result = shop.diagnose(seen.onnx)
        if not self._changes:
            shop.advice += ["--strict accepts no gap, and no move closes these."] * bool(
                shop.job.options.strict and result.comparison.gaps
            )
            return None
        if isinstance(proved := self._proof.concluded(result), Flaw):
            shop.note("the proof of all changes together", proved.said, worst_error(result.comparison))
            return None
        return Repaired(result.examined[0].onnx.source.graph.path, proved, self._changes)

    def _counts(self, cause: Cause) -> bool:
        return cause.finding.severity == "error" or self._shop.job.options.strict

    def _first_of(self, result: Diagnosis) -> Fault | None:
        causes = [*filter(self._counts, result.causes)] if result.comparison.verdict == "mismatch" else []
        for cause, seen in itertools.product(sorted(causes, key=lambda c: c.position), result.examined):
            shown = (c.shadow is cause.shadow and c.finding.kind == cause.finding.kind for c in seen.causes)
            if any(shown) and (seen.written or cause.value is None):
                return self._staged(cause, seen)
        if self._shop.job.options.strict and (seen := result.examined[0]).pairing.reordered:
            detail = "the outputs agree only in another order"
            return Fault(Cause(blame.finding_at([], "interface", math.inf, 0.0, detail)), seen)
        return None

    def _next_in(self, seen: Examination) -> Fault | None:
        cause = min(filter(self._counts, seen.causes), key=lambda c: c.position, default=None)
        return self._staged(cause, seen) if cause else None

    def _staged(self, cause: Cause, seen: Examination) -> Fault:
        """The first comparison found the stages, which takes further exports."""
        known = (c.finding.stage for c in self._shop.first.causes if same_fault(c, cause))
        stage = cause.finding.stage or stages.evident(cause, seen) or next(known, None)
        return Fault(cause.but(stage=stage), seen)

    def _repaired(self, fault: Fault) -> Examination | None:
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
                modules, what = edited.modules or finding.modules, edited.what or move.what
                opsets = [surgery.opset_of(each.onnx.source.graph.model) for each in (fault.seen, seen)]
                what += ", which raised the file's opset from {} to {}".format(*opsets) * (
                    opsets[0] != opsets[1]
                )
                self._changes.append(
                    Change(
                        modules,
                        edited.nodes,
                        what,
                        wording.reason(finding),
                        edited.code or _seen_to_work(finding),
                    )
                )
                self._mended.append(fault.cause)
                self._worked[line] = move.kind
                shop.advice += advice.for_source(fault, others) if finding.stage == "capture" else []
                return seen
        shop.advice += advice.for_source(fault, others)
        return None

    def _attempt(self, fault: Fault, move: Move) -> tuple[Edited, Examination] | None:
        shop, case, candidate, error = self._shop, fault.seen.case, None, None
        try:
            with quietly():
                edited = move.apply(surgery.load(fault.graph))
                candidate = shop.candidate(surgery.declaring(edited.model, fault.results), fault.seen.onnx)
                if fault.cause.value is None:  # only a whole comparison shows a fault of the whole model
                    seen = shop.diagnose(candidate).examined[0]
                else:
                    seen = examine(observe(case, candidate, self._shop.job.options))
                error = max((output.error for output in seen.outputs.values()), default=None)
                flaw = self._flaw(fault, edited, seen) or self._trials.flaw(
                    seen, [*self._mended, fault.cause]
                )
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

    def _flaw(self, fault: Fault, edited: Edited, seen: Examination) -> str | None:
        """A later fault may show only now, but none may be left where the move worked."""
        if seen.refusal and not fault.seen.refusal:
            return seen.refusal.message
        if fault.cause.value is None:
            return "the fault stays" if any(same_fault(fault.cause, c) for c in seen.causes) else None
        if len(seen.causes) >= len(fault.seen.causes) and _gives_the_same(seen, fault.seen):
            return "the fault stays"
        end = max(edited.end, fault.cause.position, *(value.index for value in fault.targets[:1]))
        new = [
            c for c in seen.causes if c.value is None and not any(same_fault(c, o) for o in fault.seen.causes)
        ]
        if left := [c for c in seen.causes if 0 <= c.position <= end and self._counts(c)] + new:
            return "the fault stays" if same_fault(left[0], fault.cause) else "it makes another fault"
        return None


def _seen_to_work(finding: Finding) -> str | None:
    """Where a move has no line of its own, the comparison may have found one."""
    if setting := re.match(r"export with (\w+=\w+)", finding.workaround or ""):
        return f"torch.onnx.export(model, args, path, {setting[1]})"
    if setting := re.match(r"pass (disabled_optimizers=\[.*\])", finding.workaround or ""):
        return f"onnxruntime.InferenceSession(path, {setting[1]})  # for a file without this change"
    return None


def _gives_the_same(one: Examination, other: Examination) -> bool:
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
