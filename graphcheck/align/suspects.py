"""Who a result without a partner might be, and whether one of its operands is the real culprit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align import kinds, random_ops, sampling
from graphcheck.align.candidates import Candidates, Partner
from graphcheck.align.replay import Replay
from graphcheck.align.shadow import Row, Shadow
from graphcheck.align.tape import Value, span
from graphcheck.tensors.metrics import is_exact

NEAR = 0.3
_NEAR_CONSTANT = 0.05
_WILD = 10  # times the reference away: more likely an unscaled intermediate than the result
_MOST = 12
_MOST_RESHAPED = 3
_DEEPEST = 4  # products since the last pair; past that, only near suspects are tried
_LONGEST_DROPPED = 48  # steps: a whole branch goes with the sum that read it
_HELD = 8


@dataclass(frozen=True)
class Suspect:
    """A possible partner that does not agree."""

    partner: Partner
    gap: float  # between their samples
    near: bool


def suspects_for(shadow: Shadow, value: Value, replay: Replay, unsettled: bool) -> tuple[list[Suspect], Any]:
    """Return the suspects for a value, likeliest first, and the value itself if there are any."""
    candidates = shadow.candidates
    steps = span([value], shadow.given)[0]
    roots = shadow.roots(value)
    drawn = any(step.draws for step in steps)
    front = candidates.frontier(roots) if roots or (value.dynamic and not candidates.has_graph) else []
    front = [*(random_ops.sources(candidates) if drawn else ()), *front]
    if candidates.has_graph and _is_folded(value, [candidates.items[i].op for i in front[:4]]):
        return [], None
    shape = value.shape + (2,) * value.dtype.is_complex
    # The candidate may have dropped the step, and gone on with its operand.
    skipped = (
        [m for root in sorted(roots, reverse=True) for m in candidates.members[root][::-1][:4]]
        if unsettled and len(steps) <= _LONGEST_DROPPED
        else []
    )
    if not value.size or (
        value.dynamic and not unsettled and not any(candidates.fits(i, shape) for i in front)
    ):
        return [], None
    if not value.dynamic and (not value.dtype.is_floating_point or value.size < 4):
        return [], None
    tensor = replay.get(value)
    if tensor is None:
        return [], None
    replay.held[value] = tensor
    while len(replay.held) > _HELD:
        del replay.held[next(iter(replay.held))]
    array = sampling.plain(tensor)
    if not value.dynamic:
        found = candidates.lookalikes(array, _NEAR_CONSTANT, constants=True)
        return [Suspect(p, gap, True) for gap, p in found if not candidates.claimed(p.index)][:2], tensor
    if not is_exact(array.dtype) and not drawn:
        front, skipped = (
            [i for i in some if not is_exact(candidates.items[i].dtype)] for some in (front, skipped)
        )
    fitting = _one_of_each(candidates, [i for i in front if candidates.fits(i, array.shape)], array.shape)
    suspects = [_measured(candidates, array, index) for index in fitting[: 4 * _MOST]]
    near = sorted((s for s in suspects if s.near), key=lambda s: s.gap)
    deep = kinds.count_products(steps) > _DEEPEST
    # A dump's order is all that is known of its graph, so there only the next few tensors are tried.
    most = (0 if deep else _MOST) if candidates.has_graph else 3 if unsettled else 0
    far = [suspect for suspect in suspects if not suspect.near][:most]
    dropped = [_measured(candidates, array, i) for i in skipped if candidates.fits(i, array.shape)]
    others = []
    if unsettled and not deep and not value.dtype.is_complex:
        others = [
            Suspect(Partner(i, candidates.items[i].shape), np.inf, False)
            for i in front
            if _is_resized(candidates, i, array)
        ][:_MOST_RESHAPED]
    far.sort(key=lambda suspect: suspect.gap > _WILD)
    # Wide limits would confirm that a step was dropped when it is merely wrong.
    rest = [*dropped, *far] if shadow.tolerance.precision == "fp32" else [*far, *dropped]
    return [*near[:4], *rest, *others], tensor


def _is_folded(value: Value, next_ops: list[str]) -> bool:
    """A product that only a batch norm reads has no partner where the graph has no such norm."""
    normed = (
        len(value.users) == 1 and "batch_norm" in value.users[0].name and value.users[0].inputs[0] is value
    )
    product = value.step is not None and kinds.is_product(value.step.name)
    return normed and product and not any("norm" in op.lower() for op in next_ops)


def _one_of_each(candidates: Candidates, indices: list[int], shape: tuple[int, ...]) -> list[int]:
    """Keep one tensor of each family: the one in the reference's shape, if there is one."""
    chosen: dict[int, int] = {}
    for index in indices:
        held = chosen.setdefault(candidates.family[index], index)
        if candidates.items[index].shape == shape != candidates.items[held].shape:
            chosen[candidates.family[index]] = index
    return list(chosen.values())


