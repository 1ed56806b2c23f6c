"""The start of a series of samples: the candidate is bound to the model, and runs for the first time."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass

from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.observing import observe
from graphcheck.check.schedules import frozen_inputs
from graphcheck.errors import InputError
from graphcheck.interface import binding
from graphcheck.interface.binding import Bound
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.feeding import Misfit
from graphcheck.loading.subject import Sample
from graphcheck.options import Options
from graphcheck.reference.model import Case, Item, Reference, label_of
from graphcheck.results import Gap


@dataclass(frozen=True)
class Opening:
    """The first sample, observed, and what is wrong or unchecked about the candidate's inputs."""

    first: Examination[Runnable]  # whose candidate is the one to go on with
    causes: tuple[Cause, ...]
    gaps: tuple[Gap, ...]


def opened(reference: Reference, candidate: Runnable, options: Options, ahead: list[Item]) -> Opening:
    """Bind the candidate and observe the first sample. The samples `ahead` have not been recorded yet."""
    bound = _bound(reference, candidate, options, ahead)
    return with_frozen_inputs(reference, bound, observe(reference.cases[0], bound.candidate, options))


def with_frozen_inputs(reference: Reference, bound: Bound, first: Examination[Runnable]) -> Opening:
    """Return the opening of a bound candidate, with each input judged that does not reach it."""
    frozen = frozen_inputs.judged(reference, first)
    first = first.but(candidate=dataclasses.replace(first.candidate, frozen=frozen.numbers))
    gaps = [*bound.gaps, *frozen.gaps]
    if first.candidate.interface.why_fixed:
        gaps.append(Gap("the dynamic axes", first.candidate.interface.why_fixed))
    return Opening(first, (*bound.causes, *frozen.causes), tuple(gaps))


def recorded(reference: Reference, candidate: Runnable, index: int, sample: Sample) -> Case:
    """Return the case of a later sample. Raises `InputError` if the model or the user's hook refuses it."""
    case = reference.run(sample, index)
    with contextlib.suppress(Misfit):  # that the candidate cannot take it is a finding, which its turn gives
        candidate.feeds(case)
    return case


def is_left_out(case: Case, candidate: Runnable) -> bool:
    """Say whether a sample does not fit only because graphcheck itself had to fix the candidate's sizes."""
    if candidate.interface.why_fixed is None:
        return False
    try:
        candidate.feeds(case)
    except Misfit:
        return True
    return False


def gap_for(index: int, sample: Sample, error: InputError) -> Gap:
    """Return the gap for a sample that could not be run."""
    return Gap(label_of(sample, index), error.cause.splitlines()[0])


def _bound(reference: Reference, candidate: Runnable, options: Options, ahead: list[Item]) -> Bound:
    first = reference.cases[0]
    telling = _most_telling(reference, ahead)
    if telling is not first:
        with contextlib.suppress(InputError):  # if the candidate refuses that sample, its own turn says so
            return binding.bind(candidate, telling, reference.subject, options)
    return binding.bind(candidate, first, reference.subject, options)


def _most_telling(reference: Reference, ahead: list[Item]) -> Case:
    """Return the sample that shows best which input is which. Equal ones, as empty states are, do not."""
    best = max(reference.cases, key=binding.distinct_inputs)
    for item in ahead:
        if binding.distinct_inputs(best) >= len(best.inputs):
            break
        if isinstance(item, Gap):
            continue
        index, sample = item
        other = dataclasses.replace(best, inputs=reference.inputs(sample))
        if _shapes(other) == _shapes(best) and binding.distinct_inputs(other) > binding.distinct_inputs(best):
            with contextlib.suppress(InputError):  # it is named as a gap when its turn comes
                best = reference.run(sample, index)
    return best


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [array.shape for array in case.inputs.values()]
