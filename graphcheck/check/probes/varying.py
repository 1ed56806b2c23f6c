"""Other values for one input, of the kind that it already holds.

A default probe must be an input that a user could give. So masks stay padding at one end, sorted indices stay
sorted, boxes stay boxes, and zeros that may be padding stay where they are.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from graphcheck.tensors.metrics import MASKED

_SCALE = 0.75  # changes every maximum and mean, and stays inside a calibrated range
_LEAST_JITTER = 0.5  # each element keeps at least so much of itself, which is enough to reorder the largest
_FROM_ZERO = 0.1  # a state that starts at zero holds small numbers later
_BOX_COLUMNS = range(4, 7)  # two corners, perhaps with an image's number or a score and a class
_SHORTEST_MASK = 3  # it keeps two positions when a third is padding


def other_values(
    tensor: torch.Tensor, generator: torch.Generator, *, in_range: bool = False, boxes: bool = False
) -> list[torch.Tensor]:
    """Return other values for a tensor, the most ordinary first; `in_range` ones stay in its range."""
    if not tensor.numel() or tensor.is_quantized:
        return []
    plain = tensor.detach().cpu()
    found = _smaller_boxes(plain) if boxes else _variants(plain, generator, in_range)
    others = [other.to(tensor.device, tensor.dtype) for other in found]
    return [other for other in others if not torch.equal(other, tensor)]


def is_loose(tensor: torch.Tensor) -> bool:
    """Say whether a tensor holds measurements, which may stand in any order."""
    if not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.layout != torch.strided:
        return False
    tensor = tensor.detach().float()
    if tensor.numel() < 2 or bool((tensor <= MASKED).any() or (tensor % 1 == 0).all()):
        return False
    return not (_is_sorted(tensor) or _is_symmetric(tensor))


def redrawn(tensor: torch.Tensor, generator: torch.Generator, *, in_range: bool) -> torch.Tensor:
    """Return a loose tensor drawn anew from its own elements and, if of both signs, their negatives."""
    pool = tensor.detach().flatten()
    if not in_range and pool.lt(0).any() and pool.gt(0).any():
        pool = torch.cat([pool, -pool])
    return pool[torch.randint(len(pool), tensor.shape, generator=generator).to(pool.device)]


def _variants(tensor: torch.Tensor, generator: torch.Generator, in_range: bool) -> Iterator[torch.Tensor]:
    if tensor.is_complex():
        yield tensor * _jitter(tensor, generator)
    elif is_two_valued(tensor) and tensor.dim() and tensor.shape[-1] >= _SHORTEST_MASK:
        yield _other_padding(tensor)
    elif tensor.dtype == torch.bool:
        yield _with_last_negated(tensor)
    elif not tensor.is_floating_point():
        yield from _of_integers(tensor.long(), generator)
    elif not tensor.any():
        yield torch.rand(tensor.shape, generator=generator) * _FROM_ZERO
    elif bool((tensor.float() % 1 == 0).all()):  # ids, counts or pixels
        yield from _of_integers(tensor.long(), generator)
    else:
        yield from _of_floats(tensor if tensor.itemsize > 2 else tensor.float(), generator, in_range)


def is_two_valued(tensor: torch.Tensor) -> bool:
    """Say whether a tensor may be a mask: of zeros and ones, or of zeros and a fill far below them."""
    if tensor.is_complex():
        return False
    if tensor.is_floating_point():
        tensor = tensor.float()
        is_additive = bool(((tensor == 0) | (tensor <= MASKED)).all())
        return bool(tensor.any()) and (is_additive or bool(((tensor == 0) | (tensor == 1)).all()))
    return bool(((tensor == 0) | (tensor == 1)).all())


def _other_padding(mask: torch.Tensor) -> torch.Tensor:
    """Move the place where one row's padding starts or ends, whichever value stands for padding."""
    rows, length = mask.reshape(-1, mask.shape[-1]).clone(), mask.shape[-1]
    mixed = (rows != rows[:, :1]).any(dim=1).nonzero()
    if not len(mixed):
        rows[-1, length - length // 3 :] = rows[-1, 0] == 0
        return rows.view(mask.shape)

    row = rows[int(mixed[-1])]
    edge = int((row != row[0]).nonzero()[0])
    if edge > length // 2:
        row[(edge + 1) // 2 : edge] = row[edge].clone()
    else:
        row[edge : (edge + length + 1) // 2] = row[0].clone()
    return rows.view(mask.shape)


def _with_last_negated(flags: torch.Tensor) -> torch.Tensor:
    other = flags.flatten().clone()
    other[-1] = ~other[-1]
    return other.view(flags.shape)


def _of_integers(tensor: torch.Tensor, generator: torch.Generator) -> Iterator[torch.Tensor]:
    low, high = int(tensor.min()), int(tensor.max())
    if low == high:
        if abs(high) > 1:
            yield torch.full_like(tensor, int(high * _SCALE))
        yield tensor + 1
    elif step_of(tensor) is not None:
        yield tensor + 1
    else:
        if _is_sorted(tensor):  # lengths or offsets, whose zeros and whose largest have a meaning
            yield torch.where(tensor == 0, tensor, (tensor + high + 1) // 2)
        else:
            yield _shuffled(tensor, generator)
        if high > 1:
            yield tensor.clamp(max=high - 1)


def step_of(tensor: torch.Tensor) -> int | None:
    """Return the step of integers that count along the last axis, as positions do."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return None
    if not tensor.dim() or tensor.shape[-1] < _SHORTEST_MASK:
        return None
    steps = tensor.long().diff().unique()
    return int(steps) if len(steps) == 1 and int(steps) > 0 else None


def _is_sorted(tensor: torch.Tensor) -> bool:
    steps = tensor.diff() if tensor.dim() else tensor.new_zeros(0)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _shuffled(tokens: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Shuffle all but the values at either end of a row, which may be padding or markers."""
    inner = (tokens != tokens[..., :1]) & (tokens != tokens[..., -1:])
    if inner.sum() < 2:
        inner = torch.ones_like(inner)
    shuffled, moved = tokens.clone(), tokens[inner]
    shuffled[inner] = moved.roll(int(torch.randint(1, len(moved), (), generator=generator)))
    return shuffled


def _of_floats(tensor: torch.Tensor, generator: torch.Generator, in_range: bool) -> Iterator[torch.Tensor]:
    is_fill = tensor <= MASKED
    keeps_its_order = _is_sorted(tensor) or _is_symmetric(tensor)
    yield torch.where(is_fill, tensor, tensor * (_SCALE if keeps_its_order else _jitter(tensor, generator)))
    if not in_range:
        if tensor[~is_fill].lt(0).any() and tensor.gt(0).any() and not _is_symmetric(tensor):
            yield torch.where(is_fill, tensor, -tensor)
        yield torch.where(is_fill, tensor, tensor * 2)


def _jitter(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return _LEAST_JITTER + torch.rand(tensor.shape, generator=generator) * (1 - _LEAST_JITTER)


def _smaller_boxes(boxes: torch.Tensor) -> Iterator[torch.Tensor]:
    """A column of whole numbers may be an image's or a class, and stays, unless all are such."""
    is_whole_column = (boxes % 1 == 0).reshape(-1, boxes.shape[-1]).all(dim=0)
    if is_whole_column.all():
        is_whole_column = torch.arange(len(is_whole_column)) < len(is_whole_column) % 2
    yield torch.where(is_whole_column, boxes, boxes * _SCALE)


def holds_boxes(tensor: torch.Tensor) -> bool:
    """Say whether each row has a first corner, and then a second one that lies beyond it."""
    if not tensor.is_floating_point() or not tensor.dim() or tensor.shape[-1] not in _BOX_COLUMNS:
        return False
    for start in range(tensor.shape[-1] - 3):
        first, second = tensor[..., start : start + 2], tensor[..., start + 2 : start + 4]
        if bool((second >= first).all() and (second >= 0).all()):
            return True
    return False


def _is_symmetric(tensor: torch.Tensor) -> bool:
    is_square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] > 1
    return is_square and torch.allclose(tensor, tensor.mT)
