"""Outputs are judged part by part."""

import numpy as np
import pytest
import torch
from small_models import Attending, Lambda
from torch import nn

from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import FP16, INT8, Tolerance
from graphcheck.verdict.excuses import ROUNDING_ALONE, TIGHT

X = torch.randn(8, 10, generator=torch.Generator().manual_seed(1))
LEGAL = torch.arange(10) > 2


def in_place(x):
    y = x.sigmoid()
    y[:, :3] *= 1e8
    return y


BESIDE_LARGE = {
    "cat": lambda x: torch.cat([x[:, :3].sin() * 1e8, x[:, 3:].tanh()], 1),
    "masked": lambda x: x.tanh().masked_fill(~LEGAL, -1e9),
    "added-mask": lambda x: x.tanh() + ~LEGAL * -1e9,
    "channels": lambda x: x * torch.where(LEGAL, 1.0, 1e8),
    "in-place": in_place,
}


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(FP16), Tolerance(INT8, max_error=0.05)])
@pytest.mark.parametrize("name", BESIDE_LARGE)
def test_small_numbers_are_not_lost_beside_large_ones(record, name, tolerance):
    case = record(Lambda(BESIDE_LARGE[name]), X)
    gauge, actual = Gauge.of(case, tolerance), case.tape.results[0].copy()
    assert gauge.measure(0, actual * np.float32(1 + 2e-7)).passed
    actual[:, 3:] *= 1.2
    output = gauge.measure(0, actual)
    assert (output.passed, round(output.error, 3)) == (False, 0.2)


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(FP16)])
@pytest.mark.parametrize(("keeps", "pads"), [(1, 0), (0, 1), (False, True), (0.0, -1e4)])
def test_padding_is_what_the_model_hides_from_other_positions(record, tolerance, keeps, pads):
    mask = torch.tensor([[keeps] * 4, [keeps, keeps, pads, pads]])
    case = record(Attending(keeps), (X.view(2, 4, 10), mask))
    gauge, actual = Gauge.of(case, tolerance), case.tape.results[0].copy()
    actual[1, 2:] = 0
    output = gauge.measure(0, actual)
    assert output.passed
    assert tolerance.budgeted or "with the padded positions, which do not count" in output.detail
    actual[1, 1] = 0
    assert not gauge.measure(0, actual).passed


class ByLengths(Attending):
    def __init__(self, then):
        super().__init__()
        self.then = then

    def forward(self, x, lengths):
        mask = torch.arange(x.shape[1]) < lengths[:, None]
        return self.then(super().forward(x, mask), mask)


@pytest.mark.parametrize(
    ("then", "is_padding"),
    [(lambda y, mask: y, True), (lambda y, mask: y * mask[..., None], False)],
    ids=["left-as-it-comes", "set-to-zero"],
)
def test_lengths_mark_padding_unless_the_model_says_what_is_there(record, then, is_padding):
    case = record(ByLengths(then), (X.view(2, 4, 10), torch.tensor([4, 2])))
    gauge, actual = Gauge.of(case, Tolerance()), case.tape.results[0].copy()
    actual[1, 2:] = 0.5
    assert gauge.measure(0, actual).passed is is_padding
    actual[1, 1] = 0
    assert not gauge.measure(0, actual).passed


class Querying(Attending):
    """The rows to predict are hidden from the others, as padding is, but get a learned vector."""

    def __init__(self, place):
        super().__init__()
        self.place, self.vectors = place, nn.Parameter(torch.randn(2, 10))

    def forward(self, x, known):
        return super().forward(x + self.place(known, self.vectors), known)


PLACING = {
    "where": lambda known, vectors: torch.where(~known.bool()[..., None], vectors[0], 0.0),
    "product": lambda known, vectors: (1 - known[..., None].float()) * vectors[0],
    "table": nn.functional.embedding,
}


@pytest.mark.parametrize("name", PLACING)
def test_positions_that_get_a_weight_are_no_padding(record, name):
    case = record(Querying(PLACING[name]), (X.view(2, 4, 10), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])))
    actual = case.tape.results[0].copy()
    actual[1, 2:] = 0
    assert not Gauge.of(case, Tolerance()).measure(0, actual).passed


def test_positions_that_are_counted_along_a_mask_leave_it_padding(record):
    model = Querying(lambda known, vectors: nn.functional.embedding(known.cumsum(1) % 2, vectors) / 8)
    case = record(model, (X.view(2, 4, 10), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])))
    actual = case.tape.results[0].copy()
    actual[1, 2:] = 0
    assert Gauge.of(case, Tolerance()).measure(0, actual).passed


