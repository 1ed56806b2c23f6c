"""Knows, for each kind of op, the values of its operands at which a conversion tends to go wrong."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.check.probes import constants
from graphcheck.reference import kinds
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value

NEAR = 2.0**-12  # beside a threshold: far more than rounding, and less than any slip in writing it down
_FEW = 8  # distinct bounds of one op
_LARGEST_BOUND = 2.0**64  # past it, a number stands for infinity
_COMPARES = re.compile(r"^([gl][te]|eq|ne|isclose|allclose|equal)$")
_BOUNDS = re.compile(
    r"^(clamp(_m..)?|clip|hardtanh|threshold|(hard|soft)shrink|m..imum|fm(in|ax)|bucketize|searchsorted|isin)$"
)
_EXPONENTIAL = re.compile(
    r"^(exp(2|m1)?|softplus|(log_|safe_)?softmax|(log_)?sigmoid.*|tanh|silu|gelu|mish|[cs]?elu|log.+exp|.*(sin|cos)h)$"
)
_SINGULAR = re.compile(r"^(log(2|10|it)?|r?sqrt|reciprocal|pow|xlogy)$")
_ROUNDS = re.compile(r"^(round|floor|ceil|trunc|frac)$")
_DIVIDES = re.compile(r"^(div|floor_divide|remainder|fmod)$")
_SIGNED = re.compile(r"^(sign|sgn|signbit|copysign|heaviside|atan2|logical_.*)$")
_INDEXES = re.compile(r"^(embedding.*|index.*|gather|scatter.*|take)$")
_HALVES = (0.5, 1.5, 2.5, -0.5, -1.5, -2.5)
_WHOLES = (0.0, 1.0, -1.0, 2.0, -2.0, 1 - NEAR, NEAR - 1, 0.5 - NEAR)
# Where approximations are cut off, where the square of exp overflows, and where exp itself does.
_EXPONENTS = ((6.0, 12.0, 25.0), (50.0, 80.0), (95.0, 120.0))
# The first whole numbers that 16 bits, float32, int32 and float64 cannot hold.
_WIDTHS = (16, 24, 31, 53)


@dataclass(frozen=True)
class Aim:
    """Values that some operands of a step should take. `read` makes one tensor of them."""

    what: str
    operands: tuple[Value, ...]
    marks: Sequence[float]
    read: Callable[..., torch.Tensor] = lambda tensor: tensor
    every: int | None = None  # all elements go above (1) or below (-1) the one mark, or to it (0)
    exact: bool = False  # only where no sum lies on the way, whose rounding would decide the result
    named: bool = False  # the model itself holds this number, so inputs that reach it are not far-fetched
    spread: bool = False  # any numbers just past the mark will do


def of(step: Step, model: Any) -> Iterator[Aim]:
    """Yield a step's aims. The marks of each are of one size, as a large one would hide the others."""
    live = [
        v for v in step.inputs if v.dynamic and not (v.opaque or v.random or v.grid or v.dtype.is_complex)
    ]
    live = [value for value in live if value.size and value.dtype != torch.bool]
    if not live or not step.call or (step.moves and step.op != "output") or step.inner:
        return
    name, first = step.name, live[0]
    if _INDEXES.match(name):
        yield from _indices(step, live)
        return
    if _COMPARES.match(name) or _BOUNDS.match(name):
        yield from _bounded(step, live)
    elif name == "local_scalar_dense":  # Python reads it, and may compare it with anything
        for bound in dict.fromkeys((*constants.of_module(model, step.site.module)[: 2 * _FEW], 0)):
            yield from _around(first, bound)
    elif _DIVIDES.match(name):
        yield from _quotients(step, live)
    elif _SIGNED.match(name) or (name == "to_copy" and step.outputs[0].dtype == torch.bool):
        yield Aim("zeros and signs", tuple(live), (0, 1, 0, -1), _joined)
    elif (axis := _selection_axis(step)) is not None and first.shape and first.shape[axis] > 1:
        largest = "min" not in name and step.call.argument("largest", True)
        pairs = min(first.size // first.shape[axis], _FEW // 2)
        yield Aim("ties", (first,), (0, 0) * pairs, functools.partial(_from_tie, axis, largest, pairs))
    if first.dtype.is_floating_point:
        yield from _of_floats(step, first)
    else:
        yield from _magnitudes(first)
    if step.outputs and not step.outputs[0].dtype.is_floating_point and step.outputs[0].dtype != torch.bool:
        yield from _magnitudes(step.outputs[0]) if not first.dtype.is_floating_point else ()


def _of_floats(step: Step, operand: Value) -> Iterator[Aim]:
    name, operands = step.name, (operand,)
    if name == "softplus":
        yield from _around(operand, step.call.argument("threshold") / step.call.argument("beta"))
    if name in ("hardswish", "hardsigmoid"):
        yield Aim("its corners", operands, (-3, 3, -4, 4))
    if _EXPONENTIAL.match(name):
        for marks in _EXPONENTS:
            yield Aim(f"values near {marks[0]:g}", operands, marks)
            yield Aim(f"values near {-marks[0]:g}", operands, [-mark for mark in marks])
        if re.search("softmax|sumexp", name):
            yield Aim("only very negative values", operands, (-_EXPONENTS[-1][-1],), every=-1)
    elif _SINGULAR.match(name):
        yield from _small(operand)
    elif name in ("acos", "asin", "atanh", "erfinv"):
        yield Aim("values near 1", operands, (1 - NEAR, NEAR - 1))
        yield Aim("the ends of its domain", operands, (1, -1), exact=True)
    elif "fake_quantize" in name and isinstance(scale := step.call.argument("scale"), float):
        yield Aim("half steps", operands, [mark * scale for mark in _HALVES])
        yield Aim("values past its range", operands, (2**9 * scale, -(2**9) * scale))
    elif _ROUNDS.match(name) or (name == "to_copy" and not step.outputs[0].dtype.is_floating_point):
        unit = 10.0 ** -step.call.argument("decimals", 0)
        yield Aim("halves", operands, [mark * unit for mark in _HALVES])
        yield Aim("whole numbers", operands, [mark * unit for mark in _WHOLES])
        for bits in (8, *_WIDTHS[:-1]):
            yield Aim(f"values past 2^{bits}", operands, (1.25 * 2**bits + 0.5, -1.25 * 2**bits - 0.5))


def _small(operand: Value) -> Iterator[Aim]:
    """An epsilon that one side adds, or clamps to, shows below it."""
    yield Aim("small values", (operand,), (NEAR, 4 * NEAR))
    yield Aim("negative values", (operand,), (-1, -2.5))
    for marks in ((1e-7, 1e-9), (1e-13, 1e-18), (0,)):
        yield Aim(f"values near {marks[0]:g}", (operand,), marks, exact=True)


def _bounded(step: Step, live: list[Value]) -> Iterator[Aim]:
    tables = [t for t in Replay().get_all(v for v in step.inputs if not v.dynamic) if t is not None]
    bounds = [*constants.of_call(step), *(b for table in tables for b in table.unique().tolist())]
    defaults = (step.call.argument(name) for name in ("lambd", "min_val", "max_val"))
    bounds = [
        b for b in dict.fromkeys((*bounds, *defaults)) if type(b) in (int, float) and abs(b) < _LARGEST_BOUND
    ]
    listed = step.name in ("bucketize", "searchsorted", "isin")
    if len(live) > 1 or (len(bounds) > _FEW and not listed and len(step.inputs) > 1):
        pair, read = (live[0], next((v for v in step.inputs if v is not live[0]), live[0])), torch.sub
        aims = [aim for aim in _around(live[0], 0, every=True) if not aim.exact]
        yield from (
            Aim(f"a difference of {a.what}", pair, a.marks, read, a.every) for a in aims if not listed
        )
        return
    for bound in bounds[:: math.ceil(len(bounds) / _FEW) or 1]:
        yield from _around(live[0], bound, every=bool(_COMPARES.match(step.name)))


def _around(operand: Value, bound: float, *, every: bool = False) -> Iterator[Aim]:
    """At a threshold and beside it, well past it, and with `every`, all elements on one side."""
    floats, size, operands = operand.dtype.is_floating_point, abs(bound) or 1, (operand,)
    near, far = (size * NEAR, size / 2) if floats else (1, max(size // 2, 2))
    yield Aim(f"values at {bound:g}", operands, (bound, bound + near, bound - near), named=True)
    marks = (bound + far, bound - far, bound + 4 * far, bound - 4 * far)
    yield Aim(f"values past {bound:g}", operands, marks, named=True)
    if floats and not bound:
        yield Aim("tiny values", operands, (NEAR**3, -(NEAR**3)), exact=True)
    for side, word in ((1, "above"), (-1, "below"), (0, "of")) if every and operand.size > 1 else ():
        yield Aim(f"only values {word} {bound:g}", operands, (bound + side * far,), every=side, named=True)


def _quotients(step: Step, live: list[Value]) -> Iterator[Aim]:
    divisor = step.inputs[1] if len(step.inputs) > 1 else None
    rounds = step.name != "div" or step.call.argument("rounding_mode")
    if divisor in live:
        assert divisor
        yield from _small(divisor) if divisor.dtype.is_floating_point else ()
        yield Aim("divisors of both signs", (divisor,), (1, -1, 2, -3))
    if not rounds or step.inputs[0] not in live:
        return
    table = Replay().get(divisor) if divisor and not divisor.dynamic else None
    numbers = constants.of_call(step) if table is None else table.flatten()[:1].tolist()
    unit, floats = next(iter(numbers), 1), live[0].dtype.is_floating_point
    yield Aim(
        "multiples of its divisor", (live[0],), [unit * times for times in (0, 1, -1, 2, -2, 3)], named=True
    )
    between = [unit * mark for mark in _HALVES] if floats else (unit - 1, unit + 1, -1, 1 - unit, -unit - 1)
    yield Aim("remainders of both signs", (live[0],), between, named=True)


def _indices(step: Step, live: list[Value]) -> Iterator[Aim]:
    table, indices = (
        step.inputs[0],
        [v for v in step.inputs[1:] if v in live and not v.dtype.is_floating_point],
    )
    listed = step.call.argument("indices")
    axes = (
        [a for a, slot in enumerate(listed) if slot is not None] if isinstance(listed, list | tuple) else []
    )
    for index in indices if table.shape else ():
        position = step.inputs.index(index, 1) - 1
        axis = axes[position] if position < len(axes) else step.call.argument("dim", 0)
        if not (rows := table.shape[axis]) or (position and not axes):
            continue
        padding = step.call.argument("padding_idx", 0)
        yield Aim("the first and last rows", (index,), (0, rows - 1, max(rows - 2, 0), max(padding or 0, 0)))
        yield Aim("only the last row", (index,), (rows - 1,), every=0)
        if axes:
            yield Aim("negative indices", (index,), (-1, -rows))
        if (
            table.data is not None
            and not table.dynamic
            and not table.opaque
            and table.dtype.is_floating_point
        ):
            flat = table.data.detach().movedim(axis, 0).reshape(rows, -1)
            measures = torch.stack([flat.norm(dim=1), flat.amax(1), flat.amin(1)])
            yield Aim(
                "the most unusual rows",
                (index,),
                [*measures.argmax(1).tolist(), *measures.argmin(1).tolist()],
            )
        yield Aim("every row", (index,), range(rows))


def _magnitudes(value: Value) -> Iterator[Aim]:
    limits = torch.iinfo(value.dtype)
    for bits in (bits for bits in _WIDTHS if 2**bits < limits.max):
        yield Aim(f"integers past 2^{bits}", (value,), (2**bits + 1,), spread=True)
    if limits.max > 2 ** _WIDTHS[2]:
        yield Aim(f"integers below -2^{_WIDTHS[2]}", (value,), (-(2 ** _WIDTHS[2]) - 1,), spread=True)
    else:
        yield Aim("the ends of its type", (value,), (limits.min, limits.max, limits.max // 2 + 1))


def _selection_axis(step: Step) -> int | None:
    used = len(step.outputs) > 0 and bool(step.outputs[-1].users)
    return kinds.selection_axis(step) if used and step.inputs[0].dtype.is_floating_point else None


def _from_tie(axis: int, largest: bool, pairs: int, tensor: torch.Tensor) -> torch.Tensor:
    """How far the best two of some rows are from a short number; a tie at any other passes for rounding."""
    best = tensor.movedim(axis, -1).topk(2, largest=largest)[0].reshape(-1, 2)[-pairs:]
    return best - best.detach().mean(1, keepdim=True).bfloat16().to(best.dtype)


def _joined(*tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
