"""A clamp or an epsilon of the file's own, which does nothing on the sample."""

import pytest
import torch
from torch import nn

X = torch.randn(3, 12, generator=torch.Generator().manual_seed(0)) / 4


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(*middle, end=lambda y: y):
    torch.manual_seed(0)
    layers = [layer if isinstance(layer, nn.Module) else Apply(layer) for layer in middle]
    return nn.Sequential(nn.Linear(12, 24, bias=False), *layers, nn.Linear(24, 4), Apply(end)).eval()


def between(y):
    return torch.minimum(torch.maximum(y, torch.tensor(-2.0)), torch.tensor(2.0))


@pytest.mark.parametrize(
    ("model", "converted", "options"),
    [
        pytest.param(net(nn.ReLU()), net(nn.ReLU6()), {}, id="relu6"),
        pytest.param(net(nn.ReLU()), net(nn.ReLU6()), {"opset_version": 9}, id="bounds-as-attributes"),
        pytest.param(net(nn.ReLU6(), nn.Tanh()), net(nn.Hardtanh(0, 5), nn.Tanh()), {}, id="another-bound"),
        pytest.param(net(), net(end=lambda y: y.clamp(-1, 1)), {}, id="output"),
        pytest.param(net(), net(between), {}, id="min-and-max"),
        pytest.param(net(end=between), net(between, end=between), {}, id="the-models-bound-elsewhere"),
    ],
)
def test_an_idle_clamp_is_a_mismatch(check, exported, model, converted, options):
    report = check(model, X, exported(converted, X, **options))
    assert report.verdict == "mismatch"
    assert report.findings[0].probe.startswith("values times")


def test_an_idle_clamp_is_found_in_fp16(check, exported):
    graph = exported(net(end=lambda y: y.clamp(-1, 1)).half(), X.half())
    assert check(net(), X, graph).verdict == "mismatch"


def test_a_clamp_of_a_dark_picture_is_found_on_a_white_one(check, exported):
    brighter, dark = Apply(lambda x: x * 1.2 + 0.1), torch.rand(1, 3, 4, 4) * 0.3
    graph = exported(nn.Sequential(brighter, nn.Hardtanh(0, 1)), dark)
    (finding,) = check(brighter, dark, graph).findings
    assert (finding.severity, finding.probe) == ("error", "all values 1")


def test_a_bound_that_no_input_passes_is_a_gap(check, exported):
    report = check(net(nn.LayerNorm(24), nn.ReLU()), X, exported(net(nn.LayerNorm(24), nn.ReLU6()), X))
    assert (report.verdict, [gap.what for gap in report.gaps]) == (
        "pass",
        ["the upper bound 6 of node /2/Clip"],
    )


def test_another_epsilon_is_a_mismatch_on_quieter_values(check, exported):
    loud = X * 40
    report = check(net(nn.LayerNorm(24, eps=1e-6)), loud, exported(net(nn.LayerNorm(24)), loud))
    assert (report.verdict, report.findings[0].modules[0]) == ("mismatch", "1")


def test_another_epsilon_that_no_input_shows_is_a_gap(check, exported):
    def spread(y):
        return y + torch.arange(24.0)

    report = check(net(spread, nn.LayerNorm(24, eps=1e-6)), X, exported(net(spread, nn.LayerNorm(24)), X))
    (gap,) = report.gaps
    assert (report.verdict, gap.why.split(",")[0]) == ("pass", "the model's is 1e-06")


OWN_CLAMPS = (nn.LayerNorm(24, eps=1e-6), nn.ReLU6(), between, nn.Hardswish(), nn.functional.normalize)


@pytest.mark.parametrize(
    ("model", "converted"),
    [
        pytest.param(net(*OWN_CLAMPS), net(*OWN_CLAMPS), id="the-models-own"),
        pytest.param(net(lambda y: y.clamp(min=-9).clamp(max=9)), net(nn.Hardtanh(-9, 9)), id="merged"),
        pytest.param(net(), net(lambda y: y.clamp(-65504, 65504)), id="range-of-fp16"),
        pytest.param(net(torch.exp), net(lambda y: y.exp().clamp(min=1e-7)), id="epsilon-floor"),
        pytest.param(net(nn.Sigmoid()), net(nn.Sigmoid(), nn.Hardtanh(0, 1)), id="range-of-the-op"),
    ],
)
def test_a_harmless_clamp_costs_no_probe_and_is_no_gap(check, exported, model, converted):
    report = check(model, X, exported(converted, X), strict=True)
    assert report.verdict == "pass"
    assert report.probes == 3  # smaller, negated and doubled, as for any model
