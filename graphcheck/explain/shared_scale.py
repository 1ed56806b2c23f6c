"""Recognizes a tensor in which parts of very different size share one scale, as scores and boxes do.

The idea: such a grid fits the tensor, and its error is small beside the whole, so no layer is over its limit.
But its step is that of the large part, and little or nothing is left of the small one.

The invariant: this is said only if rounding the small part alone, to the best grid that the whole tensor
allows, does much of the layer's harm to the outputs. So no better calibration would help.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align.blame import Cause
from graphcheck.align.match import grids
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized import grid_rows, handing_on
from graphcheck.check.totals.costs import Costly
from graphcheck.check.totals.effects import Loss
from graphcheck.check.totals.lossy_layers import LossyLayer
from graphcheck.outputs import parts
from graphcheck.precision import INT8
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import MASKED, as_real, difference
from graphcheck.tensors.trace import Op

_SMALLER = 16  # a part with so much less range than the whole has lost four of its eight bits
_MOST_OF_THE_HARM = 0.5
_MOST_TRIED = 4  # tensors of one layer; each may cost a replay
_FILL = "a mask's fill"
_REMEDY = "Leave that op and those that read it in float (nodes_to_exclude)"
_FOR_PARTS = "or keep the parts in separate tensors, or bring them to one size"
_FOR_A_MASK = "or mask with a number near the scores' own size"


class _Part(NamedTuple):
    """Some elements of a tensor."""

    where: Any  # an index into its flat elements
    name: str
    peak: float  # the largest of their magnitudes


class SharedScale(NamedTuple):
    """Why a layer costs much."""

    hint: str  # what shares the scale, and what to do about it
    effect: float  # of rounding the small parts alone


def of(costly: Costly) -> SharedScale | None:
    """Return what shares a scale in a layer, if that is why the layer costs much."""
    layer = costly.layer
    for value, whose in list(_on_one_grid(layer))[:_MOST_TRIED]:
        tensor = Replay().get(value)
        if tensor is None or not tensor.numel() or not tensor.isfinite().all():
            continue
        array = sampling.plain(tensor)
        step = (float(array.max(initial=0)) - float(array.min(initial=0))) / INT8.levels
        pieces = sorted(_parts_of(value, array), key=lambda part: part.peak)
        small = [part for part in pieces if part.peak and part.peak * _SMALLER <= pieces[-1].peak]
        if not small:
            continue

        rounded = array.flatten()
        for part in small:
            rounded[part.where] = handing_on.to_steps(rounded[part.where], step)
        moved = to_torch(rounded.reshape(array.shape)).to(tensor)
        effect = costly.route.effect([Loss.between(value, tensor, moved)])
        if effect is not None and effect >= _MOST_OF_THE_HARM * costly.cost.effect > 0:
            hint = _in_words(whose, small[-1], pieces[-1], step)
            return SharedScale(hint, effect)
    return None


def _on_one_grid(layer: LossyLayer) -> Iterator[tuple[Value, str]]:
    """Yield each activation whose rounding to 8 bits is a layer's loss, with what it is to that layer."""
    if not layer.seen.tolerance.policy.grid:
        return
    shadow, catalog = layer.shadow, layer.shadow.catalog
    results = [row.value for row in layer.rows if row.value.dynamic and row.value.dtype.is_floating_point]
    for value in results:
        if value in layer.grids or _is_on_a_grid(shadow, shadow.rows[value]):
            yield value, "its result"

    # An input has no layer of its own, and a dynamic quantizer rounds an operand for each product anew.
    calibrated = handing_on.grids_of_all_readers(shadow)
    for operand in shadow.operands(layer.rows[0].value):
        row = shadow.rows.get(operand)
        if row is None or not (operand.dynamic and operand.dtype.is_floating_point):
            continue
        family = catalog.family[row.partner.index]
        is_rounded_before = family in calibrated or _is_on_a_grid(shadow, row)
        readers = [child for member in catalog.members[family] for child in catalog.children[member]]
        is_rounded_here = any(Op.QUANTIZED in catalog.items[reader].kind for reader in readers)
        if is_rounded_here and (operand.step is None or not is_rounded_before):
            yield operand, "its operand"


