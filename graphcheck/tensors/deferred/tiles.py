"""Reads and multiplies a view of a source, with one tile of it in memory at a time.

A view's *layout* is a tensor on the meta device: its shape, strides, offset and dtype.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from graphcheck.tensors.deferred.sources import ElementSource

# Elements. A tile is still in the cache when its product reads it, and takes far longer than Python's step.
TILE = 1 << 19


def read(source: ElementSource, layout: torch.Tensor) -> torch.Tensor:
    """Return a view as an ordinary tensor, with its axes in the same order in memory."""
    tensor = torch.empty_like(layout, device="cpu")
    _fill(tensor, source, layout)
    return tensor


def read_rows(source: ElementSource, layout: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return a view's entries along its first axis, arranged as the indices `rows` are."""
    wanted, places = rows.unique(return_inverse=True)
    found = torch.empty((len(wanted), *layout.shape[1:]), dtype=layout.dtype)
    for place, row in enumerate(wanted.tolist()):
        _fill(found[place], source, layout[row])
    return found[places]


def product(left: torch.Tensor, source: ElementSource, layout: torch.Tensor) -> torch.Tensor:
    """Return the product of a matrix with a view that is one."""
    axis = _outermost_axis(layout)
    result = left.new_zeros(len(left), layout.shape[1])
    buffer = None
    for start, tile in _tiles(layout, axis):
        length = tile.shape[axis]
        if buffer is None:
            buffer = torch.empty_like(tile, device="cpu")
        right = buffer.narrow(axis, 0, length).copy_(_as_stored(source, tile))
        if axis == 1:
            result[:, start : start + length] = left @ right
        else:
            result.addmm_(left[:, start : start + length], right)
    return result


def grouped_product(
    left: torch.Tensor, source: ElementSource, layout: torch.Tensor, ends: list[int]
) -> torch.Tensor:
    """Return each group of rows times its own matrix. An expert that no token chose is not read."""
    result = left.new_zeros(len(left), layout.shape[2])
    start = 0
    for group, end in enumerate(ends):
        if end > start:
            result[start:end] = product(left[start:end], source, layout[group])
        start = end
    return result


def _fill(target: torch.Tensor, source: ElementSource, layout: torch.Tensor) -> None:
    if not layout.numel():
        return
    if extent(layout) <= TILE:
        target.copy_(_as_stored(source, layout))
        return
    axis = _outermost_axis(layout)
    for start, tile in _tiles(layout, axis):
        part = target.narrow(axis, start, tile.shape[axis])
        if tile.shape[axis] == 1:  # which may still be too large
            _fill(part, source, tile)
        else:
            part.copy_(_as_stored(source, tile))


def _tiles(layout: torch.Tensor, axis: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield the parts of a view along an axis, each with its start."""
    length = max(TILE // max(layout.stride(axis), 1), 1)
    for start in range(0, layout.shape[axis], length):
        yield start, layout.narrow(axis, start, min(length, layout.shape[axis] - start))


def _outermost_axis(layout: torch.Tensor) -> int:
    """Return the axis along which a view's parts lie one after another in its source."""
    return max(range(layout.dim()), key=lambda axis: (layout.shape[axis] > 1, layout.stride(axis)))


def extent(layout: torch.Tensor) -> int:
    """Return how many elements of the source lie from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))


def _as_stored(source: ElementSource, layout: torch.Tensor) -> torch.Tensor:
    start = int(layout.storage_offset())
    return source.read(start, start + extent(layout)).as_strided(layout.shape, layout.stride())
