"""Tells a CPU whose int8 products saturate from a wrong fusion. Both part the deployed run from the tapped.

Saturation is the CPU's loss and no fault of one layer, so it is reported once, with what it costs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from graphcheck.align import blame
from graphcheck.align.blame import Cause, wholesale
from graphcheck.check.call.examination import C, Examination
from graphcheck.interface.capabilities import Saturates
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import INT8
from graphcheck.results import Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Op

MUCH_WORSE = 3  # fusing changes where a run rounds, which gives another error of the same size
_NOTICEABLE = 1.2  # a smaller rise of an error is not worth a word

Measured = Mapping[int, Output]


def explains(seen: Examination, parted: list[int], tapped: Measured) -> bool:
    """Say whether an int8 candidate runs on such a CPU, so that its tapped run is the exact one."""
    candidate = seen.candidate
    if not (isinstance(candidate, Saturates) and seen.tolerance.declared.grid):
        return False
    return (
        _can_be_weighed(seen, parted, tapped) and candidate.has_signed_weights() and candidate.cpu_saturates()
    )


def explains_fusion(seen: Examination, deployed: Examination, parted: list[int], tapped: Measured) -> bool:
    """Say whether a fusion only made saturating products of a model's own quantized ones."""
    candidate = seen.candidate
    if not (
        isinstance(candidate, Saturates) and seen.case.quantizes and _can_be_weighed(seen, parted, tapped)
    ):
        return False
    if not (_fails_in_an_integer_product(deployed) and candidate.cpu_saturates()):
        return False
    exact = seen.measured(candidate.outputs_unsaturated(seen.case), calibrate=False)
    fusion_itself_loses_it = all(
        exact[position].error > seen.outputs[position].error / 2 for position in parted
    )
    return not fusion_itself_loses_it


def as_any_int8_file(seen: Examination[C], tapped_outputs: Outputs, tapped: Measured) -> Examination[C]:
    """Return the call held to int8's budget: the model's own products were exact, and these are not."""
    positions = _with_values(seen, tapped)
    seen = seen.but(gauge=Gauge.of(seen.case, dataclasses.replace(seen.tolerance, declared=INT8)))
    saturated, exact = seen.measured(seen.deployed), seen.measured(tapped_outputs)
    seen = seen.adding(outputs={position: saturated[position] for position in positions})
    return _reported(seen, {position: exact[position] for position in positions}, always=True)


def with_its_cost(seen: Examination[C], tapped: Measured) -> Examination[C]:
    """Return the call with what saturation costs: a finding where that is much, and else perhaps a notice."""
    return _reported(
        seen, {position: tapped[position] for position in _with_values(seen, tapped)}, always=False
    )


def _with_values(seen: Examination, tapped: Measured) -> list[int]:
    """Return the outputs whose error is a number in both runs."""
    return [
        position for position in tapped if tapped[position].kind == seen.outputs[position].kind == "value"
    ]


def _can_be_weighed(seen: Examination, parted: list[int], tapped: Measured) -> bool:
    positions = _with_values(seen, tapped)
    return bool(positions) and set(parted) <= set(positions)


def _fails_in_an_integer_product(seen: Examination) -> bool:
    """Say whether the first fault that only the deployed run has lies in one."""
    for cause in seen.causes:
        if cause.only_deployed:
            if cause.shadow is None or cause.partner is None:
                return False
            return any(
                Op.PRODUCT | Op.QUANTIZED in kind for kind in cause.shadow.catalog.kinds(cause.partner.index)
            )
    return False


def _reported(seen: Examination[C], exact_outputs: Measured, *, always: bool) -> Examination[C]:
    worst = max(
        exact_outputs, key=lambda position: seen.outputs[position].error - exact_outputs[position].error
    )
    saturated, exact = seen.outputs[worst], exact_outputs[worst]
    rest = (
        f"CPU has no VNNI, so products with int8 weights saturate: {saturated.name} errs by "
        f"{saturated.error:.1e}, and by {exact.error:.1e} with exact products. "
        "Quantize with reduce_range or QUInt8 weights"
    )

    half_the_budget = (seen.tolerance.policy.budget or 0.0) / 2
    costs_much = saturated.error > max(MUCH_WORSE * exact.error, half_the_budget)
    if costs_much or (exact.passed and not saturated.passed):
        limit = min(MUCH_WORSE * exact.error, saturated.limit or 0.0)
        return seen.led_by(_at_the_first_product(seen, saturated.error, limit, f"this {rest}"))

    is_noticeable = saturated.error > _NOTICEABLE * exact.error and not seen.case.index
    if always or is_noticeable:
        return seen.adding(notices=[f"This {rest}."])
    return seen


def _at_the_first_product(seen: Examination, error: float, limit: float, detail: str) -> Cause:
    assert seen.alignment
    shadow = seen.alignment.shadow
    first = wholesale.products(seen.case.tape.steps)[:1]
    cause = Cause(blame.finding_at(first, "precision", error, limit, detail), shadow, only_deployed=True)
    for row in seen.alignment.rows:
        if first and first[0] in shadow.span(row.value):
            return dataclasses.replace(cause, row=row)
    return cause
