"""What the driver asks of a schedule, and what they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.probes.probing import ProbeStart
from graphcheck.check.totals.logbook import Logbook
from graphcheck.check.totals.metrics import Metrics
from graphcheck.errors import InputError
from graphcheck.options import Options
from graphcheck.reference.model import Reference
from graphcheck.results import Gap


@dataclass(frozen=True)
class Check:
    """One check of one candidate."""

    reference: Reference
    options: Options
    metrics: Metrics
    log: Logbook = field(default_factory=Logbook)
    # The first sample in an earlier check of the same file. Layers are then compared only where this one does
    # worse.
    beside: Examination | None = None


class Turn(Protocol):
    """One call on its way up the driver's rungs. The rung that settles it enters it in the logbook."""

    def screen(self) -> bool:
        """Say whether it is settled without a tape."""

    def record(self) -> bool:
        """Say whether it is settled by its outputs and its tape."""

    def find_cause(self) -> None:
        """Settle it by comparing layers."""

    def give_up(self, error: InputError) -> None:
        """Enter a gap for a call that could not be made, or raise if the check cannot go on without it."""


@dataclass(frozen=True)
class Ending:
    """What a schedule leaves to the driver."""

    causes: Sequence[Cause] = ()  # of the interface, which belong to no one call
    gaps: Sequence[Gap] = ()
    probe_starts: Sequence[ProbeStart] = ()


class Schedule(Protocol):
    """A series of calls."""

    def turns(self) -> Iterator[Turn]:
        """Yield the calls. Each is settled before the next is made."""

    def finish(self) -> Ending:
        """Compare the layers that were put off, so that the logbook starts with the first call's."""
