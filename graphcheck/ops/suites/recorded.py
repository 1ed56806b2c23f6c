"""Rebuilds a call's arguments from msprobe's spelling. Text is only ever looked up in tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphcheck.errors import InputError
from graphcheck.ops.call import weight

MOST_ELEMENTS = 1 << 30
MOST_DEPTH = 16
_TENSOR_TYPES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_NAMED = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}
_NUMPY_SCALARS = {np.dtype(code).name: np.dtype(code).type for code in "?bhiqBHIQefd"}
_PLAIN: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "bool": bool,
    "str": str,
    "NoneType": lambda value: None,
    "complex": lambda value: complex(*map(float, value)),
    "slice": lambda value: slice(*(None if part is None else int(part) for part in value)),
    "ellipsis": lambda value: ...,
    "torch.Size": torch.Size,
    "torch.device": lambda value: torch.device("cpu"),
    **dict.fromkeys(("torch.dtype", "torch.layout", "torch.memory_format"), _NAMED.__getitem__),
    **{f"numpy.{name}": scalar for name, scalar in _NUMPY_SCALARS.items()},
    **{name: scalar for name, scalar in _NUMPY_SCALARS.items() if name != "bool"},
    **dict.fromkeys(("bool_", "numpy.bool_"), np.bool_),
}

Record = dict[str, Any]
Loader = Callable[[Record], torch.Tensor | None]


def is_tensor(value: Any) -> bool:
    """Say whether this is the record of a tensor."""
    return isinstance(value, dict) and value.get("type") in _TENSOR_TYPES


def dtype_of(record: Record) -> torch.dtype:
    """Return the dtype of a recorded tensor."""
    if not isinstance(dtype := _NAMED[record["dtype"]], torch.dtype):
        raise KeyError(record["dtype"])
    return dtype


def tensor_records(value: Any, depth: int = 0) -> list[Record]:
    """Return the records of the tensors in recorded arguments, in order."""
    if is_tensor(value):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [found for item in items if depth < MOST_DEPTH for found in tensor_records(item, depth + 1)]


def decode(value: Any, load: Loader, is_weight: Callable[[Record], bool], depth: int = 0) -> Any:
    """Return a recorded argument. `load` gives a tensor's real values, where there are any."""
    if depth > MOST_DEPTH:
        raise InputError(f"its arguments are nested more than {MOST_DEPTH} deep")
    if isinstance(value, list):  # a dump does not tell lists from tuples, and torch takes a tuple everywhere
        return tuple(decode(item, load, is_weight, depth + 1) for item in value)
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    if not isinstance(kind, str):
        return {key: decode(item, load, is_weight, depth + 1) for key, item in value.items()}
    if kind == "list":
        return list(decode(value["value"], load, is_weight, depth + 1))
    try:
        if not is_tensor(value):
            return _PLAIN[kind](value.get("value"))
        tensor = load(value)
        tensor = from_statistics(value) if tensor is None else tensor
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        shown = {key: item for key, item in value.items() if key not in ("Mean", "Norm", "requires_grad")}
        raise InputError(f"cannot rebuild the argument {str(shown)[:200]}") from error
    return weight(tensor) if is_weight(value) else tensor


def from_statistics(record: Record) -> torch.Tensor:
    """Draw a tensor with the recorded shape, dtype and range, in which both bounds occur."""
    dtype, shape = dtype_of(record), [int(size) for size in record["shape"]]
    if math.prod(shape) > MOST_ELEMENTS:
        raise InputError(f"a tensor of shape {shape} has more than {MOST_ELEMENTS} elements")
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    if dtype.is_complex:
        raise ValueError("complex numbers have no range")
    if dtype.is_floating_point:
        return _floats(record, shape, dtype)
    low, high = int(record["Min"]), int(record["Max"])
    if low > high:
        raise ValueError("the range is empty")
    values = torch.randint(low, min(high + 1, 2**63 - 1), shape) if low < high else torch.full(shape, low)
    return _with_ends(values, low, high).to(dtype)


def _floats(record: Record, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    # Older dumps keep the finite range in Min and Max; newer ones keep the raw one there.
    bounds, raw = [record["Min"], record["Max"]], [record.get("Min_origin"), record.get("Max_origin")]
    if None not in (finite := [record.get("Min_except_inf_nan"), record.get("Max_except_inf_nan")]):
        bounds, raw = finite, bounds
    low, high = map(float, bounds)
    if math.isnan(high):
        return torch.full(shape, math.nan, dtype=dtype)
    if math.isinf(high) and raw[1] is not None:
        values = torch.full(shape, high, dtype=dtype)
        torch.atleast_1d(values)[-1] = low
        return values
    limits = torch.finfo(dtype)
    start, end = (min(max(bound, limits.min), limits.max) for bound in (low, high))
    share = torch.rand(shape, dtype=torch.float64)
    values = _with_ends((start * (1 - share) + end * share).clamp(start, end), low, high)
    raw_low, raw_high = (0.0 if bound is None else float(bound) for bound in raw)
    flat = values.view(-1)
    if math.isnan(raw_high):
        flat[1 if len(flat) > 2 else 0] = math.nan
    for position, bound in ((0, raw_low), (-1, raw_high)):
        if math.isinf(bound):
            flat[position] = bound
    return values.to(dtype)


def _with_ends(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    values.view(-1)[0] = low
    values.view(-1)[-1] = high
    return values


def round_to_hf32(tensor: torch.Tensor) -> torch.Tensor:
    """Round float32 values to the 11 mantissa bits with which Ascend chips convolve."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x800) & ~0xFFF).view(torch.float32)
