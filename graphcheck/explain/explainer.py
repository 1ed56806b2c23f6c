"""What a kind of candidate can say about a fault, beyond what the alignment shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphcheck import reproducer
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.errors import GraphcheckError
from graphcheck.reference.replay import Given
from graphcheck.reference.tape import Value
from graphcheck.results import Finding


@dataclass(frozen=True)
class Workaround:
    """Something that was seen to avoid a fault."""

    advice: str
    code: str | None = None  # the same as a line of the user's own script


@dataclass(frozen=True)
class Staged:
    """Where in its making a candidate went wrong."""

    stage: str | None  # one of `report.wording.STAGES`; None where it cannot be known
    workaround: Workaround | None = None
    hint: str | None = None  # what that stage suggests


@dataclass(kw_only=True)
class TorchExample(reproducer.Example):
    """What a reproducer shows, with the part of the tape that computes its expected values."""

    value: Value
    given: Given  # that part's operands


class Explainer:
    """It knows no stage, and reproduces a fault from recorded values. A kind overrides these methods."""

    def __init__(self) -> None:
        self.notices: list[str] = []

    def staged(self, cause: Cause, seen: Examination[Any]) -> Staged:
        """Return the stage of a fault."""
        return Staged(None)

    def is_one_kernel(self, one: Finding, other: Finding) -> bool:
        """Say whether two staged findings are one broken kernel, which many layers may use."""
        return False

    def example(self, cause: Cause, seen: Examination[Any]) -> TorchExample | None:
        """Return what a reproducer of a fault holds; None if nothing shows it."""
        arrays = cause.arrays()
        if arrays is None or cause.shadow is None or cause.value is None:
            return None
        expected, actual = arrays
        return TorchExample(
            expected,
            cause.finding.limit,
            actual=actual.astype(expected.dtype),
            value=cause.value,
            given=cause.shadow.given,
        )

    def note_failure(self, attempt: str, error: GraphcheckError) -> None:
        """Tell the user of a further run or conversion that could not be made."""
        why = error.cause.splitlines()[0]
        self.notices.append(f"To find a stage or a workaround, {attempt} was tried, and failed: {why}")
