"""Families of ops that torch does not take apart, written out from what its manual says that they compute.

Each avoids the op's own translation and kernel, whichever of them is wrong. A definition takes the op's own
arguments, under ATen's names, after those that pick the op from its family. One that cannot express its
arguments returns `NotImplemented`, which leaves the op as it is. `TABLE`, at the end, has each op's.

An export refuses a definition that changes a tensor in place. `torch.tensor` does, as it ends in `detach_`,
so constants are made with `torch.as_tensor`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

_Join = Callable[[Tensor, Tensor], Tensor]  # `torch.add` or `torch.mul`
_Pick = Callable[..., Tensor]  # `torch.amax` or `torch.amin`

_MOST_TERMS = 256  # of a reduction that is written out term by term, as each becomes a node
_ERFCX_DEGREE = 14  # the least that is as exact as float32
_BITS = 63  # of an int64, without its sign


# Pooling.


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the sum of each window, over the number of its elements that count."""
    stride = _for_each_axis(stride or kernel, rank)
    kernel = _for_each_axis(kernel, rank)
    padding = _for_each_axis(padding, rank)
    # `functional.pad` takes what comes before and after each axis, the last axis first.
    margins = []
    overhangs = []
    for axis in reversed(range(rank)):
        margins += [padding[axis], padding[axis]]
        # With `ceil_mode` a last window may hang over the edge, if it starts before the input ends.
        overhang = min(stride[axis], kernel[axis] - padding[axis]) - 1
        overhangs += [0, overhang if ceil_mode else 0]

    def window_sums(padded: Tensor) -> Tensor:
        convolve = getattr(functional, f"conv{rank}d")
        return convolve(functional.pad(padded, overhangs), x.new_ones(1, 1, *kernel), stride=stride)

    sizes = x.shape[-rank:]
    sums = window_sums(functional.pad(x.reshape(-1, 1, *sizes), margins))
    counted = functional.pad(x.new_ones(1, 1, *sizes), margins, value=float(count_include_pad))
    averages = sums / (divisor_override or window_sums(counted))
    return averages.reshape(*x.shape[:-rank], *sums.shape[2:])


