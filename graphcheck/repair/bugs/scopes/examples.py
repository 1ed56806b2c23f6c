"""Chooses the tensors to export a call with, and finds its dynamic axes, from its calls on other inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.reference import sampling
from graphcheck.repair.bugs.scopes.scope import Tensors
from graphcheck.repair.surgery import Unfit
from graphcheck.tensors.metrics import difference

_MOST_GROWTH = 4  # an example may be so much larger than the sample; a batch of 1 grows to 3
_SMALLEST_DYNAMIC_SIZE = 2  # torch.export takes an axis of size 1 for a constant
_REPLAY_ERROR = 1e-5  # a replay runs the same kernels, at most with other strides


class ExportExample(NamedTuple):
    """The arguments for an export."""

    tensors: Tensors
    axes: list[set[int]]  # of each tensor, those whose size varies


def example_for(call: Sample, other_calls: Iterable[Sample], fed: Sequence[int]) -> ExportExample:
    """Return the tensors of the call that suits an export best, with their dynamic axes.

    Args:
        fed: The positions of the tensors that become inputs. All else becomes a constant of the export, and
            so must be the same in every call.
    """
    all_tensors = trees.tensors(call)
    own_example = tuple(all_tensors[position] for position in fed)
    axes: list[set[int]] = [set() for _ in fed]
    examples_by_shapes = {_shapes(own_example): own_example}
    for other_call in other_calls:
        _check_rest_is_constant(call, other_call, fed)
        other_tensors = trees.tensors(other_call)
        example = tuple(other_tensors[position] for position in fed)
        for dynamic_axes, own, other in zip(axes, own_example, example, strict=True):
            dynamic_axes |= differing_axes(own.shape, other.shape)
        if _elements(example) <= _MOST_GROWTH * _elements(own_example):
            examples_by_shapes.setdefault(_shapes(example), example)

    best = min(examples_by_shapes.values(), key=lambda example: _count_too_small(example, axes))
    return ExportExample(best, axes)


def differing_axes(shape: Sequence[int], other_shape: Sequence[int]) -> set[int]:
    """Return the axes in which two shapes of one tensor differ."""
    if len(shape) != len(other_shape):
        raise Unfit("the rank of one of its tensors varies")
    return {axis for axis in range(len(shape)) if shape[axis] != other_shape[axis]}


def is_same_tensor(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Say whether two runs of the model gave the same tensor."""
    if tensor.shape != other.shape or tensor.dtype != other.dtype:
        return False
    return difference(sampling.plain(tensor), sampling.plain(other)).error <= _REPLAY_ERROR


def _check_rest_is_constant(call: Sample, other_call: Sample, fed: Sequence[int]) -> None:
    """Raise `Unfit` if two calls differ in anything but the tensors at the `fed` positions."""
    tensors = trees.tensors(call)
    other_tensors = trees.tensors(other_call)
    if _plain_arguments(other_call) != _plain_arguments(call) or len(other_tensors) != len(tensors):
        raise Unfit("an argument that is no tensor varies with the inputs")
    for position, tensor in enumerate(tensors):
        if position not in fed and not is_same_tensor(tensor, other_tensors[position]):
            raise Unfit("the graph has no tensor for one of its arguments")


def _plain_arguments(call: Sample) -> list[Any]:
    """Return the Python numbers and strings among a call's arguments."""
    leaves = trees.leaves((call.args, call.kwargs))
    return [leaf for _, leaf in leaves if isinstance(leaf, bool | int | float | str)]


def _shapes(example: Tensors) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in example)


def _elements(example: Tensors) -> int:
    return sum(tensor.numel() for tensor in example)


def _count_too_small(example: Tensors, axes: Sequence[set[int]]) -> int:
    """Count the dynamic axes that are too short in an example to stay dynamic in its export."""
    count = 0
    for tensor, dynamic_axes in zip(example, axes, strict=True):
        for axis in dynamic_axes:
            if tensor.shape[axis] < _SMALLEST_DYNAMIC_SIZE:
                count += 1
    return count
