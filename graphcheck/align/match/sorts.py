"""Finds the partner of a result that a sort put in order.

Among ties, two right orders look unrelated, so no sample shortlists such a partner.
"""

from __future__ import annotations

import math

import numpy as np

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.judging import judge_pair
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.state import Row, ShadowState
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors import ties
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Op


def row_despite_ties(state: ShadowState, value: Value, array: np.ndarray) -> Row | None:
    """Return a row for a sort's result, or for indices that a sort put in order; None for any other value."""
    step = value.step
    if step is None:
        return None
    if kinds.leaves_ties_open(step):
        return _row_of_sort(state, value, array)
    if step.name == "index" and array.ndim == 1 and is_exact(array.dtype):
        sort = step.inputs[-1].step
        if sort is not None and kinds.leaves_ties_open(sort):
            return _row_of_sorted_indices(state, value, array, keys=sort.outputs[0])
    return None


def _row_of_sort(state: ShadowState, value: Value, array: np.ndarray) -> Row | None:
    """Return the row that pairs a sort with the candidate's sort of the same operand, if they agree."""
    catalog = state.catalog
    readers = _near_readers(catalog, state.roots(value))
    for index in sorted(readers, key=lambda index: (catalog.claimed(index), index)):
        item = catalog.items[index]
        is_alike = item.shape == array.shape and is_exact(item.dtype) == is_exact(array.dtype)
        if Op.SORTS in item.kind and is_alike:
            partner = Partner(index, array.shape)
            verdict = judge_pair(state, value, array, partner, calibrate_below=math.inf)
            if verdict.passed:
                return Row(value, partner, verdict)
    return None


def _near_readers(catalog: Catalog, families: frozenset[int]) -> set[int]:
    """Return the tensors that are one or two nodes on from these families: fp16 is widened before a sort."""
    direct: set[int] = set()
    for family in families:
        for member in catalog.members[family]:
            direct.update(catalog.children[member])
    readers = set(direct)
    for reader in direct:
        readers.update(catalog.children[reader])
    return readers


def _row_of_sorted_indices(state: ShadowState, value: Value, array: np.ndarray, keys: Value) -> Row | None:
    """Return a row for indices in the order of `keys`, where the graph sorts inside a node such as NMS."""
    sorted_keys = Replay(state.given).get(keys)
    if sorted_keys is None or sorted_keys.shape != array.shape:
        return None
    if len(sorted_keys.unique()) == len(sorted_keys):
        return None  # without ties there is one right order, which samples find
    catalog = state.catalog
    for index in reversed(range(len(catalog.items))):
        item = catalog.items[index]
        if item.role == "result" and item.shape == array.shape and is_exact(item.dtype):
            partner = Partner(index, array.shape)
            if ties.same_but_for_ties(sampling.plain(sorted_keys), array, catalog.read(partner)):
                return Row(value, partner, Judgement(0.0, 0.0, passed=True, excuse="tie"))
    return None
