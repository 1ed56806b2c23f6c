"""The first sample at other sizes. All inputs are stretched alike, so that they still belong together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from graphcheck.check.probes import contents, varying
from graphcheck.check.probes.probe import Axis, Probe
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes.axes import Group


class _SizeChange(NamedTuple):
    old: int
    new: int


def group_resized(group: Group, size: int, runner: ProbeRunner, generator: torch.Generator) -> Probe:
    """Return the probe that gives all axes of a group this size."""
    return resized(dict.fromkeys(group, size), runner, generator)


def resized(sizes: Mapping[Axis, int], runner: ProbeRunner, generator: torch.Generator) -> Probe:
    """Return the probe with these sizes. The runner's fixed inputs get no values but their own."""
    size_changes = set()
    for axis, size in sizes.items():
        size_changes.add(_SizeChange(old=runner.first.inputs[axis.path].shape[axis.number], new=size))

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        is_fixed = path in runner.fixed
        own_sizes = _sizes_of_input(path, tensor, sizes, runner)
        if own_sizes:
            for_repeats = None if is_fixed else generator
            return _at_sizes(tensor, own_sizes, for_repeats, boxes=path in runner.boxes)
        if not is_fixed:
            for size_change in size_changes:
                tensor = _scaled_if_lengths(tensor, size_change)
        return tensor

    first_axis = next(iter(sizes))
    name = f"size {sizes[first_axis]} on axis {first_axis.number} of {first_axis.path}"
    if len(size_changes) > 1:
        name += " and the like on the others"
    return Probe(name, change, resizes=True)


def _sizes_of_input(
    path: str, tensor: torch.Tensor, sizes: Mapping[Axis, int], runner: ProbeRunner
) -> dict[int, int]:
    """Return the new size of each changing axis of one input, by the axis's number."""
    own_sizes = {axis.number: size for axis, size in sizes.items() if axis.path == path}
    for mask in runner.cache_masks:
        if mask.axis.path != path:
            continue
        growth = mask.growth(sizes, runner.first.inputs)
        if growth:
            own_sizes[mask.axis.number] = tensor.shape[-1] + growth  # a bundle may have resized it already
    return own_sizes


def _at_sizes(
    tensor: torch.Tensor, sizes: Mapping[int, int], generator: torch.Generator | None, *, boxes: bool
) -> torch.Tensor:
    """Return a tensor with these axes at their new sizes. Without a generator it gets no new values."""
    tensor = _resized_if_causal_mask(tensor, sizes)
    for axis, size in sizes.items():
        tensor = _stretched(tensor, axis, size, generator, boxes=boxes)
    return tensor


def _stretched(
    tensor: torch.Tensor, axis: int, size: int, generator: torch.Generator | None, *, boxes: bool
) -> torch.Tensor:
    """Repeat or drop entries evenly, which keeps padding and markers at their ends. Positions count on."""
    old_size = tensor.shape[axis]
    if old_size == size:
        return tensor
    if axis == tensor.dim() - 1:
        step = contents.counting_step(tensor)
        if step is not None:
            return tensor[..., :1] + torch.arange(size, device=tensor.device) * step

    places = torch.linspace(0, old_size - 1, size, dtype=torch.float64).round().long()
    stretched = tensor.index_select(axis, places.to(tensor.device))
    if generator is None or size < old_size or not _holds_data(tensor):
        return stretched

    # Equal entries would hide a wrong index, so the repeats get other values.
    others = varying.other_values(stretched, generator, in_range=True, boxes=boxes)
    if not others:
        return stretched
    is_repeat = torch.cat([torch.tensor([False]), places.diff() == 0]).to(tensor.device)
    along_the_axis = [size if number == axis else 1 for number in range(tensor.dim())]
    return torch.where(is_repeat.view(along_the_axis), others[0], stretched)


def _holds_data(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is no mask, positions or lengths, whose order has a meaning that repeats keep."""
    if contents.may_be_mask(tensor) or not tensor.any():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return True
    return tensor.dim() > 1 and contents.counting_step(tensor) is None


def _resized_if_causal_mask(tensor: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """Return a causal mask with its last two axes at their new size, and any other tensor as it is."""
    last_axis = tensor.dim() - 1
    size = sizes.get(last_axis)
    if size is None or sizes.get(last_axis - 1) != size:
        return tensor
    is_square = tensor.shape[-1] == tensor.shape[-2] > 1
    if is_square and torch.equal(_causal_like(tensor, tensor.shape[-1]), tensor):
        return _causal_like(tensor, size)
    return tensor


def _causal_like(mask: torch.Tensor, length: int) -> torch.Tensor:
    """Return a causal mask of this length, with the two values that the ends of a mask's first row have."""
    is_past = torch.ones(length, length, dtype=torch.bool, device=mask.device).tril()
    return torch.where(is_past, mask[..., :1, :1], mask[..., :1, -1:])


def _scaled_if_lengths(tensor: torch.Tensor, change: _SizeChange) -> torch.Tensor:
    """Return a few integers scaled with an axis that they may be lengths along, and others as they are."""
    is_a_list = tensor.numel() == max(tensor.shape, default=1)
    if not contents.is_integer_type(tensor.dtype) or not is_a_list:
        return tensor
    if change.old <= 1 or int(tensor.min()) < 0:
        return tensor
    longest = int(tensor.max())
    fills_the_axis = longest == change.old
    would_not_fit = change.new < longest < change.old
    if not (fills_the_axis or would_not_fit):
        return tensor
    scaled = [math.ceil(length * change.new / change.old) for length in tensor.flatten().tolist()]
    return tensor.new_tensor(scaled).view(tensor.shape)
