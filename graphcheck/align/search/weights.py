"""Evidence from the weights themselves, for faults that sit too close together to confirm each other."""

from __future__ import annotations

import math

import numpy as np

from graphcheck.align.match.catalog import Catalog, Partner
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import as_real, is_exact
from graphcheck.tensors.trace import Op

_AFFINE_STEPS = ("batch_norm", "add", "mul")
_UNLIKE = 0.2  # one less the cosine: results of one matrix are far closer, unrelated ones near 1
# How far a row's direction moves when it is stored in bf16, and on a grid that another row's range set.
_ROUNDED, _QUANTIZED = 4e-3, 0.1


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
    """Return the one weight matrix or kernel of a product."""
    found = [value for value in leaves_of(step) if len(value.shape) > 1 and not value.opaque]
    plain = kinds.is_product(step) and not kinds.is_recurrent(step)
    return found[0] if plain and len(found) == 1 else None


def same_up_to_scale(ours: np.ndarray, theirs: np.ndarray, rows: int | None = None) -> bool:
    """Compare the directions of the first rows, which folding a norm, transposing or quantizing keeps."""
    count = len(ours)
    left = as_real(ours).reshape(count, -1)[:rows].astype(np.float64)
    close = _QUANTIZED if is_exact(theirs.dtype) else _ROUNDED
    for right in (theirs.reshape(count, -1)[:rows], theirs.reshape(-1, count)[:, :rows].T):
        right = as_real(right).astype(np.float64)
        if is_exact(theirs.dtype) or rows:  # a zero point shifts a row
            left, right = (x - x.mean(1, keepdims=True) * (x.shape[1] > 2) for x in (left, right))
        with np.errstate(all="ignore"):
            scale = np.nan_to_num((left * right).sum(1) / (right * right).sum(1))[:, None]
            if np.linalg.norm(right * scale - left) <= close * np.linalg.norm(left):
                return True
    return False


def first_wrong_product(shadow: Shadow, row: Row) -> tuple[Value, Partner] | None:
    """In a failing span of several products, find the first one whose weights differ, and its partner.

    Both sides must have the same products in the same order, which exporters keep.
    """
    catalog = shadow.catalog
    ours = [(step, matrix) for step in shadow.span(row.value) if (matrix := matrix_of(step))]
    nodes = [i for i in catalog.span(row.partner.index)[0] if Op.PRODUCT in catalog.items[i].kind]
    theirs = [(i, found) for i in nodes if (found := _constant_matrix(catalog, i)) is not None]
    sizes = [math.prod(catalog.items[matrix].shape) for _, matrix in theirs]
    if len(ours) < 2 or [matrix.size for _, matrix in ours] != sizes:
        return None
    (step, matrix), (index, stored) = ours[0], theirs[0]
    same = same_up_to_scale(sampling.plain(matrix.data), catalog.items[stored].read())
    value = step.outputs[0]
    while len(value.users) == 1 and _is_affine(value.users[0], value):
        value = value.users[0].outputs[0]
    while (later := catalog.scaled(index)) is not None:
        index = later
    shape = value.shape
    fits = shadow.seeks_partner(value) and value is not row.value and catalog.fits(index, shape)
    if fits and same:  # a square matrix looks the same when it is wrongly transposed; its result does not
        own = own_value(shadow.given, value)
        gap = 0.0 if own is None else _unlikeness(own, catalog.read(Partner(index, shape)))
        fits = len(matrix.shape) == 2 and matrix.shape[0] == matrix.shape[1] and gap > _UNLIKE
    return (value, Partner(index, shape)) if fits else None


def _unlikeness(ours: np.ndarray, theirs: np.ndarray) -> float:
    left, right = sampling.glimpse(ours), sampling.glimpse(theirs)
    return 1 - abs(float(left @ right)) / (float(np.linalg.norm(left) * np.linalg.norm(right)) or 1.0)


def _constant_matrix(catalog: Catalog, index: int) -> int | None:
    items = catalog.items
    found = [catalog.family[parent] for parent in catalog.parents[index]]
    return next((i for i in found if items[i].role == "constant" and len(items[i].shape) > 1), None)


def _is_affine(step: Step, operand: Value) -> bool:
    alone = all(value is operand or not value.dynamic for value in step.inputs)
    return alone and any(step.name.endswith(name) for name in _AFFINE_STEPS)
