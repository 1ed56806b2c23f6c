"""Recognizes the rows of a quantized candidate that fail only because of an earlier fault.

The idea: adopting a fault makes the later layers of a float graph agree again. In int8 it may not, since
their grids were calibrated for the values that they should have got. After a fault, values leave those
ranges, or use little of them.

The invariant: a row is not put down to its range if one of its grids would spoil the plain run too, unless
another cause already stands for that grid.
"""

from __future__ import annotations

import numpy as np

from graphcheck.align.blame import Cause
from graphcheck.align.match.grid_limits import FLOOR
from graphcheck.align.match.grids import Grid
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.quantized import copies, grid_rows
from graphcheck.align.search.resemblance import NEAR
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Value, descendants
from graphcheck.tensors.metrics import as_real, clipped_like, difference
from graphcheck.tensors.trace import Op

_LEAST_LIMIT = 2 * FLOOR  # for a cause whose own limit is tighter, as a guessed pair's may be
_OVER_LOST = 2  # what clipping takes is not noise, so its effects add up more than those of noise do


def follows_from_scale(cause: Cause, wrong_scales: list[Cause]) -> bool:
    """Say whether a cause is at an integer product whose operand has one of these wrong scales.

    Such a product's bias is stored at its operand's scale, and so goes wrong with that scale.
    """
    if cause.shadow is None or cause.value is None or cause.partner is None:
        return False  # a stored weight is wrong by itself
    if Op.SCALED_BIAS not in cause.shadow.catalog.items[cause.partner.index].kind:
        return False
    operands = cause.shadow.operands(cause.value)
    return any(scale.value in operands for scale in wrong_scales)


def without_off_range(shadow: Shadow, causes: list[Cause], grids: list[Grid]) -> list[Cause]:
    """Return the causes without those that are only out of their grids' ranges, for a known reason.

    That is an earlier fault, or a derived input for which nothing was calibrated.
    """
    after_a_fault: set[Value] = set()
    for cause in causes:
        if cause.value is not None:
            after_a_fault |= descendants(cause.value)

    kept = []
    for cause in causes:
        may_be_off_range = cause.value in after_a_fault or shadow.tolerance.uncalibrated
        if may_be_off_range and _is_only_off_range(shadow, cause, causes, grids):
            continue
        kept.append(cause)
    return kept


def _is_only_off_range(shadow: Shadow, cause: Cause, causes: list[Cause], grids: list[Grid]) -> bool:
    """Say whether what sound grids lost of values that a fault has moved explains a cause."""
    if cause.value is None or cause.partner is None:
        return False
    # This is the step's own result, as the partner that it took may be a guess too.
    expected = own_value(shadow.given, cause.value)
    if expected is None or expected.shape != cause.partner.shape:
        return False

    own_grids = grid_rows.grids_of_span(shadow, cause, grids)
    blamed_elsewhere = {other.value for other in causes if other is not cause}
    for grid in own_grids:
        row = grid_rows.row_rounded_by(shadow, grid)
        if row is None or row.value in blamed_elsewhere or shadow.tolerance.uncalibrated:
            continue
        if copies.spoils_plain_run(shadow, grid, row):
            return False

    for grid in grids:
        if grid_rows.feeds(shadow, grid, cause) and grid.loss.lost > NEAR * grid.loss.whole:
            return True  # the graph's step saw so little of that operand that its pairing is a guess

    actual = shadow.catalog.read(cause.partner)
    error_within_range = difference(clipped_like(expected, actual), actual).l2
    limit = max(cause.finding.limit, _LEAST_LIMIT)
    if error_within_range <= limit:
        return True
    lost = _share_lost(own_grids, expected)
    return lost > FLOOR and error_within_range <= limit + _OVER_LOST * lost


def _share_lost(grids: list[Grid], result: np.ndarray) -> float:
    """Return the relative error that the losses of a span's grids can give its result.

    A product hands on a loss in proportion, and a sum hands it on as it is. The larger of the two is taken.
    """
    result_norm = float(np.linalg.norm(as_real(result)))
    if not result_norm:
        return 0.0
    return sum(grid.loss.lost / min(grid.loss.whole, result_norm) for grid in grids if grid.loss.whole)
