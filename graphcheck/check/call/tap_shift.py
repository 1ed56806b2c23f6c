"""Notices where tapping changed the outputs, and then looks at the candidate as it is deployed.

A tap stops a fusion, and so hides that fusion's bug. The layers count as evidence for the deployed run only
while the tapped run gives the same outputs.
"""

from __future__ import annotations

import dataclasses
import math

from graphcheck import progress
from graphcheck.check.call import saturation
from graphcheck.check.call.aligning import aligned
from graphcheck.check.call.examination import Examination, R
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.saturation import MUCH_WORSE
from graphcheck.errors import ProviderError
from graphcheck.interface.capabilities import Optimizes
from graphcheck.reference import kinds
from graphcheck.reference.tape import span
from graphcheck.results import Gap, Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.tensors.trace import Trace
from graphcheck.verdict import excuses


def followed(seen: Examination[R], tapped: Outputs) -> Examination[R]:
    """Return the call with the causes of the deployed run, where its outputs are not the `tapped` ones."""
    as_tapped: dict[int, Output] = {}
    shifts = {}
    much_worse = []  # as deployed
    parted = []  # in a way that changes what is reported
    for position, name in seen.pairs.items():
        if name in tapped:  # one at a time, since a large trace may have to compute each again
            as_tapped[position] = seen.measured({name: tapped[name]}, calibrate=False)[position]
        if seen.case.tape.outputs[position].random:
            continue
        shifts[position] = _shift(seen, position, tapped)
        if not shifts[position]:
            continue
        if _is_much_worse(seen, position, as_tapped.get(position)):
            much_worse.append(position)
            parted.append(position)
        elif _matters(seen, position, shifts[position], as_tapped.get(position)):
            parted.append(position)

    is_worth_a_word = parted or not seen.case.index
    if seen.candidate.compiles and is_worth_a_word and any(shifts.values()):
        moved = f"Reading the inner tensors moved the outputs by {max(shifts.values()):.1e}"
        seen = seen.adding(notices=[f"{moved}; the verdict is from a normal run."])

    if saturation.explains(seen, parted, as_tapped):
        return saturation.with_its_cost(seen, as_tapped)

    for position in much_worse:
        output = excuses.withdrawn(seen.outputs[position])
        detail = "much worse in a normal run than when its inner tensors are read, which turns fusions off"
        seen = seen.adding(outputs={position: dataclasses.replace(output, detail=detail)})

    has_a_fault_of_the_whole = any(cause.value is None for cause in seen.causes)  # which says enough
    if not parted or has_a_fault_of_the_whole or not isinstance(seen.candidate, Optimizes):
        return seen
    layers = f"the layers of the {seen.candidate.interface.noun} as deployed"
    progress.step(f"comparing {layers}")
    try:
        deployed = _with_fused_layers(seen, _fused_trace(seen, seen.candidate, parted))
    except ProviderError as error:
        return seen.adding(gaps=[Gap(layers, error.cause)])
    if saturation.explains_fusion(seen, deployed, parted, as_tapped):
        return saturation.as_any_int8_file(seen, tapped, as_tapped)
    return deployed


def loses_much_more(seen: Examination, other: Examination) -> bool:
    """Say whether an output errs far more than in another run, as a fault may well within a wide budget."""
    if not seen.tolerance.budgeted:
        return False
    errors_before = {output.name: output.error for output in other.outputs.values()}
    for output in seen.outputs.values():
        if output.kind == "value" and _is_far_over(seen, output.error, errors_before.get(output.name, 0.0)):
            return True
    return False


def _is_far_over(seen: Examination, error: float, other_error: float) -> bool:
    one_rounding = seen.tolerance.policy.floor(1, 1, seen.tolerance.rough)
    return error > MUCH_WORSE * other_error + one_rounding


def _shift(seen: Examination, position: int, other: Outputs) -> float:
    """Return how far an output of another run is from the deployed one."""
    name = seen.pairs[position]
    if name not in other or other[name].shape != seen.deployed[name].shape:
        return math.inf
    return difference(other[name].read(), seen.deployed[name].read()).error


def _is_much_worse(seen: Examination, position: int, tapped: Output | None) -> bool:
    """Say whether an output errs far more as deployed. Within a wide budget, a fusion's bug shows only so."""
    deployed = seen.outputs[position]
    is_measured = deployed.kind == "value" and not is_exact(seen.case.tape.results[position].dtype)
    if tapped is None or not is_measured or not seen.tolerance.budgeted:
        return False
    return _is_far_over(seen, deployed.error, tapped.error)


def _matters(seen: Examination, position: int, shift: float, tapped: Output | None) -> bool:
    """Say whether the two runs differ on an output in a way that changes what is reported."""
    deployed = seen.outputs[position]
    # A tap can make a fault, as by storing a sum in fp16.
    fails_when_tapped = tapped is not None and not tapped.passed and bool(seen.causes)
    if seen.tolerance.budgeted and deployed.kind == "value":
        if deployed.passed:
            return fails_when_tapped
        steps, _ = span([seen.case.tape.outputs[position]], ())
        return any(map(kinds.is_discrete, steps))  # each run makes its own choices at near ties
    return (fails_when_tapped or not deployed.passed) and shift > (deployed.limit or 0) / 2


def _fused_trace(seen: Examination, candidate: Optimizes, parted: list[int]) -> Trace:
    def is_faithful(outputs: Outputs) -> bool:
        for position in parted:
            slack = min(seen.outputs[position].error, 1.0) / MUCH_WORSE
            if not _shift(seen, position, outputs) <= slack:
                return False
        return True

    return candidate.trace_as_deployed(seen.case, is_faithful)


def _with_fused_layers(seen: Examination[R], trace: Trace) -> Examination[R]:
    """Return the call with the faults that are deployed: those of the fused trace, as first found."""
    fused = aligned(seen, trace, as_written=False)
    causes = []
    for cause in fused.causes:
        if not any(same_fault(cause, known, loosely=True) for known in seen.causes):
            causes.append(dataclasses.replace(cause, only_deployed=True))
    for cause in seen.causes:
        is_deployed = any(same_fault(cause, other, loosely=True) for other in fused.causes)
        # An overflow that this provider happens to avoid will show on one that really stores fp16.
        overflows = cause.finding.kind == "nonfinite" and seen.tolerance.declared.lossy
        if is_deployed or overflows or cause.training:
            causes.append(cause)

    shows_the_same = bool(causes) and tuple(causes) == seen.causes
    causes.sort(key=lambda cause: cause.position)
    return seen.but(alignment=seen.alignment if shows_the_same else fused, fused=fused, causes=tuple(causes))
