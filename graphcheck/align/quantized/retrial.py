"""Runs the candidate's failing layers again on the plain run's operands, for which they were calibrated.

`match.drift` tells drift from a wrong grid by rounding the reference's own values. That cannot reach a grid
inside one of the reference's ops, such as that of an attention's scores, or of a product before its bias.
There the candidate itself is asked. A QOperator file has no float operands to replace, so it cannot be asked,
and such drift stays a finding in it.

The invariant: a row is cleared only if the candidate's own nodes, given the model's own operands, make the
model's result within that span's limit.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from graphcheck.align.match import judging, limits
from graphcheck.align.match.partner import Partner, read_as
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.span import Span
from graphcheck.align.match.span_grids import SpanGrids
from graphcheck.align.match.state import Row
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.trace import Trace

_MOST_RUNS = 3  # a row that reads another's result needs another run: two for a chain, three with a skip


@dataclass
class _Run:
    """Some rows that one run of the candidate can try together."""

    spans: dict[Row, Span] = field(default_factory=dict)
    pins: dict[str, np.ndarray] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)  # in those rows; a pinned tensor is not computed again


def drifted_rows(shadow: Shadow) -> set[Row]:
    """Return the failing rows with inner grids that agree once they are given the plain run's operands."""
    catalog = shadow.catalog
    runs = [_Run() for _ in range(_MOST_RUNS)]
    for row in shadow.faults:
        span = _span_with_inner_grids(shadow, row)
        if span is None:
            continue
        plain_span = _from_plain_operands(shadow, span)
        pins = _pins_for(shadow, plain_span)
        if not pins:
            continue
        computed = {catalog.items[index].name for index in catalog.span(row.partner.index).inside} - set(pins)
        for run in runs:
            if run.computed.isdisjoint(pins) and computed.isdisjoint(run.pins):
                run.spans[row] = plain_span
                run.pins |= pins
                run.computed |= computed
                break

    drifted = set()
    for run in runs:
        trace = catalog.trace.run_on(run.pins) if run.pins else None
        for row, span in run.spans.items():
            if trace is not None and _agrees(trace, span, row.partner, shadow.gate):
                drifted.add(row)
    return drifted


def _span_with_inner_grids(shadow: Shadow, row: Row) -> Span | None:
    """Return the span of a row, if it has grids that no replay of the reference can round to."""
    if row.kind != "value":
        return None
    span = judging.span_of(shadow, row.value, row.partner)
    return span if span.policy.grid and SpanGrids(shadow, span, row.partner).inner else None


def _from_plain_operands(shadow: Shadow, span: Span) -> Span:
    """Return the same steps, starting from what the plain run has for each adopted activation."""
    activations = [operand for operand in span.given if operand.dynamic]
    tensors = dict(zip(activations, shadow.plain_run.get_all(activations), strict=True))
    plain = {operand: functools.partial(tensors.get, operand) for operand in activations}
    return Span(span.value, span.steps, span.given | plain, span.policy, span.tolerance)


def _pins_for(shadow: Shadow, span: Span) -> dict[str, np.ndarray] | None:
    """Return a span's float operands by the candidate's names; None if it does not take one of them."""
    pins = {}
    for operand, read in span.given.items():
        if not (operand.dynamic and operand.dtype.is_floating_point and operand.step):
            continue
        tensor = read()
        index = _replaceable_source(shadow, operand)
        if tensor is None or index is None:
            return None
        item = shadow.catalog.items[index]
        array = sampling.plain(tensor)
        order = shadow.rows[operand].partner.order
        if array.shape != shadow.rows[operand].partner.shape:
            return None
        pins[item.name] = (array.transpose(order) if order else array).reshape(item.shape).astype(item.dtype)
    return pins


def _replaceable_source(shadow: Shadow, operand: Value) -> int | None:
    """Return the float tensor from which all readers get an operand, if its elements lie as the partner's."""
    catalog = shadow.catalog
    partner = shadow.rows[operand].partner
    index = catalog.family[partner.index]
    if not np.array_equal(catalog.items[index].read().ravel(), catalog.items[partner.index].read().ravel()):
        return None
    if index in shadow.grids:  # integers, as after a ReLU that is folded into their range
        index = shadow.grids[index].source
    return index if catalog.items[index].replaceable else None


def _agrees(trace: Trace, span: Span, partner: Partner, gate: float) -> bool:
    """Say whether a span's result agrees with its partner in another run of the candidate."""
    tensor = Replay(span.given).get(span.value)
    if tensor is None:
        return False
    expected = sampling.plain(tensor)
    item = trace.tensors[partner.index]
    if expected.shape != partner.shape or np.prod(item.shape) != expected.size:
        return False
    actual = read_as(item, partner.shape, partner.order)
    return limits.judge_span(span, expected, actual, calibrate_below=gate).passed
