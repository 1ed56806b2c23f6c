"""Measures one output: its shape, its dtype, its special values, and then the error of each part."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from graphcheck.outputs.budgeted import Budgeted
from graphcheck.outputs.calibrated import Calibrated
from graphcheck.outputs.expectation import Expectation
from graphcheck.outputs.fixed import Fixed
from graphcheck.outputs.parts import Part
from graphcheck.outputs.piece import Piece, Reading, Strategy
from graphcheck.precision import FP32, Tolerance
from graphcheck.reference.model import Case
from graphcheck.reference.replay import Given
from graphcheck.results import Detail, Excuse, Output
from graphcheck.tensors.metrics import HUGE, centred, difference, is_exact, nonfinite_detail
from graphcheck.verdict import excuses

_WHOLE = Part(slice(None), None)


def strategy_for(tolerance: Tolerance, *, single_operator: bool = False) -> Strategy:
    """Return the one strategy that a tolerance asks for."""
    if tolerance.fixed:
        return Fixed(tolerance)
    if tolerance.budgeted and not single_operator:
        return Budgeted(tolerance)
    return Calibrated(single_operator)


class Gauge:
    """One sample's expectation, with the strategy that its outputs are read by."""

    def __init__(self, expectation: Expectation, *, single_operator: bool = False) -> None:
        """A `single_operator` has tight limits at low precision too, and its results are not split."""
        self.expectation = expectation
        self._single_operator = single_operator
        self._tolerance = expectation.tolerance
        self._strategy = strategy_for(self._tolerance, single_operator=single_operator)
        self._budgeted = self._strategy if isinstance(self._strategy, Budgeted) else None

    @classmethod
    def of(cls, case: Case, tolerance: Tolerance, given: Given | None = None) -> Gauge:
        """Return the gauge of a recorded sample, whose reference goes on from the `given` values."""
        return cls(Expectation(case, tolerance, given))

    def measure(self, position: int, actual: np.ndarray, *, calibrate: bool = True) -> Output:
        """Return an output's error and limit, by its worst part. Without `calibrate`, limits are floors."""
        if found := self._by_form(position, actual):
            return found
        if self._budgeted:
            return self._by_worst_part(position, actual, padded=False, calibrate=calibrate)

        # Finding the padding costs runs of the model, which an output that agrees there too spares.
        whole = self._by_worst_part(position, actual, padded=True, calibrate=False)
        if whole.passed:
            return whole
        found = self._by_worst_part(position, actual, padded=False, calibrate=calibrate)
        is_worse_whole = found.passed and whole.error > max(found.error, found.limit or 0.0)
        if is_worse_whole and not self.expectation.counted(position).all():
            detail = (
                f"error {found.error:.1e}; {whole.error:.1e} with the padded positions, which do not count"
            )
            return dataclasses.replace(found, detail=found.detail or detail)
        return found

    def budget(self, position: int) -> float | None:
        """Return what an output's relative error may be, if a budget holds."""
        if self._budgeted:
            return self._budgeted.budget(self.expectation, position)
        return self._tolerance.budget

    def loss(self, position: int, actual: np.ndarray) -> float:
        """Return what a budget would bound, in the worst part of an output that has the right form."""
        return max(piece.loss for piece in self._pieces(position, actual, padded=False))

    def excuse_by_noise(self, position: int, actual: np.ndarray) -> Excuse | None:
        """Return an excuse if rounding alone moves each part that is over its limit about as far."""
        found = []
        for piece in self._pieces(position, actual, padded=False):
            if self._read(piece, calibrate=True).passed:
                continue
            excuse = None
            for noise in self.expectation.noises(position, piece.part, piece.expected.size, flipping=True):
                if excuse := excuses.rounding_alone(piece.difference.error, noise.moved):
                    break
            if excuse is None:
                return None
            found.append(excuse)
        return max(found, key=lambda excuse: excuse.amount, default=None)

    def _by_form(self, position: int, actual: np.ndarray) -> Output | None:
        """Return the measurement of an output whose values cannot be compared part by part."""
        value, expected = self.expectation.value(position), self.expectation.array(position)
        is_number = value in self.expectation.case.tape.numbers
        name, index = value.name, self.expectation.case.index

        if expected.shape != actual.shape and not (is_number and actual.size == 1):
            detail = Detail.contrasting("shape", list(actual.shape), list(expected.shape))
            return Output(name, index, math.inf, 0.0, False, "shape", detail)
        if not (is_number or self._dtype_fits(expected.dtype, actual.dtype)):
            error = math.inf if actual.dtype.kind == "O" else difference(expected, actual).error
            detail = Detail.contrasting("dtype", actual.dtype, expected.dtype)
            return Output(name, index, error, 0.0, False, "dtype", detail)

        is_random = value.random and not self.expectation.given
        if not is_random and _is_plain(expected) and _is_plain(actual):
            return None
        whole = difference(expected, actual, masks=bool(self._budgeted))
        if is_random:  # many draws decide
            return Output(name, index, whole.error, None, True, "distribution", "follows a random op")
        if whole.nonfinite:
            floor = self.expectation.floor(position)
            return Output(
                name, index, math.inf, floor, False, "nonfinite", nonfinite_detail(expected, actual)
            )
        return None

    def _dtype_fits(self, expected: np.dtype, actual: np.dtype) -> bool:
        if expected == actual or (
            self._tolerance.narrows_int64 and (expected, actual) == (np.int64, np.int32)
        ):
            return True
        if is_exact(expected) or is_exact(actual) or actual.kind == "O":
            return False
        narrowed_on_purpose = self._tolerance.declared.lossy and actual.itemsize == 2
        widened_without_loss = expected.itemsize == 2 and actual == np.float32
        return narrowed_on_purpose or widened_without_loss

    def _pieces(self, position: int, actual: np.ndarray, *, padded: bool) -> Iterator[Piece]:
        expectation, masks = self.expectation, bool(self._budgeted)
        expected = expectation.array(position)
        if self._budgeted and self._budgeted.centres(expectation, position):
            expected, actual = centred(expected), centred(actual)
        whole = difference(expected, actual, masks=masks)

        parts = expectation.parts(position, padded=padded) if whole.error else [_WHOLE]
        if self._single_operator:  # its results are of one kind, and are held to the limit of the whole
            parts = [Part(slice(None), parts[0].source)]
        for part in parts:
            ours, theirs = expected.ravel()[part.where], actual.ravel()[part.where]
            found = whole if ours.size == expected.size else difference(ours, theirs, masks=masks)
            yield Piece(expectation, position, part, ours, theirs, found)

    def _read(self, piece: Piece, *, calibrate: bool) -> Reading:
        """`--max-error` binds under every strategy, and no excuse of a strategy covers it."""
        reading = self._strategy.read(piece, calibrate=calibrate)
        most = self._tolerance.max_error
        if reading.passed and most is not None and piece.loss > most:
            return Reading(piece.loss, most, False)
        return reading

    def _by_worst_part(self, position: int, actual: np.ndarray, *, padded: bool, calibrate: bool) -> Output:
        pieces = self._pieces(position, actual, padded=padded)
        readings = [(piece, self._read(piece, calibrate=calibrate)) for piece in pieces]
        piece, reading = max(readings, key=lambda both: self._gravity(*both))

        detail = None if reading.within else _detail_of(piece, reading)
        name, index = self.expectation.value(position).name, self.expectation.case.index
        output = Output(name, index, reading.error, reading.limit, reading.within, detail=detail)
        return excuses.granted(output, reading.excuse)

    def _gravity(self, piece: Piece, reading: Reading) -> tuple[bool, bool, float]:
        """Order the parts. Where all agree to rounding, the largest speaks for the output; else the worst."""
        if reading.within and not self._budgeted:
            return False, False, piece.difference.rms
        return not reading.passed, not reading.within, reading.error / (reading.limit or FP32.epsilon)


def _detail_of(piece: Piece, reading: Reading) -> str | None:
    """Say where a piece is over its limit and what was measured, if the figures alone do not."""
    remark = f": {reading.remark}" if reading.remark else ""
    if piece.part.name:
        return f"error {reading.error:.1e} in {piece.part.name}, limit {reading.limit:.1e}{remark}"
    if reading.remark:
        figures = f"error {reading.error:.1e}, limit {reading.limit:.1e}"
        return Detail(figures + remark, without_figures=reading.remark)
    return None


def _is_plain(array: np.ndarray) -> bool:
    """Say, at little cost, whether an array surely has no NaN, infinite or huge element."""
    return is_exact(array.dtype) or not array.size or -HUGE < float(array.min()) <= float(array.max()) < HUGE
