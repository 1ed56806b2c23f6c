"""The user's own measures of agreement, gathered over all samples in constant memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphcheck.errors import InputError, MetricError, first_line
from graphcheck.options import is_skipped
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.results import Metric, Output, Scored
from graphcheck.tensors import asked
from graphcheck.tensors.agreement import Fit, Pair
from graphcheck.tensors.asked import AskedMetric
from graphcheck.verdict import excuses

_WORST = 5  # samples that are named for each metric
_EXAMINED = 3  # worst samples of different metrics; each keeps its taps on disk
_LISTED_OUTPUTS = 8


class Sides(NamedTuple):
    """One output of one sample."""

    expected: np.ndarray
    actual: np.ndarray
    counted: Callable[[tuple[int, ...]], np.ndarray]  # for its shape: False at the padding


@dataclass
class _Tally:
    """One metric of one output. A sample's steps come one after another, and count as its rows."""

    fit: Fit
    rising: bool
    total: float = 0.0
    rows: int = 0
    _worst: list[Scored] = field(default_factory=list)
    _last: tuple[Scored, float, int] | None = None  # the latest sample, with its own total and rows

    def add(self, index: int, name: str, values: np.ndarray) -> None:
        if not values.size:
            return
        total, rows = float(values.sum(dtype=np.float64)), values.size
        self.total, self.rows = self.total + total, self.rows + rows
        if self._last and self._last[0].sample == index:
            total, rows = total + self._last[1], rows + self._last[2]
        else:
            self._worst = self.worst
        self._last = Scored(index, name, total / rows), total, rows

    @property
    def worst(self) -> list[Scored]:
        def rank(scored: Scored) -> float:
            return -math.inf if math.isnan(scored.value) else scored.value * (1 if self.rising else -1)

        return sorted([*self._worst, *(self._last or ())[:1]], key=rank)[:_WORST]


