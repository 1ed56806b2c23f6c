"""Finds out whether a failing row's step is innocent, and one of its operands is the real culprit.

Each operand in turn is supposed to be one of the tensors that the candidate's nodes read or made on the way.
If the row then agrees, its step is right: the candidate only gave it something else to work on.
"""

from __future__ import annotations

import math

import numpy as np

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.partner import Partner, ProposedPair
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search.resemblance import as_resized
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.trace import Op

# Each pairing costs a replay of the span, so only the latest few of each sort are tried.
_MOST_VIEWS = 24
_MOST_OPERANDS = 12
_MOST_PARTNERS = 12  # for one view or operand
_MOST_NARROWED = 8  # products, or two blocks; each step back replays all that lies before it


def wrong_operand(shadow: Shadow, row: Row) -> ProposedPair | None:
    """Return an operand, and a tensor that differs from it, with which a failing row agrees.

    Then the candidate rearranged the operand wrongly, or did work where torch did none.
    """
    pair = _mending_pair(shadow, row, agreeing=False)
    if pair is None or pair.value in shadow.rows:
        return pair
    # The operand may itself be wrong only for an operand's sake.
    is_worth_narrowing = 0 < kinds.count_products(shadow.span(pair.value)) <= _MOST_NARROWED
    if not is_worth_narrowing:
        return pair
    return wrong_operand(shadow, Row(pair.value, pair.partner, row.verdict)) or pair


def rounded_operand(shadow: Shadow, row: Row) -> ProposedPair | None:
    """Return an operand, and an agreeing copy such as its quantized one, with which a failing row agrees."""
    return _mending_pair(shadow, row, agreeing=True)


def _mending_pair(shadow: Shadow, row: Row, *, agreeing: bool) -> ProposedPair | None:
    """Return the first replacement that mends a row, among those that are `agreeing` with their operand."""
    if not shadow.catalog.has_graph:
        return None
    operand_ceiling = shadow.gate if agreeing else 0.0
    row_ceiling = math.inf if agreeing else shadow.gate
    steps, starts = span([row.value], shadow.given)
    pool = tensors_on_the_way(shadow.catalog, row, steps)
    for operand in _replaceable_values(shadow, row, steps, starts, pool):
        if operand.opaque:
            continue
        tensor = Replay(shadow.given).get(operand)
        if tensor is None:
            continue
        array = sampling.plain(tensor)
        order = shadow.rows[operand].partner.order if operand in shadow.rows else None
        for partner in _replacements(shadow.catalog, row, array, pool, order):
            verdict = shadow.judge(operand, array, partner, calibrate_below=operand_ceiling)
            if verdict.passed != agreeing:
                continue
            pair = ProposedPair(operand, partner)
            if agrees_supposing(shadow, row, pair, calibrate_below=row_ceiling):
                return _traced_back(shadow, pair)
    return None


def tensors_on_the_way(catalog: Catalog, row: Row, steps: list[Step]) -> list[int]:
    """Return what the nodes of a row's span made and read, constants aside.

    The partner's own family is left out too, unless the reference only moved elements in this span.
    """
    inside, starts = catalog.span(row.partner.index)
    pool = [index for index in inside + starts if catalog.items[index].role != "constant"]
    if all(step.moves for step in steps):
        return pool
    own_family = catalog.family[row.partner.index]
    return [index for index in pool if catalog.family[index] != own_family]


def _replaceable_values(
    shadow: Shadow, row: Row, steps: list[Step], starts: list[Value], pool: list[int]
) -> list[Value]:
    """Return the values of a row's span to try: its views and then its operands, latest first."""
    views = []
    for step in steps:
        if not step.moves:
            continue
        for view in step.outputs:
            if view.dynamic and view in shadow.live and view is not row.value:
                views.append(view)
    operands = _supplied_constants(shadow.catalog, steps, pool)
    operands += [value for value in starts if value.dynamic]
    return [*reversed(views[-_MOST_VIEWS:]), *reversed(operands[-_MOST_OPERANDS:])]


def _supplied_constants(catalog: Catalog, steps: list[Step], pool: list[int]) -> list[Value]:
    """Return what these steps make without any input, such as positions, if the hook may stand for it."""
    supplied = [
        index for index in pool if Op.SUPPLIED in catalog.items[index].kind and not catalog.parents[index]
    ]
    constants = []
    for step in steps:
        for value in step.outputs:
            if not value.dynamic and any(catalog.fits(index, value.shape) for index in supplied):
                constants.append(value)
    return constants


def _replacements(
    catalog: Catalog, row: Row, array: np.ndarray, pool: list[int], order: sampling.Order
) -> list[Partner]:
    """Return the tensors to try for an operand, latest first; for a wrong shape, resized ones come first.

    Where the operand's own partner has its axes in another `order`, they are tried in that one too.
    """
    partners = [Partner(index, array.shape) for index in pool if catalog.fits(index, array.shape)]
    reordered = [Partner(partner.index, partner.shape, order) for partner in partners]
    if row.kind == "shape":
        resized = [as_resized(catalog, index, array, order) for index in pool]
        partners += [partner for partner in resized if partner]
    tried = list(reversed(partners[-_MOST_PARTNERS:]))
    if order:
        tried += reversed(reordered[-_MOST_PARTNERS:])
    return tried


def agrees_supposing(shadow: Shadow, row: Row, pair: ProposedPair, *, calibrate_below: float) -> bool:
    """Say whether a row agrees when one value of its span is replaced."""
    with shadow.supposing(pair.value, pair.partner):
        array = own_value(shadow.given, row.value)
        if array is None or array.shape != row.partner.shape:
            return False
        return shadow.judge(row.value, array, row.partner, calibrate_below=calibrate_below).passed


def _traced_back(shadow: Shadow, pair: ProposedPair) -> ProposedPair:
    """Return the earliest pair to blame: a view that is wrong only because its source is passes it back."""
    while True:
        earlier = _pair_of_source(shadow, pair)
        if earlier is None:
            return pair
        pair = earlier


def _pair_of_source(shadow: Shadow, pair: ProposedPair) -> ProposedPair | None:
    """Return what a lone view is a view of, with the tensor from which the same view gives its partner."""
    view = pair.value
    if view in shadow.rows or view.step is None or not view.step.moves or not view.step.inputs:
        return None
    source = view.step.inputs[0]
    tensor = Replay(shadow.given).get(source)
    if tensor is None:
        return None
    catalog = shadow.catalog
    shape = sampling.plain(tensor).shape
    wanted = catalog.read(pair.partner)
    for index in catalog.span(pair.partner.index).inside:
        if not catalog.fits(index, shape):
            continue
        partner = Partner(index, shape)
        with shadow.supposing(source, partner):
            viewed = Replay(shadow.given).get(view)
        if viewed is not None and np.array_equal(sampling.plain(viewed), wanted):
            return ProposedPair(source, partner)
    return None
