"""An output is read in another form only where its format allows that."""

import numpy as np
import pytest

from graphcheck.interface import output_forms
from graphcheck.interface.ports import Interface, Origin
from graphcheck.tensors.trace import Traced


def as_read(expected, actual, *, inputs_moved=False, **customs):
    interface = Interface("file", Origin.FOREIGN, [], ["y"], [], **customs)
    outputs = {"y": Traced("y", actual.shape, actual.dtype, actual.view)}
    forms = output_forms.settled(interface, outputs, [expected], inputs_moved=inputs_moved)
    return output_forms.read(outputs, forms)["y"].read()


def drawn(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "allowed", "inputs_moved", "is_moved_back"),
    [
        pytest.param((1, 3, 8, 6), True, False, True, id="image"),
        pytest.param((1, 3, 8, 6), False, True, False, id="format-without-the-custom"),
        pytest.param((1, 3, 8), True, True, True, id="sequence-like-its-input"),
        pytest.param((1, 3, 8), True, False, False, id="lost-transposition"),
        pytest.param((1, 8, 8, 8), True, True, True, id="cube-by-its-values"),
        pytest.param((1, 8, 8, 8), True, False, False, id="lost-transposition-of-a-cube"),
    ],
)
def test_channels_last(shape, allowed, inputs_moved, is_moved_back):
    expected = drawn(*shape)
    actual = as_read(expected, np.moveaxis(expected, 1, -1), inputs_moved=inputs_moved, channels_last=allowed)
    assert np.array_equal(actual, expected) == is_moved_back


def test_a_cube_in_the_models_order_stays_so():
    expected = drawn(1, 8, 8, 8)
    assert np.array_equal(as_read(expected, expected, inputs_moved=True, channels_last=True), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"), [((1, 5, 1, 1), (1, 5)), ((4, 1, 6), (1, 4, 6)), ((), (1, 1)), ((4, 6), (1, 4, 6))]
)
def test_axes_of_size_one_are_put_back_only_for_a_format_that_lacks_them(ours, theirs):
    expected = drawn(*ours)
    assert as_read(expected, expected.reshape(theirs), lacks_unit_axes=True).shape == ours
    assert as_read(expected, expected.reshape(theirs)).shape == theirs


def test_another_shape_is_left_to_be_found():
    assert as_read(drawn(1, 4, 6), drawn(6, 4), lacks_unit_axes=True).shape == (6, 4)
