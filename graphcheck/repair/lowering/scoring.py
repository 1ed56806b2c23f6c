"""Holds a low-precision file to the budget, on the samples of the search and on those held out of it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import time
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

_MOST_SAMPLES = 64  # ranges hardly move after so many; the proof takes all the others too
_HELD_OUT = 4  # every so manieth sample
_ROOM = 0.75  # of a budget: the ranges fit the samples of the search, and others err by up to a third more
_TIMED_RUNS = 9


class ScoredSample(NamedTuple):
    """One without a tape, with the reference's outputs."""

    case: Case
    results: list[np.ndarray]


class Score(NamedTuple):
    """How a file did on some samples."""

    passed: bool
    has_room: bool  # it would pass a tighter budget too
    worst: float  # of the outputs' errors
    typical: float  # their root mean square, which tells two files apart more surely


class Scorer:
    """Judges as `compare` does, by the outputs alone."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        start = shop.start
        self._like = observe(start.case, start.candidate, shop.job.options)
        self._screen = Screen(self._like)
        samples = [*itertools.islice(self._read(), _MOST_SAMPLES)]
        every = min(_HELD_OUT, len(samples))
        held = range(every - 1, len(samples), every) if len(samples) > 1 else range(0)
        self.searched = [sample for position, sample in enumerate(samples) if position not in held]
        self.held_out = [samples[position] for position in held]
        self._taped = functools.cache(lambda case: shop.job.reference.run(case.sample, case.index))

    def _read(self) -> Iterator[ScoredSample]:
        reference, start = self._shop.job.reference, self._shop.start
        yield from (ScoredSample(case, case.tape.results) for case in reference.cases)
        for index, sample in (item for item in reference.others() if not isinstance(item, Gap)):
            case = dataclasses.replace(
                start.case, index=index, sample=sample, inputs=reference.inputs(sample)
            )
            try:
                start.candidate.feeds(case)
                results = reference.plain(sample)
            except Exception:  # the proof goes through the same samples, and names this one as a gap
                continue
            yield ScoredSample(case, results)

    def scores(self, candidate: OnnxCandidate, *groups: Sequence[ScoredSample]) -> list[Score]:
        """Score each group. A metric's bound is for all samples, so each is measured with those before it."""
        measures, scores = Metrics(self._shop.job.options.metric), []
        for group in groups:
            outputs = [output for sample in group for output in self._outputs(candidate, sample, measures)]
            passed = all(measures.excused(output, self._like.tolerance).passed for output in outputs)
            errors = np.array([output.error for output in outputs if output.kind != "distribution"] or [0.0])
            passed = passed and measures.are_met
            budgeted = (
                o for o in outputs if o.limit and not measures.excused(o, self._like.tolerance).excuse
            )
            room = passed and all(output.error <= _ROOM * (output.limit or 0) for output in budgeted)
            scores.append(Score(passed, room, float(errors.max()), math.sqrt(np.square(errors).mean())))
        candidate.close()
        return scores

    def _outputs(self, candidate: OnnxCandidate, sample: ScoredSample, measures: Metrics) -> list[Output]:
        like, (case, results) = self._like, sample
        try:
            deployed = candidate.observe(case).required()
        except ProviderCrash:
            raise
        except ProviderError as error:  # as a file does whose export froze a size
            return [Output("", case.index, math.inf, 0.0, False, "shape", error.cause)]
        try:
            if (found := self._screen.measure(results, deployed, case.inputs, case.index)) is None:
                seen = like.but(case=(taped := self._taped(case)), gauge=Gauge.of(taped, like.tolerance))
                found = seen.measured(deployed)
            named = {
                value.name: result for value, result in zip(like.case.tape.outputs, results, strict=False)
            }
            measures.add_like(like, case.index, case.sample.name, named, deployed, case.inputs)
        finally:
            tensor_files.discard(deployed)
        return list(found.values())

    def seconds(self, candidate: OnnxCandidate) -> float:
        """Time the first sample. The least of several runs is the one that other programs disturbed least."""
        feeds, times, job = candidate.feeds(self._like.case).arrays, [], self._shop.job
        as_deployed = dataclasses.replace(job.options, opt_level=candidate.loaded.opt_level, round_fp16=False)
        candidate = candidate.source.on(candidate.loaded.worker, as_deployed, job.scratch)
        for _ in range(_TIMED_RUNS):
            started = time.perf_counter()
            outputs = candidate.loaded.run(feeds)
            times.append(time.perf_counter() - started)
            tensor_files.discard(outputs)
        candidate.close()
        return min(times)
