"""Judges a weight's rounded copy: it may be as far off as rounding to its grid explains, and no further.

The copy is measured as a whole, by rows and by blocks, since one wrong scale is lost in the error of a whole
matrix. The grid's step always comes from the reference's range: a graph's own scales would excuse themselves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphcheck.align.match.limits import Judgement
from graphcheck.tensors.deferred import ordinary
from graphcheck.tensors.trace import Stored

RELATED = 0.75  # the least cosine of a copy: six times the 0.125 by which the sketches of strangers correlate
_CHUNK = 1 << 18  # elements that stay in the cache
# GPTQ and its kin move weights past the nearest step on purpose, and a search for the scale clips outliers.
_OVER_ROUNDING = 2
_OVER_ROUNDING_IN_A_BLOCK = 6
_SIGMAS = 6  # of a row's gain, which a million healthy rows stay within
_STORED_SCALES = 2.0**-7  # their own rounding, in bf16 at worst
_UNIFORM_VARIANCE_DIVISOR = 12  # an error that is even over one step has a twelfth of that step's square


class CopyVerdict(NamedTuple):
    """The verdict on a copy."""

    verdict: Judgement
    detail: str  # what is wrong with it, if it fails


class _ErrorSums(NamedTuple):
    """Sums over the elements of each block, of each row, or of a whole matrix."""

    squares: torch.Tensor  # of the exact weights
    crossed: torch.Tensor  # of each weight times its error, which shows a gain
    errors: torch.Tensor  # of the errors' squares
    allowed: torch.Tensor  # what `errors` is on average after rounding to the nearest step
    crossed_variance: torch.Tensor  # the variance that such rounding gives `crossed`
    clipped: torch.Tensor  # what `crossed` may lose where a grid cannot reach both ends of a block


class _Block(NamedTuple):
    """One block of a row. Blocks sort by how far they are over their limits."""

    excess: float  # of its errors' squares
    row: int
    number: int
    error: float
    limit: float

    def fault(self, grid: str) -> CopyVerdict | None:
        """Return a failure if it is over its limit."""
        if not self.excess > 0:
            return None
        place = f"block {self.number} of row {self.row} of its weight"
        detail = f"{place} is further off than rounding to {grid} explains"
        return CopyVerdict(Judgement(self.error, self.limit, passed=False), detail)


def measure_copy(exact: torch.Tensor, stored: Stored, rows: slice) -> CopyVerdict | None:
    """Judge some stored rows as a copy of `exact`. Returns None if they are a copy of something else."""
    block_length = stored.block or exact.shape[1]
    rows_of_chunks = []
    worst_blocks = []
    for first_row, by_block in _sums_by_block(exact, stored, rows, block_length):
        rows_of_chunks.append([sums.sum(1, dtype=torch.float64) for sums in by_block])
        worst_blocks.append(_worst_block(by_block, first_row))
    by_row = _ErrorSums(*map(torch.cat, zip(*rows_of_chunks, strict=True)))
    squares = float(by_row.squares.sum())
    crossed = float(by_row.crossed.sum())
    errors = float(by_row.errors.sum())
    if not _are_related(squares, crossed, errors):
        return None

    grid = f"{stored.bits} bits"
    if block_length < exact.shape[1]:
        grid += f" in blocks of {block_length}"
    as_one_row = _ErrorSums(*(sums.sum()[None] for sums in by_row))
    fault = (
        _worst_row(as_one_row, grid, subject="its weight")
        or _worst_row(by_row, grid, subject="row {row} of its weight")
        or max(worst_blocks).fault(grid)
    )
    if fault is not None:
        return fault
    limit = _OVER_ROUNDING * math.sqrt(float(by_row.allowed.sum()) / squares)
    return CopyVerdict(Judgement(math.sqrt(errors / squares), limit, passed=True), "")


def _are_related(squares: float, crossed: float, errors: float) -> bool:
    """Say whether the cosine between a weight and a copy, worked out from their sums, is a copy's."""
    inner_product = squares + crossed
    squares_of_copy = max(squares + 2 * crossed + errors, 0)
    return inner_product > RELATED * math.sqrt(squares * squares_of_copy)


def _worst_row(sums: _ErrorSums, grid: str, *, subject: str) -> CopyVerdict | None:
    """Return a failure for the row whose gain, or else whose error, is furthest over its limit.

    `subject` names that row in the detail, with `{row}` for its number.
    """
    squares = sums.squares.clamp(min=torch.finfo(torch.float32).tiny)
    rounding_error = (sums.allowed / squares).sqrt()

    gains = sums.crossed / squares
    # The best scale shrinks a row by the share of it that rounding loses.
    shrinkage = _OVER_ROUNDING * rounding_error**2
    gain_limits = shrinkage + _SIGMAS * sums.crossed_variance.sqrt() / squares + _STORED_SCALES
    gain_limits += (sums.clipped / squares).where(gains < 0, 0)
    row = _furthest_over(gains.abs(), gain_limits)
    if row is not None:
        detail = f"{subject.format(row=row)} is {1 + gains[row]:.3g} times the model's: check its scales"
        return CopyVerdict(Judgement(abs(float(gains[row])), float(gain_limits[row]), passed=False), detail)

    errors = (sums.errors / squares).sqrt()
    error_limits = _OVER_ROUNDING * rounding_error + _STORED_SCALES
    row = _furthest_over(errors, error_limits)
    if row is not None:
        detail = f"{subject.format(row=row)} is further off than rounding to {grid} explains"
        return CopyVerdict(Judgement(float(errors[row]), float(error_limits[row]), passed=False), detail)
    return None


