"""Finds what a model carries from one call to the next. A graph has no memory, so it cannot do the same."""

from __future__ import annotations

import math

import numpy as np
import torch

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.errors import first_line
from graphcheck.loading import trees
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import FP32, Tolerance
from graphcheck.reference import record, sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.tape import Step, Tape, span
from graphcheck.results import Gap


def carried(reference: Reference, case: Case) -> Cause | Gap | None:
    """Call the model on a sample again, after an earlier call, and hold it to its own first result."""
    # Another input comes first, since a running maximum or a cached result stays as it is under the same one.
    for earlier in (trees.map_tensors(_other, case.sample), case.sample):
        try:
            *_, results = record.runs(reference.subject, (earlier, case.sample), reference.seed)
        except Exception as error:  # the model may refuse the other input
            refusal = first_line(error)
            continue
        gauge, steady = (
            Gauge.of(case, Tolerance()),
            [p for p, v in enumerate(case.tape.outputs) if not v.random],
        )
        same = len(results) == len(case.tape.outputs)
        wrong = next((o for p in steady if same and not (o := gauge.measure(p, results[p])).passed), None)
        if same and wrong is None:
            return None
        later = reference.run(case.sample, case.index, after=[earlier])
        detail = (
            f"a second call of the model gives another {wrong.name if wrong else 'number of outputs'}: "
            "it keeps something between calls, which the graph cannot. Pass that in and out as a tensor"
        )
        measures = (wrong.error, wrong.limit or 0.0) if wrong else (math.inf, 0.0)
        return Cause(blame.finding_at(_departing(case.tape, later.tape), "state", *measures, detail))
    return Gap("what the model keeps between calls", f"a second call raised {refusal}")


def _other(tensor: torch.Tensor) -> torch.Tensor:
    """Integers only change places, so that indices stay in range."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    return (
        tensor * 2 + (tensor != 0)
        if tensor.is_floating_point()
        else tensor.flip(-1)
        if tensor.dim()
        else tensor
    )


def _departing(first: Tape, later: Tape) -> list[Step]:
    """Return the first step on the way to an output that the later call does otherwise."""
    steps = ([s for s in span(tape.outputs, ())[0] if not s.moves] for tape in (first, later))
    for ours, theirs in zip(*steps, strict=False):
        a, b = ours.outputs[0], theirs.outputs[0]
        if (ours.op, ours.site, a.shape) != (theirs.op, theirs.site, b.shape):
            # Of two different steps, the one that the other call lacks is in the module that branched.
            return [theirs, ours] if ours.site in {step.site for step in later.steps} else [ours, theirs]
        if a.glimpse is None or b.glimpse is None or a.random:
            continue
        if sampling.distances(np.array([b.glimpse]), a.glimpse)[0] > FP32.gate**2:
            return [theirs]
    return []
