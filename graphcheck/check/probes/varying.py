"""Other values for one input, of the kind that it already holds.

A default probe must be an input that a user could give. So masks stay padding at one end, sorted indices stay
sorted, boxes stay boxes, and zeros that may be padding stay where they are.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from graphcheck.check.probes import contents
from graphcheck.tensors.metrics import MASKED

GAINS = (4, 16, 64, 256)  # up to pixels that are bytes, where the sample has fractions
_SCALE = 0.75  # changes every maximum and mean, and stays inside a calibrated range
_LEAST_JITTER = 0.5  # each element keeps at least so much of itself, which is enough to reorder the largest
_FROM_ZERO = 0.1  # a state that starts at zero holds small numbers later
_SHORTEST_MASK = 3  # it keeps two positions when a third is padding


def other_values(
    tensor: torch.Tensor, generator: torch.Generator, *, in_range: bool = False, boxes: bool = False
) -> list[torch.Tensor]:
    """Return other values for a tensor, the most ordinary first.

    With `in_range` they stay in the tensor's own range. `boxes` says that each of its rows is a box.
    """
    if not tensor.numel() or tensor.is_quantized:
        return []
    plain = tensor.detach().cpu()
    if boxes:
        variants = [_smaller_boxes(plain)]
    else:
        variants = list(_variants(plain, generator, in_range=in_range))
    variants = [variant.to(tensor.device, tensor.dtype) for variant in variants]
    return [variant for variant in variants if not torch.equal(variant, tensor)]


def redrawn(measurements: torch.Tensor, generator: torch.Generator, *, in_range: bool) -> torch.Tensor:
    """Return measurements drawn anew from their own elements.

    Where those have both signs, their negatives are drawn too, unless the result must stay `in_range`.
    """
    pool = measurements.detach().flatten()
    if not in_range and has_both_signs(pool):
        pool = torch.cat([pool, -pool])
    picks = torch.randint(len(pool), measurements.shape, generator=generator)
    return pool[picks.to(pool.device)]


def _variants(tensor: torch.Tensor, generator: torch.Generator, *, in_range: bool) -> Iterator[torch.Tensor]:
    """Yield the other values that suit what a tensor holds."""
    if tensor.is_complex():
        yield tensor * _jitter(tensor, generator)
    elif contents.may_be_mask(tensor) and tensor.dim() and tensor.shape[-1] >= _SHORTEST_MASK:
        yield _with_other_padding(tensor)
    elif tensor.dtype == torch.bool:
        yield _with_last_negated(tensor)
    elif not tensor.is_floating_point():
        yield from _other_integers(tensor.long(), generator)
    elif not tensor.any():
        yield torch.rand(tensor.shape, generator=generator) * _FROM_ZERO
    elif contents.has_no_fractions(tensor):
        yield from _other_integers(tensor.long(), generator)
    else:
        at_least_float32 = tensor if tensor.itemsize > 2 else tensor.float()
        yield from _other_floats(at_least_float32, generator, in_range=in_range)


def _with_other_padding(mask: torch.Tensor) -> torch.Tensor:
    """Move the place where one row's padding starts or ends, whichever value stands for padding."""
    length = mask.shape[-1]
    rows = mask.reshape(-1, length).clone()
    padded_rows = (rows != rows[:, :1]).any(dim=1).nonzero()
    if not len(padded_rows):  # so the last third of the last row becomes padding
        rows[-1, length - length // 3 :] = rows[-1, 0] == 0
        return rows.view(mask.shape)

    # The edge moves halfway into the longer of the row's two stretches.
    row = rows[int(padded_rows[-1])]
    edge = int((row != row[0]).nonzero()[0])
    if edge > length // 2:
        row[(edge + 1) // 2 : edge] = row[edge].clone()
    else:
        row[edge : (edge + length + 1) // 2] = row[0].clone()
    return rows.view(mask.shape)


def _with_last_negated(flags: torch.Tensor) -> torch.Tensor:
    flat = flags.flatten().clone()
    flat[-1] = ~flat[-1]
    return flat.view(flags.shape)


def _other_integers(tensor: torch.Tensor, generator: torch.Generator) -> Iterator[torch.Tensor]:
    """Yield other values for one number, for positions, for lengths or offsets, or for tokens."""
    largest = int(tensor.max())
    is_one_number = int(tensor.min()) == largest
    if is_one_number:
        if abs(largest) > 1:
            yield torch.full_like(tensor, int(largest * _SCALE))
        yield tensor + 1
        return
    if contents.counting_step(tensor) is not None:
        yield tensor + 1
        return

    if contents.is_sorted(tensor):  # lengths or offsets, whose zeros and whose largest have a meaning
        halfway_to_largest = (tensor + largest + 1) // 2
        yield torch.where(tensor == 0, tensor, halfway_to_largest)
    else:
        yield _shuffled(tensor, generator)
    if largest > 1:
        yield tensor.clamp(max=largest - 1)


def _shuffled(tokens: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Shuffle all but the values at either end of a row, which may be padding or markers."""
    is_inner = (tokens != tokens[..., :1]) & (tokens != tokens[..., -1:])
    if is_inner.sum() < 2:
        is_inner = torch.ones_like(is_inner)
    inner = tokens[is_inner]
    shift = int(torch.randint(1, len(inner), (), generator=generator))
    shuffled = tokens.clone()
    shuffled[is_inner] = inner.roll(shift)
    return shuffled


def _other_floats(
    tensor: torch.Tensor, generator: torch.Generator, *, in_range: bool
) -> Iterator[torch.Tensor]:
    """Yield the floats made smaller, and then negated and doubled. A mask's fill stays as it is."""
    is_fill = tensor <= MASKED
    if contents.is_sorted(tensor) or contents.is_symmetric(tensor):  # one factor for all keeps it so
        smaller = tensor * _SCALE
    else:
        smaller = tensor * _jitter(tensor, generator)
    yield torch.where(is_fill, tensor, smaller)
    if in_range:
        return

    if has_both_signs(tensor[~is_fill]) and not contents.is_symmetric(tensor):
        yield torch.where(is_fill, tensor, -tensor)
    yield torch.where(is_fill, tensor, tensor * 2)


def has_both_signs(tensor: torch.Tensor) -> bool:
    return bool(tensor.lt(0).any() and tensor.gt(0).any())


def _jitter(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a random factor below 1 for each element."""
    return _LEAST_JITTER + torch.rand(tensor.shape, generator=generator) * (1 - _LEAST_JITTER)


def _smaller_boxes(boxes: torch.Tensor) -> torch.Tensor:
    """Return the boxes scaled down. A column of whole numbers may be an image's or a class, and stays."""
    columns = boxes.shape[-1]
    stays = (boxes % 1 == 0).reshape(-1, columns).all(dim=0)
    if stays.all():  # the corners are whole too, so only the first of an odd number of columns stays
        stays = torch.arange(columns) < columns % 2
    return torch.where(stays, boxes, boxes * _SCALE)
