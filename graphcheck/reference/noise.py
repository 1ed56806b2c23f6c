"""Other arithmetics for a replay. How far they move a result is that result's own noise."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

import torch

from graphcheck.precision import FP32, PrecisionPolicy
from graphcheck.reference import kinds
from graphcheck.reference.replay import ReplayMode
from graphcheck.reference.tape import Step, Value, is_dense
from graphcheck.tensors.deferred import Deferred, tiles

_TYPICAL = 6  # a step's floor is its worst error, and about so many times its usual one
_LARGEST_COUNT = 2**15  # a larger float32 is a whole number too often by chance
_SIGNS = 8191  # a prime, so that the pattern does not line up with an axis
# ONNX has no such op, and what lies between its two nodes is near 1, where rounding costs it digits.
_TWO_NODES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "log_sigmoid_forward": (torch.sigmoid, torch.log),
    "log1p": (lambda x: x + 1, torch.log),
    "expm1": (torch.exp, lambda x: x - 1),
}


def _is_float(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.layout == torch.strided


class Wide(ReplayMode):
    """float64 throughout, over the model's own casts; a step without such a kernel runs as recorded."""

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        try:
            return step.run([t.double() if _is_float(t) else t for t in tensors], True)
        except Exception:  # the second try raises whatever else is wrong
            pairs = zip(step.inputs, tensors, strict=True)
            return step.run([_cast(t, value.dtype) if _is_float(t) else t for value, t in pairs], False)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a tensor and keep its strides. CUDA's attention takes a mask only as a slice of a padded one."""
    if tensor.dtype == dtype or is_dense(tensor) or not tensor.numel():
        return tensor.to(dtype)
    return tensor.as_strided([tiles.extent(tensor)], [1]).to(dtype).as_strided(tensor.shape, tensor.stride())


class Shaken(ReplayMode):
    """Moves every inexact number up or down by a few roundings, to find how well conditioned a result is.

    Numbers such as 2.0 or 2.5 stay: no runtime misses them, and a wrong rounding mode shows only there.
    Where computed operands are `rounded`, 0.5 stands for its neighbours too, and only whole numbers stay.
    """

    def __init__(
        self,
        amount: Callable[[Step | None], float],
        seed: int = 0,
        last: Step | None = None,
        *,
        rounded: bool = False,
        operands: bool = True,
    ) -> None:
        """Without `operands`, only what the replay itself computes is moved."""
        self._amount, self._last, self._rounded, self._operands = amount, last, rounded, operands
        self._generator = torch.Generator().manual_seed(seed // 2)
        self._sign = -1 if seed % 2 else 1  # seeds come in pairs that push opposite ways

    def enter(self, value: Value, tensor: Any) -> Any:
        rounded = self._rounded and value.step is not None
        # A weight may sit on a tie of its quantizer, which one side divides and the other multiplies.
        moves = value.dynamic or any("quantize" in user.name for user in value.users)
        return self._shake(tensor, self._amount(None), rounded) if moves and self._operands else tensor

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = step.run(tensors, False)
        if step.moves or step is self._last or not step.inputs:
            return results
        return [self._shake(result, self._amount(step), self._rounded) for result in results]

    def _shake(self, tensor: Any, amount: float, rounded: bool) -> Any:
        if not _is_float(tensor) or tensor.itemsize < 2:
            return tensor
        amount = max(amount, torch.finfo(tensor.dtype).eps)
        moved = tensor + tensor * _signs(tensor, self._generator) * (amount * self._sign)
        short = tensor.to(torch.bfloat16) == tensor if tensor.itemsize > 2 else tensor * 2 % 1 == 0
        short |= (tensor % 1 == 0) & (tensor.abs() < _LARGEST_COUNT)
        return torch.where((tensor % 1 == 0 if rounded else short) | ~moved.isfinite(), tensor, moved)


class Lossy(ReplayMode):
    """Loses what a healthy runtime of some precision would, in weights, inputs and results."""

    def __init__(self, policy: PrecisionPolicy, stored: Container[Value] = ()) -> None:
        """The `stored` constants are the candidate's own, so a grid has had its way with them already."""
        self._policy, self._generator = policy, torch.Generator().manual_seed(0)
        self._stored = stored if policy.bits else ()

    def enter(self, value: Value, tensor: Any) -> Any:
        if value in self._stored:
            return tensor
        if isinstance(tensor, Deferred) and not self._policy.grid:  # a grid comes from the whole range
            return Deferred.of_rows(functools.partial(self._rounded_rows, tensor), tensor.shape, tensor.dtype)
        unit = kinds.is_unit(value.step)
        return self._round(tensor, weight=not value.dynamic, unit=unit, coarser=value.quietness)

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = step.run(tensors, False)
        if step.moves:
            return results
        if "scaled_dot_product" in step.name:
            results = [self._attend(step, tensors).to(results[0].dtype), *results[1:]]
        if step.name in _TWO_NODES:
            results = [self._in_two_nodes(step, tensors[0], results[0]), *results[1:]]
        if step.name == "euclidean_dist" or (step.name == "cdist_forward" and step.call.argument("p") == 2):
            results = [self._distances(*tensors).to(results[0].dtype)]
        coarser = max((value.quietness for value in step.outputs), default=1.0)
        return [self._round(result, unit=kinds.is_unit(step), coarser=coarser) for result in results]

    def _round(self, tensor: Any, **facts: Any) -> Any:
        if not _is_float(tensor):
            return tensor
        return self._policy.round(tensor, lambda: _signs(tensor, self._generator), **facts)

    def _rounded_rows(self, weight: Deferred, rows: slice) -> torch.Tensor:
        return self._round(weight[rows].ordinary(), weight=True)

    def _in_two_nodes(self, step: Step, operand: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """A result whose intermediate was rounded too. That it underflows is no healthy loss."""
        first, second = _TWO_NODES[step.name]
        result = second(self._round(first(operand)))
        return result.where(result.isfinite(), exact)

    def _distances(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Distances as a graph has them: from norms and a product, whose rounding does not cancel."""
        left, right = left.float(), right.float().mT
        norms = left.square().sum(-1, keepdim=True) + right.square().sum(-2, keepdim=True)
        return (norms - 2 * self._round(left @ right)).clamp(min=0).sqrt()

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
        return self._round(scores.softmax(-1).nan_to_num(), unit=True) @ value


def shaken(tensor: torch.Tensor) -> torch.Tensor:
    """Return an input that differs by what a few steps of a correct float32 runtime lose."""
    if not _is_float(tensor):
        return tensor
    signs = _signs(tensor, torch.Generator().manual_seed(0))
    return tensor + tensor * signs * (kinds.ELEMENTWISE_EPSILONS * FP32.epsilon)


def typical_rounding(step: Step | None) -> float:
    """The relative error that a correct float32 runtime usually makes in a step; the floor is its worst."""
    return FP32.epsilon * (kinds.rounding_steps(step) / _TYPICAL if step else 1.0)


def _signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    pattern = (torch.randint(0, 2, (_SIGNS,), generator=generator) * 2 - 1).to(like.device, like.dtype)
    return pattern.repeat(like.numel() // _SIGNS + 1)[: like.numel()].view(like.shape)
