"""Says which rows of an alignment a grid belongs to: whose result it rounds, and whose operand."""

from __future__ import annotations

from graphcheck.align.blame import Cause
from graphcheck.align.match.grids import Grid
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference import kinds


def row_rounded_by(shadow: Shadow, grid: Grid) -> Row | None:
    """Return the row whose result a grid rounds; after a ReLU that is folded into it, the ReLU's."""
    catalog = shadow.catalog
    rows = []
    for index in (grid.source, grid.quantized, *grid.copies):
        holders = catalog.claims.get(catalog.family[index])
        if holders:
            rows.append(shadow.rows[holders[0]])
    for row in rows:
        if not is_clipped_next(row):
            return row
    return rows[0] if rows else None


def is_clipped_next(row: Row) -> bool:
    """Say whether a ReLU or a clip reads a row's result.

    A quantizer folds such an op into the range, and that op's own row then checks the result.
    """
    return any(kinds.clips(step) for step in row.value.users)


def feeds(shadow: Shadow, grid: Grid, cause: Cause) -> bool:
    """Say whether a grid rounds an operand of a cause's span, or the result that it says is changed."""
    rounded = row_rounded_by(shadow, grid)
    if rounded is None:
        return False
    if cause.row is None:
        return cause.value is not None and rounded.value in shadow.operands(cause.value)
    if cause.row.operand and rounded.value is cause.value:
        return True
    return rounded.value in shadow.operands(cause.row.value)


def tensors_of_span(shadow: Shadow, cause: Cause) -> set[int]:
    """Return the candidate's tensors in the span that shows a cause, with those that it starts from."""
    partners = []
    if cause.partner is not None:
        partners.append(cause.partner)
    if cause.row is not None:
        partners.append(cause.row.partner)

    tensors: set[int] = set()
    for partner in partners:
        inside, starts = shadow.catalog.span(partner.index)
        tensors.update(inside, starts)
    return tensors


def grids_of_span(shadow: Shadow, cause: Cause, grids: list[Grid]) -> list[Grid]:
    """Return those of the grids that lie in the span that shows a cause."""
    tensors = tensors_of_span(shadow, cause)
    return [grid for grid in grids if grid.quantized in tensors]
