"""Evidence from the weights themselves, for faults that sit too close together to confirm each other."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.folding import others_are_constant
from graphcheck.align.match.partner import Partner, ProposedPair
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import as_real, is_exact
from graphcheck.tensors.trace import Op

_AFFINE_STEPS = ("batch_norm", "add", "mul")  # as their names end
_UNLIKE = 0.2  # one less the cosine: results of one matrix are far closer, unrelated ones near 1
_ROUNDED = 4e-3  # how far a row's direction moves when it is stored in bf16
_QUANTIZED = 0.1  # and on a grid that another row's range set
_FEWEST_TO_CENTRE = 3  # less their means, all shorter rows are multiples of each other


class _ReferenceProduct(NamedTuple):
    """A step that multiplies by one weight."""

    step: Step
    matrix: Value


class _GraphProduct(NamedTuple):
    """A node that multiplies by one weight, by the indices of its tensors."""

    result: int
    matrix: int


def leaves_of(step: Step) -> list[Value]:
    """Return the parameters and buffers that a step reads, directly or through views."""
    leaves = []
    for value in step.inputs:
        while value.step is not None and value.step.moves and value.step.inputs and not value.dynamic:
            value = value.step.inputs[0]
        if value.step is None and value.name and not value.dynamic:
            leaves.append(value)
    return leaves


def matrix_of(step: Step) -> Value | None:
    """Return the one weight matrix or kernel of a product; None for any other step."""
    if not kinds.is_product(step) or kinds.is_recurrent(step):
        return None
    matrices = [value for value in leaves_of(step) if len(value.shape) > 1 and not value.opaque]
    return matrices[0] if len(matrices) == 1 else None


def same_up_to_scale(weight: np.ndarray, constant: np.ndarray, rows: int | None = None) -> bool:
    """Say whether a graph's constant has the directions of a weight's rows, or of its first few `rows`.

    Folding a norm, transposing and quantizing all keep those directions.
    """
    row_count = len(weight)
    is_quantized = is_exact(constant.dtype)
    centred = is_quantized or bool(rows)  # a zero point shifts a row
    limit = _QUANTIZED if is_quantized else _ROUNDED
    expected = _as_float_rows(as_real(weight).reshape(row_count, -1)[:rows], centred=centred)
    as_stored = constant.reshape(row_count, -1)[:rows]
    transposed = constant.reshape(-1, row_count)[:, :rows].T
    for arranged in (as_stored, transposed):
        actual = _as_float_rows(as_real(arranged), centred=centred)
        with np.errstate(all="ignore"):
            best_scales = np.nan_to_num((expected * actual).sum(1) / (actual * actual).sum(1))
            if np.linalg.norm(actual * best_scales[:, None] - expected) <= limit * np.linalg.norm(expected):
                return True
    return False


def is_a_copy(constant: np.ndarray, matrix: Value, *, after_a_norm: bool, rows: int | None = None) -> bool:
    """Say whether a constant is a weight, but for what folding does. A norm before it scales its columns."""
    weight = sampling.plain(matrix.data)
    if same_up_to_scale(weight, constant, rows):
        return True
    if not after_a_norm or weight.ndim != 2 or constant.size != weight.size:
        return False
    return same_up_to_scale(weight.T, constant, rows)


def _follows_a_lone_norm(shadow: Shadow, product: Step) -> bool:
    """Say whether a product reads a norm that has no partner, as one whose weights were folded into it."""
    operands = [operand for operand in product.inputs if operand.dynamic]
    steps = [step for step in shadow.span(*operands) if step.outputs[0].dynamic and not step.moves]
    return bool(steps) and bool(leaves_of(steps[-1])) and not kinds.is_product(steps[-1])


def cleared_products(shadow: Shadow, steps: list[Step], partner: Partner) -> list[Step]:
    """Return the products of a span whose results the candidate has too, but for one factor.

    If it has them all so, one of the factors is the fault, and nothing says which; unless they are equal,
    as are the halves of an attention's scale in its queries and keys.
    """
    nodes = _graph_products(shadow.catalog, partner.index)
    factors = {product.step: _factor_of(shadow, product, nodes) for product in _reference_products(steps)}
    found = {step: factor for step, factor in factors.items() if factor is not None}
    are_equal = len(found) > 1 and np.ptp(list(found.values())) <= _ROUNDED * max(map(abs, found.values()))
    return list(found) if len(found) < len(factors) or are_equal else []


def _has_a_moved_scale(shadow: Shadow, products: list[_ReferenceProduct], nodes: list[_GraphProduct]) -> bool:
    """Say whether the candidate has a multiple of a product's result, as where it folds an attention's scale.

    Its siblings' results may then be multiples too, and the reference cannot go on from those.
    """
    factors = [_factor_of(shadow, product, nodes) for product in products]
    return any(factor is not None and abs(factor - 1) > shadow.gate for factor in factors)


def _factor_of(shadow: Shadow, product: _ReferenceProduct, nodes: list[_GraphProduct]) -> float | None:
    """Return the factor by which one of the nodes gives a product's result; None if none does."""
    if shadow.tolerance.policy.bits:  # a grid's noise would hide any difference
        return None
    value = product.step.outputs[0]
    array = own_value(shadow.given, value)
    if array is None:
        return None
    expected = sampling.glimpse(array)
    for node in nodes:
        if shadow.catalog.fits(node.result, value.shape):
            actual = sampling.glimpse(shadow.catalog.read(Partner(node.result, value.shape)))
            factor = float(expected @ actual) / (float(expected @ expected) or 1.0)
            if factor and np.linalg.norm(actual - factor * expected) <= _ROUNDED * np.linalg.norm(actual):
                return factor
    return None


