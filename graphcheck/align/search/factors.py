"""Finds a fault that spoils both factors of a product, as a wrong rotation does queries and keys.

Neither factor is borne out alone, so the search only finds the product's row. If that row agrees once both
are replaced by what the candidate's product reads, the product is innocent.
"""

from __future__ import annotations

import itertools

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.partner import Partner, ProposedPair
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search.operands import agrees_supposing, tensors_on_the_way
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.trace import Op

_MOST_FOR_A_FACTOR = 6  # the partners of two factors are tried in every combination


def first_of_two_wrong(shadow: Shadow, row: Row) -> ProposedPair | None:
    """Return one factor of a product, if the row agrees once both are replaced."""
    catalog = shadow.catalog
    factors = _two_lone_factors(shadow, row) if catalog.has_graph else None
    if factors is None:
        return None
    pool = tensors_on_the_way(catalog, row, shadow.span(row.value))
    read_by_products = [index for index in pool if _feeds_a_product(catalog, index)]
    firsts, seconds = (_differing_pairs(shadow, factor, read_by_products) for factor in factors)
    for first, second in itertools.product(firsts, seconds):
        if catalog.family[first.partner.index] == catalog.family[second.partner.index]:
            continue
        with shadow.supposing(second.value, second.partner):
            if agrees_supposing(shadow, row, first, calibrate_below=shadow.gate):
                return first
    return None


def _two_lone_factors(shadow: Shadow, row: Row) -> list[Value] | None:
    """Return the results that a span's first product of two such reads, seen through their views."""
    for step in shadow.span(row.value):
        if not kinds.is_product(step):
            continue
        factors = []
        for operand in step.inputs:
            while operand not in shadow.rows and operand.step and operand.step.moves and operand.step.inputs:
                operand = operand.step.inputs[0]
            if operand.dynamic and shadow.seeks_partner(operand) and operand not in factors:
                factors.append(operand)
        if len(factors) >= 2:
            return factors[:2]
    return None


def _feeds_a_product(catalog: Catalog, index: int) -> bool:
    """Say whether a product reads a tensor, as it is or after it is scaled, repeated or moved."""
    for child in catalog.children[index]:
        kind = catalog.items[child].kind
        if kind & (Op.PRODUCT | Op.ATTENDS):
            return True
        only_passes_it_on = bool(kind & (Op.REARRANGES | Op.EXPANDS | Op.AFFINE))
        if only_passes_it_on and _varying_parents(catalog, child) == 1 and _feeds_a_product(catalog, child):
            return True
    return False


def _varying_parents(catalog: Catalog, index: int) -> int:
    return sum(catalog.trace.varies(catalog.items[parent]) for parent in catalog.parents[index])


def _differing_pairs(shadow: Shadow, value: Value, pool: list[int]) -> list[ProposedPair]:
    """Return a value with each of the last few tensors that have its very shape and other elements."""
    tensor = Replay(shadow.given).get(value)
    if tensor is None:
        return []
    array = sampling.plain(tensor)
    pairs = []
    for index in pool:
        if shadow.catalog.items[index].shape != array.shape or not shadow.catalog.fits(index, array.shape):
            continue
        partner = Partner(index, array.shape)
        if not shadow.judge(value, array, partner).passed:
            pairs.append(ProposedPair(value, partner))
    return pairs[-_MOST_FOR_A_FACTOR:]
