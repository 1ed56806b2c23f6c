"""Causes that spoil every layer, and are one finding each: another precision, another checkpoint."""

from __future__ import annotations

import dataclasses
import statistics

import numpy as np

from graphcheck.align import blame, kinds, sampling
from graphcheck.align.shadow import Shadow
from graphcheck.align.tape import Step
from graphcheck.results import Finding
from graphcheck.tensors.metrics import as_real, is_exact

_WEIGHTS_TRIED = 12


def products(shadow: Shadow) -> list[Step]:
    """Return the convolutions and matrix products that the outputs depend on."""
    return [step for step in shadow.steps if step.outputs[0].dynamic and kinds.is_product(step.name)]


def precision_finding(strict: Shadow, relaxed: Shadow) -> Finding:
    """Say that the layers which fail in `strict` agree at the precision of `relaxed`."""
    first = min(
        (row for row in strict.rows.values() if not row.verdict.passed), key=lambda row: row.value.index
    )
    errors = [row.verdict.error for row in relaxed.rows.values() if row.verdict.passed and row.verdict.error]
    found, accepted = relaxed.tolerance.precision, strict.tolerance.precision
    like = "fp16 or TF32" if found == "fp16" else found
    return dataclasses.replace(
        blame.cause_of(strict, first).finding,
        kind="precision",
        error=max(first.verdict.error, statistics.median(errors or [0.0])),
        detail=f"the whole model computes like {like}, where {accepted} was expected; this is its first layer",
        workaround=f"--precision {found} accepts this loss",
    )


def other_weights(shadow: Shadow) -> Finding | None:
    """Return a finding if most of the model's weight matrices are nowhere in the graph."""
    steps = [step for step in products(shadow) if blame.weights_of(step) and not kinds.is_recurrent(step)]
    names = {name for step in steps for name in blame.weights_of(step)}
    weights = [v for v in shadow.tape.values if v.name in names and v.step is None and len(v.shape) > 1]
    tried = [v for v in weights if not v.opaque][:: max(1, len(weights) // _WEIGHTS_TRIED)]
    if len(tried) < 2 or not shadow.candidates.has_graph:
        return None
    missing = sum(not _is_present(shadow, sampling.plain(value.data)) for value in tried)
    if missing < 0.75 * len(tried) or missing < min(3, len(steps)):
        return None
    failing = [row for row in shadow.rows.values() if not row.verdict.passed]
    first = min(failing, key=lambda row: row.value.index)
    detail = (
        f"the weights differ wholesale: {missing} of {len(tried)} weight tensors tried are nowhere in the graph, "
        "so it was made from another checkpoint or seed"
    )
    return blame.finding_at(steps[:1], "value", first.verdict.error, first.verdict.limit, detail)


def _is_present(shadow: Shadow, weight: np.ndarray) -> bool:
    """Look for a weight's first row, at any scale: folding a norm or quantizing keeps its direction."""
    row = as_real(weight).reshape(len(weight), -1)[0].astype(np.float64)
    for item in shadow.candidates.items:
        if item.role in ("constant", "result") and not item.parents and np.prod(item.shape) == weight.size:
            array = as_real(item.read())
            for other in (array.reshape(len(weight), -1)[0], array.reshape(-1, len(weight))[:, 0]):
                scale = float(other @ row) / (float(other @ other) or 1.0)
                close = 0.1 if is_exact(item.dtype) else 4e-3
                if np.linalg.norm(other * scale - row) <= close * np.linalg.norm(row):
                    return True
    return False
