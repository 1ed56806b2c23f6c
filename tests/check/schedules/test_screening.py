"""A sample without a tape passes only where the full gauge would pass it."""

import numpy as np
import pytest
import torch
from small_models import Attending, Lambda
from torch import nn

from graphcheck.check.call.examination import Examination
from graphcheck.check.schedules.screen import Screen
from graphcheck.interface.candidate import Observation
from graphcheck.interface.pairing import Pairing
from graphcheck.options import Options
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import FP16, INT8, Tolerance
from graphcheck.tensors.trace import Traced


def held(array):
    return {"y": Traced("y", array.shape, array.dtype, lambda: array)}


@pytest.fixture
def screen(record):
    """Return whether the screen, and the full gauge, pass a second sample's output after `spoil`."""

    def screen(model, first, second, spoil=lambda y: y, tolerance=None):
        model = model if isinstance(model, nn.Module) else Lambda(model)
        old, new, tolerance = record(model, first), record(model, second), tolerance or Tolerance()
        gauge, actual = Gauge.of(old, tolerance), spoil(new.tape.results[0].copy())
        outputs = {0: gauge.measure(0, old.tape.results[0])}
        like = Examination(
            old,
            None,
            Options(),
            gauge,
            set(),
            Observation(held(old.tape.results[0])),
            Pairing({0: "y"}),
            outputs,
        )
        found = Screen(like).measure(new.tape.results, held(actual), new.inputs, 7)
        assert found is None or found[0].sample == 7
        return found is not None and found[0].passed, Gauge.of(new, tolerance).measure(0, actual).passed

    return screen


def scaled(where, factor):
    def spoil(y):
        y[where] *= factor
        return y

    return spoil


def boxes_and_scores(x):
    return torch.cat([x[:, :7] * 8, x[:, 7:].tanh()], 1)


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(FP16), Tolerance(INT8, max_error=0.05)])
@pytest.mark.parametrize("rows", [8, 3, 20])
def test_parts_carry_over_to_other_batches(screen, tolerance, rows):
    samples = boxes_and_scores, torch.randn(8, 10), torch.randn(rows, 10)
    assert screen(*samples, scaled(..., 1 + 2e-7), tolerance) == (True, True)
    assert screen(*samples, scaled(np.s_[:, 7:], 1.2), tolerance) == (False, False)


class Cache(nn.Module):
    def forward(self, past, x):
        return torch.cat([past, x.tanh()], 1)


def test_a_cache_may_grow(screen):
    first, later = ((torch.randn(2, length, 8), torch.randn(2, 1, 8)) for length in (3, 200))
    assert screen(Cache(), first, later, scaled(..., 1.001), Tolerance(FP16)) == (True, True)
    assert screen(Cache(), first, later, scaled(np.s_[:, -1], 1.2), Tolerance(FP16)) == (False, False)


@pytest.mark.parametrize(
    "spoil",
    [scaled((0, 0), np.nan), scaled((0, 0), 1.001), lambda y: y[:-1], lambda y: y.astype("f8"), np.ravel],
)
def test_what_fails_is_not_passed(screen, spoil):
    assert screen(nn.Linear(10, 4), torch.randn(8, 10), torch.randn(5, 10), spoil) == (False, False)


@pytest.mark.parametrize(
    ("function", "second"),
    [
        (lambda x: x + torch.rand_like(x), torch.randn(8, 10)),
        (lambda x: x[x > 0], -torch.ones(8, 10)),
        (torch.log, -torch.ones(8, 10)),
        (lambda x: x.tanh() if x.sum() > 0 else boxes_and_scores(x), -torch.ones(8, 10)),
        (lambda x: torch.where(x > 0.5, x * 8, x.tanh()), torch.randn(8, 10)),
        (boxes_and_scores, torch.randn(8, 12)),
    ],
    ids=["random", "empty", "all-nan", "branch", "chosen-parts", "moved-parts"],
)
def test_what_only_a_tape_can_tell_is_in_doubt(screen, function, second):
    assert screen(function, torch.rand(8, 10), second) == (False, True)


def test_padding_is_the_samples_own(screen):
    first, second = ((torch.randn(1, 4, 8), torch.tensor([mask])) for mask in ([1, 1, 0, 0], [1, 1, 1, 0]))
    assert screen(Attending(), first, second, scaled(np.s_[:, 3], 2)) == (True, True)
    assert screen(Attending(), first, second, scaled(np.s_[:, 2], 2)) == (False, False)


def test_a_long_samples_floor_does_not_excuse_a_short_one(screen):
    long, short = torch.rand(64, 50_000), torch.rand(64, 4)
    assert screen(lambda x: x.sum(1), long, short, scaled(..., 1 + 2e-5)) == (False, False)