def _as_float_rows(rows: np.ndarray, *, centred: bool) -> np.ndarray:
    """Return rows in float64; if `centred`, and they are long enough, each less its mean."""
    rows = rows.astype(np.float64)
    if centred and rows.shape[1] >= _FEWEST_TO_CENTRE:
        return rows - rows.mean(1, keepdims=True)
    return rows


def first_wrong_product(shadow: Shadow, row: Row) -> ProposedPair | None:
    """Return the first product of a failing span that has several, with its partner, if its weights differ.

    Both sides must have the same products in the same order, which exporters keep.
    """
    catalog = shadow.catalog
    products = _reference_products(shadow.span(row.value))
    if len(products) < 2:
        return None
    nodes = _graph_products(catalog, row.partner.index)
    sizes = [product.matrix.size for product in products]
    sizes_in_graph = [math.prod(catalog.items[node.matrix].shape) for node in nodes]
    if sizes != sizes_in_graph:
        return None

    if _has_a_moved_scale(shadow, products, nodes):
        return None

    matrix = products[0].matrix
    after_a_norm = _follows_a_lone_norm(shadow, products[0].step)
    copies = [
        node
        for node, size in zip(nodes, sizes, strict=True)
        if size == matrix.size
        and is_a_copy(catalog.items[node.matrix].read(), matrix, after_a_norm=after_a_norm)
    ]
    # A converter that folds a norm into its readers, such as queries and keys, may put those in any order.
    is_reordered = after_a_norm and bool(copies) and _read_the_same(catalog, copies[0], nodes[0])
    pair = _pair_past_scales(catalog, products[0], copies[0] if is_reordered else nodes[0])
    if not shadow.seeks_partner(pair.value) or pair.value is row.value:
        return None
    if not catalog.fits(pair.partner.index, pair.partner.shape):
        return None
    if not is_reordered and nodes[0] not in copies:
        return pair
    # A square matrix looks the same when it is wrongly transposed; its result does not. But after an
    # attention without a partner, the result may be unlike for its operand's sake.
    is_square = len(matrix.shape) == 2 and matrix.shape[0] == matrix.shape[1]
    is_first_of_all = kinds.count_products(shadow.span(pair.value)) == 1
    if is_square and is_first_of_all and _results_are_unlike(shadow, pair):
        return pair
    return None


def _reference_products(steps: list[Step]) -> list[_ReferenceProduct]:
    """Return those of the steps that multiply by one weight."""
    products = []
    for step in steps:
        matrix = matrix_of(step)
        if matrix is not None:
            products.append(_ReferenceProduct(step, matrix))
    return products


def _graph_products(catalog: Catalog, index: int) -> list[_GraphProduct]:
    """Return the nodes of a tensor's span that multiply by a constant, each with the first that it reads."""
    products = []
    for result in catalog.span(index).inside:
        if Op.PRODUCT not in catalog.items[result].kind:
            continue
        for parent in catalog.parents[result]:
            source = catalog.family[parent]
            if catalog.items[source].role == "constant" and len(catalog.items[source].shape) > 1:
                products.append(_GraphProduct(result, matrix=source))
                break
    return products


def _read_the_same(catalog: Catalog, one: _GraphProduct, other: _GraphProduct) -> bool:
    return catalog.family[catalog.parents[one.result][0]] == catalog.family[catalog.parents[other.result][0]]


def _pair_past_scales(catalog: Catalog, product: _ReferenceProduct, node: _GraphProduct) -> ProposedPair:
    """Return both sides' results after the scales and shifts that follow a product, as one may fold them."""
    value = product.step.outputs[0]
    while len(value.users) == 1 and _is_affine(value.users[0], value):
        value = value.users[0].outputs[0]
    index = node.result
    later = catalog.after_scale(index)
    while later is not None:
        index = later
        later = catalog.after_scale(index)
    return ProposedPair(value, Partner(index, value.shape))


def _is_affine(step: Step, operand: Value) -> bool:
    """Say whether a step scales or shifts an operand by constants."""
    return others_are_constant(step, operand) and step.name.endswith(_AFFINE_STEPS)


def _results_are_unlike(shadow: Shadow, pair: ProposedPair) -> bool:
    """Say whether the samples of a pair point in directions too far apart to come from one matrix."""
    array = own_value(shadow.given, pair.value)
    if array is None:
        return False
    expected = sampling.glimpse(array)
    actual = sampling.glimpse(shadow.catalog.read(pair.partner))
    lengths = float(np.linalg.norm(expected) * np.linalg.norm(actual)) or 1.0
    cosine = abs(float(expected @ actual)) / lengths
    return 1 - cosine > _UNLIKE
