"""Large draws of the random operators. Parameters are lopsided, because p = 0.5 would hide an inversion."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from graphcheck.ops.call import Builder, Observed, OpCall, Rule
from graphcheck.ops.model import PLAIN, Group
from graphcheck.tensors import distributions
from graphcheck.tensors.distributions import Law

# With this many draws a side, the test of a continuous law rejects a gap of 0.008 between the two CDFs.
N = 1 << 18
_FLOATS = ("float16", "float32", "float64")


@dataclass(frozen=True)
class Draw:
    """One way to draw. `function` gets a tensor of N equal rows for each of `rows`."""

    text: str
    function: Callable[..., Any]
    rows: tuple[tuple[Any, ...], ...] = ((1.0,),)
    law: Law = Law()  # noqa: RUF009 - frozen
    variant: str = PLAIN


def _in_place(method: str, *args: Any, law: Law = Law()) -> Draw:  # noqa: B008 - frozen
    def function(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.clone()
        return getattr(x, method)(*args), x

    return Draw(f"x.{method}({', '.join(map(str, args))})", function, law=law, variant="inplace")


def _with_out(text: str, function: Callable[..., Any], *rows: tuple[float, ...]) -> list[Draw]:
    def into_out(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out = torch.ones_like(tensors[0])
        return function(*tensors, out=out), out

    return [Draw(text, function, rows), Draw(f"{text} with out=", into_out, rows, variant="out")]


def _scalar_normal(mean: float, std: float) -> list[Draw]:
    def function(x: torch.Tensor, **out: torch.Tensor) -> torch.Tensor:
        return torch.normal(mean, std, x.shape, dtype=x.dtype, **out)

    return _with_out(f"normal({mean}, {std}, size)", function, (1.0,))


def _randn_of_given_size(x: torch.Tensor) -> torch.Tensor:
    size = x.shape[0] * x[0, 0].long().item()
    torch._check(size >= 0)
    return torch.randn(size, 1, dtype=x.dtype)


def _dropouts(function: Callable[..., Any], *trailing: int, in_place: bool = True) -> list[Draw]:
    def draw(x: torch.Tensor, inplace: bool = False) -> Any:
        x = x.reshape(*x.shape, *(1 for _ in trailing)).repeat(1, 1, *trailing)
        result = function(x, 0.2, True, inplace)
        return (result, x) if inplace else result

    text, law = f"{function.__name__}(x, p=0.2, training=True)", Law(levels=True)
    mutating = Draw(f"{text} in place", functools.partial(draw, inplace=True), law=law, variant="inplace")
    return [Draw(text, draw, law=law), *([mutating] if in_place else [])]


_MEANS, _STDS = (0.0, 0.0, 1.0, -20.0, -20.0), (1.0, 3.0, 6.0, 2.0, 100.0)
_WEIGHTS = (0.5, 0.25, 0.15, 0.07, 0.03)
_COIN, _UNIT = Law(0, 1, discrete=True), Law(0, 1)

DRAWS: dict[str, list[Draw]] = {
    "normal": [
        *_with_out("normal(means, stds)", torch.normal, _MEANS, _STDS),
        *_with_out("normal(means)", torch.normal, (1.0, -20.0)),
        *_with_out("normal(means, 3.0)", lambda mean, **out: torch.normal(mean, 3.0, **out), (1.0, -20.0)),
        *_scalar_normal(1.0, 6.0),
    ],
    "normal.number_mean": _with_out(
        "normal(5.0, stds)", lambda std, **out: torch.normal(5.0, std, **out), (3.0, 20.0)
    ),
    "normal.in_place": [_in_place("normal_", 0, 1), _in_place("normal_", 5, 20)],
    "randn": [
        Draw("randn(size)", lambda x: torch.randn(x.shape, dtype=x.dtype)),
        Draw("randn(size given at run time)", _randn_of_given_size),
    ],
    "randn_like": [Draw("randn_like(x)", torch.randn_like)],
    "rand": [Draw("rand(size)", lambda x: torch.rand(x.shape, dtype=x.dtype), law=_UNIT)],
    "rand_like": [Draw("rand_like(x)", torch.rand_like, law=_UNIT)],
    "uniform": [_in_place("uniform_", -1, 3, law=Law(-1, 3))],
    "randint": [
        Draw("randint(-3, 4, size)", lambda x: torch.randint(-3, 4, x.shape), law=Law(-3, 3, discrete=True))
    ],
    "randint_like": [
        Draw("randint_like(x, -3, 4)", lambda x: torch.randint_like(x, -3, 4), law=Law(-3, 3, discrete=True))
    ],
    "random_": [
        _in_place("random_", 7, law=Law(0, 6, discrete=True)),
        _in_place("random_", -3, 4, law=Law(-3, 3, discrete=True)),
    ],
    "randperm": [Draw("randperm(n)", lambda x: torch.randperm(len(x)), law=Law(permutation=True))],
    "bernoulli": [
        Draw("bernoulli(p), with p = 0.1", torch.bernoulli, ((0.1,),), _COIN),
        # Here alone 0.5 is wanted: an inversion must not hide that two draws were merged into one.
        Draw("bernoulli(p), with p = 0.5", torch.bernoulli, ((0.5,),), _COIN),
        Draw("bernoulli(x, p=0.1)", lambda x: torch.bernoulli(x, p=0.1), law=_COIN),
        _in_place("bernoulli_", 0.1, law=_COIN),
    ],
    "multinomial": [
        Draw(
            f"multinomial(weights, {count}, replacement={replacement})",
            functools.partial(torch.multinomial, num_samples=count, replacement=replacement),
            (_WEIGHTS,),
            Law(0, 4, discrete=True, distinct=not replacement),
        )
        for count, replacement in ((1, False), (2, True), (5, False))
    ],
    "poisson": [Draw("poisson(rates)", torch.poisson, ((0.7, 4.0),), Law(0, discrete=True))],
    "cauchy": [_in_place("cauchy_", 1, 0.01)],
    "exponential": [_in_place("exponential_", 3, law=Law(0))],
    "geometric": [_in_place("geometric_", 0.2, law=Law(1, discrete=True))],
    "log_normal": [_in_place("log_normal_", 1, 0.5, law=Law(0))],
    "nn.functional.rrelu": [
        Draw("rrelu(-1, 0.1, 0.4, True)", lambda x: F.rrelu(-x, 0.1, 0.4, True), law=Law(-0.4, -0.1))
    ],
    "nn.functional.dropout": _dropouts(F.dropout),
    "native_dropout": [
        Draw("mask of native_dropout(x, 0.2)", lambda x: torch.native_dropout(x, 0.2, True)[1], law=_COIN)
    ],
    "nn.functional.dropout2d": _dropouts(F.dropout2d, 2, 2),
    "nn.functional.dropout3d": _dropouts(F.dropout3d, 2, 1, 2),
    "nn.functional.alpha_dropout": _dropouts(F.alpha_dropout, in_place=False),
    "nn.functional.feature_alpha_dropout.with_train": _dropouts(F.feature_alpha_dropout, 2, in_place=False),
}


@dataclass(frozen=True)
class Follows:
    """The check of a `Rule`: the draws follow a law, and torch's distribution."""

    law: Law

    def __call__(self, call: OpCall, seen: Observed) -> str | None:
        return distributions.violation(self.law, seen.expected[0], seen.actual, seen.again(), seen.epsilon)


def calls(group: Group, seed: int) -> list[Builder]:
    """List the draws of one operator."""
    return builders(group.name, group.dtype, group.variant)


def builders(name: str, dtype: str, variant: str) -> list[Builder]:
    """List an operator's draws in a variant; the plain one stands for all its ways of drawing."""
    draws = DRAWS.get(name, []) if dtype in _FLOATS else []
    return [functools.partial(_call, name, draw, dtype) for draw in draws if variant in (PLAIN, draw.variant)]


def _call(name: str, draw: Draw, dtype: str) -> OpCall:
    def twice(*tensors: torch.Tensor) -> tuple[Any, Any]:
        return draw.function(*tensors), draw.function(*tensors)

    tensors = tuple(torch.tensor(row, dtype=getattr(torch, dtype)).repeat(N, 1) for row in draw.rows)
    return OpCall(name, twice, tensors, rule=Rule(Follows(draw.law), kind="distribution"), text=draw.text)
