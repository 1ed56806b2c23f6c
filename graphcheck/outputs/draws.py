"""Judges random outputs by many runs of both sides, since two generators never draw the same numbers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from graphcheck import progress
from graphcheck.precision import Tolerance
from graphcheck.reference.model import Case
from graphcheck.results import Output
from graphcheck.tensors.distributions import departure
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import as_real

# With the fewest runs a shift of two deviations in one element shows, and with the most, of half of one.
_FEWEST_RUNS, _MOST_RUNS = 64, 512
_WORK_BYTES = 1 << 30  # of results in all runs of one side, which is a few seconds
_COLUMNS = 1024  # elements of an output that are followed from run to run
_OVER_RARE = 8  # a side with so many times the other's NaN runs has them by chance once in 250 at most


class _Runs:
    """What is kept of one output over one side's runs."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, ...]] = set()
        self.nonfinite: list[int] = []
        self._columns: list[np.ndarray] = []
        self._summaries: list[list[float]] = []

    def add(self, array: np.ndarray) -> None:
        values = np.nan_to_num(real := as_real(array), posinf=0, neginf=0).astype(np.float64)
        self.shapes.add(array.shape)
        self.nonfinite.append(int(np.count_nonzero(~np.isfinite(real))))
        self._summaries.append([values.size, values.sum(), np.abs(values).sum()])
        while values.size > _COLUMNS:  # a grid keeps elements that share a row, and so perhaps a draw
            axis = int(np.argmax(values.shape))
            values = values.take(range(0, values.shape[axis], 2), axis)
        self._columns.append(values.ravel())

    def table(self, *, steady: bool) -> np.ndarray:
        """Return a row for each run: its elements or, where a draw decides the shape, its totals."""
        return np.array(self._columns if steady else self._summaries)


def judged(
    case: Case,
    repeat: Callable[[Case, int], Iterable[Outputs]],
    pairs: Mapping[int, str],
    outputs: Mapping[int, Output],
    tolerance: Tolerance,
) -> dict[int, Output]:
    """Return the verdict on each random output. `repeat` runs the candidate so many times."""
    random = [
        p for p in pairs if case.tape.outputs[p].random and outputs[p].kind in ("distribution", "shape")
    ]
    if not random:
        return {}
    count = min(
        max(_WORK_BYTES // max(sum(case.sizes), 1), _FEWEST_RUNS), _FEWEST_RUNS if case.probe else _MOST_RUNS
    )
    progress.step(f"drawing {count} times on {case.label}")
    ours = _gather(([results[p] for p in random] for results in case.repeat(count)), len(random))
    theirs = _gather(([found[pairs[p]].read() for p in random] for found in repeat(case, count)), len(random))
    verdicts, tables = {}, []
    for position, left, right in zip(random, ours, theirs, strict=True):
        steady, output = len(left.shapes) == 1, outputs[position]
        if steady and right.shapes != left.shapes:
            detail = (
                f"shape {list(max(right.shapes - left.shapes))}, where the reference has {list(*left.shapes)}"
            )
            verdicts[position] = Output(output.name, case.index, math.inf, 0.0, False, "shape", detail)
            continue
        tables.append(both := [runs.table(steady=steady) for runs in (left, right)])
        wrong = _spoiled(left, right) or _frozen(*both) or _departure(both, tolerance)
        if (
            not wrong
            and position == random[-1]
            and len(tables) > 1
            and all(v.passed for v in verdicts.values())
        ):
            wrong = _departure([np.hstack(side) for side in zip(*tables, strict=True)], tolerance)
        detail = f"in {count} runs, {wrong or 'it follows the distribution of the model'}"
        verdicts[position] = dataclasses.replace(
            output, limit=None, passed=not wrong, kind="distribution", detail=detail
        )
    return verdicts


def _gather(runs: Iterable[list[np.ndarray]], count: int) -> list[_Runs]:
    kept = [_Runs() for _ in range(count)]
    for arrays in runs:
        for each, array in zip(kept, arrays, strict=True):
            each.add(array)
    return kept


def _spoiled(ours: _Runs, theirs: _Runs) -> str | None:
    own, other = (sum(count > min(ours.nonfinite) for count in runs.nonfinite) for runs in (ours, theirs))
    if other >= _OVER_RARE * (own + 1):
        return f"the graph gave NaN or infinite values {other} times, and the model {own} times"
    return None


def _frozen(ours: np.ndarray, theirs: np.ndarray) -> str | None:
    varies = (ours != ours[0]).any(axis=1).mean() > 0.5
    return (
        "the graph's output never changed, and the model's is random"
        if varies and (theirs == theirs[0]).all()
        else None
    )


def _departure(tables: list[np.ndarray], tolerance: Tolerance) -> str | None:
    # A grid changes every element's spread a little, which many elements together would show.
    blur = tolerance.budget or max(tolerance.rtol or 0.0, tolerance.policy.gate)
    return departure(tables[0], tables[1], blur, jointly=not tolerance.policy.grid)