def _for_each_axis(setting: Sequence[int], rank: int) -> list[int]:
    """Return a setting with a number for each axis, where one number may stand for all."""
    return list(setting) * (rank // len(setting))


# Sums and products.


def _terms(x: Tensor, dim: int | None, dtype: torch.dtype | None) -> Sequence[Tensor] | None:
    """Return the slices along an axis, or all elements; None unless they are a fixed and small number."""
    if dtype is None:
        dtype = x.dtype if x.is_floating_point() else torch.int64
    x = x.to(dtype)
    if dim is None:
        x = x.flatten()
        dim = 0
    if x.dim() and isinstance(x.shape[dim], int) and 0 < x.shape[dim] <= _MOST_TERMS:
        return x.split(1, dim)
    return None


def _reduction(
    join: _Join, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Return a sum or a product, taken one term after another."""
    dims = _as_list(dim)
    if not dims:
        terms = _terms(x, None, dtype)
        if terms is None:
            return NotImplemented
        return _as_whole_result(functools.reduce(join, terms), x, keepdim=keepdim)

    rank = max(x.dim(), 1)
    for axis in sorted({axis % rank for axis in dims}, reverse=True):  # so the others keep their numbers
        terms = _terms(x, axis, dtype)
        if terms is None:
            return NotImplemented
        x = functools.reduce(join, terms)
        if not keepdim:
            x = x.squeeze(axis)
    return x


def _cumulative(join: _Join, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Return the running sum or product, taken one term after another."""
    terms = _terms(x, dim, dtype)
    if terms is None:
        return NotImplemented
    return torch.cat(list(itertools.accumulate(terms, join)), dim)


def _as_list(dim: int | Sequence[int] | None) -> list[int]:
    """Return the axes that a reduction names; none stands for all."""
    if isinstance(dim, int):
        return [dim]
    return list(dim or ())


def _as_whole_result(element: Tensor, x: Tensor, *, keepdim: bool) -> Tensor:
    """Return one element in the shape that a reduction over all axes of `x` has."""
    return element.reshape([1] * x.dim() if keepdim else [])


# Maxima and minima.


def _extreme(pick: _Pick, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """Return the maximum or minimum, for which NaN counts as beyond every number."""
    dims = _as_list(dim) or list(range(x.dim()))
    extreme = pick(x, dims, keepdim)
    if not x.is_floating_point():
        return extreme
    has_nan = x.isnan().sum(dims, keepdim) > 0
    return extreme.masked_fill(has_nan, math.nan)


def _position(pick: _Pick, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the position of the first extreme element, which is the count of those before it."""
    if dim is None:
        return _as_whole_result(_position(pick, x.flatten(), 0), x, keepdim=keepdim)
    if x.dtype == torch.bool:
        x = x.int()
    is_extreme = x == _extreme(pick, x, dim, keepdim=True)
    if x.is_floating_point():
        is_extreme = is_extreme | x.isnan()
    is_before_the_first = is_extreme.long().cumsum(dim) == 0
    return is_before_the_first.sum(dim, keepdim)


def _extreme_and_position(pick: _Pick, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extreme(pick, x, dim, keepdim), _position(pick, x, dim, keepdim)


# Functions of each element.


def _sign(x: Tensor) -> Tensor:
    return ((x > 0).long() - (x < 0).long()).to(x.dtype)


def _log1p(x: Tensor) -> Tensor:
    """Return the logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = 1 + x
    corrected = rounded.log() * (x / (rounded - 1))
    is_lost_in_the_sum = rounded == 1
    return torch.where(is_lost_in_the_sum, x, torch.where(rounded.isinf(), rounded.log(), corrected))


def _expm1(x: Tensor) -> Tensor:
    """Return the rounded exponential less 1, corrected near zero by what the rounding lost."""
    rounded = x.exp()
    needs_correction = (x.abs() < 1) & (rounded != 1)
    corrected = (rounded - 1) * (x / rounded.log())
    return torch.where(needs_correction, corrected, torch.where(rounded == 1, x, rounded - 1))


def _erfcx(x: Tensor) -> Tensor:
    """Return erfcx by a polynomial through torch's own values.

    Its variable is t = 2 / (2 + |x|), which holds all positive numbers between 0 and 1.
    """
    coefficients = _erfcx_coefficients()
    t = 2 / (2 + x.double().abs())
    polynomial = coefficients[0]
    for coefficient in coefficients[1:]:
        polynomial = polynomial * (2 * t - 1) + coefficient
    of_magnitude = t * polynomial
    is_negative = x < 0
    mirrored = 2 * x.double().square().exp() - of_magnitude
    return torch.where(is_negative, mirrored.to(x.dtype), of_magnitude.to(x.dtype))


def _erfcx_coefficients() -> list[float]:
    """Return erfcx(x) / t as a polynomial in 2t - 1, the highest power first."""

    def exact(nodes: Any) -> Any:
        t = (nodes + 1) / 2
        return torch.special.erfcx(torch.from_numpy(2 / t - 2)).numpy() / t

    with _disable_current_modes():  # the op must really run, in the middle of an export's tracing
        series = np.polynomial.chebyshev.chebinterpolate(exact, _ERFCX_DEGREE)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()[::-1]


def _erfc(x: Tensor) -> Tensor:
    """Return erfc from erfcx, which keeps the small values that 1 - erf(x) loses."""
    tail = _erfcx(x.abs()) * (-x.double().square()).exp().to(x.dtype)
    return torch.where(x < 0, 2 - tail, tail)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Return the angle in the first quadrant, mirrored by the operands' signs."""
    is_flat = y == 0
    is_diagonal = y.abs() == x.abs()  # also of two infinities, whose quotient is NaN
    angle = torch.where(is_flat, 0.0, torch.where(is_diagonal, math.pi / 4, (y / x).abs().atan()))
    angle = torch.where(_has_minus_sign(x), math.pi - angle, angle)
    return torch.where(x.isnan(), x, torch.where(_has_minus_sign(y), -angle, angle))


def _has_minus_sign(x: Tensor) -> Tensor:
    """Say for each element whether it is negative or -0.0."""
    return (x < 0) | (1 / x < 0)


# Whole numbers.


def _power(x: Any, exponent: Any) -> Tensor:
    """Return a power of whole numbers, by squaring. Either operand may be a Python number."""
    if _is_float(x) or _is_float(exponent):
        return NotImplemented
    dtype = torch.result_type(x, exponent)
    bits = _BITS if torch.is_tensor(exponent) else exponent.bit_length()
    square = torch.as_tensor(x).long()
    power = torch.ones_like(torch.as_tensor(x), dtype=torch.int64)
    for _ in range(bits):
        lowest_bit = exponent % 2
        factor = lowest_bit * square + (1 - lowest_bit)  # the square where the bit is set, and else 1
        power = power * factor
        square = square * square
        exponent = exponent // 2
    return power.to(dtype)


def _is_float(operand: Any) -> bool:
    if torch.is_tensor(operand):
        return operand.is_floating_point()
    return isinstance(operand, float)


def _shift_left(x: Tensor, bits: Any) -> Tensor:
    """Return the product with a power of two."""
    factor = _power_of_two(bits, x.device)
    return (x.long() * factor).to(x.dtype)


def _shift_right(x: Tensor, bits: Any) -> Tensor:
    """Return the floor of the quotient by a power of two."""
    divisor = _power_of_two(bits, x.device)
    multiple_below = x.long() - x.long() % divisor
    return torch.div(multiple_below, divisor, rounding_mode="trunc").to(x.dtype)


def _power_of_two(bits: Any, device: torch.device) -> Any:
    """Return 2 to a power, which is a Python number or a tensor."""
    if isinstance(bits, int):
        return 1 << bits
    powers = torch.as_tensor([1 << bit for bit in range(_BITS)], device=device)
    return powers[bits.long()]


# Scattering.


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Reduce into the old values or into the neutral element, and keep the old values where nothing came."""
    src = src[tuple(slice(size) for size in index.shape)]
    neutral = _neutral_element(reduce, x)
    start = x if include_self else torch.full_like(x, neutral)
    reduced = start.scatter_reduce(dim, index, src, "sum" if reduce == "mean" else reduce)
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(src)) + int(include_self)
    if reduce == "mean":
        rounding_mode = None if x.is_floating_point() else "floor"
        reduced = reduced.div(counts.clamp(min=1), rounding_mode=rounding_mode)
    return torch.where(counts > 0, reduced, x)


def _neutral_element(reduce: str, like: Tensor) -> float:
    """Return the number that changes no result of a reduction, in a tensor's dtype."""
    if like.is_floating_point():
        largest = math.inf
        smallest = -math.inf
    else:
        largest = torch.iinfo(like.dtype).max
        smallest = torch.iinfo(like.dtype).min
    return {"amin": largest, "amax": smallest, "prod": 1}.get(reduce, 0)


# The table.

_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.avg_pool2d.default: functools.partial(_average_pool, 2),
    aten.avg_pool3d.default: functools.partial(_average_pool, 3),
    aten.prod.default: functools.partial(_reduction, torch.mul),
    aten.prod.dim_int: functools.partial(_reduction, torch.mul),
    aten.sum.default: functools.partial(_reduction, torch.add),
    aten.sum.dim_IntList: functools.partial(_reduction, torch.add),
    aten.cumsum.default: functools.partial(_cumulative, torch.add),
    aten.cumprod.default: functools.partial(_cumulative, torch.mul),
    aten.amax.default: functools.partial(_extreme, torch.amax),
    aten.max.default: functools.partial(_extreme, torch.amax),
    aten.amin.default: functools.partial(_extreme, torch.amin),
    aten.min.default: functools.partial(_extreme, torch.amin),
    aten.argmax.default: functools.partial(_position, torch.amax),
    aten.argmin.default: functools.partial(_position, torch.amin),
    aten.max.dim: functools.partial(_extreme_and_position, torch.amax),
    aten.min.dim: functools.partial(_extreme_and_position, torch.amin),
    aten.sign.default: _sign,
    aten.log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.special_erfcx.default: _erfcx,
    aten.erfc.default: _erfc,
    aten.atan2.default: _atan2,
    aten.pow.Tensor_Scalar: _power,
    aten.pow.Tensor_Tensor: _power,
    aten.pow.Scalar: _power,
    aten.__lshift__.Scalar: _shift_left,
    aten.__lshift__.Tensor: _shift_left,
    aten.bitwise_left_shift.Tensor: _shift_left,
    aten.__rshift__.Scalar: _shift_right,
    aten.__rshift__.Tensor: _shift_right,
    aten.bitwise_right_shift.Tensor: _shift_right,
    aten.scatter_reduce.two: _scatter_reduce,
}

_is_inside_a_definition = False


def _unless_nested(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Return a definition that leaves an op alone while any definition runs.

    A definition may use a plainer form of its own op, which must not be taken apart in turn.
    """

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        global _is_inside_a_definition
        if _is_inside_a_definition:
            return NotImplemented
        _is_inside_a_definition = True
        try:
            return definition(*args, **kwargs)
        finally:
            _is_inside_a_definition = False

    return decomposition


TABLE = {op: _unless_nested(definition) for op, definition in _DEFINITIONS.items()}
