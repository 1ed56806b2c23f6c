"""Checks the quantized copy of each aligned activation.

A wrong activation scale spoils no op's arithmetic, and a reader that adds it to something larger would
pass within int8 limits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from graphcheck.align import blame, noise, sampling
from graphcheck.align.blame import Cause
from graphcheck.align.candidates import Candidates
from graphcheck.align.limits import INT8_CEILING, INT8_FLOOR, Verdict
from graphcheck.align.shadow import Row, Shadow
from graphcheck.tensors.metrics import difference, worst_element

# A calibration set has a wider range than any one sample.
_OVER_OWN_RANGE = 8


def wrong_scales(shadow: Shadow) -> Iterator[Cause]:
    """Yield a cause for each activation that QuantizeLinear and DequantizeLinear spoil."""
    candidates = shadow.candidates
    for row in [row for row in shadow.rows.values() if row.verdict.passed and row.value.dynamic]:
        for index in _copies(candidates, row.partner.index) if row.value.dtype.is_floating_point else ():
            partner = dataclasses.replace(row.partner, index=index)
            tensor = shadow.given[row.value]()
            before, after = sampling.plain(tensor), candidates.read(partner)
            error = difference(before, after, masks=True).l2
            rounded = sampling.plain(noise.Lossy("int8").enter(row.value, tensor))
            limit = min(
                INT8_FLOOR + _OVER_OWN_RANGE * difference(before, rounded, masks=True).l2, INT8_CEILING
            )
            if error > limit and not _is_clipped_next(row):
                steps = blame.likeliest_first(blame.busy_steps(shadow, row.value)) or row.value.users[:1]
                finding = blame.finding_at(
                    steps, "value", error, limit, "its quantized copy is wrong: check its scale"
                )
                nodes = candidates.nodes(candidates.span(index)[0])
                finding = dataclasses.replace(finding, nodes=nodes, worst=worst_element(before, after))
                failing = Row(row.value, partner, Verdict(error, limit, False), operand=(row.value, partner))
                yield Cause(finding, shadow, row.value, partner, failing)


def _copies(candidates: Candidates, index: int) -> Iterator[int]:
    items = candidates.items
    for quantized in (i for i in candidates.children[index] if items[i].op == "QuantizeLinear"):
        copies = [i for i in candidates.children[quantized] if items[i].op == "DequantizeLinear"]
        if not any(map(candidates.claimed, (quantized, *copies))):
            yield from [
                i for i in (*copies, quantized) if candidates.readable(i) and items[i].dtype.kind == "f"
            ][:1]


def _is_clipped_next(row: Row) -> bool:
    """A quantizer folds a ReLU or a clip into the range, and that op's own row then checks the result."""
    return any(step.name in ("relu", "hardtanh", "clamp", "clip") for step in row.value.users)