class Tallies:
    """The running value of each metric that the options ask for."""

    def __init__(self, metrics: Sequence[str | Callable[..., Any]]) -> None:
        self._asked = asked.parse(metrics)
        self._tallies: dict[AskedMetric, dict[str, _Tally]] = {each: {} for each in self._asked}
        self._refusals: dict[tuple[AskedMetric, str], str] = {}
        self._shapes: dict[str, str] = {}
        self._beside: dict[str, set[str]] = {}  # outputs with one row for each of another's rows
        self._replaced = False

    def __bool__(self) -> bool:
        return bool(self._asked)

    def add(self, index: int, name: str, outputs: Mapping[str, Sides]) -> None:
        """Measure the outputs of one sample, or of one step of it."""
        if not self:
            return
        numeric = {output: sides[:2] for output, sides in outputs.items() if sides.actual.dtype.kind != "O"}
        for output, (expected, actual) in numeric.items():
            expected = sampling.plain_array(expected)
            self._shapes.setdefault(output, f"{output} {expected.dtype} {list(expected.shape)}")
            if expected.size == actual.size == 1:  # a Python number may be a tensor of any rank
                actual = actual.reshape(expected.shape)
            others = {other: two for other, two in numeric.items() if other != output}
            if expected.shape != actual.shape:
                rows = expected.shape[:-1], actual.shape[:-1]
                alike = (
                    o for o, two in others.items() if tuple(x.shape[: len(rows[0])] for x in two) == rows
                )
                self._beside.setdefault(output, set()).update(alike)
            pair = Pair(expected, actual, outputs[output].counted(expected.shape), tuple(others.values()))
            for each in self._asked:
                with np.errstate(all="ignore"):
                    self._measure(each, output, pair, index, name or f"sample {index}")

    def _measure(self, each: AskedMetric, output: str, pair: Pair, index: int, name: str) -> None:
        tallies, fit = self._tallies[each], each.measure.fit(output, pair.expected)
        if each.output is not None:
            fit = Fit.NAMED if fit and is_skipped(output, [each.output]) else Fit.NO
        if not fit or any(fit < tally.fit for tally in tallies.values()) or (each, output) in self._refusals:
            return
        try:
            values = each.measure.rows(pair)
            if output not in tallies:
                tallies[output] = _Tally(fit, _is_rising(each, pair))
        except Exception as error:
            if not each.own:
                raise
            if output in tallies:
                cause = f"The metric {each.name} raised {first_line(error)} on {output} of {name}."
                raise MetricError(cause, "let it give a number for every sample.") from error
            self._refusals[each, output] = first_line(error)  # it is not meant for this output
            return
        tallies[output].add(index, name, values)
        self._tallies[each] = {other: tally for other, tally in tallies.items() if tally.fit >= fit}

    def require_fit(self) -> None:
        """Raise unless each metric fits one of the outputs so far."""
        for each in (each for each, tallies in self._tallies.items() if self._shapes and not tallies):
            raised = [
                f"On {output} it raised {why}" for (a, output), why in self._refusals.items() if a is each
            ]
            shapes = ", ".join(list(self._shapes.values())[:_LISTED_OUTPUTS])
            named = f" named {each.output}" if each.output else ""
            cause = f"The metric {each.name} fits no output{named}: it needs {each.measure.needs}."
            raise InputError(
                "\n  ".join([cause, f"The model gives: {shapes}", *raised]), "choose another metric."
            )

    @property
    def worst(self) -> list[int]:
        """The worst sample so far of each of the first metrics, whose layers say what they cost."""
        tallies = (tally for each in self._tallies.values() for tally in each.values())
        return list(dict.fromkeys(scored.sample for tally in tallies for scored in tally.worst[:1]))[
            :_EXAMINED
        ]

    @property
    def are_met(self) -> bool:
        """Whether every bound holds on the samples so far."""
        tallies = ((each, tally) for each, by_output in self._tallies.items() for tally in by_output.values())
        return all(each.is_met(tally.total / tally.rows) for each, tally in tallies if tally.rows)

    def excused(self, output: Output, tolerance: Tolerance) -> Output:
        """At low precision, the user's bound replaces the default budget of the outputs that it measures.

        One on boxes also decides how many there may be, and so speaks for their scores and labels.
        """
        if output.passed or not tolerance.budgeted or tolerance.max_error is not None:
            return output
        bounded = [
            (a, name) for a, tallies in self._tallies.items() if a.bound is not None for name in tallies
        ]
        covered = {name for _, name in bounded if output.kind == "value"}
        for name in (name for each, name in bounded if each.name in ("boxes", "iou")):
            if output.kind in ("value", "shape") and name in self._beside:
                covered |= {name, *self._beside[name]}
        if output.name not in covered:
            return output
        self._replaced = True
        return excuses.granted(output, excuses.metric(output.error))

    def metrics(self) -> Iterator[Metric]:
        """Yield the value of each metric on each output that it measures."""
        for each, tallies in self._tallies.items():
            for output, tally in tallies.items():
                if tally.rows:
                    value = tally.total / tally.rows
                    passed = each.is_met(value)
                    yield Metric(
                        each.name, output, value, each.bound, passed, tally.worst, each.at_most, tally.rows
                    )

    @property
    def unmeasured(self) -> list[AskedMetric]:
        """The metrics for which no output had any values."""
        return [each for each, tallies in self._tallies.items() if not any(t.rows for t in tallies.values())]

    @property
    def notices(self) -> list[str]:
        refusals = self._refusals.items()
        said = [
            f"The metric {each.name} leaves {output} out: it raised {why}."
            for (each, output), why in refusals
        ]
        if self._replaced:
            said.append("Some outputs exceed the default budget. The bound of --metric decides in its place.")
        return said


def _is_rising(each: AskedMetric, pair: Pair) -> bool:
    """Without a bound, the user's function shows its good end by what it gives for two equal outputs."""
    if not each.own:
        return each.measure.rising
    if each.bound is not None:
        return not each.at_most
    try:
        return bool(each.measure.rows(dataclasses.replace(pair, actual=pair.expected)).any())
    except ArithmeticError:  # a ratio to the error, as decibels are, has no upper end
        return True
