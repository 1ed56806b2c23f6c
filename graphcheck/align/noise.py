"""Other arithmetics for a replay. How far they move a result is that result's own noise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graphcheck.align import kinds
from graphcheck.align.replay import Arithmetic
from graphcheck.align.tape import Step, Value

EPSILON = {"fp32": 2.0**-23, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
_LEVELS = 255
_SIGNS = 8191  # a prime, so that the pattern does not line up with an axis


def _is_float(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.layout == torch.strided


class Wide(Arithmetic):
    """float64 throughout, over the model's own casts; a step without such a kernel runs as recorded."""

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        try:
            return step.run([t.double() if _is_float(t) else t for t in tensors], True)
        except Exception:
            pairs = zip(step.inputs, tensors, strict=True)
            return step.run([t.to(value.dtype) if _is_float(t) else t for value, t in pairs], False)


class Shaken(Arithmetic):
    """Moves every inexact number up or down by a few roundings, to find how well conditioned a result is.

    Numbers such as 2.0 or 2.5 stay: no runtime misses them, and a wrong rounding mode shows only there.
    """

    def __init__(
        self, amount: Callable[[Step | None], float], seed: int = 0, last: Step | None = None
    ) -> None:
        self._amount, self._last = amount, last
        self._generator = torch.Generator().manual_seed(seed // 2)
        self._sign = -1 if seed % 2 else 1  # seeds come in pairs that push opposite ways

    def enter(self, value: Value, tensor: Any) -> Any:
        return self._shake(tensor, self._amount(None)) if value.dynamic else tensor

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = step.run(tensors, False)
        if step.moves or step is self._last or not step.inputs:
            return results
        return [self._shake(result, self._amount(step)) for result in results]

    def _shake(self, tensor: Any, amount: float) -> Any:
        if not _is_float(tensor) or tensor.itemsize < 2:
            return tensor
        amount = max(amount, torch.finfo(tensor.dtype).eps)
        moved = tensor + tensor * _signs(tensor, self._generator) * (amount * self._sign)
        short = tensor.to(torch.bfloat16) == tensor if tensor.itemsize > 2 else tensor * 2 % 1 == 0
        return torch.where(short | ~moved.isfinite(), tensor, moved)


class Lossy(Arithmetic):
    """Loses what a healthy fp16, bf16, TF32 or int8 runtime would, in weights, inputs and results.

    The int8 grid comes from each reference tensor's range, never from the graph's own scales.
    """

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._generator = torch.Generator().manual_seed(0)

    def enter(self, value: Value, tensor: Any) -> Any:
        if self._precision != "int8":
            return self._round(tensor)
        if not value.dynamic:  # weights are quantized round zero; vectors stay float or int32
            return _quantize(tensor, symmetric=True) if _is_float(tensor) and tensor.dim() > 1 else tensor
        return self._round(tensor, value.step)

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = step.run(tensors, False)
        if step.moves:
            return results
        if "scaled_dot_product" in step.name:
            results = [self._attend(step, tensors).to(results[0].dtype), *results[1:]]
        return [self._round(result, step) for result in results]

    def _round(self, tensor: Any, step: Step | None = None) -> Any:
        if not _is_float(tensor):
            return tensor
        if self._precision == "int8":
            return _quantize(tensor, unit=step is not None and step.name in ("softmax", "sigmoid"))
        moved = tensor + tensor * _signs(tensor, self._generator) * (EPSILON[self._precision] / 4)
        if self._precision == "fp16":  # underflow is healthy, overflow is not
            moved = torch.where(moved.abs() < 1e-4, moved.half().to(moved.dtype), moved)
        return torch.where(moved.isfinite() & (tensor != tensor.round()), moved, tensor)

    def _attend(self, step: Step, tensors: list[Any]) -> torch.Tensor:
        """Attention with its scores and weights rounded too, as a graph of separate nodes has them."""
        query, key, value = (tensor.float() for tensor in tensors[:3])
        if query.dim() == 4 and key.shape[1] != query.shape[1]:
            key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
        scale = step.call.argument("scale") or query.shape[-1] ** -0.5
        scores = self._round(query @ key.transpose(-1, -2) * scale)
        if len(tensors) > 3:
            mask = tensors[3]
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if step.call.argument("is_causal"):
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        weights = scores.softmax(-1).nan_to_num()
        return (_quantize(weights, unit=True) if self._precision == "int8" else self._round(weights)) @ value


def typical_rounding(step: Step | None) -> float:
    """The relative error that a correct float32 runtime usually makes in a step; the floor is its worst."""
    return EPSILON["fp32"] * (kinds.rounding_steps(step) / 6 if step else 1.0)


def _signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    pattern = (torch.randint(0, 2, (_SIGNS,), generator=generator) * 2 - 1).to(like.device, like.dtype)
    return pattern.repeat(like.numel() // _SIGNS + 1)[: like.numel()].view(like.shape)


def _quantize(tensor: torch.Tensor, *, symmetric: bool = False, unit: bool = False) -> torch.Tensor:
    ordinary = tensor.abs() < 1e30
    kept = torch.where(ordinary, tensor, 0)
    if not kept.numel():
        return tensor
    low, high = min(float(kept.min()), 0.0), max(float(kept.max()), 0.0)
    width = 1.0 if unit else 2 * max(high, -low) if symmetric else high - low
    if not width:
        return tensor
    return torch.where(ordinary, (kept / (width / _LEVELS)).round() * (width / _LEVELS), tensor)
