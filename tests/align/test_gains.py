"""A gain of a few percent on one int8 layer is one finding, and one that the next layer undoes is none."""

import copy

import pytest
import stock_files
import torch
from torch import nn

KINDS = ["dynamic", "qdq", "qoperator"]


def unit(before, after, **options):
    norm = nn.BatchNorm2d(after)
    norm.weight.data.uniform_(0.7, 1.3)
    norm.bias.data.normal_(std=0.2)
    conv = nn.Conv2d(before, after, 3, padding=1, **options)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, norm, nn.ReLU())


def cnn():
    units = [unit(3, 32), unit(32, 32, groups=32), unit(32, 48), unit(48, 32)]
    return nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 24)), (2, 3, 12, 12)


def mlp():
    layers = [nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(64, 32)), (2, 8, 32)


@pytest.fixture
def compared(check, tmp_path):
    def compared(build, kind, change):
        model, shape = build()
        x = torch.randn(shape)
        changed = copy.deepcopy(model.eval()).requires_grad_(False)
        change(changed)
        return check(model, x, stock_files.quantized(changed, x, kind, tmp_path), depth="layers")

    return compared


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("build", "module", "gain"),
    [(cnn, "1.0", 1.05), (cnn, "2.0", 0.95), (cnn, "6", 1.05), (mlp, "0", 0.95), (mlp, "4", 1.05)],
)
def test_a_small_gain_is_one_finding_at_its_module(compared, build, kind, module, gain):
    report = compared(build, kind, lambda model: model.get_submodule(module).weight.mul_(gain))
    assert report.verdict == "mismatch"
    assert [finding.modules[0] for finding in report.findings] == [module]
    assert report.findings[0].error == pytest.approx(0.05, abs=0.02)


def test_the_finding_says_how_large_the_gain_is(compared):
    (finding,) = compared(mlp, "qdq", lambda model: model[4].weight.mul_(1.035)).findings
    assert "weights were 1.03 times" in finding.detail or "weights were 1.04 times" in finding.detail


def equalize(first, second, factors):
    """Scale the channels that one layer makes, and let the next one undo that."""
    first.weight.mul_(factors.view(-1, *[1] * (first.weight.dim() - 1)))
    first.bias.mul_(factors)
    is_depthwise = getattr(second, "groups", 1) > 1
    shape = (-1, 1) if is_depthwise else (1, -1)
    second.weight.div_(factors.view(*shape, *[1] * (second.weight.dim() - 2)))


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("qoperator", 1.05, 1.05), ("qdq", 0.92, 0.98), ("dynamic", 1.0, 1.2), ("qdq", 0.5, 2.0)],
)
@pytest.mark.parametrize(
    ("build", "first", "second"), [(cnn, "0.1", "1.0"), (cnn, "2.1", "3.0"), (mlp, "2", "4"), (mlp, "1", "2")]
)
def test_channels_that_were_equalized_or_smoothed_pass(compared, build, kind, first, second, low, high):
    def change(model):
        layer = model.get_submodule(first)
        equalize(layer, model.get_submodule(second), torch.empty(len(layer.weight)).uniform_(low, high))

    report = compared(build, kind, change)
    assert (report.verdict, report.findings) == ("pass", []), str(report)


def test_a_scale_that_is_undone_for_one_reader_only_is_a_fault(compared):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 64), nn.Linear(64, 64)

        def forward(self, x):
            hidden = self.first(x).relu()
            return hidden + self.second(hidden)

    def change(model):
        equalize(model.first, model.second, torch.full((64,), 1.05))

    report = compared(lambda: (Residual(), (16, 32)), "qdq", change)
    assert "first" in [finding.modules[0] for finding in report.findings]


@pytest.mark.parametrize("kind", KINDS)
def test_opposite_gains_round_a_norm_undo_nothing(compared, kind):
    def change(model):
        model[0].weight.mul_(1.05)
        model[2].weight.div_(1.05)

    assert sorted(finding.modules[0] for finding in compared(mlp, kind, change).findings) == ["0", "2"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropped_bias_before_a_folded_relu_is_found(compared, kind):
    def build():
        model, shape = cnn()
        model[2][1].bias.data.uniform_(0.2, 0.4)
        return model, shape

    report = compared(build, kind, lambda model: model[2][1].bias.zero_())
    assert [finding.modules[0] for finding in report.findings if finding.kind == "value"] == ["2.0"]
