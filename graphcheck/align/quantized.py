"""Checks the quantized copy of each aligned activation.

A wrong activation scale spoils no op's arithmetic, and a reader that adds it to something larger would
pass within int8 limits.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphcheck.align import blame, kinds, noise, sampling
from graphcheck.align.blame import Cause
from graphcheck.align.candidates import Candidates, Partner
from graphcheck.align.limits import INT8_CEILING, INT8_FLOOR, Verdict
from graphcheck.align.shadow import QUANTIZED_OP, Row, Shadow
from graphcheck.align.tape import span
from graphcheck.tensors.metrics import difference, worst_element

# A calibration set has a wider range than any one sample, so a healthy grid is somewhat coarser than needed.
_OVER_OWN_RANGE = 8
_COARSE = 6
_OVER_OTHER_LAYERS = 4
_LEAST_SIZE = 256  # fewer elements do not show their range


def wrong_scales(shadow: Shadow) -> Iterator[Cause]:
    """Yield a cause for each quantized activation that is clipped, shifted, or far too coarse."""
    measured = [_measure(shadow, row, partner) for row, partner in _quantized(shadow)]
    usual = statistics.median([found.coarseness for found in measured if found.coarseness] or [1.0])
    for found in measured:
        coarse = found.coarseness > max(_COARSE, _OVER_OTHER_LAYERS * usual) and found.error > INT8_FLOOR
        if coarse or found.error > found.limit:
            yield _cause(
                shadow,
                found,
                min(found.limit, found.error * _COARSE / found.coarseness) if coarse else found.limit,
            )


def follows_from(cause: Cause, scales: list[Cause]) -> bool:
    """An integer product's bias is stored at its input's scale, and so goes wrong with that scale."""
    assert cause.shadow and cause.partner and cause.value
    integer = cause.shadow.candidates.items[cause.partner.index].op.startswith(("QLinear", "QGemm"))
    roots = span([cause.value], cause.shadow.given)[1]
    return integer and any(scale.value in roots for scale in scales)


class _Measured(NamedTuple):
    row: Row
    partner: Partner
    error: float
    limit: float
    coarseness: float  # the grid's step, over the step that the reference's range needs; 0 if unknown


def _quantized(shadow: Shadow) -> Iterator[tuple[Row, Partner]]:
    candidates = shadow.candidates
    for row in shadow.rows.values():
        if row.verdict.passed and row.value.dynamic and row.value.dtype.is_floating_point:
            if QUANTIZED_OP.search(candidates.items[row.partner.index].op):
                yield row, row.partner
            elif not _is_clipped_next(row):
                for index in _copies(candidates, row.partner.index):
                    yield row, dataclasses.replace(row.partner, index=index)


def _measure(shadow: Shadow, row: Row, partner: Partner) -> _Measured:
    tensor, after = shadow.given[row.value](), shadow.candidates.read(partner)
    before, error, limit = sampling.plain(tensor), row.verdict.error, math.inf
    if partner is not row.partner:
        error = difference(before, after, masks=True).l2
        rounded = sampling.plain(noise.Lossy("int8").enter(row.value, tensor))
        limit = min(INT8_FLOOR + _OVER_OWN_RANGE * difference(before, rounded, masks=True).l2, INT8_CEILING)
    levels = np.unique(after.ravel()[:: (after.size >> 16) | 1])
    width = max(float(before.max()), 0.0) - min(float(before.min()), 0.0)
    unit = row.value.step is not None and row.value.step.name in ("softmax", "sigmoid")
    known = after.size >= _LEAST_SIZE and 1 < levels.size <= 256 and 0 < width < math.inf and not unit
    return _Measured(row, partner, error, limit, float(np.diff(levels).min()) * 255 / width if known else 0.0)


def _cause(shadow: Shadow, found: _Measured, limit: float) -> Cause:
    value, partner, candidates = found.row.value, found.partner, shadow.candidates
    steps = blame.busy_steps(shadow, value) or value.users[:1]
    steps += blame.folded_into(shadow, steps, partner)
    detail = "its quantized copy is wrong: check the activation's scale"
    if found.coarseness > _COARSE:
        detail += f", which is {found.coarseness:.0f} times as coarse as this sample needs"
    finding = blame.finding_at(blame.likeliest_first(steps), "value", found.error, limit, detail)
    operand = None if partner is found.row.partner else (value, partner)
    cause = Cause(
        finding,
        shadow,
        value,
        partner,
        Row(value, partner, Verdict(found.error, limit, False), operand=operand),
    )
    arrays = cause.arrays()
    cause.update(
        nodes=candidates.nodes(candidates.span(partner.index)[0]), worst=arrays and worst_element(*arrays)
    )
    return cause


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
    return any(map(kinds.clips, row.value.users))
