"""Knows, for each kind of op, the values of its operands at which a conversion tends to go wrong."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from graphcheck.check.probes import constants
from graphcheck.check.probes.aiming.aim import Aim, MarkSide
from graphcheck.check.probes.contents import holds_integers
from graphcheck.reference import kinds
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value

NEAR = 2.0**-12  # beside a threshold: far more than rounding, and less than any slip in writing it down
_MOST_BOUNDS = 8  # distinct ones of one op; more are data
_MOST_MODULE_BOUNDS = 2 * _MOST_BOUNDS  # among the numbers in a module's code, of which many are no bounds
_MOST_TIES = 4  # rows with a tie; each has two elements to steer, and the search steers eight at once
_LARGEST_BOUND = 2.0**64  # past it, a number stands for infinity

_COMPARES = re.compile(r"^([gl][te]|eq|ne|isclose|allclose|equal)$")
_BOUNDS = re.compile(
    r"^(clamp(_m..)?|clip|hardtanh|threshold|(hard|soft)shrink|m..imum|fm(in|ax)|bucketize|searchsorted|isin)$"
)
_TAKES_A_LIST_OF_BOUNDS = ("bucketize", "searchsorted", "isin")
_EXPONENTIAL = re.compile(
    r"^(exp(2|m1)?|softplus|(log_|safe_)?softmax|(log_)?sigmoid.*|tanh|silu|gelu|mish|[cs]?elu|log.+exp|.*(sin|cos)h)$"
)
_SUMS_EXPONENTIALS = re.compile("softmax|sumexp")
_SINGULAR = re.compile(r"^(log(2|10|it)?|r?sqrt|reciprocal|pow|xlogy)$")
_DEFINED_UP_TO_ONE = ("acos", "asin", "atanh", "erfinv")
_ROUNDS = re.compile(r"^(round|floor|ceil|trunc|frac)$")
_DIVIDES = re.compile(r"^(div|floor_divide|remainder|fmod)$")
_SIGNED = re.compile(r"^(sign|sgn|signbit|copysign|heaviside|atan2|logical_.*)$")
_INDEXES = re.compile(r"^(embedding.*|index.*|gather|scatter.*|take)$")

_HALVES = (0.5, 1.5, 2.5, -0.5, -1.5, -2.5)
_WHOLES = (0.0, 1.0, -1.0, 2.0, -2.0, 1 - NEAR, NEAR - 1, 0.5 - NEAR)
# Where approximations are cut off, where the square of exp overflows, and where exp itself does.
_EXPONENTS = ((6.0, 12.0, 25.0), (50.0, 80.0), (95.0, 120.0))
_PAST_8_BITS = 2**9  # steps, which are outside such a grid wherever its zero point lies
# The powers of two past which 16 bits, float32, int32 and float64 cannot hold every whole number.
_INT32_BITS = 31
_INTEGER_WIDTHS = (16, 24, _INT32_BITS, 53)
_CAST_WIDTHS = (8, 16, 24, _INT32_BITS)  # the like for a float that is made whole


def of(step: Step, model: Any) -> Iterator[Aim]:
    """Yield a step's aims: those of its kind of op, and then those of its operand's type."""
    steerable = [value for value in step.inputs if _is_steerable(value)]
    only_moves = step.moves and step.op != "output"
    if not steerable or not step.call or only_moves or step.inner:
        return
    if _INDEXES.match(step.name):
        yield from _of_indexing(step, steerable)
        return
    yield from _at_discontinuities(step, steerable, model)

    operand = steerable[0]
    if operand.dtype.is_floating_point:
        yield from _of_float_function(step, operand)
        return
    yield from _large_integers(operand)
    if step.outputs and holds_integers(step.outputs[0]):
        yield from _large_integers(step.outputs[0])


def _is_steerable(value: Value) -> bool:
    """Say whether an operand holds plain real numbers that the inputs decide."""
    if not value.dynamic or value.random or not value.size:
        return False
    return not (value.opaque or value.grid or value.dtype.is_complex or value.dtype == torch.bool)


def _at_discontinuities(step: Step, steerable: list[Value], model: Any) -> Iterator[Aim]:
    """Yield the aims of an op that compares, divides, reads a sign or selects."""
    name = step.name
    if _COMPARES.match(name) or _BOUNDS.match(name):
        yield from _of_bounds(step, steerable)
    elif name == "local_scalar_dense":  # Python reads it, and may compare it with anything
        numbers = constants.of_module(model, step.site.module)[:_MOST_MODULE_BOUNDS]
        for bound in dict.fromkeys((*numbers, 0)):
            yield from _around(steerable[0], bound)
    elif _DIVIDES.match(name):
        yield from _of_division(step, steerable)
    elif _SIGNED.match(name) or (name == "to_copy" and step.outputs[0].dtype == torch.bool):
        yield Aim("zeros and signs", tuple(steerable), (0, 1, 0, -1), read=_joined)
    else:
        yield from _of_selection(step, steerable[0])


def _joined(*tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


# Comparisons and bounds.


def _of_bounds(step: Step, steerable: list[Value]) -> Iterator[Aim]:
    """Yield the aims around a few constant bounds, or else those of the difference between two operands."""
    if any(value.dtype.is_complex for value in step.inputs):
        return  # complex numbers have no order, so nothing lies above or below one
    operand = steerable[0]
    bounds = _constant_bounds(step)
    takes_a_list = step.name in _TAKES_A_LIST_OF_BOUNDS
    has_a_bound_per_element = len(bounds) > _MOST_BOUNDS and not takes_a_list and len(step.inputs) > 1
    if len(steerable) > 1 or has_a_bound_per_element:
        if not takes_a_list:
            yield from _of_difference(step, operand)
        return

    stride = max(math.ceil(len(bounds) / _MOST_BOUNDS), 1)
    for bound in bounds[::stride]:
        yield from _around(operand, bound)
        if _COMPARES.match(step.name):
            yield from _all_on_one_side(operand, bound)


def _constant_bounds(step: Step) -> list[float]:
    """Return the numbers among a step's arguments, in its constant operands, and among its defaults."""
    numbers = constants.of_call(step)
    for table in Replay().get_all(value for value in step.inputs if not value.dynamic):
        if table is not None:
            numbers += table.unique().tolist()
    numbers += [step.call.argument(name) for name in ("lambd", "min_val", "max_val")]

    bounds = []
    for number in dict.fromkeys(numbers):
        if type(number) in (int, float) and abs(number) < _LARGEST_BOUND:
            bounds.append(number)
    return bounds


