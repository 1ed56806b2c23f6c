"""Reads a file of bare bytes as a tensor of some shape."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from graphcheck import layouts
from graphcheck.dumps.dump import Entry
from graphcheck.errors import InputError
from graphcheck.layouts import Shape

CHANNELS_LAST = {3: "NFC", 4: "NHWC", 5: "NDHWC"}


def usual_layout(shape: Shape) -> str | None:
    """The converters put the channels of an image last. A sequence of tokens has them last already."""
    return CHANNELS_LAST.get(len(shape)) if len(shape) > 3 else None


def layouts_of(shape: Shape, declared: Shape | None = None) -> list[str | None]:
    """Return the orders in which a file may hold a tensor; the device's shape may rule one out."""
    last = CHANNELS_LAST.get(len(shape))
    if last is None or shape[1] == 1 or math.prod(shape[2:]) == 1:
        return [None]
    both = [None, last]
    return [name for name in both if layouts.device_shape(shape, name or "ND") == declared] or both


def device_shape(entry: Entry) -> Shape | None:
    """Return the shape on the device, if that is known."""
    return None if entry.bare in ("shape", "dtype", "order") else entry.stored_shape


def reshaped(entry: Entry, shape: Shape, layout: str | None, dtype: np.dtype | None = None) -> Entry:
    """Return the entry as a tensor of this logical shape, with its bytes taken as `dtype`."""
    stored, dtype = layouts.device_shape(shape, layout or "ND"), entry.dtype if dtype is None else dtype
    return dataclasses.replace(
        entry,
        dtype=dtype,
        stored_shape=stored,
        load=lambda: entry.raw().reshape(-1).view(dtype).reshape(stored),
        layout=layout,
        logical_shape=shape if layout else None,
        bare=entry.bare * (entry.bare == "scale"),
    )


def misfit(entry: Entry, expected: str) -> InputError:
    unit = "bytes" if entry.bare == "dtype" else "values"
    return InputError(
        f"{entry.file} holds {math.prod(entry.stored_shape)} {unit}, and {expected}.",
        "copy the file again if it is truncated, or give the model and input shape that it was made with.",
    )
