"""Measures an activation's quantized copy against the result that it stands for."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphcheck.align.match.grid_limits import coarseness_of, limit_for, spoils
from graphcheck.align.match.grids import Grid, step_shown_by
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized.grid_rows import is_clipped_next
from graphcheck.reference import kinds, sampling
from graphcheck.tensors.metrics import difference


class MeasuredCopy(NamedTuple):
    """A quantized copy of a row's result, or of something in its span."""

    row: Row
    partner: Partner  # the copy, or else the row's own partner
    error: float
    limit: float  # infinite where only the coarseness is judged
    coarseness: float  # 0 if it is not known
    of_result: bool = False  # it is a copy of the row's result itself
    step: float = 0.0  # of its grid, as its values show it, less what louder samples need


def measure(shadow: Shadow, row: Row, partner: Partner) -> MeasuredCopy:
    """Measure a quantized tensor that stands for a row's result: its own partner, or a copy of that."""
    tensor = shadow.given[row.value]()
    unrounded = sampling.plain(tensor)
    quantized = shadow.catalog.read(partner)
    if partner is row.partner:  # its error has been judged with the row
        error = row.verdict.error
        limit = math.inf
    else:
        error = difference(unrounded, quantized, masks=True).l2
        limit = limit_for(row.value, tensor)

    # A softmax or a sigmoid has the range from 0 to 1, however little of that its values use.
    step = 0.0 if kinds.is_unit(row.value.step) else step_shown_by(quantized) / row.value.quietness
    return MeasuredCopy(row, partner, error, limit, coarseness_of(step, unrounded), of_result=True, step=step)


def on_plain_run(shadow: Shadow, copy: MeasuredCopy) -> MeasuredCopy:
    """Return what a copy's grid does to the plain run's values, for which it was calibrated.

    A copy stays as it was measured where that cannot be worked out.
    """
    row = copy.row
    tensor = shadow.plain_run.get(row.value) if copy.of_result else None
    if tensor is None:
        return copy
    plain = sampling.plain(tensor)
    coarseness = coarseness_of(copy.step, plain)
    grid = shadow.grid_holding(copy.partner.index)
    if grid is None:
        return copy._replace(coarseness=coarseness)
    if grid.misread:
        return copy
    error = difference(plain, grid.rounded(plain), masks=True).l2
    limit = copy.limit if math.isinf(copy.limit) else limit_for(row.value, tensor)
    return copy._replace(error=error, limit=limit, coarseness=coarseness)


def spoils_plain_run(shadow: Shadow, grid: Grid, row: Row) -> bool:
    """Say whether a grid would also spoil a row's result in the plain run, where no fault has moved it."""
    if is_clipped_next(row):
        return False
    tensor = shadow.plain_run.get(row.value)
    return tensor is not None and spoils(grid, row.value, tensor)
