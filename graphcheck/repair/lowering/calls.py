"""Records once what the files are fed for each sample, and what the reference makes of it.

A search runs many files on the same samples. So a sample is kept as its calls: one for most models, and for a
model in steps those of its encoder, its prompt and each later token. To *play* them is to run any files on
them, with no run of the reference.

The invariant: the files of a play hand on their own cache, as they do in `compare`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphcheck.check.call.examination import Examination
from graphcheck.check.call.observing import observe
from graphcheck.check.schedules.screen import Screen
from graphcheck.check.schedules.step_call import Chunk, Script, StepCall, SteppedPart
from graphcheck.check.totals.metrics import Metrics
from graphcheck.errors import InputError
from graphcheck.loading.subject import Sample
from graphcheck.outputs.budgeted import Budgeted
from graphcheck.outputs.gauge import Gauge
from graphcheck.reference.model import Case
from graphcheck.repair.lowering.float_session import Arrays
from graphcheck.repair.workshop import Workshop
from graphcheck.results import Gap, Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import centred, difference

_RANK_OF_A_CACHE = 4  # batch, head, position and channel; no measure reads an input of that rank in a step


class _InMemory(NamedTuple):
    """An array, as the lazy tensor that measures take."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def read(self) -> np.ndarray:
        return self.array


class JudgedOutput(NamedTuple):
    """An output of a file that is held to a budget."""

    name: str  # the model's for it
    is_centred: bool  # its mean does not count


@dataclass(frozen=True, eq=False)
class KeptCall:
    """One run of one file."""

    part: int
    step: int
    feeds: Arrays  # all but the state that earlier calls hand on
    index: int
    sample: Sample  # of a step, without its tensors
    inputs: Arrays  # the model's
    results: list[np.ndarray]  # the reference's
    screen: Screen  # of the first call of this kind
    recorded: Callable[[], Case] | None = None  # gives it a tape of its own, unless it is a step
    takes: Mapping[str, tuple[str, np.dtype]] = field(default_factory=dict)  # each port's slot and type
    gives: Mapping[str, str] = field(default_factory=dict)  # each output's slot

    @property
    def judged(self) -> dict[str, JudgedOutput]:
        """The outputs that are no cache, by the file's names."""
        like = self.screen.like
        judged = {}
        for position in like.pairs.keys() - like.cached:
            is_centred = Budgeted(like.tolerance).centres(like.gauge.expectation, position)
            judged[like.pairs[position]] = JudgedOutput(like.case.tape.outputs[position].name, is_centred)
        return judged

    def measure(self, arrays: Arrays, metrics: Metrics) -> list[Output]:
        """Return the measurements of a file's outputs, and add them to the metrics."""
        like = self.screen.like
        deployed = {name: _InMemory(array) for name, array in arrays.items()}
        names = [value.name for value in like.case.tape.outputs]
        results = dict(zip(names, self.results, strict=False))
        metrics.add_like(
            like, self.index, self.sample.name, results, deployed, self.inputs, self.sample.query
        )

        measurements = self.screen.measure(self.results, deployed, self.inputs, self.index, like.cached)
        if measurements is None:
            measurements = self._measure_unscreened(deployed)
        return list(measurements.values())

    def _measure_unscreened(self, deployed: Outputs) -> dict[int, Output]:
        """Measure by the call's own tape. To keep one for each step would fill the memory, so a step's
        outputs are measured as wholes. The proof is exact in any case."""
        like = self.screen.like
        if self.recorded:
            case = self.recorded()
            return like.but(case=case, gauge=Gauge.of(case, like.tolerance)).measured(deployed)

        measurements = {}
        judged = self.judged
        for position, name in like.pairs.items():
            if name in judged:
                error = relative_error(self.results[position], deployed[name].read(), judged[name])
                limit = like.gauge.budget(position) or math.inf
                measurements[position] = Output(judged[name].name, self.index, error, limit, error <= limit)
        return measurements


def relative_error(expected: np.ndarray, actual: np.ndarray, output: JudgedOutput) -> float:
    """Return the error of a whole output; infinity if it has another shape, or is not finite."""
    if expected.shape != actual.shape:
        return math.inf
    if output.is_centred:
        expected = centred(expected)
        actual = centred(actual)
    measured = difference(expected, actual, masks=True)
    return math.inf if measured.nonfinite else measured.l2


