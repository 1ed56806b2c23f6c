"""Finds what a model keeps from one call to the next. A graph has no memory, so it cannot do the same."""

from __future__ import annotations

import math

import numpy as np
import torch

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.errors import first_line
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


def unshared(reference: Reference, interface: Interface) -> Cause | Gap | None:
    """Return what follows for a candidate from a state that the model keeps inside; None if it keeps none."""
    if reference.subject.module is None:
        return None
    found = found_in(reference, reference.cases[0])
    if isinstance(found, Cause) and interface.takes_any_call:  # it is a module too, and may keep the same
        return Gap(_WHAT, "each call of both sides started from the first state")
    return found


def found_in(reference: Reference, case: Case) -> Cause | Gap | None:
    """Return a cause if the model gives another result on a case after an earlier call; else None."""
    # Another input comes first, since a running maximum or a cached result stays as it is under the same one.
    for earlier in (trees.map_tensors(_other_values, case.sample), case.sample):
        try:
            *_, results = record.runs(reference.subject, (earlier, case.sample), reference.seed)
        except Exception as error:  # the model may refuse the other input
            refusal = first_line(error)
        else:
            return _judged(reference, case, earlier, results)
    return Gap(_WHAT, f"a second call raised {refusal}")


def _judged(reference: Reference, case: Case, earlier: Sample, results: list[np.ndarray]) -> Cause | None:
    def cause(what: str, error: float, limit: float) -> Cause:
        later = reference.run(case.sample, case.index, after=[earlier])
        detail = (
            f"a second call of the model gives another {what}: "
            "it keeps something between calls, which the graph cannot. Pass that in and out as a tensor"
        )
        return Cause(blame.finding_at(_first_departure(case.tape, later.tape), "state", error, limit, detail))

    if len(results) != len(case.tape.outputs):
        return cause("number of outputs", math.inf, 0.0)
    gauge = Gauge.of(case, Tolerance())
    for position, value in enumerate(case.tape.outputs):
        if not value.random:
            output = gauge.measure(position, results[position])
            if not output.passed:
                return cause(output.name, output.error, output.limit or 0.0)
    return None


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with other values. Integers only change places, so that indices stay in range."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    if tensor.is_floating_point():
        return tensor * 2 + (tensor != 0)
    return tensor.flip(-1) if tensor.dim() else tensor


def _first_departure(first: Tape, later: Tape) -> list[Step]:
    """Return the first step on the way to an output that the later call does otherwise."""
    for before, after in zip(_computing_steps(first), _computing_steps(later), strict=False):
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
