"""Another epsilon and another form of GELU are named where the numbers prove them, and only there."""

import copy
import math

import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

X = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(1)) / 4


class WrittenOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-5

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


def around(layer):
    """Return a layer between two others, with weights and statistics that are not the trivial ones."""
    torch.manual_seed(0)
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.1, 1)
    return nn.Sequential(nn.Conv1d(8, 8, 1), layer, nn.ELU(), nn.Linear(8, 3)).eval()


def with_epsilon(model, epsilon):
    other = copy.deepcopy(model)
    other[1].eps = epsilon
    return other


NORMS = {
    "layer": lambda: nn.LayerNorm(8),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm1d(8, affine=True),
    "folded-batch": lambda: nn.BatchNorm1d(8),
    "written-out": WrittenOut,
}


@pytest.mark.parametrize(
    ("norm", "epsilon"), [*((name, 1e-3) for name in NORMS), ("layer", 1e-6), ("layer", 0.025)]
)
def test_another_epsilon_is_named_with_its_value(check, exported, norm, epsilon):
    model = around(NORMS[norm]())
    (finding,) = check(model, X, exported(with_epsilon(model, epsilon), X)).findings
    assert finding.modules[0] == "1"
    assert finding.hint == f"the file has an epsilon of {epsilon:g} in this norm, and the model 1e-05"


@pytest.mark.parametrize("norm", [WrittenOut, lambda: nn.RMSNorm(8, eps=1e-5)])
def test_so_it_is_in_one_fused_node(check, exported, norm):
    model = around(norm())
    graph = exported(nn.Sequential(model[0], nn.LayerNorm(8, bias=False), *model[2:]), X, opset_version=17)
    (node,) = (node for node in graph.graph.node if node.op_type == "LayerNormalization")
    graph.graph.initializer.append(numpy_helper.from_array(model[1].weight.detach().numpy(), "scale"))
    node.CopyFrom(
        helper.make_node("SimplifiedLayerNormalization", [node.input[0], "scale"], node.output, epsilon=1e-4)
    )
    (finding,) = check(model, X, graph).findings
    assert finding.modules[0] == "1"
    assert "an epsilon of 0.0001" in finding.hint


@pytest.mark.parametrize("norm", NORMS)
def test_a_wrong_weight_is_no_epsilon_even_beside_one(check, exported, norm):
    model = around(NORMS[norm]())
    scaled, both = copy.deepcopy(model), with_epsilon(model, 1e-3)
    scaled[1].weight.data *= 0.999
    both[1].weight.data[0] *= 0.9
    for other in [scaled] if norm == "written-out" else [scaled, both]:  # whose weight has a row of its own
        result = check(model, X, exported(other, X))
        assert result.verdict == "mismatch"
        assert not any("epsilon" in str(finding.hint) for finding in result.findings)


def test_a_scale_that_an_epsilon_would_equal_is_not_called_one(check, exported):
    model = around(nn.BatchNorm1d(8))
    model[1].running_var.fill_(1)
    other = copy.deepcopy(model)
    other[1].weight.data *= math.sqrt((1 + 1e-5) / (1 + 1e-3))
    (finding,) = check(model, X, exported(other, X)).findings
    assert "epsilon" not in str(finding.hint)


class TanhGelu(nn.Module):
    def __init__(self, cube=0.044715):
        super().__init__()
        self.cube = cube

    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + self.cube * x.pow(3))))


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize(
    ("ours", "theirs", "hint"),
    [
        (nn.GELU(), TanhGelu(), "the file has the tanh approximation"),
        (nn.GELU("tanh"), nn.GELU(), "the model has the tanh approximation"),
        (TanhGelu(), nn.GELU(), "the model has the tanh approximation"),
        (nn.GELU(), TanhGelu(0.04), None),
        (TanhGelu(0.04), nn.GELU(), None),
    ],
)
def test_the_form_of_a_gelu_is_named_only_where_it_is_the_cause(check, exported, ours, theirs, hint, opset):
    (finding,) = check(around(ours), 8 * X, exported(around(theirs), X, opset_version=opset)).findings
    assert finding.modules[0] == "1"
    assert finding.workaround is None
    assert finding.hint.startswith(hint) if hint else "GELU" not in str(finding.hint)
