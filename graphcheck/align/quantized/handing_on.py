"""Lets the reference go on from an activation as its readers get it: rounded to its grid.

The idea: a result is paired with the float tensor before its QuantizeLinear, so the rounding falls into the
span of each reader. A grid that fits the whole tensor may still take all of a part, as of scores that lie
beside boxes. A reader that depends on that part then fails, or finds no partner, although it is right.

The invariant: only what a fitting grid rounds away is taken off the readers. What a grid clips, and what is
lost to one that is too coarse or is read with another scale, stays an error. The outputs' budget binds too.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphcheck.align.match.grid_limits import TOO_COARSE
from graphcheck.align.match.grids import Grid
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.precision import INT8
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given, own_value
from graphcheck.reference.tape import Value
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Op, Trace, Traced

Rounding = Callable[[np.ndarray], np.ndarray]

_OF_THE_LIMIT = 0.5  # usual rounding moves a row by a quarter of its limit, and is no reason for it to fail


def grids_of_all_readers(shadow: Shadow) -> dict[int, Grid]:
    """Return, by their families, the grid of each tensor that is read only through that grid."""
    catalog = shadow.catalog
    by_integers = {index: grid for index, grid in shadow.grids.items() if not grid.misread}
    outputs = set(catalog.trace.outputs)
    by_family = {}
    for grid in by_integers.values():
        family = catalog.family[grid.source]
        members = catalog.members[family]
        readers = {child for member in members for child in catalog.children[member]}.difference(members)
        is_an_output = any(catalog.items[member].name in outputs for member in members)
        if not is_an_output and all(_are_alike(grid, by_integers.get(reader)) for reader in readers):
            by_family[family] = grid
    return by_family


def _are_alike(grid: Grid, other: Grid | None) -> bool:
    return other is not None and (grid.step, grid.low) == (other.step, other.low)


def has_calibrated_grids(trace: Trace) -> bool:
    """Say whether a candidate rounds to scales that were fixed beforehand."""
    return any(Op.QUANTIZES in tensor.kind for tensor in trace.tensors)


def with_rounding(shadow: Shadow) -> Trace | None:
    """Return the trace that hands on each tensor with a fitting grid rounded, if that may mend a row."""
    catalog = shadow.catalog
    if not shadow.faults:
        return None
    steps = {family: grid.step for family, grid in grids_of_all_readers(shadow).items() if _fits(grid)}
    # A result of which nothing is left looks like no partner, so that its pair is a guess.
    has_a_guess = any(not row.sure or row.kind != "value" for row in shadow.faults)
    may_mend = has_a_guess or any(_is_moved_by_rounding(shadow, row, steps) for row in shadow.faults)
    if not (steps and may_mend):
        return None

    tensors: list[Traced] = []
    for tensor, family in zip(catalog.items, catalog.family, strict=True):
        if family in steps:
            tensor = dataclasses.replace(tensor, handed_on=functools.partial(to_steps, step=steps[family]))
        tensors.append(tensor)
    return catalog.trace.with_tensors(tensors)


def _is_moved_by_rounding(shadow: Shadow, row: Row, steps: dict[int, float]) -> bool:
    """Say whether a row computes clearly other values from operands that are rounded to these steps."""
    rounded = _rounded_operands(
        shadow, row.value, {family: functools.partial(to_steps, step=step) for family, step in steps.items()}
    )
    before, after = own_value(shadow.given, row.value), own_value(rounded, row.value)
    if before is None or after is None or before.shape != after.shape:
        return False
    moved = INT8.error(before, after, difference(before, after, masks=True))
    return moved > _OF_THE_LIMIT * row.verdict.limit


def _rounded_operands(shadow: Shadow, value: Value, roundings: Mapping[int, Rounding]) -> Given:
    """Return the adopted values, with each operand of a span rounded as is given for its partner's family."""
    given = dict(shadow.given)
    for operand in shadow.operands(value):
        row = shadow.rows.get(operand)
        rounding = roundings.get(shadow.catalog.family[row.partner.index]) if row else None
        if rounding is not None and operand.dtype.is_floating_point:
            given[operand] = functools.partial(read_rounded, shadow.given[operand], rounding)
    return given


def read_rounded(read: Callable[[], Any], rounding: Rounding) -> Any:
    """Return an adopted tensor with its values rounded."""
    tensor = read()
    return to_torch(rounding(sampling.plain(tensor))).to(tensor)


def _fits(grid: Grid) -> bool:
    """Say whether the values of this run use enough of a grid's range."""
    values = grid.catalog.items[grid.source].read()
    values = values[np.isfinite(values)]
    least = 0.0 if grid.low == 0 else float(values.min(initial=0))  # such a grid may stand for a ReLU too
    width = float(values.max(initial=0)) - least
    return grid.step * INT8.levels <= TOO_COARSE * width


def to_steps(array: np.ndarray, step: float) -> np.ndarray:
    """Return these values rounded to whole steps, and not clipped."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.round(array / step) * step
    return np.where(np.isfinite(rounded), rounded, array)
