"""Holds a low-precision file to the budget, on the samples of the search and on those held out of it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.observing import observe
from graphcheck.check.schedules.screen import Screen
from graphcheck.check.totals.metrics import Metrics
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.outputs.gauge import Gauge
from graphcheck.reference.model import Case
from graphcheck.repair.workshop import Workshop
from graphcheck.results import Gap, Output
from graphcheck.runtime import tensor_files
from graphcheck.tensors.lazy import Outputs

_MOST_SAMPLES = 64  # ranges hardly move after so many; the proof takes all the others too
_HOLD_OUT_EVERY = 4  # one sample in so many is held out, which leaves most of them to set the ranges
# The share of a budget to aim at. The ranges fit the search's samples, and others err up to a third more.
_AIM = 0.75


class ScoredSample(NamedTuple):
    """A sample with the reference's outputs for it. Its case may have the first sample's tape."""

    case: Case
    results: list[np.ndarray]


class Score(NamedTuple):
    """How a file did on some samples."""

    passed: bool
    has_room: bool  # it would pass a tighter budget too
    worst: float  # of the outputs' errors
    typical: float  # their root mean square, which tells two files apart more surely


class SplitScore(NamedTuple):
    """How a file did on the samples of the search, and on those held out of it."""

    searched: Score
    held_out: Score

    @property
    def passed(self) -> bool:
        return self.searched.passed and self.held_out.passed

    @property
    def worst(self) -> float:
        return max(self.searched.worst, self.held_out.worst)


class Scorer:
    """Judges as `compare` does, but by the outputs alone."""

    def __init__(self, shop: Workshop) -> None:
        self._metric_options = shop.job.options.metric
        # The first file on the first sample. All other runs are paired and measured like it.
        self._first = observe(shop.first_sample.case, shop.first_sample.candidate, shop.job.options)
        self._screen = Screen(self._first)
        self._recorded = functools.cache(lambda case: shop.job.reference.run(case.sample, case.index))

        samples = list(itertools.islice(_usable_samples(shop), _MOST_SAMPLES))
        self.searched: list[ScoredSample] = []
        self.held_out: list[ScoredSample] = []
        period = min(_HOLD_OUT_EVERY, len(samples))  # so the last of two or three is held out
        for number, sample in enumerate(samples, start=1):
            if len(samples) > 1 and number % period == 0:
                self.held_out.append(sample)
            else:
                self.searched.append(sample)

    def score_searched(self, candidate: OnnxCandidate) -> Score:
        """Return a file's score on the samples of the search, and close its session."""
        score = self._score(candidate, self.searched, Metrics(self._metric_options))
        candidate.close()
        return score

    def score_all(self, candidate: OnnxCandidate) -> SplitScore:
        """Return a file's scores on both groups of samples, and close its session.

        A metric's bound is for all samples, so those held out are measured together with the others.
        """
        metrics = Metrics(self._metric_options)
        searched = self._score(candidate, self.searched, metrics)
        held_out = self._score(candidate, self.held_out, metrics)
        candidate.close()
        return SplitScore(searched, held_out)

    def _score(self, candidate: OnnxCandidate, samples: Sequence[ScoredSample], metrics: Metrics) -> Score:
        outputs: list[Output] = []
        for sample in samples:
            outputs += self._run(candidate, sample, metrics)
        # A metric's bound may take the place of an output's default budget.
        outputs = [metrics.excused(output, self._first.tolerance) for output in outputs]

        passed = all(output.passed for output in outputs) and metrics.are_met
        has_room = passed and all(_has_room(output) for output in outputs)
        errors = np.array([output.error for output in outputs if output.kind != "distribution"] or [0.0])
        return Score(passed, has_room, worst=float(errors.max()), typical=math.sqrt(np.square(errors).mean()))

    def _run(self, candidate: OnnxCandidate, sample: ScoredSample, metrics: Metrics) -> list[Output]:
        """Run a file on a sample, add that to the metrics, and return the measurements of its outputs."""
        case = sample.case
        try:
            deployed = candidate.observe(case).required()
        except ProviderCrash:
            raise
        except ProviderError as error:  # as a file raises whose export froze a size
            return [Output("", case.index, math.inf, 0.0, passed=False, kind="shape", detail=error.cause)]

        try:
            measurements = self._measure(sample, deployed)
            names = [value.name for value in self._first.case.tape.outputs]
            results = dict(zip(names, sample.results, strict=False))
            metrics.add_like(self._first, case.index, case.sample.name, results, deployed, case.inputs)
        finally:
            tensor_files.discard(deployed)
        return list(measurements.values())

    def _measure(self, sample: ScoredSample, deployed: Outputs) -> dict[int, Output]:
        """Return the measurements of some outputs. A sample gets its own tape only if they need one."""
        measurements = self._screen.measure(sample.results, deployed, sample.case.inputs, sample.case.index)
        if measurements is not None:
            return measurements
        case = self._recorded(sample.case)
        return self._first.but(case=case, gauge=Gauge.of(case, self._first.tolerance)).measured(deployed)


def _has_room(output: Output) -> bool:
    """Say whether an output is well within its budget, or has none to keep."""
    if not output.limit or output.excuse:
        return True
    return output.error <= _AIM * output.limit


def _usable_samples(shop: Workshop) -> Iterator[ScoredSample]:
    """Yield the user's samples that both the model and the file take."""
    reference = shop.job.reference
    for case in reference.cases:
        yield ScoredSample(case, case.tape.results)

    for item in reference.others():
        if isinstance(item, Gap):
            continue
        index, sample = item
        inputs = reference.inputs(sample)
        case = dataclasses.replace(shop.first_sample.case, index=index, sample=sample, inputs=inputs)
        try:
            shop.first_sample.candidate.feeds(case)
            results = reference.plain(sample)
        except Exception:  # the proof goes through the same samples, and names this one as a gap
            continue
        yield ScoredSample(case, results)
