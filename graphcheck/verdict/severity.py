"""Whether a finding fails the run, or is a warning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphcheck.results import Finding

UNSHOWN = "no output shows it"


@dataclass(frozen=True)
class Circumstances:
    """What is known of one finding, beyond its numbers."""

    accepted: bool = False  # the user named its layer, and no output is over its budget
    approximation: bool = False  # it is a known one, and the outputs hold a budget
    degenerate_input: bool = False  # such as a NaN, an infinity or huge values
    refused_size: bool = False  # a probe has a size that the candidate never promised, and it refuses aloud
    budget_on_probe: bool = False  # no layer is at fault, and the input is a derived one
    outputs_unharmed: bool = False  # each that it reaches was shown to be right, by a tight limit


def why_only_a_warning(known: Circumstances) -> str | None:
    """Return why a finding does not fail the run; None for an error."""
    if known.accepted:
        return "--accept names it"
    if known.approximation:
        return "it is a known approximation, and the outputs are within their budget"
    if known.degenerate_input:
        return "correct runtimes also differ on such an extreme input"
    if known.refused_size:
        return "it raises an error at a size that neither the samples nor dynamic axes ask for"
    if known.budget_on_probe:
        return "no layer is at fault, and the file was not calibrated for this made-up input"
    if known.outputs_unharmed:
        return UNSHOWN
    return None


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings as every report lists them: the errors in their order, and then the warnings."""
    return sorted(findings, key=lambda finding: finding.severity != "error")
