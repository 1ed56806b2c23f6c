"""Lists the tensors that a result without a partner might be, likeliest first.

After a fault the values no longer say who the partner is, but the graph still does: it must be on the
*frontier*, among the unclaimed tensors that are computed from the partners of the result's operands. Each
suspect costs a trial, so the list is kept short. It has four sorts:

- *near* tensors, whose values are plainly related to the result's;
- *far* ones, which only have its size;
- the operands' own partners, in case the candidate dropped the step;
- *resized* tensors, as wrong pads or slices make them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align.match import folding
from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.choosing import SMALLEST_TELLING
from graphcheck.align.match.partner import Partner, Shape
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import fused_nodes, random_partners, trial
from graphcheck.align.search.resemblance import CLOSE, Suspect, as_resized, as_suspect
from graphcheck.align.search.tape_queries import count_graph_products
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value, descendants
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Op

# Each suspect costs a trial. These bound the suspects of one sort, and the far ones where there is a graph.
_FEW = 4
_MOST_FAR = 12
_MOST_MEASURED = 48  # tensors of the frontier that are read to see whether they are near
_WILD = 10  # times the reference away: more likely an unscaled intermediate than the result
_LONGEST_DROPPED = 48  # steps: a whole branch goes with the sum that read it
_HELD = 8  # results kept from one search to the next, which mostly reads the last few


@dataclass(frozen=True, eq=False)
class LoneResult:
    """A result without a partner, as it computes from the adopted values."""

    value: Value
    tensor: Any
    array: np.ndarray  # the same, as ONNX would hold it
    steps: list[Step]  # its span
    unsettled: bool  # it leads to an output with no pair on the way

    @property
    def is_drawn(self) -> bool:
        """Whether its span has a random step, so that no tensor can agree with it."""
        return any(step.draws for step in self.steps)


class Lineup(NamedTuple):
    """A result without a partner, and its suspects with the likeliest first."""

    lone: LoneResult
    suspects: list[Suspect]


def lineup_for(shadow: Shadow, value: Value, replay: Replay, *, unsettled: bool) -> Lineup | None:
    """Return a value with its suspects; None if it plainly has none, or cannot be computed.

    The `replay` is shared by the values of one search, and keeps the last few of them.
    """
    steps = shadow.span(value)
    frontier = _open_frontier(shadow, value, steps)
    if frontier is None or not _is_worth_computing(shadow.catalog, value, frontier, unsettled=unsettled):
        return None
    tensor = replay.get(value)
    if tensor is None:
        return None
    replay.held[value] = tensor
    for oldest in list(replay.held)[:-_HELD]:
        del replay.held[oldest]

    lone = LoneResult(value, tensor, sampling.plain(tensor), steps, unsettled)
    if value.dynamic:
        return Lineup(lone, _dynamic_suspects(shadow, lone, frontier))
    return Lineup(lone, _constant_suspects(shadow, lone)[:_FEW])


def _open_frontier(shadow: Shadow, value: Value, steps: list[Step]) -> list[int] | None:
    """Return the tensors among which a value's partner must be; None if the candidate fused it away."""
    catalog = shadow.catalog
    roots = shadow.roots(value)
    frontier = []
    if roots or (value.dynamic and not catalog.has_graph):
        frontier = catalog.frontier(roots)

    if fused_nodes.is_inside_recurrence(catalog, frontier, value, steps):
        return None
    if fused_nodes.is_inside_norm(catalog, roots, value, steps):
        return None
    reachable = fused_nodes.within_reach(catalog, frontier, value, steps)
    some_are_barred = len(reachable) < len(frontier)
    if some_are_barred and all(catalog.items[index].role == "input" for index in reachable):
        return None  # the value lies inside a fused attention
    if any(step.draws for step in steps):
        reachable = [*random_partners.sources(catalog), *reachable]
    if folding.has_lost_its_norm(catalog, value, roots):
        return None
    return reachable


def _is_worth_computing(catalog: Catalog, value: Value, frontier: list[int], *, unsettled: bool) -> bool:
    """Say whether a value can have any suspect, as far as its shape and type show."""
    if not value.dynamic:
        return value.dtype.is_floating_point and value.size >= SMALLEST_TELLING
    if value.size == 0:
        return False
    if unsettled:
        return True  # its partner may be resized, or be one of its operands
    shape = (*value.shape, 2) if value.dtype.is_complex else value.shape
    return any(catalog.fits(index, shape) for index in frontier)


