"""Makes one move on a copy of the graph, and says whether it holds.

The result is judged first where the fault showed, and then on other inputs. A flaw is the reason why a move
does not hold, in the words that the report gives as the attempt's outcome.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphcheck import disk
from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.errors import GraphcheckError, first_line
from graphcheck.pipeline import Diagnosis
from graphcheck.precision import FP32
from graphcheck.repair import surgery
from graphcheck.repair.bugs.fault import Fault, needs_repair
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.bugs.other_inputs import OtherInputs
from graphcheck.repair.workshop import Files, OutOfTime, Workshop, discard, paths_of, quietly

_FAULT_STAYS = "the fault stays"


class HeldMove(NamedTuple):
    """A move that holds, with the graph that it made and the examination of that."""

    move: Move
    edited: Edited
    seen: Examination[OnnxCandidate]


class _FirstLook(NamedTuple):
    """How a move's result does where the fault showed."""

    seen: Examination[OnnxCandidate]
    flaw: str | None


def try_move(
    fault: Fault,
    move: Move,
    files: Files,
    shop: Workshop,
    other_inputs: OtherInputs,
    repaired: Sequence[Cause],
) -> HeldMove | None:
    """Return the result of a move if it holds, and else delete it. The workshop gets a note either way.

    Args:
        files: The model's files as earlier moves have left them, of which this one changes the fault's.
        repaired: The causes that earlier moves have repaired, none of which may be back.
    """
    candidate = None
    worst_error = None
    try:
        with quietly(), disk.explaining():
            edited = move.apply(surgery.load(fault.graph))
            model = surgery.declare_outputs(edited.model, fault.misshapen_outputs)
            candidate = shop.candidate(model, fault.seen.candidate)
            moved = shop.replacing(files, [candidate])
            seen, flaw = _first_look(fault, edited, moved, shop)
            worst_error = max((output.error for output in seen.outputs.values()), default=None)
            if not flaw:
                flaw = other_inputs.flaw_of(seen, [*repaired, fault.cause])
            excess = None if flaw else shop.room.objection_to(paths_of(moved))
            if excess:
                flaw = excess
                shop.remedies.append(f"A repair was found, but {excess}. Allow it more.")
    except (OutOfTime, disk.DiskFull):  # which say nothing of the move
        raise
    except GraphcheckError as error:
        flaw = error.cause
    except Exception as error:  # any graph may hold what one move does not expect, and the next move may work
        flaw = f"it raised {first_line(error)}"

    shop.note(move.what, flaw or "it holds", worst_error)
    if flaw:
        if candidate:
            discard(candidate)
        return None
    seen.candidate.close()
    return HeldMove(move, edited, seen)


def _first_look(fault: Fault, edited: Edited, moved: Files, shop: Workshop) -> _FirstLook:
    """Examine a move's result on the fault's sample, or on all samples where one cannot tell."""
    part = shop.part_of(fault.seen.candidate)
    # Only a whole comparison shows a fault of the whole model, and feeds a new input.
    if fault.cause.value is None or fault.cause.frozen:
        diagnosis = shop.diagnose(moved)
        of_its_file = [seen for seen in diagnosis.examined if shop.part_of(seen.candidate) == part]
        return _FirstLook((of_its_file or diagnosis.examined)[0], _flaw_on_all_samples(fault, diagnosis))
    seen = examine(observe(fault.seen.case, moved.parts[part], shop.job.options))
    return _FirstLook(seen, _flaw_on_its_sample(fault, edited, seen, shop))


def _flaw_on_all_samples(fault: Fault, diagnosis: Diagnosis) -> str | None:
    """Return why a move has not repaired a fault of the whole model, or a frozen input."""
    first = diagnosis.examined[0]
    was_refused_before = fault.seen.refusal and fault.seen.case is first.case
    if first.refusal and not was_refused_before:
        return first.refusal.message

    if fault.cause.frozen:  # an export may take an input in one place, and freeze it in the next
        for seen in diagnosis.examined:
            if seen.is_faulty:
                return f"it is wrong on {seen.case.label}"
        return None
    if any(same_fault(fault.cause, cause) for cause in diagnosis.causes):
        return _FAULT_STAYS
    return None


def _flaw_on_its_sample(
    fault: Fault, edited: Edited, seen: Examination[OnnxCandidate], shop: Workshop
) -> str | None:
    """Return why a move has not repaired a layer.

    A later fault may show only now, but none may be left where the move worked.
    """
    if seen.refusal and not fault.seen.refusal:
        return seen.refusal.message
    # Where a move changes nothing, the blame may still go to a later layer.
    if len(seen.causes) >= len(fault.seen.causes) and _fails_alike(seen, fault.seen):
        return _FAULT_STAYS

    last_position = _last_position_to_be_right(fault, edited)
    for cause in seen.causes:
        if 0 <= cause.position <= last_position and needs_repair(cause, shop.job.options):
            return _stays_or_is_another(cause, fault)
    for cause in seen.causes:
        is_of_the_whole_model = cause.value is None
        if is_of_the_whole_model and not any(same_fault(cause, old) for old in fault.seen.causes):
            return _stays_or_is_another(cause, fault)
    return None


def _last_position_to_be_right(fault: Fault, edited: Edited) -> int:
    """Return the index of the last value on the tape that a move answers for."""
    positions = [edited.last_position, fault.cause.position]
    if fault.nearest_target:
        positions.append(fault.nearest_target.index)
    return max(positions)


def _stays_or_is_another(cause_left: Cause, fault: Fault) -> str:
    if same_fault(cause_left, fault.cause):
        return _FAULT_STAYS
    return "it makes another fault"


def _fails_alike(after: Examination[OnnxCandidate], before: Examination[OnnxCandidate]) -> bool:
    """Say whether the same outputs fail on two files, and by the same finite errors."""
    if not after.failing or after.failing != before.failing:
        return False
    for position in after.failing:
        error = after.outputs[position].error
        is_the_same = math.isclose(error, before.outputs[position].error, rel_tol=FP32.gate)
        if not (is_the_same and math.isfinite(error)):
            return False
    return True
