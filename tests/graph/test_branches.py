"""Layers inside `If`, `Loop` and `Scan` are layers."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from small_models import ROWS, SEQUENCE, blamed
from torch import nn

from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.reference.kinds import is_product
from graphcheck.reference.model import Reference


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        for _ in range(x.size(0) // 4):
            x = self.up(x).tanh() if bool(x.sum() > 0) else self.down(x).relu() + 1
        return self.last(x)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.keep = nn.Linear(6, 5, bias=False), nn.Linear(5, 5, bias=False)

    def forward(self, x, state):
        states = []
        for frame in x.unbind(1):
            states.append(state := (self.read(frame) + self.keep(state)).tanh())
        return state, torch.stack(states, 1)


def spoiled(model, name):
    other = type(model)()
    other.load_state_dict(model.state_dict())
    other.get_submodule(name).weight.data *= 1.02
    return other.eval()


def scan_of(model):
    def ports(**shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in shapes.items()]

    nodes = [
        helper.make_node("MatMul", ["frame", "read"], ["a"]),
        helper.make_node("MatMul", ["old", "keep"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["c"]),
        helper.make_node("Tanh", ["c"], ["new"]),
        helper.make_node("Identity", ["new"], ["shown"]),
    ]
    body = helper.make_graph(nodes, "cell", ports(old=None, frame=None), ports(new=None, shown=None))
    axes = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
    scan = helper.make_node("Scan", ["state", "x"], ["last", "all"], body=body, **axes)
    weights = [numpy_helper.from_array(np.array(m.weight.data.T), name) for name, m in model.named_children()]
    graph = helper.make_graph(
        [scan], "scan", ports(x=[2, 9, 6], state=[2, 5]), ports(last=None, all=None), weights
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=onnx.IR_VERSION_2023_5_5
    )


@pytest.mark.parametrize("fault", [None, "up", "down"])
def test_a_layer_in_an_if_in_a_loop_is_blamed_by_itself(check, exported, fault):
    model, x = Gated().eval(), -ROWS.abs()
    graph = exported(
        torch.jit.script(spoiled(model, fault) if fault else model),
        x,
        dynamic_axes={"x": [0]},
        input_names=["x"],
    )
    assert "Loop" in [node.op_type for node in graph.graph.node]
    report = check(model, x, graph, strict=True)
    assert (report.verdict, blamed(report)) == (("mismatch", [fault]) if fault else ("pass", []))
    assert {"up", "down", "last"} <= {layer.modules[0] for layer in report.layers}


@pytest.mark.parametrize("fault", [None, "read", "keep"])
def test_a_layer_in_a_scan_is_one_finding_for_all_of_its_turns(check, fault):
    model = Cell().eval()
    graph = scan_of(spoiled(model, fault) if fault else model)
    report = check(model, (SEQUENCE, torch.randn(2, 5)), graph, strict=True)
    assert (report.verdict, blamed(report)) == (("mismatch", [fault]) if fault else ("pass", []))
    assert report.coverage.aligned == report.coverage.total


class Controlled(Gated):
    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda x: self.up(x).tanh(), lambda x: self.down(x) * 2, (x,))
        return torch.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, self.last(x)), (torch.tensor(0), x))[
            1
        ]


class Chosen(Gated):
    def forward(self, x):
        return self.last(
            torch.cond(x.sum() > 0, lambda x: self.up(x).tanh(), lambda x: self.down(x) * 2, (x,))
        )


def test_torchs_own_control_flow_is_recorded_from_inside(tmp_path):
    subject = models.from_objects(Controlled().eval(), (ROWS.abs(),), Options())
    (case,) = Reference(subject, 0, tmp_path).cases
    assert [step.site.module for step in case.tape.steps if is_product(step)] == ["up", *["last"] * 3]
    assert not case.gaps


@pytest.mark.parametrize("fault", [None, "down"])
def test_a_layer_in_torch_cond_is_blamed_by_itself(check, fault):
    model, x = Chosen().eval(), -ROWS.abs()
    program = torch.onnx.export(spoiled(model, fault) if fault else model, (x,), dynamo=True, verbose=False)
    report = check(model, [(x,), (-x,)], program.model_proto, strict=True)
    assert (report.verdict, blamed(report)) == (("mismatch", [fault]) if fault else ("pass", []))
