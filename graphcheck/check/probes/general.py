"""Changes of whole inputs, which need no search."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import torch

from graphcheck.check.probes.probe import Change, Probe, is_mask, replacing
from graphcheck.reference.tape import Tape, Value

_OFFSET = 1000  # its square leaves float32 one digit of a variance of 1


def probes(tape: Tape, generator: torch.Generator) -> Iterator[Probe]:
    """Yield those for any model, and some that one kind of op anywhere on the tape asks for."""

    def floats(function: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda _, t: function(t) if t.is_floating_point() and not is_mask(t) else t

    def integers(function: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda _, t: (
            t
            if t.is_floating_point() or t.is_complex() or t.dtype == torch.bool or is_mask(t)
            else function(t)
        )

    def masks(function: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda _, t: function(t) if t.dim() and is_mask(t) else t

    def redraw(tensor: torch.Tensor) -> torch.Tensor:
        picks = torch.randint(tensor.numel(), tensor.shape, generator=generator)
        return tensor.flatten()[picks.to(tensor.device)]

    def upwards(tensor: torch.Tensor, factor: int) -> torch.Tensor:
        # On a GPU an index out of range poisons the process, so there integers stay within what was seen.
        top = min((int(tensor.max()) + 1) * factor, torch.iinfo(tensor.dtype).max)
        free = tensor.device.type == "cpu" and top > 1
        return torch.randint(top // 2, top, tensor.shape, generator=generator) if free else tensor

    def other(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_mask(tensor) else redraw(tensor) * (0.75 if tensor.is_floating_point() else 1)

    yield Probe("other values", other)
    yield Probe("padding", masks(_padded))
    yield Probe("duplicates", lambda _, t: t if is_mask(t) else _doubled(t))
    yield Probe("zeros", floats(torch.zeros_like), in_range=False)
    yield Probe("integers at zero", integers(torch.zeros_like))
    yield Probe("negative values", floats(lambda t: -t.abs()), in_range=False)
    yield Probe("halves and whole numbers", floats(lambda t: (t * 4).round() / 2), in_range=False)
    yield Probe("values / 1000", floats(lambda t: t / 1000), in_range=False)
    for factor in (8, 32, 128):
        yield Probe(f"values x {factor}", floats(lambda t, factor=factor: t * factor), in_range=False)  # type: ignore[misc]
    for factor in (2, 4, 16, 1024):
        yield Probe(f"integers x {factor}", integers(lambda t, factor=factor: upwards(t, factor)))  # type: ignore[misc]
    yield Probe("negative integers", integers(lambda t: -t if t.is_cpu and t.is_signed() else t))
    yield Probe("values x 100000", floats(lambda t: t * 1e5), degenerate=True)
    yield Probe("a fully masked row", masks(lambda t: torch.cat([t[:-1], t[-1:] * False])), degenerate=True)
    yield Probe("a NaN", floats(lambda t: _with_one(t, torch.nan)), degenerate=True)
    yield Probe("an infinity", floats(lambda t: _with_one(t, torch.inf)), degenerate=True)

    def noise(tensor: torch.Tensor) -> torch.Tensor:
        return torch.randn(tensor.shape, generator=generator).to(tensor)

    yield Probe("noise in place of zeros", floats(lambda t: t if t.any() else noise(t)), in_range=False)
    yield Probe("some zeros", floats(lambda t: t * (noise(t) > 0)), in_range=False)
    yield Probe("a row of zeros", floats(lambda t: _with_last_row(t, 0.0)), in_range=False)
    yield Probe("positive values", floats(torch.abs), in_range=False)
    yield Probe("integers in reverse", integers(lambda t: t.flip(-1) if t.dim() else t))
    # Causal attention to a row that starts with padding is attention to nothing.
    names = {step.name for step in tape.steps if step.inputs and step.inputs[0].dynamic}
    attends = any(re.search("softmax|attention", name) for name in names)
    yield Probe("padding in front", masks(lambda t: _padded(t).flip(-1)), degenerate=attends)
    # A fused attention may take a mask for a length, as onnxruntime's do.
    yield Probe("a mask with holes", masks(lambda t: _like_first(t, slice(0, None, 2))), degenerate=attends)
    yield Probe("a mask of one position", masks(lambda t: _like_first(t, slice(1))))
    if any(re.search(r"(?<!batch)_norm|^(norm|var|std|mean|cdist|euclidean_dist)", name) for name in names):
        # A variance in one pass cancels on an offset, and an epsilon counts only beside a small one.
        yield Probe(f"values + {_OFFSET}", floats(lambda t: t + _OFFSET), in_range=False)
        yield Probe("values / 1000000", floats(lambda t: t / 1e6), in_range=False)
        yield Probe("values / 10000000000", floats(lambda t: t / 1e10), in_range=False)
        yield Probe("a constant row", floats(lambda t: _with_last_row(t, 1.0)), in_range=False)
    for value in filter(_is_screened, tape.inputs):
        for special in (torch.nan, torch.inf, -torch.inf):
            change = replacing({value.name: _with_one(value.data.flip(-1), special)})
            yield Probe(f"{special} in {value.name}, which the model tests for", change, in_range=False)


def _is_screened(value: Value) -> bool:
    """Say whether the model looks for NaN or infinity in an input, and so expects them."""
    tests = ("isnan", "isinf", "nan_to_num", "nansum")
    direct = any(
        step.name in tests or (step.name in ("eq", "ne") and step.inputs == [value] * 2)
        for step in value.users
    )
    return direct and value.dtype.is_floating_point and bool(value.shape and value.size)


def _with_last_row(tensor: torch.Tensor, fill: float) -> torch.Tensor:
    tensor[(-1,) * (tensor.dim() - 1)] = fill
    return tensor


def _like_first(mask: torch.Tensor, kept: slice) -> torch.Tensor:
    """Keep only these positions of the last row, whichever of 0 and 1 stands for that."""
    row = mask[(-1,) * (mask.dim() - 1)]
    first = row[0].clone()
    row[:] = first == 0
    row[kept] = first
    return mask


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
