"""The user's own measures of agreement: which outputs each is taken on, and what its bound decides."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphcheck.errors import InputError, MetricError, first_line
from graphcheck.options import is_skipped
from graphcheck.outputs.tallies import Detections, FromSample, Obstacle, Orders, Rows, Tally, Text, Texts
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.results import Metric, Output
from graphcheck.tensors import agreement, asked
from graphcheck.tensors.agreement import MEASURES, OF_TEXTS, Fit, Pair
from graphcheck.tensors.asked import AskedMetric
from graphcheck.verdict import excuses

_EXAMINED = 3  # worst samples of different metrics; each keeps its taps on disk
_LISTED_OUTPUTS = 8


class Sides(NamedTuple):
    """One output of one sample."""

    expected: np.ndarray
    actual: np.ndarray
    counted: Callable[[tuple[int, ...]], np.ndarray]  # for its shape: False at the padding


class Tallies:
    """The running value of each metric that the options ask for."""

    def __init__(self, metrics: Sequence[str | Callable[..., Any]]) -> None:
        self._asked = asked.parse(metrics)
        self._tallies: dict[AskedMetric, dict[str, Tally]] = {each: {} for each in self._asked}
        self._best_fit = dict.fromkeys(self._asked, Fit.POSSIBLE)
        self._refusals: dict[tuple[AskedMetric, str], str] = {}
        self._unfit = collections.Counter[tuple[AskedMetric, str]]()  # calls in which an output did not fit
        self._shapes: dict[str, str] = {}
        self._fitting: dict[str, Fit] = {}  # how well each metric that there is would fit the best output
        self._beside: dict[str, set[str]] = {}  # outputs with one row for each of another's rows
        self._replaced: set[str] = set()  # outputs that are over their default budgets

    def __bool__(self) -> bool:
        return bool(self._asked)

    def add(self, index: int, name: str, outputs: Mapping[str, Sides], query: str | None = None) -> None:
        """Measure the outputs of one sample, or of one step of it. `query` is that of a pair of texts."""
        if not self:
            return
        source = FromSample(index, name or f"sample {index}", query)
        numeric = {}
        for output, sides in outputs.items():
            if sides.actual.dtype.kind != "O":
                numeric[output] = sampling.plain_array(sides.expected), sides.actual
        for output, (expected, actual) in numeric.items():
            if expected.size == actual.size == 1:  # a Python number may be a tensor of any rank
                actual = actual.reshape(expected.shape)
            others = {other: two for other, two in numeric.items() if other != output}
            if expected.shape != actual.shape:
                rows = expected.shape[:-1], actual.shape[:-1]
                alike = (
                    o for o, two in others.items() if tuple(x.shape[: len(rows[0])] for x in two) == rows
                )
                self._beside.setdefault(output, set()).update(alike)
            pair = Pair(expected, actual, outputs[output].counted(expected.shape), others)
            with np.errstate(all="ignore"):
                if output not in self._shapes:
                    self._get_to_know(output, expected)
                for each in self._asked:
                    self._measure(each, output, pair, source)

    def _get_to_know(self, output: str, expected: np.ndarray) -> None:
        self._shapes[output] = f"{output} {expected.dtype} {list(expected.shape)}"
        for name, measure in MEASURES.items():
            self._fitting[name] = max(self._fitting.get(name, Fit.NO), measure.fit(output, expected))

    def _measure(self, each: AskedMetric, output: str, pair: Pair, source: FromSample) -> None:
        if each.is_of_texts:
            return
        if not _is_meant(each, output) or (each, output) in self._refusals:
            return
        fit = each.measure.fit(output, pair.expected)
        if not fit:
            self._unfit[each, output] += 1
            return
        if each.output is not None:
            fit = Fit.NAMED
        tallies = self._tallies[each]
        if fit < self._best_fit[each] and output not in tallies:
            return

        try:
            tally = tallies.get(output) or _tally_for(each, output, pair)
            tally.add(source, pair)
        except Exception as error:
            if not each.own:
                raise
            if output in tallies:
                cause = f"The metric {each.name} raised {first_line(error)} on {output} of {source.name}."
                raise MetricError(cause, "let it give a number for every sample.") from error
            self._refusals[each, output] = first_line(error)  # it is not meant for this output
            return
        if fit > self._best_fit[each]:
            self._best_fit[each] = fit
            tallies.clear()
        tallies[output] = tally

    @property
    def wants_texts(self) -> bool:
        """Whether a metric needs each side to generate on its own."""
        return any(each.is_of_texts for each in self._asked)

    def expect_texts(self, logits: str, feeding: Iterable[str]) -> None:
        """Learn that the model generates from its output `logits`, which the outputs `feeding` only serve."""
        self._fitting |= dict.fromkeys(OF_TEXTS, Fit.NAMED)
        for each in self._asked:
            if each.is_of_texts and _is_meant(each, logits):
                self._tallies[each].setdefault(logits, Texts(feeding, by_words=each.name == "wer"))

    def add_texts(self, index: int, name: str, ours: Text, theirs: Text) -> None:
        """Measure what the two sides generated from one prompt."""
        for _, _, tally in self._each_tally():
            if isinstance(tally, Texts):
                tally.add_texts(FromSample(index, name or f"sample {index}"), ours, theirs)

    def hinder_texts(self, obstacle: Obstacle) -> None:
        """Learn why a text could not be generated. The first reason is kept."""
        for _, _, tally in self._each_tally():
            if isinstance(tally, Texts):
                tally.obstacle = tally.obstacle or obstacle

    def obstacle(self, each: AskedMetric) -> Obstacle:
        """Return why a metric had nothing to measure."""
        known = (tally.obstacle for tally in self._tallies[each].values() if tally.obstacle)
        return next(known, Obstacle(each.measure.blank, "give other samples"))

    def _each_tally(self) -> Iterator[tuple[AskedMetric, str, Tally]]:
        for each, tallies in self._tallies.items():
            for output, tally in tallies.items():
                yield each, output, tally

    def require_fit(self) -> None:
        """Raise unless each metric fits one of the outputs so far."""
        for each, tallies in self._tallies.items():
            if self._shapes and not tallies:
                named = f" named {each.output}" if each.output else ""
                cause = f"The metric {each.name} fits no output{named}: it needs {each.measure.needs}."
                raise self.refusal(each, cause)

    def refusal(self, each: AskedMetric, cause: str, remedy: str = "") -> InputError:
        """Return the error for a metric that says nothing of this model. It names those that would."""
        lines = [cause, f"The model gives: {', '.join(list(self._shapes.values())[:_LISTED_OUTPUTS])}"]
        for (refusing, output), why in self._refusals.items():
            if refusing is each:
                lines.append(f"On {output} it raised {why}")

        refused = OF_TEXTS if each.is_of_texts else (each.name,)
        others = {name: fit for name, fit in self._fitting.items() if name not in refused or each.output}
        least = Fit.LIKELY if max(others.values(), default=Fit.NO) >= Fit.LIKELY else Fit.POSSIBLE
        fitting = sorted((name for name in others if others[name] >= least), key=lambda name: -others[name])
        advice = f"choose a metric that fits: {', '.join(fitting)}." if fitting else "leave the metric out."
        if self._fitting.get(each.name) is Fit.ON_REQUEST:
            advice += f" To have {each.name} all the same, name the output: '{each.name}:OUTPUT'."
        return InputError("\n  ".join(lines), f"{remedy}, or {advice}" if remedy else advice)

    @property
    def worst(self) -> list[int]:
        """The worst sample so far of each of the first metrics, whose layers say what they cost."""
        samples = dict.fromkeys(tally.worst_sample() for _, _, tally in self._each_tally())
        return [sample for sample in samples if sample is not None][:_EXAMINED]

    @property
    def unmet(self) -> list[Metric]:
        """The metrics whose bounds do not hold on the samples so far."""
        return [metric for metric in self.metrics() if not metric.passed]

    def excused(self, output: Output, tolerance: Tolerance) -> Output:
        """At low precision, the user's bound replaces the default budget of the outputs that it measures.

        One on boxes also decides how many there may be, and so speaks for their scores and labels.
        """
        if output.passed or not tolerance.budgeted or tolerance.max_error is not None:
            return output
        covered: set[str] = set()
        for each, name, tally in self._each_tally():
            if each.bound is None:
                continue
            if output.kind == "value":
                covered |= tally.speaks_for(name)
            if each.name in ("boxes", "iou") and output.kind in ("value", "shape") and name in self._beside:
                covered |= {name, *self._beside[name]}
        if output.name not in covered:
            return output
        self._replaced.add(output.name)
        return excuses.granted(output, excuses.metric(output.error))

    def metrics(self) -> Iterator[Metric]:
        """Yield the value of each metric on each output that it measures."""
        for each, output, tally in self._each_tally():
            mean = tally.mean()
            if mean.rows:
                yield Metric(
                    name=each.name,
                    output=output,
                    value=mean.value,
                    bound=each.bound,
                    passed=each.is_met(mean.value),
                    worst=mean.worst,
                    more_tied=mean.more_tied,
                    at_most=each.at_most,
                    rows=mean.rows,
                )

    @property
    def unmeasured(self) -> list[AskedMetric]:
        """The metrics for which no output had any values."""
        measured = {each for each, _, tally in self._each_tally() if tally.mean().rows}
        return [each for each in self._asked if each not in measured]

    @property
    def blanks(self) -> list[tuple[AskedMetric, str, bool]]:
        """Each output that a metric fits and had no values of, and whether its budget has yielded to it."""
        blanks = []
        for each, output, tally in self._each_tally():
            if not tally.mean().rows:
                blanks.append((each, output, each.bound is not None and output in self._replaced))
        return blanks

    @property
    def notices(self) -> list[str]:
        said = []
        for (each, output), why in self._refusals.items():
            said.append(f"The metric {each.name} leaves {output} out: it raised {why}.")
        for each in self._asked:
            said += self._about_unfit_outputs(each)
        for each, output, tally in self._each_tally():
            said += [f"The metric {each.name} of {output} {remark}" for remark in tally.remarks()]
        if self._replaced:
            said.append("Some outputs exceed the default budget. The bound of --metric decides in its place.")
        return said

    def _about_unfit_outputs(self, each: AskedMetric) -> Iterator[str]:
        tallies = self._tallies[each]
        read = {name for output, tally in tallies.items() for name in tally.speaks_for(output)}
        never = []
        for (unfit_for, output), count in self._unfit.items():
            if unfit_for is each and output in tallies:
                yield f"The metric {each.name} leaves out the calls whose {output} does not fit: {count}."
            elif unfit_for is each and output not in read:
                never.append(output)
        if never:
            more = f" and {len(never) - _LISTED_OUTPUTS} more" if len(never) > _LISTED_OUTPUTS else ""
            names = ", ".join(never[:_LISTED_OUTPUTS]) + more
            yield f"The metric {each.name} says nothing of {names}: it needs {each.measure.needs}."


def _is_meant(each: AskedMetric, output: str) -> bool:
    return each.output is None or is_skipped(output, [each.output])


def _tally_for(each: AskedMetric, output: str, pair: Pair) -> Tally:
    rows = each.measure.rows
    if each.own and rows:
        return Rows(rows, rising=_is_rising(each, rows, pair))
    if each.name == "rank":
        return Orders()
    if each.name == "boxes" or (each.name == "iou" and agreement.is_of_boxes(output, pair.expected)):
        return Detections(by_overlap=each.name == "iou")
    assert rows
    return Rows(rows, rising=each.measure.rising)


def _is_rising(each: AskedMetric, rows: Callable[[Pair], np.ndarray], pair: Pair) -> bool:
    """Without a bound, the user's function shows its good end by what it gives for two equal outputs."""
    if each.bound is not None:
        return not each.at_most
    try:
        return bool(rows(dataclasses.replace(pair, actual=pair.expected)).any())
    except ArithmeticError:  # a ratio to the error, as decibels are, has no upper end
        return True
