"""Checks the quantized copy of each aligned activation.

A wrong activation scale spoils no op's arithmetic, and a reader that adds it to something larger would
pass within int8 limits.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.catalog import Catalog, Partner
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.align.quantized import chance, grids
from graphcheck.align.quantized.chance import LEAST_TELLING
from graphcheck.align.quantized.grids import Grid
from graphcheck.align.search.suspects import NEAR
from graphcheck.precision import INT8
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Value, descendants
from graphcheck.tensors.metrics import as_real, clipped_like, difference
from graphcheck.tensors.trace import Op

# A calibration set has a wider range than any one sample, so a healthy grid is somewhat coarser than needed.
_OVER_OWN_RANGE = 2
_COARSE = 6  # a grid that many times too coarse has lost over two of its eight bits
_OVER_OTHER_LAYERS = 4  # a quiet sample needs less range in every layer, so only an outlier is a fault
_OVER_LOST = 2  # what clipping takes is not noise, so its effects add up more than those of noise do
_FLOOR = INT8.floor(steps=1, terms=1)


def with_scales(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Add the wrong scales to the causes, and drop the causes that only follow from another."""
    pairs, known = list(grids.of(shadow.catalog)), {cause.value for cause in causes}
    scales = [cause for cause in _wrong_scales(shadow, pairs) if cause.value not in known]
    causes = [*scales, *(cause for cause in causes if not _follows_from(cause, scales))]
    for grid in pairs if causes else ():
        causes = _with_misread(shadow, grid, causes)
    spoiled = {value for cause in causes if cause.value for value in descendants(cause.value)}
    return [c for c in causes if c.value not in spoiled or not _is_only_off_range(shadow, c, causes, pairs)]


