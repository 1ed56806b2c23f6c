"""Knows a result that is only a part of an earlier one. One tool dumps it, and to another it is a view."""

from __future__ import annotations

import itertools
import re

import numpy as np

from graphcheck.dumps.dump import Dump, Entry

_CUTTING = re.compile(r"slice|split|\b(select|narrow|chunk|unbind|__getitem__)\b", re.IGNORECASE)
_COMPUTING = re.compile(r"pool|mean|reduce|conv|matmul|gemm|linear|dense", re.IGNORECASE)
_SOURCES = 12  # earlier tensors that are tried: the op's operands, and the results of the block before it
_STARTS = 32  # places that hold the part's first element; a ReLU's zero has many
_MOST_AXES = 6


def is_slice(dump: Dump, entry: Entry) -> bool:
    """Go by the op's name, or else by the values, since a Gather may as well be an embedding."""
    if _CUTTING.search(entry.op) and "assign" not in entry.op.lower():
        return True
    if _COMPUTING.search(entry.op) or not entry.load or entry.shape is None:
        return False
    before = (
        other for other in reversed(dump.entries[: dump.entries.index(entry)]) if other.role != "constant"
    )
    # A table of embeddings may be recorded as an operand. A tensor that was computed repeats a result.
    sources = (
        other for other in before if other.load and (other.role != "operand" or len(other.stored_shape) > 2)
    )
    part = entry.read()
    return any(_holds(other.read(), part) for other in itertools.islice(sources, _SOURCES))


def _holds(whole: np.ndarray, part: np.ndarray) -> bool:
    sizes = [size for size in part.shape if size > 1]
    if not 1 < part.size < whole.size or whole.ndim > _MOST_AXES or whole.dtype != part.dtype:
        return False
    # The largest element is the least likely to repeat.
    peak = int(np.argmax(np.abs(part.astype(np.complex64))))
    places = np.argwhere(whole == part.flat[peak])[:_STARTS]
    for axes in itertools.combinations(range(whole.ndim), len(sizes)) if len(places) else ():
        shape = [dict(zip(axes, sizes, strict=True)).get(axis, 1) for axis in range(whole.ndim)]
        # A slice takes a run of an axis, or every few elements of all of it.
        strides = ({1, -(-n // size) if size > 1 else 1} for n, size in zip(whole.shape, shape, strict=True))
        for steps in itertools.product(*strides):
            for start in places - np.multiply(np.unravel_index(peak, shape), steps):
                block = whole[tuple(map(slice, start, start + np.multiply(shape, steps), steps))]
                if start.min() >= 0 and np.array_equal(block, part.reshape(shape)):
                    return True
    return False
