"""Takes every sample, and the probes, through a candidate."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.candidates import Candidate
from graphcheck.candidates.dump import examining
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call import tap_shift
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes import probing
from graphcheck.check.schedules import frozen_inputs
from graphcheck.check.streaming import Item, Stream, fitting, released
from graphcheck.check.totals.checked import Checked
from graphcheck.check.totals.metrics import Measures
from graphcheck.errors import InputError
from graphcheck.interface import hidden_state, settling
from graphcheck.options import Options
from graphcheck.reference.model import SHORT_LIST, Case, Reference
from graphcheck.results import Gap


def examine_all(
    reference: Reference,
    candidate: Candidate,
    options: Options,
    *,
    shallow: bool = False,
    beside: Examination | None = None,
) -> Checked:
    """Check each sample and probe. A `shallow` check looks at the outputs alone.

    `beside` is the first sample in another run of the same graph, whose layers need not be compared again
    unless this one does worse.
    """
    progress.step(f"running on {candidate.provider}" if candidate.runs else f"reading {candidate.label}")
    measures = Measures(options)
    with contextlib.closing(candidate):
        if isinstance(candidate, DumpCandidate):
            observed = examining.observe_all(reference, candidate, options)
            for seen in observed:
                measures.add_examined(seen)
            checked = Checked([examine(measures.lenient(seen)) for seen in observed])
        else:
            assert isinstance(candidate, OnnxCandidate)
            run = _Run(reference, options, measures, beside)
            checked = run.outputs_only(candidate) if shallow else run.through(candidate)
    checked = dataclasses.replace(checked, examined=[*map(named, checked.examined)])
    return measures.concluded(checked)


class _Run:
    """One pass of the samples through a graph."""

    def __init__(
        self, reference: Reference, options: Options, measures: Measures, beside: Examination | None
    ) -> None:
        self._reference = reference
        self._options = options
        self._measures = measures
        self._beside = beside
        self._gaps = list(reference.subject.gaps)

    def outputs_only(self, candidate: OnnxCandidate) -> Checked:
        ahead = list(self._reference.others())
        candidate = self._fed(candidate, ahead).candidate
        first = observe(self._reference.cases[0], candidate, self._options, shallow=True)
        rest = self._observed_after(first, ahead, shallow=True)
        return Checked([first.adding(gaps=self._gaps), *rest])

    def through(self, candidate: OnnxCandidate) -> Checked:
        reference, others = self._reference, self._reference.others()
        ahead = list(itertools.islice(others, SHORT_LIST))
        is_short = len(reference.cases) + len(ahead) <= SHORT_LIST

        fed = self._fed(candidate, ahead)
        first = observe(reference.cases[0], fed.candidate, self._options)
        lacking = frozen_inputs.inputs_of(reference, first)
        first = first.but(candidate=dataclasses.replace(fed.candidate, frozen=lacking.numbers))
        checked = self._with_layers([first, *self._observed_after(first, ahead if is_short else [])])
        if not is_short:
            stream = Stream(reference, checked.examined, self._options, self._measures)
            checked = stream.through(_drained(ahead, others))

        causes, gaps = [*fed.causes, *lacking.causes], [*self._gaps, *fed.gaps, *lacking.gaps]
        carried = hidden_state.carried(reference, first.case) if reference.graph is None else None
        if isinstance(carried, Cause):
            causes.append(carried)
        elif carried is not None:
            gaps.append(carried)
        first, *rest = checked.examined
        first = first.adding(causes=[cause.but(provider=candidate.provider) for cause in causes], gaps=gaps)

        fails = any(seen.is_faulty for seen in (first, *rest))
        probed = probing.probed(reference, first, self._options, fails=fails)
        examined, notices = (
            [first.adding(gaps=probed.gaps), *rest, *probed.examined],
            [*checked.notices, *probed.notices],
        )
        return dataclasses.replace(checked, examined=examined, notices=notices, sizes=probed.sizes)

    def _fed(self, candidate: OnnxCandidate, ahead: list[Item]) -> settling.Fed:
        """Settle the way to feed the graph, on the sample that shows best which input is which."""
        subject, first = self._reference.subject, self._reference.cases[0]
        telling = _telling(self._reference, ahead)
        if telling is not first:
            with contextlib.suppress(InputError):  # if the graph refuses that sample, its own turn says so
                return settling.settle(
                    candidate, telling, candidate.tolerance(self._options, telling), subject
                )
        return settling.settle(candidate, first, candidate.tolerance(self._options, first), subject)

    def _observed_after(
        self, first: Examination, items: list[Item], *, shallow: bool = False
    ) -> list[Examination]:
        """Observe the other samples of a short list."""
        cases = list(self._reference.cases[1:])
        for item in items:
            found = item if isinstance(item, Gap) else fitting(self._reference, first, *item)
            if isinstance(found, Gap):
                self._gaps.append(found)
            else:
                cases.append(found)
        return [observe(case, first.onnx, self._options, shallow=shallow) for case in cases]

    def _with_layers(self, observed: list[Examination]) -> Checked:
        for seen in observed:
            self._measures.add_examined(seen)
        self._measures.require_fit()
        if self._beside is None:
            observed[0].candidate.close()  # the taps need the memory

        examined, kept = [], {0, *self._measures.worst}
        for seen in map(self._measures.lenient, observed):
            if (
                self._beside is None
                or calibrated(seen).is_suspect
                or tap_shift.loses_much_more(seen, self._beside)
            ):
                seen = examine(seen)
            else:
                seen = calibrated(seen)
            # The taps of a clean run are not looked at again, and many samples would fill the disk.
            examined.append(seen if seen.causes or seen.case.index in kept else released(seen))
        return Checked(examined)


def _drained(ahead: list[Item], others: Iterator[Item]) -> Iterator[Item]:
    while ahead:
        yield ahead.pop(0)
    yield from others


def _telling(reference: Reference, ahead: list[Item]) -> Case:
    """Two inputs that are equal, as empty states are, cannot show which is which."""
    best = max(reference.cases, key=settling.distinct_inputs)
    for index, sample in (item for item in ahead if not isinstance(item, Gap)):
        if settling.distinct_inputs(best) >= len(best.inputs):
            break
        other = dataclasses.replace(best, inputs=reference.inputs(sample))
        alike = [array.shape for array in other.inputs.values()] == [a.shape for a in best.inputs.values()]
        if alike and settling.distinct_inputs(other) > settling.distinct_inputs(best):
            with contextlib.suppress(InputError):  # it is named as a gap when its turn comes
                best = reference.run(sample, index)
    return best


def named(seen: Examination) -> Examination:
    """Reports call a sample by its file's name."""
    if not (name := seen.case.sample.name) or seen.case.probe:
        return seen
    causes = (c.but(sample_name=name) if c.finding.sample == seen.case.index else c for c in seen.causes)
    outputs = {p: dataclasses.replace(output, sample_name=name) for p, output in seen.outputs.items()}
    return seen.but(causes=tuple(causes), outputs=outputs)
