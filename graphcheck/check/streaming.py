"""Takes many samples through the plain model and the deployed graph, and examines the few that tell most."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphcheck import progress
from graphcheck.candidates import Outputs
from graphcheck.candidates.onnx import taps
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import shows_more
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.schedules.screen import Screen
from graphcheck.check.totals.checked import Checked
from graphcheck.check.totals.ledger import Ledger, badness
from graphcheck.check.totals.metrics import Measures
from graphcheck.errors import InputError, ProviderCrash, ProviderError, first_line
from graphcheck.interface.matching import Misfit
from graphcheck.loading.subject import Sample
from graphcheck.options import Options
from graphcheck.reference.model import Case, Reference, label_of
from graphcheck.reference.padding import Inputs
from graphcheck.results import Gap, Output
from graphcheck.tensors.metrics import as_real
from graphcheck.verdict import State

_MOST_FAULTY = 4  # samples whose layers are compared once the verdict is settled; most repeat the first
_WORST = 2  # of the others: a fault too small to fail an output is likeliest where the error is largest
_MOST_DRAWN = 4  # samples on which a random output's distribution is tested; each takes hundreds of runs
_SURELY = 16  # times its floor; a measured limit is seldom more than a few
_COLLECT_EVERY = 32  # tapes are cycles that hold their inputs and outputs, and Python counts only objects

Item = tuple[int, Sample] | Gap


class _Held(NamedTuple):
    """A sample that may be examined at the end."""

    badness: float
    sample: Sample


def released(seen: Examination) -> Examination:
    """Delete an examination's taps, which many samples would fill the disk with."""
    for alignment in filter(None, (seen.written, seen.alignment, seen.faithful)):
        if isinstance(trace := alignment.shadow.catalog.trace, taps.Tapped):
            trace.discard()
    gaps = seen.alignment.gaps if seen.alignment else ()
    return seen.but(written=None, alignment=None, faithful=None).adding(gaps=gaps)


def fitting(reference: Reference, first: Examination, index: int, sample: Sample) -> Case | Gap:
    """Record a sample of a stream. One that the model, or the user's own hook, cannot take is a gap."""
    try:
        case = reference.run(sample, index)
        with contextlib.suppress(Misfit):  # that the graph cannot take it is a finding, which its turn gives
            first.onnx.feeds(case)
    except InputError as error:
        return Gap(label_of(sample, index), error.cause.splitlines()[0])
    return case


