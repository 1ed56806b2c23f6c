"""Rounds a matrix to a few bits, with a scale for each block of a row.

Few bits lose much, so a block gets more care than its nearest steps. Its range is cut to where its error is
least. And each column's rounding error is made up for by the columns that are rounded after it, as far as
their operands resemble its own; this is the idea of GPTQ.

The invariant: no weight moves further than `compare` allows a rounded one to.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphcheck.repair.lowering.in_place.grids import Form, Rounded

_SHARES_OF_A_RANGE = (
    1.0,
    0.95,
    0.9,
    0.85,
    0.8,
    0.75,
)  # that are tried; the whole one is first, and wins a tie
_SHARES_OF_AN_END = (1.0, 0.9, 0.8)  # the same for each end of a range with a zero point
_ENOUGH_BITS = 8  # with so many, the nearest steps of the whole range lose too little to care
_CACHED_ELEMENTS = 1 << 16  # are worked on at once
_BATCH_COLUMNS = 64  # take the errors of all earlier ones in one product
_LEAST_DISTRUST = 0.05  # of the operands' correlations, which keeps their matrix well conditioned
_MOST_DISTRUST = (
    0.15  # beyond that, with far fewer vectors than channels; more wastes the few strong directions
)
_QUIETEST_CHANNEL = 0.1  # of the median power: one that was quiet on the samples may be loud on other inputs
# Such care moves weights past their nearest steps. A row may use so much of what `compare` allows it.
_SHARE_OF_THE_ALLOWED = 0.8
_ALLOWED_IN_A_ROW = 2  # times the error of plain rounding
_ALLOWED_IN_A_BLOCK = 6
_ALLOWED_SIGMAS = 6  # of a row's gain
_UNIFORM_VARIANCE = 1 / 12  # of an error that is even over one step


class Operands:
    """What a matrix was multiplied by on the samples."""

    def __init__(self, vectors: np.ndarray) -> None:
        # A few tokens are thousands of times the others, and a norm soon undoes that. Each counts the same.
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        self._vectors = vectors / np.maximum(lengths, np.finfo(np.float32).tiny)
        powers = np.square(self._vectors).mean(axis=0)
        self.powers = powers + _QUIETEST_CHANNEL * float(np.median(powers) or powers.mean() or 1.0)

    def correlations(self) -> np.ndarray:
        """Return the channels' mean products. Few vectors show some by chance, so those are trusted less."""
        count, channels = self._vectors.shape
        distrust = _LEAST_DISTRUST + _MOST_DISTRUST * channels / (channels + count)
        products = (self._vectors.T @ self._vectors).astype(np.float64) * ((1 - distrust) / count)
        np.fill_diagonal(products, self.powers)
        return products


def in_blocks(
    exact: np.ndarray, form: Form, scale_type: np.dtype, operands: Operands | None, *, is_final: bool = True
) -> Rounded:
    """Round a matrix to a form with blocks. `operands` say which errors matter; a table has none.

    Unless it `is_final`, only the ranges are chosen, which is enough to compare two forms.
    """
    row_count, column_count = exact.shape
    filling = -column_count % form.block
    columns = np.zeros((column_count + filling, row_count), np.float32)  # each is contiguous so
    columns[:column_count] = exact.T
    blocks = columns.reshape(-1, form.block, row_count)
    is_careful = is_final and form.bits < _ENOUGH_BITS

    # Where a few operands drown the others, a search that heeds them cuts the others' weights short.
    importances = [np.ones(column_count, np.float32)]
    if operands is not None:
        importances.insert(0, operands.powers)
    for importance in importances:
        grid, integers = _nearest(blocks, np.pad(importance, (0, filling)), form, scale_type)
        if not is_careful:
            break
        if operands is not None:
            integers = _with_errors_made_up(columns, grid, operands).reshape(blocks.shape)
        moves = _Moves.of(blocks, integers, grid)
        if not moves.have_shrunk_the_whole:
            break

    if is_careful:
        _round_plainly(moves.strays, blocks, integers, grid, form, scale_type)
    return Rounded(
        np.ascontiguousarray(integers.transpose(2, 0, 1)),
        np.ascontiguousarray(grid.scales.T, scale_type),
        np.ascontiguousarray(grid.zero_points.T, np.uint8),
        column_count,
    )


