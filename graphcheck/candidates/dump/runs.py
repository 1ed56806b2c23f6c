"""Which runs a dump holds, and on which inputs the model repeats each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphcheck.align.alignment import align
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.dump import inputs, share, templates
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.dumps.dump import Dump
from graphcheck.dumps.qnn import arranging, graph
from graphcheck.errors import InputError
from graphcheck.loading.subject import Sample
from graphcheck.reference.model import Case, Reference
from graphcheck.results import Gap

_GIVE_UP = 64  # results in a row without a partner: more than any block of a network holds
_NEARLY_ALL = 0.9  # of a dump's results; no other input will do better


class Repeated(NamedTuple):
    """A run of the model, and the dump as it reads beside that run."""

    case: Case
    candidate: DumpCandidate
    own_inputs: bool
    notice: str


def repeated(reference: Reference, candidate: DumpCandidate) -> Repeated:
    """Return the run of the model that the dump agrees with best."""
    dump = candidate.dump.comparable()
    if not dump.arranged and (converted := candidate.options.onnx or reference.subject.onnx):
        dump = graph.described(dump, converted).comparable()
    scored, seen = [], set()
    for case, own, notice in _cases(reference, dump, candidate.in_series):
        if (mark := tuple((array.shape, hash(array.tobytes())) for array in case.inputs.values())) in seen:
            continue
        seen.add(mark)
        read = dump if dump.arranged else arranging.arranged(dump, [*templates.of(case.tape)], "the model")
        run = Repeated(case, dataclasses.replace(candidate, dump=read), own, notice)
        shadow = Shadow(case.tape, run.candidate.trace(case), run.candidate.tolerance, {})
        for _, missed in shadow.sweep(0):
            if missed > _GIVE_UP:
                break
        scored.append(((agreeing(shadow), len(read.results)), run))
        if read.results and scored[-1][0][0] >= _NEARLY_ALL * len(share.counted(read)):
            break
    if not scored:
        raise InputError(f"The model has no sample {dump.sample}, and the dump holds no inputs.")
    most = max(score for score, _ in scored)
    tied = [run for score, run in scored if score == most]

    def merit(run: Repeated) -> int:
        """A sweep stops at the first fault, which may come before the inputs matter."""
        alignment = align(run.case.tape, run.candidate.trace(run.case), run.candidate.tolerance, {})
        return max(agreeing(alignment.shadow) - len(alignment.causes), 0)

    best = max(tied, key=merit) if len(tied) > 1 else tied[0]
    best.candidate.dump.comparable()  # no file may have fitted the model
    return best


def _cases(reference: Reference, dump: Dump, in_series: bool) -> Iterator[tuple[Case, bool, str]]:
    """Yield each run that the dump may be of, whether on its own inputs, and what to tell the user."""
    for sample, kept in inputs.variants(reference.subject, dump):
        try:
            case = reference.run(sample, dump.sample)
        except InputError:  # that tensor was no input; the run that is chosen says what it ran on
            continue
        lacking = f", and on the sample's {', '.join(kept)}, which the dump lacks" if kept else ""
        yield case, not kept, f"The model ran on the dump's own inputs{lacking}."
    for index, sample in _samples(reference, dump.sample, in_series):
        used = "its own samples, in their order" if in_series else f"sample {index}"
        notice = f"No input was found in the dump, so the model ran on {used}."
        yield reference.run(sample, index), False, notice


def _samples(reference: Reference, number: int, alone: bool) -> list[tuple[int, Sample]]:
    """Return the sample of this number, and unless `alone`, the listed ones after it."""
    subject = reference.subject
    every = itertools.chain(subject.samples, subject.more() if subject.more else ())
    samples = (item for item in every if not isinstance(item, Gap))
    own = [(number, sample) for sample in itertools.islice(samples, number, number + 1)]
    return own if alone else own + [pair for pair in enumerate(subject.samples) if pair[0] != number]


def agreeing(shadow: Shadow) -> int:
    """Count the computed results that agree. A mask is no evidence: it agrees with any other of zeros."""
    rows = (row for value, row in shadow.rows.items() if value.step is not None and value.dynamic)
    glimpses = (row.value.glimpse for row in rows if row.verdict.passed)
    return sum(glimpse is None or glimpse.size < 3 or len(np.unique(glimpse)) > 2 for glimpse in glimpses)
