"""Families of ops that torch does not take apart, written out from what its manual says that they compute.

Each avoids the op's own translation and kernel, whichever of them is wrong. One that cannot express its
arguments returns `NotImplemented`, which leaves the op as it is.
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


_MOST_TERMS = 256  # of a reduction that is written out term by term
_ERFCX_DEGREE = 14  # the least that is as exact as float32
_BITS = 63  # of an int64, without its sign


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
    """The sum of each window, over the number of its elements that count."""
    kernel, stride, padding = ([*each] * (rank // len(each)) for each in (kernel, stride or kernel, padding))
    sizes, before = x.shape[-rank:], [side for pad in padding[::-1] for side in (pad, pad)]
    # With `ceil_mode` a last window may hang over the edge, if it starts before the input ends.
    over = [(min(s, k - p) - 1) * ceil_mode for s, k, p in zip(stride, kernel, padding, strict=True)]

    def sums(padded: Tensor) -> Tensor:
        extended = functional.pad(padded, [side for extra in over[::-1] for side in (0, extra)])
        return getattr(functional, f"conv{rank}d")(extended, x.new_ones(1, 1, *kernel), stride=stride)

    total = sums(functional.pad(x.reshape(-1, 1, *sizes), before))
    counted = functional.pad(x.new_ones(1, 1, *sizes), before, value=float(count_include_pad))
    return (total / (divisor_override or sums(counted))).reshape(*x.shape[:-rank], *total.shape[2:])


def _terms(x: Tensor, dim: int | None, dtype: torch.dtype | None) -> Sequence[Tensor] | None:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    short = x.dim() and isinstance(x.shape[dim], int) and 0 < x.shape[dim] <= _MOST_TERMS
    return x.split(1, dim) if short else None


def _reduction(join: Any, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """One term after another."""
    for axis in sorted({d % max(x.dim(), 1) for d in ([dim] if isinstance(dim, int) else dim or ())})[
        ::-1
    ] or [None]:
        if (terms := _terms(x, axis, dtype)) is None:
            return NotImplemented
        joined = functools.reduce(join, terms)
        x = (
            joined.reshape([1] * x.dim() * keepdim)
            if axis is None
            else joined
            if keepdim
            else joined.squeeze(axis)
        )
    return x


def _running(join: Any, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    terms = _terms(x, dim, dtype)
    return NotImplemented if terms is None else torch.cat([*itertools.accumulate(terms, join)], dim)


def _extreme(pick: Any, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """NaN counts as beyond every number."""
    dims = [dim] if isinstance(dim, int) else [*dim] or [*range(x.dim())]
    value = pick(x, dims, keepdim)
    return value.masked_fill(x.isnan().sum(dims, keepdim) > 0, math.nan) if x.is_floating_point() else value


def _position(pick: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """That of the first element which equals the extreme."""
    if dim is None:
        return _position(pick, x.flatten(), 0).reshape([1] * x.dim() * keepdim)
    x = x.int() if x.dtype == torch.bool else x
    found = x == _extreme(pick, x, dim, True)
    found = found | x.isnan() if x.is_floating_point() else found
    return (found.long().cumsum(dim) == 0).sum(dim, keepdim)


def _extreme_and_position(pick: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extreme(pick, x, dim, keepdim), _position(pick, x, dim, keepdim)


def _log1p(x: Tensor) -> Tensor:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = 1 + x
    corrected = rounded.log() * (x / (rounded - 1))
    return torch.where(rounded == 1, x, torch.where(rounded.isinf(), rounded.log(), corrected))


def _expm1(x: Tensor) -> Tensor:
    grown = x.exp()
    near = (x.abs() < 1) & (grown != 1)
    return torch.where(near, (grown - 1) * (x / grown.log()), torch.where(grown == 1, x, grown - 1))


def _erfcx(x: Tensor) -> Tensor:
    """A polynomial through torch's own values, on a scale that holds all positive numbers."""

    def sampled(nodes: Any) -> Any:
        t = (nodes + 1) / 2
        return torch.special.erfcx(torch.from_numpy(2 / t - 2)).numpy() / t

    with _disable_current_modes():
        terms = np.polynomial.chebyshev.chebinterpolate(sampled, _ERFCX_DEGREE)
    t = 2 / (2 + x.double().abs())
    value = t * functools.reduce(
        lambda total, c: total * (2 * t - 1) + c, np.polynomial.chebyshev.cheb2poly(terms).tolist()[::-1]
    )
    return torch.where(x < 0, (2 * x.double().square().exp() - value).to(x.dtype), value.to(x.dtype))


