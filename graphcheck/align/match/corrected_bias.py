"""Tells a wrong bias from one that a quantizer has corrected.

The idea: rounding a product's operands shifts the mean of each channel, and quantizers take that shift out of
the bias. Where the bias is added by a step of its own, that step then differs although it computes in floats.

The invariant: a correction is a part of what the product lost. So the sum may differ by no more than its
operand did, and only where that operand is a quantized product.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.span import Span
from graphcheck.align.match.state import ShadowState
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Op


def judge_correction(
    state: ShadowState, span: Span, expected: np.ndarray, verdict: Judgement
) -> Judgement | None:
    """Return the verdict of a pair that a corrected bias may have put over its limit; None for any other."""
    busy = [step for step in span.steps if not step.moves and step.outputs[0].dynamic]
    operands = [operand for operand in span.given if operand.dynamic]
    if len(busy) != 1 or busy[0].name != "add" or len(operands) != 1 or operands[0] not in state.rows:
        return None
    product = state.rows[operands[0]]
    catalog = state.catalog
    is_quantized_product = (
        Op.PRODUCT | Op.QUANTIZED in catalog.items[catalog.family[product.partner.index]].kind
    )
    if not is_quantized_product or not product.verdict.passed:
        return None

    lost = product.verdict.error * np.linalg.norm(as_real(catalog.read(product.partner)))
    limit = float(lost / (np.linalg.norm(as_real(expected)) or 1.0))
    return dataclasses.replace(verdict, limit=limit, passed=True) if verdict.error <= limit else None
