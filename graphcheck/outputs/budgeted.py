"""A budget for the relative error, where low precision leaves no tight limit for an output."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphcheck.outputs import variation
from graphcheck.outputs.expectation import FEW, Expectation
from graphcheck.outputs.piece import Piece, Reading
from graphcheck.precision import FP32, Tolerance
from graphcheck.results import Excuse
from graphcheck.verdict import excuses


@dataclass(frozen=True)
class Budgeted:
    """Each part is held to the budget, and must keep the model's variation."""

    tolerance: Tolerance

    def read(self, piece: Piece, *, calibrate: bool) -> Reading:
        reading = self._against_size(piece)
        if piece.holds_labels or not reading.passed or self.centres(piece.expectation, piece.position):
            return reading
        lost = variation.lost(piece, self.tolerance.ruin)
        if lost is None:
            return reading
        excuse = excuses.tiny(piece.loss * piece.difference.rms, self._accuracy(piece))
        return Reading(lost.error, lost.limit, False, excuse, lost.remark)

    def budget(self, expectation: Expectation, position: int) -> float:
        """Return what the relative error of an output's parts may be."""
        token_budget = self.tolerance.policy.token_budget
        if token_budget and (
            self.centres(expectation, position) or self._feeds_logits(expectation, position)
        ):
            return token_budget
        return self.tolerance.budget or 0.0

    def _feeds_logits(self, expectation: Expectation, position: int) -> bool:
        """Say whether an output is what a decoder's head reads, which errs as much as the logits do."""
        case = expectation.case
        is_hidden = case.step is not None and case.tape.outputs[position].name == "hidden_states"
        return is_hidden and self.tolerance.max_error is None

    def centres(self, expectation: Expectation, position: int) -> bool:
        """Say whether an output is a step's logits, which the default budget measures without their mean.

        No sampler sees that mean, which may dwarf them and wanders with rounding.
        """
        value = expectation.value(position)
        is_logits = expectation.case.step is not None and value.name.endswith("logits")
        return is_logits and len(value.shape) == 3 and self.tolerance.max_error is None

    def _against_size(self, piece: Piece) -> Reading:
        budget = self.budget(piece.expectation, piece.position)
        is_default = self.tolerance.max_error is None
        if is_default and piece.holds_labels:
            # A mask that is nearly all background must not lose its foreground.
            commonest = np.unique(piece.expected, return_counts=True)[1].max(initial=0)
            budget *= 1 - float(commonest) / max(piece.expected.size, 1)
        if piece.loss <= budget:
            return Reading(piece.loss, budget, True)
        excuse = self._excuse(piece, budget) if is_default and not piece.holds_labels else None
        return Reading(piece.loss, budget, False, excuse)

    def _excuse(self, piece: Piece, budget: float) -> Excuse | None:
        rms = piece.difference.rms
        accuracy = self._accuracy(piece)
        if accuracy and (excuse := excuses.tiny(piece.loss * rms, budget * rms + accuracy)):
            return excuse
        if piece.expected.size < FEW and (terms := piece.expectation.terms(piece.position, piece.part)):
            return excuses.near_zero(piece.loss / terms, budget)
        return None

    @staticmethod
    def _accuracy(piece: Piece) -> float:
        """Return the absolute error that a healthy runtime may make in a piece, however small it is."""
        if accuracy := piece.expectation.accuracy(piece.part):
            return accuracy
        lies_beside_others = bool(piece.part.name)  # and so may underflow
        return FP32.approximation() if lies_beside_others else 0.0
