"""When a further run counts as having shown a workaround to work."""

from __future__ import annotations

from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import same_fault


def is_cured(cause: Cause, seen: Examination, again: Examination | None) -> bool:
    """Say whether the same call, run `again` in another way, has no fault but the other known ones.

    That a fault is not found again is too little: the run may have stopped, or gone wrong elsewhere.
    """
    if again is None or again.refusal:
        return False
    if not set(seen.outputs) <= set(again.outputs):
        return False
    # By now `cause` is a fuller copy of the one in `seen`, so that cannot be told by identity.
    known = [other for other in seen.causes if not same_fault(other, cause)]
    for left in again.causes:
        is_known = any(same_fault(left, other, loosely=True) for other in known)
        if not is_known:
            return False
    return True
