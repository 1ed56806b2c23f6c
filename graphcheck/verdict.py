"""The one function that says pass, mismatch or error, for `compare`, `diff`, `ops` and `zoo`.

It lies beside the plain types, since `diff`, `ops` and `zoo` decide in processes that never import torch.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from graphcheck.results import Finding, Gap


class State(enum.Enum):
    """What is known of one thing that a pass must account for: an output, an operator or a job."""

    MATCHED = "matched"
    IN_DISTRIBUTION = "matched in distribution"
    LEFT_OUT = "left out"  # the candidate has nothing that could be it
    WAIVED = "waived"  # by the user, or because healthy runtimes differ on such an input
    WRONG = "wrong"
    UNPROVED = "unproved"  # its check did not run


@dataclass(frozen=True)
class Evidence:
    """What one check showed: of a sample, of two dumps, or of a run's operators or jobs."""

    states: tuple[State, ...]  # one for everything that was to be checked
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()


def verdict(evidence: Iterable[Evidence], *, strict: bool = False) -> str:
    """Return "pass" only if everything is accounted for; under `strict`, with no warning and no gap."""
    evidence = list(evidence)
    states = {state for each in evidence for state in each.states}
    findings = [finding for each in evidence for finding in each.findings]
    if State.WRONG in states or any(finding.severity == "error" for finding in findings):
        return "mismatch"
    if strict and (findings or State.LEFT_OUT in states or any(each.gaps for each in evidence)):
        return "mismatch"
    checked = bool(evidence) and all(each.states for each in evidence)
    return "pass" if checked and State.UNPROVED not in states else "error"