def _is_on_a_grid(shadow: Shadow, row: Row) -> bool:
    """Say whether a row's partner is rounded itself, unlike the sums of a product of rounded operands."""
    is_quantized = Op.QUANTIZED in shadow.catalog.items[row.partner.index].kind
    return is_quantized and np.unique(shadow.catalog.read(row.partner)).size <= INT8.levels + 1


def _parts_of(value: Value, array: np.ndarray) -> Iterator[_Part]:
    """Yield the parts of a tensor, as those of an output are found: by their origins, and by their sizes."""
    magnitudes = np.abs(array).ravel()
    is_fill = _fill_of(array)
    if is_fill.any():
        yield _Part(is_fill.ravel(), _FILL, float(magnitudes.max()))

    found = parts.parts_of(parts.origins_of(value, array.shape, {}), array, ~is_fill, tight=False)
    has_several_sources = len({part.source for part in found}) > 1
    for part in found:
        name = "values"
        if part.source is not None and has_several_sources:
            name = f"values from {part.source.op} in {part.source.site.place}"
        yield _Part(part.where, name, float(magnitudes[part.where].max()))


def _fill_of(array: np.ndarray) -> np.ndarray:
    """Return where a tensor holds a mask's fill, and not merely the far end of its other values."""
    is_fill = array <= MASKED
    others = np.abs(array[~is_fill])
    stands_apart = is_fill.any() and others.size and others.max() < -array[is_fill].max() / _SMALLER
    return is_fill if stands_apart else np.zeros(array.shape, bool)


def of_masked_scores(cause: Cause) -> str | None:
    """Return the hint for a failing layer inside which scores are lost to the scale of their mask.

    The reference may hold no such tensor, as in a fused attention, so both sides here are the candidate's.
    """
    if cause.shadow is None or not cause.shadow.tolerance.declared.grid:
        return None
    catalog = cause.shadow.catalog
    for index in sorted(grid_rows.tensors_of_span(cause.shadow, cause)):
        if Op.QUANTIZES not in catalog.items[index].kind or not catalog.parents[index]:
            continue
        source, copies = catalog.parents[index][0], grids.dequantized_copies(catalog, index)
        if not (copies and catalog.readable(source) and catalog.readable(copies[0])):
            continue
        before, after = as_real(catalog.items[source].read()), as_real(catalog.items[copies[0]].read())
        is_fill = _fill_of(before)
        if not is_fill.any() or before.shape != after.shape:
            continue
        whose = f"the result of {catalog.items[source].node}"
        if np.isinf(before[is_fill]).any() and np.isnan(after).any():
            return f"{whose} holds a mask's -inf, which no scale holds. {_REMEDY}, {_FOR_A_MASK}"
        scores = before[~is_fill]
        if difference(scores, after[~is_fill]).l2 > _MOST_OF_THE_HARM:
            small = _Part(~is_fill, "scores", float(np.abs(scores).max()))
            large = _Part(is_fill, _FILL, -float(before[is_fill].min()))
            return _in_words(whose, small, large, large.peak / INT8.levels)
    return None


def _in_words(whose: str, small: _Part, large: _Part, step: float) -> str:
    left = "become 0" if small.peak < step / 2 else f"keep at most {2 * round(small.peak / step) + 1} levels"
    both = f"{small.name} up to {small.peak:.3g} and {large.name} up to {large.peak:.3g}"
    otherwise = _FOR_A_MASK if large.name == _FILL else _FOR_PARTS
    lost = f"at a step of {step:.2g}, the small ones {left}"
    return f"in {whose}, {both} share one scale; {lost}. {_REMEDY}, {otherwise}"
