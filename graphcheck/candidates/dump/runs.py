"""Finds the inputs on which the model repeats the run that a dump holds.

The idea: few dumps say what the device was fed. So the model runs on each likely input, first on the dump's
own tensors and then on its samples, and a quick sweep counts the results that agree with the dump.

The invariant: the run with which most results agree is chosen, and among equals the likeliest. Its notice
tells the user what the model ran on.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from graphcheck.align.alignment import align
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.dump import inputs, share, templates
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.dumps.qnn import arranging, graph
from graphcheck.errors import InputError
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference.model import Case, Reference
from graphcheck.results import Gap

_GIVE_UP = 64  # results in a row without a partner: more than any block of a network holds
_NEARLY_ALL = 0.9  # of a dump's results; no other input will do better


class Repetition(NamedTuple):
    """A run of the model, and the dump as it reads beside that run."""

    case: Case
    candidate: DumpCandidate
    on_dumped_inputs: bool  # every tensor that the model took came from the dump
    notice: str  # tells the user what the model ran on


class _Agreement(NamedTuple):
    """How well a dump fits a run. The greater is the better."""

    agreeing: int  # results
    readable: int  # results; a bare file is one only if it fits a tensor of the run


def best_repetition(reference: Reference, candidate: DumpCandidate) -> Repetition:
    """Return the run of the model that the dump agrees with best."""
    candidate = _made_comparable(reference, candidate)
    if reference.subject.made_up:  # the dump's inputs are told by the sample's shapes
        reference.fit_made_up_sample()
    by_agreement: dict[_Agreement, list[Repetition]] = {}
    for run in _distinct(_possible_runs(reference, candidate)):
        run = _with_bare_files_arranged(run)
        dump = run.candidate.dump
        agreement = _Agreement(_count_agreeing_in_a_sweep(run), len(dump.results))
        by_agreement.setdefault(agreement, []).append(run)
        if dump.results and agreement.agreeing >= _NEARLY_ALL * len(share.counted_results(dump)):
            break
    if not by_agreement:
        raise InputError(f"The model has no sample {candidate.dump.sample}, and the dump holds no inputs.")

    tied = by_agreement[max(by_agreement)]
    best = max(tied, key=_merit_past_faults) if len(tied) > 1 else tied[0]
    best.candidate.dump.comparable()  # which raises if no file has fitted the model
    return best


def _made_comparable(reference: Reference, candidate: DumpCandidate) -> DumpCandidate:
    """Return the dump without what cannot be read, and with what its ONNX file tells of its bare files."""
    dump = candidate.dump.comparable()
    onnx_file = candidate.options.onnx or reference.subject.onnx
    if onnx_file and not dump.arranged:
        dump = graph.described(dump, onnx_file).comparable()
    return dataclasses.replace(candidate, dump=dump)


def _possible_runs(reference: Reference, candidate: DumpCandidate) -> Iterator[Repetition]:
    """Yield each run that the dump may be of, the likeliest first."""
    number = candidate.dump.sample
    for variant in inputs.variants(reference.subject, candidate.dump):
        try:
            case = reference.run(variant.sample, number)
        except InputError:  # that tensor was no input; the run that is chosen says what it ran on
            continue
        ran_on = "the dump's own inputs"
        if variant.not_dumped:
            ran_on += f", and on the sample's {', '.join(variant.not_dumped)}, which the dump lacks"
        notice = f"The model ran on {ran_on}."
        yield Repetition(case, candidate, on_dumped_inputs=not variant.not_dumped, notice=notice)

    for index, sample in _samples_to_try(reference.subject, number, in_series=candidate.in_series).items():
        ran_on = "its own samples, in their order" if candidate.in_series else f"sample {index}"
        notice = f"No input was found in the dump, so the model ran on {ran_on}."
        yield Repetition(reference.run(sample, index), candidate, on_dumped_inputs=False, notice=notice)


def _samples_to_try(subject: Subject, number: int, *, in_series: bool) -> dict[int, Sample]:
    """Return by number the sample that has the dump's and then, unless in a series, the other listed ones."""
    streamed = subject.more() if subject.more else ()
    readable = (item for item in itertools.chain(subject.samples, streamed) if not isinstance(item, Gap))
    samples = {}
    for sample in itertools.islice(readable, number, number + 1):
        samples[number] = sample
    if not in_series:
        for index, sample in enumerate(subject.samples):
            samples.setdefault(index, sample)
    return samples


def _distinct(runs: Iterator[Repetition]) -> Iterator[Repetition]:
    """Yield the runs whose inputs are not those of an earlier one."""
    digests = set()
    for run in runs:
        digest = tuple((array.shape, hash(array.tobytes())) for array in run.case.inputs.values())
        if digest not in digests:
            digests.add(digest)
            yield run


def _with_bare_files_arranged(run: Repetition) -> Repetition:
    """Return a run whose dump has the shapes and axis orders that fit the model's tensors in it."""
    dump = run.candidate.dump
    if dump.arranged:
        return run
    dump = arranging.arranged(dump, templates.of(run.case.tape), "the model")
    return run._replace(candidate=dataclasses.replace(run.candidate, dump=dump))


def _count_agreeing_in_a_sweep(run: Repetition) -> int:
    """Count the results that agree, without any search for faults."""
    shadow = Shadow(run.case.tape, run.candidate.trace(run.case), run.candidate.tolerance, {})
    for progress in shadow.sweep(0):
        if progress.missed > _GIVE_UP:
            break
    return share.count_agreeing(shadow)


def _merit_past_faults(run: Repetition) -> int:
    """Count the results that agree in a whole alignment, less its faults.

    A sweep stops at the first fault, which may come before the inputs matter.
    """
    alignment = align(run.case.tape, run.candidate.trace(run.case), run.candidate.tolerance, {})
    return max(share.count_agreeing(alignment.shadow) - len(alignment.causes), 0)
