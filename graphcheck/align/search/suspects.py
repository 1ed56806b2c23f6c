"""Who a result without a partner might be, and whether one of its operands is the real culprit."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.align.match.catalog import Catalog, Partner, Shape
from graphcheck.align.match.shadow import SMALLEST_TELLING, Row, Shadow
from graphcheck.align.search import random_ops, trial
from graphcheck.precision import FP16
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Step, Value, descendants, span
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Op

NEAR = 0.3  # unrelated tensors lie 1.4 apart, and still 0.8 after a ReLU
CLOSE = 0.05  # so close a pair is no accident, even where its elements are few or share an offset
_SAME_ELEMENT = 1e-2  # elements that a sparse fault spared agree this well at any float precision
_SPARED = 0.6  # clearly more than half, as a ReLU or an abs leaves half of its operand unchanged
_WILD = 10  # times the reference away: more likely an unscaled intermediate than the result
_FEW, _MOST = 4, 12  # suspects of one sort, and in all; each costs a trial
_LONGEST_DROPPED = 48  # steps: a whole branch goes with the sum that read it
_HELD = 8  # results kept from one search to the next, which mostly reads the last few


@dataclass(frozen=True)
class Suspect:
    """A possible partner that does not agree."""

    partner: Partner
    gap: float  # between their samples
    near: bool


def suspects_for(shadow: Shadow, value: Value, replay: Replay, unsettled: bool) -> tuple[list[Suspect], Any]:
    """Return the suspects for a value, likeliest first, and the value itself if there are any."""
    catalog = shadow.catalog
    steps = shadow.span(value)
    roots = shadow.roots(value)
    drawn = any(step.draws for step in steps)
    front = catalog.frontier(roots) if roots or (value.dynamic and not catalog.has_graph) else []
    reachable = _in_their_roles(catalog, front, value, steps)
    if len(reachable) < len(front) and all(catalog.items[i].role == "input" for i in reachable):
        return [], None
    front = [*(random_ops.sources(catalog) if drawn else ()), *reachable]
    if catalog.has_graph and _is_folded(value, [catalog.items[i].kind for i in front[:_FEW]]):
        return [], None
    shape = value.shape + (2,) * value.dtype.is_complex
    # The candidate may have dropped the step, and gone on with its operand.
    skipped = [m for root in sorted(roots, reverse=True) for m in catalog.members[root][::-1][:_FEW]]
    skipped *= unsettled and len(steps) <= _LONGEST_DROPPED
    if value.dynamic:
        hopeful = value.size > 0 and (unsettled or any(catalog.fits(i, shape) for i in front))
    else:
        hopeful = value.dtype.is_floating_point and value.size >= SMALLEST_TELLING
    if not hopeful:
        return [], None
    tensor = replay.get(value)
    if tensor is None:
        return [], None
    replay.held[value] = tensor
    while len(replay.held) > _HELD:
        del replay.held[next(iter(replay.held))]
    array = sampling.plain(tensor)
    if not value.dynamic:
        return _constant_suspects(shadow, value, array)[:_FEW], tensor
    if not is_exact(array.dtype) and not drawn:
        front = [i for i in front if not is_exact(catalog.items[i].dtype)]
    skipped = [i for i in skipped if is_exact(catalog.items[i].dtype) == is_exact(array.dtype)]
    fitting = _one_of_each(catalog, [i for i in front if catalog.fits(i, array.shape)], array.shape)
    suspects = [_measured(catalog, value, array, index) for index in fitting[: _FEW * _MOST]]
    # In a stack of equal blocks, a later block's result is nearer than a faulty one, and confirmed as well.
    ours, depths = count_products(steps), catalog.depths(roots) if len(suspects) > _FEW else {}
    near = sorted(
        (s for s in suspects if s.near), key=lambda s: (depths.get(s.partner.index, 0) > ours, s.gap)
    )
    deep = kinds.count_products(steps) > trial.MOST_PRODUCTS
    # A dump's order is all that is known of its graph, so there only the next few tensors are tried.
    most = (0 if deep else _MOST) if catalog.has_graph else _FEW
    far = [suspect for suspect in suspects if not suspect.near][:most]
    dropped = [_measured(catalog, value, array, i) for i in skipped if catalog.fits(i, array.shape)]
    others = []
    if unsettled and not deep and not value.dtype.is_complex:
        others = [
            Suspect(Partner(i, catalog.items[i].shape), np.inf, False)
            for i in front
            if _is_resized(catalog, i, array)
        ][:_FEW]
    far.sort(key=lambda suspect: suspect.gap > _WILD)
    # Wide limits would confirm that a step was dropped when it is merely wrong.
    rest = [*far, *dropped] if shadow.tolerance.policy.lossy else [*dropped, *far]
    ordered = [*near[:_FEW], *rest, *others]
    theirs = {s: catalog.products(s.partner.index) for s in ordered}
    if ours in theirs.values():
        ordered.sort(key=lambda suspect: theirs[suspect] > ours)
    return ordered, tensor


def _constant_suspects(shadow: Shadow, value: Value, array: np.ndarray) -> list[Suspect]:
    """Return the unclaimed tensors that are close to a value which does not depend on the input.

    Folding keeps only the end of a chain. So a stored constant is left to a later value that is close to it
    too, as after a sigmoid and its inverse, whose span then has the limit of the whole chain.
    """
    catalog = shadow.catalog
    later = [
        other.glimpse
        for other in descendants(value)
        if not other.dynamic
        and other.size == value.size
        and other.dtype.is_complex == value.dtype.is_complex
        and other.glimpse is not None
        if shadow.seeks_partner(other)
    ]
    suspects = []
    for gap, partner in catalog.lookalikes(array, CLOSE, constants=True):
        if catalog.claimed(partner.index):
            continue
        stored = catalog.has_graph and not catalog.parents[catalog.family[partner.index]]
        theirs = sampling.glimpse(catalog.read(partner))[None]
        if stored and any(sampling.distances(theirs, ours)[0] <= CLOSE for ours in later):
            continue
        suspects.append(Suspect(partner, gap, True))
    return suspects


def count_products(steps: list[Step]) -> int:
    """Count them as a graph has them, where attention is two."""
    return sum(kinds.is_product(step) + ("scaled_dot" in step.name) for step in steps)


def _in_their_roles(catalog: Catalog, front: list[int], value: Value, steps: list[Step]) -> list[int]:
    """A fused attention hides many results of the size of its own, and those that it hides lead nowhere."""
    attended = _ends_attention(value, steps)
    returned = any(step.op == "output" for view in _views(value) for step in view.users)
    ruled_out = Op.OTHER if attended else Op.ATTENDS
    ruled_out |= Op.OTHER if returned else Op.CACHES
    items, barred = catalog.items, set[int]()
    for index in sorted(front) if any(items[i].kind & (Op.ATTENDS | Op.CACHES) for i in front) else ():
        # What follows such a node is out of reach too.
        if items[index].kind & ruled_out or barred.intersection(catalog.parents[index]):
            barred.add(index)
    return [index for index in front if index not in barred]


def _ends_attention(value: Value, steps: list[Step]) -> bool:
    """Say whether a span holds a whole attention, and has put its heads in their last order."""
    weighing = next((step for step in steps if re.search("softmax|attention", step.name)), None)
    if weighing is None or not any(kinds.is_product(s) and s.index >= weighing.index for s in steps):
        return False
    merged_heads = value.step is not None and value.step.name == "bmm"
    return not (merged_heads and any(view.step and view.step.name == "clone" for view in _views(value)))


def _views(value: Value) -> Iterator[Value]:
    """Yield a value, and what its readers make of it by moving its elements alone."""
    yield value
    for step in value.users:
        if step.moves and len(step.outputs) == len(step.inputs) == 1 and step.outputs[0].size == value.size:
            yield from _views(step.outputs[0])


def _is_folded(value: Value, following: list[Op]) -> bool:
    """A product that only a batch norm reads has no partner where the graph has no such norm."""
    normed = (
        len(value.users) == 1 and "batch_norm" in value.users[0].name and value.users[0].inputs[0] is value
    )
    product = value.step is not None and kinds.is_product(value.step)
    return normed and product and not any(Op.NORM in kind for kind in following)


def _one_of_each(catalog: Catalog, indices: list[int], shape: tuple[int, ...]) -> list[int]:
    """Keep one tensor of each family: the one in the reference's shape, if there is one."""
    chosen: dict[int, int] = {}
    for index in indices:
        held = chosen.setdefault(catalog.family[index], index)
        if catalog.items[index].shape == shape != catalog.items[held].shape:
            chosen[catalog.family[index]] = index
    return list(chosen.values())


