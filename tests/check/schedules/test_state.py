"""`STATE` runs streaming and recurrent models step by step."""

import numpy as np
import onnx
import pytest
import torch
from small_models import ROWS, blamed, insert_after, node
from torch import nn

import graphcheck
from graphcheck.errors import InputError
from graphcheck.loading import script

MODEL = """
import torch
from torch import nn

class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru, self.head = nn.Conv1d(2, 6, 3), nn.GRUCell(6, 5), nn.Linear(5, 3)

    def forward(self, chunk, tail, hidden):
        joined = torch.cat([tail, chunk], 2)
        hidden = self.gru(self.conv(joined).mean(2), hidden)
        return self.head(hidden), joined[..., -2:], hidden

def get_model():
    torch.manual_seed(0)
    return Stream().eval()

def get_inputs():
    return [(torch.randn(1, 2, 8), torch.zeros(1, 2, 2), torch.zeros(1, 5)) for _ in range(5)]
"""
STATE = 'STATE = {"tail_out": "tail_in", "hidden_out": "hidden_in"}'
NAMES = {"input_names": ["chunk", "tail_in", "hidden_in"], "output_names": ["y", "tail_out", "hidden_out"]}


@pytest.fixture
def stream(tmp_path, exported):
    def stream(state=STATE):
        (path := tmp_path / "stream.py").write_text(MODEL + state)
        file = script.run_file(path)
        return path, exported(file.get_model(), *file.get_inputs()[0], **NAMES)

    return stream


def read_through(graph, name, op):
    """Let the graph change a state that it is given, in a way that leaves zeros as they are."""
    for reader in graph.graph.node:
        reader.input[:] = [f"{name}_changed" if each == name else each for each in reader.input]
    graph.graph.node.insert(0, onnx.helper.make_node(op, [name], [f"{name}_changed"]))
    return graph


def test_a_correct_stream_passes_on_every_step(check, stream):
    path, graph = stream()
    report = check(path, None, graph, steps=5, strict=True, probe=True)
    assert report.verdict == "pass"
    assert {output.step for output in report.outputs} >= {*range(5)}


@pytest.mark.parametrize("name", ["tail_in", "hidden_in"])
def test_a_state_that_is_read_wrongly_shows_at_the_second_step(check, stream, name):
    path, graph = stream()
    (finding,) = check(path, None, read_through(graph, name, "Neg")).findings
    assert (finding.step, finding.severity) == (1, "error")
    one_call = stream("")[0]
    assert check(one_call, None, graph, probe=False).verdict == "pass"  # a state of zeros cannot show it
    assert check(one_call, None, graph).findings[0].probe


def test_a_wrong_layer_is_one_finding_however_far_the_state_carries_it(check, stream):
    path, graph = stream()
    report = check(path, None, insert_after(graph, node(graph, "/conv"), ("Mul", np.float32(1.01), {})))
    assert (blamed(report), report.findings[0].step) == (["conv"], 0)


def test_steps_without_a_state_name_the_hook(check, stream):
    path, graph = stream("")
    with pytest.raises(InputError, match=r"(?s)tail_in.*hidden_out.*STATE"):
        check(path, None, graph, steps=3)


def test_a_state_that_the_graph_lacks_is_refused(check, stream):
    path, graph = stream('STATE = {"tail_out": "tail"}')
    with pytest.raises(InputError, match="STATE names tail,"):
        check(path, None, graph)


class Lstm(nn.Module):
    def __init__(self, named=False):
        super().__init__()
        self.cell, self.named = nn.LSTMCell(6, 5), named

    def forward(self, x, h, c):
        h, c = self.cell(x, (h, c))
        return {"y": h * 2, "c": c, "h": h} if self.named else (h * 2, h, c)


@pytest.mark.parametrize(
    ("named", "outputs", "kinds"),
    [
        (False, ["h_out", "c_out"], []),
        (False, ["c_out", "h_out"], ["interface"]),
        (True, ["c_out", "h_out"], []),
    ],
)
def test_states_that_come_back_in_each_others_place_are_a_finding(save, exported, named, outputs, kinds):
    model, sample = Lstm(named).eval(), (ROWS, torch.zeros(16, 5), torch.zeros(16, 5))
    graph = exported(model, *sample, input_names=["x", "h", "c"], output_names=["y", *outputs])
    report = graphcheck.compare(model, sample, onnx=save(graph), state={"h_out": "h", "c_out": "c"})
    assert [finding.kind for finding in report.findings] == kinds