class Segments(nn.Module):
    """No earlier position sees the second segment, as the model is causal, and yet that is no padding."""

    def forward(self, x, attention_mask):
        return (x + attention_mask[..., None]).cumsum(1)


def test_a_name_makes_no_padding(record):
    case = record(Segments(), (X.view(2, 4, 10), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])))
    actual = case.tape.results[0].copy()
    actual[1, 2:] = 0
    assert not Gauge.of(case, Tolerance()).measure(0, actual).passed


class Head(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.linear, self.offset = nn.Linear(10, 24), offset

    def forward(self, x):
        return self.linear(x) + self.offset


OFFSETS = {"one": 1000.0, "one-for-each-column": torch.linspace(900, 1100, 24), "negative": -300.0}


@pytest.mark.parametrize("tolerance", [Tolerance(INT8), Tolerance(FP16), Tolerance(INT8, max_error=0.01)])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("name", OFFSETS)
def test_a_budget_cannot_be_met_by_an_offset(record, name, rows, tolerance):
    case = record(Head(OFFSETS[name]), X[:rows])
    gauge, expected = Gauge.of(case, tolerance), case.tape.results[0]
    constant = np.broadcast_to(np.asarray(OFFSETS[name], np.float32), expected.shape)
    assert gauge.measure(0, constant + (expected - constant) * np.float32(1.04)).passed
    lost = gauge.measure(0, constant)
    assert (lost.passed, "differences among its values" in lost.detail) == (False, True)


def test_an_offset_that_the_input_brings_is_no_variation_either(record):
    case = record(Lambda(lambda x: x + (x - 1000).sin()), X + 1000)
    assert not Gauge.of(case, Tolerance(INT8)).measure(0, np.full((8, 10), 1000, np.float32)).passed


def test_rows_that_differ_must_not_come_out_alike(record):
    common = torch.linspace(-8, 8, 10)
    case = record(Lambda(lambda x: x + x.tanh()), X / 2 + common)
    expected = case.tape.results[0]
    alike = np.broadcast_to(expected.mean(0), expected.shape)
    assert np.linalg.norm(alike - expected) < INT8.budget * np.linalg.norm(expected)
    assert not Gauge.of(case, Tolerance(INT8)).measure(0, alike).passed


def test_a_lone_logit_near_zero_keeps_its_measurement_beside_its_excuse(record):
    weights = torch.tensor([[1.0], [-1.0], [1.0], [-0.99]])
    case = record(Lambda(lambda x: x @ weights), torch.ones(1, 4) * 1.1)
    gauge, expected = Gauge.of(case, Tolerance(INT8)), case.tape.results[0]
    near = gauge.measure(0, expected + np.float32(0.022))
    assert (near.passed, round(near.error, 2), near.limit) == (True, 2.0, INT8.budget)
    assert near.excuse.amount <= near.excuse.most == INT8.budget
    assert not gauge.measure(0, expected + np.float32(2)).passed


def test_one_noisy_part_excuses_no_other(record):
    def function(x):
        chaotic = x[:, :5]
        for _ in range(40):
            chaotic = (chaotic * 7.1).sin()
        return torch.cat([chaotic, x[:, 5:].tanh()], 1)

    case = record(Lambda(function), X)
    gauge, actual = Gauge.of(case, Tolerance()), case.tape.results[0].copy()
    actual[:, :5] *= -1
    output = gauge.measure(0, actual)
    assert (output.passed, output.limit) == (False, TIGHT)
    assert gauge.excuse_by_noise(0, actual).reason == ROUNDING_ALONE
    actual[:, 5:] *= 1.01
    assert gauge.excuse_by_noise(0, actual) is None


def test_a_tiny_probability_is_held_to_an_absolute_limit(record):
    case = record(Lambda(lambda x: (x - 18).sigmoid() * x.sigmoid()), X)
    gauge, expected = Gauge.of(case, Tolerance()), case.tape.results[0]
    assert gauge.measure(0, expected + np.float32(6e-8)).passed
    assert not gauge.measure(0, expected + np.float32(1e-5)).passed


def test_max_error_binds_the_share_of_wrong_labels(record):
    case = record(Lambda(lambda x: (x > 0).long()), X)
    actual = case.tape.results[0].copy()
    actual[0, :4] ^= 1
    outputs = [Gauge.of(case, Tolerance(INT8, max_error=most)).measure(0, actual) for most in (0.04, 0.06)]
    assert [(output.passed, output.error) for output in outputs] == [(False, 0.05), (True, 0.05)]


def test_a_sparse_mask_must_keep_its_foreground(record):
    case = record(Lambda(lambda x: x > 1.5), X)
    assert not Gauge.of(case, Tolerance(INT8)).measure(0, np.zeros((8, 10), bool)).passed
