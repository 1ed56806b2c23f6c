"""Causes that spoil every layer, and are one finding each: another precision, another checkpoint."""

from __future__ import annotations

import dataclasses
import statistics

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync, weights
from graphcheck.precision import BF16, FP16, INT8, POLICIES, coarsest
from graphcheck.reference import kinds, sampling
from graphcheck.reference.tape import Step
from graphcheck.results import Finding
from graphcheck.tensors.trace import Op

_WEIGHTS_TRIED = 12  # spread over the model; each is looked for among all the graph's weights
_FEWEST_ALIKE = 3  # one or two faults are named one by one
_MOST = 0.75  # of the products or weights; the others may be zero, tied, or kept in float
_AGREEING = 0.6  # clearly over half of the products must agree in the other precision


def products(steps: list[Step]) -> list[Step]:
    """Return the convolutions and matrix products that depend on the input."""
    return [step for step in steps if kinds.is_product(step) and step.outputs[0].dynamic]


def explained(shadow: Shadow, *, lossy: bool, foreign: bool) -> tuple[Shadow, Cause] | None:
    """Return the one cause of widespread faults, with the alignment that takes it for granted.

    A `lossy` candidate is known to round more than float32, and a `foreign` one may have other weights.
    """
    tolerance, trace, total = shadow.tolerance, shadow.catalog.trace, len(products(shadow.steps))
    if not shadow.faults or resync.sound_products(shadow) > (1 - _MOST) * total:
        return None
    if foreign and (checkpoint := _other_weights(shadow)):
        return shadow, Cause(checkpoint, shadow, row=shadow.faults[0])
    if tolerance.fixed or len(shadow.faults) < (1 if lossy else _FEWEST_ALIKE):
        return None
    best, pairs = shadow, {value: trace.tensors[index].name for value, index in shadow.outputs.items()}
    for lower in (FP16, BF16, *[INT8] * any(Op.QUANTIZED in item.kind for item in trace.tensors)):
        if best.faults and coarsest(lower, tolerance.policy) is not tolerance.policy:
            relaxed = Shadow(shadow.tape, trace, dataclasses.replace(tolerance, everywhere=lower), pairs)
            agrees = (
                resync.align(relaxed, patient=False) and resync.sound_products(relaxed) >= _AGREEING * total
            )
            best = relaxed if agrees and len(relaxed.faults) < len(best.faults) else best
    return (
        None
        if best is shadow
        else (best, Cause(_precision_finding(shadow, best), shadow, row=shadow.faults[0]))
    )


def _precision_finding(strict: Shadow, relaxed: Shadow) -> Finding:
    """Say that the layers which fail in `strict` agree at the precision of `relaxed`."""
    first = strict.faults[0]
    errors = [row.verdict.error for row in relaxed.rows.values() if row.verdict.passed and row.verdict.error]
    found, accepted = relaxed.tolerance.policy, strict.tolerance.policy
    like = " or ".join(policy.name for policy in POLICIES.values() if policy.epsilon == found.epsilon)
    return dataclasses.replace(
        blame.cause_of(strict, first).finding,
        kind="precision",
        error=max(first.verdict.error, statistics.median(errors or [0.0])),
        detail=f"the whole model computes like {like}, where {accepted.name} was expected, from here on",
        workaround=f"--precision {found.name} accepts this loss",
    )


def _other_weights(shadow: Shadow) -> Finding | None:
    """Return a finding if most of the model's weight matrices are nowhere in the graph."""
    steps = [step for step in products(shadow.steps) if weights.matrix_of(step)]
    matrices = list(dict.fromkeys(filter(None, map(weights.matrix_of, steps))))
    tried = matrices[:: max(1, len(matrices) // _WEIGHTS_TRIED)]
    if len(tried) < 2 or not shadow.catalog.has_graph:
        return None
    rounded = {weights.matrix_of(weight.step) for weight in shadow.weights}
    missing = sum(
        not (value in rounded or _is_present(shadow, sampling.plain(value.data))) for value in tried
    )
    if missing < _MOST * len(tried) or missing < min(_FEWEST_ALIKE, len(steps)):
        return None
    first = shadow.faults[0]
    detail = (
        f"the weights differ wholesale: {missing} of the {len(tried)} tried are nowhere in the graph, "
        "so it was made from another checkpoint or seed"
    )
    return blame.finding_at(steps[:1], "value", first.verdict.error, first.verdict.limit, detail)


def _is_present(shadow: Shadow, weight: np.ndarray) -> bool:
    given = (
        item for item in shadow.catalog.items if item.role in ("constant", "result") and not item.parents
    )
    return any(
        weights.same_up_to_scale(weight, i.read(), 1) for i in given if np.prod(i.shape) == weight.size
    )
