"""Divides all that a candidate loses on one call among its layers, so that each can be tried alone.

A layer is what a user would return to float. It has the rounding of its weights, of its arithmetic and of its
result. An alignment sees it otherwise: it adopts rounded weights, and leaves the rounding of a result to each
reader's row.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

from graphcheck.align import blame
from graphcheck.align.match.grids import Grid
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized import grid_rows, handing_on
from graphcheck.align.search import weights
from graphcheck.check.call.examination import Examination
from graphcheck.check.totals.effects import KEPT_BYTES, Loss, exact_weights
from graphcheck.precision import FP32
from graphcheck.reference import kinds, sampling
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Op

# Beside the rounding of any lower precision, that of a layer in float32 is not worth a replay.
_FLOAT32_NOISE = 100 * FP32.epsilon
_ROUNDS = Op.QUANTIZES | Op.DEQUANTIZES


@dataclass(eq=False)
class LossyLayer:
    """Rows that go back to float together: an op with its bias and its ReLU, or the calls of a module."""

    seen: Examination
    shadow: Shadow
    rows: list[Row] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)  # of those rows that lose something
    grids: dict[Value, Grid] = field(default_factory=dict)  # to which its results are rounded

    @property
    def steps(self) -> list[Step]:
        """The steps that compute it, the likeliest to lose first."""
        steps = [step for row in self.rows for step in _computing(self.shadow, row)]
        return blame.likeliest_first(steps or blame.busy_steps(self.shadow, self.rows[0].value))

    @property
    def nodes(self) -> list[str]:
        """The candidate's nodes for it: its products, its other ops from the last, and then its Q and DQ."""
        catalog = self.shadow.catalog
        inside = [index for row in self.rows for index in catalog.span(row.partner.index).inside]
        computing = [index for index in inside if not catalog.items[index].kind & _ROUNDS]
        rounding = [
            index for index in inside if index not in computing and index > min(computing, default=-1)
        ]
        for grid in self.grids.values():
            rounding += [grid.quantized, *grid.copies]
        computing.sort(key=lambda index: (Op.PRODUCT not in catalog.items[index].kind, -index))
        return catalog.nodes([*computing, *rounding])

    def own_error(self) -> float:
        """Return its largest error on the candidate's operands, with the rounding of its weights."""
        errors = [row.verdict.error for row in self.rows]
        for loss in self.losses:
            ours, theirs = loss.ours(), loss.theirs()
            if ours is not None and ours.shape == theirs.shape:
                errors.append(difference(sampling.plain(ours), sampling.plain(theirs), masks=True).l2)
        return max(errors)


def layers_of(seen: Examination, steps: list[Step]) -> list[LossyLayer]:
    """Return the layers among some steps of an aligned call that lose anything, in execution order."""
    assert seen.alignment
    shadow = seen.alignment.shadow
    grids = _grids_of_results(shadow)
    handed_on = dict(exact_weights(shadow))
    for value, grid in grids.items():
        handed_on[value] = functools.partial(handing_on.read_rounded, shadow.given[value], grid.rounded)
    reading_rounded_weights = {weight.step for weight in shadow.weights}
    least_error = _FLOAT32_NOISE if seen.tolerance.policy.lossy else 0.0

    layers: dict[Hashable, LossyLayer] = {}
    keys: dict[Value, Hashable] = {}
    for value in (value for step in steps for value in step.outputs):
        row = shadow.rows.get(value)
        if row is None or row.kind == "distribution":  # a draw is no loss
            continue
        keys[value] = _key_of(shadow, row, keys)
        layer = layers.setdefault(keys[value], LossyLayer(seen, shadow))
        layer.rows.append(row)
        if value in grids:
            layer.grids[value] = grids[value]
        has_rounded_weights = not reading_rounded_weights.isdisjoint(shadow.span(value))
        if row.verdict.error > least_error or has_rounded_weights or value in grids:
            layer.losses.append(Loss.at(value, handed_on, handed_on[value]))
    lossy = [layer for layer in layers.values() if layer.losses]
    _remember_if_small(lossy)
    return lossy


def _remember_if_small(layers: list[LossyLayer]) -> None:
    """Have each loss work out the reference's side once. Else it doubles the cost of each replay."""
    values = [loss.value for layer in layers for loss in layer.losses]
    if sum(value.size * value.dtype.itemsize for value in values) > KEPT_BYTES:
        return
    for layer in layers:
        layer.losses = [dataclasses.replace(loss, ours=functools.cache(loss.ours)) for loss in layer.losses]


def _grids_of_results(shadow: Shadow) -> dict[Value, Grid]:
    """Return the grid of each result that its readers get only in rounded form."""
    by_family = handing_on.grids_of_all_readers(shadow)
    grids = {}
    for value, row in shadow.rows.items():
        grid = by_family.get(shadow.catalog.family[row.partner.index])
        is_a_float_result = value.step is not None and value.dtype.is_floating_point
        is_rounded_already = bool(shadow.catalog.items[row.partner.index].kind & _ROUNDS)
        # A grid that stands for a ReLU too rounds the ReLU's result.
        if grid and is_a_float_result and not is_rounded_already and not grid_rows.is_clipped_next(row):
            grids[value] = grid
    return grids


def _key_of(shadow: Shadow, row: Row, keys: dict[Value, Hashable]) -> Hashable:
    """Return what a row has in common with the others of its layer, given the `keys` of the earlier rows."""
    steps = _computing(shadow, row)
    for step in blame.likeliest_first(steps)[:1]:
        matrix = weights.matrix_of(step)
        if matrix is not None:
            return step.site.first_path, matrix

    operands = [operand for operand in shadow.operands(row.value) if operand.dynamic]
    only_finishes_its_operand = len(operands) == 1 and all(map(_is_bias_or_relu, steps))
    if only_finishes_its_operand and (not steps or len(operands[0].users) == 1):
        return keys.get(operands[0], row.value)
    return row.value


def _computing(shadow: Shadow, row: Row) -> list[Step]:
    """Return the steps of a row that compute something from the input."""
    return [step for step in shadow.span(row.value) if not step.moves and step.outputs[0].dynamic]


def _is_bias_or_relu(step: Step) -> bool:
    adds_a_vector = step.name == "add" and any(
        len(operand.shape) == 1 and not operand.dynamic for operand in step.inputs
    )
    return adds_a_vector or kinds.clips(step)