def _of_difference(step: Step, operand: Value) -> Iterator[Aim]:
    """Yield the aims around 0 for an operand less the one that it is compared with."""
    others = [value for value in step.inputs if value is not operand]
    pair = (operand, others[0] if others else operand)
    for aim in (*_around(operand, 0), *_all_on_one_side(operand, 0)):
        if not aim.exact:
            yield Aim(f"a difference of {aim.what}", pair, aim.marks, read=torch.sub, all_on=aim.all_on)


def _around(operand: Value, bound: float) -> Iterator[Aim]:
    """Yield the aims at a threshold and beside it, and well past it."""
    is_float = operand.dtype.is_floating_point
    near = (abs(bound) or 1) * NEAR if is_float else 1
    yield Aim(f"values at {bound:g}", (operand,), (bound, bound + near, bound - near), named=True)
    far = _well_past(operand, bound)
    marks = (bound + far, bound - far, bound + 4 * far, bound - 4 * far)
    yield Aim(f"values past {bound:g}", (operand,), marks, named=True)
    if is_float and bound == 0:
        yield Aim("tiny values", (operand,), (NEAR**3, -(NEAR**3)), exact=True)


def _all_on_one_side(operand: Value, bound: float) -> Iterator[Aim]:
    """Yield the aims for which a comparison comes out the same in all elements."""
    if operand.size <= 1:
        return
    for side, word in ((MarkSide.ABOVE, "above"), (MarkSide.BELOW, "below"), (MarkSide.AT, "of")):
        mark = bound + side.value * _well_past(operand, bound)
        yield Aim(f"only values {word} {bound:g}", (operand,), (mark,), all_on=side, named=True)


