"""The first sample at other sizes. All inputs are stretched alike, so that they still belong together."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from graphcheck.check.probes import varying
from graphcheck.check.probes.probe import Axis, Probe
from graphcheck.check.probes.runner import ProbeRunner


def resized(sizes: Mapping[Axis, int], runner: ProbeRunner, generator: torch.Generator) -> Probe:
    """Return the probe with these sizes. The runner's fixed inputs get no values but their own."""
    first, fixed = runner.first, runner.fixed
    changes = {(first.inputs[path].shape[number], size) for (path, number), size in sizes.items()}

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        own = {axis.number: size for axis, size in sizes.items() if axis.path == path}
        for total in runner.totals:
            if total.mask.path == path and (growth := total.growth(sizes, first.inputs)):
                own[total.mask.number] = tensor.shape[-1] + growth  # a bundle may have resized it already
        if not own and path not in fixed:
            for old, new in changes:
                tensor = _as_lengths(tensor, old, new)
        if not own:
            return tensor
        if (triangle := _triangle(tensor, own)) is not None:
            tensor = triangle
        for number, size in own.items():
            tensor = _stretched(
                tensor, number, size, None if path in fixed else generator, boxes=path in runner.boxes
            )
        return tensor

    (path, number), size = next(iter(sizes.items()))
    others = " and the like on the others" if len(changes) > 1 else ""
    return Probe(f"size {size} on axis {number} of {path}{others}", change, resizes=True)


def _stretched(
    tensor: torch.Tensor, axis: int, size: int, generator: torch.Generator | None, *, boxes: bool
) -> torch.Tensor:
    """Repeat or drop entries evenly, which keeps padding and markers at their ends."""
    old = tensor.shape[axis]
    if old == size:
        return tensor
    if axis == tensor.dim() - 1 and (step := varying.step_of(tensor)):
        return tensor[..., :1] + torch.arange(size, device=tensor.device) * step

    places = torch.linspace(0, old - 1, size, dtype=torch.float64).round().long()
    stretched = tensor.index_select(axis, places.to(tensor.device))
    if generator is None or size < old or not _holds_data(tensor):
        return stretched
    # Equal entries would hide a wrong index, so the repeats get other values.
    others = varying.other_values(stretched, generator, in_range=True, boxes=boxes)
    is_repeat = torch.cat([torch.tensor([False]), places.diff() == 0]).to(tensor.device)
    is_repeat = is_repeat.view([size if number == axis else 1 for number in range(tensor.dim())])
    return torch.where(is_repeat, others[0], stretched) if others else stretched


def _holds_data(tensor: torch.Tensor) -> bool:
    """Masks, positions and lengths mean something by their order, which a repeat keeps."""
    if varying.is_two_valued(tensor) or not tensor.any():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return True
    return tensor.dim() > 1 and varying.step_of(tensor) is None


def _triangle(mask: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor | None:
    """Return a causal mask with its last two axes at their new size; None for any other tensor."""
    rank = mask.dim()
    size = sizes.get(rank - 1)
    if size is None or sizes.get(rank - 2) != size or not mask.shape[-1] == mask.shape[-2] > 1:
        return None

    def causal(length: int) -> torch.Tensor:
        is_past = torch.ones(length, length, dtype=torch.bool, device=mask.device).tril()
        return torch.where(is_past, mask[..., :1, :1], mask[..., :1, -1:])

    return causal(size) if torch.equal(causal(mask.shape[-1]), mask) else None


def _as_lengths(tensor: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """Let a few integers follow an axis that they may be lengths along: the longest fills it, or must fit."""
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    is_few = tensor.numel() == max(tensor.shape, default=1)
    if not (is_whole and is_few and old > 1 and int(tensor.min()) >= 0):
        return tensor
    longest = int(tensor.max())
    if longest != old and not new < longest < old:
        return tensor
    return tensor.new_tensor([math.ceil(length * new / old) for length in tensor.flatten().tolist()]).view(
        tensor.shape
    )
