"""What one check of one candidate has found so far."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import shows_more
from graphcheck.check.totals.costs import Costs
from graphcheck.check.totals.ledger import Ledger
from graphcheck.results import Metric, Output, Sizes
from graphcheck.verdict import Evidence


@dataclass
class Logbook:
    """A few calls are kept whole. Of the others, it holds only what the verdict and the report need."""

    examined: list[Examination] = field(default_factory=list)  # the first sample's comes first
    ledger: Ledger = field(default_factory=Ledger)  # of the calls that are not among them
    notices: list[str] = field(default_factory=list)
    sizes: list[Sizes] = field(default_factory=list)  # at which the probes ran
    metrics: list[Metric] = field(default_factory=list)
    of_metrics: list[Evidence] = field(default_factory=list)
    costs: Costs = field(default_factory=Costs)
    longest_text: int = 0  # in tokens, of the steps that were judged
    left_out: set[str] = field(default_factory=set)  # the inputs that `--skip-input` kept from the model too

    @property
    def is_faulty(self) -> bool:
        """Whether a finding already fails the run."""
        return any(seen.is_faulty for seen in self.examined)

    @property
    def causes(self) -> list[Cause]:
        return [cause for seen in self.examined for cause in seen.causes]

    @property
    def outputs(self) -> list[Output]:
        """The rows of the calls that are not kept whole."""
        return self.ledger.outputs()

    def is_news(self, causes: Iterable[Cause]) -> bool:
        """Say whether one of these is a fault that no kept call shows, or shows as gravely."""
        return shows_more(causes, self.causes)

    def evidence(self, further: Iterable[Examination] = ()) -> list[Evidence]:
        """Return all that the verdict is made from, with that of `further` runs of the same calls."""
        of_calls = [seen.evidence for seen in (*self.examined, *further)]
        return [*of_calls, *self.ledger.evidence, *self.of_metrics]
