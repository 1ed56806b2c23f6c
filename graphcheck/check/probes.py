"""Derives inputs that tend to expose a conversion bug which the export sample hides."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.onnx import converting
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.errors import GraphcheckError
from graphcheck.loading import trees
from graphcheck.reference.model import Case, Reference
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import as_real

_MOST_GROUPS = 8  # of axes: batch, height, width and time, each by name and by size
_MOST_GROWN_BYTES = 1 << 30  # of a probe's activations
_SMALL_BYTES = 4 << 20  # a model this small gets more sizes

Change = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class _Probe:
    name: str
    change: Change
    degenerate: bool = False
    in_range: bool = True  # low precision may rightly clip or overflow on values that are not


def cases(
    reference: Reference, candidate: OnnxCandidate, first: Case, *, low_precision: bool
) -> Iterator[Case]:
    """Yield a case for each probe that changes the first sample, and that the reference itself accepts."""
    generator = torch.Generator().manual_seed(reference.seed)
    rounded = converting.rounded(candidate.way, first)
    seen = {_fingerprint(first.inputs)}
    for probe in (*_sizes(candidate, first, generator), *_values(generator)):

        def change(path: str, leaf: Any, probe: _Probe = probe) -> Any:
            tensor = to_torch(leaf) if isinstance(leaf, np.ndarray) else leaf
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or not tensor.numel():
                return leaf
            changed = probe.change(path, tensor.detach().clone())
            return (_snapped(changed, first.inputs[path]) if path in rounded else changed).to(tensor)

        try:
            case = reference.run(trees.map_inputs(change, reference.subject, first.sample), first.index)
            candidate.feeds(case)
        except GraphcheckError:  # it is no input of this model, or none that the graph declares
            continue
        if (mark := _fingerprint(case.inputs)) not in seen:
            seen.add(mark)
            broken = not all(np.isfinite(as_real(result)).all() for result in case.tape.results)
            degenerate = probe.degenerate or broken or (low_precision and not probe.in_range)
            yield dataclasses.replace(case, probe=probe.name, degenerate=degenerate)


def _snapped(tensor: torch.Tensor, sample: np.ndarray) -> torch.Tensor:
    """Keep to the sample's own values, which are known to reach a uint8 file without loss."""
    array = to_numpy(tensor).copy()
    own, new = converting.channels(sample), converting.channels(array)
    for values, channel in zip(map(np.unique, own), new, strict=False):
        channel[...] = values[np.searchsorted(values, channel).clip(max=len(values) - 1)]
    return to_torch(array)


def _fingerprint(inputs: dict[str, np.ndarray]) -> int:
    return hash(tuple((array.shape, array.tobytes()) for array in inputs.values()))


def _is_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all()) and bool(tensor.any())


