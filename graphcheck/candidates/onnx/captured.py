"""Tells whether torch's capture already had a fault, before anything was translated to ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphcheck.align.alignment import align
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import same_fault
from graphcheck.graph.ops import kind_of
from graphcheck.reference import sampling
from graphcheck.reference.model import Reference
from graphcheck.reference.record import record
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape, Value
from graphcheck.tensors.trace import Op, Trace, Traced


def has_the_fault(program: Callable[..., Any], cause: Cause, seen: Examination, reference: Reference) -> bool:
    """Say whether the exported program or the traced module, run in torch, shows the same fault."""
    try:
        captured = record(reference.subject, seen.case.sample, reference.seed, program)
    except Exception:  # what it was captured from is the first sample, so it must run on that
        return bool(seen.case.index or seen.case.probe)

    ours, theirs = _tensor_outputs(seen.case.tape), _tensor_outputs(captured)
    if len(ours) != len(theirs):
        return True
    pairs = dict(zip(ours, theirs, strict=True))
    is_wrong = not all(
        seen.gauge.measure(own, sampling.plain_array(captured.results[other])).passed
        for own, other in pairs.items()
    )
    # Its outputs decide, unless they cannot show this fault, or could be wrong by another one.
    fails_an_output = cause.finding.severity == "error" and bool(seen.failing)
    if fails_an_output and (not is_wrong or len(seen.causes) == 1):
        return is_wrong

    names = {own: str(captured.outputs[other].index) for own, other in pairs.items()}
    alignment = align(seen.case.tape, _as_trace(captured), seen.tolerance, names)
    return any(same_fault(cause, other, loosely=True) for other in alignment.causes)


def _tensor_outputs(tape: Tape) -> list[int]:
    return [position for position, value in enumerate(tape.outputs) if value not in tape.numbers]


def _as_trace(tape: Tape) -> Trace:
    """Return a second tape as a candidate's trace, whose tensors are named by their numbers."""
    values = [value for value in tape.values if value.dynamic and value.size and not value.opaque]
    tensors = Replay().get_all(values)
    return Trace(
        [_traced(value, tensor) for value, tensor in zip(values, tensors, strict=True) if tensor is not None]
    )


def _traced(value: Value, tensor: Any) -> Traced:
    array = sampling.plain(tensor)
    step = value.step
    if step is None:
        return Traced(str(value.index), array.shape, array.dtype, array.view, role="input", parents=())
    return Traced(
        str(value.index),
        array.shape,
        array.dtype,
        array.view,
        node=step.name,
        op=step.name,
        parents=tuple(str(operand.index) for operand in step.inputs),
        kind=Op.DRAWS if step.draws else kind_of(step.name),
    )