@dataclass(frozen=True, eq=False)
class Play:
    """The calls of one sample."""

    calls: Sequence[KeptCall]
    case: Case | None = None  # of a sample that is one call; it may have the first sample's tape

    def on(self, run: Callable[[KeptCall, Arrays], Arrays]) -> Iterator[tuple[KeptCall, Arrays]]:
        """Yield each call with its outputs, which `run` makes of its feeds."""
        state: dict[str, np.ndarray] = {}
        for call in self.calls:
            feeds = dict(call.feeds)
            for port, (slot, dtype) in call.takes.items():
                feeds[port] = state[slot].astype(dtype, copy=False)
            outputs = run(call, feeds)
            yield call, outputs
            for name, slot in call.gives.items():
                # A merged decoder leaves empty what has not changed.
                if name in outputs and (outputs[name].size or slot not in state):
                    state[slot] = outputs[name]

    def up_to(self, step: int) -> Play:
        """Return it without the calls after a step."""
        return Play([call for call in self.calls if call.step <= step], self.case)


def plays(shop: Workshop) -> Iterator[Play]:
    """Yield the user's samples that both the model and the first files take."""
    if shop.script:
        return _plays_in_steps(shop, shop.script)
    return _plays_of_one_call(shop)


def _plays_of_one_call(shop: Workshop) -> Iterator[Play]:
    reference = shop.job.reference
    candidate = shop.first_sample.candidate
    screen = Screen(observe(shop.first_sample.case, candidate, shop.job.options))

    def play_of(case: Case, results: list[np.ndarray], recorded: Callable[[], Case]) -> Play:
        feeds = candidate.feeds(case).arrays
        call = KeptCall(
            0, 0, feeds, case.index, case.sample, case.inputs, results, screen, functools.cache(recorded)
        )
        return Play([call], case)

    for case in reference.cases:
        try:
            play = play_of(case, case.tape.results, functools.partial(reference.run, case.sample, case.index))
        except InputError:  # the file declares other sizes, which the proof will hold against it
            continue
        yield play

    for item in reference.others():
        if isinstance(item, Gap):
            continue
        index, sample = item
        inputs = reference.inputs(sample)
        case = dataclasses.replace(shop.first_sample.case, index=index, sample=sample, inputs=inputs)
        try:
            play = play_of(case, reference.plain(sample), functools.partial(reference.run, sample, index))
        except Exception:  # the proof goes through the same samples, and names this one as a gap
            continue
        yield play


def _plays_in_steps(shop: Workshop, script: Script) -> Iterator[Play]:
    screens: dict[tuple[SteppedPart, bool], Screen] = {}  # for each part, without a state and with one
    for run in script.runs(_chunks(shop)):
        calls = []
        try:
            for call in script.calls(run):
                if not call.deployed:
                    break
                kind = call.part, call.step > 0
                if kind not in screens:
                    screens[kind] = Screen(_observed(call, shop))
                calls.append(_kept(call, screens[kind], shop))
        except InputError:  # as at the end of the model's context; the proof names the other steps as a gap
            pass
        if calls:
            yield Play(calls)


def _chunks(shop: Workshop) -> Iterator[Chunk]:
    subject = shop.job.reference.subject
    items = itertools.chain(subject.samples, subject.more() if subject.more else ())
    return enumerate(item for item in items if not isinstance(item, Gap))


def _observed(call: StepCall, shop: Workshop) -> Examination:
    options = shop.job.options
    options = dataclasses.replace(options, skip_output=(*options.skip_output, *call.part.optional_outputs))
    return observe(call.case(adopting=False), call.candidate, options)


def _kept(call: StepCall, screen: Screen, shop: Workshop) -> KeptCall:
    """Return a step without either side's cache, which may be many times larger than all the rest."""
    feeds = dict(call.candidate.feeds(call).arrays)
    takes = {}
    for port, slot in call.part.links.takes.items():
        if slot in call.state:
            takes[port] = slot, feeds.pop(port).dtype

    inputs = {}
    for path, array in call.inputs.items():
        is_cache = path in call.part.paths.values() and array.ndim >= _RANK_OF_A_CACHE
        inputs[path] = _form_of(array) if is_cache else array
    judged = screen.like.pairs.keys() - screen.like.cached
    results = [
        array if position in judged else _form_of(array) for position, array in enumerate(call.results)
    ]

    sample = dataclasses.replace(call.sample, args=(), kwargs={})
    part = shop.part_of(call.candidate)
    gives = call.part.links.gives
    return KeptCall(part, call.step, feeds, call.index, sample, inputs, results, screen, None, takes, gives)


def _form_of(array: np.ndarray) -> np.ndarray:
    """Return zeros of an array's shape and type, which take no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