def _measured(candidates: Candidates, array: np.ndarray, index: int) -> Suspect:
    partner, item = Partner(index, array.shape), candidates.items[index]
    ours, theirs = sampling.glimpse(array), sampling.glimpse(candidates.read(partner))
    gap = float(sampling.distances(theirs[None], ours)[0])
    if gap > NEAR and (turned := candidates.transposed(array, [index], NEAR)):
        return Suspect(turned[0][1], turned[0][0], True)
    telling = (ours != 0) | (theirs != 0)
    same = np.abs(theirs - ours) <= 1e-2 * np.abs(ours)
    near = gap <= NEAR or (telling.sum() >= 4 and same[telling].mean() > 0.6)
    if not near and not item.layout and item.shape != array.shape:
        # Without values to go by, the shapes say how the axes were moved.
        orders = (o for o in sampling.other_orders(array.shape) if array.transpose(o).shape == item.shape)
        partner = Partner(index, array.shape, next(orders, None))
    return Suspect(partner, gap, bool(near))


def _is_resized(candidates: Candidates, index: int, array: np.ndarray) -> bool:
    """The same tensor but for the length of an axis or two, as wrong pads or slices make it."""
    item = candidates.items[index]
    if item.layout or not candidates.readable(index) or len(item.shape) != array.ndim or array.ndim < 2:
        return False
    differing = sum(a != b for a, b in zip(item.shape, array.shape, strict=True))
    alike = (item.dtype.kind in "biu") == (array.dtype.kind in "biu")
    return alike and not candidates.fits(index, array.shape) and differing <= max(array.ndim - 2, 1)


def explain(shadow: Shadow, row: Row) -> tuple[Value, Partner] | None:
    """Find an operand that, replaced by one of the candidate's tensors, makes a failing row agree.

    Then the step is innocent: the candidate rearranged the operand wrongly, or did work where torch did none.
    """
    candidates = shadow.candidates
    steps, roots = span([row.value], shadow.given)
    inside, starts = candidates.span(row.partner.index)
    own = candidates.family[row.partner.index]
    only_moves = all(step.moves for step in steps)
    pool = [i for i in (*inside, *starts) if only_moves or candidates.family[i] != own]
    pool = [i for i in pool if candidates.items[i].role != "constant"] if candidates.has_graph else []
    operands = [value for value in roots if value.dynamic]
    views = [
        v
        for s in steps
        if s.moves
        for v in s.outputs
        if v.dynamic and v in shadow.live and v is not row.value
    ]
    for operand in [*views[::-1][: 2 * _MOST], *operands[::-1][:_MOST]]:
        tensor = Replay(shadow.given).get(operand)
        if tensor is None or operand.opaque:
            continue
        array = sampling.plain(tensor)
        fitting = [Partner(i, array.shape) for i in pool if candidates.fits(i, array.shape)]
        for partner in fitting[::-1][:_MOST]:
            if shadow.judge(operand, array, partner).passed:
                continue
            result = _with(shadow, operand, partner).get(row.value)
            if result is None or (found := sampling.plain(result)).shape != row.partner.shape:
                continue
            if shadow.judge(row.value, found, row.partner, calibrate_below=shadow.gate).passed:
                return _earliest(shadow, operand, partner)
    return None


def _with(shadow: Shadow, value: Value, partner: Partner) -> Replay:
    replay = Replay(shadow.given)
    replay.held[value] = shadow.candidates.tensor(partner, value)
    return replay


def _earliest(shadow: Shadow, operand: Value, partner: Partner) -> tuple[Value, Partner]:
    """A view that is wrong only because what it views is wrong passes the blame back."""
    candidates = shadow.candidates
    while (
        operand not in shadow.rows and operand.step is not None and operand.step.moves and operand.step.inputs
    ):
        source, wanted = operand.step.inputs[0], candidates.read(partner)
        before = Replay(shadow.given).get(source)
        if before is None:
            break
        array = sampling.plain(before)
        for index in candidates.span(partner.index)[0]:
            if candidates.fits(index, array.shape):
                other = Partner(index, array.shape)
                result = _with(shadow, source, other).get(operand)
                if result is not None and np.array_equal(sampling.plain(result), wanted):
                    operand, partner = source, other
                    break
        else:
            break
    return operand, partner
