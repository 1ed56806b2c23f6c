"""Replays a span of the reference with the rounding that the candidate's own grids do in it.

Such a replay says whether the candidate computes rightly, given its scales. It says nothing of those scales,
which would excuse themselves: whoever uses it must judge them in another way.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcheck.align.match.grids import Grid, Levels, quantiles_of, step_shown_by
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.span import Span
from graphcheck.align.match.state import ShadowState
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Op

_ALIKE = 0.05  # between the quantiles of two tensors: a few roundings, and far from another tensor's


class SpanGrids(ReplayMode):
    """The candidate's grids in one span. A replay in this mode rounds each value that has one.

    Attributes:
        of_values: The grid of each operand, view or result that has one.
        inner: The grids of what the reference has no tensor for, such as a product before its bias.
        is_misread: Whether some integers are read with another scale than they were written with.
    """

    def __init__(self, state: ShadowState, span: Span, partner: Partner) -> None:
        catalog = state.catalog
        family = catalog.family[partner.index]
        self.of_values: dict[Value, Levels] = {}
        self.inner: list[Grid] = []

        inside, _ = catalog.span(partner.index)
        self.is_misread = any(_is_misread(state, index) for index in inside)
        for grid in filter(None, map(state.grids.get, inside)):
            holders = catalog.claims.get(catalog.family[grid.source], ())
            operands = [holder for holder in holders if holder in span.given]
            if family in (grid.quantized, *grid.copies):
                self.of_values[span.value] = grid
            elif operands:
                self.of_values |= dict.fromkeys(operands, grid)
            else:
                self.inner.append(grid)
        self._place_inner_grids(span)

        # An integer kernel has no Q node to read its grid from, but its values show the part that they use.
        if Op.QUANTIZED in catalog.items[family].kind and span.value not in self.of_values:
            actual = catalog.read(partner)
            step = step_shown_by(actual)
            if step:
                self.of_values[span.value] = Levels(
                    step=step, low=float(actual.min()), high=float(actual.max())
                )

    def _place_inner_grids(self, span: Span) -> None:
        """Give each inner grid to the first value of the span that has the elements which the grid rounds."""
        replay = Replay(span.given, self)
        for step in span.steps[:-1]:
            if not self.inner:
                return
            for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
                is_activation = value.dynamic and value.dtype.is_floating_point and not value.opaque
                grid = self._inner_grid_of(tensor) if is_activation and tensor is not None else None
                if grid is not None:
                    self.inner.remove(grid)
                    self.of_values[value] = grid
                    replay.held[value] = grid.rounded(tensor)

    def _inner_grid_of(self, tensor: Any) -> Grid | None:
        """Return the inner grid that rounds a tensor's elements, in whatever order."""
        grids = [grid for grid in self.inner if grid.size == tensor.numel() > 0]
        if not grids:
            return None
        own = quantiles_of(sampling.plain(tensor))
        with np.errstate(all="ignore"):
            gaps = np.abs(np.array([grid.quantiles for grid in grids]) - own).max(1) / np.abs(own).max()
        nearest = int(np.nan_to_num(gaps, nan=np.inf).argmin())
        return grids[nearest] if gaps[nearest] <= _ALIKE else None

    def enter(self, value: Value, tensor: Any) -> Any:
        grid = self.of_values.get(value)
        if grid is None or not tensor.is_floating_point():
            return tensor
        return grid.rounded(tensor)

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = super().run(step, tensors)
        return [self.enter(value, result) for value, result in zip(step.outputs, results, strict=True)]


def _is_misread(state: ShadowState, index: int) -> bool:
    """Say whether a tensor is made of integers with another scale than they were written with."""
    grid = state.grid_holding(index)
    return grid is not None and index in grid.misread
