"""A frozen branch or loop is blamed on the module that has it, and not on the layers that it calls."""

import copy

import pytest
import torch
from torch import nn


class Gate(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.route = route
        self.ways = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        return self.route(self.ways, x)


def gated(route):
    layers = {"first": nn.Linear(6, 8, bias=False), "gate": Gate(route), "last": nn.Linear(8, 3)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def repeated(ways, x):
    for _ in range(x.shape[1] // 2):
        x = ways[0](x)
    return x


ROUTES = {
    "by-value": lambda ways, x: ways[0](x) if x.mean() > 0 else ways[1](x),
    "by-size": lambda ways, x: ways[0](x) if x.shape[1] > 6 else ways[1](x),
    "added": lambda ways, x: ways[0](x) if x.shape[1] > 6 else x,
    "skipped": lambda ways, x: x if x.shape[1] > 6 else ways[0](x),
    "expert": lambda ways, x: ways[int(x[0, 0, :3].argmax())](x),
    "loop": repeated,
}


@pytest.mark.parametrize("name", ROUTES)
def test_a_frozen_choice_of_layers_is_blamed_on_the_chooser(check, exported, name):
    model, x = gated(ROUTES[name]), torch.randn(2, 5, 6)
    graph = exported(model, x, input_names=["x"], dynamic_axes={"x": {1: "time"}})
    (finding,) = check(model, x, graph).findings
    assert (finding.modules[0], "frozen at export" in finding.hint) == ("gate", True)


def test_a_wrong_weight_on_a_branch_that_the_file_follows_is_blamed_on_its_layer(check, exported):
    model, x = gated(ROUTES["by-value"]), torch.randn(2, 5, 6)
    unused = 1 if model.first(x).mean() > 0 else 0
    twin = copy.deepcopy(model)
    twin.gate.route = lambda ways, x: torch.where(x.mean() > 0, ways[0](x), ways[1](x))
    assert check(model, x, exported(twin, x), strict=True).verdict == "pass"

    twin.gate.ways[unused][0].weight.data *= 1.05
    (finding,) = check(model, x, exported(twin, x)).findings
    assert finding.modules[0] == f"gate.ways.{unused}.0"
