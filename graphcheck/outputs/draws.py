"""Runs both sides many times, so that their random outputs can be judged.

Two generators never draw the same numbers, so one run says nothing. This module collects the runs into a
table for each output and side. Whether two tables differ is for `tensors.distributions` to say.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from graphcheck import progress
from graphcheck.precision import Tolerance
from graphcheck.reference.model import Case
from graphcheck.results import Detail, Output
from graphcheck.tensors import distributions
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import as_real

_FEWEST_RUNS = 64  # with so many, a shift of two deviations in one element shows
_MOST_RUNS = 512  # and with so many, a shift of half a deviation
_WORK_BYTES = 1 << 30  # of results in all runs of one side, which is a few seconds
_MOST_ELEMENTS = 1024  # of an output, that are followed from run to run


class _Runs:
    """What is kept of one output over one side's runs."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, ...]] = set()
        self.nonfinite: list[int] = []  # for each run, how many elements are NaN or infinite
        self.elements: list[np.ndarray] = []
        self.totals: list[list[float]] = []

    def add(self, array: np.ndarray) -> None:
        real = as_real(array)
        values = np.nan_to_num(real, posinf=0, neginf=0).astype(np.float64)
        self.shapes.add(array.shape)
        self.nonfinite.append(int(np.count_nonzero(~np.isfinite(real))))
        self.elements.append(_thinned(values).ravel())
        self.totals.append([values.size, values.sum(), np.abs(values).sum()])


@dataclasses.dataclass(frozen=True)
class _RunsOfBoth:
    """One output's runs on the two sides."""

    reference: _Runs
    candidate: _Runs

    @property
    def has_fixed_shape(self) -> bool:
        """Whether the model's output always has one shape. A draw may decide it, as a duration does."""
        return len(self.reference.shapes) == 1

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference's table and the candidate's, with a row for each run.

        A row holds the output's elements or, where a draw decides the shape, its totals.
        """
        if self.has_fixed_shape:
            return np.array(self.reference.elements), np.array(self.candidate.elements)
        return np.array(self.reference.totals), np.array(self.candidate.totals)


def judged(
    case: Case,
    repeat: Callable[[Case, int], Iterable[Outputs]],
    pairs: Mapping[int, str],
    outputs: Mapping[int, Output],
    tolerance: Tolerance,
) -> dict[int, Output]:
    """Return the verdict on each random output, by its position among the model's outputs.

    Args:
        case: The model on one sample.
        repeat: Runs the candidate so many times.
        pairs: The candidate's name for each position.
        outputs: What one run showed at each position.
        tolerance: How far a value may be off without counting as another distribution.
    """
    positions = [position for position in pairs if _needs_runs(case, position, outputs[position])]
    if not positions:
        return {}
    count = _number_of_runs(case)
    progress.step(f"drawing {count} times on {case.label}")
    runs = {position: _RunsOfBoth(_Runs(), _Runs()) for position in positions}
    for results in case.repeat(count):
        for position in positions:
            runs[position].reference.add(results[position])
    for tensors in repeat(case, count):
        for position in positions:
            runs[position].candidate.add(tensors[pairs[position]].read())

    verdicts = {}
    for position, both in runs.items():
        output = outputs[position]
        if both.has_fixed_shape and both.candidate.shapes != both.reference.shapes:
            verdicts[position] = _with_wrong_shape(output, case, both)
        else:
            verdicts[position] = _with_verdict(output, count, _complaint_about_one(both, tolerance))

    # Outputs that are each right may still share a draw. The last one is given the blame for that.
    if len(positions) > 1 and all(verdict.passed for verdict in verdicts.values()):
        last = positions[-1]
        verdicts[last] = _with_verdict(outputs[last], count, _complaint_about_all(runs.values(), tolerance))
    return verdicts


def _needs_runs(case: Case, position: int, output: Output) -> bool:
    """Say whether an output is random, and one run left it open. Another shape may be the draw's doing."""
    return case.tape.outputs[position].random and output.kind in ("distribution", "shape")


def _number_of_runs(case: Case) -> int:
    if case.probe:
        return _FEWEST_RUNS
    affordable = _WORK_BYTES // max(sum(case.sizes), 1)
    return min(max(affordable, _FEWEST_RUNS), _MOST_RUNS)


def _thinned(values: np.ndarray) -> np.ndarray:
    """Return a grid of few enough elements. A grid keeps elements that share a row, and so perhaps a draw."""
    while values.size > _MOST_ELEMENTS:
        longest = int(np.argmax(values.shape))
        values = values.take(range(0, values.shape[longest], 2), longest)
    return values


def _complaint_about_one(both: _RunsOfBoth, tolerance: Tolerance) -> str | None:
    """Return how one output's runs differ between the sides, or None."""
    expected, actual = both.tables()
    return (
        distributions.excess_of_nonfinite(both.reference.nonfinite, both.candidate.nonfinite)
        or distributions.lack_of_randomness(expected, actual)
        or _departure(expected, actual, tolerance)
    )


def _complaint_about_all(runs: Iterable[_RunsOfBoth], tolerance: Tolerance) -> str | None:
    """Return how several outputs differ between the sides when they are taken as one, or None."""
    expected, actual = zip(*(both.tables() for both in runs), strict=True)
    return _departure(np.hstack(expected), np.hstack(actual), tolerance)


def _departure(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> str | None:
    """Return how two tables differ by more than the tolerance accepts, or None."""
    blur = tolerance.budget or max(tolerance.rtol or 0.0, tolerance.policy.gate)
    # A quantizer's grid changes every element's spread a little, which many elements together would show.
    return distributions.departure(expected, actual, blur, jointly=not tolerance.policy.grid)


def _with_wrong_shape(output: Output, case: Case, both: _RunsOfBoth) -> Output:
    (expected,) = both.reference.shapes
    actual = max(both.candidate.shapes - {expected})
    detail = Detail.contrasting("shape", list(actual), list(expected))
    return Output(output.name, case.index, math.inf, limit=0.0, passed=False, kind="shape", detail=detail)


def _with_verdict(output: Output, count: int, complaint: str | None) -> Output:
    detail = f"in {count} runs, {complaint or 'it follows the distribution of the model'}"
    return dataclasses.replace(output, limit=None, passed=not complaint, kind="distribution", detail=detail)
