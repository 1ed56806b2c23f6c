"""Holds low-precision files to the budget, on the samples of the search and on those held out of it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphcheck.check.totals.metrics import Metrics
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.repair.lowering import calls
from graphcheck.repair.lowering.calls import KeptCall, Play
from graphcheck.repair.lowering.float_session import Arrays
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Files, Workshop
from graphcheck.results import Metric, Output
from graphcheck.runtime import tensor_files

_MOST_SAMPLES = 64  # ranges hardly move after so many; the proof takes all the others too
_MOST_CALLS = 256  # of a model in steps, each of whose samples is several
_HOLD_OUT_EVERY = 4  # one sample in so many is held out, which leaves most of them to set the ranges
_FEW_SAMPLES = 6  # tell two roundings apart, as each output averages over many elements already
# The share of a budget to aim at. The ranges fit the search's samples, and others err up to a third more.
AIM = 0.75
_STANDARD_ERRORS = 2  # by which a gain on a few samples is doubted


class Score(NamedTuple):
    """How some files did on some samples."""

    passed: bool
    outputs: Sequence[Output]
    foreseen_load: float = 0.0  # on other inputs, where that was estimated
    unmet: Sequence[Metric] = ()  # whose bounds the files miss, whatever each output's error is

    @property
    def shortfall(self) -> str:
        """What files that did not pass have missed, to follow "it is"."""
        if not self.unmet:
            return "over the budget"
        metric = self.unmet[0]
        side = "over" if metric.at_most else "under"
        return f"{side} the bound of {metric.bound:g} on {metric.name}, with {metric.value:.6g}"

    @property
    def _errors(self) -> np.ndarray:
        return np.array([output.error for output in self.outputs if output.kind != "distribution"] or [0.0])

    @property
    def worst(self) -> float:
        """The largest of the outputs' errors."""
        return float(self._errors.max())

    @property
    def typical(self) -> float:
        """Their root mean square, which tells two files apart more surely."""
        return math.sqrt(np.square(self._errors).mean())

    @property
    def measured_load(self) -> float:
        """The largest share of its budget that an output takes."""
        return max(map(_load_of, self.outputs), default=0.0)

    @property
    def load(self) -> float:
        """That, or the share which is foreseen on other inputs."""
        return max(self.measured_load, self.foreseen_load)

    @property
    def has_room(self) -> bool:
        """Whether it would pass a tighter budget too."""
        return self.passed and self.load <= AIM

    @property
    def tight_outputs(self) -> set[str]:
        """The model's outputs that have no such room."""
        return {output.name for output in self.outputs if _load_of(output) > AIM}


def _load_of(output: Output) -> float:
    """Return the share of its budget that an output takes; zero if it has none to keep."""
    if not output.limit or output.excuse:
        return 0.0 if output.passed else math.inf
    return output.error / output.limit


class SplitScore(NamedTuple):
    """How some files did on the samples of the search, and on those held out of it."""

    searched: Score
    held_out: Score

    @property
    def overall(self) -> Score:
        passed = self.searched.passed and self.held_out.passed
        unmet = self.held_out.unmet or self.searched.unmet  # the former are measured on all samples
        return Score(passed, [*self.searched.outputs, *self.held_out.outputs], unmet=unmet)

    def foreseen_from(self, given: SplitScore) -> Score:
        """Return the `overall` score, with the load to expect on other inputs, by that of the given files.

        An error's worst case is a rare one, which any new rounding moves to other inputs. So the given files'
        worst is taken to shrink only as much as their errors surely did, on the samples that were held out.
        """
        logarithms: dict[str, dict[int, list[float]]] = collections.defaultdict(dict)  # by output and sample
        for before, after in zip(given.held_out.outputs, self.held_out.outputs, strict=False):
            if before.name == after.name and 0 < before.error < math.inf and 0 < after.error < math.inf:
                logarithms[before.name].setdefault(before.sample, []).append(
                    math.log(after.error / before.error)
                )

        loads = [0.0]
        for name, by_sample in logarithms.items():
            worst = max(_load_of(output) for output in given.overall.outputs if output.name == name)
            means = [statistics.fmean(steps) for steps in by_sample.values()]  # one text's steps err alike
            if math.isfinite(worst) and len(means) > 1:
                doubt = _STANDARD_ERRORS * statistics.stdev(means) / math.sqrt(len(means))
                loads.append(worst * math.exp(statistics.fmean(means) + doubt))
        return self.overall._replace(foreseen_load=max(loads))


