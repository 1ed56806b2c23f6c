"""Finds the model's inputs among a dump's tensors.

The idea: only marked inputs are certain. An operand that no dumped op made may as well be a weight, a mask,
or the result of a layer that the dump lacks. So each input of the model gets a few readings of the tensors
that could be it, and the caller tries their combinations and keeps the one that aligns best.

The invariant: each tensor feeds one input at most, and an input is never left as the sample has it while a
tensor of its own name is free.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from graphcheck import layouts
from graphcheck.dumps.dump import Dump
from graphcheck.dumps.qnn import names, shapes
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Traced

_OPERANDS_TRIED = 64  # a model reads its inputs in its first few ops
_MOST_READINGS = 3  # for each input: token ids, mask and segments look alike
_MOST_VARIANTS = 8  # each costs a run of the model


class SampleVariant(NamedTuple):
    """The model's first sample, with some of a dump's tensors in it."""

    sample: Sample
    not_dumped: list[str]  # the paths of the inputs that are still the sample's own


class _Reading(NamedTuple):
    """One way to read a tensor of the dump as an input of the model."""

    tensor: Traced
    array: np.ndarray  # with its axes in the model's order


def variants(subject: Subject, dump: Dump) -> Iterator[SampleVariant]:
    """Yield the first sample with the dump's tensors in it, the likeliest choice of them first."""
    sample = subject.samples[0]
    offered = _possible_inputs(dump)
    find_readings = _readings_of_shaped if dump.arranged else _readings_of_bare
    readings = {}
    for path, leaf in trees.named_inputs(subject, sample):
        if isinstance(leaf, torch.Tensor):
            readings[path] = find_readings(path, leaf, offered)

    paths = list(readings)
    for arrays in itertools.islice(_assignments(readings, paths, used=set()), _MOST_VARIANTS):
        if arrays:
            not_dumped = [path for path in paths if path not in arrays]
            yield SampleVariant(_with_inputs(subject, sample, arrays), not_dumped)


def _possible_inputs(dump: Dump) -> list[Traced]:
    """Return the dump's marked inputs, or else the first operands that are no scalars."""
    tensors = dump.inputs()
    if any(tensor.role == "input" for tensor in tensors):
        return tensors
    return [tensor for tensor in tensors if tensor.shape][:_OPERANDS_TRIED]


def _assignments(
    readings: dict[str, list[_Reading]], paths: list[str], *, used: set[Traced]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield each way to give arrays to some of the inputs at `paths`, from tensors that are not `used`."""
    if not paths:
        yield {}
        return
    path, *later_paths = paths
    free = [reading for reading in readings[path] if reading.tensor not in used]
    for reading in free:
        for later_arrays in _assignments(readings, later_paths, used=used | {reading.tensor}):
            yield {path: reading.array, **later_arrays}

    is_certainly_dumped = any(reading.tensor.name == path for reading in free)
    if not is_certainly_dumped:
        yield from _assignments(readings, later_paths, used=used)


def _with_inputs(subject: Subject, sample: Sample, arrays: dict[str, np.ndarray]) -> Sample:
    """Return a sample with other values for the inputs at some paths, in their own dtypes and devices."""

    def replaced(path: str, leaf: Any) -> Any:
        if path not in arrays:
            return leaf
        return to_torch(arrays[path]).to(leaf.device, leaf.dtype).contiguous()

    return trees.map_inputs(replaced, subject, sample)


def _readings_of_shaped(path: str, leaf: torch.Tensor, offered: list[Traced]) -> list[_Reading]:
    """Return the one tensor that has an input's name or its values, or else the few that could be it."""

    def unlikeliness(tensor: Traced) -> tuple[bool, bool]:
        return tensor.name != path, tensor.shape != tuple(leaf.shape)

    readings = []
    for tensor in sorted(offered, key=unlikeliness):
        array = _read_as_input(tensor, leaf)
        if array is not None:
            readings.append(_Reading(tensor, array))
        if len(readings) == _MOST_READINGS:
            break

    in_sample = to_numpy(leaf)
    for reading in readings:
        if reading.tensor.name == path or _is_a_cast_of(reading.array, in_sample):
            return [reading]
    return readings


def _is_a_cast_of(array: np.ndarray, original: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(array, original.astype(array.dtype))


def _read_as_input(tensor: Traced, leaf: torch.Tensor) -> np.ndarray | None:
    """Return a tensor's values with the axes of an input; None if it cannot be that input."""
    shape = tuple(leaf.shape)
    takes_fractions = leaf.is_floating_point() or leaf.is_complex()
    if is_exact(tensor.dtype) == takes_fractions:
        return None
    if tensor.layout:
        return _read_from_layout(tensor, tensor.layout, shape)
    if tensor.shape == shape:
        return tensor.read()
    unnamed_layouts = layouts.fitting(tensor.shape, shape)
    if unnamed_layouts:
        return layouts.to_logical(tensor.read(), unnamed_layouts[0], shape)
    if _may_be_of_another_size(tensor, leaf):  # whether the model takes it shows when it runs
        return tensor.read()
    return None


def _read_from_layout(tensor: Traced, layout: str, shape: layouts.Shape) -> np.ndarray | None:
    """Return a tensor in an input's shape, or else in another batch or image size with its channels."""
    padded = layouts.padded_shape(tensor.shape, layout) or shape
    resized = (*padded[:1], *shape[1:2], *padded[2:])
    for logical_shape in (shape, resized):
        if layouts.fits(tensor.shape, layout, logical_shape):
            return layouts.to_logical(tensor.read(), layout, logical_shape)
    return None


def _may_be_of_another_size(tensor: Traced, leaf: torch.Tensor) -> bool:
    """Say whether a tensor may be an input at another batch size or length. Floats keep their channels."""
    if len(tensor.shape) != leaf.dim() or leaf.dim() < 2:
        return False
    is_an_image = leaf.dim() > 3
    channel_axis = 1 if is_an_image else -1
    return not leaf.is_floating_point() or tensor.shape[channel_axis] == leaf.shape[channel_axis]


def _readings_of_bare(path: str, leaf: torch.Tensor, offered: list[Traced]) -> list[_Reading]:
    """Return each way to read the files of an input's name, or else any files, as that input.

    A file of bare values may be of another batch size, have its channels last, and hold ids as floats.
    """
    namesakes = [tensor for tensor in offered if names.key(tensor.name) == names.key(path)]
    readings = []
    for tensor in namesakes or offered:
        values = tensor.read()
        shape = _with_batch_for(tuple(leaf.shape), values.size)
        if math.prod(shape) != values.size:
            continue
        if not leaf.is_floating_point() and not (values % 1 == 0).all():
            continue
        for named_layout in reversed(shapes.layouts_of(shape)):  # channels last, where that differs, first
            layout = named_layout or "ND"
            on_device = values.reshape(layouts.device_shape(shape, layout))
            readings.append(_Reading(tensor, layouts.to_logical(on_device, layout, shape)))
    return sorted(readings, key=lambda reading: reading.array.shape != tuple(leaf.shape))


def _with_batch_for(shape: layouts.Shape, size: int) -> layouts.Shape:
    """Return a shape with as many items in its batch as so many elements fill."""
    if not shape:
        return shape
    item_size = max(math.prod(shape[1:]), 1)
    return (size // item_size, *shape[1:])
