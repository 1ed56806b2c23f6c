"""Repairs one fault after another, in the order in which they run.

The idea: the alignment says where the first fault is, and its stage says which moves are likely to help. No
move is known to be right beforehand, so each is made on a copy of the graph, and the result is checked.
The first move that holds is kept, and the next fault is sought in its result. Once the sample at hand shows
no more faults, all samples are compared again, and any fault that they show starts another round.

The invariant: a move is kept only if its fault is gone, none is left up to the place where it worked, and all
samples and probes that the first file got right are still right. A failed move leaves only a note. So the
file at hand has no fault before the next one, and a move may rely on the tensors up to there.

The search never takes a kept move back, and never makes the same move twice at one place. It gives up at the
first fault against which no move holds, and it returns only a file that has passed the whole proof.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.reference.model import Case
from graphcheck.repair import surgery
from graphcheck.repair.bugs import advice, attempts
from graphcheck.repair.bugs.attempts import HeldMove
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves import order
from graphcheck.repair.bugs.moves.move import Move
from graphcheck.repair.bugs.next_fault import FaultQueue
from graphcheck.repair.bugs.other_inputs import OtherInputs
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.workshop import Checked, Repaired, Workshop, worst_error
from graphcheck.report import wording
from graphcheck.results import Change

# A move mends one place of the file, and such a line changes the user's whole export.
_NOT_MEASURED = "# What a whole export reaches with this was not measured: run compare on it."


class _OpOnALine(NamedTuple):
    """Where in the source a fault is. All the layers that run this line share it."""

    source: str | None
    op: str | None

    @classmethod
    def of(cls, fault: Fault) -> _OpOnALine:
        return cls(fault.finding.source, fault.finding.op)


class _MoveAtAPlace(NamedTuple):
    """What tells one attempt from another."""

    place: str
    position: int
    sample: int
    kind: Hashable
    what: str

    @classmethod
    def of(cls, fault: Fault, move: Move) -> _MoveAtAPlace:
        return cls(fault.place, fault.cause.position, fault.finding.sample, move.kind, move.what)


class BugSearch:
    """The search for a file without the faults of the first one."""

    def __init__(self, shop: Workshop, proof: Proof) -> None:
        self._shop = shop
        self._proof = proof
        self._faults = FaultQueue(shop, proof)
        self._other_inputs = OtherInputs(shop, proof)
        self._files = shop.first.files  # as the moves so far have left them
        self._changes: list[Change] = []
        self._repaired: list[Cause] = []
        # A fault that is back after a move is not given the same move again.
        self._attempted: set[_MoveAtAPlace] = set()
        self._kind_that_held: dict[_OpOnALine, Hashable] = {}
        self._uncapturable: set[str] = set()  # the labels of the scopes that torch.export has refused

    def run(self) -> Repaired | None:
        """Return the repaired and proved file, or None. The workshop gets each attempt, and the advice."""
        diagnosis = self._shop.first
        fault = self._faults.first_in(diagnosis)
        while fault:
            if self._repair_sample(fault) is None:
                return None
            self._shop.check_time("checking the result on all samples")
            diagnosis = self._shop.diagnose(self._files)
            fault = self._faults.first_in(diagnosis)

        if self._changes:
            return self._proved(diagnosis)
        if self._shop.job.options.strict and diagnosis.comparison.gaps:
            self._shop.remedies.append(
                "--strict fails on what was not checked, which no repair changes. Leave it out."
            )
        return None

    def has_frozen_input(self) -> bool:
        """Say whether the first fault is an input that the file lacks, which no lowering would give it."""
        fault = self._faults.first_in(self._shop.first)
        return fault is not None and bool(fault.cause.frozen)

    def _repair_sample(self, first_fault: Fault) -> Examination[OnnxCandidate] | None:
        """Repair a fault and all that follow on its sample. Return the result there, or None if one stays."""
        fault = first_fault
        while True:
            seen = self._repair(fault)
            if seen is None:
                return None
            next_fault = self._faults.next_in(seen)
            if next_fault is None:
                return seen
            fault = next_fault

    def _repair(self, fault: Fault) -> Examination[OnnxCandidate] | None:
        """Try the moves until one holds, and return the examination of its result; None if none holds."""
        shop = self._shop
        others = self._other_inputs.around(fault.seen)
        for move in self._moves_against(fault, others):
            attempt = _MoveAtAPlace.of(fault, move)
            if attempt in self._attempted:
                continue
            self._attempted.add(attempt)
            shop.check_time(f"attempt {len(shop.tried) + 1}: {move.what}")
            held = attempts.try_move(fault, move, self._files, shop, self._other_inputs, self._repaired)
            if held:
                self._keep(fault, held, others)
                return held.seen
        shop.remedies += advice.without_repair(fault, others)
        return None

    def _moves_against(self, fault: Fault, others: Sequence[Case]) -> Iterator[Move]:
        """Yield the moves in their order, after one of the kind that has repaired the same line before.

        A fault that is in every layer takes the same move in each.
        """
        preferred_kind = self._kind_that_held.get(_OpOnALine.of(fault))
        if preferred_kind is not None:
            for move in order.moves_against(fault, self._shop, others, self._uncapturable):
                if move.kind == preferred_kind:
                    yield move
                    break
        yield from order.moves_against(fault, self._shop, others, self._uncapturable)

    def _keep(self, fault: Fault, held: HeldMove, others: Sequence[Case]) -> None:
        """Record a move that holds, for the report and for the rest of the search."""
        self._files = self._shop.replacing(self._files, [held.seen.candidate])
        self._changes.append(_change_of(fault, held))
        self._repaired.append(fault.cause)
        self._kind_that_held[_OpOnALine.of(fault)] = held.move.kind
        self._shop.advice += advice.after_repair(fault, others)
        if held.edited.advice:
            self._shop.advice.append(held.edited.advice)

    def _proved(self, diagnosis: Checked) -> Repaired | None:
        """Return the file with all changes, if it passes the proof."""
        conclusion = self._proof.finish(diagnosis)
        if isinstance(conclusion, Flaw):
            error = worst_error(diagnosis.comparison)
            self._shop.note("the final check of all changes together", conclusion.why, error)
            return None
        return Repaired(diagnosis.files, conclusion, self._changes)


def _change_of(fault: Fault, held: HeldMove) -> Change:
    """Return what the report says about a move that was kept."""
    edited = held.edited
    what = edited.what or held.move.what
    old_opset = surgery.opset_of(fault.graph.model)
    new_opset = surgery.opset_of(held.seen.candidate.source.graph.model)
    if old_opset != new_opset:
        what += f", which raised the file's opset from {old_opset} to {new_opset}"
    code = edited.code or fault.cause.workaround_code  # where the move has no line of its own
    return Change(
        modules=edited.modules or fault.finding.modules,
        nodes=edited.nodes,
        what=what,
        why=wording.reason(fault.finding),
        code=code and f"{code}\n{_NOT_MEASURED}",
    )
