"""Holds each weight that a graph keeps in a few bits to its grid, and lets the reference compute with it.

Such rounding moves a layer by a tenth, which would hide most faults. Once it is adopted, as an activation
is, the layer is held to its own arithmetic again.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from graphcheck.align.match.limits import Judgement
from graphcheck.reference import kinds
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Stored

_SKETCH = 64  # columns: strangers then correlate by 0.125 or so, and one row in two precisions by over 0.9
_RELATED = 0.75  # six times that spread
_PROBED_ROWS = 8  # a padding row is all zeros, so the largest of a few stands for its matrix
_CHUNK = 1 << 18  # elements that stay in the cache
# GPTQ and its kin move weights past the nearest step on purpose, and a search for the scale clips outliers.
_OVER_ROUNDING, _OVER_ROUNDING_IN_A_BLOCK = 2, 6
_SIGMAS = 6  # of a row's gain, which a million healthy rows stay within
_STORED_SCALES = 2.0**-7  # their own rounding, in bf16 at worst


class _Match(NamedTuple):
    stored: Stored
    rows: slice
    turned: bool  # the operand is the transpose of those rows
    verdict: Judgement
    detail: str


@dataclass(frozen=True)
class Weight:
    """An operand of the reference, and the candidate's rounded copy of it."""

    step: Step
    operand: Value
    match: _Match

    def tensor(self) -> torch.Tensor:
        rows = torch.from_numpy(self.match.stored.read(self.match.rows))
        return (rows.T if self.match.turned else rows.reshape(self.operand.shape)).to(
            self.operand.device, self.operand.dtype
        )


# Every sample and step meets the same weights, and measuring them all takes seconds.
_KNOWN: weakref.WeakKeyDictionary[Stored, dict[object, _Match | None]] = weakref.WeakKeyDictionary()


def matched(steps: list[Step], stored: Sequence[Stored]) -> list[Weight]:
    """Find the rounded copy of each weight that a product or a lookup reads."""
    if not stored:
        return []
    known, uses = _KNOWN.setdefault(stored[0], {}), {}
    for step, operand in _uses(steps):
        tensor = Replay().get(operand).detach()
        uses[step, operand] = (_mark(tensor), not kinds.is_product(step)), tensor
    fresh = {key: tensor for key, tensor in uses.values() if key not in known}
    known |= dict.fromkeys(fresh) | dict(_matches(fresh, stored))
    found = [Weight(*use, match) for use, (key, _) in uses.items() if (match := known[key])]
    # A scale that follows may have been folded into the weight, and then only the layer's result can tell.
    return [weight for weight in found if weight.match.verdict.passed or not _is_scaled_next(weight.step)]


def given(weights: list[Weight]) -> dict[Value, Any]:
    """Return what the replay takes for those operands; a tied weight's other readers keep the exact one."""
    views = (v for weight in weights for step in weight.operand.users if step.moves for v in step.outputs)
    exact = {view: functools.partial(Replay().get, view) for view in views}
    return exact | {weight.operand: weight.tensor for weight in weights}


def _uses(steps: list[Step]) -> Iterator[tuple[Step, Value]]:
    for step in steps:
        if kinds.is_product(step) or step.name in ("embedding", "gather"):
            for operand in step.inputs:
                flat = len(operand.shape) == 2 or (len(operand.shape) > 2 and "conv" in step.name)
                if flat and operand.size and operand.dtype.is_floating_point and _is_weight(operand):
                    yield step, operand


def _is_weight(value: Value) -> bool:
    while value.step and value.step.moves and value.step.inputs:
        value = value.step.inputs[0]
    return value.step is None and not (value.dynamic or value.opaque)


def _mark(tensor: torch.Tensor) -> object:
    rows = tensor.flatten(1)
    return tuple(tensor.shape), rows[
        :: len(rows) // _SKETCH + 1, :: rows.shape[1] // _SKETCH + 1
    ].double().cpu().numpy().tobytes()


def _is_scaled_next(step: Step) -> bool:
    value = step.outputs[0]
    while len(value.users) == 1 and value.users[0].moves and value.users[0].outputs:
        value = value.users[0].outputs[0]
    scaling = (user for user in value.users if "batch" in user.name or user.name in ("mul", "div"))
    return any(sum(each.dynamic for each in user.inputs) == 1 for user in scaling)


def _matches(tensors: dict[Any, torch.Tensor], stored: Sequence[Stored]) -> Iterator[tuple[object, _Match]]:
    """One stored matrix may hold several of the reference's one under another, as query, key and value."""
    probes: dict[tuple[int, bool], list[tuple[Any, bool, int, np.ndarray]]] = {}
    for key, tensor in tensors.items():
        for turned in (False, True)[: 1 + (tensor.dim() == 2)]:
            rows = _rows(tensor, turned)
            first = rows[:_PROBED_ROWS, :_SKETCH].float().cpu().numpy()
            row = int(np.abs(first).sum(1).argmax())
            probes.setdefault((rows.shape[1], key[1]), []).append((key, turned, row, _unit(first)[row]))
    near: dict[Any, list[tuple[float, Stored, slice, bool]]] = {}
    for each in stored:
        if asked := probes.get((each.shape[1], each.gathered)):
            cosines = _unit(each.read(slice(None))[:, :_SKETCH]) @ np.array([probe[3] for probe in asked]).T
            for (key, turned, row, _), column in zip(asked, cosines.T, strict=True):
                count = len(_rows(tensors[key], turned))
                if (fitting := column[row : max(row, row + each.shape[0] - count + 1)]).max(
                    initial=0
                ) > _RELATED:
                    start = int(fitting.argmax())
                    near.setdefault(key, []).append(
                        (float(fitting[start]), each, slice(start, start + count), turned)
                    )
    for key, found in near.items():
        for _, each, rows_, turned in sorted(found, key=lambda entry: -entry[0])[:_PROBED_ROWS]:
            if judged := _judged(_rows(tensors[key], turned), each, rows_):
                yield key, _Match(each, rows_, turned, *judged)
                break


