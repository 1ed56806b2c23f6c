"""Shows a tensor in the shape that the user knows, which is not always the shape that the tape has.

Given [batch, length, features], a Linear flattens the first two axes, multiplies, and restores them with a
view. The tape pairs the flat product, and the user has only ever seen the view.
"""

from __future__ import annotations

import numpy as np

from graphcheck.reference.channels import channel_axis
from graphcheck.reference.tape import Value
from graphcheck.results import Picture
from graphcheck.tensors.picture import picture


def known_shape(value: Value) -> tuple[int, ...]:
    """Return a value's shape or, if its only reader unflattens its first axis, the shape after that."""
    if len(value.shape) < 2 or len(value.users) != 1:
        return value.shape
    reader = value.users[0]
    if "view" not in reader.name or not reader.outputs:
        return value.shape

    viewed = reader.outputs[0].shape
    added_axes = len(viewed) - len(value.shape)
    splits_only_the_first_axis = added_axes > 0 and viewed[1 + added_axes :] == value.shape[1:]
    return viewed if splits_only_the_first_axis else value.shape


def unflattened(value: Value, expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both sides of a value in its `known_shape`, or unchanged if either lacks the value's shape."""
    if expected.shape != value.shape or actual.shape != value.shape:
        return expected, actual
    shape = known_shape(value)
    return expected.reshape(shape), actual.reshape(shape)


def picture_of(value: Value, expected: np.ndarray, actual: np.ndarray) -> Picture | None:
    """Draw both sides of a value in its `known_shape`."""
    shown_expected, shown_actual = unflattened(value, expected, actual)
    axis = channel_axis(value)
    if axis is not None and axis != 0:
        axis += shown_expected.ndim - expected.ndim  # the new axes come before the channels
    return picture(shown_expected, shown_actual, axis)
