"""The one function that says pass, mismatch or error."""

from __future__ import annotations

from collections.abc import Iterable

from graphcheck.verdict.evidence import Evidence, State

_COMPARED = {State.MATCHED, State.IN_DISTRIBUTION, State.EXCUSED, State.WRONG}
_NOT_COMPARED = {State.BLANK, State.LEFT_OUT}


def verdict(evidence: Iterable[Evidence], *, strict: bool = False) -> str:
    """Return "pass" only if everything is accounted for; under `strict`, with no warning and no gap."""
    evidence = list(evidence)
    states = {state for each in evidence for state in each.states}
    findings = [finding for each in evidence for finding in each.findings]

    has_error = any(finding.severity == "error" for finding in findings)
    if has_error or State.WRONG in states:
        return "mismatch"
    if nothing_compared(evidence):
        return "error"

    has_gap = State.LEFT_OUT in states or any(each.gaps for each in evidence)
    if strict and (findings or has_gap):
        return "mismatch"

    every_check_ran = bool(evidence) and all(each.states for each in evidence)
    if not every_check_ran or State.UNPROVED in states:
        return "error"
    return "pass"


def nothing_compared(evidence: Iterable[Evidence]) -> bool:
    """Say whether every output, on every sample, is empty, all NaN or left out."""
    states = {state for each in evidence if not each.secondary for state in each.states}
    return bool(states & _NOT_COMPARED) and not states & _COMPARED
