"""Finds the causes that spoil every layer, and are one finding each: another checkpoint, another precision.

The idea: where hardly a product agrees, a list of faulty layers would mislead. Another checkpoint shows in
that the model's weights are nowhere in the candidate. Another precision shows in that the layers agree once
the two sides are aligned again, with that precision's limits.

The invariant: nothing is explained so while over a quarter of the products agree.
"""

from __future__ import annotations

import dataclasses
import statistics
from typing import NamedTuple

import numpy as np

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.culprits import cause_of
from graphcheck.align.blame.findings import finding_at
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync, weights
from graphcheck.precision import BF16, FP16, INT8, POLICIES, PrecisionPolicy, coarsest
from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value
from graphcheck.results import CHECK_THE_WEIGHTS, Finding
from graphcheck.tensors.trace import Op, Traced

_WEIGHTS_TRIED = 12  # spread over the model; each is looked for among all the graph's weights
_FEWEST_ALIKE = 3  # one or two faults are named one by one
_LEAST_SPOILED = 0.75  # of the products or weights; the others may be zero, tied, or kept in float
_LEAST_AGREEING = 0.6  # clearly over half of the products must agree in the other precision


class WholesaleFault(NamedTuple):
    """The one cause of widespread faults."""

    cause: Cause
    # For another precision, the alignment within its limits. The faults that remain there are further ones.
    relaxed: Shadow | None = None


def products(steps: list[Step]) -> list[Step]:
    """Return the convolutions and matrix products that depend on the input."""
    return [step for step in steps if kinds.is_product(step) and step.outputs[0].dynamic]


def explained(shadow: Shadow, *, lossy: bool, foreign: bool) -> WholesaleFault | None:
    """Return the one cause of an alignment's faults, if they are widespread and have one.

    A `lossy` candidate is known to round more than float32, and a `foreign` one may have other weights.
    """
    faults = shadow.faults
    product_count = len(products(shadow.steps))
    if not faults or resync.sound_products(shadow) > (1 - _LEAST_SPOILED) * product_count:
        return None

    if foreign:
        finding = _other_checkpoint(shadow)
        if finding is not None:
            return WholesaleFault(Cause(finding, shadow, row=faults[0]))

    has_faults_enough = lossy or len(faults) >= _FEWEST_ALIKE
    if shadow.tolerance.fixed or not has_faults_enough:
        return None
    relaxed = _best_lower_precision(shadow, product_count)
    if relaxed is None:
        return None
    finding = _precision_finding(shadow, relaxed)
    cause = Cause(finding, shadow, row=faults[0], computes_like=relaxed.tolerance.policy.name)
    return WholesaleFault(cause, relaxed)


def _best_lower_precision(strict: Shadow, product_count: int) -> Shadow | None:
    """Return the alignment at the lower precision that leaves the fewest faults; the finer among equals."""
    best = None
    fewest_faults = len(strict.faults)
    for policy in _lower_precisions(strict):
        if fewest_faults == 0:
            break
        relaxed = _with_precision(strict, policy)
        is_finished = resync.align(relaxed, patient=False)
        agrees = is_finished and resync.sound_products(relaxed) >= _LEAST_AGREEING * product_count
        if agrees and len(relaxed.faults) < fewest_faults:
            best = relaxed
            fewest_faults = len(relaxed.faults)
    return best


def _lower_precisions(shadow: Shadow) -> list[PrecisionPolicy]:
    """Return the precisions that the candidate may compute in and that were not accepted, finest first."""
    policies: list[PrecisionPolicy] = [FP16, BF16]
    if any(Op.QUANTIZED in item.kind for item in shadow.catalog.items):
        policies.append(INT8)
    accepted = shadow.tolerance.policy
    return [policy for policy in policies if coarsest(policy, accepted) is not accepted]


def _with_precision(shadow: Shadow, policy: PrecisionPolicy) -> Shadow:
    """Return a fresh alignment of the same two sides, in which any node may compute in this precision."""
    trace = shadow.catalog.trace
    outputs = {value: trace.tensors[index].name for value, index in shadow.outputs.items()}
    return Shadow(shadow.tape, trace, dataclasses.replace(shadow.tolerance, everywhere=policy), outputs)


def _precision_finding(strict: Shadow, relaxed: Shadow) -> Finding:
    """Return the finding that the layers which fail in `strict` agree at the precision of `relaxed`."""
    first_fault = strict.faults[0]
    errors = [row.verdict.error for row in relaxed.rows.values() if row.verdict.passed and row.verdict.error]
    usual_error = statistics.median(errors or [0.0])

    shown = relaxed.tolerance.policy
    accepted = strict.tolerance.policy
    alike = " or ".join(policy.name for policy in POLICIES.values() if policy.epsilon == shown.epsilon)
    return dataclasses.replace(
        cause_of(strict, first_fault).finding,
        kind="precision",
        error=max(first_fault.verdict.error, usual_error),
        detail=f"the whole model computes like {alike}, where {accepted.name} was expected, from here on",
    )


def _other_checkpoint(shadow: Shadow) -> Finding | None:
    """Return a finding if most of the model's weight matrices are nowhere in the candidate."""
    matrix_by_step = _weight_matrices(shadow)
    steps = list(matrix_by_step)
    matrices = list(dict.fromkeys(matrix_by_step.values()))
    stride = max(1, len(matrices) // _WEIGHTS_TRIED)
    tried = matrices[::stride]
    shows_its_weights = any(_is_constant(item) and len(item.shape) > 1 for item in shadow.catalog.items)
    if len(tried) < 2 or not shadow.catalog.has_graph or not shows_its_weights:
        return None

    in_few_bits = {weights.matrix_of(weight.step) for weight in shadow.weights}
    missing = [matrix for matrix in tried if matrix not in in_few_bits and not _has_weight(shadow, matrix)]
    if len(missing) < _LEAST_SPOILED * len(tried) or len(missing) < min(_FEWEST_ALIKE, len(steps)):
        return None

    detail = (
        f"the weights differ wholesale: {len(missing)} of the {len(tried)} tried are nowhere in the "
        f"{shadow.catalog.trace.noun}, so it was made from another checkpoint or seed"
    )
    verdict = shadow.faults[0].verdict
    finding = finding_at(steps[:1], "value", error=verdict.error, limit=verdict.limit, detail=detail)
    return dataclasses.replace(finding, hint=CHECK_THE_WEIGHTS)


def _weight_matrices(shadow: Shadow) -> dict[Step, Value]:
    """Return the weight matrix of each product that has one, in execution order."""
    matrices = {}
    for step in products(shadow.steps):
        matrix = weights.matrix_of(step)
        if matrix is not None:
            matrices[step] = matrix
    return matrices


def _is_constant(item: Traced) -> bool:
    return item.role in ("constant", "result") and not item.parents


def _has_weight(shadow: Shadow, matrix: Value) -> bool:
    """Say whether a constant of the candidate has this matrix's first row or column, at any scale."""
    for item in shadow.catalog.items:
        if not _is_constant(item) or np.prod(item.shape) != matrix.size:
            continue
        if weights.is_a_copy(item.read(), matrix, after_a_norm=True, rows=1):
            return True
    return False
