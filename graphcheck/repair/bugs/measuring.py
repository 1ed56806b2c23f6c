"""Learns what an op does by running it in torch, where its form allows nothing else.

An op that only moves elements is a table of positions, and one that is linear along each axis is a matrix for
each. Both come from made-up operands and are checked on others, so no sample's values end up in the graph.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from graphcheck.reference.tape import Step

_MOST_POSITIONS = 1 << 22  # a table takes eight bytes for each
_LONGEST_AXIS = 4096  # a matrix takes the square of it
_ANY_SIZE = 3  # stands for an axis whose size varies
_EXACT = 1e-9  # in float64


def as_lookup(step: Step) -> Step:
    """Return a step that only moves elements as one `take`, and any other as it is."""
    alike = len(step.outputs) == 1 and all(v.dtype == step.outputs[0].dtype for v in step.inputs)
    if not (alike and step.outputs[0].dtype.is_floating_point and step.outputs[0].size <= _MOST_POSITIONS):
        return step
    sizes = [value.size for value in step.inputs]

    def run(flat: Tensor) -> Tensor:
        return step.run(
            [part.reshape(v.shape) for part, v in zip(flat.split(sizes), step.inputs, strict=True)], False
        )[0]

    labels = torch.arange(1, sum(sizes) + 1, dtype=step.outputs[0].dtype, device=step.outputs[0].device)
    other = torch.randn_like(labels)
    positions = run(labels).long().clamp(0, len(labels))  # 0 is a zero that the step fills in
    if torch.equal(positions.flatten(), labels.long()) or not torch.equal(
        _taken([other], positions), run(other)
    ):
        return step  # one that changes nothing here may still clip, or replace NaN
    return dataclasses.replace(step, run=lambda tensors, _: [_taken(tensors, positions)])


def _taken(tensors: Sequence[Tensor], positions: Tensor) -> Tensor:
    flat = torch.cat([tensors[0].new_zeros(1), *(tensor.flatten() for tensor in tensors)])
    return flat.index_select(0, positions.flatten()).reshape(positions.shape)


def as_products(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Decompose an op of one tensor, such as a resize or a pooling, into a product along each axis."""
    leaves = _pytree.tree_leaves((args[1:], kwargs))
    x, plain = args[0] if args else None, not any(isinstance(v, Tensor | torch.SymInt) for v in leaves)
    if not (plain and isinstance(x, Tensor) and x.is_floating_point() and x.dim()):
        return NotImplemented
    shape = [size if isinstance(size, int) else _ANY_SIZE for size in x.shape]
    with _disable_current_modes():
        matrices = _matrices(lambda tensor: op(tensor, *args[1:], **kwargs), shape)
        tables = {axis: matrix.tolist() for axis, matrix in matrices.items()}
    if not tables or not all(isinstance(x.shape[axis], int) for axis in tables):
        return NotImplemented
    return _applied(
        x, {axis: torch.tensor(table, dtype=x.dtype, device=x.device) for axis, table in tables.items()}
    )


def _applied(x: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    for axis, matrix in matrices.items():
        x = (x.movedim(axis, -1) @ matrix).movedim(-1, axis)
    return x.contiguous()


def _matrices(function: Callable[[Tensor], Any], shape: list[int]) -> dict[int, Tensor]:
    """Return the matrix of each axis that the function changes; none if it has no such form."""
    ones = torch.ones(shape, dtype=torch.float64)
    level = function(ones)
    if not (
        isinstance(level, Tensor) and level.dim() == len(shape) and level.dtype == ones.dtype and level.any()
    ):
        return {}
    at = torch.unravel_index(level.abs().argmax(), level.shape)

    def along(axis: int, vector: Tensor) -> Tensor:
        result = function(ones * vector.reshape(-1, *[1] * (len(shape) - axis - 1)))
        return result[(*at[:axis], slice(None), *at[axis + 1 :])] / level[at]

    matrices = {}
    for axis, size in enumerate(shape):
        vector = torch.randn(size, dtype=ones.dtype)
        if level.shape[axis] != size or not _are_close(along(axis, vector), vector):
            if size > _LONGEST_AXIS or not _are_close(along(axis, -2 * vector), -2 * along(axis, vector)):
                return {}
            matrices[axis] = torch.stack(
                [*map(functools.partial(along, axis), torch.eye(size, dtype=ones.dtype))]
            )
    for axis in list(matrices)[:1]:
        matrices[axis] *= level[at]
    other = torch.randn_like(ones)
    return matrices if _are_close(_applied(other, matrices), function(other)) else {}


def _are_close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=_EXACT, atol=_EXACT)
