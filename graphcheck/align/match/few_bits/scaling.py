"""Finds the factors by which a copy's rows and columns were scaled before it was rounded.

AWQ and SmoothQuant do that on purpose, and undo it in the layer before or after. Whether anything undoes it
cannot be told from one weight, so the factors alone clear nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from graphcheck.align.match.few_bits.measuring import measure_copy, side_by_side
from graphcheck.tensors.deferred import Deferred, ordinary
from graphcheck.tensors.trace import Stored

_ROUNDS = 4  # of fitting the rows and then the columns; the two hardly depend on each other


class Factors(NamedTuple):
    """A factor for each row and each column of a matrix."""

    of_rows: torch.Tensor
    of_columns: torch.Tensor

    def applied_to(self, matrix: torch.Tensor, rows: slice) -> torch.Tensor:
        """Return some `rows` of the matrix with their factors."""
        return matrix * self.of_rows[rows, None] * self.of_columns

    def taken_from(self, matrix: torch.Tensor, rows: slice) -> torch.Tensor:
        """Return some `rows` of the matrix without their factors."""
        return matrix / self.of_rows[rows, None] / self.of_columns


def factors_of(exact: torch.Tensor, stored: Stored, rows: slice) -> Factors | None:
    """Return the factors with which some stored rows are a sound copy of `exact`, if there are any."""
    factors = _fitted(exact, stored, rows, of_columns=None)
    for _ in range(_ROUNDS):
        factors = _fitted(exact, stored, rows, factors.of_columns)

    def scaled(some: slice) -> torch.Tensor:
        return factors.applied_to(ordinary(exact[some]).float().cpu(), some)

    measured = measure_copy(Deferred.of_rows(scaled, exact.shape, torch.float32), stored, rows)
    return factors if measured is not None and measured.verdict.passed else None


def _fitted(exact: torch.Tensor, stored: Stored, rows: slice, of_columns: torch.Tensor | None) -> Factors:
    """Return the rows' factors that suit those of the columns, if any, and the columns' that suit these."""
    of_rows = []
    crossed_by_column = torch.zeros(exact.shape[1])
    squares_by_column = torch.zeros(exact.shape[1])
    for _, exact_rows, rounded_rows in side_by_side(exact, stored, rows):
        crossed = exact_rows * rounded_rows
        squares = exact_rows.square()
        if of_columns is None:
            of_rows.append(torch.ones(len(exact_rows)))
        else:
            of_rows.append(_ratio(crossed @ of_columns, squares @ of_columns.square()))
        crossed_by_column += of_rows[-1] @ crossed
        squares_by_column += of_rows[-1].square() @ squares
    return Factors(torch.cat(of_rows), _ratio(crossed_by_column, squares_by_column))


def _ratio(crossed: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """Return least-squares factors; 1 for a row or column of which nothing is left, or that is negated."""
    return (crossed / squares).where((squares > 0) & (crossed > 0), 1.0)
