"""What follows the last pair of two dumps: a fault, or a dump that stops early."""

from __future__ import annotations

import math

from graphcheck.dumps.diff.parting import Parting
from graphcheck.dumps.dump import Entry
from graphcheck.results import Finding, Gap


def findings(parting: Parting) -> list[Finding]:
    """Two runs of one model end alike. One dump may stop early, but both cannot go on in their own ways."""
    if not all(tails := _tails(parting)):
        return []
    # A dump that only cuts up what it has has stopped too, unless the other ends on another cut.
    work = [_first_work(parting, side, tail) for side, tail in enumerate(tails)]
    if work.count(None) == 1:
        return []
    ends = [entry or tail[0] for entry, tail in zip(work, tails, strict=True)]
    shapes = [entry.shape or entry.stored_shape for entry in ends]
    return [
        Finding(
            list(dict.fromkeys(module for entry in ends for module in entry.modules))[:3],
            ends[0].op or ends[1].op or None,
            ends[0].source or ends[1].source,
            [entry.node for entry in reversed(ends)],
            "shape",
            math.inf,
            0.0,
            detail=f"nothing corresponds from {ends[0].name} {shapes[0]} and {ends[1].name} {shapes[1]} on",
        )
    ]


def gaps(parting: Parting) -> list[Gap]:
    """Name the outputs that one dump marks and the other lacks, or what follows the other's last slice."""
    pairing, tails = parting.pairing, _tails(parting)
    outputs = [
        Gap(entry.name, f"it is an output of the model, and {other.path} has nothing like it")
        for dump, other, results in zip(pairing.dumps, pairing.dumps[::-1], parting.results, strict=True)
        for entry in results
        if entry.name in dump.outputs and not (pairing.is_aligned(entry) or parting.is_guessed(entry))
    ]
    return outputs or [
        Gap(f"{entry.name} and on", f"{pairing.dumps[1 - side].path} stops before it, at a slice")
        for side, tail in enumerate(tails)
        if all(tails) and (entry := _first_work(parting, side, tail))
    ]


def _tails(parting: Parting) -> list[list[Entry]]:
    """Return each dump's results after its last one with a partner."""
    tails = []
    for results in parting.results:
        aligned = [i for i, entry in enumerate(results) if parting.pairing.is_aligned(entry)]
        tails.append(results[aligned[-1] + 1 :] if aligned else [])
    return tails


def _first_work(parting: Parting, side: int, tail: list[Entry]) -> Entry | None:
    return next((entry for entry in tail if not parting.is_slice(side, entry)), None)
