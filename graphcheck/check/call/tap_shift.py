"""A tap stops a fusion, and so hides its bug. This notices that, and looks at the graph as deployed."""

from __future__ import annotations

import dataclasses
import math

from graphcheck import progress
from graphcheck.align import blame
from graphcheck.align.blame import Cause, wholesale
from graphcheck.candidates import Outputs
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import same_fault
from graphcheck.errors import ProviderError
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import INT8
from graphcheck.reference import kinds
from graphcheck.reference.tape import span
from graphcheck.results import Gap, Output
from graphcheck.tensors.metrics import difference, is_exact
from graphcheck.tensors.trace import Op, Trace
from graphcheck.verdict import excuses

_MUCH_WORSE = 3  # fusing changes where a run rounds, which gives another error of the same size
_NOTICEABLE = 1.2  # a smaller rise of an error is not worth a word


def follow(seen: Examination, tapped: Outputs) -> Examination:
    """Where the deployed outputs are not the tapped ones, replace the causes by those as deployed."""
    target, theirs = seen.onnx.target, seen.measured(tapped, calibrate=False)
    shifts = {p: _shift(seen, p, tapped) for p in seen.pairs if not seen.case.tape.outputs[p].random}
    worse = {p: seen.outputs[p] for p in shifts if shifts[p] and _is_much_worse(seen, p, theirs.get(p))}
    parted = [p for p in shifts if shifts[p] and (p in worse or _matters(seen, p, shifts[p], theirs.get(p)))]
    if target.worker.provider.compiles and (parted or not seen.case.index) and any(shifts.values()):
        notice = (
            f"Tapping moved the outputs by {max(shifts.values()):.1e}; the verdict is from the untapped run."
        )
        seen = seen.adding(notices=[notice])
    floats = [p for p in theirs if theirs[p].kind == seen.outputs[p].kind == "value"]
    measured = bool(floats) and set(parted) <= set(floats)
    if measured and seen.tolerance.declared.grid and target.saturates:
        return _saturated(seen, {p: theirs[p] for p in floats})
    detail = "much worse as deployed than with its layers tapped"
    seen = seen.adding(
        outputs={p: dataclasses.replace(excuses.withdrawn(o), detail=detail) for p, o in worse.items()}
    )
    if not parted or not all(cause.value for cause in seen.causes):  # a fault of the whole model says enough
        return seen
    progress.step("comparing the layers of the graph as deployed")
    try:
        found = _as_deployed(seen, _trace(seen, parted))
    except ProviderError as error:
        return seen.adding(gaps=[Gap("the layers of the graph as deployed", error.cause)])
    if not (measured and seen.case.quantizes and _is_integer_product(found) and target.cpu_saturates):
        return found
    exact = seen.measured(target.run_unsaturated(seen.onnx.feeds(seen.case)), calibrate=False)
    if all(exact[p].error > seen.outputs[p].error / 2 for p in parted):  # so the fusion itself loses it
        return found
    # The model's own integer products were exact, and this CPU's are not: that is a loss as any int8 file's.
    tolerance = dataclasses.replace(seen.tolerance, declared=INT8)
    seen = seen.but(gauge=Gauge.of(seen.case, tolerance))
    ours, theirs = seen.measured(seen.deployed), seen.measured(tapped)
    return _saturated(
        seen.adding(outputs={p: ours[p] for p in floats}), {p: theirs[p] for p in floats}, always=True
    )


def loses_much_more(seen: Examination, other: Examination) -> bool:
    """Say whether an output errs far more than in another run, as a fault may well within a wide budget."""
    if not seen.tolerance.budgeted:
        return False
    floor = seen.tolerance.policy.floor(1, 1, seen.tolerance.rough)
    before = {output.name: output.error for output in other.outputs.values()}
    values = (output for output in seen.outputs.values() if output.kind == "value")
    return any(output.error > _MUCH_WORSE * before.get(output.name, 0.0) + floor for output in values)


def _is_integer_product(seen: Examination) -> bool:
    """Say whether the first fault that only the deployed graph has lies in one."""
    cause = next((cause for cause in seen.causes if cause.only_deployed), None)
    spanned = (
        cause.shadow.catalog.kinds(cause.partner.index) if cause and cause.shadow and cause.partner else []
    )
    return any(Op.PRODUCT | Op.QUANTIZED in kind for kind in spanned)


