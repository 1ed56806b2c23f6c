"""The user's own `--rtol` and `--atol`, element by element."""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck.align.match import limits
from graphcheck.outputs.piece import Piece, Reading
from graphcheck.precision import Tolerance


@dataclass(frozen=True)
class Fixed:
    """Nothing is calibrated, and nothing excused."""

    tolerance: Tolerance

    def read(self, piece: Piece, *, calibrate: bool) -> Reading:
        found = limits.judge_fixed(piece.expected, piece.actual, self.tolerance, masks=False)
        return Reading(piece.difference.error, found.limit, found.passed)
