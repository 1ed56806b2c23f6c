"""A flip at a near tie is excused, visibly and within a bound. A disagreement about an op is not."""

import pytest
import torch
from onnxruntime import quantization
from small_models import Lambda, sandwich
from torch import nn

from graphcheck.verdict import excuses

TENTHS = torch.randint(11, (40, 6), generator=torch.Generator().manual_seed(1)) / 10
ONE_ON_THE_EDGE = torch.rand(400, 6, generator=torch.Generator().manual_seed(1)).put(
    torch.tensor(7), torch.tensor(0.7)
)
EDGES = {
    "at-least": (lambda x: (x >= 0.7).float(), lambda x: (x > 0.7).float(), TENTHS),
    "one-element": (lambda x: (x >= 0.7).float(), lambda x: (x > 0.7).float(), ONE_ON_THE_EDGE),
    "first-largest": (lambda x: x * x.argmax(1, True), lambda x: x * (5 - x.flip(1).argmax(1, True)), TENTHS),
    "floor-divide": (lambda x: x // 0.1, lambda x: (x / 0.1).floor(), TENTHS),
    "zero": (lambda x: (x - 0.5).relu().sign(), lambda x: ((x - 0.5).relu() + 1e-20).sign(), TENTHS),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_operand_on_the_edge_on_both_sides_is_no_near_tie(check, exported, name):
    right, wrong, x = EDGES[name]
    model = nn.Sequential(Lambda(right), nn.Linear(6, 3))
    result = check(model, x, exported(nn.Sequential(Lambda(wrong), model[1]), x))
    assert (result.verdict, result.findings[0].modules[0]) == ("mismatch", "0")


def test_a_flip_by_one_rounding_is_excused_and_keeps_its_measurement(check, exported):
    x = torch.rand(40, 6)
    third = torch.tensor(1 / 3)
    edge = float((x / 3)[x * third > x / 3][0])  # one element lies on it by division, and past it otherwise
    model, other = Lambda(lambda x: x / 3 > edge), Lambda(lambda x: x * third > edge)
    result = check(model, x, exported(other, x), strict=True)
    (output,) = result.outputs
    assert (result.verdict, output.error, output.limit) == ("pass", 1.0, 0.0)
    assert (output.excuse.reason, output.excuse.amount < 0.02) == (excuses.NEAR_TIE, True)
    assert result.to_dict()["outputs"][0]["excuse"]["amount"] == output.excuse.amount


def test_many_flips_of_exact_values_are_no_near_ties(check, exported):
    x, inverse = torch.arange(1.0, 241).view(40, 6) * 41, torch.tensor(1 / 41)
    model, other = Lambda(lambda x: (x / 41).floor()), Lambda(lambda x: (x * inverse).floor())
    assert (model(x) != other(x)).float().mean() > 0.05
    assert check(model, x, exported(other, x)).verdict == "mismatch"


@pytest.mark.parametrize("fill", [-1e9, 1e9], ids=["mask", "large"])
def test_a_choice_that_came_out_the_same_excuses_nothing_beside_large_values(check, exported, fill):
    x, banned = torch.randn(8, 6), torch.arange(6) == 1

    def head(x):
        return torch.where(x.abs().sum() > 1, x.tanh(), x).masked_fill(banned, fill)

    result = check(Lambda(head), x, exported(Lambda(lambda y: head(x) + 0 * y), x.clone()))
    assert (result.verdict, result.findings[0].probe) == ("mismatch", "other values of x")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.left, None)


@pytest.fixture
def classifier(exported, save):
    """Return a model that gives its label, and its int8 file, whose logits' grid an offset makes coarse."""

    def classifier(offset, x):
        model = nn.Sequential(sandwich(nn.ReLU(), 32), nn.Linear(3, 12), Lambda(lambda y: y.argmax(-1)))
        model[1].bias.data.fill_(offset)
        file = save(exported(model, x, input_names=["x"], dynamic_axes={"x": {0: "batch"}}))
        unsigned = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static(file, file, Calibration(x), **unsigned)
        return model, file

    return classifier


def test_flips_of_lone_labels_are_held_to_the_budget_over_all_samples(check, classifier):
    x = 3 * torch.randn(40, 6)
    samples = [(row,) for row in x.split(1)]
    model, file = classifier(20.0, x)
    few = check(model, samples, file)
    flipped = [output for output in few.outputs if output.excuse]
    assert (few.verdict, 0 < len(flipped) < 12) == ("pass", True)
    assert {(o.error, o.limit, o.excuse.reason) for o in flipped} == {(1.0, 0.0, excuses.NEAR_TIE)}
    model, file = classifier(600.0, x)
    assert check(model, samples, file).verdict == "mismatch"
