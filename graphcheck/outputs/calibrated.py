"""Limits that are worked out from the arithmetic: an output may differ by its own rounding noise.

The limit starts at the floor of the steps before the output. A piece that is over it gets a measured limit,
from replays in other arithmetics. No limit passes the ceiling: an output that noisy proves nothing, and only
an excuse that says so can cover it.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck.outputs.piece import Piece, Reading
from graphcheck.tensors.metrics import is_exact
from graphcheck.verdict import excuses
from graphcheck.verdict.excuses import TIGHT


@dataclass(frozen=True)
class Calibrated:
    """The default in float32, and for a single operator at any precision."""

    single_operator: bool = False  # it has no layers that could agree, so its noise is excused at once

    def read(self, piece: Piece, *, calibrate: bool) -> Reading:
        error, rms = piece.difference.error, piece.difference.rms
        if is_exact(piece.expected.dtype):
            return Reading(error, 0.0, error <= 0.0)

        expectation, position, part = piece.expectation, piece.position, piece.part
        floor = expectation.floor(position, part, rms)
        measured = self._measured_limit(piece, floor) if calibrate and error > floor else floor
        ceiling = max(TIGHT, expectation.rounding(position).policy.budget or 0.0)
        limit = min(measured, ceiling)
        if error <= limit:
            return Reading(error, limit, True)

        excuse = None
        if error <= floor:  # only an absolute accuracy makes a floor so wide
            excuse = excuses.tiny(error * rms, floor * rms)
        elif self.single_operator:
            excuse = excuses.rounding_alone(error, measured / excuses.OVER_NOISE)
        return Reading(error, limit, False, excuse)

    @staticmethod
    def _measured_limit(piece: Piece, floor: float) -> float:
        """Return the first limit that covers the error, or else the widest. Each costs a replay."""
        expectation, limit = piece.expectation, floor
        # With no op that jumps, large noise is cancellation. With one, it may be a flip in the replay.
        is_smooth = expectation.is_smooth(piece.position)
        for noise in expectation.noises(piece.position, piece.part, piece.expected.size):
            if is_smooth or noise.moved < TIGHT:
                limit = max(limit, noise.limit)
            if piece.difference.error <= limit:
                break
        return limit
