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

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.catalog import Catalog, Partner
from graphcheck.align.limits import Verdict
from graphcheck.align.shadow import Row, Shadow
from graphcheck.precision import INT8
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.tape import descendants
from graphcheck.tensors.metrics import clipped_like, difference
from graphcheck.tensors.trace import Op

# A calibration set has a wider range than any one sample, so a healthy grid is somewhat coarser than needed.
_OVER_OWN_RANGE = 2
_COARSE = 6  # a grid that many times too coarse has lost over two of its eight bits
_OVER_OTHER_LAYERS = 4  # a quiet sample needs less range in every layer, so only an outlier is a fault
_FLOOR = INT8.floor(steps=1, terms=1)
_LEAST_SIZE = 256  # fewer elements do not show their range


def with_scales(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Add the wrong scales to the causes, and drop the causes that only follow from another."""
    known = {cause.value for cause in causes}
    scales = [cause for cause in _wrong_scales(shadow) if cause.value not in known]
    causes = [*scales, *(cause for cause in causes if not _follows_from(cause, scales))]
    return [cause for cause in causes if not _is_only_clipped(cause, causes)]


def _is_only_clipped(cause: Cause, causes: list[Cause]) -> bool:
    """After a fault, values leave the ranges that later layers were calibrated for."""
    after = any(cause.value in descendants(c.value) for c in causes if c.value and c is not cause)
    if not after or (arrays := cause.arrays()) is None or arrays[0].shape != arrays[1].shape:
        return False
    return difference(clipped_like(*arrays), arrays[1]).l2 <= max(cause.finding.limit, 2 * _FLOOR)


def _wrong_scales(shadow: Shadow) -> Iterator[Cause]:
    """Yield a cause for each quantized activation that is clipped, shifted, or far too coarse."""
    measured = [_measure(shadow, row, partner) for row, partner in _quantized(shadow)]
    usual = statistics.median([found.coarseness for found in measured if found.coarseness] or [1.0])
    for found in measured:
        coarse = found.coarseness > max(_COARSE, _OVER_OTHER_LAYERS * usual) and found.error > _FLOOR
        if coarse or found.error > found.limit:
            needed = found.error * _COARSE / found.coarseness if coarse else math.inf
            yield _cause(shadow, found, min(found.limit, needed))


def _follows_from(cause: Cause, scales: list[Cause]) -> bool:
    """An integer product's bias is stored at its input's scale, and so goes wrong with that scale."""
    assert cause.shadow and cause.partner and cause.value
    integer = Op.SCALED_BIAS in cause.shadow.catalog.items[cause.partner.index].kind
    roots = cause.shadow.operands(cause.value)
    return integer and any(scale.value in roots for scale in scales)


class _Measured(NamedTuple):
    row: Row
    partner: Partner
    error: float
    limit: float
    coarseness: float  # the grid's step, over the step that the reference's range needs; 0 if unknown


def _quantized(shadow: Shadow) -> Iterator[tuple[Row, Partner]]:
    catalog = shadow.catalog
    for row in shadow.rows.values():
        if row.verdict.passed and row.value.dynamic and row.value.dtype.is_floating_point:
            if Op.QUANTIZED in catalog.items[row.partner.index].kind:
                yield row, row.partner
            elif not _is_clipped_next(row):
                for index in _copies(catalog, row.partner.index):
                    yield row, dataclasses.replace(row.partner, index=index)


def _measure(shadow: Shadow, row: Row, partner: Partner) -> _Measured:
    tensor, after = shadow.given[row.value](), shadow.catalog.read(partner)
    before, error, limit = sampling.plain(tensor), row.verdict.error, math.inf
    if partner is not row.partner:
        error = difference(before, after, masks=True).l2
        rounded = sampling.plain(noise.Lossy(INT8).enter(row.value, tensor))
        limit = INT8.limit(_FLOOR, _OVER_OWN_RANGE * INT8.noise(before, rounded))
    levels = np.unique(after.ravel()[:: (after.size // _LEAST_SIZE**2) | 1])
    width = max(float(before.max()), 0.0) - min(float(before.min()), 0.0)
    telling = after.size >= _LEAST_SIZE and 0 < width < math.inf and not kinds.is_unit(row.value.step)
    step = float(np.diff(levels).min()) if telling and 1 < levels.size <= INT8.levels + 1 else 0.0
    return _Measured(row, partner, error, limit, step and step * INT8.levels / width)


def _cause(shadow: Shadow, found: _Measured, limit: float) -> Cause:
    value, partner = found.row.value, found.partner
    steps = blame.busy_steps(shadow, value) or value.users[:1]
    steps += blame.folded_into(shadow, steps, partner)
    detail = "its quantized copy is wrong: check the activation's scale"
    if found.coarseness > _COARSE:
        detail += f", which is {found.coarseness:.0f} times as coarse as this sample needs"
    finding = blame.finding_at(blame.likeliest_first(steps), "value", found.error, limit, detail)
    operand = None if partner is found.row.partner else (value, partner)
    row = Row(value, partner, Verdict(found.error, limit, False), operand=operand)
    return blame.located(Cause(finding, shadow, value, partner, row))


def _copies(catalog: Catalog, index: int) -> Iterator[int]:
    items = catalog.items
    for quantized in (i for i in catalog.children[index] if Op.QUANTIZES in items[i].kind):
        copies = [i for i in catalog.children[quantized] if Op.DEQUANTIZES in items[i].kind]
        if not any(map(catalog.claimed, (quantized, *copies))):
            yield from [
                i for i in (*copies, quantized) if catalog.readable(i) and items[i].dtype.kind == "f"
            ][:1]


def _is_clipped_next(row: Row) -> bool:
    """A quantizer folds a ReLU or a clip into the range, and that op's own row then checks the result."""
    return any(map(kinds.clips, row.value.users))
