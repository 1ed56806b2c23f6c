"""Learns what an op does by running it in torch, where its form allows nothing else.

The idea: an op that only moves elements is a table of positions, which its result shows when each element is
its own number. An op that is linear along each axis is a matrix for each, which its results for unit vectors
show.

The invariant: tables and matrices come from made-up operands, and are checked on other, random ones. So no
sample's values end up in the graph, and an op of any other form is left as it is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from graphcheck.reference.tape import Step
from graphcheck.repair.bugs.scopes.scope import run_step

_MOST_POSITIONS = 1 << 22  # a table takes eight bytes for each
_LONGEST_AXIS = 4096  # a matrix takes the square of it
_ANY_SIZE = 3  # stands for an axis whose size varies
_TEST_FACTOR = -2  # a linear op passes it on; a maximum or a ReLU would pass on a positive one too
_EXACT = 1e-9  # in float64


# A table of positions.


def as_lookup(step: Step) -> Step:
    """Return a step that only moves elements as one lookup, and any other as it is."""
    if not _may_be_a_lookup(step):
        return step
    result = step.outputs[0]
    count = sum(value.size for value in step.inputs)
    # Numbers start at 1, as 0 stands for a zero that the step fills in.
    numbered = torch.arange(1, count + 1, dtype=result.dtype, device=result.device)
    noise = torch.randn_like(numbered)
    positions = _run_on_flat(step, numbered).long().clamp(0, count)
    if torch.equal(positions.flatten(), numbered.long()):
        return step  # one that changes nothing here may still clip, or replace NaN
    if not torch.equal(_looked_up([noise], positions), _run_on_flat(step, noise)):
        return step
    return dataclasses.replace(step, run=lambda operands, _wide: [_looked_up(operands, positions)])


def _may_be_a_lookup(step: Step) -> bool:
    """Say whether a step has one result, which is small enough and of its operands' type of float."""
    if len(step.outputs) != 1:
        return False
    result = step.outputs[0]
    keeps_the_dtype = all(value.dtype == result.dtype for value in step.inputs)
    return keeps_the_dtype and result.dtype.is_floating_point and result.size <= _MOST_POSITIONS


def _run_on_flat(step: Step, elements: Tensor) -> Tensor:
    """Return a step's result, given the elements of all its operands in one row."""
    parts = elements.split([value.size for value in step.inputs])
    operands = [part.reshape(value.shape) for part, value in zip(parts, step.inputs, strict=True)]
    return run_step(step, operands)[0]


def _looked_up(operands: Sequence[Tensor], positions: Tensor) -> Tensor:
    """Return the elements at these positions, in a row of one zero and then all the operands."""
    zero = operands[0].new_zeros(1)
    elements = torch.cat([zero, *(operand.flatten() for operand in operands)])
    return elements.index_select(0, positions.flatten()).reshape(positions.shape)


# A matrix for each axis.


def as_products(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute an op of one tensor, such as a resize or a pooling, as a product along each axis.

    As a decomposition must, it returns `NotImplemented` where the op has no such form.
    """
    if not args:
        return NotImplemented
    operand, *settings = args
    if not (isinstance(operand, Tensor) and operand.is_floating_point() and operand.dim()):
        return NotImplemented
    if any(isinstance(leaf, Tensor | torch.SymInt) for leaf in _pytree.tree_leaves((settings, kwargs))):
        return NotImplemented

    shape = [size if isinstance(size, int) else _ANY_SIZE for size in operand.shape]
    with _disable_current_modes():  # the op must really run, in the middle of an export's tracing
        measured = _matrices(lambda tensor: op(tensor, *settings, **kwargs), shape)
        as_lists = {axis: matrix.tolist() for axis, matrix in measured.items()}
    if not as_lists or not all(isinstance(operand.shape[axis], int) for axis in as_lists):
        return NotImplemented

    matrices = {}
    for axis, rows in as_lists.items():
        # `torch.tensor` ends in `detach_`, and a decomposition may change nothing in place.
        matrices[axis] = torch.as_tensor(rows, dtype=operand.dtype, device=operand.device)
    return _multiplied(operand, matrices)


def _multiplied(tensor: Tensor, matrices: Mapping[int, Tensor]) -> Tensor:
    """Return a tensor after a product with each axis's matrix."""
    for axis, matrix in matrices.items():
        tensor = (tensor.movedim(axis, -1) @ matrix).movedim(-1, axis)
    return tensor.contiguous()


def _matrices(function: Callable[[Tensor], Any], shape: list[int]) -> dict[int, Tensor]:
    """Return the matrix of each axis that a function changes; none if it has no such form."""
    ones = torch.ones(shape, dtype=torch.float64)
    result_for_ones = function(ones)
    if not isinstance(result_for_ones, Tensor):
        return {}
    if (
        result_for_ones.dim() != len(shape)
        or result_for_ones.dtype != ones.dtype
        or not result_for_ones.any()
    ):
        return {}
    # Each axis is measured on the line through the largest element, which is surely not zero.
    peak = torch.unravel_index(result_for_ones.abs().argmax(), result_for_ones.shape)
    gain = result_for_ones[peak]

    def response(axis: int, vector: Tensor) -> Tensor:
        """Return that line, without the gain, for an operand that varies only along one axis."""
        later_axes = [1] * (len(shape) - axis - 1)
        result = function(ones * vector.reshape(-1, *later_axes))
        return result[(*peak[:axis], slice(None), *peak[axis + 1 :])] / gain

    matrices = {}
    for axis, size in enumerate(shape):
        vector = torch.randn(size, dtype=ones.dtype)
        is_left_alone = result_for_ones.shape[axis] == size and _are_close(response(axis, vector), vector)
        if is_left_alone:
            continue
        if size > _LONGEST_AXIS:
            return {}
        if not _are_close(response(axis, _TEST_FACTOR * vector), _TEST_FACTOR * response(axis, vector)):
            return {}
        unit_vectors = torch.eye(size, dtype=ones.dtype)
        matrices[axis] = torch.stack([response(axis, unit_vector) for unit_vector in unit_vectors])
    if matrices:
        matrices[min(matrices)] *= gain  # any one of them can carry it

    noise = torch.randn_like(ones)
    if not _are_close(_multiplied(noise, matrices), function(noise)):
        return {}
    return matrices


def _are_close(tensor: Tensor, other: Tensor) -> bool:
    return tensor.shape == other.shape and torch.allclose(tensor, other, rtol=_EXACT, atol=_EXACT)