class Scorer:
    """Judges as `compare` does, but by the outputs alone. Each method closes the files' sessions."""

    def __init__(self, shop: Workshop) -> None:
        self._metric_options = shop.job.options.metric
        self._last_loads: dict[Play, float] = {}
        samples = list(_first_plays(shop))
        if not samples:
            raise Unfit("the file takes none of the samples")

        self.searched: list[Play] = []
        self.held_out: list[Play] = []
        period = min(_HOLD_OUT_EVERY, len(samples))  # so the last of two or three is held out
        for number, sample in enumerate(samples, start=1):
            if len(samples) > 1 and number % period == 0:
                self.held_out.append(sample)
            else:
                self.searched.append(sample)

    def on_a_few(self, files: Files) -> Score:
        """Return the score on some samples of the search, which are the same each time."""
        stride = math.ceil(len(self.searched) / _FEW_SAMPLES)
        with _closing(files):
            return self._score(files, self.searched[::stride], Metrics(self._metric_options), hasty=False)

    def on_all(self, files: Files, *, hasty: bool = False) -> SplitScore:
        """Return the scores on both groups of samples. A `hasty` one ends with the first sample that fails.

        A metric's bound is for all samples, so those held out are measured together with the others.
        """
        metrics = Metrics(self._metric_options)
        hasty = hasty and not metrics
        with _closing(files):
            searched = self._score(files, self.searched, metrics, hasty=hasty)
            if hasty and not searched.passed:
                return SplitScore(searched, Score(False, []))
            return SplitScore(searched, self._score(files, self.held_out, metrics, hasty=False))

    def _score(self, files: Files, samples: Sequence[Play], metrics: Metrics, *, hasty: bool) -> Score:
        if hasty:  # the sample that did worst with the last files is the likeliest to end it
            samples = sorted(samples, key=lambda sample: -self._last_loads.get(sample, math.inf))
        measured: list[tuple[KeptCall, Output]] = []
        for sample in samples:
            of_sample = list(_measurements(files, sample, metrics))
            self._last_loads[sample] = max((_load_of(output) for _, output in of_sample), default=0.0)
            measured += of_sample
            if hasty and not all(output.passed for _, output in of_sample):
                break
        # A metric's bound may take the place of an output's default budget.
        outputs = [metrics.excused(output, call.screen.like.tolerance) for call, output in measured]
        unmet = metrics.unmet
        return Score(all(output.passed for output in outputs) and not unmet, outputs, unmet=unmet)


def _first_plays(shop: Workshop) -> Iterator[Play]:
    call_count = 0
    for play in itertools.islice(calls.plays(shop), _MOST_SAMPLES):
        yield play
        call_count += len(play.calls)
        if call_count >= _MOST_CALLS:
            return


def _measurements(files: Files, sample: Play, metrics: Metrics) -> Iterator[tuple[KeptCall, Output]]:
    """Run some files on a sample, add that to the metrics, and yield the measurement of each output."""

    def run(call: KeptCall, feeds: Arrays) -> Arrays:
        return run_deployed(files, call, feeds)

    try:
        for call, outputs in sample.on(run):
            for output in call.measure(outputs, metrics):
                yield call, output
    except ProviderCrash:
        raise
    except ProviderError as error:  # as a file raises whose export froze a size
        first = sample.calls[0]
        yield first, Output("", first.index, math.inf, 0.0, passed=False, kind="shape", detail=error.cause)


def run_deployed(files: Files, call: KeptCall, feeds: Arrays) -> Arrays:
    """Return the outputs of a call's file, on its provider."""
    tensors = files.parts[call.part].loaded.run(feeds)
    try:
        return {name: tensor.read() for name, tensor in tensors.items()}
    finally:
        tensor_files.discard(tensors)


@contextlib.contextmanager
def _closing(files: Files) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for file in files.parts:
            stack.callback(file.close)
        yield
