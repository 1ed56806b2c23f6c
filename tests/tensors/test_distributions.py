"""Draws of another distribution are told apart, and draws of the same one never are."""

import numpy as np
import pytest

from graphcheck.tensors.distributions import departure

DEPARTURES = {
    "mean": lambda draws: draws + 0.2,
    "one-element": lambda draws: draws + (np.arange(32) == 5),
    "spread": lambda draws: draws * 1.2,
    "shared": lambda draws: np.tile(draws[:, :16], 2),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_another_distribution_is_told(name):
    ours, theirs = np.random.default_rng(0).normal(size=(2, 512, 32))
    assert departure(ours, DEPARTURES[name](theirs), 1e-3)


@pytest.mark.parametrize("runs", [64, 512])
def test_one_distribution_is_never_told_apart(runs):
    rng = np.random.default_rng(0)
    draws = [
        rng.standard_cauchy,
        rng.exponential,
        lambda size: rng.random(size).round(),
        lambda size: np.ones(size),
    ]
    for draw in draws * 5:
        assert departure(draw(size=(runs, 40)), draw(size=(runs, 40)) * (1 + 1e-6), 1e-3) is None