def _furthest_over(amounts: torch.Tensor, limits: torch.Tensor) -> int | None:
    """Return the position of the amount that is the most times its limit; None if none is over it."""
    ratios = amounts / limits
    worst = int(ratios.argmax())
    return worst if ratios[worst] > 1 else None


def _worst_block(sums: _ErrorSums, first_row: int) -> _Block:
    """Return the block of some rows whose error is furthest over its limit, or least under it."""
    # Beside a large block, a tiny one may be rounded away with its scale.
    lost_with_scale = _STORED_SCALES**2 * sums.squares.amax(1, keepdim=True)
    limits = _OVER_ROUNDING_IN_A_BLOCK**2 * sums.allowed + lost_with_scale
    excess = sums.errors - limits
    row, number = divmod(int(excess.argmax()), excess.shape[1])
    squares = float(sums.squares[row, number]) or 1.0
    error = math.sqrt(float(sums.errors[row, number]) / squares)
    limit = math.sqrt(float(limits[row, number]) / squares)
    return _Block(float(excess[row, number]), first_row + row, number, error, limit)


def chunks_of(row_count: int, width: int) -> list[slice]:
    """Return a matrix's rows in runs that stay in the cache."""
    length = _CHUNK // max(width, 1) + 1
    return [slice(start, min(start + length, row_count)) for start in range(0, row_count, length)]


def side_by_side(
    exact: torch.Tensor, stored: Stored, rows: slice
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Yield a few rows at a time of a weight and of its copy, with the number of the first."""
    for some in chunks_of(*exact.shape):
        rounded = stored.read(slice(rows.start + some.start, rows.start + some.stop))
        yield some.start, ordinary(exact[some]).float().cpu(), torch.from_numpy(rounded)


def _sums_by_block(
    exact: torch.Tensor, stored: Stored, rows: slice, block_length: int
) -> Iterator[tuple[int, _ErrorSums]]:
    """Yield the sums of each block, for a few rows at a time, with the number of the first."""
    shared_range = None
    if not stored.block:  # the whole matrix has one scale
        shared_range = 0.0
        for _, exact_rows, rounded_rows in side_by_side(exact, stored, rows):
            shared_range = max(shared_range, float(exact_rows.abs().max()), float(rounded_rows.abs().max()))
    for first_row, exact_rows, rounded_rows in side_by_side(exact, stored, rows):
        weights = _in_blocks(exact_rows, block_length)
        errors = _in_blocks(rounded_rows - exact_rows, block_length)
        yield first_row, _sums_of_chunk(weights, errors, stored, shared_range)


def _in_blocks(rows: torch.Tensor, block_length: int) -> torch.Tensor:
    """Return a matrix by row, block and element, with each row's last block filled up with zeros."""
    missing = -rows.shape[1] % block_length
    if missing:
        rows = torch.nn.functional.pad(rows, (0, missing))
    return rows.unflatten(1, (-1, block_length))


def _sums_of_chunk(
    weights: torch.Tensor, errors: torch.Tensor, stored: Stored, shared_range: float | None
) -> _ErrorSums:
    """Return the sums of each block, given the exact weights and their errors in blocks."""
    block_length = weights.shape[2]
    squares = _sums_of_squares(weights)
    lowest, highest = weights.amin(2), weights.amax(2)
    ranges = highest.maximum(-lowest) if shared_range is None else torch.full_like(squares, shared_range)
    step = ranges / (2 ** (stored.bits - 1) - 1)  # a symmetric grid, which is the coarsest
    # A small float's step also grows with the number, by its epsilon.
    fourth_powers = _sums_of_squares(weights.square()) if stored.epsilon else 0.0
    return _ErrorSums(
        squares=squares,
        crossed=(weights * errors).sum(2),
        errors=_sums_of_squares(errors),
        allowed=(block_length * step**2 + stored.epsilon**2 * squares) / _UNIFORM_VARIANCE_DIVISOR,
        crossed_variance=(step**2 * squares + stored.epsilon**2 * fourth_powers) / _UNIFORM_VARIANCE_DIVISOR,
        clipped=_count_clipped(weights, lowest, highest) * ranges**2 / 2 ** (stored.bits - 1),
    )


def _count_clipped(weights: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor) -> torch.Tensor:
    """Count in each block the elements that a grid from -8 to 7 must cut by a whole step.

    Those are the ones at one end, where both ends are equally far out. That is rare, but for weights that had
    few values already, as GPT-OSS's have.
    """
    counts = torch.zeros_like(highest)
    is_tied = highest == -lowest
    blocks, ends = weights[is_tied], highest[is_tied][:, None]
    counts[is_tied] = (blocks == ends).sum(1).maximum((blocks == -ends).sum(1)).to(counts.dtype)
    return counts


def _sums_of_squares(blocks: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(blocks, dim=2).square()  # which makes no copy of the blocks
