"""What a pass over all samples leaves behind."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphcheck.check.call.examination import Examination
from graphcheck.results import Metric, Output, Sizes
from graphcheck.verdict import Evidence


@dataclass(frozen=True)
class Checked:
    """A few examinations, and of the other samples only what the verdict and the report need."""

    examined: list[Examination]  # the first sample's comes first
    evidence: list[Evidence] = field(default_factory=list)  # of all that has no examination
    outputs: list[Output] = field(default_factory=list)  # likewise
    metrics: list[Metric] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    sizes: list[Sizes] = field(default_factory=list)  # at which the probes ran