def _well_past(operand: Value, bound: float) -> float:
    """Return a distance from a threshold that leaves no doubt about the side."""
    size = abs(bound) or 1
    return size / 2 if operand.dtype.is_floating_point else max(size // 2, 2)


# Divisions and selections.


def _of_division(step: Step, steerable: list[Value]) -> Iterator[Aim]:
    """Yield the aims of a divisor and, where the quotient is rounded, those of the dividend."""
    dividend = step.inputs[0]
    divisor = step.inputs[1] if len(step.inputs) > 1 else None
    if divisor is not None and divisor in steerable:
        if divisor.dtype.is_floating_point:
            yield from _near_zero(divisor)
        yield Aim("divisors of both signs", (divisor,), (1, -1, 2, -3))

    rounds = step.name != "div" or step.call.argument("rounding_mode")
    if not rounds or dividend not in steerable:
        return
    unit = _constant_divisor(step, divisor)
    multiples = [unit * times for times in (0, 1, -1, 2, -2, 3)]
    yield Aim("multiples of its divisor", (dividend,), multiples, named=True)
    if dividend.dtype.is_floating_point:
        between = [unit * half for half in _HALVES]
    else:
        between = [unit - 1, unit + 1, -1, 1 - unit, -unit - 1]
    yield Aim("remainders of both signs", (dividend,), between, named=True)


def _constant_divisor(step: Step, divisor: Value | None) -> float:
    """Return the first number that a step divides by; 1 if the inputs decide that."""
    table = None
    if divisor is not None and not divisor.dynamic:
        table = Replay().get(divisor)
    numbers = constants.of_call(step) if table is None else table.flatten()[:1].tolist()
    return numbers[0] if numbers else 1


def _of_selection(step: Step, operand: Value) -> Iterator[Aim]:
    """Yield ties for an op that picks floats by their size, if the model uses the indices that it gives."""
    are_indices_used = bool(step.outputs and step.outputs[-1].users)
    if not are_indices_used or not step.inputs[0].dtype.is_floating_point:
        return
    axis = kinds.selection_axis(step)
    if axis is None or not operand.shape or operand.shape[axis] <= 1:
        return
    largest = "min" not in step.name and step.call.argument("largest", True)
    rows = min(operand.size // operand.shape[axis], _MOST_TIES)
    read = functools.partial(_distance_from_tie, axis=axis, largest=largest, rows=rows)
    yield Aim("ties", (operand,), (0, 0) * rows, read=read)


def _distance_from_tie(tensor: torch.Tensor, *, axis: int, largest: bool, rows: int) -> torch.Tensor:
    """Return how far the best two elements of the last rows are from a short number between them.

    A tie at any other number passes for rounding.
    """
    best_two = tensor.movedim(axis, -1).topk(2, largest=largest).values.reshape(-1, 2)[-rows:]
    short_middle = best_two.detach().mean(1, keepdim=True).bfloat16().to(best_two.dtype)
    return best_two - short_middle


# Functions of floats.


def _of_float_function(step: Step, operand: Value) -> Iterator[Aim]:
    """Yield the aims at a function's corners, at the ends of its domain, and where it rounds."""
    name = step.name
    if name == "softplus":
        yield from _around(operand, step.call.argument("threshold") / step.call.argument("beta"))
    if name in ("hardswish", "hardsigmoid"):
        yield Aim("its corners", (operand,), (-3, 3, -4, 4))

    if _EXPONENTIAL.match(name):
        yield from _of_exponential(step, operand)
    elif _SINGULAR.match(name):
        yield from _near_zero(operand)
    elif name in _DEFINED_UP_TO_ONE:
        yield Aim("values near 1", (operand,), (1 - NEAR, NEAR - 1))
        yield Aim("the ends of its domain", (operand,), (1, -1), exact=True)
    elif "fake_quantize" in name:
        yield from _of_fake_quantization(step, operand)
    elif _ROUNDS.match(name) or _casts_fractions_away(step):
        yield from _of_rounding(step, operand)


def _casts_fractions_away(step: Step) -> bool:
    if step.name != "to_copy":
        return False
    dtype = step.outputs[0].dtype
    return not (dtype.is_floating_point or dtype.is_complex)


def _of_exponential(step: Step, operand: Value) -> Iterator[Aim]:
    for marks in _EXPONENTS:
        yield Aim(f"values near {marks[0]:g}", (operand,), marks)
        yield Aim(f"values near {-marks[0]:g}", (operand,), [-mark for mark in marks])
    if _SUMS_EXPONENTIALS.search(step.name):
        underflow = -_EXPONENTS[-1][-1]
        yield Aim("only very negative values", (operand,), (underflow,), all_on=MarkSide.BELOW)


def _near_zero(operand: Value) -> Iterator[Aim]:
    """Yield ever smaller values. An epsilon that one side adds, or clamps to, shows below it."""
    yield Aim("small values", (operand,), (NEAR, 4 * NEAR))
    yield Aim("negative values", (operand,), (-1, -2.5))
    for marks in ((1e-7, 1e-9), (1e-13, 1e-18), (0,)):
        yield Aim(f"values near {marks[0]:g}", (operand,), marks, exact=True)


def _of_fake_quantization(step: Step, operand: Value) -> Iterator[Aim]:
    scale = step.call.argument("scale")
    if isinstance(scale, float):
        yield Aim("half steps", (operand,), [half * scale for half in _HALVES])
        yield Aim("values past its range", (operand,), (_PAST_8_BITS * scale, -_PAST_8_BITS * scale))


def _of_rounding(step: Step, operand: Value) -> Iterator[Aim]:
    unit = 10.0 ** -step.call.argument("decimals", 0)
    yield Aim("halves", (operand,), [half * unit for half in _HALVES])
    yield Aim("whole numbers", (operand,), [whole * unit for whole in _WHOLES])
    for bits in _CAST_WIDTHS:
        mark = 1.25 * 2**bits + 0.5
        yield Aim(f"values past 2^{bits}", (operand,), (mark, -mark))


# Integers.


def _large_integers(value: Value) -> Iterator[Aim]:
    """Yield integers that a narrower type, or a detour through floats, would not hold."""
    limits = torch.iinfo(value.dtype)
    for bits in _INTEGER_WIDTHS:
        if 2**bits < limits.max:
            yield Aim(f"integers past 2^{bits}", (value,), (2**bits + 1,), spread=True)
    if limits.max > 2**_INT32_BITS:
        yield Aim(f"integers below -2^{_INT32_BITS}", (value,), (-(2**_INT32_BITS) - 1,), spread=True)
    else:
        yield Aim("the ends of its type", (value,), (limits.min, limits.max, limits.max // 2 + 1))


def _of_indexing(step: Step, steerable: list[Value]) -> Iterator[Aim]:
    """Yield the aims of each index that a step reads or writes a table by."""
    table = step.inputs[0]
    if not table.shape:
        return
    listed_axes = _listed_axes(step)
    for index in step.inputs[1:]:
        if index not in steerable or index.dtype.is_floating_point:
            continue
        position = step.inputs.index(index, 1) - 1  # among the operands after the table
        if position > 0 and not listed_axes:  # such an op has one index, and this is its data
            continue
        axis = listed_axes[position] if position < len(listed_axes) else step.call.argument("dim", 0)
        if table.shape[axis]:
            yield from _of_index(step, index, axis, may_be_negative=bool(listed_axes))


def _listed_axes(step: Step) -> list[int]:
    """Return the axes that have an index in an op like `table[:, i, j]`; none for any other op."""
    indices = step.call.argument("indices")
    if not isinstance(indices, list | tuple):
        return []
    return [axis for axis, index in enumerate(indices) if index is not None]


def _of_index(step: Step, index: Value, axis: int, *, may_be_negative: bool) -> Iterator[Aim]:
    """Yield the aims of an index along one axis of the step's table."""
    table = step.inputs[0]
    rows = table.shape[axis]
    padding_row = max(step.call.argument("padding_idx", 0) or 0, 0)
    yield Aim("the first and last rows", (index,), (0, rows - 1, max(rows - 2, 0), padding_row))
    yield Aim("only the last row", (index,), (rows - 1,), all_on=MarkSide.AT)
    if may_be_negative:
        yield Aim("negative indices", (index,), (-1, -rows))
    is_a_weight = table.data is not None and not table.dynamic and not table.opaque
    if is_a_weight and table.dtype.is_floating_point:
        yield Aim("the most unusual rows", (index,), _extreme_rows(table.data, axis))
    yield Aim("every row", (index,), range(rows))


def _extreme_rows(table: torch.Tensor, axis: int) -> list[int]:
    """Return the rows whose norm, maximum and minimum are the largest, and then the smallest."""
    rows = table.detach().movedim(axis, 0).reshape(table.shape[axis], -1)
    measures = torch.stack([rows.norm(dim=1), rows.amax(1), rows.amin(1)])
    return [*measures.argmax(1).tolist(), *measures.argmin(1).tolist()]
