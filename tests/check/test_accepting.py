"""A deviation that is meant is a warning, and loosens nothing else."""

import math

import pytest
import torch
from small_models import Lambda
from torch import nn

import graphcheck


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.fc, self.act = nn.Linear(12, 12), act

    def forward(self, x):
        return x + self.act(self.fc(x))


def blocks(act, count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(act()) for _ in range(count))).eval()


def by_erf():
    return Lambda(lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))))


def by_tanh():
    return nn.GELU("tanh")


X = 2 * torch.randn(5, 12, generator=torch.Generator().manual_seed(1))


def severities(result):
    return [(finding.modules[0], finding.severity) for finding in result.findings]


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("act", [nn.GELU, by_erf])
def test_a_known_approximation_is_named_and_is_a_warning_within_a_budget(check, exported, act, opset):
    model, graph = blocks(act), exported(blocks(by_tanh), X, opset_version=opset)
    results = [check(model, X, graph, max_error=most) for most in (None, 0.01, 1e-5)]
    assert [severities(result) for result in results] == [
        [("0.act", s)] for s in ("error", "warning", "error")
    ]
    assert all("tanh approximation" in result.findings[0].hint for result in results)
    (output,) = results[1].outputs
    assert output.limit < output.error < 0.01
    assert (output.passed, output.excuse.most) == (True, 0.01)


def test_another_activation_is_no_known_approximation(check, exported):
    nearly = exported(blocks(lambda: Lambda(lambda x: x * (1.702 * x).sigmoid())), X)
    assert check(blocks(nn.GELU), X, nearly, max_error=0.1).verdict == "mismatch"


@pytest.mark.parametrize("pattern", ["*.act", "silu", "aten.silu", "?"])
def test_accept_takes_a_module_or_an_op(check, exported, pattern):
    model, graph = blocks(nn.SiLU), exported(blocks(nn.Hardswish), X)
    assert check(model, X, graph, accept=[pattern]).verdict == "pass"
    assert check(model, X, graph, accept=[pattern], strict=True).verdict == "mismatch"
    assert check(model, X, graph, accept=[pattern], max_error=1e-3).verdict == "mismatch"


def test_accepting_one_layer_accepts_none_of_its_like(check, exported):
    result = check(blocks(nn.SiLU), X, exported(blocks(nn.Hardswish), X), accept=["0.act"])
    assert severities(result) == [("1.act", "error"), ("0.act", "warning")]


@pytest.mark.parametrize("faulty", [0, 2])
def test_a_small_fault_before_or_after_an_accepted_layer_still_fails(check, exported, faulty):
    other = blocks(nn.Hardswish)
    other[faulty].fc.weight.data *= 1.001
    result = check(blocks(nn.SiLU), X, exported(other, X), accept=["*.act"])
    assert (result.verdict, (f"{faulty}.fc", "error") in severities(result)) == ("mismatch", True)


def test_more_accepted_layers_than_faults_are_looked_for(check, exported):
    result = check(blocks(nn.GELU, 40), X, exported(blocks(by_tanh, 40), X), accept=["gelu"], probe=False)
    assert (result.verdict, result.gaps) == ("pass", [])


def test_a_pattern_that_names_nothing_is_said(check, exported):
    result = check(blocks(nn.SiLU), X, exported(blocks(nn.SiLU), X), accept=["gelu"], skip_input=["mask"])
    assert sum("names none" in notice for notice in result.notices) == 2


class Scaled(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.body = blocks(act, 1)

    def forward(self, x, scale=2.0):
        return self.body(x) * scale


def test_assert_close_warns_of_each_warning_and_gap(exported, save):
    file = save(exported(Lambda(Scaled(by_tanh).requires_grad_(False)), X))
    with pytest.warns(graphcheck.GraphcheckWarning) as caught:
        graphcheck.assert_close(Scaled(nn.GELU), (X, 2.0), onnx=file, accept="gelu")
    warning, gap = (each for each in caught if each.category is graphcheck.GraphcheckWarning)
    assert "body.0.act" in str(warning.message)
    assert "scale" in str(gap.message)
    assert gap.filename == __file__
