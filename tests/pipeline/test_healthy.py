"""Correct models that look wrong to a fixed tolerance raise no alarm; their faulty twins do."""

import pytest
import torch
from small_models import ROWS, Lambda, blamed, change_weight, node, sandwich
from torch import nn

from graphcheck.verdict import excuses


class Scratch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(8))

    def forward(self, x):
        self.total[:4] = x[0, :4]
        return x * self.total


def in_inference_mode(x):
    with torch.inference_mode():
        return nn.functional.dropout(x, 0.5, training=False).tanh()


def through_views(x):
    y = torch.empty_like(x)
    y[:, :4], y[:, 4:] = x[:, 4:].sin(), x[:, :4]
    y.t()[1].mul_(3)
    return y


HEALTHY = {
    "large-offset": nn.Sequential(Lambda(lambda x: x + 3000), nn.LayerNorm(8)),
    "writes-through-views": through_views,
    "buffer-written": Scratch(),
    "inference-mode": in_inference_mode,
    "control-flow-op": lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,)),
    "complex": lambda x: torch.fft.fft(x).abs(),
    "sigmoid-tail": lambda x: (x - 12).sigmoid() + x,
    "ties": lambda x: x.gather(1, x.clamp(0.0, 0.1).argsort(1)),
    "unsorted-topk": lambda x: x.topk(5, sorted=False).values.sum(1, keepdim=True) + x,
    "pure-cancellation": nn.Sequential(nn.LayerNorm(8), Lambda(lambda x: x + x.mean(1, keepdim=True))),
    "own-half": lambda x: (x.half() * 1.1).float(),
}


def test_a_lone_transform_keeps_its_own_floor_behind_a_view(check):
    model = Lambda(lambda x: torch.view_as_real(torch.fft.rfft(x)))
    assert check(model, torch.randn(31), strict=True).verdict == "pass"


@pytest.mark.parametrize("name", HEALTHY)
def test_a_correct_export_is_silent(check, name):
    result = check(sandwich(HEALTHY[name]), ROWS, strict=True)
    assert (result.verdict, result.findings) == ("pass", [])
    assert result.layers[-1].modules == ["2"]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        pytest.param(nn.GroupNorm(1, 8), (1, 8, 512, 512), id="group-norm"),
        pytest.param(nn.InstanceNorm2d(2), (1, 2, 1024, 1024), id="instance-norm"),
        pytest.param(Lambda(lambda x: x.cumsum(1)), (2, 500_000), id="cumsum"),
        pytest.param(Lambda(lambda x: x.mean((2, 3))), (1, 2, 1024, 1024), id="mean"),
        pytest.param(nn.Softmax(1), (2, 200_000), id="softmax"),
        pytest.param(nn.Upsample(scale_factor=1.7, mode="bilinear"), (1, 1, 500, 500), id="resize"),
    ],
)
def test_a_long_reduction_is_silent(check, layer, shape):
    assert not check(layer, torch.randn(shape).relu() + 0.5, exporter="legacy", strict=True).findings


def test_a_model_that_cannot_be_recorded_is_compared_by_its_outputs(check, exported):
    def shy(x):
        assert not torch._C._len_torch_dispatch_stack()
        return x.relu()

    model = sandwich(shy)
    result = check(model, ROWS, exported(model, ROWS))
    assert (result.verdict, [gap.what for gap in result.gaps]) == ("pass", ["the layers"])
    assert blamed(check(model, ROWS, change_weight(exported(model, ROWS), "/0/", lambda w: w * 1.01))) == [""]


def test_a_scripted_model_is_checked(check):
    model = torch.jit.script(sandwich(nn.ReLU()))
    assert check(model, ROWS, exporter="legacy", strict=True).verdict == "pass"


RANDOM = {
    "noise": lambda x: x + 0.3 * torch.randn_like(x),
    "dropout": lambda x: nn.functional.dropout(x, 0.3, training=True),
    "mask": lambda x: x * (torch.rand_like(x) > 0.2),
}


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_op_is_silent(check, name, exporter):
    # At any other level, onnxruntime takes a Dropout out whatever its mode.
    level = "none" if name == "dropout" else "all"
    result = check(sandwich(RANDOM[name], 64), ROWS, exporter=exporter, opt_level=level, strict=True)
    assert (result.verdict, result.findings) == ("pass", [])
    assert result.outputs[0].limit is None
    assert result.layers[-1].error < 1e-6


def test_layers_after_a_random_op_are_still_checked(check, exported):
    model = sandwich(RANDOM["noise"], 64)
    result = check(model, ROWS, change_weight(exported(model, ROWS), "/2/", lambda w: w * 1.001))
    assert (result.verdict, blamed(result)) == ("mismatch", ["2"])


def test_another_distribution_is_a_finding(check, exported):
    model = sandwich(RANDOM["noise"], 64)
    graph = exported(model, ROWS)
    node(graph, "/1/", "RandomNormalLike").op_type = "RandomUniformLike"
    (finding,) = check(model, ROWS, graph).findings
    assert (finding.modules[0], finding.kind, finding.severity) == ("1", "distribution", "error")


def test_fixed_limits_replace_the_calibrated_ones(check, exported):
    model = sandwich(nn.ReLU())
    graph = change_weight(exported(model, ROWS), "/0/", lambda w: w * 1.001)
    assert check(model, ROWS, graph, rtol=1e-2, atol=1e-2, strict=True).verdict == "pass"
    assert blamed(check(model, ROWS, graph, rtol=1e-5, atol=1e-5)) == ["0"]


class Suppressing(nn.Module):
    """With so many boxes, eager torchvision sorts what NMS kept, and its export leaves the order to NMS."""

    def __init__(self, spread):
        super().__init__()
        self.corner, self.score = nn.Linear(6, 2), nn.Linear(6, 1)
        self.score.weight.data *= spread
        self.nms = pytest.importorskip("torchvision.ops").batched_nms

    def forward(self, x):
        corners, scores = self.corner(x).abs() * 100, self.score(x).sigmoid().flatten()
        boxes = torch.cat([corners, corners + 20], 1)
        return boxes[self.nms(boxes, scores, (x[:, 0] > 0).long(), 0.5)[:100]]


@pytest.mark.parametrize("spread", [0, 1e-6])
def test_ties_after_nms_may_come_in_any_order_and_nothing_else_may(check, exported, spread):
    model, x = Suppressing(spread), torch.randn(1100, 6)
    graph = exported(model, x)
    result = check(model, x, graph, depth="layers")
    assert (result.verdict, result.findings) == ("pass", [])
    assert result.outputs[0].excuse.reason == (excuses.ROUNDING_ALONE if spread else excuses.NEAR_TIE)
    wrong = change_weight(graph, "/corner", lambda weight: weight * 1.001)
    assert blamed(check(model, x, wrong, depth="layers"))[0] == "corner"