def without_chance(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Drop the causes that a sound grid makes on a small tensor."""
    pairs = [grid for grid in grids.of(shadow.catalog) if not grid.misread] if causes else []

    def is_chance(cause: Cause) -> bool:
        if cause.finding.kind != "value" or not cause.value or cause.value.size >= LEAST_TELLING:
            return False
        inside, arrays = _inside(shadow, cause), cause.arrays()
        own = [g for g in pairs if g.quantized in inside and g.before().size == cause.value.size]
        return arrays is not None and any(chance.explains(grid, *arrays, cause.finding.limit) for grid in own)

    return [cause for cause in causes if not is_chance(cause)]


def _inside(shadow: Shadow, cause: Cause) -> set[int]:
    """Return the tensors of the span that shows a cause, with those that it starts from."""
    partners = filter(None, (cause.partner, cause.row.partner if cause.row else None))
    return {index for partner in partners for some in shadow.catalog.span(partner.index) for index in some}


def _holder(shadow: Shadow, grid: Grid) -> Row | None:
    """Return the row whose result a grid rounds; after a ReLU that is folded into it, the ReLU's."""
    catalog = shadow.catalog
    places = (grid.source, grid.quantized, *grid.copies)
    rows = [shadow.rows[value] for i in places for value in catalog.claims.get(catalog.family[i], [])[:1]]
    return min(rows, key=_is_clipped_next, default=None)


def _feeds(shadow: Shadow, grid: Grid, cause: Cause) -> bool:
    """Say whether a grid rounds an operand of a cause's span, or the result that it says is changed."""
    row, shown = _holder(shadow, grid), cause.row.value if cause.row else cause.value
    changed = cause.value if cause.row and cause.row.operand else None
    return bool(row and shown and (row.value is changed or row.value in shadow.operands(shown)))


def _with_misread(shadow: Shadow, grid: Grid, causes: list[Cause]) -> list[Cause]:
    """Integers that are read with another scale spoil each of their readers, and are one fault."""
    copies = grid.misread
    shown = [c for c in causes if copies and (_inside(shadow, c) & {*copies} or _feeds(shadow, grid, c))]
    if not shown:
        return causes
    first, row = min(shown, key=lambda cause: cause.position), _holder(shadow, grid)
    if row and row.verdict.passed and shadow.catalog.readable(copies[0]):
        first = _cause(
            shadow, _measure(shadow, row, dataclasses.replace(row.partner, index=copies[0])), _FLOOR
        )
    detail = "an activation is dequantized with another scale or zero point than it was quantized with"
    return [first.but(detail=detail), *(cause for cause in causes if cause not in shown)]


def _is_only_off_range(shadow: Shadow, cause: Cause, causes: list[Cause], pairs: list[Grid]) -> bool:
    """After a fault, values leave the ranges that later layers were calibrated for, or use little of them."""
    # The step's own result, as the partner that it took may be a guess too.
    expected = own_value(shadow.given, cause.value) if cause.value else None
    if expected is None or cause.partner is None or expected.shape != cause.partner.shape:
        return False
    actual, blamed = shadow.catalog.read(cause.partner), {c.value for c in causes if c is not cause}
    inside, limit = _inside(shadow, cause), max(cause.finding.limit, 2 * _FLOOR)
    own = [grid for grid in pairs if grid.quantized in inside]
    if any(_is_wrong_anyway(shadow, grid, blamed) for grid in own):
        return False
    if any(_feeds(shadow, grid, cause) and grid.loss[0] > NEAR * grid.loss[1] for grid in pairs):
        return True  # the graph's step saw so little of that operand that its pairing is a guess
    norm = float(np.linalg.norm(as_real(expected)))
    # A product hands on a loss in proportion, and a sum as it is.
    lost = sum(loss / min(whole, norm) for loss, whole in (grid.loss for grid in own) if whole and norm)
    clipped = difference(clipped_like(expected, actual), actual).l2
    return clipped <= limit or (lost > _FLOOR and clipped <= limit + _OVER_LOST * lost)


def _is_wrong_anyway(shadow: Shadow, grid: Grid, blamed: Container[Value | None] = ()) -> bool:
    """Say whether a grid would also spoil the reference's own values, which no earlier fault has moved."""
    row = _holder(shadow, grid)
    if row is None or row.value in blamed or _is_clipped_next(row):
        return False
    if (tensor := Replay().get(row.value)) is None:
        return False
    before = sampling.plain(tensor)
    error, coarseness = (
        difference(before, grid.rounded(before), masks=True).l2,
        _coarseness(grid.step, before),
    )
    coarse = coarseness > _COARSE and error > _FLOOR and not kinds.is_unit(row.value.step)
    return coarse or error > _limit(row, tensor)


def _wrong_scales(shadow: Shadow, pairs: list[Grid]) -> Iterator[Cause]:
    """Yield a cause for each quantized activation that is clipped, shifted, or far too coarse."""
    measured = [_measure(shadow, row, partner) for row, partner in _quantized(shadow)]
    usual = statistics.median([found.coarseness for found in measured if found.coarseness] or [1.0])
    most, blamed = max(_COARSE, _OVER_OTHER_LAYERS * usual), set()
    for found in (*measured, *_within_rows(shadow, pairs), *_after_faults(shadow, pairs)):
        coarse = found.coarseness > most and found.error > _FLOOR
        if (coarse or found.error > found.limit) and found.row.value not in blamed:
            blamed.add(found.row.value)
            needed = found.error * _COARSE / found.coarseness if coarse else math.inf
            yield _cause(shadow, found, min(found.limit, needed))


def _within_rows(shadow: Shadow, pairs: list[Grid]) -> Iterator[_Measured]:
    """Measure the grids of what the reference never holds, such as attention's scores."""
    firsts = {grid.scale: grid for grid in reversed(pairs)}.values()
    # A grid from 0 to 1 is a softmax's or a sigmoid's, whatever their values are.
    alone = {
        g.quantized: g for g in firsts if not _holder(shadow, g) and (g.low or abs(g.high - 1) > 2 * g.step)
    }
    for row in sorted(shadow.rows.values(), key=lambda row: row.value.index) if alone else ():
        for index in (
            shadow.catalog.span(row.partner.index)[0] if row.value.dynamic and row.value.step else ()
        ):
            if (grid := alone.pop(index, None)) and grid.loss[1]:
                coarseness = _coarseness(grid.step, grid.before())
                yield _Measured(row, row.partner, grid.loss[0] / grid.loss[1], math.inf, coarseness)


def _after_faults(shadow: Shadow, pairs: list[Grid]) -> Iterator[_Measured]:
    """A row after a fault is forgiven what its grid clips, though the grid may be a fault of its own."""
    for grid in pairs if shadow.faults else ():
        row, (lost, whole) = _holder(shadow, grid), grid.loss
        if row and row.verdict.passed and lost > _FLOOR * whole:
            limit = _limit(row, shadow.given[row.value]())
            if lost > limit * whole and _is_wrong_anyway(shadow, grid):
                yield _Measured(row, row.partner, lost / whole, limit, 0.0)


def _follows_from(cause: Cause, scales: list[Cause]) -> bool:
    """An integer product's bias is stored at its input's scale, and so goes wrong with that scale."""
    if not (cause.shadow and cause.partner and cause.value):  # a stored weight is wrong by itself
        return False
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
        limit = _limit(row, tensor)
    levels = np.unique(after.ravel()[:: (after.size // LEAST_TELLING**2) | 1])
    telling = not kinds.is_unit(row.value.step) and 1 < levels.size <= INT8.levels + 1
    step = float(np.diff(levels).min()) if telling else 0.0
    return _Measured(row, partner, error, limit, _coarseness(step, before))


def _limit(row: Row, tensor: Any) -> float:
    rounded = sampling.plain(noise.Lossy(INT8).enter(row.value, tensor))
    return INT8.limit(_FLOOR, _OVER_OWN_RANGE * INT8.noise(sampling.plain(tensor), rounded))


def _coarseness(step: float, array: np.ndarray) -> float:
    width = float(array.max(initial=0)) - float(array.min(initial=0))
    return step * INT8.levels / width if array.size >= LEAST_TELLING and 0 < width < math.inf else 0.0


def _cause(shadow: Shadow, found: _Measured, limit: float) -> Cause:
    value, partner = found.row.value, found.partner
    steps = blame.busy_steps(shadow, value) or value.users[:1]
    steps += blame.folded_into(shadow, steps, partner)
    detail = "its quantized copy is wrong: check the activation's scale"
    if found.coarseness > _COARSE:
        detail += f", which is {found.coarseness:.0f} times as coarse as this sample needs"
    finding = blame.finding_at(blame.likeliest_first(steps), "value", found.error, limit, detail)
    operand = None if partner is found.row.partner else (value, partner)
    row = Row(value, partner, Judgement(found.error, limit, False), operand=operand)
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
