"""Chooses the rows of an alignment that a report shows, and describes each as a layer."""

from __future__ import annotations

import math

from graphcheck.align import blame
from graphcheck.align.match.incomparable import why_incomparable
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search import weights
from graphcheck.reference import sampling
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Step, Value
from graphcheck.results import Excuse, Layer, Picture
from graphcheck.tensors.convert import dtype_name
from graphcheck.verdict.excuses import NEAR_TIE


def rows_worth_showing(shadow: Shadow) -> list[Row]:
    """Return the rows that fail or that stand for a layer, in execution order. An input is neither."""
    shown = []
    for row in sorted(shadow.rows.values(), key=lambda row: row.value.index):
        if row.value.step is None:
            continue
        if not row.verdict.passed or _steps_of_layer(shadow, row.value):
            shown.append(row)
    return shown


def layer_of(shadow: Shadow, row: Row, *, pictures: bool) -> Layer:
    """Describe a row for the report."""
    value = row.value
    verdict = row.verdict
    steps = blame.busy_steps(shadow, value)
    likeliest = blame.likeliest_first(steps)[0] if steps else None
    item = shadow.catalog.items[row.partner.index]
    return Layer(
        modules=blame.modules_of(_steps_of_layer(shadow, value) or steps),
        value=item.name,
        error=verdict.error,
        limit=verdict.limit,
        inherited=_inherited_error(shadow, row),
        op=likeliest.op if likeliest else None,
        source=likeliest.site.source if likeliest else None,
        ops=list(dict.fromkeys(step.op for step in steps)),
        sources=list(dict.fromkeys(step.site.source for step in steps if step.site.source)),
        shape=blame.known_shape(value),
        dtype=dtype_name(item.dtype),
        provider=item.provider,
        picture=_picture_of_own_error(shadow, row) if pictures else None,
        nodes=blame.nodes_of(shadow, row.partner),
        excuse=Excuse(NEAR_TIE, amount=verdict.flipped, most=None) if verdict.flipped else None,
        incomparable=why_incomparable(shadow, row),
    )


def _steps_of_layer(shadow: Shadow, value: Value) -> list[Step]:
    """Return the steps of a value's span that compute something from the input or from a weight.

    A constant that needs no weight, such as a mask, is part of no layer.
    """
    computing = [step for step in shadow.span(value) if not step.moves]
    return [step for step in computing if step.outputs[0].dynamic or weights.leaves_of(step)]


def _inherited_error(shadow: Shadow, row: Row) -> float | None:
    """Estimate how far the candidate's tensor is from the plain reference run, from the sampled elements."""
    value = row.value
    real_size = 2 * value.size if value.dtype.is_complex else value.size
    if value.glimpse is None or value.random or math.prod(row.partner.shape) != real_size:
        return None
    sample = shadow.catalog.glimpse(row.partner)
    may_have_nan = bool(value.glimpse[sample == 0].any())  # a sample has 0 for it
    if may_have_nan and sampling.lost_to_nan(value.glimpse, shadow.catalog.read(row.partner)):
        return math.inf
    return float(sampling.distances(sample[None], value.glimpse)[0])


def _picture_of_own_error(shadow: Shadow, row: Row) -> Picture | None:
    """Draw the candidate's tensor beside what the reference computes from the same operands."""
    value = row.value
    expected = own_value(shadow.given, value)
    actual = shadow.catalog.read(row.partner)
    if expected is None or expected.shape != actual.shape:
        return None
    return blame.picture_of(value, expected, actual)