def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx(x.abs()) * (-x.double().square()).exp().to(x.dtype)
    return torch.where(x < 0, 2 - tail, tail)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle in the first quadrant, mirrored by the signs, which zeros have too."""
    angle = torch.where(y == 0, 0.0, torch.where(y.abs() == x.abs(), math.pi / 4, (y / x).abs().atan()))
    angle = torch.where((x < 0) | (1 / x < 0), math.pi - angle, angle)
    return torch.where(x.isnan(), x, torch.where((y < 0) | (1 / y < 0), -angle, angle))


def _power(x: Any, exponent: Any) -> Tensor:
    """Of whole numbers, by squaring."""
    if any(
        isinstance(each, float) or (torch.is_tensor(each) and each.is_floating_point())
        for each in (x, exponent)
    ):
        return NotImplemented
    dtype, bits = (
        torch.result_type(x, exponent),
        _BITS if torch.is_tensor(exponent) else exponent.bit_length(),
    )
    square, result = torch.as_tensor(x).long(), torch.ones_like(torch.as_tensor(x), dtype=torch.int64)
    for _ in range(bits):
        odd = exponent % 2
        result, square, exponent = result * (odd * square + (1 - odd)), square * square, exponent // 2
    return result.to(dtype)


def _shift(left: bool, x: Tensor, by: Any) -> Tensor:
    """A product with a power of two, or the floor of a quotient."""
    powers = torch.tensor([1 << bit for bit in range(_BITS)], device=x.device)
    factor = 1 << by if isinstance(by, int) else powers[by.long()]
    wide = (
        x.long() * factor if left else torch.div(x.long() - x.long() % factor, factor, rounding_mode="trunc")
    )
    return wide.to(x.dtype)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Reduce into the neutral element, and then take the old values in, or keep them where nothing came."""
    src = src[tuple(slice(size) for size in index.shape)]
    limits = (
        (math.inf, -math.inf)
        if x.is_floating_point()
        else (torch.iinfo(x.dtype).max, torch.iinfo(x.dtype).min)
    )
    neutral = {"amin": limits[0], "amax": limits[1], "prod": 1}.get(reduce, 0)
    start = x if include_self else torch.full_like(x, neutral)
    total = start.scatter_reduce(dim, index, src, "sum" if reduce == "mean" else reduce)
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(src)) + int(include_self)
    if reduce == "mean":
        total = total.div(counts.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(counts > 0, total, x)


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """A definition may use a plainer form of its own op, which must not be taken apart in turn."""

    def defined(*args: Any, **kwargs: Any) -> Any:
        if _inside:
            return NotImplemented
        _inside.append(function)
        try:
            return function(*args, **kwargs)
        finally:
            _inside.pop()

    return defined


_inside: list[object] = []
_FAMILIES: list[tuple[Callable[..., Any], dict[Any, tuple[Any, ...]]]] = [
    (_average_pool, {aten.avg_pool2d.default: (2,), aten.avg_pool3d.default: (3,)}),
    (_reduction, dict.fromkeys((aten.prod.default, aten.prod.dim_int), (torch.mul,))),
    (_reduction, dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), (torch.add,))),
    (_running, {aten.cumsum.default: (torch.add,), aten.cumprod.default: (torch.mul,)}),
    (_extreme, dict.fromkeys((aten.amax.default, aten.max.default), (torch.amax,))),
    (_extreme, dict.fromkeys((aten.amin.default, aten.min.default), (torch.amin,))),
    (_position, {aten.argmax.default: (torch.amax,), aten.argmin.default: (torch.amin,)}),
    (_extreme_and_position, {aten.max.dim: (torch.amax,), aten.min.dim: (torch.amin,)}),
    (_log1p, {aten.log1p.default: ()}),
    (_atan2, {aten.atan2.default: ()}),
    (_power, dict.fromkeys((aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar), ())),
    (lambda x: ((x > 0).long() - (x < 0).long()).to(x.dtype), {aten.sign.default: ()}),
    (_erfcx, {aten.special_erfcx.default: ()}),
    (_erfc, {aten.erfc.default: ()}),
    (_expm1, {aten.expm1.default: ()}),
    (
        _shift,
        dict.fromkeys(
            (aten.__lshift__.Scalar, aten.__lshift__.Tensor, aten.bitwise_left_shift.Tensor), (True,)
        ),
    ),
    (
        _shift,
        dict.fromkeys(
            (aten.__rshift__.Scalar, aten.__rshift__.Tensor, aten.bitwise_right_shift.Tensor), (False,)
        ),
    ),
    (_scatter_reduce, {aten.scatter_reduce.two: ()}),
]
TABLE = {
    op: _once(functools.partial(family, *given)) for family, ops in _FAMILIES for op, given in ops.items()
}
