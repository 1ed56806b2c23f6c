"""What a check showed, in the terms that the verdict is made from."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from graphcheck.results import Finding, Gap, Output


class State(enum.Enum):
    """What is known of one thing that a pass must account for: an output, an operator or a job."""

    MATCHED = "matched"
    IN_DISTRIBUTION = "matched in distribution"
    EXCUSED = "excused"  # over its limit, by no more than one of the excuses covers
    BLANK = "blank"  # empty or all NaN on both sides, which shows nothing
    LEFT_OUT = "left out"  # the candidate has nothing that could be it
    WAIVED = "waived"  # by the user, or because healthy runtimes differ on such an input
    WRONG = "wrong"
    UNPROVED = "unproved"  # its check did not run

    @classmethod
    def of(cls, output: Output) -> State:
        """Return the state of an output whose values were measured."""
        if not output.passed:
            return cls.WRONG
        return cls.EXCUSED if output.excuse else cls.MATCHED


@dataclass(frozen=True)
class Evidence:
    """What one check showed: of a sample, of two dumps, or of a run's operators or jobs."""

    states: tuple[State, ...]  # one for everything that was to be checked
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()
    # It is of a probe or a metric, which can fail a run and cannot stand in for the user's samples.
    secondary: bool = False
