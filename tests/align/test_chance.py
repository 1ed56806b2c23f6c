"""A sound int8 grid may lose much on a small tensor by chance; a wrong scale is told apart."""

import numpy as np
import pytest

from graphcheck.align.match.grids import Grid
from graphcheck.align.quantized import chance

LIMIT = 0.05
SPREAD = np.linspace(-3, 3, 64)


def grid(step):
    return Grid(None, 0, 0, (), step=step, low=-128 * step, high=127 * step)


def is_chance(expected, step, actual=None):
    own = grid(step)
    return chance.explains(own, expected, own.rounded(expected) if actual is None else actual, LIMIT)


def test_a_lone_logit_near_zero_may_lose_half_a_step():
    assert is_chance(np.array([0.014]), step=0.03)
    assert not is_chance(np.array([0.014]), step=0.03, actual=np.array([0.3]))


def test_a_coarse_grid_is_no_chance_where_there_are_values_enough():
    assert not is_chance(SPREAD, step=1.0)


@pytest.mark.parametrize(("outlier", "expected"), [(4.5, True), (6.0, False)])
def test_one_value_may_lie_a_little_past_the_calibrated_range(outlier, expected):
    assert is_chance(np.append(SPREAD, outlier), step=0.03) is expected


def test_a_halved_scale_clips_more_than_a_tail():
    assert not is_chance(SPREAD, step=0.012)


def test_a_large_tensor_shows_its_range():
    assert not is_chance(np.append(np.tile(SPREAD, 4), 4.5), step=0.03)
