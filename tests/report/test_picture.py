import numpy as np
import pytest

from graphcheck.tensors.metrics import worst_element
from graphcheck.tensors.picture import CELLS, NOT_FINITE, PEAK, picture


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_one_special_value_among_a_million_is_marked_and_counted(special):
    expected = np.ones((1, 100, 100, 100), np.float32)
    actual = expected + 1e-6
    actual[0, 99, 0, 1] = special
    drawn = picture(expected, actual)
    shades = np.array(drawn.error_map)
    assert (drawn.nonfinite, drawn.worst, shades.size) == ((0, 1), (99, 1), CELLS)
    assert np.argwhere(shades == NOT_FINITE).tolist() == [[31, 0]] and drawn.peak < 2e-6


def test_special_values_that_agree_and_masks_leave_no_mark():
    expected = np.float32([[np.nan, np.inf, -np.inf, 1]])
    actual = np.float32([[np.nan, np.inf, np.finfo(np.float32).min, 1]])
    assert (picture(expected, actual).worst, picture(expected, actual).nonfinite) == (None, (3, 2))
    actual[0, 3] = 1.5
    assert worst_element(expected, actual).index == (0, 3)


@pytest.mark.parametrize(
    ("expected", "actual", "gap"),
    [
        (np.int64([0, 2**63 - 1]), np.int64([0, 2**63 - 2]), 1),
        (np.int64([0, -(2**63)]), np.int64([0, 2**63 - 1]), 2.0**64),
        (np.uint64([0, 2**64 - 2]), np.uint64([0, 2**64 - 1]), 1),
        (np.uint8([0, 144]), np.int8([0, -112]), 256),
        (np.array([True, True]), np.array([True, False]), 1),
    ],
)
def test_integers_are_subtracted_exactly(expected, actual, gap):
    drawn, worst = picture(expected, actual), worst_element(expected, actual)
    assert (drawn.error_map, drawn.peak) == ([[0, PEAK]], gap)
    assert (worst.expected, worst.actual) == (int(expected[1]), int(actual[1]))


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.complex64])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1)])
def test_the_smallest_tensors_are_drawn(shape, dtype):
    expected, actual = np.zeros(shape, dtype), np.ones(shape, dtype)
    assert (picture(expected, actual).worst, worst_element(expected, actual).actual) == ((0, 0), 1)
