"""Finds what a model keeps from one call to the next. A graph has no memory, so it cannot do the same."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.errors import first_line
from graphcheck.interface import moving_state
from graphcheck.interface.ports import Interface
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import FP32, Tolerance
from graphcheck.reference import record, sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.tape import Step, Tape, span
from graphcheck.results import Gap

_WHAT = "what the model keeps between calls"
# For a model whose state each call moves on: past the usual lengths of a warm-up, while that is cheap.
_MOST_CALLS = 1 << 10
_MOST_STEPS = 1 << 16  # in all the calls together
_MOST_BYTES = 1 << 28  # that they compute
_FEWEST_CALLS = 3  # so that two have the same input, and only what adds up differs between them
_FAR_CALLS = 1 << 24  # more than a schedule of training has


class _Change(NamedTuple):
    """How a later call differs from the first."""

    call: int  # counted from 1
    what: str
    error: float
    limit: float


def unshared(reference: Reference, interface: Interface) -> Cause | Gap | None:
    """Return what follows for a candidate from a state that the model keeps inside; None if it keeps none."""
    if reference.subject.module is None:
        return None
    found = found_in(reference, reference.cases[0])
    if isinstance(found, Cause) and interface.takes_any_call:  # it is a module too, and may keep the same
        return Gap(_WHAT, "each call of both sides started from the first state")
    return found


def found_in(reference: Reference, case: Case) -> Cause | Gap | None:
    """Return a cause if the model gives another result on a case after earlier calls; else None."""
    # Another input comes first, since a running maximum or a cached result stays as it is under the same one.
    for earlier in (trees.map_tensors(_other_values, case.sample), case.sample):
        try:
            found = _called_again(reference, case, earlier)
        except Exception as error:  # the model may refuse the other input
            refusal = first_line(error)
        else:
            return _cause(reference, case, earlier, found) if isinstance(found, _Change) else found
    return Gap(_WHAT, f"a second call raised {refusal}")


def _called_again(reference: Reference, case: Case, earlier: Sample) -> _Change | Gap | None:
    """Call the model on the case after an earlier sample, and again for as long as that moves its state."""
    model = reference.subject.module
    samples = itertools.chain([earlier], itertools.repeat(case.sample))
    with contextlib.closing(record.runs(reference.subject, samples, reference.seed)) as runs:
        next(runs)
        after = moving_state.snapshot(model)
        last_call = _most_calls(case)
        for call in range(2, last_call + 1):
            if change := _change_in(next(runs), case, call):
                return change
            before, after = after, moving_state.snapshot(model)
            if not moving_state.moved(before, after):
                return None

        # A counter may be waited on for longer than can be run. One that is only logged changes nothing.
        moving_state.skip_ahead(before, after, _FAR_CALLS)
        if _change_in(next(runs), case, last_call + 1):
            names = ", ".join(sorted({holder.name for holder in moving_state.moved(before, after)}))
            why = f"each call changes {names}, which acts on its results only after over {last_call} calls"
            return Gap(_WHAT, why)
    return None


def _most_calls(case: Case) -> int:
    """Return how often the model can be called in a few seconds, counted alike on every machine."""
    by_steps = _MOST_STEPS // max(len(case.tape.steps), 1)
    by_bytes = _MOST_BYTES // max(sum(case.sizes), 1)
    return max(min(_MOST_CALLS, by_steps, by_bytes), _FEWEST_CALLS)


def _change_in(results: list[np.ndarray], case: Case, call: int) -> _Change | None:
    """Return how a later call's results differ from those of the first."""
    if len(results) != len(case.tape.outputs):
        return _Change(call, "number of outputs", math.inf, 0.0)
    gauge = Gauge.of(case, Tolerance())
    for position, value in enumerate(case.tape.outputs):
        if not value.random and not np.array_equal(results[position], case.tape.results[position]):
            output = gauge.measure(position, results[position])
            if not output.passed:
                return _Change(call, output.name, output.error, output.limit or 0.0)
    return None


def _cause(reference: Reference, case: Case, earlier: Sample, change: _Change) -> Cause:
    before = [earlier, *itertools.repeat(case.sample, change.call - 2)]
    later = reference.run(case.sample, case.index, after=before)
    call = "a second call" if change.call == 2 else f"call {change.call}"
    detail = (
        f"{call} of the model gives another {change.what}: "
        "it keeps something between calls, which the graph cannot. Pass that in and out as a tensor"
    )
    steps = _first_departure(case.tape, later.tape)
    return Cause(blame.finding_at(steps, "state", change.error, change.limit, detail))


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with other values. Integers only change places, so that indices stay in range."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    if tensor.is_floating_point():
        return tensor * 2 + (tensor != 0)
    return tensor.flip(-1) if tensor.dim() else tensor


def _first_departure(first: Tape, later: Tape) -> list[Step]:
    """Return the first step on the way to an output that the later call does otherwise."""
    for before, after in itertools.zip_longest(_computing_steps(first), _computing_steps(later)):
        if before is None or after is None:  # one call goes on where the other ends
            return [before or after]
        old, new = before.outputs[0], after.outputs[0]
        if (before.op, before.site, old.shape) != (after.op, after.site, new.shape):
            # Of two different steps, the one that the other call lacks is in the module that branched.
            later_has_both = before.site in {step.site for step in later.steps}
            return [after, before] if later_has_both else [before, after]
        if old.glimpse is None or new.glimpse is None or old.random:
            continue
        if sampling.distances(np.array([new.glimpse]), old.glimpse)[0] > FP32.gate**2:
            return [after]
    return []


def _computing_steps(tape: Tape) -> list[Step]:
    steps, _ = span(tape.outputs, ())
    return [step for step in steps if not step.moves]