def _as_deployed(seen: Examination, trace: Trace) -> Examination:
    deployed = seen.align(trace, as_written=False)
    new = [c for c in deployed.causes if not any(same_fault(c, old, loosely=True) for old in seen.causes)]
    causes = [dataclasses.replace(cause, only_deployed=True) for cause in new]
    for cause in seen.causes:
        if cause.training or any(same_fault(cause, other, loosely=True) for other in deployed.causes):
            causes.append(cause)
        elif cause.finding.kind == "nonfinite" and seen.tolerance.declared.lossy:
            # An overflow that this provider happens to avoid will show on one that really stores fp16.
            causes.append(cause)
    alignment = seen.alignment if causes and tuple(causes) == seen.causes else deployed
    causes.sort(key=lambda cause: cause.position)
    return seen.but(alignment=alignment, faithful=deployed, causes=tuple(causes))


def _is_much_worse(seen: Examination, position: int, tapped: Output | None) -> bool:
    """Within a wide budget, a fusion's bug shows only beside the tapped run."""
    ours, tolerance = seen.outputs[position], seen.tolerance
    if not (tolerance.budgeted and tapped and ours.kind == "value") or is_exact(
        seen.case.tape.results[position].dtype
    ):
        return False
    return ours.error > _MUCH_WORSE * tapped.error + tolerance.policy.floor(1, 1, tolerance.rough)


def _matters(seen: Examination, position: int, shift: float, tapped: Output | None) -> bool:
    """Say whether the two runs differ on an output in a way that changes what is reported."""
    ours = seen.outputs[position]
    # A tap can make a fault, as by storing a sum in fp16.
    by_taps = tapped is not None and not tapped.passed and bool(seen.causes)
    if seen.tolerance.budgeted and ours.kind == "value":  # each run makes its own choices at near ties
        steps = span([seen.case.tape.outputs[position]], ())[0]
        return (by_taps and ours.passed) or (not ours.passed and any(map(kinds.is_discrete, steps)))
    return (by_taps or not ours.passed) and shift > (ours.limit or 0) / 2


def _shift(seen: Examination, position: int, other: Outputs) -> float:
    name = seen.pairs[position]
    if name not in other or other[name].shape != seen.deployed[name].shape:
        return math.inf
    return difference(other[name].read(), seen.deployed[name].read()).error


def _saturated(seen: Examination, tapped: dict[int, Output], *, always: bool = False) -> Examination:
    """Report what saturating int8 products cost: a finding where that is much, and half of the budget."""
    ours, exact = max(
        ((seen.outputs[p], o) for p, o in tapped.items()), key=lambda two: two[0].error - two[1].error
    )
    said = (
        f"this CPU has no VNNI, so products with int8 weights saturate: {ours.name} errs by "
        f"{ours.error:.1e}, and by {exact.error:.1e} with exact products. "
        "Quantize with reduce_range or QUInt8 weights"
    )
    much = ours.error > max(_MUCH_WORSE * exact.error, (seen.tolerance.policy.budget or 0.0) / 2)
    if much or (exact.passed and not ours.passed):
        assert seen.alignment
        first = wholesale.products(seen.case.tape.steps)[:1]
        finding = blame.finding_at(
            first, "precision", ours.error, min(_MUCH_WORSE * exact.error, ours.limit or 0.0), said
        )
        row = next(
            (r for r in seen.alignment.rows if first and first[0] in seen.alignment.shadow.span(r.value)),
            None,
        )
        cause = Cause(finding, seen.alignment.shadow, row=row, only_deployed=True)
        return seen.but(causes=(cause, *seen.causes))
    noticed = always or (ours.error > _NOTICEABLE * exact.error and not seen.case.index)
    return seen.adding(notices=[f"{said[0].upper()}{said[1:]}."] * noticed)


def _trace(seen: Examination, parted: list[int]) -> Trace:
    target, feeds = seen.onnx.target, seen.onnx.feeds(seen.case)
    if target.optimizes:
        return target.tap_optimized(feeds, seen.case.sizes)
    slack = {position: min(seen.outputs[position].error, 1.0) / _MUCH_WORSE for position in parted}
    return target.tap_sparingly(
        feeds, lambda outputs: all(_shift(seen, p, outputs) <= slack[p] for p in parted)
    )
