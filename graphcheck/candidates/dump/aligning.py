"""Aligns a dump with a run of the model, allowing for the layers that a dump may lack.

The idea: the method trusts a faulty pair once later layers agree again, and a dump may end, or have a hole,
just there. So a plain alignment is followed by others. They take the dump's last results for the model's
outputs, look for a stray tensor, and leave out a result whose layer may not have been finished.

The invariant: a further alignment replaces the one before only if it finds a fault more or, where a result
was left out, a fault less. A result that is left out is reported as a gap.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from graphcheck.align.alignment import Alignment, align
from graphcheck.candidates.dump import last_layers, share, strays
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.precision import POLICIES
from graphcheck.reference.model import Case


@dataclass(frozen=True)
class AlignedDump:
    """A dump beside one run of the model."""

    candidate: DumpCandidate  # less any result that was set aside
    alignment: Alignment
    matched: set[str]  # the names of its tensors that have a partner, or repeat one


def aligned_dump(case: Case, candidate: DumpCandidate) -> AlignedDump:
    """Return the alignment of a dump, without the faults that are only a sign of a lost tensor."""
    best = _with_every_fault(case, candidate)
    # Where a layer's last op is lost, the one before it may take its place, and be all that differs.
    for name in _blamed_tensors(best.alignment) & candidate.dump.unfinished.keys():
        rest = dataclasses.replace(best.candidate, dump=best.candidate.dump.setting_aside(name))
        without_it = _with_every_fault(case, rest)
        if len(without_it.alignment.causes) < len(best.alignment.causes):
            best = without_it
    return best


def _with_every_fault(case: Case, candidate: DumpCandidate) -> AlignedDump:
    """Return an alignment that also has the faults that no later layer bears out."""
    dump = candidate.dump
    trace = candidate.trace(case)
    tolerance = candidate.tolerance
    lossy = POLICIES[dump.precision].lossy

    alignment = align(case.tape, trace, tolerance, {}, lossy=lossy)
    matched = share.matched_names(alignment.shadow, dump)

    output_names = last_layers.guessed_outputs(alignment.shadow, dump, matched)
    if output_names:
        with_outputs = align(case.tape, trace, tolerance, output_names, lossy=lossy)
        if len(with_outputs.causes) > len(alignment.causes):
            alignment = with_outputs
            matched = share.matched_names(alignment.shadow, dump)

    if not alignment.causes:
        stray = strays.first_stray(alignment.shadow)
        if stray is not None:
            alignment = dataclasses.replace(alignment, causes=(stray,))
    return AlignedDump(candidate, alignment, matched)


def _blamed_tensors(alignment: Alignment) -> set[str]:
    """Return the names of the findings' tensors, and of their copies among the operands."""
    catalog = alignment.shadow.catalog
    names: set[str] = set()
    for cause in alignment.causes:
        if cause.row:
            family = catalog.family[cause.row.partner.index]
            names.update(catalog.items[member].name for member in catalog.members[family])
    return names
