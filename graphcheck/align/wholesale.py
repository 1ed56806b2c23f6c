"""Causes that spoil every layer, and are one finding each: another precision, another checkpoint."""

from __future__ import annotations

import dataclasses
import statistics

import numpy as np

from graphcheck.align import blame, kinds, sampling, weights
from graphcheck.align.shadow import Shadow
from graphcheck.align.tape import Step
from graphcheck.results import Finding

_WEIGHTS_TRIED = 12


def products(steps: list[Step]) -> list[Step]:
    """Return the convolutions and matrix products that depend on the input."""
    return [step for step in steps if kinds.is_product(step.name) and step.outputs[0].dynamic]


def precision_finding(strict: Shadow, relaxed: Shadow) -> Finding:
    """Say that the layers which fail in `strict` agree at the precision of `relaxed`."""
    first = strict.faults[0]
    errors = [row.verdict.error for row in relaxed.rows.values() if row.verdict.passed and row.verdict.error]
    found, accepted = relaxed.tolerance.precision, strict.tolerance.precision
    like = "fp16 or TF32" if found == "fp16" else found
    return dataclasses.replace(
        blame.cause_of(strict, first).finding,
        kind="precision",
        error=max(first.verdict.error, statistics.median(errors or [0.0])),
        detail=f"the whole model computes like {like}, where {accepted} was expected, from here on",
        workaround=f"--precision {found} accepts this loss",
    )


def other_weights(shadow: Shadow) -> Finding | None:
    """Return a finding if most of the model's weight matrices are nowhere in the graph."""
    steps = [step for step in products(shadow.steps) if weights.matrix_of(step)]
    matrices = list(dict.fromkeys(filter(None, map(weights.matrix_of, steps))))
    tried = matrices[:: max(1, len(matrices) // _WEIGHTS_TRIED)]
    if len(tried) < 2 or not shadow.candidates.has_graph:
        return None
    missing = sum(not _is_present(shadow, sampling.plain(value.data)) for value in tried)
    if missing < 0.75 * len(tried) or missing < min(3, len(steps)):
        return None
    first = shadow.faults[0]
    detail = (
        f"the weights differ wholesale: {missing} of the {len(tried)} tried are nowhere in the graph, "
        "so it was made from another checkpoint or seed"
    )
    return blame.finding_at(steps[:1], "value", first.verdict.error, first.verdict.limit, detail)


def _is_present(shadow: Shadow, weight: np.ndarray) -> bool:
    stored = (
        item for item in shadow.candidates.items if item.role in ("constant", "result") and not item.parents
    )
    return any(
        weights.same_up_to_scale(weight, item.read(), 1)
        for item in stored
        if np.prod(item.shape) == weight.size
    )