def _values(generator: torch.Generator) -> Iterator[_Probe]:
    def floats(function: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda _, t: function(t) if t.is_floating_point() and not _is_mask(t) else t

    def integers(function: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda _, t: (
            t
            if t.is_floating_point() or t.is_complex() or t.dtype == torch.bool or _is_mask(t)
            else function(t)
        )

    def masks(function: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda _, t: function(t) if t.dim() and _is_mask(t) else t

    def redraw(tensor: torch.Tensor) -> torch.Tensor:
        picks = torch.randint(tensor.numel(), tensor.shape, generator=generator)
        return tensor.flatten()[picks.to(tensor.device)]

    def upwards(tensor: torch.Tensor, factor: int) -> torch.Tensor:
        # On a GPU an index out of range poisons the process, so there integers stay within what was seen.
        top = min((int(tensor.max()) + 1) * factor, torch.iinfo(tensor.dtype).max)
        free = tensor.device.type == "cpu" and top > 1
        return torch.randint(top // 2, top, tensor.shape, generator=generator) if free else tensor

    def other(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if _is_mask(tensor) else redraw(tensor) * (0.75 if tensor.is_floating_point() else 1)

    yield _Probe("other values", other)
    yield _Probe("padding", masks(_padded))
    yield _Probe("duplicates", lambda _, t: t if _is_mask(t) else _doubled(t))
    yield _Probe("zeros", floats(torch.zeros_like), in_range=False)
    yield _Probe("integers at zero", integers(torch.zeros_like))
    yield _Probe("negative values", floats(lambda t: -t.abs()), in_range=False)
    yield _Probe("halves and whole numbers", floats(lambda t: (t * 4).round() / 2), in_range=False)
    yield _Probe("values / 1000", floats(lambda t: t / 1000), in_range=False)
    for factor in (8, 32, 128):
        yield _Probe(f"values x {factor}", floats(lambda t, factor=factor: t * factor), in_range=False)  # type: ignore[misc]
    for factor in (2, 4, 16, 1024):
        yield _Probe(f"integers x {factor}", integers(lambda t, factor=factor: upwards(t, factor)))  # type: ignore[misc]
    yield _Probe("negative integers", integers(lambda t: -t if t.is_cpu and t.is_signed() else t))
    yield _Probe("values x 100000", floats(lambda t: t * 1e5), degenerate=True)
    yield _Probe("a fully masked row", masks(lambda t: torch.cat([t[:-1], t[-1:] * False])), degenerate=True)
    yield _Probe("a NaN", floats(lambda t: _with_one(t, torch.nan)), degenerate=True)
    yield _Probe("an infinity", floats(lambda t: _with_one(t, torch.inf)), degenerate=True)


def _padded(mask: torch.Tensor) -> torch.Tensor:
    """Mask the tail of the last row; where 1 marks padding, as in nn.Transformer, that sets it."""
    tail = mask.shape[-1] - mask.shape[-1] // 3
    row = mask[(-1,) * (mask.dim() - 1)]
    row[tail:] = row[0] == 0
    return mask


def _doubled(tensor: torch.Tensor) -> torch.Tensor:
    """Repeat every second entry along each axis, which makes ties and repeated indices."""
    for axis, size in enumerate(tensor.shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) // 2 * 2)
    return tensor


def _with_one(tensor: torch.Tensor, special: float) -> torch.Tensor:
    flat = tensor.reshape(-1)
    flat[len(flat) * 3 // 10] = special
    return flat.view(tensor.shape)


def _sizes(candidate: OnnxCandidate, first: Case, generator: torch.Generator) -> Iterator[_Probe]:
    """Other sizes along each dynamic axis. Axes of one name change together, as do those of one size."""
    groups: dict[object, set[tuple[str, int]]] = collections.defaultdict(set)
    for port in candidate.source.graph.inputs:
        path = candidate.way.get(port.name)
        for axis, size in enumerate(port.shape or ()) if path else ():
            if path and not isinstance(size, int):
                groups[size or (path, axis)].add((path, axis))
                groups[axis, first.inputs[path].shape[axis]].add((path, axis))
    bytes_ = sum(first.sizes)
    distinct = {tuple(sorted(axes)) for axes in groups.values()}
    for group in sorted(distinct, key=lambda axes: (-len(axes), axes))[:_MOST_GROUPS]:
        path, axis = group[0]
        size = first.inputs[path].shape[axis]
        wanted = [1, size + 1 + size % 2, 2 * size, 4 * size + 3]
        if bytes_ < _SMALL_BYTES:
            wanted += [2, 3, *range(size + 1, size + 13), 8 * size, 16 * size + 1]
        for new in dict.fromkeys(wanted):
            if size and new != size and bytes_ * (new / size) ** 2 < _MOST_GROWN_BYTES:
                yield _Probe(f"size {new} on axis {axis} of {path}", _resizing(set(group), new, generator))


def _resizing(axes: set[tuple[str, int]], size: int, generator: torch.Generator) -> Change:
    def resize(path: str, tensor: torch.Tensor) -> torch.Tensor:
        varied = tensor.is_floating_point() and not _is_mask(tensor)
        for axis in (axis for name, axis in axes if name == path):
            old = tensor.shape[axis]
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % old)
            if varied and size > old:  # repeats would hide a wrong index
                tensor = tensor * (1 - torch.rand(tensor.shape, generator=generator) / 4).to(tensor.device)
        return tensor

    return resize