def _dynamic_suspects(shadow: Shadow, lone: LoneResult, frontier: list[int]) -> list[Suspect]:
    """Return the suspects of all four sorts for a result that depends on the input."""
    catalog = shadow.catalog
    if not is_exact(lone.array.dtype) and not lone.is_drawn:
        frontier = [index for index in frontier if not catalog.is_exact(index)]
    same_size = _one_of_each_family(catalog, frontier, lone.array.shape)[:_MOST_MEASURED]
    inherited = _order_of_operands(shadow, lone)
    measured = [as_suspect(catalog, index, lone.value, lone.array, inherited) for index in same_size]

    near = _near_suspects(shadow, lone, measured)
    far = _far_suspects(catalog, lone, measured)
    if fused_nodes.recurrence_comes_next(catalog, frontier):  # it is there, and its operands set its shape
        return _deeper_ones_last(catalog, lone, near + far)
    operands = _operands_as_suspects(shadow, lone, inherited)
    resized = []
    for suspect in _resized_suspects(shadow, lone, frontier, inherited):
        if not fused_nodes.leads_into_experts(catalog, suspect.partner.index):
            resized.append(suspect)
    if shadow.tolerance.policy.lossy:
        # Wide limits would confirm that a step was dropped when it is merely wrong.
        suspects = near + far + operands + resized
    else:
        suspects = near + operands + far + resized
    return _deeper_ones_last(catalog, lone, suspects)


def _order_of_operands(shadow: Shadow, lone: LoneResult) -> sampling.Order:
    """Return the axis order in which the candidate holds an operand of a result's rank, if it is another."""
    for operand in shadow.operands(lone.value):
        order = shadow.rows[operand].partner.order if operand in shadow.rows else None
        if order and len(order) == lone.array.ndim:
            return order
    return None


def _one_of_each_family(catalog: Catalog, indices: list[int], shape: Shape) -> list[int]:
    """Return one tensor of each family that fits a shape: the one that has that very shape, if any does."""
    chosen: dict[int, int] = {}
    for index in indices:
        if not catalog.fits(index, shape):
            continue
        family = catalog.family[index]
        earlier = chosen.setdefault(family, index)
        if catalog.items[index].shape == shape and catalog.items[earlier].shape != shape:
            chosen[family] = index
    return list(chosen.values())


def _near_suspects(shadow: Shadow, lone: LoneResult, measured: list[Suspect]) -> list[Suspect]:
    """Return the nearest few suspects, preferring those that lie no more products on than the result.

    In a stack of equal blocks, a later block's result is nearer than a faulty one, and confirmed as well.
    """
    own_depth = count_graph_products(lone.steps)
    depths = shadow.catalog.depths(shadow.roots(lone.value)) if len(measured) > _FEW else {}

    def rank(suspect: Suspect) -> tuple[bool, float]:
        is_too_deep = depths.get(suspect.partner.index, 0) > own_depth
        return is_too_deep, suspect.gap

    near = [suspect for suspect in measured if suspect.near]
    return sorted(near, key=rank)[:_FEW]


def _far_suspects(catalog: Catalog, lone: LoneResult, measured: list[Suspect]) -> list[Suspect]:
    """Return the first suspects that only have the right size, with the wildly different ones last."""
    if not catalog.has_graph:
        most = _FEW  # a dump's order is all that is known of its graph, so only the next few are tried
    elif _is_deep(lone):
        most = 0
    else:
        most = _MOST_FAR
    all_far = [suspect for suspect in measured if not suspect.near]
    # One such node does the work of any number of products.
    far = (
        all_far[:most]
        or [each for each in all_far if Op.RECURS in catalog.items[each.partner.index].kind][:1]
    )
    return sorted(far, key=lambda suspect: suspect.gap > _WILD)


def _operands_as_suspects(shadow: Shadow, lone: LoneResult, inherited: sampling.Order) -> list[Suspect]:
    """Return the operands' partners, latest first: the candidate may have dropped the step, and gone on."""
    if not lone.unsettled or len(lone.steps) > _LONGEST_DROPPED:
        return []
    catalog = shadow.catalog
    suspects = []
    for root in sorted(shadow.roots(lone.value), reverse=True):
        for index in reversed(catalog.members[root][-_FEW:]):
            is_alike = catalog.is_exact(index) == is_exact(lone.array.dtype)
            if is_alike and catalog.fits(index, lone.array.shape):
                suspects.append(as_suspect(catalog, index, lone.value, lone.array, inherited))
    return suspects


