"""Tells a failing row in which the candidate only rounds and clips from one in which it computes wrongly."""

from __future__ import annotations

import numpy as np

from graphcheck.align.blame import Cause
from graphcheck.align.quantized import grids, handing_on
from graphcheck.precision import INT8
from graphcheck.reference.replay import own_value
from graphcheck.tensors.metrics import as_real, difference
from graphcheck.tensors.trace import Op

_LEFT = 0.5  # of a finding's error; the grids must account for most of it


def is_only_rounded(cause: Cause) -> bool:
    """Say whether the candidate has the reference's result, but for what its own grids do on the way."""
    shadow, row = cause.shadow, cause.row
    if shadow is None or row is None or cause.partner is None or cause.finding.kind != "value":
        return False
    if not shadow.tolerance.declared.grid:
        return False
    catalog = shadow.catalog
    inside = set(catalog.span(row.partner.index).inside)
    own_grids = [grid for grid in grids.of(catalog) if grid.quantized in inside or inside & set(grid.copies)]
    if any(grid.misread for grid in own_grids):
        return False

    roundings = {catalog.family[grid.source]: grid.rounded for grid in own_grids}
    expected = own_value(handing_on.rounded_operands(shadow, row.value, roundings), row.value)
    actual = as_real(catalog.read(row.partner))
    if expected is None or expected.shape != actual.shape or not actual.size:
        return False
    last = [grid for grid in own_grids if row.partner.index in (grid.quantized, *grid.copies)]
    if last:
        expected = _on_grid(expected, actual, last[0].step, last[0].low, last[0].high)
    elif Op.QUANTIZED in catalog.items[row.partner.index].kind:  # an integer op, whose result shows its grid
        levels = np.unique(actual)
        if 1 < levels.size <= INT8.levels + 1:
            expected = _on_grid(expected, actual, np.diff(levels).min(), levels[0], levels[-1])
    left = INT8.error(expected, actual, difference(expected, actual, masks=True))
    return left <= min(cause.finding.limit, _LEFT * cause.finding.error)


def _on_grid(expected: np.ndarray, actual: np.ndarray, step: float, low: float, high: float) -> np.ndarray:
    """Return the expected values clipped to a range, and moved up to half a step towards the actual ones."""
    clipped = as_real(expected).clip(low, high)
    return clipped + (actual - clipped).clip(-step / 2, step / 2)