def _rows(tensor: torch.Tensor, turned: bool) -> torch.Tensor:
    return tensor.T if turned else tensor.flatten(1)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(np.float32).tiny)


def _judged(exact: torch.Tensor, stored: Stored, rows: slice) -> tuple[Judgement, str] | None:
    """Measure a copy as a whole, by rows and by blocks. None if it is a copy of something else."""
    rounded, block = torch.from_numpy(stored.read(rows)), stored.block or exact.shape[1]
    top = None if stored.block else max(float(exact.abs().max()), float(rounded.abs().max()))
    count = _CHUNK // exact.shape[1] + 1
    pieces = [
        _sums(a.float().cpu(), b, block, stored, top)
        for a, b in zip(exact.split(count), rounded.split(count), strict=True)
    ]
    sums = [torch.cat(each).double() for each in zip(*pieces, strict=True)]
    squares, crossed, errors, allowed, _ = sums
    own, cross, error = (float(each.sum()) for each in (squares, crossed, errors))
    if not own + cross > _RELATED * math.sqrt(own * max(own + 2 * cross + error, 0)):
        return None
    grid = f"{stored.bits} bits{f' in blocks of {block}' if block < exact.shape[1] else ''}"
    rowwise = [each.sum(1) for each in sums]
    for where, (own_, cross_, error_, noise, chance) in (
        ("its weight", [each.sum()[None] for each in rowwise]),
        ("row {} of its weight", rowwise),
    ):
        own_ = own_.clamp(min=torch.finfo(torch.float32).tiny)
        gain, spread = cross_ / own_, (noise / own_).sqrt()
        # The best scale shrinks a row by the share of it that rounding loses.
        most = _OVER_ROUNDING * spread**2 + _SIGMAS * chance.sqrt() / own_ + _STORED_SCALES
        if (gain.abs() / most)[worst := int((gain.abs() / most).argmax())] > 1:
            said = f"{where.format(worst)} is {1 + gain[worst]:.3g} times the model's: check its scales"
            return Judgement(abs(float(gain[worst])), float(most[worst]), False), said
        moved, most = (error_ / own_).sqrt(), _OVER_ROUNDING * spread + _STORED_SCALES
        if (moved / most)[worst := int((moved / most).argmax())] > 1:
            said = f"{where.format(worst)} is further off than rounding to {grid} explains"
            return Judgement(float(moved[worst]), float(most[worst]), False), said
    # Beside a large block, a tiny one may be rounded away with its scale.
    most = _OVER_ROUNDING_IN_A_BLOCK**2 * allowed + _STORED_SCALES**2 * squares.amax(1, keepdim=True)
    if (errors - most).flatten()[worst := int((errors - most).argmax())] > 0:
        row, column = divmod(worst, errors.shape[1])
        size = float(squares[row, column]) or 1.0
        said = f"block {column} of row {row} of its weight is further off than rounding to {grid} explains"
        error, limit = (math.sqrt(float(each[row, column]) / size) for each in (errors, most))
        return Judgement(error, limit, False), said
    return Judgement(math.sqrt(error / own), _OVER_ROUNDING * math.sqrt(float(allowed.sum()) / own), True), ""


def _sums(
    exact: torch.Tensor, rounded: torch.Tensor, block: int, stored: Stored, top: float | None
) -> list[torch.Tensor]:
    """Sum by block: the squares, their product with the error, the error's squares, the allowed ones, and
    the variance that rounding gives that product.
    """
    ours, gap = (
        torch.nn.functional.pad(t, (0, -t.shape[1] % block)).unflatten(1, (-1, block))
        for t in (exact, rounded - exact)
    )
    squares = ours.square().sum(2)
    # The range is the reference's, since a graph's own scales would excuse themselves.
    reach = ours.abs().amax(2) if top is None else torch.full_like(squares, top)
    step = reach / (2 ** (stored.bits - 1) - 1)  # a symmetric grid, which is the coarsest
    # An error that is even over one step has a twelfth of its square; a float's step grows with the number.
    allowed = (block * step**2 + stored.epsilon**2 * squares) / 12
    fourths = ours.square().square().sum(2) if stored.epsilon else 0.0
    chance = (step**2 * squares + stored.epsilon**2 * fourths) / 12
    return [squares, (ours * gap).sum(2), gap.square().sum(2), allowed, chance]
