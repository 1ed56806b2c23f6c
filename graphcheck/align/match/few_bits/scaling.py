"""Finds the factors by which a copy's rows and columns were scaled before it was rounded.

AWQ and SmoothQuant do that on purpose, and undo it in the layer before or after. Whether anything undoes it
cannot be told from one weight, so the factors alone clear nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from graphcheck.align.match.few_bits.measuring import measure_copy
from graphcheck.tensors.trace import Stored

_ROUNDS = 4  # of fitting the columns and then the rows; the two hardly depend on each other


class Factors(NamedTuple):
    """A factor for each row and each column of a matrix."""

    of_rows: torch.Tensor
    of_columns: torch.Tensor

    def applied_to(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix * self.of_rows[:, None] * self.of_columns

    def taken_from(self, matrix: torch.Tensor, rows: slice) -> torch.Tensor:
        """Return some `rows` of the matrix without their factors."""
        return matrix / self.of_rows[rows, None] / self.of_columns


def factors_of(exact: torch.Tensor, stored: Stored, rows: slice) -> Factors | None:
    """Return the factors with which some stored rows are a sound copy of `exact`, if there are any."""
    exact = exact.float().cpu()
    crossed = exact * torch.from_numpy(stored.read(rows))
    squares = exact.square()
    of_rows = torch.ones(len(exact))
    for _ in range(_ROUNDS):
        of_columns = _ratio(of_rows @ crossed, of_rows.square() @ squares)
        of_rows = _ratio(crossed @ of_columns, squares @ of_columns.square())

    factors = Factors(of_rows, of_columns)
    measured = measure_copy(factors.applied_to(exact), stored, rows)
    return factors if measured is not None and measured.verdict.passed else None


def _ratio(crossed: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """Return least-squares factors; 1 for a row or column of which nothing is left, or that is negated."""
    return (crossed / squares).where((squares > 0) & (crossed > 0), 1.0)