class Stream:
    """One pass over the samples that follow the `examined` ones."""

    def __init__(
        self, reference: Reference, examined: list[Examination], options: Options, measures: Measures
    ) -> None:
        self._reference, self._options, self._measures = reference, options, measures
        self._examined, self._first, self._ledger = [*examined], examined[0], Ledger()
        self._screens = [
            Screen(self._first)
        ]  # and then the last taped sample's, which may be more like the next
        self._held: dict[int, _Held] = {}
        self._checked, self._taped, self._undrawn = len(examined), 0, 0
        self._faulty = sum(seen.is_faulty for seen in examined)
        self._differing = sum(bool(seen.failing or seen.refusal) for seen in examined)
        self._layered = len(examined)

    def through(self, items: Iterable[Item]) -> Checked:
        total = self._reference.subject.total or (
            None if self._reference.subject.more else len(self._reference.subject.samples)
        )
        progress.step("running the samples")
        with progress.counting(total, len(self._examined)) as advance:
            for item in items:
                if isinstance(item, Gap):
                    self._ledger.lack(item)
                elif not self._screened(*item):
                    self._recorded(*item)
                advance()
        self._first.candidate.close()
        del self._screens[1:]
        late = [seen for index, held in self._held.items() if (seen := self._again(index, held.sample))]
        if self._undrawn:
            why = f"its distribution was tested on {_MOST_DRAWN} samples, as each takes many runs"
            self._ledger.lack(Gap(f"the random output of {self._undrawn} samples", why))
        differing = f", and {self._differing} of them differ" * bool(self._differing)
        notice = (
            f"{self._checked} samples were checked{differing}; the layers were compared on {self._layered}."
        )
        outputs = self._ledger.outputs([output for seen in late for output in seen.outputs.values()])
        examined = sorted([*self._examined, *late], key=lambda seen: seen.case.index)
        return Checked(examined, self._ledger.evidence, outputs, notices=[notice, *self._ledger.notices])

    def _screened(self, index: int, sample: Sample) -> bool:
        """Settle a sample without a tape, if that can be done."""
        first, reference = self._first, self._reference
        try:
            results = reference.plain(sample)
        except Exception as error:
            self._ledger.lack(Gap(label_of(sample, index), f"the model raised {first_line(error)}"))
            return True
        inputs = reference.inputs(sample)
        try:
            deployed = first.candidate.outputs(
                dataclasses.replace(first.case, index=index, sample=sample, inputs=inputs)
            )
        except ProviderCrash:
            raise
        except (Misfit, ProviderError):  # its examination shows where the graph refuses it
            return False
        except InputError as error:
            self._ledger.lack(Gap(label_of(sample, index), error.cause.splitlines()[0]))
            return True
        try:
            return any(
                self._settled(screen, index, sample, results, deployed, inputs) for screen in self._screens
            )
        finally:
            taps.discard(deployed)

    def _settled(
        self,
        screen: Screen,
        index: int,
        sample: Sample,
        results: list[np.ndarray],
        deployed: Outputs,
        inputs: Inputs,
    ) -> bool:
        like = screen.like
        values, measures = like.case.tape.outputs, self._measures
        aside = [p for p in like.pairs if values[p].random and self._taped + 1 >= _MOST_DRAWN]
        if (found := screen.measure(results, deployed, inputs, index, aside)) is None:
            return False
        if any(_is_spoiled(results[p], deployed[like.pairs[p]].read()) for p in aside):
            return False
        outputs = [measures.excused(output, like.tolerance) for output in found.values()]
        failing = [output for output in outputs if not output.passed]
        budgeted = like.tolerance.budgeted
        if failing and not (
            self._faulty >= _MOST_FAULTY and any(budgeted or badness(o) > _SURELY for o in failing)
        ):
            return False
        named = {value.name: result for value, result in zip(values, results, strict=True)}
        measures.add_like(like, index, sample.name, named, deployed, inputs)
        self._undrawn += bool(aside)
        self._enter(index, sample, outputs, [*map(State.of, outputs)] or [State.IN_DISTRIBUTION])
        return True

    def _recorded(self, index: int, sample: Sample) -> None:
        if isinstance(case := fitting(self._reference, self._first, index, sample), Gap):
            return self._ledger.lack(case)
        self._taped += 1
        if self._taped % _COLLECT_EVERY == 0:
            gc.collect()
        seen = observe(case, self._first.onnx, self._options)
        self._measures.add_examined(seen)
        seen = self._measures.lenient(calibrated(seen))
        if seen.is_suspect and self._faulty < _MOST_FAULTY:
            seen = self._layers(seen)
            self._faulty += seen.is_faulty
            if self._is_news(seen):
                self._checked, self._differing = self._checked + 1, self._differing + seen.is_faulty
                return self._examined.append(seen)
            seen = released(seen)
        if not seen.refusal:
            self._screens[1:] = [Screen(seen)]
        taps.discard(seen.deployed)
        evidence = seen.evidence
        self._ledger.lack(*evidence.gaps)
        self._enter(index, sample, [*seen.reported.values()], evidence.states, seen.notices)

    def _enter(
        self,
        index: int,
        sample: Sample,
        outputs: list[Output],
        states: Iterable[State],
        notices: Iterable[str] = (),
    ) -> None:
        """Count a sample, and hold on to it while it is among the worst."""
        self._checked += 1
        self._differing += not all(output.passed for output in outputs)
        self._ledger.add(
            (dataclasses.replace(o, sample_name=sample.name or None) for o in outputs), states, notices
        )
        held = self._held | {index: _Held(max(map(badness, outputs), default=0.0), sample)}
        worst = [i for i in sorted(held, key=lambda i: -held[i].badness)[:_WORST] if held[i].badness]
        self._held = {i: each for i, each in held.items() if i in (*worst, *self._measures.worst)}

    def _again(self, index: int, sample: Sample) -> Examination | None:
        if isinstance(case := fitting(self._reference, self._first, index, sample), Gap):
            self._ledger.lack(case)
            return None
        seen = self._layers(self._measures.lenient(observe(case, self._first.onnx, self._options)))
        return seen if seen.causes or index in self._measures.worst else released(seen)

    def _layers(self, seen: Examination) -> Examination:
        seen.candidate.close()  # the taps need the memory
        self._layered += 1
        return examine(seen)

    def _is_news(self, seen: Examination) -> bool:
        """Say whether it shows a fault that no kept sample shows, or shows as grave."""
        return shows_more(seen.causes, [cause for other in self._examined for cause in other.causes])


def _is_spoiled(expected: np.ndarray, actual: np.ndarray) -> bool:
    """What one draw of a random output can show."""
    form = (expected.shape, expected.dtype.kind) != (actual.shape, actual.dtype.kind)
    return form or not np.isfinite(as_real(actual)).all()
