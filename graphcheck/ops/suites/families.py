"""Generated families of tensor operators."""

from __future__ import annotations

import operator
from typing import Any

import torch
from hypothesis import strategies as st

from graphcheck.ops.patterns import Case, pattern, tensors
from graphcheck.ops.suites import drawing as d
from graphcheck.ops.suites.drawing import Draw, between, choice


def _one_of(draw: Draw, names: str) -> Any:
    return getattr(torch, choice(draw, *names.split()))


@pattern
def unary(draw: Draw) -> Case:
    names = "abs neg exp log sqrt rsqrt reciprocal sin cos atan erf floor ceil round trunc isnan isinf"
    return Case(_one_of(draw, names), (d.any_tensor(draw, 0, special=True),))


def _operands(draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    shape = d.any_shape(draw, 0)
    pair = draw(tensors(shape, special=True)), draw(tensors(d.broadcast(draw, shape), special=True))
    return pair[::-1] if draw(st.booleans()) else pair


@pattern
def binary(draw: Draw) -> Case:
    return Case(_one_of(draw, "add sub mul div maximum minimum pow"), _operands(draw))


@pattern
def with_scalar(draw: Draw) -> Case:
    scalar = choice(draw, 2, 0, 1, -1, 0.5, -1.5, 3)
    return Case(_one_of(draw, "add sub mul div pow clamp_min"), (d.any_tensor(draw, special=True), scalar))


@pattern
def comparison(draw: Draw) -> Case:
    return Case(_one_of(draw, "eq ne lt le gt ge"), _operands(draw))


@pattern
def integer_division(draw: Draw) -> Case:
    shape, dtype = d.any_shape(draw), choice(draw, torch.int64, torch.int32)
    left, right = draw(tensors(shape, dtype)), draw(tensors(d.broadcast(draw, shape), dtype))
    return Case(_one_of(draw, "floor_divide remainder fmod"), (left, right.masked_fill(right == 0, 3)))


@pattern
def where(draw: Draw) -> Case:
    left, right = _operands(draw)
    shape = d.broadcast(draw, list(torch.broadcast_shapes(left.shape, right.shape)))
    return Case(torch.where, (draw(tensors(shape, torch.bool)), left, right))


@pattern
def matmul(draw: Draw) -> Case:
    batch, rows, inner, columns = d.any_shape(draw, 0)[:2], *(d.channels(draw) for _ in range(3))
    left = choice(draw, [*batch, rows, inner], [inner])
    right = choice(draw, [*d.broadcast(draw, batch), inner, columns], [inner])
    return Case(torch.matmul, (draw(tensors(left)), draw(tensors(right))))


@pattern
def addmm(draw: Draw) -> Case:
    rows, inner, columns = (d.channels(draw) for _ in range(3))
    shapes = d.broadcast(draw, [rows, columns]), [rows, inner], [inner, columns]
    factors = {"beta": choice(draw, 1, 0, 0.5), "alpha": choice(draw, 1, -2.0)}
    return Case(torch.addmm, [draw(tensors(shape)) for shape in shapes], factors)


def _reduction(draw: Draw, names: str) -> Case:
    x = d.any_tensor(draw)
    dims = draw(st.lists(st.integers(0, x.ndim - 1), min_size=1, unique=True))
    spelled = [choice(draw, dim, dim - x.ndim) for dim in dims]
    return Case(_one_of(draw, names), (x, spelled), {"keepdim": draw(st.booleans())})


@pattern
def reduce(draw: Draw) -> Case:
    return _reduction(draw, "sum mean amax amin logsumexp")


@pattern
def variance(draw: Draw) -> Case:
    case = _reduction(draw, "var std")
    return Case(case.function, case.args, {**case.kwargs, "correction": choice(draw, 0, 1)})


@pattern
def arg_reduce(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    return Case(_one_of(draw, "argmax argmin max min"), (x, d.axis(draw, x), draw(st.booleans())))


@pattern
def cumsum(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    return Case(torch.cumsum, (x, d.axis(draw, x)))


@pattern
def sort(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    return Case(torch.sort, (x,), {"dim": d.axis(draw, x), "descending": draw(st.booleans())})


@pattern
def topk(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    dim = d.axis(draw, x)
    return Case(
        torch.topk, (x, between(draw, 1, x.shape[dim]), dim, draw(st.booleans()), draw(st.booleans()))
    )


@pattern
def gather(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    dim = d.axis(draw, x)
    shape = [between(draw, 1, size) for size in x.shape]
    return Case(torch.gather, (x, dim, d.indices(draw, shape, x.shape[dim])))


@pattern
def scatter_add(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    dim = d.axis(draw, x)
    shape = [between(draw, 1, size) for size in x.shape]
    return Case(torch.scatter_add, (x, dim, d.indices(draw, shape, x.shape[dim]), draw(tensors(shape))))


@pattern
def index_select(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    dim = d.axis(draw, x)
    return Case(torch.index_select, (x, dim, d.indices(draw, [between(draw, 1, 5)], x.shape[dim])))


@pattern
def index(draw: Draw) -> Case:
    """Slices, numbers and index tensors, mixed."""
    x, count = d.any_tensor(draw), between(draw, 1, 3)

    def part(size: int) -> object:
        kind = choice(draw, slice, int, torch.Tensor)
        if kind is slice:
            return slice(choice(draw, None, 0, -size, size - 1), choice(draw, None, 99), between(draw, 1, 3))
        return (
            between(draw, -size, size - 1) if kind is int else d.indices(draw, [count], size, negative=True)
        )

    return Case(operator.getitem, (x, tuple(map(part, x.shape))))


@pattern
def cat(draw: Draw) -> Case:
    first = d.any_tensor(draw)
    dim = d.axis(draw, first) % first.ndim
    sizes = draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    rest = [draw(tensors([*first.shape[:dim], size, *first.shape[dim + 1 :]])) for size in sizes]
    return Case(torch.cat, ([first, *rest], dim))


@pattern
def split(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    return Case(_one_of(draw, "split chunk"), (x, between(draw, 1, 4), d.axis(draw, x)))


@pattern
def permute(draw: Draw) -> Case:
    x = d.any_tensor(draw, 2)
    return Case(torch.permute, (x, draw(st.permutations(range(x.ndim)))))