def _resized_suspects(
    shadow: Shadow, lone: LoneResult, frontier: list[int], inherited: sampling.Order
) -> list[Suspect]:
    """Return the first few tensors that differ from the result in the length of an axis or two."""
    if not lone.unsettled or _is_deep(lone) or lone.value.dtype.is_complex:
        return []
    catalog = shadow.catalog
    # A state may be a shorter piece of the model's, as the candidate takes it and as it hands it on.
    rightly_shaped = {index for index in frontier if _is_a_converted_input(catalog, index)}
    rightly_shaped.update(index for index in frontier if catalog.items[index].kind & (Op.CACHES | Op.RECURS))
    for output, index in shadow.outputs.items():
        if catalog.items[index].shape == output.shape:
            rightly_shaped.update(catalog.members[catalog.family[index]])
    resized = [
        as_resized(catalog, index, lone.array, inherited) for index in frontier if index not in rightly_shaped
    ]
    partners = [partner for partner in resized if partner and not _is_a_readers_mean(lone.value, partner)]
    partners = [partner for partner in partners if not _has_done_more(catalog, partner.index, lone)]
    return [Suspect(partner, math.inf, near=False) for partner in partners[:_FEW]]


def _has_done_more(catalog: Catalog, index: int, lone: LoneResult) -> bool:
    """Say whether a tensor comes from a product or a whole norm that a result has yet to go through.

    Its shape is then that of a later layer. Each step inside a norm has many such neighbours.
    """
    if not catalog.has_graph:
        return False
    if count_graph_products(lone.steps) == 0 and catalog.count_products(index) > 0:
        return True
    ends_a_norm = any("norm" in step.name for step in lone.steps)
    return Op.NORM in catalog.items[index].kind and not ends_a_norm


def _is_a_converted_input(catalog: Catalog, index: int) -> bool:
    """Say whether a tensor is what graphcheck itself made of one of the model's inputs."""
    item = catalog.items[index]
    is_from_inputs = all(catalog.items[parent].role == "input" for parent in catalog.parents[index])
    return catalog.has_graph and is_from_inputs and not item.node and Op.SUPPLIED not in item.kind


def _is_a_readers_mean(value: Value, partner: Partner) -> bool:
    """Say whether a tensor has only lost whole axes, where the result's own step keeps its operand's shape.

    No wrong pad does that. A later mean does, and would be borne out by its own mean.
    """
    keeps_its_shape = value.step is not None and any(
        operand.shape == value.shape for operand in value.step.inputs
    )
    sizes = zip(partner.shape, value.shape, strict=False)
    return keeps_its_shape and all(size in (1, own) for size, own in sizes)


def _is_deep(lone: LoneResult) -> bool:
    """Say whether a result lies more products past the last pairs than one block of a network holds."""
    return kinds.count_products(lone.steps) > trial.MOST_PRODUCTS


def _deeper_ones_last(catalog: Catalog, lone: LoneResult, suspects: list[Suspect]) -> list[Suspect]:
    """Move the suspects with more products than the result to the end, if some suspect has just as many."""
    own_products = count_graph_products(lone.steps)
    products = {suspect: catalog.count_products(suspect.partner.index) for suspect in suspects}
    if own_products not in products.values():
        return suspects
    return sorted(suspects, key=lambda suspect: products[suspect] > own_products)


def _constant_suspects(shadow: Shadow, lone: LoneResult) -> list[Suspect]:
    """Return the unclaimed tensors that are close to a value which does not depend on the input.

    Folding keeps only the end of a chain. So a stored constant is left to a later value that is close to it
    too, as after a sigmoid and its inverse, whose span then has the limit of the whole chain.
    """
    catalog = shadow.catalog
    if not lone.array.any():  # zeros, as of a fresh state, have no size by which a small tensor would be far
        return []
    later_samples = _samples_of_later_constants(shadow, lone.value)
    suspects = []
    for gap, partner in catalog.lookalikes(lone.array, CLOSE, constants=True):
        if catalog.claimed(partner.index):
            continue
        is_stored = catalog.has_graph and not catalog.parents[catalog.family[partner.index]]
        if is_stored and _is_close_to_any(catalog.read(partner), later_samples):
            continue
        suspects.append(Suspect(partner, gap, near=True))
    return suspects


def _samples_of_later_constants(shadow: Shadow, value: Value) -> list[np.ndarray]:
    """Return the samples of the lone constants of a value's size that are computed from it."""
    samples = []
    for later in descendants(value):
        if later.dynamic or later.glimpse is None:
            continue
        is_alike = later.size == value.size and later.dtype.is_complex == value.dtype.is_complex
        if is_alike and shadow.seeks_partner(later):
            samples.append(later.glimpse)
    return samples


def _is_close_to_any(array: np.ndarray, samples: list[np.ndarray]) -> bool:
    """Say whether an array's sample is close to one of these."""
    own_sample = sampling.glimpse(array)[None]
    return any(sampling.distances(own_sample, sample)[0] <= CLOSE for sample in samples)