class _Grid(NamedTuple):
    """The steps of each block."""

    scales: np.ndarray  # [block, row]
    zero_points: np.ndarray
    top: int  # the largest integer

    def steps_of(self, blocks: np.ndarray) -> np.ndarray:
        """Return each weight's nearest step, counted from zero."""
        steps = blocks * (1 / self.scales)[:, None]
        np.rint(steps, out=steps)
        np.maximum(steps, -self.zero_points[:, None], out=steps)
        return np.minimum(steps, self.top - self.zero_points[:, None], out=steps)


def _some_rows(blocks: np.ndarray) -> Iterator[slice]:
    count = max(_CACHED_ELEMENTS // (blocks.shape[0] * blocks.shape[1]), _BATCH_COLUMNS)
    return (slice(start, start + count) for start in range(0, blocks.shape[2], count))


def _nearest(
    blocks: np.ndarray, importance: np.ndarray, form: Form, scale_type: np.dtype
) -> tuple[_Grid, np.ndarray]:
    """Return the best grid of each block, and each weight's nearest integer on it."""
    by_block = blocks.shape[::2]
    grid = _Grid(np.empty(by_block, np.float32), np.empty(by_block, np.float32), 2**form.bits - 1)
    integers = np.empty(blocks.shape, np.uint8)
    for rows in _some_rows(blocks):
        some = np.ascontiguousarray(blocks[..., rows])
        best = _best_grid(some, importance.reshape(-1, 1, form.block), form, scale_type)
        grid.scales[:, rows] = best.scales
        grid.zero_points[:, rows] = best.zero_points
        integers[..., rows] = best.steps_of(some) + best.zero_points[:, None]
    return grid, integers


def _best_grid(blocks: np.ndarray, importance: np.ndarray, form: Form, scale_type: np.dtype) -> _Grid:
    """Return for each block the grid with the least squared error, weighted by its columns' importance."""
    best = None
    least_errors = np.full(blocks.shape[::2], np.inf, np.float32)
    for grid in _grids_to_try(blocks, form, scale_type):
        misses = grid.steps_of(blocks)
        misses *= grid.scales[:, None]
        misses -= blocks
        errors = (importance @ np.square(misses, out=misses))[:, 0]
        best = best or grid
        is_better = errors < least_errors
        scales = np.where(is_better, grid.scales, best.scales)
        best = _Grid(scales, np.where(is_better, grid.zero_points, best.zero_points), grid.top)
        least_errors = np.minimum(errors, least_errors)
    assert best
    return best


def _grids_to_try(blocks: np.ndarray, form: Form, scale_type: np.dtype) -> Iterator[_Grid]:
    low = blocks.min(axis=1, initial=0)
    high = blocks.max(axis=1, initial=0)
    top = 2**form.bits - 1
    middle = 2 ** (form.bits - 1)
    count = None if form.bits < _ENOUGH_BITS else 1

    def as_stored(scales: np.ndarray) -> np.ndarray:
        least = np.float32(
            max(float(np.finfo(scale_type).smallest_subnormal), float(np.finfo(np.float32).tiny))
        )
        return np.copysign(np.maximum(np.abs(scales), least), scales).astype(scale_type).astype(np.float32)

    if form.has_zero_points:
        for low_share, high_share in itertools.product(_SHARES_OF_AN_END[:count], repeat=2):
            scales = as_stored((high * high_share - low * low_share) / top)
            yield _Grid(scales, np.rint(-low * low_share / scales).clip(0, top), top)
        return
    # The grid has one step more below zero than above. The sign of the scale gives that to the larger end.
    larger_end = np.where(high > -low, high, low)
    middles = np.full_like(low, middle)
    for share in _SHARES_OF_A_RANGE[:count]:
        yield _Grid(as_stored(larger_end * (share / -middle)), middles, top)


def _with_errors_made_up(columns: np.ndarray, grid: _Grid, operands: Operands) -> np.ndarray:
    """Return the integers of each column, with the loudest operands' columns rounded first.

    With the correlations written as U D U', for an upper triangle U with ones on its diagonal, the product's
    squared error is a sum of independent terms. The j-th is that of column j plus U[i, j] times the error of
    each earlier column i. So each column is rounded with just that added.
    """
    order = np.argsort(-operands.powers, kind="stable")
    backwards = order[::-1]
    triangle = np.linalg.cholesky(operands.correlations()[np.ix_(backwards, backwards)])[::-1, ::-1]
    feedback = np.ascontiguousarray((triangle / triangle.diagonal()).T, np.float32)  # [later, earlier]
    block_length = len(columns) // len(grid.scales)
    inverse_scales = 1 / grid.scales

    integers = np.repeat(grid.zero_points.astype(np.uint8), block_length, axis=0)  # as the filling stays
    errors = np.zeros((len(order), columns.shape[1]), np.float32)  # in the order of the rounding
    for start in range(0, len(order), _BATCH_COLUMNS):
        batch = order[start : start + _BATCH_COLUMNS]
        wanted = columns[batch] + feedback[start : start + len(batch), :start] @ errors[:start]
        for turn, column in enumerate(batch, start):
            block = column // block_length
            aim = wanted[turn - start] + feedback[turn, start:turn] @ errors[start:turn]
            nearest = np.rint(aim * inverse_scales[block]) + grid.zero_points[block]
            integers[column] = nearest = np.minimum(np.maximum(nearest, 0), grid.top)
            errors[turn] = columns[column] - (nearest - grid.zero_points[block]) * grid.scales[block]
    return integers


class _Moves(NamedTuple):
    """How far rounding has moved the weights. Each is a sum over a block, by [block, row]."""

    errors: np.ndarray  # of their squares
    crossed: np.ndarray  # of each weight times its error, which shows a gain
    plain: np.ndarray  # what `errors` is on average, with the nearest steps of a symmetric grid
    crossed_variance: np.ndarray  # the variance that those give `crossed`

    @classmethod
    def of(cls, blocks: np.ndarray, integers: np.ndarray, grid: _Grid) -> _Moves:
        moves = cls(*(np.empty(grid.scales.shape) for _ in cls._fields))
        for rows in _some_rows(blocks):
            exact = np.ascontiguousarray(blocks[..., rows])
            errors = (integers[..., rows] - grid.zero_points[:, None, rows]) * grid.scales[
                :, None, rows
            ] - exact
            variances = np.square(np.abs(exact).max(axis=1) / (grid.top // 2)) * _UNIFORM_VARIANCE
            moves.errors[:, rows] = np.square(errors).sum(axis=1)
            moves.crossed[:, rows] = (exact * errors).sum(axis=1)
            moves.plain[:, rows] = variances * blocks.shape[1]
            moves.crossed_variance[:, rows] = variances * np.square(exact).sum(axis=1)
        return moves

    def _have_a_gain(self, axis: int | None) -> np.ndarray:
        by_chance = _ALLOWED_SIGMAS * np.sqrt(self.crossed_variance.sum(axis))
        allowed = _ALLOWED_IN_A_ROW * self.plain.sum(axis) + by_chance
        return np.abs(self.crossed.sum(axis)) > allowed

    @property
    def have_shrunk_the_whole(self) -> bool:
        return bool(self._have_a_gain(axis=None))

    @property
    def strays(self) -> np.ndarray:
        """The rows whose errors or whose gain are no longer like those of plain rounding."""
        errors = self.errors / _SHARE_OF_THE_ALLOWED**2
        has_a_far_block = (errors > _ALLOWED_IN_A_BLOCK**2 * self.plain).any(axis=0)
        is_far = errors.sum(axis=0) > _ALLOWED_IN_A_ROW**2 * self.plain.sum(axis=0)
        return np.flatnonzero(has_a_far_block | is_far | self._have_a_gain(axis=0))


def _round_plainly(
    rows: np.ndarray, blocks: np.ndarray, integers: np.ndarray, grid: _Grid, form: Form, scale_type: np.dtype
) -> None:
    """Give some rows their nearest steps on their whole ranges, in `integers` and in `grid`."""
    plain = next(_grids_to_try(blocks[..., rows], form, scale_type))
    grid.scales[:, rows] = plain.scales
    grid.zero_points[:, rows] = plain.zero_points
    integers[..., rows] = plain.steps_of(blocks[..., rows]) + plain.zero_points[:, None]