def _measured(catalog: Catalog, value: Value, array: np.ndarray, index: int) -> Suspect:
    partner, item = Partner(index, array.shape), catalog.items[index]
    ours, theirs = sampling.glimpse(array), sampling.glimpse(catalog.read(partner))
    if item.dtype == np.float16:  # what it cannot hold is infinite there, which a sample has as 0
        ours = np.where(np.abs(ours) > FP16.largest, 0.0, ours)
    gap = float(sampling.distances(theirs[None], ours)[0])
    if gap > NEAR and (turned := catalog.transposed(array, [index], NEAR)):
        return Suspect(turned[0][1], turned[0][0], True)
    telling = (ours != 0) | (theirs != 0)
    same = np.abs(theirs - ours) <= _SAME_ELEMENT * np.abs(ours)
    near = gap <= NEAR or (telling.sum() >= SMALLEST_TELLING and same[telling].mean() > _SPARED)
    if not near and not item.layout and item.shape != array.shape:
        partner = Partner(index, array.shape, _order(value, array.shape, item.shape))
    return Suspect(partner, gap, bool(near))


def _order(value: Value, ours: Shape, theirs: Shape) -> sampling.Order:
    """Without values to go by, a view of that shape says how the axes were moved, or else the shapes do."""
    orders = list(sampling.other_orders(ours))
    view = next((view for view in _views(value) if view.shape == theirs), None)
    if view is None or ours != value.shape or not orders:
        return next((order for order in orders if tuple(ours[axis] for axis in order) == theirs), None)
    labels = torch.arange(value.size, device=value.device).view(ours)
    moved = Replay({value: lambda: labels}).get(view)
    same = (o for o in orders if moved is not None and labels.permute(o).ravel().equal(moved.ravel()))
    return next(same, None)


def _is_resized(catalog: Catalog, index: int, array: np.ndarray) -> bool:
    """The same tensor but for the length of an axis or two, as wrong pads or slices make it."""
    item = catalog.items[index]
    if item.layout or not catalog.readable(index) or len(item.shape) != array.ndim or not array.ndim:
        return False
    differing = sum(a != b for a, b in zip(item.shape, array.shape, strict=True))
    alike = (item.dtype.kind in "biu") == (array.dtype.kind in "biu")
    return alike and not catalog.fits(index, array.shape) and differing <= max(array.ndim - 2, 1)


def explain(shadow: Shadow, row: Row, *, agreeing: bool = False) -> tuple[Value, Partner] | None:
    """Find an operand that, replaced by one of the candidate's tensors, makes a failing row agree.

    Then the step is innocent: the candidate rearranged the operand wrongly, or did work where torch did none.
    With `agreeing`, the operands tried are those that agree, as a quantized copy does.
    """
    catalog = shadow.catalog
    steps, roots = span([row.value], shadow.given)
    inside, starts = catalog.span(row.partner.index)
    own = catalog.family[row.partner.index]
    only_moves = all(step.moves for step in steps)
    pool = [i for i in (*inside, *starts) if only_moves or catalog.family[i] != own]
    pool = [i for i in pool if catalog.items[i].role != "constant"] if catalog.has_graph else []
    operands = [value for value in roots if value.dynamic]
    views = [v for s in steps if s.moves for v in s.outputs if v.dynamic and v in shadow.live]
    views = [view for view in views if view is not row.value]
    operands = [*_supplied_constants(shadow, steps, pool), *operands]
    for operand in [*views[::-1][: 2 * _MOST], *operands[::-1][:_MOST]]:
        tensor = Replay(shadow.given).get(operand)
        if tensor is None or operand.opaque:
            continue
        array = sampling.plain(tensor)
        fitting = [Partner(i, array.shape) for i in pool if catalog.fits(i, array.shape)]
        fitting += [
            Partner(i, catalog.items[i].shape)
            for i in pool
            if _is_resized(catalog, i, array) and row.kind == "shape"
        ]
        for partner in fitting[::-1][:_MOST]:
            if (
                shadow.judge(operand, array, partner, calibrate_below=shadow.gate * agreeing).passed
                != agreeing
            ):
                continue
            with shadow.supposing(operand, partner):
                found = own_value(shadow.given, row.value)
                if found is None or found.shape != row.partner.shape:
                    continue
                mended = shadow.judge(
                    row.value, found, row.partner, calibrate_below=math.inf if agreeing else shadow.gate
                ).passed
            if mended:
                return _earliest(shadow, operand, partner)
    return None


def _supplied_constants(shadow: Shadow, steps: list[Step], pool: list[int]) -> list[Value]:
    """Return what these steps make without any input, such as positions, if the hook may stand for it."""
    catalog = shadow.catalog
    supplied = [i for i in pool if Op.SUPPLIED in catalog.items[i].kind and not catalog.parents[i]]
    constants = [value for step in steps for value in step.outputs if not value.dynamic]
    return [value for value in constants if any(catalog.fits(index, value.shape) for index in supplied)]


def _earliest(shadow: Shadow, operand: Value, partner: Partner) -> tuple[Value, Partner]:
    """A view that is wrong only because what it views is wrong passes the blame back."""
    catalog = shadow.catalog
    while (
        operand not in shadow.rows and operand.step is not None and operand.step.moves and operand.step.inputs
    ):
        source, wanted = operand.step.inputs[0], catalog.read(partner)
        before = Replay(shadow.given).get(source)
        if before is None:
            break
        array = sampling.plain(before)
        for index in catalog.span(partner.index)[0]:
            if catalog.fits(index, array.shape):
                other = Partner(index, array.shape)
                with shadow.supposing(source, other):
                    result = Replay(shadow.given).get(operand)
                if result is not None and np.array_equal(sampling.plain(result), wanted):
                    operand, partner = source, other
                    break
        else:
            break
    return operand, partner
